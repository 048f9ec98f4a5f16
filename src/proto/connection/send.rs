//! One send.
//!
//! ```text
//!            credit            written            the link has passed it on
//! Queued ------------> Writing -------> Draining ---------------------------> Done
//!    |                                     ^                                   ^
//!    | offer            pull               | written                           |
//!    +------> Offered <========> Pulled ---+                                   |
//!              |  ^    written,    ^                                           |
//!              |  |    and kept    | pull of a copy                            |
//!              |  +--- Registering-+-> Registered ------------- done ----------+
//!              +---------------------- refusal, or done if kept ---------------+
//! ```
//!
//! A send whose address goes in its offer starts as `Registered`. One that the link takes whole within its call never
//! gets here.

use slotmap::SlotMap;

use crate::Error;
use crate::memory::{Loan, Payload};
use crate::proto::ids::{ConnId, SendId};
use crate::proto::list::{Neighbours, linked_through};
use crate::proto::output::Owner;
use crate::proto::wire::{Envelope, Lane, Remote};

pub type Sends = SlotMap<SendId, Send>;

/// The bytes of a send.
#[derive(Debug)]
pub enum Body {
    Owned(Payload),
    Lent(Loan),
}

impl Body {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Body::Owned(payload) => payload.len(),
            Body::Lent(loan) => loan.len(),
        }
    }

    /// The contiguous bytes at the start, and the length of all.
    #[inline(always)]
    pub fn first_run(&self) -> (&[u8], usize) {
        match self {
            Body::Owned(payload) => payload.first_run(),
            Body::Lent(loan) => (loan, loan.len()),
        }
    }

    /// The contiguous bytes from `offset` on.
    #[inline]
    pub fn run_at(&self, offset: usize) -> &[u8] {
        match self {
            Body::Owned(payload) => payload.run_at(offset),
            Body::Lent(loan) => &loan[offset..],
        }
    }
}

impl Default for Body {
    fn default() -> Body {
        Body::Owned(Payload::default())
    }
}

/// A message to send.
#[derive(Debug)]
pub struct Outgoing {
    pub tag: u64,
    pub aux: u64,
    /// Wait for a receive to match it.
    pub sync: bool,
    /// Left in place if the link takes it all at once, for the caller to drop after unlocking.
    pub body: Body,
}

impl Outgoing {
    /// One that needs no waiting receive.
    #[inline]
    pub fn new(tag: u64, aux: u64, payload: Payload) -> Outgoing {
        Outgoing { tag, aux, sync: false, body: Body::Owned(payload) }
    }
}

/// What a send's future holds.
#[derive(Debug)]
pub enum SendTicket {
    /// The link took it all. It has ended once the link has passed on the first `mark` bytes of the connection.
    Written {
        conn: ConnId,
        context: u64,
        mark: u64,
    },
    Pending(SendId),
    Failed(Error),
}

#[derive(Debug)]
pub enum SendState {
    /// Nothing has left.
    Queued,
    /// An eager frame is partly written.
    Writing,
    Offered,
    /// Its data frames wait for their turn, or are being written.
    Pulled,
    /// The link is about to be given the payload, or to give it back.
    Registering,
    Registered,
    /// Written, but still in the link's backlog.
    Draining {
        mark: u64,
    },
    Done(Result<(), Error>),
}

/// The kind of list that holds a channel's sends, and the kind that holds calls in their order.
pub const IN_CHANNEL: usize = 0;
pub const IN_CALL_ORDER: usize = 1;

#[derive(Debug)]
pub struct Send {
    pub conn: ConnId,
    pub envelope: Envelope,
    pub body: Body,
    pub len: usize,
    /// Message bytes that the link has taken.
    pub sent: usize,
    pub sync: bool,
    /// Its place among the connection's sends.
    pub sequence: u64,
    /// The id on the wire, while the offer is open.
    pub offer: Option<u64>,
    /// The receiver has asked for it to be kept until it says `Done`.
    pub kept: bool,
    /// Where it was registered as it was offered, until the receiver pulls it.
    pub offered_at: Option<Remote>,
    /// Its payload's bytes are a caller's, who may want them back before it has ended.
    pub is_borrowed: bool,
    pub state: SendState,
    pub owner: Owner,
    /// What its future is told, although the send is still under way.
    pub overtaken_by: Option<Error>,
    in_channel: Neighbours<SendId>,
    in_call_order: Neighbours<SendId>,
    /// Whether it is in the latter list.
    pub has_call_order: bool,
}

linked_through!(Send, SendId, IN_CHANNEL, in_channel);
linked_through!(Send, SendId, IN_CALL_ORDER, in_call_order);

impl Send {
    pub fn new(conn: ConnId, envelope: Envelope, body: Body, state: SendState, owner: Owner) -> Send {
        Send {
            conn,
            envelope,
            len: body.len(),
            body,
            sent: 0,
            sync: false,
            sequence: 0,
            offer: None,
            kept: false,
            offered_at: None,
            is_borrowed: false,
            state,
            owner,
            overtaken_by: None,
            in_channel: Neighbours::default(),
            in_call_order: Neighbours::default(),
            has_call_order: false,
        }
    }

    /// Whether a link may hold on to the payload after the send has ended. A caller who has only lent the memory, as one
    /// may to a collective, would have to wait for that.
    pub fn may_be_kept(&self) -> bool {
        !self.is_borrowed && Lane::of(self.envelope.context) == Lane::Messages
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.state, SendState::Queued)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, SendState::Done(_)) || self.overtaken_by.is_some()
    }
}
