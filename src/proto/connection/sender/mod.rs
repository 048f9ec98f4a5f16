//! The sending half of a connection: turns its sends into frames, as far as credit and the link allow.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::queues::{ChannelKey, Queues};
use super::send::{Body, Outgoing, Send, SendState, Sends};
use crate::proto::ids::{ConnId, SendId};
use crate::proto::link::Links;
use crate::proto::output::{Deferred, Event, FailureReport, Notice, Output, Owner};
use crate::proto::stats::Traffic;
use crate::proto::wire::{Envelope, Frame, HEADER_BYTES, Header, Lane, Version};
use crate::proto::wire::{OVERHEAD_BYTES, WINDOW_BYTES, context};
use crate::{Error, Result};

mod rendezvous;
mod transmit;

/// What all connections' sending halves share.
#[derive(Debug, Default)]
pub struct Shared {
    pub sends: Sends,
    pub out: Output,
}

#[derive(Debug)]
struct Credit {
    bytes: usize,
    /// The receiver is holding on to its window, so small messages are offered too.
    full: bool,
    /// The next send has found no credit, and was counted.
    stalled: bool,
}

/// A frame with message bytes, of which the link has taken only a part. Nothing else is written meanwhile.
#[derive(Debug)]
struct PartialFrame {
    send: SendId,
    head: [u8; HEADER_BYTES],
    head_sent: usize,
    /// The frame ends at this offset of the message.
    end: usize,
}

#[derive(Debug)]
struct OpenOffer {
    /// `None` once it was withdrawn; it then only waits for the receiver's answer.
    send: Option<SendId>,
    channel: ChannelKey,
    /// It was withdrawn with its address in it, so the link keeps the payload until that answer.
    is_with_link: bool,
}

/// A step that needs the link, for the offer with this id.
#[derive(Debug)]
enum LinkWork {
    Register(u64),
    /// The offer has ended, and the receiver has `taken` what was registered, or has not.
    Release {
        id: u64,
        taken: bool,
    },
    /// The receiver wants data frames instead.
    Recall(u64),
}

#[derive(Debug)]
pub struct Sender {
    conn: ConnId,
    version: Version,
    eager_bytes: usize,
    /// Bytes that the link has taken so far; wraps.
    written: u64,
    partial: Option<PartialFrame>,
    /// Encoded frames without message bytes. They go before any new frame, which keeps offers in order.
    control: Vec<u8>,
    /// By lane.
    credit: [Credit; 2],
    queues: Queues,
    /// By the id on the wire.
    offers: HashMap<u64, OpenOffer>,
    next_offer: u64,
    /// Pulled, and waiting for their data frames.
    bulk: VecDeque<SendId>,
    /// Eager bytes since the last data frame, so that a flood of them cannot starve `bulk`.
    since_bulk_bytes: usize,
    draining: Vec<SendId>,
    /// Steps of a rendezvous that need the link, which is busy while frames are parsed.
    link_work: Vec<LinkWork>,
    /// Offered calls that were given up and are not pulled yet, by sequence number, and their bytes.
    cancelled: BTreeMap<u64, SendId>,
    cancelled_bytes: usize,
    /// The connection is in `Output::dirty`.
    dirty: bool,
    /// The link took less than it was given.
    blocked: bool,
    traffic: Traffic,
    stalls: u64,
}

impl Sender {
    pub fn new(conn: ConnId, version: Version, eager_bytes: usize) -> Sender {
        Sender {
            conn,
            version,
            eager_bytes,
            written: 0,
            partial: None,
            control: Vec::new(),
            credit: [(); 2].map(|()| Credit { bytes: WINDOW_BYTES, full: false, stalled: false }),
            queues: Queues::new(version),
            offers: HashMap::default(),
            next_offer: 0,
            bulk: VecDeque::new(),
            since_bulk_bytes: 0,
            draining: Vec::new(),
            link_work: Vec::new(),
            cancelled: BTreeMap::new(),
            cancelled_bytes: 0,
            dirty: false,
            blocked: false,
            traffic: Traffic::default(),
            stalls: 0,
        }
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// What was sent, and how often a small send found no credit.
    pub fn stats(&self) -> (Traffic, u64) {
        (self.traffic, self.stalls)
    }

    /// Whether it waits for room in its link.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.blocked
    }

    pub fn waits_for_credit(&self, lane: Lane) -> bool {
        self.credit[lane as usize].stalled
    }

    /// The bytes of control frames that the link has not taken.
    pub fn control_bytes(&self) -> usize {
        self.control.len()
    }

    /// Queues a frame that carries no message bytes.
    pub fn post(&mut self, out: &mut Output, frame: &Frame) {
        frame.encode(&mut self.control);
        self.mark_dirty(out);
    }

