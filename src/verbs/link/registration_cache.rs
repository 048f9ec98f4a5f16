//! Registrations of `Worker::alloc` blocks, which are made once and serve every later send of the block.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    memory::pool::{self, Lease},
    proto::wire::Remote,
    verbs::adapter::{Domain, Region, lockable_bytes},
};

/// Each registration owns a share of its pool region, so its address cannot come to mean other memory.
pub struct RegistrationCache {
    by_address: HashMap<usize, Region<Arc<pool::Region>>>,
    /// How much more may be registered.
    room_bytes: usize,
}

impl RegistrationCache {
    pub fn new() -> RegistrationCache {
        RegistrationCache { by_address: HashMap::default(), room_bytes: lockable_bytes() / 4 }
    }

    /// Where a peer can read `lease`, for as long as the pool keeps its block; `None` if that would lock too much.
    pub fn remote(&mut self, domain: &Arc<Domain>, lease: &Lease) -> Option<Remote> {
        let (address, len) = (lease.as_slice().as_ptr().addr(), lease.as_slice().len());
        if let Some(region) = self.by_address.get(&address).filter(|region| region.len() >= len) {
            return Some(region.remote());
        }
        // The block's earlier transfer is over, or it would not be on lease again.
        self.room_bytes += self.by_address.remove(&address).map_or(0, |shorter| shorter.len());
        self.trim();
        let room_bytes = self.room_bytes.checked_sub(len)?;
        let region = Region::of_block(domain, lease).ok()?;
        self.room_bytes = room_bytes;
        Some(self.by_address.entry(address).or_insert(region).remote())
    }

    /// Deregisters the regions that the pool has retired.
    pub fn trim(&mut self) {
        let retired = self.by_address.extract_if(|_, region| region.pool_region().is_retired());
        self.room_bytes += retired.map(|(_, region)| region.len()).sum::<usize>();
    }
}
