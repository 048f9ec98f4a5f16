//! Turns a connection's queues into frames, as far as credit and the link allow.

use super::budget::RIDING_CREDIT_BYTES;
use super::conn::{Conn, Started};
use super::parse::CONTROL_BACKLOG_BYTES;
use super::send::SendState;
use super::wire::{Frame, HEADER_BYTES, Header, MAX_DATA_BYTES, MAX_OFFERS, OVERHEAD_BYTES, ZeroCopy};
use super::wire::{PART_LANE, USER_LANE};
use super::{Body, ConnId, Engine, Links, Owner};

/// One call writes about this much at most, so that receiving and other connections get their turn.
const TURN_BYTES: u64 = 128 << 10;

impl Engine {
    /// Writes what `conn` has to say. It is dirty again afterwards if its turn ended first.
    pub fn transmit(&mut self, links: &mut impl Links, id: ConnId) {
        let Some(conn) = self.conns.get_mut(id.index()) else { return };
        (conn.tx.dirty, conn.tx.blocked) = (conn.is_open(), false);
        if !conn.is_open() {
            return;
        }
        if conn.tx.control.len() > CONTROL_BACKLOG_BYTES {
            return self.end_for(id, "requests without reading the answers".to_owned().into());
        }
        let start = conn.tx.written;
        self.run_chores(links, id);
        let more = loop {
            let tx = &self.conns[id].tx;
            let moved = if tx.written.wrapping_sub(start) >= TURN_BYTES {
                break true;
            } else if tx.current.is_some() {
                self.write_current(links, id)
            } else if !tx.control.is_empty() {
                self.write_control(links, id)
            } else {
                self.start_frame(links, id)
            };
            if !moved {
                break false;
            }
        };
        self.conns[id].tx.dirty = false;
        if more {
            self.mark_dirty(id);
        }
    }

    /// Whether `conn` waits for room in its link.
    #[inline]
    pub fn is_blocked(&self, conn: ConnId) -> bool {
        self.conns[conn].tx.blocked
    }

    /// The link has passed some of its backlog on: ends the sends that were in it.
    #[inline]
    pub fn flushed(&mut self, links: &impl Links, conn: ConnId) {
        if self.conns.get(conn.index()).is_some_and(|conn| !conn.tx.draining.is_empty()) {
            self.finish_drained(links, conn);
        }
    }

    fn finish_drained(&mut self, links: &impl Links, conn: ConnId) {
        let mut draining = std::mem::take(&mut self.conns[conn].tx.draining);
        draining.retain(|&key| {
            let state = &self.sends[key as usize].state;
            let left = matches!(*state, SendState::Draining { mark } if self.has_left(links, conn, mark));
            if left {
                self.finish_send(key, Ok(()));
            }
            !left
        });
        self.conns[conn].tx.draining = draining;
    }

    fn write_control(&mut self, links: &mut impl Links, conn: ConnId) -> bool {
        let tx = &mut self.conns[conn].tx;
        let taken = links.write(conn, &[], &tx.control);
        tx.control.drain(..taken);
        tx.written = tx.written.wrapping_add(taken as u64);
        tx.blocked = taken == 0;
        !tx.blocked
    }

    fn write_current(&mut self, links: &mut impl Links, conn: ConnId) -> bool {
        let tx = &mut self.conns[conn].tx;
        let Some(frame) = &mut tx.current else { return false };
        let (key, send) = (frame.send, &mut self.sends[frame.send as usize]);
        let (head, run) = (&frame.head[frame.head_sent..], send.body.run_at(&self.arena, send.sent));
        let taken = links.write(conn, head, &run[..run.len().min(frame.end - send.sent)]);
        send.sent += taken.saturating_sub(head.len());
        frame.head_sent += taken.min(head.len());
        tx.written = tx.written.wrapping_add(taken as u64);
        tx.blocked = taken == 0;
        if frame.head_sent < HEADER_BYTES || send.sent < frame.end {
            return !tx.blocked;
        }
        tx.current = None;
        if send.sent < send.len {
            tx.bulk.push_front(key);
        } else if links.backlog(conn) == 0 || matches!(send.owner, Owner::Part(_) | Owner::Nobody) {
            self.finish_send(key, Ok(()));
        } else {
            send.state = SendState::Draining { mark: tx.written };
            tx.draining.push(key);
            self.retire_body(key);
        }
        true
    }

    /// Chooses the next frame; `false` if there is none.
    fn start_frame(&mut self, links: &impl Links, conn: ConnId) -> bool {
        let bulk_is_due = self.conns[conn].tx.since_bulk_bytes >= MAX_DATA_BYTES;
        (bulk_is_due && self.start_data(conn))
            || self.announce(links, conn, PART_LANE)
            || self.announce(links, conn, USER_LANE)
            || self.start_data(conn)
    }

    fn start_data(&mut self, conn: ConnId) -> bool {
        let tx = &mut self.conns[conn].tx;
        tx.since_bulk_bytes = 0;
        let Some(key) = tx.bulk.pop_front() else { return false };
        let send = &self.sends[key as usize];
        let len = MAX_DATA_BYTES.min(send.len - send.sent);
        let head = Header::data(send.offer.expect("a pulled send has an offer"), len).encode();
        tx.current = Some(Started { send: key, head, head_sent: 0, end: send.sent + len });
        true
    }

    /// Starts the lane's oldest send, eagerly or as an offer, unless it must wait for credit.
    fn announce(&mut self, links: &impl Links, conn: ConnId, lane: usize) -> bool {
        let Some(&key) = self.conns[conn].tx.lanes[lane].queue.front() else { return false };
        // The limit may have come down while the connection was being made.
        if let Err(error) = self.check_size(&self.sends[key as usize]) {
            self.withdraw(key, Err(error));
            return true;
        }
        if self.conns[conn].rx.lanes[lane].owed_bytes >= RIDING_CREDIT_BYTES {
            self.post_credit(conn, lane);
            return true;
        }
        let (send, Conn { tx, stats, .. }) = (&mut self.sends[key as usize], &mut self.conns[conn]);
        let state = &mut tx.lanes[lane];
        let small = send.len <= self.limits.eager_bytes && !send.sync;
        let has_credit = send.len + OVERHEAD_BYTES <= state.credit_bytes;
        if small && !has_credit && !std::mem::replace(&mut state.stalled, true) {
            stats.stalls += 1;
        }
        if small && has_credit {
            state.credit_bytes -= send.len + OVERHEAD_BYTES;
            tx.since_bulk_bytes += send.len + OVERHEAD_BYTES;
            let head = Header::eager(send.label, send.len).encode();
            tx.current = Some(Started { send: key, head, head_sent: 0, end: send.len });
            send.state = SendState::Writing;
        } else if (state.full || !small) && state.open_offers < MAX_OFFERS {
            let id = tx.next_offer;
            tx.next_offer = id.wrapping_add(1);
            tx.offers.insert(id, key);
            state.open_offers += 1;
            stats.sent.rendezvous += 1;
            (send.offer, send.state) = (Some(id), SendState::Offered);
            let zero_copy = match &send.body {
                Body::Owned(payload) if !payload.is_empty() => links.zero_copy(conn, payload),
                _ => ZeroCopy::None,
            };
            Frame::Offer { label: send.label, id, len: send.len as u64, sync: send.sync, zero_copy }
                .encode(&mut tx.control);
        } else {
            return false;
        }
        stats.sent.count(send.len);
        state.stalled = false;
        state.queue.pop_front();
        true
    }
}
