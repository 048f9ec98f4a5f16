//! The frames of wire versions 1 and 2. `docs/wire-format.md` describes them byte by byte.

mod codec;
#[cfg(any(test, fuzzing))]
mod sample;

pub use self::codec::Header;
use crate::ErrorKind;

/// Every frame starts with a header of this size.
pub const HEADER_BYTES: usize = 32;
/// Eager credit that each lane of a connection starts with.
pub const WINDOW_BYTES: usize = 512 << 10;
/// Credit that an eager message takes beyond its length; it covers the receiver's bookkeeping.
pub const OVERHEAD_BYTES: usize = 512;
/// The longest eager message.
pub const MAX_EAGER_BYTES: usize = 256 << 10;
/// A collective's message may be this long under any limit on messages, since its algorithm cannot depend on a setting.
pub const ANY_COLLECTIVE_BYTES: usize = 65 << 10;
/// The longest data frame, so that other frames get a turn.
pub const MAX_DATA_BYTES: usize = 1 << 20;
/// Offers that one context of a connection may have open. In version 1, all contexts of a lane share them.
pub const MAX_OFFERS: usize = 2048;
/// Once those are used up, each channel of the context may still have this many open.
pub const CHANNEL_OFFERS: usize = 4;
/// A caller can make up any number of methods, so the offers of all its calls together have a limit of their own.
pub const MAX_CALL_OFFERS: usize = MAX_OFFERS + 2048 * CHANNEL_OFFERS;
/// The longest body of a frame that carries no message bytes, but for those of agreements.
pub const MAX_CONTROL_BYTES: usize = 1024;
/// The most ranks that a job may have, which bounds what a peer can make us allocate while joining or agreeing.
pub const MAX_JOB_SIZE: usize = 1 << 20;

/// What the two ends of a connection speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V1 = 1,
    V2 = 2,
}

/// The numbers of contexts on the wire.
pub mod context {
    /// A peer's plain messages.
    pub const PLAIN: u64 = 0;
    /// The tag is the method, and `aux` the call's number.
    pub const REQUEST: u64 = 2;
    /// The tag is the call's number, and `aux` the outcome.
    pub const REPLY: u64 = 4;
    /// The n-th of these opens its sender's stream number n.
    pub const STREAM_OPEN: u64 = 6;
    /// The tag is twice the stream's number, plus one if the sender opened it. `aux` is not zero at the end.
    pub const STREAM_DATA: u64 = 8;
    /// Tagged likewise. `aux` is new credit.
    pub const STREAM_CREDIT: u64 = 10;
    /// Never sent, so a receive in it waits until the connection is over.
    pub const SILENT: u64 = 12;
    /// The job's own group. Contexts below it belong to peers; each group has a multiple of [`PER_GROUP`].
    pub const WORLD: u64 = 32;
    pub const PER_GROUP: u64 = 8;
    /// Added to a group's context, for its collectives. So are [`REQUEST`] and [`REPLY`], for its calls.
    pub const COLLECTIVES: u64 = 1;
    /// Added to a group's context, to describe its agreements. They have frames of their own, so this is never sent.
    pub const AGREEMENTS: u64 = 3;
    /// Added to a group's context, for its shuffles. The tag tells them apart.
    pub const SHUFFLES: u64 = 6;

    /// The context of the group that `context` belongs to.
    pub fn group_of(context: u64) -> u64 {
        context - context % PER_GROUP
    }

    pub fn is_collectives(context: u64) -> bool {
        context >= WORLD && context % PER_GROUP == COLLECTIVES
    }

    pub fn is_shuffles(context: u64) -> bool {
        context >= WORLD && context % PER_GROUP == SHUFFLES
    }

    /// Whether it holds the requests of a peer or of a group.
    #[inline]
    pub fn is_requests(context: u64) -> bool {
        context % PER_GROUP == REQUEST && (context == REQUEST || context >= WORLD)
    }

    pub fn is_replies(context: u64) -> bool {
        context == REPLY || (context >= WORLD && context % PER_GROUP == REPLY)
    }
}

/// What the lower half of a reply's `aux` word says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered = 0,
    Dropped = 1,
    TooLarge = 2,
    /// The upper half is the error's code, and the message is its text.
    Failed = 3,
    /// The callee is closing, and has not taken the request.
    Declined = 4,
}

/// In a peer's `Left`, in place of the count of collectives: it has taken no call that it has not answered.
pub const ALL_CALLS_ANSWERED: u64 = 1;

/// Each lane has eager credit of its own, so that unread messages do not slow collectives down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Messages = 0,
    Collectives = 1,
}

impl Lane {
    #[inline]
    pub fn of(context: u64) -> Lane {
        if context & context::COLLECTIVES == 0 { Lane::Messages } else { Lane::Collectives }
    }
}

/// What a message says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub context: u64,
    pub tag: u64,
    /// A word for the layer above; matching ignores it.
    pub aux: u64,
}

/// How, besides by copying, the receiver may come by an offered message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroCopy {
    None = 0,
    /// Its link can read the bytes into its buffer.
    Read = 1,
    /// Its link can look at the bytes where they are.
    View = 2,
}

