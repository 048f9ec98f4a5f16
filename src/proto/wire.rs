//! The frames of wire version 1. `docs/wire-format.md` describes them byte by byte.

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
/// Offers that one lane of a connection may have open.
pub const MAX_OFFERS: usize = 2048;
/// The longest body of a frame that carries no message bytes.
pub const MAX_CONTROL_BYTES: usize = 1024;
/// Even contexts below this belong to peers; all from here on, to groups.
pub const FIRST_GROUP_CONTEXT: u64 = 32;

/// Messages of a group's collectives have its context plus one, and credit of their own.
#[inline]
pub fn lane_of(context: u64) -> usize {
    (context & 1) as usize
}
/// The lane of everything but collectives.
pub const USER_LANE: usize = 0;
/// That of collectives.
pub const PART_LANE: usize = 1;

/// What a message says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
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

/// Why an offer is turned down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The receiver throws such messages away, so the send has done its job.
    Discarded = 0,
    Closed = 1,
    /// The receiver dropped the group without closing it.
    Dropped = 2,
}

/// One frame, without the message bytes that follow `Eager` and `Data`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message.
    Eager {
        label: Label,
        len: usize,
    },
    /// A message that stays with its sender until it is pulled. A `sync` one may be pulled only by a receive.
    Offer {
        label: Label,
        id: u64,
        len: u64,
        sync: bool,
        zero_copy: ZeroCopy,
    },
    /// Asks for an offered message, registered or as data frames.
    Pull {
        id: u64,
        registered: bool,
    },
    Refuse {
        id: u64,
        why: Refusal,
    },
    /// The next bytes of a pulled message.
    Data {
        id: u64,
        len: usize,
    },
    /// Answers a pull for zero_copy; `None` asks the receiver to pull data frames instead.
    Registered {
        id: u64,
        remote: Option<Remote>,
    },
    /// The receiver has the registered bytes.
    Done {
        id: u64,
    },
    /// Gives eager credit back. While `full`, no more is coming soon, and the sender should offer.
    Credit {
        lane: usize,
        bytes: u64,
        full: bool,
    },
    /// The sender has named every group that it left before this connection was made.
    Ready,
    /// The sender closed or dropped a group after `calls` collectives; in context 0, it closed the peer.
    Left {
        context: u64,
        dropped: bool,
        calls: u64,
    },
    LeftAck {
        context: u64,
    },
    /// News: a group lost the member with `job_rank`, which had finished `calls` collectives.
    Lost {
        context: u64,
        job_rank: u32,
        calls: u64,
    },
    /// News: a group's collectives fail, from number `call` on.
    Broken {
        context: u64,
        call: u64,
        kind: ErrorKind,
        rank: Option<u32>,
        text: String,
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
    pub const EXPOSED: u8 = 6;
    pub const DONE: u8 = 7;
    pub const CREDIT: u8 = 8;
    pub const READY: u8 = 9;
    pub const LEFT: u8 = 10;
    pub const LEFT_ACK: u8 = 11;
    pub const LOST: u8 = 12;
    pub const BROKEN: u8 = 13;
}

/// The fixed start of a frame: kind, flags, two zero bytes, the body's length, three words; little-endian.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    kind: u8,
    flags: u8,
    pub len: u32,
    words: [u64; 3],
}

impl Header {
    #[inline]
    pub fn eager(label: Label, len: usize) -> Header {
        Header { kind: kind::EAGER, flags: 0, len: len as u32, words: [label.context, label.tag, label.aux] }
    }

