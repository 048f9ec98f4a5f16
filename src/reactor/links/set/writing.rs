//! What the engine asks of the links, and the flushing of what it has written.

use std::sync::Arc;

use bytes::Bytes;

use super::LinkSet;
use crate::memory::{Payload, Storage, WindowMemory};
use crate::proto::wire::{HEADER_BYTES, Remote, ZeroCopy};
use crate::proto::{AccessToken, ConnId, Links, OneSided};
use crate::reactor::links::link::{Link, with_transport};
use crate::transport::{Context, Flush, Receiver, Transport};
use crate::{Result, shm, tcp};

impl LinkSet {
    /// Whether [`LinkSet::flush`] has anything to do.
    #[inline]
    pub fn has_unflushed(&self) -> bool {
        self.last_written.is_some() | !self.unflushed.is_empty()
    }

    /// Whether fewer links wait for it than make a batch, and the last in line is a socket.
    pub fn is_gathering_batch(&self) -> bool {
        let last = self.last_written.as_ref().or(self.unflushed.as_slice().last());
        self.unflushed.len() + 1 < tcp::BATCH && last.is_none_or(|&conn| tcp::Table::get(&self.slots, conn).is_some())
    }

    /// How often [`LinkSet::flush`] has been called.
    #[inline]
    pub fn flushes(&self) -> u64 {
        self.flushes
    }

    /// Passes on what was written.
    #[inline]
    pub fn flush(&mut self, receiver: &mut impl Receiver) {
        self.flushes += 1;
        let mut last = self.last_written.take().filter(|&conn| !self.unflushed.contains(conn));
        while let Some(conn) = last.take().or_else(|| self.unflushed.pop()) {
            if dispatch!(self, conn, |link, cx| link.flush(cx)) == Flush::Done {
                receiver.handle_flushed(self, conn);
            }
        }
        if self.sockets.has_batch() {
            self.flush_sockets(receiver);
        }
    }

    fn flush_sockets(&mut self, receiver: &mut impl Receiver) {
        self.sockets.flush_batch(&mut self.slots, &mut self.common, receiver);
        while let Some(conn) = self.sockets.pop_flushed() {
            receiver.handle_flushed(self, conn);
        }
    }

    /// Whether `conn` goes through shared memory, where a flush takes no system call and leaves no backlog.
    #[inline(always)]
    pub fn is_ring(&self, conn: ConnId) -> bool {
        matches!(self.slots.0[conn.index()].link, Link::Shm(_))
    }

    /// Flushes `conn` at once if it is such a link, and says whether it did. [`Receiver::handle_flushed`] follows, at the
    /// next [`LinkSet::flush`], only for writes before the latest.
    #[inline(always)]
    pub fn flush_if_cheap(&mut self, conn: ConnId) -> bool {
        let Link::Shm(link) = &mut self.slots.0[conn.index()].link else { return false };
        self.last_written.take_if(|last| *last == conn);
        link.publish();
        true
    }

    /// Has `conn` flushed, polled for an answer, and looked after.
    #[inline(always)]
    pub(super) fn note_write(&mut self, conn: ConnId) {
        let slot = &mut self.slots.0[conn.index()];
        slot.quiet_ticks = 0;
        if !slot.is_busy {
            self.tend_and_warm(conn);
        }
        if let Some(earlier) = self.last_written.replace(conn) {
            self.unflushed.insert(earlier);
        }
    }

    #[inline(never)]
    fn tend_and_warm(&mut self, conn: ConnId) {
        self.tended.insert(conn);
        self.warm(conn);
        let slot = &mut self.slots.0[conn.index()];
        (slot.written, slot.is_busy) = (true, self.hot.contains(conn));
    }

    #[inline(never)]
    fn write_any(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        let taken = dispatch!(self, conn, |link, cx| link.write(cx, head, body));
        self.count_written(conn, taken)
    }

    #[inline]
    fn count_written(&mut self, conn: ConnId, taken: usize) -> usize {
        self.common.meter.count_bytes(taken);
        // A hot link that is blocked is tried again in every pass, which is no traffic.
        if taken > 0 || !(self.hot.contains(conn) || matches!(self.slots.0[conn.index()].link, Link::Gone(_))) {
            self.note_write(conn);
        }
        taken
    }
}

impl Links for LinkSet {
    #[inline(always)]
    fn write(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        let Ok(header) = <&[u8; HEADER_BYTES]>::try_from(head) else { return self.write_any(conn, head, body) };
        if let Link::Shm(link) = &mut self.slots.0[conn.index()].link
            && link.write_small(header, body)
        {
            self.common.meter.count_bytes(head.len() + body.len());
            self.note_write(conn);
            return head.len() + body.len();
        }
        // A copy, so that the header need not be in memory on the way above.
        self.write_any(conn, &{ *header }, body)
    }

    fn would_keep(&self, conn: ConnId, len: usize) -> bool {
        with_transport!(&self.slots.0[conn.index()].link, |link| link.would_keep(len))
    }

    fn write_kept(&mut self, conn: ConnId, head: &[u8], body: &Bytes) -> usize {
        let taken = dispatch!(self, conn, |link, cx| link.write_kept(cx, head, body));
        self.count_written(conn, taken)
    }

    #[inline]
    fn backlog(&self, conn: ConnId) -> usize {
        self.slots.0.get(conn.index()).map_or(0, |slot| with_transport!(&slot.link, |link| link.backlog()))
    }

    fn undelivered(&mut self, conn: ConnId) -> usize {
        dispatch!(self, conn, |link, cx| link.undelivered(cx))
    }

    fn zero_copy(&self, conn: ConnId, payload: &Payload) -> ZeroCopy {
        with_transport!(&self.slots.0[conn.index()].link, |link| link.zero_copy(payload))
    }

    fn is_registered(&self, conn: ConnId, payload: &Payload) -> bool {
        self.adapter(conn).is_some_and(|channel| channel.is_registered(payload))
    }

    fn needs_no_registration(&self, conn: ConnId) -> bool {
        self.is_ring(conn)
    }

    fn stage(&mut self, conn: ConnId, bytes: &[u8]) -> Option<Payload> {
        self.adapter(conn)?.stage(bytes)
    }

    fn register(&mut self, conn: ConnId, id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        dispatch!(self, conn, |link, cx| link.register(cx, id, payload))
    }

    fn deregister(&mut self, conn: ConnId, id: u64, taken: bool) -> Option<Payload> {
        with_transport!(&mut self.slots.0[conn.index()].link, |link| link.deregister(id, taken))
    }

    fn fetch(&mut self, conn: ConnId, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        self.warm(conn);
        dispatch!(self, conn, |link, cx| link.fetch(cx, id, at, len, storage))
    }

    fn view(&mut self, conn: ConnId, at: Remote, len: usize) -> Option<Bytes> {
        self.warm(conn);
        dispatch!(self, conn, |link, cx| link.view(cx, at, len))
    }

    fn is_one_sided(&self, conn: ConnId) -> bool {
        self.adapter(conn).is_some()
    }

    fn register_window(&mut self, conn: ConnId, context: u64, memory: &Arc<WindowMemory>) -> Option<Remote> {
        self.adapter(conn)?.register_window(context, memory)
    }

    fn deregister_window(&mut self, conn: ConnId, context: u64) {
        self.adapter(conn).into_iter().for_each(|channel| channel.deregister_window(context));
    }

    fn access(&mut self, conn: ConnId, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided> {
        self.warm(conn);
        match self.adapter(conn) {
            Some(channel) => channel.access(token, at, what),
            None => Err(what),
        }
    }
}
