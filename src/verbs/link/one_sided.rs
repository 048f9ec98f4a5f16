//! What goes beside a connection's stream: reads of registered messages, and accesses to windows.

use std::{io, sync::Arc};

use super::{
    connection::{Purpose, Registered},
    context::{DeviceContext, Key, explain},
};
use crate::{
    memory::{Payload, Storage, WindowMemory},
    proto::{AccessToken, OneSided, wire::Remote},
    verbs::adapter::{Region, SLOT_BYTES, Transfer},
};

impl DeviceContext {
    pub fn register(&mut self, key: Key, id: u64, payload: Payload, is_trusted: bool) -> Result<Remote, Payload> {
        let Some(connection) = self.connections.get_mut(&key) else { return Err(payload) };
        if payload.run_at(0).len() != payload.len() || connection.registered.contains_key(&id) {
            return Err(payload);
        }
        let domain = self.buffers.queues.domain();
        let cached = payload.lease().filter(|_| is_trusted).and_then(|lease| self.registrations.remote(domain, lease));
        let (remote, registered) = match cached {
            Some(remote) => (remote, Registered::Pooled(payload)),
            None => {
                Region::readable(domain, payload).map(|it| (it.remote(), Registered::Once(it))).map_err(declined)?
            }
        };
        connection.registered.insert(id, registered);
        Ok(remote)
    }

    pub fn deregister(&mut self, key: Key, id: u64) -> Option<Payload> {
        Some(self.connections.get_mut(&key)?.registered.remove(&id)?.release())
    }

    /// Stops the connection, and returns the payloads that it still has.
    pub fn deregister_all(&mut self, key: Key) -> Vec<Payload> {
        self.stop(key, String::new());
        let Some(connection) = self.connections.get_mut(&key) else { return Vec::new() };
        let mut payloads = connection.drop_transfers(&mut self.buffers.send);
        payloads.extend(connection.registered.drain().map(|(_, registered)| registered.release()));
        payloads
    }

    /// Starts to read `len` bytes that the peer has registered.
    pub fn fetch(&mut self, key: Key, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        let Some(connection) = self.connections.get_mut(&key).filter(|connection| connection.can_read) else {
            return Err(storage);
        };
        let read = Transfer::read(self.buffers.queues.domain(), (storage, len), None, at).map_err(declined)?;
        connection.transfers.push_back((Purpose::Fetch(id), read));
        self.advance(key);
        Ok(())
    }

    pub fn register_window(&mut self, key: Key, context: u64, memory: &Arc<WindowMemory>) -> Option<Remote> {
        let connection = self.connections.get_mut(&key)?;
        self.windows.retain(|_, region| region.strong_count() > 0);
        let region = match self.windows.get(&context).and_then(|region| region.upgrade()) {
            Some(region) => region,
            None => {
                Arc::new(Region::of_window(self.buffers.queues.domain(), memory).map_err(|it| declined(((), it))).ok()?)
            }
        };
        self.windows.insert(context, Arc::downgrade(&region));
        Some(connection.windows.entry(context).or_insert(region).remote())
    }

    pub fn deregister_window(&mut self, key: Key, context: u64) {
        self.connections.entry(key).and_modify(|connection| drop(connection.windows.remove(&context)));
    }

    pub fn access(&mut self, key: Key, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided> {
        let Some(connection) = self.connections.get_mut(&key) else { return Err(what) };
        let (domain, slots) = (self.buffers.queues.domain(), &mut self.buffers.send);
        let mut slot_for = |len| (len <= SLOT_BYTES && !slots.are_scarce()).then(|| slots.free.pop()).flatten();
        let transfer = match what {
            OneSided::Read(len) => {
                let storage = Storage::allocate(len).filter(|_| connection.can_read).ok_or(OneSided::Read(len))?;
                Transfer::read(domain, (storage, len), slot_for(len), at).map_err(declined).map_err(|_| what)?
            }
            OneSided::Write(payload) => {
                let slot = slot_for(payload.len());
                Transfer::write(domain, payload, slot, at).map_err(declined).map_err(OneSided::Write)?
            }
            OneSided::Nothing => Transfer::nothing(),
        };
        connection.transfers.push_back((Purpose::Access(token), transfer));
        self.advance(key);
        Ok(())
    }
}

fn declined<T>((buffer, error): (T, io::Error)) -> T {
    tracing::debug!("verbs: {}; copying instead", explain("cannot register a buffer", error));
    buffer
}
