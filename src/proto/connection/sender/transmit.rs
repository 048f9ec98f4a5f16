//! One turn of writing: control frames first, then envelopes and data.

use super::{OpenOffer, PartialFrame, Sender, Shared};
use crate::proto::connection::send::{Body, Send, SendState, Sends};
use crate::proto::ids::SendId;
use crate::proto::link::Links;
use crate::proto::output::Owner;
use crate::proto::wire::{Frame, HEADER_BYTES, Header, Lane, Offer, Version, ZeroCopy};
use crate::proto::wire::{MAX_DATA_BYTES, OVERHEAD_BYTES, context};

/// One turn writes about this much at most, so that receiving and other connections get theirs.
const TURN_BYTES: u64 = 128 << 10;
/// A data frame's body. With its header this fits sixteen TCP segments of the largest size, where the limit would leave a
/// short seventeenth that costs as much as a full one.
const DATA_BYTES: usize = 1022 << 10;

impl Sender {
    /// Writes for one turn. The connection is dirty afterwards if the turn ended before the work did.
    pub fn transmit(&mut self, shared: &mut Shared, links: &mut impl Links) {
        // Whatever comes up meanwhile is seen by this very loop.
        let (start, was_dirty) = (self.written, std::mem::replace(&mut self.dirty, true));
        self.blocked = false;
        self.run_link_work(shared, links);
        let mut moved = true;
        while moved && self.written.wrapping_sub(start) < TURN_BYTES {
            moved = if self.partial.is_some() {
                self.write_partial(shared, links)
            } else if !self.control.is_empty() {
                self.write_control(links)
            } else {
                self.start_frame(shared, links)
            };
        }
        self.dirty = was_dirty;
        if moved {
            self.mark_dirty(&mut shared.out);
        }
    }

    fn count_written(&mut self, taken: usize) {
        (self.written, self.blocked) = (self.written.wrapping_add(taken as u64), taken == 0);
    }

    fn write_control(&mut self, links: &mut impl Links) -> bool {
        let taken = links.write(self.conn, &[], &self.control);
        self.control.drain(..taken);
        self.count_written(taken);
        !self.blocked
    }

    fn write_partial(&mut self, shared: &mut Shared, links: &mut impl Links) -> bool {
        let Some(mut frame) = self.partial.take() else { return false };
        let (id, send) = (frame.send, &mut shared.sends[frame.send]);
        let (head, len) =
            (&frame.head[frame.head_sent..], send.body.run_at(send.sent).len().min(frame.end - send.sent));
        let may_be_kept = send.may_be_kept();
        let taken = match &mut send.body {
            Body::Owned(payload) if may_be_kept && links.would_keep(self.conn, len) => {
                links.write_kept(self.conn, head, &payload.share(send.sent..send.sent + len))
            }
            body => links.write(self.conn, head, &body.run_at(send.sent)[..len]),
        };
        self.count_written(taken);
        send.sent += taken.saturating_sub(head.len());
        frame.head_sent += taken.min(head.len());
        if shared.out.closes > 0 && taken > 0 {
            self.queues.note_progress(&send.envelope);
        }
        if frame.head_sent < HEADER_BYTES || send.sent < frame.end {
            self.partial = Some(frame);
            return !self.blocked;
        }
        if send.sent < send.len {
            self.requeue(&shared.sends, id);
        } else if send.kept {
            (send.state, send.sent) = (SendState::Offered, 0);
        } else if links.backlog(self.conn) == 0 || !matches!(send.owner, Owner::Future | Owner::Parked(_)) {
            self.finish(shared, id, Ok(()));
        } else {
            self.retire(shared, id);
            self.await_draining(&mut shared.sends, id, self.written);
        }
        true
    }

    /// A long message goes on at once, which suits the caches, unless another channel is waiting behind it.
    fn requeue(&mut self, sends: &Sends, id: SendId) {
        let channel = |id: SendId| self.queues.key(&sends[id].envelope);
        match self.bulk.front() {
            Some(&next) if channel(next) != channel(id) => self.bulk.push_back(id),
            _ => self.bulk.push_front(id),
        }
    }

