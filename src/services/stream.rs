//! Byte streams: many on one peer, each a pair of tags.
//!
//! Each write is a message, which waits unexpected at the other end until it is read. The reader returns credit for
//! what it has taken, so one stream's unread bytes are few.

use crate::proto::wire::{OVERHEAD_BYTES, Version, context};
use crate::proto::{ConnId, Engine, Route};

/// The credit that each direction starts with.
const WINDOW_BYTES: usize = 256 << 10;
/// The most that one write takes, and the step in which credit goes back.
const PIECE_BYTES: usize = 64 << 10;

/// The `aux` word of a data message.
pub const MORE: u64 = 0;
pub const END: u64 = 1;
/// In place of credit: the reader is gone.
pub const STOP: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Opener,
    Acceptor,
}

/// One end's account of a stream.
#[derive(Debug)]
pub struct StreamState {
    conn: ConnId,
    /// Of incoming messages; outgoing ones have the lowest bit flipped.
    tag: u64,
    /// What a write takes of the credit beyond its length.
    write_cost_bytes: usize,
    /// A piece, or the connection's limit on messages if that is less.
    longest_write: usize,
    credit_bytes: usize,
    /// Credit that the other end has not been given back.
    owed_bytes: usize,
    /// The other end has dropped the stream.
    is_stopped: bool,
}

impl StreamState {
    /// The next stream that this end opens or accepts.
    pub fn start(engine: &mut Engine, conn: ConnId, side: Side) -> StreamState {
        let open = |context| engine.open_next_channel(conn, context, side == Side::Acceptor);
        let [tag, _] = [context::STREAM_DATA, context::STREAM_CREDIT].map(open);
        if side == Side::Acceptor {
            engine.announce_accepted(conn, tag);
        }
        let agreement = engine.agreement(conn);
        StreamState {
            conn,
            tag,
            // What the receive budget charges, so that a stream of tiny writes takes no more of it than any other.
            write_cost_bytes: if agreement.version >= Version::V2 { OVERHEAD_BYTES } else { 64 },
            longest_write: agreement.max_message_bytes.clamp(1, PIECE_BYTES as u64) as usize,
            credit_bytes: WINDOW_BYTES,
            owed_bytes: 0,
            is_stopped: false,
        }
    }

    pub fn route(&self, context: u64) -> Route {
        Route::peer(Some(self.conn), context)
    }

    pub fn incoming_tag(&self) -> u64 {
        self.tag
    }

    pub fn outgoing_tag(&self) -> u64 {
        self.tag ^ 1
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// How many bytes the next write may take.
    pub fn room(&self) -> usize {
        self.longest_write.min(self.credit_bytes.saturating_sub(self.write_cost_bytes))
    }

    pub fn on_write(&mut self, len: usize) {
        self.credit_bytes -= len + self.write_cost_bytes;
    }

    /// Takes the `aux` word of a credit message.
    pub fn on_credit(&mut self, aux: u64) {
        match aux {
            STOP => self.is_stopped = true,
            bytes => self.credit_bytes += bytes.min((WINDOW_BYTES - self.credit_bytes) as u64) as usize,
        }
    }

    /// A piece of `len` bytes has been taken. Returns the credit to send back, if it is time for that.
    pub fn on_read(&mut self, len: usize) -> Option<u64> {
        self.owed_bytes += len + self.write_cost_bytes;
        (self.owed_bytes >= PIECE_BYTES).then(|| std::mem::take(&mut self.owed_bytes) as u64)
    }

    /// Throws away what has come, and will come, for the stream, which must have no receive left.
    pub fn end(&self, engine: &mut Engine) {
        for context in [context::STREAM_DATA, context::STREAM_CREDIT] {
            engine.close_channel(self.route(context), self.tag);
        }
    }
}
