//! The link from a worker to itself: from a rank to that rank, or from one end of a pair to the other.

use super::contract::{Context, Followup, Polling, Receiver, Transport};
use super::turn::Turn;
use crate::proto::ConnId;

/// A write is refused once this much is unread, and takes no more than this of a body.
const CAPACITY_BYTES: usize = 64 << 10;

/// On which connection the bytes of a link arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Destination {
    #[default]
    Itself,
    Twin(ConnId),
    /// The twin has hung up. The bytes are the last that it wrote, and the link's end follows them.
    Orphaned,
}

/// Holds the bytes between a write and the next read.
#[derive(Debug, Default)]
pub struct Loopback {
    bytes: Vec<u8>,
    destination: Destination,
}

impl Loopback {
    pub fn lead_to(&mut self, twin: ConnId) {
        self.destination = Destination::Twin(twin);
    }

    pub fn twin(&self) -> Option<ConnId> {
        if let Destination::Twin(twin) = self.destination { Some(twin) } else { None }
    }

    /// What is left of a link's twin once that link is removed.
    pub fn into_orphan(self) -> Loopback {
        Loopback { destination: Destination::Orphaned, ..self }
    }
}

impl Transport for Loopback {
    type Shared = ();

    fn write(&mut self, _: Context<'_, ()>, head: &[u8], body: &[u8]) -> usize {
        if self.bytes.len() >= CAPACITY_BYTES || self.destination == Destination::Orphaned {
            return 0;
        }
        let body = &body[..body.len().min(CAPACITY_BYTES)];
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(body);
        head.len() + body.len()
    }

    fn warm(&mut self, _: Context<'_, ()>) -> Polling {
        Polling::Direct
    }

    #[inline(never)]
    fn read(&mut self, cx: Context<'_, ()>, receiver: &mut impl Receiver, _: Turn) -> Followup {
        if !self.bytes.is_empty() {
            receiver.handle_bytes(self.twin().unwrap_or(cx.conn), &self.bytes);
            cx.common.meter.count_bytes(self.bytes.len());
            self.bytes.clear();
        }
        if self.destination == Destination::Orphaned {
            receiver.handle_link_end(cx.conn, "it dropped the connection");
        }
        Followup::None
    }

    fn arm(&mut self, cx: Context<'_, ()>, receiver: &mut impl Receiver) -> bool {
        self.bytes.is_empty() && !receiver.is_blocked(cx.conn) && self.destination != Destination::Orphaned
    }
}
