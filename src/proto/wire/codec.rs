//! Turns frames into bytes and back.

use super::{Ballot, Envelope, Frame, Lane, Leaving, Offer, Refusal, Remote, Version, ZeroCopy};
use super::{HEADER_BYTES, MAX_CONTROL_BYTES, MAX_DATA_BYTES, MAX_EAGER_BYTES, MAX_JOB_SIZE};
use crate::ErrorKind;

/// Error kinds in the order of their numbers on the wire.
pub const KINDS: [ErrorKind; 12] = {
    use ErrorKind::*;
    [Closed, PeerLost, Mismatch, TooLarge, InvalidInput, Config, Unavailable, Denied, Protocol, TimedOut, Io, Revoked]
};

pub mod kind {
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
    pub const REVOKE: u8 = 24;
    pub const AGREE: u8 = 25;
    pub const UNMAP: u8 = 26;
    pub const DECLINE: u8 = 27;
    pub const PING: u8 = 28;
    pub const PONG: u8 = 29;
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
            (kind::AGREE, Version::V2) => (MAX_JOB_SIZE / 4, true),
            (kind::OFFER..=kind::HALT, _) | (kind::WITHDRAW..=kind::PONG, Version::V2) => (MAX_CONTROL_BYTES, true),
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
                let Remote { address, key } = offer.at.unwrap_or(Remote { address: 0, key: 0 });
                let words = [offer.id, len, address, key].map(u64::to_le);
                let body = bytemuck::cast_slice(&words[..if offer.at.is_some() { 4 } else { 2 }]);
                put(kind::OFFER, flags, [context, tag, aux], body);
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
                let code = KINDS.iter().position(|known| *known == kind).expect("no collective ends as `Failed`");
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
            Frame::Revoke { context, job_rank, serial } => {
                put(kind::REVOKE, 0, [context, serial, job_rank.into()], &[])
            }
            Frame::Agree { context, ballot, number, votes, ref absent } => {
                put(kind::AGREE, ballot as u8, [context, number, votes], absent)
            }
            Frame::Unmap { context } => put(kind::UNMAP, 0, [context, 0, 0], &[]),
            Frame::Decline { call } => put(kind::DECLINE, 0, [call, 0, 0], &[]),
            Frame::Ping => put(kind::PING, 0, [0; 3], &[]),
            Frame::Pong => put(kind::PONG, 0, [0; 3], &[]),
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
            (kind::OFFER, 0..=5, 16, _)
            | (kind::OFFER, 8..=13, 16, Version::V2)
            | (kind::OFFER, 2..=5, 32, Version::V2) => {
                let mut pairs =
                    body.chunks(16).map(|pair| bytemuck::pod_read_unaligned::<[u64; 2]>(pair).map(u64::from_le));
                let [id, len] = pairs.next().ok_or_else(malformed)?;
                let at = pairs.next().map(|[address, key]| Remote { address, key });
                let zero_copy = [ZeroCopy::None, ZeroCopy::Read, ZeroCopy::View][usize::from(flags >> 1 & 3)];
                let offer = Offer { id, sync: flags & 1 != 0, zero_copy, out_of_turn: flags & 8 != 0, at };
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
            (kind::REVOKE, 0, 0, _) => Frame::Revoke { context: a, serial: b, job_rank: job_rank(c)? },
            (kind::AGREE, 0..=2, ..) => {
                let ballot = [Ballot::Votes, Ballot::Decision, Ballot::Request][usize::from(flags)];
                Frame::Agree { context: a, ballot, number: b, votes: c, absent: body.to_vec() }
            }
            (kind::UNMAP, 0, 0, _) => Frame::Unmap { context: a },
            (kind::DECLINE, 0, 0, _) => Frame::Decline { call: a },
            (kind::PING, 0, 0, _) => Frame::Ping,
            (kind::PONG, 0, 0, _) => Frame::Pong,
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
            prop_assert_eq!(header(0).control_len(Version::V2).is_ok(), (1..=29).contains(&kind));
            prop_assert!(header(MAX_DATA_BYTES as u32 + excess).control_len(Version::V2).is_err());
        }
    }
}
