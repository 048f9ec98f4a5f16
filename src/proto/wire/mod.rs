//! The frames of wire versions 1 and 2. `docs/wire-format.md` describes them byte by byte.

#[cfg(any(test, fuzzing))]
mod sample;

use crate::ErrorKind;

/// Every frame starts with a header of this size.
pub const HEADER_BYTES: usize = 32;
/// Eager credit that each lane of a connection starts with.
pub const WINDOW_BYTES: usize = 512 << 10;
/// Credit that an eager message takes beyond its length; it covers the receiver's bookkeeping.
pub const OVERHEAD_BYTES: usize = 512;
/// The longest eager message.
pub const MAX_EAGER_BYTES: usize = 256 << 10;
/// The longest data frame, so that other frames get a turn.
pub const MAX_DATA_BYTES: usize = 1 << 20;
/// Offers that one context of a connection may have open. In version 1, all contexts of a lane share them.
pub const MAX_OFFERS: usize = 2048;
/// Once those are used up, each channel of the context may still have this many open.
pub const CHANNEL_OFFERS: usize = 4;
/// A caller can make up any number of methods, so the offers of all its calls together have a limit of their own.
pub const MAX_CALL_OFFERS: usize = MAX_OFFERS + 2048 * CHANNEL_OFFERS;
/// The longest body of a frame that carries no message bytes.
pub const MAX_CONTROL_BYTES: usize = 1024;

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
    /// The job's own group. Contexts below it belong to peers; each group has a multiple of four.
    pub const WORLD: u64 = 32;
    /// Added to a group's context, for its collectives.
    pub const COLLECTIVES: u64 = 1;
    /// Added to a group's context, for its shuffles. The tag tells them apart.
    pub const SHUFFLES: u64 = 2;

    pub fn is_shuffles(context: u64) -> bool {
        context >= WORLD && context % 4 == SHUFFLES
    }
}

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
}

/// Error kinds in the order of their numbers on the wire.
const KINDS: [ErrorKind; 11] = {
    use ErrorKind::*;
    [Closed, PeerLost, Mismatch, TooLarge, InvalidInput, Config, Unavailable, Denied, Protocol, TimedOut, Io]
};

mod kind {
    pub const EAGER: u8 = 1;
    pub const OFFER: u8 = 2;
    pub const PULL: u8 = 3;
    pub const REFUSE: u8 = 4;
    pub const DATA: u8 = 5;
    pub const REGISTERED: u8 = 6;
    pub const DONE: u8 = 7;
    pub const CREDIT: u8 = 8;
    pub const READY: u8 = 9;
    pub const LEFT: u8 = 10;
    pub const LEFT_ACK: u8 = 11;
    pub const DROPPED: u8 = 12;
    pub const HALT: u8 = 13;
    pub const WITHDRAW: u8 = 14;
    pub const IN_TURN: u8 = 15;
    pub const CANCEL: u8 = 16;
    pub const ACCEPTED: u8 = 17;
    pub const QUERY: u8 = 18;
    pub const FAILURE: u8 = 19;
    pub const RECORDS: u8 = 20;
    pub const HANDOVER: u8 = 21;
    pub const HANDOVER_ACK: u8 = 22;
    pub const NOTE: u8 = 23;
}

/// The fixed start of a frame: kind, flags, two zero bytes, the body's length, three words; little-endian.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    kind: u8,
    flags: u8,
    len: u32,
    words: [u64; 3],
}

impl Header {
    #[inline]
    pub fn eager(envelope: Envelope, len: usize) -> Header {
        Header { kind: kind::EAGER, flags: 0, len: len as u32, words: [envelope.context, envelope.tag, envelope.aux] }
    }

    pub fn data(id: u64, offset: u64, len: usize) -> Header {
        Header { kind: kind::DATA, flags: 0, len: len as u32, words: [id, offset, 0] }
    }

    #[inline]
    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let first = u64::from(self.kind) | u64::from(self.flags) << 8 | u64::from(self.len) << 32;
        let [a, b, c] = self.words;
        bytemuck::cast([first.to_le(), a.to_le(), b.to_le(), c.to_le()])
    }

    #[inline]
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Header {
        let [first, a, b, c] = bytemuck::cast::<_, [u64; 4]>(*bytes);
        let (first, words) = (u64::from_le(first), [u64::from_le(a), u64::from_le(b), u64::from_le(c)]);
        Header { kind: first as u8, flags: (first >> 8) as u8, len: (first >> 32) as u32, words }
    }

    /// The envelope and the length, if this is the header of an eager message.
    #[inline]
    pub fn as_eager(&self) -> Option<(Envelope, usize)> {
        let [context, tag, aux] = self.words;
        (self.kind == kind::EAGER && self.flags == 0).then_some((Envelope { context, tag, aux }, self.len as usize))
    }

    /// How many bytes behind the header [`Frame::decode`] needs.
    pub fn control_len(&self, version: Version) -> Result<usize, String> {
        let (limit, control) = match (self.kind, version) {
            (kind::EAGER, _) => (MAX_EAGER_BYTES, false),
            (kind::DATA, _) => (MAX_DATA_BYTES, false),
            (kind::OFFER..=kind::HALT, _) | (kind::WITHDRAW..=kind::NOTE, Version::V2) => (MAX_CONTROL_BYTES, true),
            (unknown, _) => return Err(format!("a frame of unknown kind {unknown}")),
        };
        match self.len as usize {
            len if len > limit => Err(format!("a frame of kind {} with {len} bytes, where {limit} fit", self.kind)),
            len => Ok(if control { len } else { 0 }),
        }
    }
}

