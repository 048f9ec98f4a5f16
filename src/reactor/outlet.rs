//! The engine's way out: passes each call of [`Links`] to the kind of link that a connection has.

use super::links::{Link, LinkSet};
use crate::memory::{Payload, Storage};
use crate::proto::wire::{HEADER_BYTES, Remote, ZeroCopy};
use crate::proto::{ConnId, Links};
use crate::verbs;

/// A rank's link to itself holds about this much.
const LOCAL_BYTES: usize = 64 << 10;

impl LinkSet {
    #[inline(never)]
    fn write_any(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        let taken = match &mut self.slots[conn.index()].link {
            Link::Shm(link) => link.write(head, body, self.hot.len()),
            Link::Tcp(link) => link.write(&mut self.sockets.driver, head, body),
            Link::Verbs(link) => link.channel.write(head, body),
            Link::Local(bytes) if bytes.len() < LOCAL_BYTES => {
                let body = &body[..body.len().min(LOCAL_BYTES)];
                bytes.extend_from_slice(head);
                bytes.extend_from_slice(body);
                head.len() + body.len()
            }
            Link::Local(_) => 0,
            Link::Gone(_) => return 0,
        };
        self.moved = self.moved.wrapping_add(taken as u64);
        // A blocked link is retried in every pass, which is no traffic.
        if taken > 0 || !self.slots[conn.index()].hot {
            self.mark_unflushed(conn);
        }
        taken
    }
}

impl Links for LinkSet {
    #[inline(always)]
    fn write_whole(&mut self, conn: ConnId, head: &[u8; HEADER_BYTES], body: &[u8], alone: bool) -> bool {
        let Some(slot) = self.slots.get_mut(conn.index()) else { return false };
        let Link::Shm(link) = &mut slot.link else { return false };
        if !link.write_small(head, body) {
            return false;
        }
        self.moved = self.moved.wrapping_add((head.len() + body.len()) as u64);
        if alone && !slot.unflushed && slot.hot && slot.written {
            slot.quiet_ticks = 0;
            link.flush();
        } else if !slot.unflushed {
            self.mark_unflushed(conn);
        }
        true
    }

    #[inline(always)]
    fn write(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        if let Ok(whole) = head.try_into()
            && self.write_whole(conn, whole, body, false)
        {
            return head.len() + body.len();
        }
        // A copy, so that the header need not be in memory on the way above.
        match <[u8; HEADER_BYTES]>::try_from(head) {
            Ok(head) => self.write_any(conn, &head, body),
            Err(_) => self.write_any(conn, head, body),
        }
    }

    #[inline]
    fn backlog(&self, conn: ConnId) -> usize {
        match self.slots.get(conn.index()).map(|slot| &slot.link) {
            Some(Link::Shm(link)) => link.backlog(),
            Some(Link::Tcp(link)) => link.backlog(),
            Some(Link::Verbs(link)) => link.channel.backlog(),
            Some(&Link::Gone(lost)) => lost,
            Some(Link::Local(_)) | None => 0,
        }
    }

    fn is_delivered(&mut self, conn: ConnId) -> bool {
        match &mut self.slots[conn.index()].link {
            Link::Shm(link) => {
                link.flush();
                true
            }
            Link::Tcp(link) => link.is_delivered(),
            Link::Verbs(_) => self.channel(conn).is_some_and(|channel| channel.is_delivered()),
            Link::Local(_) | Link::Gone(_) => true,
        }
    }

    fn zero_copy(&self, conn: ConnId, payload: &Payload) -> ZeroCopy {
        match &self.slots[conn.index()].link {
            Link::Shm(link) if link.can_register(payload) => ZeroCopy::View,
            Link::Verbs(_) if verbs::Link::is_worth_reading(payload) => ZeroCopy::Read,
            _ => ZeroCopy::None,
        }
    }

    fn register(&mut self, conn: ConnId, id: u64, payload: Payload) -> Result<Remote, Payload> {
        match &mut self.slots[conn.index()].link {
            Link::Shm(link) => link.register(id, payload),
            Link::Verbs(link) => link.channel.register(id, payload, link.is_trusted),
            _ => Err(payload),
        }
    }

    fn deregister(&mut self, conn: ConnId, id: u64, taken: bool) -> Option<Payload> {
        match &mut self.slots[conn.index()].link {
            Link::Shm(link) => link.deregister(id, taken),
            Link::Verbs(link) => link.channel.deregister(id),
            _ => None,
        }
    }

    fn fetch(&mut self, conn: ConnId, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        match self.channel(conn) {
            Some(channel) => channel.fetch(id, at, len, storage),
            None => Err(storage),
        }
    }

    fn view(&mut self, conn: ConnId, at: Remote, len: usize) -> Option<bytes::Bytes> {
        self.warm(conn);
        match &mut self.slots[conn.index()].link {
            Link::Shm(link) => link.view(at, len),
            _ => None,
        }
    }
}
