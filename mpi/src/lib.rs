//! `libmpi.so.12`: MPI with MPICH's ABI, on tagwire. It has no Rust interface. The manual's page is `docs/mpi.md`.
//!
//! | module | its job |
//! |---|---|
//! | `abi` | MPICH's constants and layouts |
//! | `edge` | all that is `unsafe`: C's pointers and callbacks, and lending its buffers to tagwire |
//! | `chapters` | the functions, in one file for each chapter of the standard |
//! | `objects` | what handles stand for |
//! | `datatype` | where a datatype's bytes lie |
//! | `operation`, `collective` | communication that has started |
//! | `job`, `progress`, `burst` | this process's place in the job, waiting, and when sends leave |

#[macro_use]
mod error;

mod abi;
mod burst;
mod chapters;
mod collective;
mod datatype;
#[allow(unsafe_code)]
mod edge;
mod job;
mod objects;
mod operation;
mod progress;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic becomes an error of one call, and must not fail all later ones.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
