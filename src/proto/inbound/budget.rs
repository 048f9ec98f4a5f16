//! Bounds on the memory of incoming messages.
//!
//! Unexpected messages share the receive budget, of which one sender gets at most a quarter. Senders that wait for room
//! get it in turn, a message at a time, and a message that fits may overtake one that does not.
//!
//! Memory that is allocated for a receive, while its message arrives, has a second cap of the same size. Beyond it each
//! sender may have one message, so that senders which stop halfway starve nobody else.

use std::collections::{BTreeMap, BTreeSet};

use super::message::Allocation;
use crate::memory::has_headroom;
use crate::proto::ids::{ConnId, MessageId};

/// The budget is used in steps of at least this size, each only if the process could map that much and a reserve more.
/// A limit on the address space then holds senders back, where it would otherwise abort some small allocation.
const HEADROOM_STEP_BYTES: usize = 1 << 20;
const HEADROOM_RESERVE_BYTES: usize = 16 << 20;

/// One sender's share.
#[derive(Debug, Default)]
struct Account {
    used_bytes: usize,
    /// Its eager messages hold part of its window, for want of room here.
    holds_window: bool,
    /// The messages that wait for room, with their costs, by their order; and the same by cost.
    waiting: BTreeMap<u64, (usize, MessageId)>,
    by_cost: BTreeSet<(usize, u64)>,
    /// Its key in `Budget::turns`.
    turn: Option<(usize, u64)>,
    cancelled_bytes: usize,
    exempt: Option<MessageId>,
    /// By order.
    awaiting_allocation: BTreeMap<u64, MessageId>,
}

/// What is to be done with room that has come free.
#[derive(Debug)]
pub enum Grant {
    /// Move what this sender holds of its window into the budget.
    Window(ConnId),
    /// Charge this message, and pull it.
    Message(MessageId),
    /// Discard this cancelled call, which keeps another message from its room.
    Evict(MessageId),
}

#[derive(Debug, Default)]
pub struct Budget {
    limit_bytes: usize,
    used_bytes: usize,
    /// So much can be used without another look at the address space.
    proven_bytes: usize,
    /// That look has failed, and nothing was freed since.
    lacks_headroom: bool,
    /// By connection.
    accounts: Vec<Account>,
    /// The senders whose own share has room for what they wait for, by the least that they need, and then in turn.
    turns: BTreeMap<(usize, u64), ConnId>,
    next_turn: u64,
    /// Calls that their callers have given up, with their costs, by sender and order.
    cancelled: BTreeMap<(ConnId, u64), (usize, MessageId)>,
    cancelled_bytes: usize,
    allocated_bytes: usize,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Budget {
        Budget { limit_bytes, proven_bytes: HEADROOM_STEP_BYTES, ..Budget::default() }
    }

    /// The most that one sender gets.
    pub fn share_bytes(&self) -> usize {
        self.limit_bytes / 4
    }

    fn account(&mut self, conn: ConnId) -> &mut Account {
        if self.accounts.len() <= conn.index() {
            self.accounts.resize_with(conn.index() + 1, Account::default);
        }
        &mut self.accounts[conn.index()]
    }

    pub fn used_by(&self, conn: ConnId) -> usize {
        self.accounts.get(conn.index()).map_or(0, |account| account.used_bytes)
    }

    fn own_room(&self, conn: ConnId) -> usize {
        self.share_bytes().saturating_sub(self.used_by(conn))
    }

    fn common_room(&self) -> usize {
        let limit = if self.lacks_headroom { self.proven_bytes.min(self.limit_bytes) } else { self.limit_bytes };
        limit.saturating_sub(self.used_bytes)
    }

    /// How much of `wanted` the sender may take now.
    pub fn room(&mut self, conn: ConnId, wanted: usize) -> usize {
        let room = wanted.min(self.own_room(conn)).min(self.common_room());
        if room == 0 || self.used_bytes + room <= self.proven_bytes {
            return room;
        }
        // The reserve grows with the budget, because the tables of messages double.
        let step = room + HEADROOM_STEP_BYTES;
        self.lacks_headroom = !has_headroom(step.saturating_add(HEADROOM_RESERVE_BYTES + self.used_bytes / 2));
        if !self.lacks_headroom {
            self.proven_bytes = self.used_bytes + step;
        }
        room.min(self.common_room())
    }

    /// Counts `bytes` against the budget, room or not.
    pub fn charge(&mut self, conn: ConnId, bytes: usize) {
        self.account(conn).used_bytes += bytes;
        self.used_bytes += bytes;
        self.line_up(conn);
    }

    pub fn release(&mut self, conn: ConnId, bytes: usize) {
        self.account(conn).used_bytes -= bytes;
        self.used_bytes -= bytes;
        self.lacks_headroom &= bytes == 0;
        self.line_up(conn);
    }

    pub fn set_holds_window(&mut self, conn: ConnId, holds: bool) {
        if std::mem::replace(&mut self.account(conn).holds_window, holds) != holds {
            self.line_up(conn);
        }
    }

