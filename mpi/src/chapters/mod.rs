//! The functions of MPI, in one file for each chapter of the standard.
//!
//! Every `pub fn` in these files is exported and declared in `mpi.h`: the build reads their signatures.
//!
//! - `comm_rank` becomes `MPI_Comm_rank` and `PMPI_Comm_rank`. Names that begin with `mpix_` or `mpii_` keep that
//!   prefix.
//! - A parameter's type says how it is declared in C; see `build/parameters.rs`.
//! - A function with a `Count`, `Displacement` or `Extent` also gets its large-count form.
//! - A last parameter of one of these types stands for several functions:
//!
//! | type | functions |
//! |---|---|
//! | `SendForm` | `MPI_Send`, `MPI_Isend`, `MPI_Send_init` |
//! | `RecvForm` | the same, with a status for the first |
//! | `StatusForm` | the first two of those |
//! | `CollectiveForm` | as for a send, with an info object for the last |
//!
//! A function checks all its arguments before it starts anything: one bad collective would fail its group for good.

#![allow(clippy::too_many_arguments, reason = "the standard gives the signatures")]

pub mod bindings;
pub mod caching;
pub mod collectives;
pub mod communicators;
pub mod completion;
pub mod datatypes;
pub mod deprecated;
pub mod environment;
pub mod external;
pub mod groups;
pub mod info;
pub mod io;
pub mod io_access;
pub mod point_to_point;
pub mod topologies;

use crate::error::Result;

/// The length of an array.
fn length(name: &str, len: impl Into<i64>) -> Result<usize> {
    let len = len.into();
    usize::try_from(len).map_err(|_| error!(ERR_ARG, "{name} is {len}, but must not be negative"))
}

/// The same, where the standard calls it a count.
fn count_of(count: impl Into<i64>) -> Result<usize> {
    let count = count.into();
    usize::try_from(count).map_err(|_| error!(ERR_COUNT, "the count is {count}, but must not be negative"))
}

/// Every `int` that is not negative is a tag.
#[inline]
fn check_tag(tag: i32) -> Result<u32> {
    u32::try_from(tag).map_err(|_| error!(ERR_TAG, "the tag is {tag}, but must not be negative"))
}
