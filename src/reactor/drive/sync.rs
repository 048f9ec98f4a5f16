//! The primitives that differ under loom.

#[cfg(loom)]
pub use model::{Mutex, MutexGuard, contain_panic};

#[cfg(not(loom))]
pub use crate::panics::contain_panic;

/// A mutex that is unlocked with a plain store, and is never poisoned.
#[cfg(not(loom))]
pub type Mutex<T> = lock_api::Mutex<super::raw_lock::RawLock, T>;
#[cfg(not(loom))]
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, super::raw_lock::RawLock, T>;

#[cfg(loom)]
mod model {
    pub use loom::sync::MutexGuard;

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Mutex<T> {
            Mutex(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        /// A failed try is always followed by `lock`, so telling the two apart would only multiply the interleavings.
        pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            Some(self.lock())
        }
    }

    /// loom reports its findings by panicking.
    pub fn contain_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
        Some(work())
    }
}
