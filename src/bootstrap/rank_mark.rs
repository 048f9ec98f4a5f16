//! Tells a rank from a program that the rank has started, which inherits all of its variables.
//!
//! A library cannot safely change its process's environment. So a rank marks itself with a named mapping, which its
//! descendants can see in `/proc`. The mapping takes neither memory nor a descriptor, and lasts as long as the process.

use std::sync::{Mutex, PoisonError};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{MapFlags, ProtFlags, mmap},
};

use super::ancestors::Ancestor;

/// The marks that this process carries.
static CARRIED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Stands for one rank of one job.
pub(super) struct RankMark(String);

impl RankMark {
    pub fn new(identity: &str) -> RankMark {
        RankMark(format!("tagwire-rank-{:.32}", blake3::hash(identity.as_bytes()).to_hex().as_str()))
    }

    pub fn is_on(&self, process: &Ancestor) -> bool {
        process.mappings().contains(&self.0)
    }

    /// Marks this process. Where `memfd_create` is refused it stays unmarked, and its children are taken for ranks.
    pub fn put_on(self) {
        let mut carried = CARRIED.lock().unwrap_or_else(PoisonError::into_inner);
        if carried.contains(&self.0) {
            return;
        }
        let mapped = memfd_create(&self.0, MemfdFlags::CLOEXEC).and_then(|file| {
            // SAFETY: the kernel chooses an unused address, and nothing ever reads or writes there.
            unsafe { mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0) }
        });
        carried.extend(mapped.is_ok().then_some(self.0));
    }
}
