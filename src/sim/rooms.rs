//! The memory that simulated users lend to receives of any length.

use std::collections::BTreeMap;

use crate::memory::{Lender, LoanMut, Storage};
use crate::proto::RecvTarget;

/// By the receive's number in the ledger. A room lasts as long as the run, since a link may outlive its receive.
#[derive(Default)]
pub struct Rooms(BTreeMap<usize, Vec<u8>>, Lender);

impl Rooms {
    /// Half of the loans are of the kind that a link may be given.
    pub fn lend(&mut self, receive: usize, len: usize) -> RecvTarget {
        let room = self.0.entry(receive).or_insert(vec![0; len]).as_mut_slice().into();
        // SAFETY: the vector is kept until the run has ended, and is read only when its receive has.
        RecvTarget::UpTo(unsafe { if receive.is_multiple_of(2) { self.1.lend_mut(room) } else { LoanMut::new(room) } })
    }

    pub fn is_lent(&self, receive: usize) -> bool {
        self.0.contains_key(&receive)
    }

    /// If the message is in the receive's room, puts a copy of it in `target`.
    pub fn copy_out(&self, receive: usize, target: &mut RecvTarget) {
        let len = match target {
            RecvTarget::Lent(lent) => lent.bytes.len(),
            RecvTarget::Exact(len) => *len,
            _ => return,
        };
        *target = RecvTarget::Buffer(Storage::copy_of(&self.0[&receive][..len]).unwrap());
    }
}
