//! The engine routes: users' operations in `operations`, `endpoints` and `groups`, and here whatever comes from the
//! links and the clock.

mod endpoints;
mod groups;
mod heartbeats;
mod inspect;
mod operations;

use std::time::Duration;

use super::connection::{Connection, Connections, Remote};
use super::fault::Fault;
use super::ids::{ConnId, Endpoint, InboxId};
use super::inbound::{Inbound, free_window};
use super::job::{Job, Lower, Membership};
use super::link::{AccessToken, Accessed, DirectTarget, Links};
use super::output::{Deferred, Event, Notice, Output};
use super::peers::Peers;
use super::timers::Timer;
use super::wire::{self, Envelope, Frame, Header, Lane, MAX_EAGER_BYTES, OVERHEAD_BYTES, Outcome, Refusal, context};
use crate::memory::{Payload, Storage};
use crate::{Error, ErrorKind};

/// The settings that the engine obeys.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub eager_bytes: usize,
    pub budget_bytes: usize,
    pub close_timeout: Duration,
    /// How long a rank that refuses connections is given for its leave record to turn up.
    pub news_patience: Duration,
    /// How long the other end of a connection has to answer a ping, if there are to be any.
    pub heartbeat: Option<Duration>,
}

/// The protocol state of one worker.
#[derive(Debug)]
pub struct Engine {
    conns: Connections,
    inbound: Inbound,
    peers: Peers,
    job: Option<Job>,
    limits: Limits,
    /// The pings and pongs so far.
    beats: u64,
}

impl Engine {
    pub fn new(limits: Limits) -> Engine {
        let (mut conns, mut inbound) =
            (Connections::new(limits.eager_bytes.min(MAX_EAGER_BYTES)), Inbound::new(limits.budget_bytes));
        let peers = Peers::new(&mut conns, &mut inbound, limits.close_timeout);
        Engine { conns, inbound, peers, job: None, limits, beats: 0 }
    }

    #[inline]
    pub fn output(&self) -> &Output {
        self.conns.output()
    }

    #[inline]
    pub fn output_mut(&mut self) -> &mut Output {
        self.conns.out()
    }