    /// The message is to be granted room when there is some.
    pub fn wait(&mut self, conn: ConnId, order: u64, cost: usize, id: MessageId) {
        let account = self.account(conn);
        account.waiting.insert(order, (cost, id));
        account.by_cost.insert((cost, order));
        self.line_up(conn);
    }

    /// The message with this order neither waits for room nor can be evicted any more.
    pub fn forget(&mut self, conn: ConnId, order: u64) {
        let cancelled = self.cancelled.remove(&(conn, order)).map_or(0, |(cost, _)| cost);
        self.cancelled_bytes -= cancelled;
        let account = self.account(conn);
        account.cancelled_bytes -= cancelled;
        account.waiting.remove(&order).map(|(cost, _)| account.by_cost.remove(&(cost, order)));
        self.line_up(conn);
    }

    /// The message, which is charged with `cost`, is to go as soon as another needs its room.
    pub fn mark_cancelled(&mut self, conn: ConnId, order: u64, cost: usize, id: MessageId) {
        if self.cancelled.insert((conn, order), (cost, id)).is_none() {
            self.cancelled_bytes += cost;
            self.account(conn).cancelled_bytes += cost;
            self.line_up(conn);
        }
    }

    /// Brings the sender's place in `turns` up to date.
    fn line_up(&mut self, conn: ConnId) {
        let (own_room, account) = (self.own_room(conn), &mut self.accounts[conn.index()]);
        let need = if account.holds_window { Some(1) } else { account.by_cost.first().map(|cheapest| cheapest.0) };
        let need = need.filter(|&need| need <= own_room.saturating_add(account.cancelled_bytes));
        if need == account.turn.map(|turn| turn.0) {
            return;
        }
        account.turn.map(|turn| self.turns.remove(&turn));
        self.next_turn += 1;
        account.turn = need.map(|need| (need, account.turn.map_or(self.next_turn, |turn| turn.1)));
        account.turn.map(|turn| self.turns.insert(turn, conn));
    }

    /// Whether [`Budget::next_grant`] is likely to have one.
    #[inline]
    pub fn has_grant(&self) -> bool {
        !self.turns.is_empty()
            && self
                .turns
                .first_key_value()
                .is_some_and(|(turn, _)| turn.0 <= self.common_room().saturating_add(self.cancelled_bytes))
    }

    /// The caller acts on each grant before it asks for the next.
    pub fn next_grant(&mut self) -> Option<Grant> {
        while self.has_grant() {
            let (&(need, _), &conn) = self.turns.first_key_value()?;
            if self.room(conn, need) < need {
                let first = if self.own_room(conn) < need { conn } else { ConnId::new(0) };
                match self.cancelled.range((first, 0)..).next() {
                    Some((_, &(_, id))) => return Some(Grant::Evict(id)),
                    None => continue,
                }
            }
            self.account(conn).turn.take().map(|turn| self.turns.remove(&turn));
            if self.account(conn).holds_window {
                return Some(Grant::Window(conn));
            }
            let (_, &(cost, oldest)) = self.account(conn).waiting.first_key_value()?;
            let oldest_fits = self.room(conn, cost) == cost;
            let account = self.account(conn);
            return Some(Grant::Message(if oldest_fits {
                oldest
            } else {
                account.waiting[&account.by_cost.first()?.1].1
            }));
        }
        None
    }

    /// Leave to allocate `len` bytes for a receive, if there is any.
    pub fn allocate(&mut self, conn: ConnId, id: MessageId, len: usize) -> Option<Allocation> {
        if len <= self.limit_bytes - self.allocated_bytes {
            self.allocated_bytes += len;
            return Some(Allocation::Counted);
        }
        (*self.account(conn).exempt.get_or_insert(id) == id).then_some(Allocation::Exempt)
    }

    pub fn deallocate(&mut self, conn: ConnId, allocation: Allocation, len: usize) {
        match allocation {
            Allocation::None => {}
            Allocation::Counted => self.allocated_bytes -= len,
            Allocation::Exempt => self.account(conn).exempt = None,
        }
    }

    pub fn exempt(&mut self, conn: ConnId) -> Option<MessageId> {
        self.account(conn).exempt
    }

    /// The sender's messages that wait for leave to allocate, by order.
    pub fn awaiting_allocation(&mut self, conn: ConnId) -> &mut BTreeMap<u64, MessageId> {
        &mut self.account(conn).awaiting_allocation
    }

    /// The process may have taken the address space for other things since it was last looked at.
    pub fn trim(&mut self) {
        self.proven_bytes = self.proven_bytes.min(self.used_bytes + HEADROOM_STEP_BYTES);
        self.lacks_headroom = false;
    }

    /// The limit, what is used of it, and what is allocated under the second cap.
    #[cfg(any(test, fuzzing))]
    pub fn totals(&self) -> [usize; 3] {
        [self.limit_bytes, self.used_bytes, self.allocated_bytes]
    }
}