    pub fn mark_dirty(&mut self, out: &mut Output) {
        if !std::mem::replace(&mut self.dirty, true) {
            out.dirty.push_back(self.conn);
        }
    }

    /// Writes a message of `len` bytes, which starts with `run`, if it may go eagerly and before all else. Returns how
    /// much of its frame the link took.
    #[inline(always)]
    pub fn write_if_next(&mut self, links: &mut impl Links, envelope: Envelope, run: &[u8], len: usize) -> usize {
        let lane = Lane::of(envelope.context);
        let is_next = self.queues.queued(lane) | self.control.len() | self.bulk.len() == 0 && self.partial.is_none();
        // An earlier call may still be marked as out of turn at the other end.
        let is_next = is_next && !(envelope.context == context::REQUEST && self.queues.has_work());
        if !(is_next && self.is_small(len, false) && self.has_credit(lane, len)) {
            return 0;
        }
        let taken = links.write(self.conn, &Header::eager(envelope, len).encode(), run);
        if taken > 0 {
            self.written = self.written.wrapping_add(taken as u64);
            self.spend_credit(lane, len);
        }
        taken
    }

    /// How many bytes the link has taken so far. It wraps.
    #[inline]
    pub fn written(&self) -> u64 {
        self.written
    }

    #[inline]
    fn is_small(&self, len: usize, sync: bool) -> bool {
        len <= self.eager_bytes && !sync
    }

    #[inline]
    fn has_credit(&self, lane: Lane, len: usize) -> bool {
        len + OVERHEAD_BYTES <= self.credit[lane as usize].bytes
    }

    #[inline]
    fn spend_credit(&mut self, lane: Lane, len: usize) {
        self.credit[lane as usize].bytes -= len + OVERHEAD_BYTES;
        self.traffic.count(len);
    }

    /// Keeps a send of whose frame the link has `taken` only so many bytes.
    #[inline(never)]
    pub fn keep(
        &mut self,
        shared: &mut Shared,
        context: u64,
        message: &mut Outgoing,
        owner: Owner,
        taken: usize,
    ) -> SendId {
        let envelope = Envelope { context, tag: message.tag, aux: message.aux };
        let state = if taken == 0 { SendState::Queued } else { SendState::Writing };
        let mut send = Send::new(self.conn, envelope, std::mem::take(&mut message.body), state, owner);
        (send.sync, send.sent) = (message.sync, taken.saturating_sub(HEADER_BYTES));
        let (end, id) = (send.len, shared.sends.insert(send));
        if taken > 0 {
            let head = Header::eager(envelope, end).encode();
            self.partial = Some(PartialFrame { send: id, head, head_sent: taken.min(HEADER_BYTES), end });
        }
        self.queues.add(&mut shared.sends, id);
        self.mark_dirty(&mut shared.out);
        id
    }

    /// The connection has left `Output::dirty`.
    pub fn mark_clean(&mut self) {
        self.dirty = false;
    }

    fn note_drained(&self, out: &mut Output, context: u64) {
        if out.closes > 0 {
            out.notices.push_back(Notice::Drained(self.conn, context));
        }
    }

    pub fn on_credit(&mut self, shared: &mut Shared, lane: Lane, bytes: u64, full: bool) -> Result<(), String> {
        let credit = &mut self.credit[lane as usize];
        if bytes > (WINDOW_BYTES - credit.bytes) as u64 {
            return Err(format!("{bytes} bytes of credit that were never taken"));
        }
        credit.bytes += bytes as usize;
        if std::mem::replace(&mut credit.full, full) && !full {
            self.queues.unblock_all(&shared.sends);
        }
        if self.queues.queued(lane) > 0 {
            self.mark_dirty(&mut shared.out);
        }
        Ok(())
    }

    pub fn on_accepted(&mut self, shared: &mut Shared, tag: u64) {
        self.queues.accept_stream(&shared.sends, tag);
        if self.queues.queued(Lane::Messages) > 0 {
            self.mark_dirty(&mut shared.out);
        }
    }

    /// Whether the link has passed on all that was written up to `mark`. This is what ends a send.
    #[inline]
    pub fn has_left(&self, links: &impl Links, mark: u64) -> bool {
        self.written.wrapping_sub(mark) >= links.backlog(self.conn) as u64
    }

    pub fn await_draining(&mut self, sends: &mut Sends, id: SendId, mark: u64) {
        sends[id].state = SendState::Draining { mark };
        self.draining.push(id);
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        !self.draining.is_empty()
    }

    /// The link has passed some of its backlog on: ends the sends that were in it.
    pub fn on_flushed(&mut self, shared: &mut Shared, links: &impl Links) {
        let mut draining = std::mem::take(&mut self.draining);
        draining.retain(|&id| {
            let left = matches!(shared.sends[id].state, SendState::Draining { mark } if self.has_left(links, mark));
            if left {
                report(shared, id, Ok(()));
            }
            !left
        });
        self.draining = draining;
    }