    /// Acts on the job, and then does the matching that this calls for.
    #[inline]
    fn with_job<T>(&mut self, action: impl FnOnce(&mut Job, &mut Lower<'_>) -> T) -> T {
        let job = self.job.as_mut().expect("ranks and groups exist only in a job");
        let result = action(job, &mut Lower { conns: &mut self.conns, inbound: &mut self.inbound });
        self.inbound.serve(&mut self.conns);
        result
    }

    fn with_membership<T>(&mut self, action: impl FnOnce(&mut Membership, &mut Connections) -> T) -> T {
        self.with_job(|job, lower| job.with_membership(lower, action))
    }

    /// Takes the next bytes that arrived on `conn`.
    #[inline]
    pub fn handle_bytes(&mut self, conn: ConnId, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.conns.get(conn).is_some_and(|conn| conn.is_open()) {
            bytes = if self.conns[conn].parser.is_between_frames()
                && let Some((header, rest)) = bytes.split_first_chunk()
                && let Some((envelope, len)) = Header::decode(header).as_eager()
            {
                self.on_eager(conn, envelope, len, rest)
            } else {
                self.take_piece(conn, bytes)
            };
        }
    }

    /// Takes the next part of a body, or of a frame that has to be gathered first. Returns the bytes that are left.
    #[inline(never)]
    fn take_piece<'a>(&mut self, conn: ConnId, mut bytes: &'a [u8]) -> &'a [u8] {
        self.conns[conn].heartbeat.handle_bytes();
        if self.conns[conn].parser.body().is_some() {
            self.inbound.on_body(&mut self.conns, conn, &mut bytes);
            return bytes;
        }
        let version = self.conns[conn].agreement().version;
        let outcome = match self.conns[conn].parser.next_frame(&mut bytes, version) {
            Ok(Some(frame)) => self.on_frame(conn, frame, &mut bytes),
            Ok(None) => Ok(()),
            Err(malformed) => Err(malformed.into()),
        };
        self.end_on_fault(conn, outcome);
        bytes
    }

    /// Takes an eager message of `len` bytes, whose body `rest` begins with. Returns the bytes that are left.
    #[inline(always)]
    fn on_eager<'a>(&mut self, id: ConnId, envelope: Envelope, len: usize, rest: &'a [u8]) -> &'a [u8] {
        let (lane, (conn, out)) = (Lane::of(envelope.context), self.conns.with_output(id));
        if conn.window(lane).covers(len)
            && len as u64 <= conn.agreement().max_message_bytes
            && let Some((body, rest)) = rest.split_at_checked(len)
            && let Some(inbox) = conn.inbox(envelope.context)
            && (!context::is_requests(envelope.context) || conn.unanswered.admit(envelope.context, envelope.aux))
            && self.inbound.deliver(out, inbox, envelope, body)
        {
            conn.received.count(len);
            if conn.window(lane).free(len + OVERHEAD_BYTES) {
                self.conns.report_credit(id, lane);
            }
            return rest;
        }
        self.keep_eager(id, envelope.context, [envelope.tag, envelope.aux], len, rest)
    }

    /// The same for one that cannot be delivered on the spot.
    #[inline(never)]
    fn keep_eager<'a>(
        &mut self,
        conn: ConnId,
        context: u64,
        [tag, aux]: [u64; 2],
        len: usize,
        mut rest: &'a [u8],
    ) -> &'a [u8] {
        let (lane, envelope) = (Lane::of(context), Envelope { context, tag, aux });
        let admitted = match self.conns[conn].window(lane).covers(len) {
            true => self.admit(conn, envelope, len as u64),
            false => Err(format!("an eager message of {len} bytes without the credit for it").into()),
        };
        let outcome = admitted.and_then(|inbox| match inbox {
            Ok(inbox) => self.inbound.keep_eager(&mut self.conns, (conn, inbox), envelope, len, &mut rest),
            Err(_) => {
                self.conns[conn].parser.expect_body(Default::default(), len);
                free_window(&mut self.conns, conn, lane, len);
                Ok(())
            }
        });
        self.end_on_fault(conn, outcome);
        rest
    }

    /// Checks and counts a new message. Returns its inbox, or the answer to it if its group is gone or it is declined.
    #[inline]
    fn admit(
        &mut self,
        id: ConnId,
        Envelope { context, aux, .. }: Envelope,
        len: u64,
    ) -> Result<Result<InboxId, Refusal>, Fault> {
        let conn = &mut self.conns[id];
        let limit = conn.agreement().max_message_bytes;
        if !conn.agreement().allows(context, len) {
            return Err(format!("a message of {len} bytes, where {limit} may").into());
        }
        conn.received.count(len as usize);
        let inbox = conn.inbox(context).map_or_else(|| self.first_inbox(id, context), |inbox| Ok(Ok(inbox)))?;
        if inbox.is_ok() && context::is_requests(context) && !self.conns[id].unanswered.admit(context, aux) {
            self.conns.decline(id, aux);
            return Ok(Err(Refusal::Discarded));
        }
        Ok(inbox)
    }

    #[cold]
    fn first_inbox(&mut self, conn: ConnId, context: u64) -> Result<Result<InboxId, Refusal>, Fault> {
        match *self.conns[conn].remote() {
            Remote::Peer(..) => self.peers.inbox_for(&mut self.conns, &mut self.inbound, conn, context).map(Ok),
            Remote::Rank(rank) => self.with_job(|job, lower| job.inbox_for(lower, rank, context)),
        }
    }

    fn on_frame(&mut self, conn: ConnId, frame: Frame, rest: &mut &[u8]) -> Result<(), Fault> {
        let Engine { conns, inbound, peers, job, .. } = self;
        match frame {
            Frame::Eager { envelope, len } => *rest = self.on_eager(conn, envelope, len, rest),
            Frame::Offer { envelope, len, offer } => {
                conns[conn].received.rendezvous += 1;
                let admitted = self.admit(conn, envelope, len)?;
                let len = usize::try_from(len).map_err(|_| Fault::NoMemory(usize::MAX))?;
                match admitted {
                    Ok(inbox) => self.inbound.on_offer(&mut self.conns, (conn, inbox), envelope, len, offer)?,
                    Err(why) => self.conns.post(conn, &Frame::Refuse { id: offer.id, why }),
                }
            }
            Frame::Data { id, offset, len } => inbound.on_data(conns, conn, id, offset, len)?,
            Frame::Registered { id, remote } => inbound.on_registered(conns, conn, id, remote)?,
            Frame::Withdraw { id } => inbound.on_withdraw(conns, conn, id),
            Frame::InTurn { id } => inbound.on_in_turn(conns, conn, id),
            Frame::Cancel { call } => {
                let (Connection { unanswered, .. }, out) = conns.with_output(conn);
                unanswered.cancel(out, call);
                inbound.on_cancel(conns, conn, call);
            }
            Frame::Decline { call } => {
                let reply = Envelope { context: context::REPLY, tag: call, aux: Outcome::Declined as u64 };
                conns[conn]
                    .inbox(reply.context)
                    .into_iter()
                    .for_each(|inbox| _ = inbound.deliver(conns.out(), inbox, reply, &[]));
            }
            Frame::Ping | Frame::Pong => self.on_beat(conn, &frame),
            Frame::Pull { id, registered, keep } => conns.on_pull(conn, id, registered, keep)?,
            Frame::Done { id } => conns.on_done(conn, id)?,
            Frame::Refuse { id, why: Refusal::Discarded } => conns.on_refuse(conn, id, |_| Ok(()))?,
            Frame::Refuse { id, why } => {
                let (rank, closed) = (conns[conn].rank(), conns[conn].closed_by_other_end());
                let error_in =
                    |wire| job.as_ref().zip(rank).map_or(closed, |(job, rank)| job.send_error(rank, wire, why));
                conns.on_refuse(conn, id, |wire| Err(error_in(wire)))?;
            }
            Frame::Credit { lane, bytes, full } => conns.on_credit(conn, lane, bytes, full)?,
            Frame::Accepted { tag } => conns.on_accepted(conn, tag),
            other => match conns[conn].rank() {
                None => peers.on_frame(conns, inbound, conn, other)?,
                Some(rank) => self.with_job(|job, lower| job.on_frame(lower, (conn, rank), other))?,
            },
        }
        Ok(())
    }

    /// Where the next bytes of `conn` belong, if at least `worthwhile` of them can go there as they are.
    pub fn direct_target(&mut self, conn: ConnId, worthwhile: usize) -> Option<DirectTarget<'_>> {
        self.inbound.direct_target(&self.conns, conn, worthwhile)
    }

    /// `count` bytes were put where [`Engine::direct_target`] said.
    pub fn handle_direct(&mut self, conn: ConnId, count: usize) {
        self.conns[conn].heartbeat.handle_bytes();
        self.inbound.on_direct(&mut self.conns, conn, count);
    }

    /// A [`Links::register`] that took a while has ended.
    pub fn handle_registered(&mut self, conn: ConnId, id: u64, outcome: Result<wire::Remote, Payload>) {
        self.conns.on_registered(conn, id, outcome);
    }

    /// A read has ended. Storage that is still empty means that it failed.
    pub fn handle_fetched(&mut self, conn: ConnId, id: u64, storage: Storage) {
        let outcome = self.inbound.on_fetched(&mut self.conns, conn, id, storage);
        self.end_on_fault(conn, outcome);
    }

    /// The adapter has carried out a [`Links::access`].
    pub fn handle_accessed(&mut self, conn: ConnId, token: AccessToken, accessed: Accessed) {
        let storage = match accessed {
            Accessed::Read(storage) => Some(storage),
            Accessed::Written(payload) => {
                self.conns.out().deferred.push(Deferred::Drop(payload));
                None
            }
            Accessed::Nothing => None,
        };
        match token {
            AccessToken::Access(group, number) => {
                self.conns.out().events.push_back((group, Event::Accessed(number, Ok(storage))));
            }
            AccessToken::Last(context) => self.conns.post(conn, &Frame::Unmap { context }),
        }
    }

    /// The link has ended, and all that it carried was received. `cause` completes "… was lost: ".
    pub fn handle_link_end(&mut self, conn: ConnId, cause: &str) {
        if let Some(title) = self.conns.get(conn).filter(|conn| conn.is_open()).map(|conn| conn.title()) {
            self.end(conn, Error::new(ErrorKind::PeerLost, format!("{title} was lost: {cause}")));
        }
    }

    fn end_on_fault(&mut self, conn: ConnId, outcome: Result<(), Fault>) {
        match outcome {
            Ok(()) => self.inbound.serve(&mut self.conns),
            Err(fault) => self.end_for(conn, fault),
        }
    }

    #[cold]
    fn end_for(&mut self, conn: ConnId, fault: Fault) {
        self.end(conn, fault.into_error(&self.conns[conn].title()));
    }

    fn end(&mut self, conn: ConnId, error: Error) {
        match self.conns[conn].rank() {
            None => self.peers.end(&mut self.conns, &mut self.inbound, conn, error),
            Some(rank) => self.with_membership(|membership, conns| membership.on_link_end(conns, rank, error)),
        }
        self.inbound.serve(&mut self.conns);
    }

    /// Whether `conn` waits for room in its link.
    #[inline]
    pub fn is_blocked(&self, conn: ConnId) -> bool {
        self.conns.get(conn).is_some_and(|conn| conn.is_blocked())
    }

    /// Writes what `conn` has to say, for one turn.
    pub fn handle_room(&mut self, links: &mut impl Links, conn: ConnId) {
        let outcome = self.conns.transmit(links, conn);
        self.end_on_fault(conn, outcome);
    }

    /// The link has passed some of its backlog on.
    #[inline]
    pub fn handle_flushed(&mut self, links: &impl Links, conn: ConnId) {
        self.conns.on_flushed(links, conn);
    }

    /// Whether [`Engine::transmit`] has something to do.
    #[inline]
    pub fn wants_transmit(&self) -> bool {
        self.output().dirty.len() | self.output().notices.len() != 0
    }

    /// Does what needs the links: gives each connection that has something to say one turn, and advances closes.
    pub fn transmit(&mut self, links: &mut impl Links) {
        self.serve_notices(links);
        for _ in 0..self.output().dirty.len() {
            self.conns.pop_dirty().into_iter().for_each(|conn| self.handle_room(links, conn));
        }
        self.serve_notices(links);
    }

    fn serve_notices(&mut self, links: &mut impl Links) {
        while let Some(notice) = self.conns.out().notices.pop_front() {
            let Engine { conns, inbound, peers, job, .. } = self;
            match notice {
                Notice::Fetch(conn, offer, remote) => {
                    let outcome = inbound.fetch(conns, links, (conn, offer), remote);
                    self.end_on_fault(conn, outcome);
                }
                Notice::SendFailed { context, error, report } => {
                    job.iter_mut().for_each(|job| job.on_send_failure(context, error.clone(), report));
                }
                Notice::Drained(conn, wire) if wire < context::WORLD => {
                    peers.advance_close(conns, inbound, links, conn);
                }
                Notice::Drained(conn, wire) => self.with_job(|job, lower| job.on_drained(lower, links, conn, wire)),
                Notice::Closing(group) => self.with_job(|job, lower| job.advance_close(lower, links, group)),
                Notice::Agreement(group) => self.with_job(|job, lower| job.advance_agreements(lower, group)),
                Notice::Unmap(conn, context) => links.deregister_window(conn, context),
                Notice::Handover => self.with_job(|job, lower| job.advance_handover(lower, links, None)),
            }
        }
    }

    /// Whether [`Engine::handle_time`] has something to do that no deadline would bring up.
    #[inline]
    pub fn wants_settling(&self) -> bool {
        self.inbound.wants_admission()
    }

    /// When [`Engine::handle_time`] must be called, even if nothing happens.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.output().timers.next_deadline()
    }

    /// Whether any close has begun and not ended.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.output().closes > 0
    }

    /// Does what is due, and what is best left until the rush is over. `now` counts from any fixed moment.
    pub fn handle_time(&mut self, links: &mut impl Links, now: Duration) {
        self.inbound.admit(&mut self.conns);
        self.inbound.serve(&mut self.conns);
        while let Some(timer) = self.conns.out().timers.pop_expired(now) {
            let Engine { conns, inbound, peers, .. } = self;
            match timer {
                Timer::Close(Endpoint::Peer(conn)) => peers.check_close(conns, inbound, links, conn, now),
                Timer::Drain(conn) => peers.give_up_drain(conns, inbound, links, conn),
                Timer::Heartbeat => self.tick_heartbeats(),
                Timer::SlowSenders(context) => inbound.pass_over_slow_senders(conns, context),
                Timer::Leftovers => peers.expire_leftovers(conns, inbound),
                Timer::Close(Endpoint::Group(id)) => self.with_job(|job, lower| job.check_close(lower, links, id, now)),
                Timer::Handover => self.with_job(|job, lower| job.advance_handover(lower, links, Some(now))),
                Timer::Verdict(rank) => {
                    self.with_membership(|membership, conns| membership.on_verdict_due(conns, rank))
                }
                Timer::Gossip => self.with_membership(Membership::gossip),
                Timer::RingRepair => self.with_membership(Membership::repair_ring),
            }
            self.inbound.serve(&mut self.conns);
        }
    }

    /// Takes all sends, receives and messages, and so all loans, out of an engine that will never run again.
    pub fn take_transfers(&mut self) -> impl Sized + use<> {
        (self.conns.take_sends(), self.inbound.take_transfers())
    }

    /// Frees the tables that a past burst left empty.
    pub fn trim(&mut self) {
        self.conns.trim();
        self.inbound.trim(&self.conns);
    }
}
