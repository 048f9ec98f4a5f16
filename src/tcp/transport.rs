//! A TCP link as a [`Transport`].

use std::os::fd::BorrowedFd;

use bytes::Bytes;
use rustix::event::epoll::EventFlags;

use super::sockets::Sockets;
use super::stream::Link;
use crate::memory::Payload;
use crate::transport::{Context, Flush, Followup, Polling, Receiver, Transport, Turn, Upkeep};

impl Transport for Link {
    type Shared = Sockets;

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket())
    }

    fn stop(&mut self, cx: Context<'_, Sockets>) -> Vec<Payload> {
        cx.shared.cool(cx.conn);
        cx.shared.multishot.forget(cx.conn, self);
        self.release_sent(&mut cx.common.jobs);
        self.keep_unsent();
        Vec::new()
    }

    #[inline]
    fn write(&mut self, cx: Context<'_, Sockets>, head: &[u8], body: &[u8]) -> usize {
        self.send(&mut cx.shared.driver, head, body)
    }

    fn would_keep(&self, len: usize) -> bool {
        self.suits_zero_copy(len)
    }

    fn write_kept(&mut self, cx: Context<'_, Sockets>, head: &[u8], body: &Bytes) -> usize {
        self.send_in_place(&mut cx.shared.driver, head, body)
    }

    #[inline]
    fn flush(&mut self, cx: Context<'_, Sockets>) -> Flush {
        self.encrypt_gathered();
        cx.shared.queue_flush(cx.conn);
        Flush::Batched
    }

    #[inline]
    fn backlog(&self) -> usize {
        Link::backlog(self)
    }

    fn undelivered(&mut self, _: Context<'_, Sockets>) -> usize {
        self.unacknowledged_bytes()
    }

    #[inline]
    fn warm(&mut self, cx: Context<'_, Sockets>) -> Polling {
        cx.shared.expect_traffic();
        Polling::Shared
    }

    #[inline(never)]
    fn read(&mut self, cx: Context<'_, Sockets>, receiver: &mut impl Receiver, _: Turn) -> Followup {
        cx.shared.read(self, cx.conn, cx.common, receiver);
        self.release_sent(&mut cx.common.jobs);
        // The poller does not watch a hot socket, so the only way to find room is to try.
        if self.unblock() { Followup::Flush } else { Followup::None }
    }

    fn arm(&mut self, cx: Context<'_, Sockets>, receiver: &mut impl Receiver) -> bool {
        cx.shared.cool(cx.conn);
        self.watch(&cx.common.poller, cx.conn).unwrap_or_else(|cause| receiver.handle_link_end(cx.conn, &cause));
        true
    }

    fn handle_event(&mut self, cx: Context<'_, Sockets>, flags: EventFlags) -> Followup {
        cx.shared.expect_traffic();
        if flags.contains(EventFlags::ERR) {
            self.release_sent(&mut cx.common.jobs);
        }
        if flags != EventFlags::OUT {
            cx.shared.queue_read(cx.conn);
        }
        if !flags.contains(EventFlags::OUT) {
            return Followup::None;
        }
        self.unblock();
        Followup::Flush
    }

    fn check_health(&mut self) -> Result<(), String> {
        self.check_host()
    }

    fn shrink(&mut self) -> Upkeep {
        self.free_buffer();
        if self.unacknowledged_bytes() == 0 { Upkeep::Finished } else { Upkeep::Needed }
    }
}
