//! Keeps a panic in a user's code, such as a waker or a payload's destructor, from ending the library's threads.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `work`, and returns `None` if it panics. The panic hook has then told the user.
pub fn contain_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    // What a panic carries may itself panic when it is dropped. What that second panic carries is leaked.
    let discard = |carried| catch_unwind(AssertUnwindSafe(|| drop(carried))).unwrap_or_else(std::mem::forget);
    catch_unwind(AssertUnwindSafe(work)).map_err(discard).ok()
}
