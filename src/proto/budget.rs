//! Bounds on the memory of incoming messages, and the credit that enforces them.
//!
//! An eager message arrives within the connection's window. If no receive wants it, its cost moves to the receive
//! budget and the credit goes back; where the budget has no room, it stays in the window, and the sender stalls.

use std::collections::VecDeque;

use foldhash::HashSet;

use super::message::{Stage, cost_of};
use super::wire::{Frame, MAX_EAGER_BYTES, MAX_OFFERS, OVERHEAD_BYTES, USER_LANE, WINDOW_BYTES};
use super::{ConnId, Engine};

/// Owed credit rides along with a message from here on,
pub const RIDING_CREDIT_BYTES: usize = 96 << 10;
/// and travels alone from here on.
pub const URGENT_CREDIT_BYTES: usize = 190 << 10;
/// The sender is told to offer once this much of the window is held.
const FULL_BYTES: usize = 64 << 10;

// A sender that was not told to offer gets, in the end, the credit for any eager message.
const _: () = assert!(WINDOW_BYTES - URGENT_CREDIT_BYTES - FULL_BYTES >= MAX_EAGER_BYTES + OVERHEAD_BYTES);

#[derive(Debug, Default)]
pub struct Budget {
    /// The sum of every connection's `budgeted_bytes`.
    pub used_bytes: usize,
    /// Connections that hold window or have waiting offers.
    hungry: VecDeque<ConnId>,
    /// Room has come free, or an offer has come, since the last admission.
    pub admission_due: bool,
    /// Allocated for matched messages that are still arriving,
    pub arriving_bytes: usize,
    /// besides this one, which is admitted whatever its size.
    pub exempt: Option<u32>,
    /// Matched messages that wait for the two above, oldest first.
    pub starved: VecDeque<u32>,
}

impl Engine {
    /// What `conn` may still take of the budget.
    pub(super) fn room(&self, conn: ConnId) -> usize {
        let own = (self.limits.budget_bytes / 4).saturating_sub(self.conns[conn].rx.budgeted_bytes);
        own.min(self.limits.budget_bytes.saturating_sub(self.budget.used_bytes))
    }

    /// Counts `bytes` against the budget, room or not.
    pub(super) fn charge(&mut self, conn: ConnId, bytes: usize) {
        self.conns[conn].rx.budgeted_bytes += bytes;
        self.budget.used_bytes += bytes;
    }

    /// An unasked eager message takes `bytes` of the window.
    pub(super) fn hold(&mut self, conn: ConnId, lane: usize, bytes: usize) {
        self.conns[conn].rx.lanes[lane].held_bytes += bytes;
        if lane == USER_LANE { self.move_to_budget(conn) } else { self.owe(conn, lane, 0) }
    }

    fn move_to_budget(&mut self, conn: ConnId) {
        let bytes = self.room(conn).min(self.conns[conn].rx.lanes[USER_LANE].held_bytes);
        self.conns[conn].rx.lanes[USER_LANE].held_bytes -= bytes;
        self.charge(conn, bytes);
        self.owe(conn, USER_LANE, bytes);
        if self.conns[conn].rx.lanes[USER_LANE].held_bytes > 0 {
            self.mark_hungry(conn);
        }
    }

    /// A message that was held or charged with `bytes` is no longer unasked. The window is freed first.
    pub(super) fn release(&mut self, conn: ConnId, lane: usize, bytes: usize) {
        let rx = &mut self.conns[conn].rx;
        let held = bytes.min(rx.lanes[lane].held_bytes);
        rx.lanes[lane].held_bytes -= held;
        rx.budgeted_bytes -= bytes - held;
        self.budget.used_bytes -= bytes - held;
        self.budget.admission_due |= bytes > held && !self.budget.hungry.is_empty();
        self.owe(conn, lane, held);
    }

    /// `bytes` of the window are free again.
    #[inline]
    pub(super) fn owe(&mut self, conn: ConnId, lane: usize, bytes: usize) {
        let state = &mut self.conns[conn].rx.lanes[lane];
        state.owed_bytes += bytes;
        let full = state.held_bytes >= if state.said_full { FULL_BYTES / 2 } else { FULL_BYTES };
        if state.owed_bytes >= URGENT_CREDIT_BYTES || full != state.said_full {
            state.said_full = full;
            self.post_credit(conn, lane);
        }
    }

    pub(super) fn post_credit(&mut self, conn: ConnId, lane: usize) {
        let state = &mut self.conns[conn].rx.lanes[lane];
        let credit = Frame::Credit { lane, bytes: std::mem::take(&mut state.owed_bytes) as u64, full: state.said_full };
        self.post(conn, &credit);
    }

    /// The unasked offer `id` is to be pulled when the budget has room.
    pub(super) fn await_room(&mut self, conn: ConnId, id: u64, len: usize) {
        let rx = &mut self.conns[conn].rx;
        // Admission passes over entries that do not fit without looking them up, so the matched ones go here.
        if rx.waiting.len() >= 2 * MAX_OFFERS {
            let mut open: HashSet<u64> = rx.offers.keys().copied().collect();
            rx.waiting.retain(|(id, _)| open.remove(id));
        }
        rx.waiting.push_back((id, cost_of(len)));
        self.mark_hungry(conn);
        self.budget.admission_due = true;
    }

    fn mark_hungry(&mut self, conn: ConnId) {
        if !std::mem::replace(&mut self.conns[conn].rx.hungry, true) {
            self.budget.hungry.push_back(conn);
        }
    }

    /// Gives free room to the senders that wait for it; those that got some go to the back.
    pub(super) fn admit(&mut self) {
        if !std::mem::take(&mut self.budget.admission_due) {
            return;
        }
        let mut served = Vec::new();
        for conn in std::mem::take(&mut self.budget.hungry) {
            // The slot may belong to a later connection by now, which is then looked at for nothing.
            let Some(state) = self.conns.get_mut(conn.index()) else { continue };
            let before = state.rx.budgeted_bytes;
            state.rx.hungry = true;
            let mut waiting = std::mem::take(&mut state.rx.waiting);
            self.move_to_budget(conn);
            while waiting.pop_front_if(|&mut (id, _)| self.admit_offer(conn, id)).is_some() {}
            let mut room = self.room(conn);
            if room >= OVERHEAD_BYTES {
                waiting.retain(|&(id, cost)| {
                    let stays = cost > room || !self.admit_offer(conn, id);
                    if !stays {
                        room = self.room(conn);
                    }
                    stays
                });
            }
            let rx = &mut self.conns[conn].rx;
            rx.hungry = !waiting.is_empty() || rx.lanes[USER_LANE].held_bytes > 0;
            rx.waiting = waiting;
            match rx.hungry {
                true if rx.budgeted_bytes > before => served.push(conn),
                true => self.budget.hungry.push_back(conn),
                false => {}
            }
        }
        self.budget.hungry.extend(served);
    }

    /// Pulls the offer if it fits, and says whether it has stopped waiting.
    fn admit_offer(&mut self, conn: ConnId, id: u64) -> bool {
        let Some(&key) = self.conns[conn].rx.offers.get(&id) else { return true };
        let message = &self.messages[key as usize];
        if message.stage != Stage::Offered {
            return true;
        }
        let cost = cost_of(message.len);
        if cost > self.room(conn) || !self.pull(key) {
            return false;
        }
        self.charge(conn, cost);
        self.messages[key as usize].charged_bytes = cost;
        true
    }
}
