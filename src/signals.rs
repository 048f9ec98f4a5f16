//! Keeps the host program's signals away from the library's threads.

use std::io;

/// Starts a thread that takes none of the host program's signals.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: the sets are initialised by the calls that take them, and this thread's mask is put back as it was. The
    // new thread inherits the full one, so there is no moment at which it could take a signal.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(drop)
    }
}
