//! How much memory this process may lock, which registering does.

use std::os::unix::fs::MetadataExt;

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

/// The kernel gives the machine's first user namespace this number.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// How many bytes this process may register.
pub fn lockable_bytes() -> usize {
    let has_capability = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    // The capability counts only there, and so not in a rootless container. A kernel without namespaces has no such file.
    let counts = || std::fs::metadata("/proc/self/ns/user").map_or(true, |it| it.ino() == FIRST_USER_NAMESPACE);
    if has_capability && counts() { usize::MAX } else { locked_memory_limit() }
}

/// `ulimit -l`, in bytes.
pub(super) fn locked_memory_limit() -> usize {
    getrlimit(Resource::Memlock).current.map_or(usize::MAX, |bytes| bytes.try_into().unwrap_or(usize::MAX))
}
