//! Accesses to windows. They keep their order, and so go over the first queue pair alone, and register on the spot.

use std::sync::Arc;

use super::{
    connection::Purpose,
    context::explain,
    pinned::{Pinned, Sink, Source},
    rails::{ChannelId, News, Rails},
};
use crate::{
    memory::{Payload, Storage, WindowMemory},
    proto::{AccessToken, Accessed, OneSided, wire::Remote},
    verbs::adapter::{Access, Direction, Local, Region, SLOT_BYTES, Transfer},
};

/// This end's buffer of an access.
pub enum Operation {
    Get(Pinned<Sink>),
    Put(Pinned<Source>),
    /// The bytes go through a slot.
    ShortGet(Storage),
    ShortPut(Payload),
    Nothing,
}

impl Rails {
    /// All of a port's connections share one registration of each window.
    pub fn register_window(&mut self, id: ChannelId, window: u64, memory: &Arc<WindowMemory>) -> Option<Remote> {
        let (context, key) = self.stream(id);
        context.windows.retain(|_, region| region.strong_count() > 0);
        let known = context.windows.get(&window).and_then(|region| region.upgrade());
        match known.map_or_else(|| Region::new(context.domain(), memory.clone(), Access::ReadAndWrite), Ok) {
            Ok(region) => {
                context.windows.insert(window, Arc::downgrade(&region));
                let region = context.connections.get_mut(&key)?.windows.entry(window).or_insert(region);
                Some(Remote { address: region.address(), key: region.remote_key().into() })
            }
            Err(error) => {
                let line = explain("cannot register a window, so its accesses go as messages", error);
                self.news.push_back((id, News::Fallback(line)));
                None
            }
        }
    }

    pub fn deregister_window(&mut self, id: ChannelId, window: u64) {
        let (context, key) = self.stream(id);
        context.connections.entry(key).and_modify(|connection| drop(connection.windows.remove(&window)));
    }

    pub fn access(&mut self, id: ChannelId, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided> {
        let (direction, len, (local, operation)) = match what {
            OneSided::Read(len) => (Direction::Read, len, self.prepare_get(id, len).ok_or(what)?),
            OneSided::Write(payload) => {
                (Direction::Write, payload.len(), self.prepare_put(id, payload).map_err(OneSided::Write)?)
            }
            OneSided::Nothing => (Direction::Write, 0, (Local::Nothing, Operation::Nothing)),
        };
        let (context, key) = self.stream(id);
        context.start_transfer(
            key,
            Purpose::Access(token, Box::new(operation)),
            Transfer::new(direction, local, len, at),
        );
        Ok(())
    }

    fn prepare_get(&mut self, id: ChannelId, len: usize) -> Option<(Local, Operation)> {
        let (context, key) = self.stream(id);
        let (storage, domain) = (context.can_read(key).then(|| Storage::allocate(len))??, context.domain().clone());
        if let Some(slot) = (len <= SLOT_BYTES).then(|| context.buffers.send.spare()).flatten() {
            return Some((Local::Slot(slot), Operation::ShortGet(storage)));
        }
        let mut sink = Pinned::sink(storage, len, &mut self.lasting, (vec![domain.clone()], Access::None)).register();
        self.note_registered(id, &mut sink);
        Some((sink.local(&domain, 0)?, Operation::Get(sink)))
    }

    fn prepare_put(&mut self, id: ChannelId, payload: Payload) -> Result<(Local, Operation), Payload> {
        let (context, bytes) = (self.stream(id).0, payload.run_at(0));
        if let Some(mut slot) = (bytes.len() <= SLOT_BYTES).then(|| context.buffers.send.spare()).flatten() {
            slot[..bytes.len()].copy_from_slice(bytes);
            return Ok((Local::Slot(slot), Operation::ShortPut(payload)));
        }
        let domain = context.domain().clone();
        self.adopt_from_pool(id, bytes);
        let terms = (vec![domain.clone()], Access::None);
        let mut source = Pinned::source_or_copy(payload, &mut self.lasting, terms).register();
        self.note_registered(id, &mut source);
        match source.local(&domain, 0) {
            Some(local) => Ok((local, Operation::Put(source))),
            None => Err(source.release()),
        }
    }

    /// `transfer` is complete.
    pub fn finish_access(&mut self, rail: usize, mut operation: Operation, transfer: Transfer) -> Accessed {
        let len = transfer.len;
        if let Some(slot) = transfer.into_slot() {
            if let Operation::ShortGet(storage) = &mut operation {
                storage.extend(&slot[..len]);
            }
            self.context(rail).buffers.send.free.push(slot);
        }
        match operation {
            // SAFETY: the transfer was a read of all of it.
            Operation::Get(sink) => Accessed::Read(unsafe { sink.release_filled() }),
            Operation::Put(source) => Accessed::Written(source.release()),
            Operation::ShortGet(storage) => Accessed::Read(storage),
            Operation::ShortPut(payload) => Accessed::Written(payload),
            Operation::Nothing => Accessed::Nothing,
        }
    }
}
