//! An engine between a user who does anything and other ends that say anything.

use std::time::Duration;

use super::Input;
use super::link::{MAX_MESSAGE_BYTES, ZEROS};
use super::user::CHILD_CONTEXT;
use super::victim::{OtherEnds, Victim};
use crate::proto::wire::{Envelope, Frame, MAX_DATA_BYTES, Refusal, Remote, Version, context};

/// Offers have ids below this, so that frames often name one that is open.
const IDS: usize = 32;

/// Turns the fuzzer's bytes into steps.
struct Player<'a> {
    input: Input<'a>,
    victim: Victim,
    /// The length of the last offer with each id.
    offered_bytes: [usize; IDS],
}

impl Player<'_> {
    /// One that the other end may use, but for the last few choices.
    fn context(&self, choice: u8) -> u64 {
        use context::*;
        let contexts = match self.victim.ends {
            OtherEnds::Peers(_) => [PLAIN, PLAIN, REQUEST, REQUEST, REPLY, STREAM_OPEN, STREAM_DATA, STREAM_CREDIT],
            OtherEnds::Ranks => {
                let [world, child] = [WORLD, CHILD_CONTEXT].map(|it| [it, it + COLLECTIVES, it + SHUFFLES]);
                [WORLD + REQUEST, world[0], world[1], world[2], child[0], child[1], child[2], WORLD + PER_GROUP]
            }
        };
        if choice < 216 { contexts[usize::from(choice) % contexts.len()] } else { u64::from(choice - 216) }
    }

    /// A small number, but for the last few choices.
    fn word(&mut self) -> u64 {
        match self.input.byte() {
            choice @ ..252 => u64::from(choice % 6),
            choice => u64::MAX - u64::from(255 - choice),
        }
    }

    /// A well-formed frame whose numbers are likely to mean something.
    fn plausible_frame(&mut self) -> Frame {
        let [kind, choice, context, id] = [(); 4].map(|()| self.input.byte());
        let envelope = Envelope { context: self.context(context), tag: self.word(), aux: self.word() };
        let drawn = (envelope, self.input.len(MAX_MESSAGE_BYTES + 1));
        let (is_tailored, id) = (id >= 128, usize::from(id) % IDS);
        let (envelope, len) = self.victim.link.last_eager.filter(|_| is_tailored && context % 4 == 0).unwrap_or(drawn);
        // Most frames are eager messages and offers.
        let kind = if kind < 104 { kind } else { kind % 2 };
        let number = id % if kind == 1 { IDS } else { 5 };
        let mut frame = Frame::sample(kind, choice, envelope, number as u64, len);
        match &mut frame {
            Frame::Offer { offer, .. } => {
                offer.out_of_turn &= !(is_tailored && self.victim.ends == OtherEnds::Peers(Version::V1));
                self.offered_bytes[number] = len;
            }
            Frame::Note { body, .. } if is_tailored => *body = self.input.take(body.len()).to_vec(),
            _ => {}
        }
        frame
    }

    /// Answers a frame of the engine's much as the protocol asks, so that transfers and closes get beyond their start.
    fn answer(&mut self, pick: usize, choice: u8) {
        let (victim, flag) = (&mut self.victim, choice & 1 == 1);
        let conn = victim.conn;
        let waiting = victim.link.unanswered.iter().enumerate().filter(|(_, it)| it.0 == conn && has_answer(&it.1));
        let Some((index, _)) = waiting.take(pick % 4 + 1).last() else { return };
        let keep = choice & 2 != 0 && victim.ends != OtherEnds::Peers(Version::V1);
        let answer = match victim.link.unanswered.remove(index).1 {
            Frame::Offer { offer, .. } if choice < 12 => Frame::Pull { id: offer.id, registered: flag, keep },
            Frame::Offer { offer, .. } => Frame::Refuse { id: offer.id, why: Refusal::Closed },
            Frame::Withdraw { id } => Frame::Refuse { id, why: Refusal::Discarded },
            Frame::Registered { id, remote: Some(_) } if flag => Frame::Done { id },
            Frame::Registered { id, .. } => Frame::Pull { id, registered: false, keep },
            Frame::Pull { id, registered: true, .. } => {
                Frame::Registered { id, remote: flag.then_some(Remote { address: 0, key: 0 }) }
            }
            Frame::Pull { id, .. } => return self.send_data(id, choice >= 14),
            Frame::Left { context, .. } => Frame::LeftAck { context },
            Frame::Handover { serial, .. } => Frame::HandoverAck { serial, kept: flag },
            _ => return,
        };
        victim.hear(&answer);
    }

    fn send_data(&mut self, id: u64, stops_halfway: bool) {
        let total = self.offered_bytes[id as usize % IDS] >> u8::from(stops_halfway);
        for offset in (0..total.max(1)).step_by(MAX_DATA_BYTES) {
            let len = MAX_DATA_BYTES.min(total - offset);
            self.victim.hear(&Frame::Data { id, offset: offset as u64, len });
            self.victim.engine.handle_bytes(self.victim.conn, &ZEROS[..len]);
        }
    }

    fn step(&mut self) {
        let (action, choice) = (self.input.byte(), self.input.byte());
        if let 4 | 5 = action % 16 {
            return self.answer(choice.into(), action / 16);
        }
        if let 1..4 = action % 16 {
            let frame = self.plausible_frame();
            self.victim.hear(&frame);
            if let (Frame::Eager { len, .. } | Frame::Data { len, .. }, 1..) = (frame, choice % 32) {
                self.victim.engine.handle_bytes(self.victim.conn, &ZEROS[..len.min(MAX_MESSAGE_BYTES)]);
            }
            return;
        }
        let (Player { input, victim, .. }, pick, variant) = (self, usize::from(choice), action / 16);
        match (action % 16, variant) {
            (0, 0) => victim.engine.handle_bytes(victim.conn, input.take(pick)),
            (0, 1) => victim.engine.handle_bytes(victim.conn, &ZEROS[..input.len(MAX_MESSAGE_BYTES)]),
            (0, 8..) if victim.is_cut_off() && victim.world.is_none() => victim.change_membership(true),
            (0, _) => victim.switch_connection(),
            (6, _) => victim.special_call(choice, input.len(MAX_MESSAGE_BYTES)),
            (7 | 8, _) => victim.post_receive(victim.route(variant), choice),
            (9, _) => victim.send(victim.route(variant), choice, input.len(MAX_MESSAGE_BYTES)),
            (10, _) => victim.end_receive(pick, variant < 8),
            (11, _) => victim.end_send(pick),
            (12 | 13, _) => {
                (victim.link.room_bytes, victim.link.registers) = (input.len(MAX_MESSAGE_BYTES), choice & 1 == 1);
                victim.transmit();
            }
            (14, _) => victim.end_fetch(choice % 8 != 0),
            (_, 15) => victim.engine.handle_link_end(victim.conn, "it hung up"),
            (_, 14) => victim.close(),
            (_, 12 | 13) => victim.change_membership(choice % 4 != 0),
            (_, 11) => victim.engine.trim(),
            _ => victim.pass_time(Duration::from_millis(u64::from(choice) << (variant / 2))),
        }
    }
}

fn has_answer(frame: &Frame) -> bool {
    use Frame::*;
    matches!(frame, Offer { .. } | Withdraw { .. } | Registered { .. } | Pull { .. } | Left { .. } | Handover { .. })
}

/// Plays `data` as frames, well-formed or not, mixed with a user's calls. The engine's accounts must stay right.
pub fn frames(data: &[u8]) {
    let mut input = Input(data);
    let ends = OtherEnds::ALL[usize::from(input.byte()) % OtherEnds::ALL.len()];
    let victim = Victim::new(ends, input.len(4 * MAX_MESSAGE_BYTES));
    let mut player = Player { input, victim, offered_bytes: [0; IDS] };
    while !player.input.0.is_empty() {
        player.step();
        player.victim.serve();
        player.victim.engine.audit(player.victim.user.overdraft_bytes);
    }
    player.victim.shut_down();
}
