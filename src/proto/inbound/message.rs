//! An incoming message that could not be delivered on the spot: unexpected, partly arrived, or only offered.

use slotmap::SlotMap;

use super::receive::{Combine, Lent};
use crate::memory::{Storage, cache};
use crate::proto::ids::{ConnId, InboxId, MessageId, RecvId};
use crate::proto::list::{Neighbours, linked_through};
use crate::proto::wire::{Envelope, Lane, OVERHEAD_BYTES, Offer, Refusal};

pub type Messages = SlotMap<MessageId, Message>;

/// Where a message's bytes go.
#[derive(Debug, Default)]
pub enum Place {
    /// Nowhere: they are not coming yet, the link has the storage, or they are thrown away.
    #[default]
    None,
    Own(Storage),
    Lent(Lent),
}

impl Place {
    /// Whether a link may have it, to read the message into.
    pub fn suits_a_link(&self) -> bool {
        match self {
            Place::None => false,
            Place::Own(_) => true,
            Place::Lent(lent) => lent.bytes.is_awaited(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Still with its sender.
    Offered,
    /// Wanted by a receive, but waiting for leave to allocate.
    AwaitingAllocation,
    /// Coming as an eager body or as data frames.
    Copying,
    /// The sender was asked to register it.
    Registering,
    /// The link is reading or viewing it, or is about to.
    Fetching,
    Whole,
}

/// Who gets a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// It is in no queue, and about to be given to one.
    Unlisted,
    Unexpected,
    /// A call that was offered out of turn, and that receives for any method must not see yet.
    OutOfTurn,
    Receive(RecvId),
    /// Nobody, but its bytes are under way and have to pass.
    Discard(Refusal),
}

/// What a message takes of the cap on memory that is allocated for receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    None,
    /// Its length counts against the cap.
    Counted,
    /// It is its sender's one message beyond the cap.
    Exempt,
}

/// How near a message is to being of use to a receive that takes only whole ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    /// Or a probe has reported it, so that it must not be passed over.
    Whole,
    Arriving,
    Offered,
    /// Asked for, but its sender is slow or stopped.
    Overdue,
}

#[derive(Debug)]
pub struct Message {
    pub conn: ConnId,
    pub inbox: InboxId,
    /// The id of the peer that sent it, if that peer is gone and the inbox is not its own.
    pub former_peer: Option<usize>,
    pub envelope: Envelope,
    pub order: u64,
    pub len: usize,
    pub arrived: usize,
    pub place: Place,
    pub stage: Stage,
    pub claim: Claim,
    /// Set while the offer is open.
    pub offer: Option<Offer>,
    /// The sender keeps the bytes until it is told `Done`.
    pub kept: bool,
    /// The sender has taken its offer back, and answers no pull.
    pub is_withdrawn: bool,
    /// What it takes of the window or the budget while it is unexpected.
    pub charged_bytes: usize,
    /// It was charged to a budget that had no room for it.
    pub is_overdraft: bool,
    pub allocation: Allocation,
    pub was_probed: bool,
    pub is_overdue: bool,
    /// How much had arrived when it was last checked for being overdue.
    pub arrived_at_check: Option<usize>,
    /// So much arrives with it that the cache would not keep it.
    pub outruns_cache: bool,
    /// The start of an element whose end has not arrived.
    carry: [u8; 16],
    /// Among the messages of its inbox that receives are bound to.
    neighbours: Neighbours<MessageId>,
}

linked_through!(Message, MessageId, 0, neighbours);

impl Message {
    pub fn new(conn: ConnId, inbox: InboxId, envelope: Envelope, order: u64, len: usize, stage: Stage) -> Message {
        Message {
            conn,
            inbox,
            former_peer: None,
            envelope,
            order,
            len,
            arrived: 0,
            place: Place::None,
            stage,
            claim: Claim::Unlisted,
            offer: None,
            kept: false,
            is_withdrawn: false,
            charged_bytes: 0,
            is_overdraft: false,
            allocation: Allocation::None,
            was_probed: false,
            is_overdue: false,
            arrived_at_check: None,
            outruns_cache: false,
            carry: [0; 16],
            neighbours: Neighbours::default(),
        }
    }

    /// A message that has arrived in `storage`.
    pub fn whole(conn: ConnId, inbox: InboxId, envelope: Envelope, order: u64, storage: Storage) -> Message {
        let len = storage.as_slice().len();
        Message {
            place: Place::Own(storage),
            arrived: len,
            ..Message::new(conn, inbox, envelope, order, len, Stage::Whole)
        }
    }

    pub fn lane(&self) -> Lane {
        Lane::of(self.envelope.context)
    }

    /// What keeping it takes of the budget.
    pub fn cost(&self) -> usize {
        cache::footprint(self.len).saturating_add(OVERHEAD_BYTES)
    }

    pub fn is_sync(&self) -> bool {
        self.offer.is_some_and(|offer| offer.sync)
    }

    /// Whether the sender has been asked for the bytes, or sent them unasked.
    pub fn is_pulled(&self) -> bool {
        !matches!(self.stage, Stage::Offered | Stage::AwaitingAllocation)
    }

    pub fn readiness(&self) -> Readiness {
        match self.stage {
            _ if self.was_probed => Readiness::Whole,
            Stage::Whole => Readiness::Whole,
            Stage::Offered => Readiness::Offered,
            _ if self.is_overdue => Readiness::Overdue,
            _ => Readiness::Arriving,
        }
    }

    /// Puts `bytes` behind those that have arrived. The caller counts them.
    pub fn fill(&mut self, mut bytes: &[u8]) {
        match &mut self.place {
            Place::None => {}
            Place::Own(storage) if self.outruns_cache => storage.extend_past_cache(bytes),
            Place::Own(storage) => storage.extend(bytes),
            Place::Lent(lent) => {
                let Some(Combine { unit, .. }) = lent.combine else { return lent.put(self.arrived, bytes) };
                let carried = self.arrived % unit;
                let mut at = self.arrived - carried;
                if carried > 0 {
                    let (run, rest) = bytes.split_at(bytes.len().min(unit - carried));
                    self.carry[carried..][..run.len()].copy_from_slice(run);
                    if carried + run.len() < unit {
                        return;
                    }
                    lent.put(at, &self.carry[..unit]);
                    (at, bytes) = (at + unit, rest);
                }
                let (whole, tail) = bytes.split_at(bytes.len() - bytes.len() % unit);
                lent.put(at, whole);
                self.carry[..tail.len()].copy_from_slice(tail);
            }
        }
    }

    /// Has the rest arrive in `place`, and moves there what has arrived.
    pub fn move_to(&mut self, place: Place) {
        if let Place::Own(early) = std::mem::replace(&mut self.place, place) {
            self.arrived = 0;
            self.fill(early.as_slice());
            self.arrived = early.as_slice().len();
        }
    }
}