    /// Chooses the next frame; `false` if there is none.
    fn start_frame(&mut self, shared: &mut Shared, links: &mut impl Links) -> bool {
        if let Some(call) = self.queues.pop_call_in_turn(&mut shared.sends) {
            shared.sends[call].offer.into_iter().for_each(|id| self.post(&mut shared.out, &Frame::InTurn { id }));
            return true;
        }
        (self.since_bulk_bytes >= MAX_DATA_BYTES && self.start_data(&shared.sends))
            || self.announce(shared, links, Lane::Collectives)
            || self.announce(shared, links, Lane::Messages)
            || self.start_data(&shared.sends)
    }

    fn start_data(&mut self, sends: &Sends) -> bool {
        self.since_bulk_bytes = 0;
        let Some(id) = self.bulk.pop_front() else { return false };
        let send = &sends[id];
        let (offset, most) =
            if self.version >= Version::V2 { (send.sent as u64, DATA_BYTES) } else { (0, MAX_DATA_BYTES) };
        let len = most.min(send.len - send.sent);
        let head = Header::data(send.offer.expect("a pulled send has an offer"), offset, len).encode();
        self.partial = Some(PartialFrame { send: id, head, head_sent: 0, end: send.sent + len });
        true
    }

    /// Starts the lane's next send, eagerly or as an offer, or finds its channel blocked. `false` means that the lane
    /// has nothing to start, or must wait for credit.
    fn announce(&mut self, shared: &mut Shared, links: &mut impl Links, lane: Lane) -> bool {
        let Some(id) = self.queues.next(lane) else { return false };
        let Send { envelope, len, sync, .. } = shared.sends[id];
        let out_of_turn = self.queues.is_out_of_turn(&shared.sends, id);
        let (is_small, has_credit) = (self.is_small(len, sync) && !out_of_turn, self.has_credit(lane, len));
        if is_small && !has_credit {
            let credit = &mut self.credit[lane as usize];
            self.stalls += u64::from(!std::mem::replace(&mut credit.stalled, true));
            if !credit.full {
                return false;
            }
        }
        let channel = self.queues.key(&envelope);
        let is_eager = is_small && has_credit;
        if !is_eager && !self.queues.open_offer(channel) {
            return true;
        }
        self.credit[lane as usize].stalled = false;
        if self.queues.start(&mut shared.sends, id) {
            self.note_drained(&mut shared.out, envelope.context);
        }
        let send = &mut shared.sends[id];
        if is_eager {
            self.spend_credit(lane, len);
            self.since_bulk_bytes += len + OVERHEAD_BYTES;
            let head = Header::eager(envelope, len).encode();
            self.partial = Some(PartialFrame { send: id, head, head_sent: 0, end: len });
            send.state = SendState::Writing;
            return true;
        }
        if let Body::Lent(loan) = &send.body
            && let Some(copy) = links.stage(self.conn, loan)
        {
            send.body = Body::Owned(copy);
        }
        let (zero_copy, has_address) = match &send.body {
            Body::Owned(payload) if len > 0 => match links.zero_copy(self.conn, payload) {
                ZeroCopy::Read if send.may_be_kept() && links.needs_no_registration(self.conn) => {
                    (ZeroCopy::Read, true)
                }
                ZeroCopy::Read => (ZeroCopy::Read, links.is_registered(self.conn, payload)),
                other => (other, other == ZeroCopy::View),
            },
            _ => (ZeroCopy::None, false),
        };
        let mut offer = Offer { id: self.next_offer, sync, zero_copy, out_of_turn, at: None };
        (send.state, send.offer) = (SendState::Offered, Some(offer.id));
        // That saves a round trip. But the receiver may then take the message even as it is withdrawn, which a request
        // and a caller's own memory cannot allow.
        if has_address && self.version >= Version::V2 && !context::is_requests(envelope.context) && !send.is_borrowed {
            offer.at = self.register(links, offer.id, send);
            send.offered_at = offer.at;
        }
        self.next_offer = offer.id.wrapping_add(1);
        self.offers.insert(offer.id, OpenOffer { send: Some(id), channel, is_with_link: false });
        self.traffic.count(len);
        self.traffic.rendezvous += 1;
        self.post(&mut shared.out, &Frame::Offer { envelope, len: len as u64, offer });
        true
    }
}
