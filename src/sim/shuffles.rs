//! Shuffles in the random runs: each message arrives once and in its sender's order, and the stream ends only when all
//! have finished, or fails for a reason.

use super::Run;
use super::ledger::{Standing, contents};
use super::users::Operation;
use crate::collectives::ShuffleId;
use crate::proto::{Outgoing, SendTicket, WaiterId};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sending {
    Open,
    Finished,
    /// Its group had been closed by then, so nothing makes sure of delivery before the process ends.
    FinishedLate,
    Aborted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reading {
    Idle,
    /// A future waits for the next message.
    Once,
    /// Each message is followed by a future for the next.
    ToTheEnd,
    Over,
}

#[derive(Debug)]
struct Piece {
    /// For `contents`.
    id: usize,
    len: usize,
    failed: bool,
}

/// One member's part in a shuffle.
#[derive(Debug)]
pub struct ShuffleEnd {
    end: usize,
    /// Among the group's collectives.
    number: usize,
    /// Until it is released.
    id: Option<ShuffleId>,
    sending: Sending,
    reading: Reading,
    /// Futures of sends and markers that are held.
    sends: usize,
    /// By rank: what it has sent there, and how many messages it has had from there.
    sent: Vec<Vec<Piece>>,
    received: Vec<usize>,
}

impl Run {
    pub fn add_shuffle(&mut self, end: usize, number: usize, id: ShuffleId) {
        let size = self.ledger.ends[end].fellows.len();
        let (sent, received) = ((0..size).map(|_| Vec::new()).collect(), vec![0; size]);
        let (sending, reading) = (Sending::Open, Reading::Idle);
        self.shuffles.push(ShuffleEnd { end, number, id: Some(id), sending, reading, sends: 0, sent, received });
        self.cluster.tidy(self.ledger.ends[end].node);
    }

    pub fn shuffles_of(&self, end: usize) -> Vec<usize> {
        (0..self.shuffles.len()).filter(|&at| self.shuffles[at].end == end && self.shuffles[at].id.is_some()).collect()
    }

    /// The node of a shuffle that is held, and its id.
    fn locate(&self, at: usize) -> (usize, ShuffleId) {
        (self.ledger.ends[self.shuffles[at].end].node, self.shuffles[at].id.expect("the shuffle is held"))
    }

    /// The part of the member with `rank` in the same shuffle, if it has made the call.
    fn counterpart(&self, at: usize, rank: usize) -> Option<&ShuffleEnd> {
        let own = &self.shuffles[at];
        let end = self.ledger.ends[own.end].fellows.start + rank;
        self.shuffles.iter().find(|other| (other.end, other.number) == (end, own.number))
    }

    /// Does something with one of the end's shuffles, if it has any.
    pub fn use_shuffle(&mut self, end: usize) {
        let held = self.shuffles_of(end);
        if held.is_empty() {
            return;
        }
        let at = self.cluster.random.pick(&held);
        match self.cluster.random.below(40) {
            0..20 => (0..self.cluster.random.some_of(6)).for_each(|_| self.send_in_shuffle(at)),
            20..30 => self.read_shuffle(at, Reading::Once),
            30..33 => self.read_shuffle(at, Reading::ToTheEnd),
            33..38 => self.finish_shuffle(at),
            38 => self.stop_reading(at),
            _ if self.cluster.random.one_in(2) => self.abort_shuffle(at),
            _ => {}
        }
        self.release_if_unused(at);
    }

    /// Finishes the end's shuffles, and reads them to their ends.
    pub fn complete_shuffles(&mut self, end: usize) {
        for at in self.shuffles_of(end) {
            self.finish_shuffle(at);
            self.read_shuffle(at, Reading::ToTheEnd);
            self.release_if_unused(at);
        }
    }

    /// Drops both halves of the end's shuffles, whose futures are gone.
    pub fn drop_shuffles(&mut self, end: usize) {
        for at in self.shuffles_of(end) {
            self.abort_shuffle(at);
            self.stop_reading(at);
            self.release_if_unused(at);
        }
    }

    fn send_in_shuffle(&mut self, at: usize) {
        if self.shuffles[at].sending != Sending::Open {
            return;
        }
        let ((home, id), len) = (self.locate(at), self.some_len());
        let (own, random) = (&mut self.shuffles[at], &mut self.cluster.random);
        let (to, piece) = (random.below(own.sent.len()), Piece { id: random.below(1 << 16), len, failed: false });
        let (node, links) = (&mut self.cluster.nodes[home], &mut self.cluster.net.of(home));
        let message = &mut Outgoing::new(0, 0, contents(piece.id, len).into());
        let ticket = node.runner.shuffles(id.group).send(&mut node.engine, links, id, to, message);
        // One that is refused on the spot was never counted.
        let place = (!matches!(ticket, SendTicket::Failed(_))).then_some([to, own.sent[to].len()]);
        own.sent[to].extend(place.map(|_| piece));
        self.note_cost(len);
        self.hold_shuffle_send(at, ticket, place);
    }

    fn hold_shuffle_send(&mut self, at: usize, ticket: SendTicket, place: Option<[usize; 2]>) {
        self.shuffles[at].sends += 1;
        self.hold(self.shuffles[at].end, Operation::ShuffleSend(ticket, at, place));
    }

    fn finish_shuffle(&mut self, at: usize) {
        let ((home, id), own) = (self.locate(at), &mut self.shuffles[at]);
        if own.sending == Sending::Open {
            let is_late = self.ledger.ends[own.end].standing != Standing::Open;
            own.sending = if is_late { Sending::FinishedLate } else { Sending::Finished };
            let node = &mut self.cluster.nodes[home];
            for marker in node.runner.shuffles(id.group).finish(&mut node.engine, &mut self.cluster.net.of(home), id) {
                self.hold_shuffle_send(at, marker, None);
            }
        }
    }

    fn abort_shuffle(&mut self, at: usize) {
        let ((home, id), own) = (self.locate(at), &mut self.shuffles[at]);
        if own.sending == Sending::Open {
            own.sending = Sending::Aborted;
            let node = &mut self.cluster.nodes[home];
            node.runner.shuffles(id.group).abort(&mut node.engine, &mut self.cluster.net.of(home), id);
        }
    }

    fn read_shuffle(&mut self, at: usize, how: Reading) {
        match self.shuffles[at].reading {
            Reading::Idle => self.hold(self.shuffles[at].end, Operation::ShuffleNext(at)),
            Reading::Once => {}
            Reading::ToTheEnd | Reading::Over => return,
        }
        self.shuffles[at].reading = how;
    }

    /// Drops the receiver, unless a future borrows it.
    fn stop_reading(&mut self, at: usize) {
        let (home, id) = self.locate(at);
        if self.shuffles[at].reading == Reading::Idle {
            self.shuffles[at].reading = Reading::Over;
            let node = &mut self.cluster.nodes[home];
            node.runner.shuffles(id.group).stop_reading(&mut node.engine, id);
        }
    }

    fn release_if_unused(&mut self, at: usize) {
        let ((home, id), own) = (self.locate(at), &mut self.shuffles[at]);
        if own.sending != Sending::Open && own.reading == Reading::Over && own.sends == 0 {
            own.id = None;
            let node = &mut self.cluster.nodes[home];
            node.runner.shuffles(id.group).release(&mut node.engine, id);
        }
        self.cluster.tidy(home);
    }

    /// Parks the future of a send, or without a ticket that of the next message.
    pub fn park_in_shuffle(&mut self, at: usize, ticket: Option<&mut SendTicket>, waiter: WaiterId) {
        let (home, id) = self.locate(at);
        let node = &mut self.cluster.nodes[home];
        let (engine, shuffles) = (&mut node.engine, node.runner.shuffles(id.group));
        if ticket.is_none() || shuffles.check(id).is_none() {
            shuffles.park(engine, id, waiter, ticket.is_none());
        }
        ticket.into_iter().for_each(|ticket| engine.park_send(ticket, waiter));
    }

    /// Drops the future of a send, or without a ticket that of the next message.
    pub fn give_up_in_shuffle(&mut self, at: usize, ticket: Option<&SendTicket>) {
        let (home, _) = self.locate(at);
        match ticket {
            Some(ticket) => {
                self.cluster.nodes[home].engine.abandon_send(ticket);
                self.shuffles[at].sends -= 1;
            }
            None => self.shuffles[at].reading = Reading::Idle,
        }
        self.release_if_unused(at);
    }

    /// `place` is the receiver, and the message's number among those for it.
    pub fn poll_shuffle_send(&mut self, at: usize, ticket: &mut SendTicket, place: Option<[usize; 2]>) -> bool {
        let (home, id) = self.locate(at);
        let node = &mut self.cluster.nodes[home];
        let (engine, shuffles) = (&mut node.engine, node.runner.shuffles(id.group));
        if !engine.is_sent(&self.cluster.net.of(home), ticket) {
            // Ranks that made another call would never make room.
            let Some(Err(error)) = shuffles.check(id) else { return false };
            self.judge_shuffle_error(at, &error);
            self.give_up_in_shuffle(at, Some(ticket));
            return true;
        }
        // A rank leaves a shuffle only after its receiver is gone, and that discards.
        if let Some(error) = engine.collect_send(ticket).err().filter(|error| error.kind() != ErrorKind::Closed) {
            if let Some([to, index]) = place {
                shuffles.uncount(id, to);
                self.shuffles[at].sent[to][index].failed = true;
            }
            // A process may end with a receiver that it has not dropped.
            let fellows = &self.ledger.ends[self.ledger.ends[self.shuffles[at].end].fellows.clone()];
            if error.rank().is_none_or(|rank| self.cluster.nodes[fellows[rank].node].running) {
                self.judge_shuffle_error(at, &error);
            }
        }
        self.shuffles[at].sends -= 1;
        self.release_if_unused(at);
        true
    }

    pub fn poll_shuffle_next(&mut self, at: usize) -> bool {
        let (home, id) = self.locate(at);
        let node = &mut self.cluster.nodes[home];
        let Some(next) = node.runner.shuffles(id.group).next(&mut node.engine, id) else { return false };
        let how = std::mem::replace(&mut self.shuffles[at].reading, Reading::Idle);
        match next {
            Ok(Some(message)) => {
                self.judge_piece(at, message.source, message.contents.into_storage().as_slice());
                if how == Reading::ToTheEnd {
                    self.read_shuffle(at, how);
                }
                return true;
            }
            Ok(None) => self.judge_end_of_stream(at),
            Err(error) => self.judge_shuffle_error(at, &error),
        }
        self.stop_reading(at);
        self.release_if_unused(at);
        true
    }

    /// What the member with rank `source` has sent to this one, and this one has not had.
    fn unread_pieces(&self, at: usize, source: usize) -> &[Piece] {
        let (own, sender) = (&self.shuffles[at], self.counterpart(at, source).expect("every member has called"));
        &sender.sent[own.end - self.ledger.ends[own.end].fellows.start][own.received[source]..]
    }

    fn judge_piece(&mut self, at: usize, source: usize, bytes: &[u8]) {
        let piece = self.unread_pieces(at, source).first().expect("a shuffle gave more than was sent");
        assert!(bytes == contents(piece.id, piece.len), "a shuffle gave other bytes in place of {piece:?}");
        self.shuffles[at].received[source] += 1;
    }

    fn judge_end_of_stream(&self, at: usize) {
        for source in 0..self.shuffles[at].received.len() {
            let unread = self.unread_pieces(at, source);
            assert!(unread.iter().all(|piece| piece.failed), "a shuffle ended without {unread:?} of rank {source}");
            let sending = self.counterpart(at, source).map(|sender| sender.sending);
            let has_finished = matches!(sending, Some(Sending::Finished | Sending::FinishedLate));
            assert!(has_finished, "a shuffle ended, though rank {source} is {sending:?}");
        }
    }

    fn judge_shuffle_error(&self, at: usize, error: &Error) {
        let own = &self.shuffles[at];
        let is_culprit = |other: &ShuffleEnd| {
            let end = &self.ledger.ends[other.end];
            let has_ended = !self.cluster.nodes[end.node].running;
            other.sending == Sending::Aborted
                || end.standing == Standing::Dropped
                || (has_ended && other.sending != Sending::Finished)
        };
        let has_culprit = (0..own.received.len()).filter_map(|rank| self.counterpart(at, rank)).any(is_culprit);
        assert!(
            (has_culprit && error.kind() == ErrorKind::PeerLost) || self.may_fail(own.end, own.number, error),
            "shuffle {} failed with {error:?} at end {}",
            own.number,
            own.end
        );
    }
}
