//! The border with C, and the only module with `unsafe` code.
//!
//! An exported function turns each argument into a type of this module. That step is `unsafe`, since it takes the
//! caller's word that the argument is what the standard requires: an array is as long as the call's other arguments
//! say, and a buffer is left alone until its operation has ended. The types' methods then rely on that word.

mod arguments;
mod buffer;
mod callbacks;
mod kernels;
mod loans;
mod symbols;
pub mod system;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use arguments::*;
pub use buffer::{Buffer, Elements, Memory};
pub use callbacks::*;
pub use kernels::CKernel;
pub use loans::{InPlace, LentTransfer};
pub use symbols::{UNWEIGHTED, WEIGHTS_EMPTY};

use crate::abi;
use crate::error::{Error, Result};
use crate::objects::errhandler::{self, Subject};

#[allow(non_snake_case, unused, clippy::all, clippy::undocumented_unsafe_blocks, reason = "it is generated")]
mod exports {
    use super::*;
    use crate::chapters;
    use crate::objects::request::Form;

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}

/// Runs the body of the function `name`, and gives its error or panic to the handler of `subject`.
#[inline(always)]
fn call(name: &'static str, subject: Subject, body: &mut dyn FnMut() -> Result<()>) -> i32 {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return abi::SUCCESS,
        Ok(Err(error)) => error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(|it| &**it).or(panic.downcast_ref::<&str>().copied());
            error!(ERR_INTERN, "a bug in tagwire has caused a panic: {}", text.unwrap_or("without a message"))
        }
    };
    report(name, subject, &error)
}

#[cold]
fn report(name: &'static str, subject: Subject, error: &Error) -> i32 {
    catch_unwind(|| errhandler::report(name, subject, error)).unwrap_or(abi::ERR_INTERN)
}

/// For the few functions that return a value. Their arguments are plain numbers, so no conversion fails.
fn infallible<T: Default>(body: impl FnOnce() -> Result<T>) -> T {
    body().unwrap_or_default()
}

fn unsupported() -> Result<()> {
    Err(error!(ERR_UNSUPPORTED_OPERATION, "tagwire does not implement this function; see its manual's page on MPI"))
}

#[test]
fn a_panic_becomes_an_error_that_has_its_message() {
    let code = call("MPI_T_finalize", Subject::Tool, &mut || panic!("the {} is broken", "table"));
    assert_eq!(crate::error::class_of(code), Some(abi::ERR_INTERN));
    assert!(crate::error::describe(code).unwrap().ends_with("the table is broken"));
}
