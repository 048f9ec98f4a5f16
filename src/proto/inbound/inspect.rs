//! What waits on the receiving side, for snapshots; and a recount of it, for the simulator and the fuzzer.

use super::context::Inbox;
use super::message::{Claim, Stage};
use super::receive::{Matching, Receive, RecvState};
use super::state::Inbound;
use crate::proto::connection::Connections;
use crate::proto::ids::{ConnId, ContextId};
use crate::proto::output::Owner;
use crate::proto::stats::{Other, Unfinished, WaitKind};
use crate::proto::wire::{Envelope, context};

impl Inbound {
    /// A number that changes whenever a message of the context moves, in either direction.
    pub fn progress(&self, conns: &Connections, context: ContextId) -> u64 {
        let of_inbox = |inbox: &Inbox| {
            let arrived: u64 = inbox.bound.iter(&self.messages).map(|(_, message)| message.arrived as u64).sum();
            let waiting = inbox.in_order.first().map_or(0, |receive| self.receives[receive].order << 32);
            arrived.wrapping_add(waiting).wrapping_add(conns[inbox.conn].progress(&(inbox.wire..=inbox.wire)))
        };
        let inboxes = self.context(context).all_inboxes();
        inboxes.into_iter().map(|inbox| of_inbox(&self.inboxes[inbox])).fold(0, u64::wrapping_add)
    }

    /// How many calls over `conn` wait for their replies.
    pub fn pending_calls(&self, conns: &Connections, conn: ConnId) -> usize {
        let inboxes = conns[conn].inboxes().into_iter().map(|inbox| &self.inboxes[inbox]);
        let replies = inboxes.filter(|inbox| context::is_replies(inbox.wire));
        replies.map(|inbox| inbox.posted.len() + inbox.bound.iter(&self.messages).count()).sum()
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Unfinished> {
        // A window always has a receive, which nobody waits for.
        let is_waiting = |receive: &&Receive| !receive.has_ended() && !matches!(receive.owner, Owner::Window(..));
        let receives = self.receives.values().filter(is_waiting).map(|receive| {
            let (len, state) = match receive.state {
                RecvState::Bound(id) if self.messages[id].is_pulled() => (Some(self.messages[id].len), "is under way"),
                RecvState::Bound(id) => (Some(self.messages[id].len), "waits for memory"),
                _ if receive.matching == Matching::Probe => (None, "probes, and has no match"),
                _ => (None, "has no match"),
            };
            let context = self.context(receive.context).wire;
            let (envelope, mask) =
                (Envelope { context, tag: receive.filter.tag, aux: receive.aux }, receive.filter.mask);
            let other = self.inboxes.get(receive.inbox).map(|inbox| Other::Connection(inbox.conn));
            Unfinished { kind: WaitKind::Receive, envelope, mask, other, len, state }
        });
        let unread = self.messages.values().filter(|it| matches!(it.claim, Claim::Unexpected | Claim::OutOfTurn));
        receives.chain(unread.map(|message| {
            let state = match message.stage {
                Stage::Whole => "has no receive",
                Stage::Offered | Stage::AwaitingAllocation => "is still with its sender",
                _ => "is under way",
            };
            let other = message.former_peer.is_none().then_some(Other::Connection(message.conn));
            Unfinished {
                kind: WaitKind::Unread,
                envelope: message.envelope,
                mask: u64::MAX,
                other,
                len: Some(message.len),
                state,
            }
        }))
    }
}

#[cfg(any(test, fuzzing))]
impl Inbound {
    /// Panics unless every running total equals what it stands for, and unexpected messages keep within their bounds.
    /// Cancelled receives may have given `overdraft_bytes` back.
    pub fn audit(&self, conns: &Connections, overdraft_bytes: usize) {
        use super::message::{Allocation, Place};
        use crate::proto::wire::{Lane, WINDOW_BYTES};

        assert!(self.tasks.is_empty(), "matching was left undone: {:?}", self.tasks);
        let [limit, used, allocated] = self.budget.totals();
        // The cache rounds a buffer up by an eighth at most, which the window does not count.
        let rounding = WINDOW_BYTES / 8;
        let mut sums = vec![(0, 0, 0, 0); conns.iter().last().map_or(0, |(id, _)| id.index() + 1)];
        let mut counted = 0;
        for (id, message) in &self.messages {
            let (charged, overdrawn, offers, exempt) = &mut sums[message.conn.index()];
            *charged += message.charged_bytes;
            *overdrawn += if message.is_overdraft { message.charged_bytes } else { 0 };
            *offers += usize::from(message.offer.is_some());
            *exempt += usize::from(message.allocation == Allocation::Exempt);
            counted += if message.allocation == Allocation::Counted { message.len } else { 0 };
            match message.claim {
                Claim::Receive(receive) => {
                    assert!(matches!(self.receives[receive].state, RecvState::Bound(it) if it == id))
                }
                Claim::Discard(_) => assert!(matches!(message.place, Place::None), "a discarded message has memory"),
                Claim::Unlisted => panic!("a message is in no queue: {message:?}"),
                _ if message.is_pulled() && message.allocation == Allocation::None => {
                    assert!(message.charged_bytes > message.len, "an unexpected message is not charged: {message:?}");
                }
                _ => {}
            }
        }
        for (id, conn) in conns.iter() {
            let ((charged, overdrawn, offers, exempt), own) = (sums[id.index()], self.budget.used_by(id));
            let held = conn.held_bytes(Lane::Messages) + conn.held_bytes(Lane::Collectives);
            assert_eq!((charged, offers), (held + own, conn.offers.len()), "charges or offers are miscounted");
            assert!(exempt <= 1, "a sender has {exempt} messages beyond the cap");
            assert!(own - overdrawn <= limit / 4 + rounding, "an overdraft has outlived its message: {own} bytes");
            // The first connection stands for all the peers that are gone.
            assert!(id.index() == 0 || own <= limit / 4 + rounding + overdraft_bytes, "one sender has {own} bytes");
        }
        assert_eq!(used, conns.iter().map(|(id, _)| self.budget.used_by(id)).sum::<usize>());
        let departed = self.budget.used_by(crate::proto::ids::ConnId::new(0));
        assert!(used - departed <= limit + sums.len() * rounding + overdraft_bytes, "over the budget");
        assert!(counted == allocated && allocated <= limit, "allocations are miscounted");
        assert!(self.receives.values().all(|it| !matches!(it.state, RecvState::Unlisted)), "a receive is in no queue");
    }

    pub fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }
}

#[cfg(test)]
impl Inbound {
    /// How many contexts, inboxes and messages there are.
    pub fn counts(&self) -> [usize; 3] {
        [self.contexts.len(), self.inboxes.len(), self.messages.len()]
    }

    /// Offered messages whose bytes have been asked for.
    pub fn pulled_messages(&self) -> usize {
        self.messages.values().filter(|message| message.is_pulled()).count()
    }

    /// Whether an unexpected offer waits though the budget has room for it.
    pub fn neglects_an_offer(&mut self) -> bool {
        self.messages.values().any(|it| {
            (it.claim, it.lane()) == (Claim::Unexpected, crate::proto::wire::Lane::Messages)
                && it.offer.is_some_and(|offer| !offer.sync)
                && it.charged_bytes == 0
                && self.budget.room(it.conn, it.cost()) == it.cost()
        })
    }
}