/// Where registered bytes are, in terms that only the two links understand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u64,
}

/// The terms on which a message is offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub id: u64,
    /// Only a receive may pull it.
    pub sync: bool,
    pub zero_copy: ZeroCopy,
    /// It is a call that has overtaken earlier calls of other methods.
    pub out_of_turn: bool,
    /// Where it can be read or viewed, if the sender has registered it without being asked.
    pub at: Option<Remote>,
}

/// Why an offer is turned down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The receiver throws such messages away, so the send has done its job.
    Discarded = 0,
    Closed = 1,
    /// The receiver dropped the group without closing it.
    Dropped = 2,
}

/// How a rank has left a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaving {
    Closed = 0,
    Dropped = 1,
    /// Its close gave up, and some of what it sent to this end will never come.
    GaveUp = 2,
}

/// What a frame of an agreement says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ballot {
    /// The votes of the sender and of all ranks below it in the tree.
    Votes = 0,
    Decision = 1,
    /// The sender waits for the receiver's votes, or for the decision if the receiver has that.
    Request = 2,
}

/// One frame, without the message bytes that follow `Eager` and `Data`.
///
/// `Offer`, `Pull` and `Done` are what MPI libraries call RTS, CTS and FIN.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message.
    Eager {
        envelope: Envelope,
        len: usize,
    },
    /// A message that stays with its sender until it is pulled.
    Offer {
        envelope: Envelope,
        len: u64,
        offer: Offer,
    },
    /// Asks for an offered message, registered or as data frames. With `keep`, the sender holds on to it until `Done`,
    /// so that it can be pulled again.
    Pull {
        id: u64,
        registered: bool,
        keep: bool,
    },
    Refuse {
        id: u64,
        why: Refusal,
    },
    /// The next bytes of a pulled message. Version 1 has no offset, and says 0.
    Data {
        id: u64,
        offset: u64,
        len: usize,
    },
    /// Answers a pull for registration; `None` asks the receiver to pull data frames instead.
    Registered {
        id: u64,
        remote: Option<Remote>,
    },
    /// The receiver has the bytes that were registered or kept.
    Done {
        id: u64,
    },
    /// Gives eager credit back. While `full`, no more is coming soon, and the sender should offer.
    Credit {
        lane: Lane,
        bytes: u64,
        full: bool,
    },
    /// A rank has taken the connection into use.
    Ready,
    /// The sender has left a group after `calls` collectives; in context 0, it has closed the peer.
    Left {
        context: u64,
        how: Leaving,
        calls: u64,
    },
    LeftAck {
        context: u64,
    },
    /// The rank `job_rank` has dropped a group after `calls` collectives. Every rank of the job passes this on.
    Dropped {
        context: u64,
        job_rank: u32,
        calls: u64,
    },
    /// A group's collectives fail, from number `call` on.
    Halt {
        context: u64,
        call: u64,
        kind: ErrorKind,
        rank: Option<u32>,
        text: String,
    },
    /// Takes back an offer for which the sender has seen no pull. The receiver answers with a refusal.
    Withdraw {
        id: u64,
    },
    /// The calls that this offer had overtaken have all been announced.
    InTurn {
        id: u64,
    },
    /// The caller has given up the call with this number.
    Cancel {
        call: u64,
    },
    /// The sender has accepted the byte streams up to the one with this tag.
    Accepted {
        tag: u64,
    },
    /// Asks whether the other end has left or halted this group.
    Query {
        context: u64,
    },
    /// A failure notice: some rank has lost touch with `job_rank`. Every rank of the job passes this on.
    Failure {
        job_rank: u32,
    },
    /// Leave records: two bits for each rank of the job, from the word with the number `first` on.
    Records {
        first: u64,
        words: Vec<u64>,
    },
    /// The sender has reached this stage of leaving, and has sent all its records. With `seeks_keeper`, it needs
    /// somebody to pass them on.
    Handover {
        stage: u8,
        serial: u64,
        seeks_keeper: bool,
    },
    HandoverAck {
        serial: u64,
        kept: bool,
    },
    /// A few bytes for the layer that runs a group's shuffles. It needs no credit and no receive.
    Note {
        context: u64,
        words: [u64; 2],
        body: Vec<u8>,
    },
    /// The rank `job_rank` has revoked a group, as its notice number `serial`. Every rank of the job passes this on.
    Revoke {
        context: u64,
        job_rank: u32,
        serial: u64,
    },
    /// A step of the group's agreement with this number. `absent` has two bits for each rank of the group.
    Agree {
        context: u64,
        ballot: Ballot,
        number: u64,
        votes: u64,
        absent: Vec<u8>,
    },
    /// The sender's adapter is done with the window that has this context.
    Unmap {
        context: u64,
    },
    /// Stands for a reply with [`Outcome::Declined`] to the call with this number, and needs no credit.
    Decline {
        call: u64,
    },
    /// Asks for a `Pong`.
    Ping,
    Pong,
}
