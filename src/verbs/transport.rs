//! A queue pair as a [`Transport`]. What arrives on it is reported by the [`Port`].

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use rustix::event::epoll::EventFlags;

use super::{Channel, port::Port};
use crate::{
    memory::{Payload, Storage, pool::Pool},
    proto::wire::{Remote, ZeroCopy},
    transport::{Context, Flush, Followup, Polling, Transport},
};

/// A way to one other process.
#[derive(Debug)]
pub struct Link {
    // The queue pair stops before the peer sees the hang-up.
    channel: Box<dyn Channel>,
    /// Readable only when the connection has ended.
    socket: socket2::Socket,
}

impl Link {
    /// `socket` must have keepalive on.
    pub fn new(channel: Box<dyn Channel>, socket: socket2::Socket) -> Link {
        Link { channel, socket }
    }

    pub fn channel(&self) -> &dyn Channel {
        &*self.channel
    }
}

impl Transport for Link {
    type Shared = Port;

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn trust(&mut self, pool: &Pool, _: &str) {
        self.channel.trust(pool);
    }

    fn start(&mut self, cx: Context<'_, Port>) {
        self.channel.attach(cx.conn);
    }

    /// The fabric drops the payloads itself, once it has ended their registrations.
    fn stop(&mut self, cx: Context<'_, Port>) -> Vec<Payload> {
        cx.shared.warm();
        Vec::new()
    }

    fn write(&mut self, _: Context<'_, Port>, head: &[u8], body: &[u8]) -> usize {
        self.channel.write(head, body)
    }

    fn flush(&mut self, _: Context<'_, Port>) -> Flush {
        self.channel.flush();
        Flush::Done
    }

    fn backlog(&self) -> usize {
        self.channel.backlog()
    }

    fn undelivered(&mut self, cx: Context<'_, Port>) -> usize {
        cx.shared.warm();
        self.channel.undelivered()
    }

    #[inline]
    fn warm(&mut self, cx: Context<'_, Port>) -> Polling {
        cx.shared.warm();
        Polling::Shared
    }

    fn handle_event(&mut self, cx: Context<'_, Port>, _: EventFlags) -> Followup {
        cx.common.poller.remove(self.socket.as_fd());
        self.channel.stop(match self.socket.take_error() {
            Ok(Some(error)) if error.kind() != io::ErrorKind::ConnectionReset => {
                "its host has been silent for too long (TAGWIRE_PEER_TIMEOUT)"
            }
            _ => "its end of the connection has gone",
        });
        Followup::Warm
    }

    fn zero_copy(&self, payload: &Payload) -> ZeroCopy {
        if self.channel.is_worth_reading(payload) { ZeroCopy::Read } else { ZeroCopy::None }
    }

    fn register(&mut self, cx: Context<'_, Port>, id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        cx.shared.warm();
        self.channel.register(id, payload)
    }

    fn deregister(&mut self, id: u64, taken: bool) -> Option<Payload> {
        self.channel.deregister(id, taken)
    }

    fn fetch(&mut self, cx: Context<'_, Port>, id: u64, at: Remote, len: usize, into: Storage) -> Result<(), Storage> {
        cx.shared.warm();
        self.channel.fetch(id, at, len, into)
    }
}