    pub fn data(id: u64, len: usize) -> Header {
        Header { kind: kind::DATA, flags: 0, len: len as u32, words: [id, 0, 0] }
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

    /// The label, if this is the header of an eager message.
    #[inline]
    pub fn eager_label(&self) -> Option<Label> {
        let [context, tag, aux] = self.words;
        (self.kind == kind::EAGER && self.flags == 0).then_some(Label { context, tag, aux })
    }

    /// How many bytes behind the header [`Frame::decode`] needs.
    pub fn control_len(&self) -> Result<usize, String> {
        let (limit, control) = match self.kind {
            kind::EAGER => (MAX_EAGER_BYTES, false),
            kind::DATA => (MAX_DATA_BYTES, false),
            kind::OFFER..=kind::BROKEN => (MAX_CONTROL_BYTES, true),
            unknown => return Err(format!("a frame of unknown kind {unknown}")),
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
            Frame::Eager { label, len } => out.extend_from_slice(&Header::eager(label, len).encode()),
            Frame::Data { id, len } => out.extend_from_slice(&Header::data(id, len).encode()),
            Frame::Offer { label, id, len, sync, zero_copy } => {
                let flags = u8::from(sync) | (zero_copy as u8) << 1;
                let body = [id.to_le(), len.to_le()];
                put(kind::OFFER, flags, [label.context, label.tag, label.aux], bytemuck::cast_slice(&body));
            }
            Frame::Pull { id, registered } => put(kind::PULL, registered.into(), [id, 0, 0], &[]),
            Frame::Refuse { id, why } => put(kind::REFUSE, why as u8, [id, 0, 0], &[]),
            Frame::Registered { id, remote: None } => put(kind::EXPOSED, 0, [id, 0, 0], &[]),
            Frame::Registered { id, remote: Some(at) } => put(kind::EXPOSED, 1, [id, at.address, at.key], &[]),
            Frame::Done { id } => put(kind::DONE, 0, [id, 0, 0], &[]),
            Frame::Credit { lane, bytes, full } => put(kind::CREDIT, full.into(), [lane as u64, bytes, 0], &[]),
            Frame::Ready => put(kind::READY, 0, [0; 3], &[]),
            Frame::Left { context, dropped, calls } => put(kind::LEFT, dropped.into(), [context, calls, 0], &[]),
            Frame::LeftAck { context } => put(kind::LEFT_ACK, 0, [context, 0, 0], &[]),
            Frame::Lost { context, job_rank, calls } => put(kind::LOST, 0, [context, calls, job_rank.into()], &[]),
            Frame::Broken { context, call, kind, rank, ref text } => {
                let code = KINDS.iter().position(|known| *known == kind).unwrap_or(KINDS.len() - 1);
                let text = &text[..text.floor_char_boundary(MAX_CONTROL_BYTES)];
                put(kind::BROKEN, code as u8, [context, call, rank.map_or(u64::MAX, u64::from)], text.as_bytes());
            }
        }
    }

    /// The frame made of `header` and the [`Header::control_len`] bytes behind it, or what is wrong with it.
    pub fn decode(header: Header, body: &[u8]) -> Result<Frame, String> {
        let Header { kind, flags, len, words: [a, b, c] } = header;
        let label = Label { context: a, tag: b, aux: c };
        let malformed = || format!("a malformed frame of kind {kind} (flags {flags}, {len} bytes)");
        Ok(match (kind, flags, body.len()) {
            (kind::EAGER, 0, 0) => Frame::Eager { label, len: len as usize },
            (kind::DATA, 0, 0) => Frame::Data { id: a, len: len as usize },
            (kind::OFFER, 0..=5, 16) => {
                let [id, len] = bytemuck::pod_read_unaligned::<[u64; 2]>(body).map(u64::from_le);
                let zero_copy = [ZeroCopy::None, ZeroCopy::Read, ZeroCopy::View][usize::from(flags >> 1)];
                Frame::Offer { label, id, len, sync: flags & 1 == 1, zero_copy }
            }
            (kind::PULL, 0..=1, 0) => Frame::Pull { id: a, registered: flags == 1 },
            (kind::REFUSE, 0..=2, 0) => Frame::Refuse {
                id: a,
                why: [Refusal::Discarded, Refusal::Closed, Refusal::Dropped][usize::from(flags)],
            },
            (kind::EXPOSED, 0..=1, 0) => {
                Frame::Registered { id: a, remote: (flags == 1).then_some(Remote { address: b, key: c }) }
            }
            (kind::DONE, 0, 0) => Frame::Done { id: a },
            (kind::CREDIT, 0..=1, 0) if a < 2 => Frame::Credit { lane: a as usize, bytes: b, full: flags == 1 },
            (kind::READY, 0, 0) => Frame::Ready,
            (kind::LEFT, 0..=1, 0) => Frame::Left { context: a, dropped: flags == 1, calls: b },
            (kind::LEFT_ACK, 0, 0) => Frame::LeftAck { context: a },
            (kind::LOST, 0, 0) => {
                Frame::Lost { context: a, calls: b, job_rank: c.try_into().map_err(|_| malformed())? }
            }
            (kind::BROKEN, ..) => Frame::Broken {
                context: a,
                call: b,
                kind: *KINDS.get(usize::from(flags)).ok_or_else(malformed)?,
                rank: c.try_into().ok(),
                text: String::from_utf8(body.to_vec()).map_err(|_| malformed())?,
            },
            _ => return Err(malformed()),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame() -> impl Strategy<Value = Frame> {
        (0..13, any::<[u64; 5]>(), any::<bool>(), 0..3usize, ".{0,40}").prop_map(|(kind, words, flag, pick, text)| {
            let [context, tag, aux, id, big] = words;
            let (label, len) = (Label { context, tag, aux }, big as usize % MAX_EAGER_BYTES);
            let zero_copy = [ZeroCopy::None, ZeroCopy::Read, ZeroCopy::View][pick];
            match kind {
                0 => Frame::Eager { label, len },
                1 => Frame::Offer { label, id, len: big, sync: flag, zero_copy },
                2 => Frame::Pull { id, registered: flag },
                3 => Frame::Refuse { id, why: [Refusal::Discarded, Refusal::Closed, Refusal::Dropped][pick] },
                4 => Frame::Data { id, len },
                5 => Frame::Registered { id, remote: flag.then_some(Remote { address: tag, key: aux }) },
                6 => Frame::Done { id },
                7 => Frame::Credit { lane: pick % 2, bytes: big, full: flag },
                8 => Frame::Ready,
                9 => Frame::Left { context, dropped: flag, calls: big },
                10 => Frame::LeftAck { context },
                11 => Frame::Lost { context, job_rank: id as u32, calls: big },
                _ => Frame::Broken { context, call: big, kind: KINDS[len % 11], rank: flag.then_some(id as u32), text },
            }
        })
    }

    proptest! {
        #![proptest_config(crate::proto::seeded(1000))]

        #[test]
        fn frames_decode_to_what_was_encoded(frame in frame()) {
            let mut bytes = Vec::new();
            frame.encode(&mut bytes);
            let (header, body) = bytes.split_first_chunk().unwrap();
            let header = Header::decode(header);
            prop_assert_eq!(header.control_len(), Ok(body.len()));
            prop_assert_eq!(Frame::decode(header, body), Ok(frame));
        }

        #[test]
        fn unknown_kinds_and_oversized_bodies_are_refused(kind in any::<u8>(), excess in 1..1000u32) {
            let header = |len| Header { kind, flags: 0, len, words: [0; 3] };
            prop_assert_eq!(header(0).control_len().is_ok(), (1..=13).contains(&kind));
            prop_assert!(header(MAX_DATA_BYTES as u32 + excess).control_len().is_err());
        }
    }
}