    /// Ends a send of which nothing is, or will be, in `partial` or `bulk`.
    pub fn finish(&mut self, shared: &mut Shared, id: SendId, result: Result<()>) {
        let send = &shared.sends[id];
        let is_unsent_call = send.is_queued() && context::is_requests(send.envelope.context);
        let result = result.map_err(|error| if is_unsent_call { error.before_running() } else { error });
        self.retire(shared, id);
        report(shared, id, result);
    }

    /// The send needs neither its bytes, nor its offer, nor its place in the queues any more.
    fn retire(&mut self, shared: &mut Shared, id: SendId) {
        self.forget_cancelled(&shared.sends[id]);
        let send = &mut shared.sends[id];
        if let Body::Owned(payload) = std::mem::take(&mut send.body) {
            shared.out.deferred.push(Deferred::Drop(payload));
        }
        let (context, offer) = (send.envelope.context, send.offer.take());
        if self.queues.remove(&mut shared.sends, id) {
            self.note_drained(&mut shared.out, context);
        }
        offer.into_iter().for_each(|offer| self.close_offer(shared, offer));
        self.resume(&mut shared.out);
    }

    fn close_offer(&mut self, shared: &mut Shared, offer: u64) {
        let offer = self.offers.remove(&offer).expect("the offer is open");
        self.queues.close_offer(&shared.sends, offer.channel);
    }

    /// Something has changed that queued sends may have been waiting for.
    fn resume(&mut self, out: &mut Output) {
        if self.queues.has_work() {
            self.mark_dirty(out);
        }
    }

    /// Fails the sends in these contexts of which nothing has left.
    pub fn fail_queued(&mut self, shared: &mut Shared, contexts: &RangeInclusive<u64>, error: &Error) {
        for id in self.queues.unfinished(&shared.sends, contexts) {
            if shared.sends[id].is_queued() {
                self.finish(shared, id, Err(error.clone()));
            }
        }
    }

    /// Fails the queued sends for which `check` has an error.
    pub fn check_queued(&mut self, shared: &mut Shared, check: impl Fn(usize) -> Result<()>) {
        for id in self.queues.unfinished(&shared.sends, &(0..=u64::MAX)) {
            if let Err(error) = check(shared.sends[id].len) {
                self.finish(shared, id, Err(error));
            }
        }
    }

    /// The link is gone: fails every send with the error for its context.
    pub fn fail_all(&mut self, shared: &mut Shared, error_in: impl Fn(u64) -> Error) {
        let mut last: Option<(u64, Error)> = None;
        for id in self.queues.unfinished(&shared.sends, &(0..=u64::MAX)) {
            let context = shared.sends[id].envelope.context;
            let known = last.take().filter(|last| last.0 == context);
            let (_, error) = last.insert(known.unwrap_or_else(|| (context, error_in(context))));
            self.finish(shared, id, Err(error.clone()));
        }
        for id in std::mem::take(&mut self.draining) {
            report(shared, id, Err(error_in(shared.sends[id].envelope.context)));
        }
        let Sender { written, traffic, stalls, dirty, .. } = *self;
        *self = Sender { written, traffic, stalls, dirty, ..Sender::new(self.conn, self.version, self.eager_bytes) };
    }

    /// The eager credit of a lane.
    #[cfg(test)]
    pub fn credit(&self, lane: Lane) -> usize {
        self.credit[lane as usize].bytes
    }

    /// Moves the counters of a connection that has written nothing to just before they wrap.
    #[cfg(test)]
    pub fn wind_forward(&mut self, bytes_left: u64, offers_left: u64) {
        (self.written, self.next_offer) = (u64::MAX - bytes_left, u64::MAX - offers_left);
    }
}

/// Tells a send's owner how it has ended.
pub fn report(shared: &mut Shared, id: SendId, result: Result<()>) {
    let (Shared { sends, out }, failure) = (shared, result.as_ref().err().cloned());
    let send = &mut sends[id];
    if let Some(error) = failure {
        let report = if send.owner == Owner::Nobody { FailureReport::Never } else { FailureReport::Due };
        out.notices.push_front(Notice::SendFailed { context: send.envelope.context, error, report });
    }
    match send.owner {
        Owner::Future | Owner::Parked(_) => {
            send.state = SendState::Done(result);
            return out.wake(send.owner);
        }
        Owner::Collective(group, _) => {
            out.events.push_back((group, result.map_or_else(Event::Failed, |()| Event::Sent)))
        }
        Owner::Window(group, access) => {
            out.events.extend(result.err().map(|error| (group, Event::Accessed(access, Err(error)))));
        }
        Owner::Nobody => {}
    }
    sends.remove(id);
}
