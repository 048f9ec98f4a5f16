//! Tells what a forked child has inherited from what it has made itself.
//!
//! The child has none of the library's threads or shared mappings, and its descriptors are its parent's sockets.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{Error, ErrorKind};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that something was made in.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Default for Origin {
    /// This one.
    fn default() -> Origin {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler only touches an atomic.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        Origin(FORKS.load(Relaxed))
    }
}

impl Origin {
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    pub fn check(self) -> Result<(), Error> {
        if self.is_inherited() { Err(inherited()) } else { Ok(()) }
    }
}

#[cold]
pub fn inherited() -> Error {
    let text = "this process was forked from the one that made the worker, and cannot use it; make a new worker here";
    Error::new(ErrorKind::InvalidInput, text)
}
