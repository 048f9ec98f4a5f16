//! Frames for the property tests and the fuzzer.

use super::codec::{KINDS, kind};
use super::{Ballot, Envelope, Frame, Lane, Leaving, Offer, Refusal, Remote, ZeroCopy};

impl Frame {
    /// A well-formed frame of any kind, made of the given choices.
    pub fn sample(kind: u8, choice: u8, envelope: Envelope, id: u64, len: usize) -> Frame {
        let (context, flag, other_flag, pick) = (envelope.context, choice & 1 != 0, choice & 2 != 0, choice / 4 % 3);
        let (pick, calls, job_rank) = (usize::from(pick), envelope.tag, id as u32);
        match kind % kind::PONG + 1 {
            kind::EAGER => Frame::Eager { envelope, len },
            kind::OFFER => {
                let zero_copy = [ZeroCopy::None, ZeroCopy::Read, ZeroCopy::View][pick];
                let at = (zero_copy == ZeroCopy::View && !other_flag).then_some(Remote { address: calls, key: id });
                let offer = Offer { id, sync: flag, zero_copy, out_of_turn: other_flag && choice > 127, at };
                Frame::Offer { envelope, len: len as u64, offer }
            }
            kind::PULL => Frame::Pull { id, registered: flag, keep: other_flag },
            kind::REFUSE => Frame::Refuse { id, why: [Refusal::Discarded, Refusal::Closed, Refusal::Dropped][pick] },
            kind::DATA => Frame::Data { id, offset: envelope.aux, len },
            kind::REGISTERED => Frame::Registered { id, remote: flag.then_some(Remote { address: calls, key: id }) },
            kind::DONE => Frame::Done { id },
            kind::CREDIT => Frame::Credit { lane: Lane::of(pick as u64), bytes: len as u64, full: flag },
            kind::READY => Frame::Ready,
            kind::LEFT => {
                Frame::Left { context, how: [Leaving::Closed, Leaving::Dropped, Leaving::GaveUp][pick], calls }
            }
            kind::LEFT_ACK => Frame::LeftAck { context },
            kind::DROPPED => Frame::Dropped { context, job_rank, calls },
            kind::HALT => {
                let (kind, rank) = (KINDS[len % KINDS.len()], flag.then_some(job_rank));
                Frame::Halt { context, call: calls, kind, rank, text: "é".repeat(pick) }
            }
            kind::WITHDRAW => Frame::Withdraw { id },
            kind::IN_TURN => Frame::InTurn { id },
            kind::CANCEL => Frame::Cancel { call: envelope.aux },
            kind::ACCEPTED => Frame::Accepted { tag: envelope.tag },
            kind::QUERY => Frame::Query { context },
            kind::FAILURE => Frame::Failure { job_rank },
            kind::RECORDS => Frame::Records { first: calls, words: vec![len as u64; pick] },
            kind::HANDOVER => Frame::Handover { stage: 1 + u8::from(other_flag), serial: id, seeks_keeper: flag },
            kind::HANDOVER_ACK => Frame::HandoverAck { serial: id, kept: flag },
            kind::REVOKE => Frame::Revoke { context, job_rank, serial: calls },
            kind::AGREE => {
                let ballot = [Ballot::Votes, Ballot::Decision, Ballot::Request][pick];
                Frame::Agree {
                    context,
                    ballot,
                    number: calls,
                    votes: envelope.aux,
                    absent: vec![len as u8; flag.into()],
                }
            }
            kind::UNMAP => Frame::Unmap { context: id },
            kind::DECLINE => Frame::Decline { call: envelope.tag },
            kind::PING => Frame::Ping,
            kind::PONG => Frame::Pong,
            _ => Frame::Note { context, words: [calls, id], body: vec![choice; len % 20] },
        }
    }
}
