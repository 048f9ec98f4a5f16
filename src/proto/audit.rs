//! Recounts the engine's tables, for the simulator and the fuzzer.

#[cfg(test)]
use super::ConnId;
use super::Engine;
use super::message::{Claim, Place, Stage};
use super::receive::RecvState;
use super::wire::{MAX_OFFERS, OVERHEAD_BYTES, WINDOW_BYTES, lane_of};

impl Engine {
    /// Panics unless every running total equals what it stands for, and unasked messages keep within their bounds.
    /// Cancelled receives may have given `overdraft_bytes` back.
    pub fn audit(&self, overdraft_bytes: usize) {
        let budget_bytes = self.limits.budget_bytes;
        for (index, conn) in &self.conns {
            let (mut charged, mut unasked, mut offers) = (0, 0, [0; 2]);
            for (_, message) in self.messages.iter().filter(|(_, message)| message.conn.index() == index) {
                charged += message.charged_bytes;
                offers[lane_of(message.label.context)] += usize::from(message.offer.is_some());
                if message.claim == Claim::Unasked && message.stage != Stage::Offered {
                    unasked += message.len + OVERHEAD_BYTES;
                }
            }
            let rx = &conn.rx;
            let held = rx.lanes[0].held_bytes + rx.lanes[1].held_bytes;
            assert_eq!(charged, held + rx.budgeted_bytes, "charges and accounts differ");
            assert!(unasked <= charged, "{unasked} unasked bytes are charged as {charged}");
            // The cache rounds a buffer up by an eighth at most, which the window does not count.
            let share = budget_bytes / 4 + WINDOW_BYTES / 8 + overdraft_bytes;
            assert!(rx.budgeted_bytes <= share, "one sender has {} bytes of the budget", rx.budgeted_bytes);
            for (lane, offers) in rx.lanes.iter().zip(offers) {
                assert!(lane.held_bytes + lane.owed_bytes <= WINDOW_BYTES, "the window is overdrawn");
                assert!(lane.open_offers == offers && offers <= MAX_OFFERS, "offers are miscounted");
            }
            assert_eq!(rx.offers.len(), offers[0] + offers[1]);
            assert_eq!(conn.tx.offers.len(), conn.tx.lanes[0].open_offers + conn.tx.lanes[1].open_offers);
        }
        let used: usize = self.conns.iter().map(|(_, conn)| conn.rx.budgeted_bytes).sum();
        assert_eq!(used, self.budget.used_bytes);
        assert!(used <= budget_bytes + self.conns.len() * WINDOW_BYTES / 8 + overdraft_bytes, "over the budget");
        self.audit_matches();
    }

    fn audit_matches(&self) {
        let mut arriving = 0;
        for (key, message) in &self.messages {
            assert!(self.conns.contains(message.conn.index()), "a message outlives its connection");
            assert_eq!(message.stage == Stage::Starved, self.budget.starved.contains(&(key as u32)));
            arriving += if message.admitted { message.len } else { 0 };
            match message.claim {
                Claim::Receive(receive) => {
                    assert!(matches!(self.receives[receive as usize].state, RecvState::Bound(it) if it == key as u32));
                }
                Claim::Discard => assert!(matches!(message.place, Place::None), "a discarded message has memory"),
                Claim::Unasked => {}
            }
        }
        assert!(arriving == self.budget.arriving_bytes && arriving <= self.limits.budget_bytes);
        assert!(self.budget.starved.is_empty() || self.budget.exempt.is_some(), "messages starve for nothing");
        for (_, receive) in self.receives.iter() {
            assert!(!matches!(receive.state, RecvState::Orphaned), "an orphan was not matched anew");
        }
    }

    pub fn has_operations(&self) -> bool {
        !self.sends.is_empty() || self.receives.iter().next().is_some()
    }
}

#[cfg(test)]
impl Engine {
    /// Panics unless all that operations use has been given back.
    pub fn audit_idle(&self) {
        self.audit(0);
        assert!(!self.has_operations(), "{:?}", (&self.sends, &self.receives, &self.messages));
        assert!(self.messages.is_empty(), "messages are left: {:?}", self.messages);
        assert!(self.posted.is_empty() && self.unexpected.is_empty() && self.probes.is_empty());
        assert!(self.scopes.is_empty() && self.arena.is_empty() && !self.has_deadlines());
        assert!(self.conns.iter().all(|(_, conn)| conn.peer.is_none()), "a peer is left");
        assert_eq!((self.outbox.parked, self.outbox.woken, self.budget.exempt), (0, 0, None));
    }

    /// Offered messages whose bytes have been asked for.
    pub fn pulled_messages(&self) -> usize {
        self.messages.iter().filter(|(_, it)| !matches!(it.stage, Stage::Offered | Stage::Starved)).count()
    }

    /// Fills the connection's unwritten control frames up to `bytes_left` before their limit.
    pub fn pile_up_control(&mut self, conn: ConnId, bytes_left: usize) {
        self.conns[conn].tx.control.resize(super::parse::CONTROL_BACKLOG_BYTES - bytes_left, 0);
    }

    /// How many notices are kept about groups that this rank has not opened.
    pub fn early_notices(&self) -> usize {
        self.contexts
            .values()
            .map(|context| if let super::scope::Context::Early(notices) = context { notices.len() } else { 0 })
            .sum()
    }

    /// For each lane of an open connection: the credit that this end has, and what it has of the other end's.
    pub fn credit(&self, conn: ConnId) -> Option<[(usize, usize); 2]> {
        let conn = self.conns.get(conn.index()).filter(|conn| conn.is_open())?;
        let (tx, rx) = (&conn.tx.lanes, &conn.rx.lanes);
        Some([0, 1].map(|lane| (tx[lane].credit_bytes, rx[lane].held_bytes + rx[lane].owed_bytes)))
    }

    /// Whether an unasked offer waits though the budget has room for it.
    pub fn neglects_an_offer(&self) -> bool {
        self.messages.iter().any(|(_, message)| {
            (message.claim, message.stage) == (Claim::Unasked, Stage::Offered)
                && message.offer.is_some_and(|offer| !offer.sync)
                && lane_of(message.label.context) == 0
                && super::message::cost_of(message.len) <= self.room(message.conn)
        })
    }

    /// Whether a link to `job_rank` got far enough for its end to mean death.
    pub fn has_heard(&self, job_rank: usize) -> bool {
        self.job().conns[job_rank].is_some_and(|conn| self.conns[conn].heard)
    }

    /// Moves the counters of a connection that has written nothing to just before they wrap.
    pub fn wind_forward(&mut self, conn: ConnId, bytes_left: u64, offers_left: u64) {
        let tx = &mut self.conns[conn].tx;
        (tx.written, tx.next_offer) = (u64::MAX - bytes_left, u64::MAX - offers_left);
    }
}
