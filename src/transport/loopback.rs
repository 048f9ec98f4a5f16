//! The link from a rank to itself.

use super::contract::{Context, Followup, Polling, Receiver, Transport};
use super::turn::Turn;

/// A write is refused once this much is unread, and takes no more than this of a body.
const CAPACITY_BYTES: usize = 64 << 10;

/// Holds the bytes between a write and the next read.
#[derive(Debug, Default)]
pub struct Loopback(Vec<u8>);

impl Transport for Loopback {
    type Shared = ();

    fn write(&mut self, _: Context<'_, ()>, head: &[u8], body: &[u8]) -> usize {
        if self.0.len() >= CAPACITY_BYTES {
            return 0;
        }
        let body = &body[..body.len().min(CAPACITY_BYTES)];
        self.0.extend_from_slice(head);
        self.0.extend_from_slice(body);
        head.len() + body.len()
    }

    fn warm(&mut self, _: Context<'_, ()>) -> Polling {
        Polling::Direct
    }

    #[inline(never)]
    fn read(&mut self, cx: Context<'_, ()>, receiver: &mut impl Receiver, _: Turn) -> Followup {
        if !self.0.is_empty() {
            receiver.handle_bytes(cx.conn, &self.0);
            cx.common.meter.count_bytes(self.0.len());
            self.0.clear();
        }
        Followup::None
    }

    fn arm(&mut self, cx: Context<'_, ()>, receiver: &mut impl Receiver) -> bool {
        self.0.is_empty() && !receiver.is_blocked(cx.conn)
    }
}
