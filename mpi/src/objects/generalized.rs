//! Generalized requests, which the program itself completes.

use std::sync::Mutex;
use std::task::Poll;

use crate::abi::Status;
use crate::edge::{Language, RequestCallbacks};
use crate::error::Result;
use crate::lock;

/// Its resources are freed when it has been both completed and released.
pub struct Generalized(Mutex<State>);

#[derive(Clone, Copy)]
struct State {
    callbacks: RequestCallbacks,
    is_complete: bool,
    is_released: bool,
}

impl Generalized {
    pub fn new(callbacks: RequestCallbacks) -> Generalized {
        Generalized(Mutex::new(State { callbacks, is_complete: false, is_released: false }))
    }

    /// A copy, since callbacks must run with nothing locked.
    fn state(&self) -> State {
        *lock(&self.0)
    }

    pub fn set_language(&self, language: Language) {
        lock(&self.0).callbacks.language = language;
    }

    pub fn is_complete(&self) -> bool {
        self.state().is_complete
    }

    /// Says whether it is now to be freed.
    pub fn complete(&self) -> bool {
        let mut state = lock(&self.0);
        state.is_complete = true;
        state.is_released
    }

    /// The same.
    pub fn release(&self) -> bool {
        let mut state = lock(&self.0);
        state.is_released = true;
        state.is_complete
    }

    /// A signal follows its completion, so it needs no waker.
    pub fn poll(&self) -> Poll<Result<Status>> {
        let state = self.state();
        if state.is_complete { Poll::Ready(state.callbacks.query()) } else { Poll::Pending }
    }

    pub fn cancel(&self) -> Result<()> {
        let state = self.state();
        state.callbacks.cancel(state.is_complete)
    }

    pub fn free(&self) -> Result<()> {
        self.state().callbacks.free()
    }
}
