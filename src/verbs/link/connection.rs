//! One queue pair as a stream of bytes, with the transfers that go beside the stream.

use std::{collections::VecDeque, io, ops::Range, sync::Arc};

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::{
    buffers::SendSlots,
    credit::{Credits, PROBE},
    rails::ChannelId,
    route::LocalEnd,
    windows::Operation,
};
use crate::{
    proto::AccessToken,
    verbs::adapter::{QueuePair, Region, SLOT_BYTES, Slot, Transfer},
};

pub enum Stage {
    /// The ends are exchanging addresses.
    Connecting(Box<LocalEnd>),
    /// Says how the probe fared. It waits for a send slot until `is_sent`.
    Proving {
        verdict: oneshot::Sender<Result<(), String>>,
        is_sent: bool,
    },
    Waiting,
    Attached(ChannelId),
}

/// What a transfer is for.
pub enum Purpose {
    /// These bytes of the message whose offer has this id.
    Part(u64, Range<usize>),
    Access(AccessToken, Box<Operation>),
}

/// What has happened on an attached queue pair.
pub enum PairEvent<'a> {
    Bytes(&'a [u8]),
    /// The transfer is complete.
    Moved(Purpose, Transfer),
    Room,
    Lost(&'a str),
}

pub struct Connection {
    pub pair: QueuePair,
    pub stage: Stage,
    pub credits: Credits,
    /// Why the pair was stopped. Nothing is posted from then on.
    pub failure: Option<String>,
    /// The message being gathered, with its length. A credit and a place in the send queue are free for it.
    pub open: Option<(Slot, usize)>,
    pub wants_receipt: bool,
    /// A write found no room.
    pub is_blocked: bool,
    pub can_read: bool,
    /// The stopped pair has let go of the receive queue.
    pub is_drained: bool,
    /// The windows that the peer may reach, by their context.
    pub windows: HashMap<u64, Arc<Region>>,
    /// Oldest first, which is the order in which they are posted and end.
    pub transfers: VecDeque<(Purpose, Transfer)>,
}

impl Connection {
    pub fn new(pair: QueuePair, end: LocalEnd) -> Connection {
        Connection {
            pair,
            stage: Stage::Connecting(Box::new(end)),
            credits: Credits::new(),
            failure: None,
            open: None,
            wants_receipt: false,
            is_blocked: false,
            can_read: false,
            is_drained: false,
            windows: HashMap::default(),
            transfers: VecDeque::new(),
        }
    }

    pub fn has_room(&self, slots: &SendSlots) -> bool {
        self.credits.can_send() && self.pair.room() > 0 && !slots.free.is_empty()
    }

    /// Copies a prefix of `bytes`, posting each message that it fills, and returns its length.
    pub fn write(&mut self, bytes: &[u8], slots: &mut SendSlots) -> io::Result<usize> {
        let mut rest = bytes;
        while !rest.is_empty() && self.failure.is_none() {
            if self.open.is_none() && self.has_room(slots) {
                self.open = slots.free.pop().map(|slot| (slot, 0));
            }
            let Some((slot, len)) = &mut self.open else { break };
            let (part, later) = rest.split_at(rest.len().min(SLOT_BYTES - *len));
            slot[*len..][..part.len()].copy_from_slice(part);
            *len += part.len();
            rest = later;
            if *len == SLOT_BYTES {
                self.flush(slots)?;
            }
        }
        Ok(bytes.len() - rest.len())
    }

    pub fn backlog(&self) -> usize {
        self.open.as_ref().map_or(0, |(_, len)| *len)
    }

    pub fn flush(&mut self, slots: &mut SendSlots) -> io::Result<()> {
        let Some((slot, len)) = self.open.take() else { return Ok(()) };
        self.pair.send(slot, len, self.credits.spend(), slots.are_scarce(), &mut slots.free)
    }

    /// Posts whatever is due and has room. Call it again after each of the pair's completions.
    pub fn advance(&mut self, slots: &mut SendSlots, read_bytes: u32) -> io::Result<()> {
        if self.failure.is_some() {
            return Ok(());
        }
        self.flush(slots)?;
        if let Stage::Proving { is_sent: is_sent @ false, .. } = &mut self.stage
            && let Some(zeros) = slots.zeros()
        {
            // Full packets, which a switch with a smaller MTU than the ports' would drop.
            *is_sent = true;
            self.pair.send_shared(zeros, PROBE)?;
        }
        if self.pair.room() > 0
            && let Some(note) = self.credits.take_due()
        {
            self.pair.send_note(note)?;
        }
        let begun = self.transfers.partition_point(|(_, transfer)| transfer.is_posted());
        for (_, transfer) in self.transfers.range_mut(begun..) {
            while !transfer.is_posted() && self.pair.room() > 0 {
                self.pair.transfer(transfer, read_bytes)?;
            }
            if !transfer.is_posted() {
                break;
            }
        }
        if self.wants_receipt {
            self.wants_receipt = !self.pair.ask_for_receipt()?;
        }
        Ok(())
    }

    /// The oldest transfer, if it is complete.
    pub fn take_transfer(&mut self) -> Option<(Purpose, Transfer)> {
        self.transfers.pop_front_if(|(_, transfer)| transfer.is_complete(&self.pair))
    }
}