impl Frame {
    /// Appends the frame to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, flags: u8, words: [u64; 3], body: &[u8]| {
            out.extend_from_slice(&Header { kind, flags, len: body.len() as u32, words }.encode());
            out.extend_from_slice(body);
        };
        match *self {
            Frame::Eager { envelope, len } => out.extend_from_slice(&Header::eager(envelope, len).encode()),
            Frame::Data { id, offset, len } => out.extend_from_slice(&Header::data(id, offset, len).encode()),
            Frame::Offer { envelope: Envelope { context, tag, aux }, len, offer } => {
                let flags = u8::from(offer.sync) | (offer.zero_copy as u8) << 1 | u8::from(offer.out_of_turn) << 3;
                put(kind::OFFER, flags, [context, tag, aux], bytemuck::cast_slice(&[offer.id.to_le(), len.to_le()]));
            }
            Frame::Pull { id, registered, keep } => {
                put(kind::PULL, u8::from(registered) | u8::from(keep) << 1, [id, 0, 0], &[])
            }
            Frame::Refuse { id, why } => put(kind::REFUSE, why as u8, [id, 0, 0], &[]),
            Frame::Registered { id, remote: None } => put(kind::REGISTERED, 0, [id, 0, 0], &[]),
            Frame::Registered { id, remote: Some(at) } => put(kind::REGISTERED, 1, [id, at.address, at.key], &[]),
            Frame::Done { id } => put(kind::DONE, 0, [id, 0, 0], &[]),
            Frame::Credit { lane, bytes, full } => put(kind::CREDIT, full.into(), [lane as u64, bytes, 0], &[]),
            Frame::Ready => put(kind::READY, 0, [0; 3], &[]),
            Frame::Left { context, how, calls } => put(kind::LEFT, how as u8, [context, calls, 0], &[]),
            Frame::LeftAck { context } => put(kind::LEFT_ACK, 0, [context, 0, 0], &[]),
            Frame::Dropped { context, job_rank, calls } => {
                put(kind::DROPPED, 0, [context, calls, job_rank.into()], &[])
            }
            Frame::Halt { context, call, kind, rank, ref text } => {
                let code = KINDS.iter().position(|known| *known == kind).unwrap_or(KINDS.len() - 1);
                let text = &text[..text.floor_char_boundary(MAX_CONTROL_BYTES)];
                put(kind::HALT, code as u8, [context, call, rank.map_or(u64::MAX, u64::from)], text.as_bytes());
            }
            Frame::Withdraw { id } => put(kind::WITHDRAW, 0, [id, 0, 0], &[]),
            Frame::InTurn { id } => put(kind::IN_TURN, 0, [id, 0, 0], &[]),
            Frame::Cancel { call } => put(kind::CANCEL, 0, [call, 0, 0], &[]),
            Frame::Accepted { tag } => put(kind::ACCEPTED, 0, [tag, 0, 0], &[]),
            Frame::Query { context } => put(kind::QUERY, 0, [context, 0, 0], &[]),
            Frame::Failure { job_rank } => put(kind::FAILURE, 0, [job_rank.into(), 0, 0], &[]),
            Frame::Records { first, ref words } => {
                let body: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
                put(kind::RECORDS, 0, [first, 0, 0], &body);
            }
            Frame::Handover { stage, serial, seeks_keeper } => {
                put(kind::HANDOVER, seeks_keeper.into(), [serial, stage.into(), 0], &[])
            }
            Frame::HandoverAck { serial, kept } => put(kind::HANDOVER_ACK, kept.into(), [serial, 0, 0], &[]),
            Frame::Note { context, words: [a, b], ref body } => put(kind::NOTE, 0, [context, a, b], body),
        }
    }

    /// The frame made of `header` and the [`Header::control_len`] bytes behind it, or what is wrong with it.
    pub fn decode(header: Header, body: &[u8], version: Version) -> Result<Frame, String> {
        let Header { kind, flags, len, words: [a, b, c] } = header;
        let envelope = Envelope { context: a, tag: b, aux: c };
        let malformed = || format!("a malformed frame of kind {kind} (flags {flags}, {len} bytes)");
        let job_rank = |word: u64| u32::try_from(word).map_err(|_| malformed());
        Ok(match (kind, flags, body.len(), version) {
            (kind::EAGER, 0, 0, _) => Frame::Eager { envelope, len: len as usize },
            (kind::DATA, 0, 0, _) => Frame::Data { id: a, offset: b, len: len as usize },
            (kind::OFFER, 0..=5, 16, _) | (kind::OFFER, 8..=13, 16, Version::V2) => {
                let [id, len] = bytemuck::pod_read_unaligned::<[u64; 2]>(body).map(u64::from_le);
                let zero_copy = [ZeroCopy::None, ZeroCopy::Read, ZeroCopy::View][usize::from(flags >> 1 & 3)];
                let offer = Offer { id, sync: flags & 1 != 0, zero_copy, out_of_turn: flags & 8 != 0 };
                Frame::Offer { envelope, len, offer }
            }
            (kind::PULL, 0..=1, 0, _) | (kind::PULL, 2..=3, 0, Version::V2) => {
                Frame::Pull { id: a, registered: flags & 1 != 0, keep: flags & 2 != 0 }
            }
            (kind::REFUSE, 0..=2, 0, _) => Frame::Refuse {
                id: a,
                why: [Refusal::Discarded, Refusal::Closed, Refusal::Dropped][usize::from(flags)],
            },
            (kind::REGISTERED, 0..=1, 0, _) => {
                Frame::Registered { id: a, remote: (flags == 1).then_some(Remote { address: b, key: c }) }
            }
            (kind::DONE, 0, 0, _) => Frame::Done { id: a },
            (kind::CREDIT, 0..=1, 0, _) if a < 2 => Frame::Credit { lane: Lane::of(a), bytes: b, full: flags == 1 },
            (kind::READY, 0, 0, _) => Frame::Ready,
            (kind::LEFT, 0..=1, 0, _) | (kind::LEFT, 2, 0, Version::V2) => {
                let how = [Leaving::Closed, Leaving::Dropped, Leaving::GaveUp][usize::from(flags)];
                Frame::Left { context: a, how, calls: b }
            }
            (kind::LEFT_ACK, 0, 0, _) => Frame::LeftAck { context: a },
            (kind::DROPPED, 0, 0, _) => Frame::Dropped { context: a, calls: b, job_rank: job_rank(c)? },
            (kind::HALT, ..) => Frame::Halt {
                context: a,
                call: b,
                kind: *KINDS.get(usize::from(flags)).ok_or_else(malformed)?,
                rank: c.try_into().ok(),
                text: String::from_utf8(body.to_vec()).map_err(|_| malformed())?,
            },
            (kind::WITHDRAW, 0, 0, _) => Frame::Withdraw { id: a },
            (kind::IN_TURN, 0, 0, _) => Frame::InTurn { id: a },
            (kind::CANCEL, 0, 0, _) => Frame::Cancel { call: a },
            (kind::ACCEPTED, 0, 0, _) => Frame::Accepted { tag: a },
            (kind::QUERY, 0, 0, _) => Frame::Query { context: a },
            (kind::FAILURE, 0, 0, _) => Frame::Failure { job_rank: job_rank(a)? },
            (kind::RECORDS, 0, len, _) if len % 8 == 0 => {
                Frame::Records { first: a, words: body.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect() }
            }
            (kind::HANDOVER, 0..=1, 0, _) if matches!(b, 1..=2) => {
                Frame::Handover { stage: b as u8, serial: a, seeks_keeper: flags == 1 }
            }
            (kind::HANDOVER_ACK, 0..=1, 0, _) => Frame::HandoverAck { serial: a, kept: flags == 1 },
            (kind::NOTE, 0, ..) => Frame::Note { context: a, words: [b, c], body: body.to_vec() },
            _ => return Err(malformed()),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::proto::seeded(2000))]

        #[test]
        fn frames_decode_to_what_was_encoded(kind: u8, choice: u8, words: [u64; 4], len in 0..MAX_EAGER_BYTES) {
            let [context, tag, aux, id] = words;
            let (frame, mut bytes) = (Frame::sample(kind, choice, Envelope { context, tag, aux }, id, len), Vec::new());
            frame.encode(&mut bytes);
            let (header, body) = bytes.split_first_chunk().unwrap();
            let header = Header::decode(header);
            prop_assert_eq!(header.control_len(Version::V2), Ok(body.len()));
            prop_assert_eq!(Frame::decode(header, body, Version::V2), Ok(frame));
        }

        #[test]
        fn unknown_kinds_and_oversized_bodies_are_refused(kind in any::<u8>(), excess in 1..1000u32) {
            let header = |len| Header { kind, flags: 0, len, words: [0; 3] };
            prop_assert_eq!(header(0).control_len(Version::V1).is_ok(), (1..=13).contains(&kind));
            prop_assert_eq!(header(0).control_len(Version::V2).is_ok(), (1..=23).contains(&kind));
            prop_assert!(header(MAX_DATA_BYTES as u32 + excess).control_len(Version::V2).is_err());
        }
    }
}
