//! Reads the hot links and the poller's events, and warms and cools links as traffic comes and goes.

use rustix::event::epoll::{Event, EventFlags};

use super::{LinkSet, Slot};
use crate::proto::ConnId;
use crate::reactor::links::link::{Link, with_transport};
use crate::shm;
use crate::transport::{
    COOLING_TICKS, Context, Followup, Polling, Receiver, Token, Transport, Turn, Upkeep, WAKE_BATCH,
};

/// Whether the poller's alarm has gone off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Silent,
    Ringing,
}

impl LinkSet {
    /// Traffic is expected on `conn`, which need not have a link.
    #[inline]
    pub fn warm(&mut self, conn: ConnId) {
        let Some(slot) = self.slots.0.get_mut(conn.index()) else { return };
        slot.quiet_ticks = 0;
        if !self.hot.contains(conn) {
            self.warm_cold(conn);
        }
    }

    fn warm_cold(&mut self, conn: ConnId) {
        if dispatch!(self, conn, |link, cx| link.warm(cx)) == Polling::Direct {
            self.hot.insert(conn);
        }
    }

    /// Whether waiting for traffic means asking the poller in every pass. `is_expected_elsewhere` is for traffic that
    /// needs no link.
    #[inline]
    pub fn relies_on_poller(&self, is_expected_elsewhere: bool) -> bool {
        (self.hot.is_empty() && !self.port.is_hot() && !is_expected_elsewhere) || self.sockets.are_busy()
    }

    #[inline]
    pub fn hot_count(&self) -> usize {
        self.hot.len() + usize::from(self.port.is_hot())
    }

    /// Whether a pass reads one socket, and nothing else.
    #[inline]
    pub fn polls_one_socket(&self) -> bool {
        self.sockets.has_hot() && self.hot_count() == 1 && !self.sockets.are_busy()
    }

    /// Reads each hot link for a turn, and offers room on those for which the receiver waits.
    #[inline(always)]
    pub fn poll_hot(&mut self, receiver: &mut impl Receiver, turn: Turn) {
        let enough = receiver.woken() + WAKE_BATCH;
        for at in 0..self.hot.len() {
            if receiver.woken() >= enough {
                // The others come first in the next pass.
                self.hot.rotate(at);
                break;
            }
            let conn = self.hot.as_slice()[at];
            if !with_transport!(&self.slots.0[conn.index()].link, |link| link.is_silent()) {
                self.read(receiver, conn, turn);
            }
            if receiver.is_blocked(conn) {
                receiver.handle_room(self, conn);
            }
        }
        if self.port.is_hot() {
            self.poll_port(receiver);
        }
    }

    /// Whether `conn` goes through a ring that has something to read.
    #[inline]
    pub fn has_record(&self, conn: ConnId) -> bool {
        matches!(&self.slots.0[conn.index()].link, Link::Shm(link) if link.has_record())
    }

    /// Reads one hot link, a ring or the loopback, for a turn.
    pub fn read(&mut self, receiver: &mut impl Receiver, conn: ConnId, turn: Turn) {
        let before = self.common.meter.bytes();
        let followup = dispatch!(self, conn, |link, cx| link.read(cx, receiver, turn));
        if self.common.meter.bytes() != before {
            self.slots.0[conn.index()].quiet_ticks = 0;
        }
        if followup == Followup::Flush {
            // Trying again is no sign of life, so a link that stays blocked still cools.
            self.unflushed.insert(conn);
        }
    }

    fn poll_port(&mut self, receiver: &mut impl Receiver) {
        self.port.poll(&mut self.common, receiver);
        self.offer_room_on_port(receiver);
    }

    fn offer_room_on_port(&mut self, receiver: &mut impl Receiver) {
        while let Some(conn) = self.port.pop_unblocked() {
            receiver.handle_room(self, conn);
        }
    }

    /// Serves a batch of the cold links that have something: those that have raised an event, or, in their turn, those with
    /// a multishot receive.
    pub fn poll_cold(&mut self, receiver: &mut impl Receiver) -> Alarm {
        if self.sockets.read_multishot(&mut self.slots, &mut self.common, receiver) {
            return Alarm::Silent;
        }
        let mut events = [const { std::mem::MaybeUninit::uninit() }; WAKE_BATCH];
        self.common.meter.count_system_calls(1);
        let mut alarm = Alarm::Silent;
        for &Event { data, flags, .. } in self.common.poller.poll(&mut events) {
            match Token::from(data) {
                Token::Alarm => alarm = Alarm::Ringing,
                Token::Port(descriptor) => self.port.handle_event(descriptor),
                Token::Link(conn) => self.handle_event(receiver, conn, flags),
            }
        }
        if let Some(conn) = self.sockets.read_ready(&mut self.slots, &mut self.common, receiver) {
            self.slots.0[conn.index()].quiet_ticks = 0;
            self.hot.insert(conn);
        }
        alarm
    }

    fn handle_event(&mut self, receiver: &mut impl Receiver, conn: ConnId, flags: EventFlags) {
        match dispatch!(self, conn, |link, cx| link.handle_event(cx, flags)) {
            Followup::None => {}
            Followup::Warm => self.warm(conn),
            Followup::Flush => {
                self.note_write(conn);
                receiver.handle_room(self, conn);
            }
        }
    }

    /// A tick has passed: cools the links that have been quiet for long.
    pub fn age(&mut self, receiver: &mut impl Receiver) {
        self.sockets.age(&mut self.slots, &self.common, receiver);
        self.port.age(&mut self.common, receiver);
        self.offer_room_on_port(receiver);
        self.cool(receiver, |slot| {
            slot.quiet_ticks = slot.quiet_ticks.saturating_add(1);
            slot.quiet_ticks > COOLING_TICKS
        });
    }

    /// Cools every link; `false` if one has work.
    pub fn arm(&mut self, receiver: &mut impl Receiver) -> bool {
        self.sockets.arm(&mut self.slots, &self.common, receiver);
        self.port.arm(&mut self.common, receiver);
        self.offer_room_on_port(receiver);
        self.cool(receiver, |_| true);
        self.hot_count() == 0
    }

    fn cool(&mut self, receiver: &mut impl Receiver, mut chosen: impl FnMut(&mut Slot) -> bool) {
        // Backwards, so that a removal moves only a member that has had its turn.
        for at in (0..self.hot.len()).rev() {
            let conn = self.hot.as_slice()[at];
            if chosen(&mut self.slots.0[conn.index()]) && dispatch!(self, conn, |link, cx| link.arm(cx, receiver)) {
                self.hot.remove(conn);
                self.slots.0[conn.index()].is_busy = false;
            }
        }
    }

    pub fn needs_housekeeping(&self) -> bool {
        !self.tended.is_empty()
    }

    /// Ends links to silent hosts, and frees the memory of those that were not written to since the last call.
    pub fn keep_house(&mut self, receiver: &mut impl Receiver) {
        for at in (0..self.tended.len()).rev() {
            let conn = self.tended.as_slice()[at];
            let slot = &mut self.slots.0[conn.index()];
            if let Err(cause) = with_transport!(&mut slot.link, |link| link.check_health()) {
                receiver.handle_link_end(conn, &cause);
            }
            let is_idle = !std::mem::take(&mut slot.written);
            slot.is_busy = false;
            if is_idle && with_transport!(&mut slot.link, |link| link.shrink()) == Upkeep::Finished {
                self.tended.remove(conn);
            }
        }
    }
}
