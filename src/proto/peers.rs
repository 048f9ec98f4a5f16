//! The connections outside a job: their handles, their ends, and what they leave unread.

use std::time::Duration;

use foldhash::HashMap;

use super::closing::Closing;
use super::connection::{Agreement, Connection, Connections, Phase, Remote};
use super::fault::Fault;
use super::ids::{ConnId, ContextId, Endpoint, InboxId, Route, WaiterId};
use super::inbound::{Filter, Inbound};
use super::link::Links;
use super::output::{Deferred, Notice};
use super::stats::PeerStats;
use super::timers::Timer;
use super::wire::{ALL_CALLS_ANSWERED, Frame, Leaving, Refusal, Version, context};
use crate::{Error, ErrorKind, Result};

/// All peers share one context for each of these, so that a receive can take the messages of any of them.
const CONTEXTS: [u64; 7] = {
    use context::*;
    [PLAIN, REQUEST, REPLY, STREAM_OPEN, STREAM_DATA, STREAM_CREDIT, SILENT]
};
const ALL_CONTEXTS: std::ops::RangeInclusive<u64> = 0..=context::WORLD - 1;

/// How long after the last receive from any peer its filter still keeps the messages of peers that are gone.
const INTEREST_LASTS: Duration = Duration::from_secs(30);
/// How long a drain that has run out of time may still take to close in good order.
const LAST_WORD: Duration = Duration::from_millis(100);

impl Route {
    /// To or from one peer, or from any, in one of the peers' contexts on the wire.
    #[inline]
    pub fn peer(conn: Option<ConnId>, context: u64) -> Route {
        Route { context: ContextId::new(context as usize / 2), member: conn.map(ConnId::index) }
    }
}

/// The tags that receives from any peer have asked for.
#[derive(Debug, Default)]
struct Interest {
    /// In this period, and in the one before.
    recent: [Vec<Filter>; 2],
    /// Of the streams that exist, and how many those are.
    standing: Vec<Filter>,
    streams: usize,
}

impl Interest {
    /// Beyond so many filters, the last is widened to cover each new one.
    const MOST_FILTERS: usize = 32;

    #[inline]
    fn merge(known: &mut Vec<Filter>, new: Filter) {
        if !known.contains(&new) {
            let old = if known.len() == Interest::MOST_FILTERS { known.pop() } else { None }.unwrap_or(new);
            known.push(Filter::new(new.tag, old.mask & new.mask & !(old.tag ^ new.tag)));
        }
    }

    fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.recent.iter().chain([&self.standing]).flatten()
    }

    fn covers(&self, tag: u64) -> bool {
        self.filters().any(|filter| filter.matches(tag))
    }
}

#[derive(Debug)]
struct Peer {
    /// How many handles have not been released.
    handles: usize,
    /// The other end has closed.
    has_left: bool,
    /// This end has.
    closing: Option<Closing>,
    /// Those who wait for the close, while this end drains and has yet to begin it.
    draining: Option<Vec<WaiterId>>,
    /// Why a drain has closed with calls unanswered.
    drain_failure: Option<Error>,
}

#[derive(Debug)]
pub struct Peers {
    all: HashMap<ConnId, Peer>,
    /// Those that have a handle.
    by_id: HashMap<usize, ConnId>,
    next_id: usize,
    /// The plain messages of peers that ended and were dropped before a receive from any peer had taken them. A server
    /// that drops a peer as soon as it has closed would lose them otherwise.
    former_peers: InboxId,
    interest: Interest,
    /// The figures of the connections that are forgotten.
    forgotten: PeerStats,
    close_timeout: Duration,
}

impl Peers {
    /// There must be no connection or context yet.
    pub fn new(conns: &mut Connections, inbound: &mut Inbound, close_timeout: Duration) -> Peers {
        let [plain, ..] = CONTEXTS.map(|wire| inbound.add_context(wire, None));
        let gone = Error::new(ErrorKind::Closed, "the peer is gone");
        let agreement = Agreement { version: Version::V2, max_message_bytes: 0 };
        let nobody = conns.add(Remote::Peer(usize::MAX, String::new()), Phase::Ended(gone), agreement);
        let former_peers = inbound.add_inbox(conns, (plain, nobody.index()), nobody, usize::MAX, None);
        let (all, by_id, interest, forgotten) = Default::default();
        Peers { all, by_id, next_id: 0, former_peers, interest, forgotten, close_timeout }
    }

    pub fn former_peers(&self) -> InboxId {
        self.former_peers
    }

    pub fn forgotten(&self) -> PeerStats {
        self.forgotten
    }

    fn peer(&mut self, conn: ConnId) -> &mut Peer {
        self.all.get_mut(&conn).expect("the connection is a peer's")
    }

    /// Adds a peer whose link is ready, with one handle.
    pub fn add(&mut self, conns: &mut Connections, address: String, agreement: Agreement) -> ConnId {
        let conn = conns.add(Remote::Peer(self.next_id, address), Phase::Open, agreement);
        self.all.insert(conn, Peer { handles: 1, has_left: false, closing: None, draining: None, drain_failure: None });
        self.by_id.insert(self.next_id, conn);
        self.next_id += 1;
        conn
    }

    /// The connection of the peer with this id, with one more handle to release; `None` if none was left.
    pub fn share(&mut self, id: usize) -> Option<ConnId> {
        let conn = *self.by_id.get(&id)?;
        self.peer(conn).handles += 1;
        Some(conn)
    }

    /// Releases a handle, unless it is the last, and says whether it did.
    pub fn unshare(&mut self, conn: ConnId) -> bool {
        let handles = &mut self.peer(conn).handles;
        (*handles > 1).then(|| *handles -= 1).is_some()
    }

    /// Why nothing more can pass between the two ends, if that is so.
    pub fn dead_end(&self, conns: &Connections, conn: ConnId) -> Option<Error> {
        match (&self.all[&conn], conns[conn].phase()) {
            (Peer { closing: Some(_), .. }, _) => {
                let text = format!("this end has closed its connection to {}", conns[conn].title());
                Some(Error::new(ErrorKind::Closed, text))
            }
            _ => self.departure(conn, &conns[conn]),
        }
    }

    /// How the other end has gone, if it has.
    pub fn departure(&self, id: ConnId, conn: &Connection) -> Option<Error> {
        match conn.phase() {
            _ if self.all[&id].has_left => Some(conn.closed_by_other_end()),
            Phase::Ended(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// Makes a peer's inbox, on its first use.
    pub fn add_inbox(&mut self, conns: &mut Connections, inbound: &mut Inbound, route: Route) -> InboxId {
        let conn = ConnId::new(route.member.expect("an inbox has one sender"));
        let (id, ended) = (conns[conn].name(), self.dead_end(conns, conn));
        let inbox = inbound.add_inbox(conns, (route.context, conn.index()), conn, id, ended.clone());
        if let (Some(error), Some(_)) = (ended, &self.peer(conn).closing) {
            inbound.close_inbox(conns, inbox, &error, Refusal::Closed);
        }
        inbox
    }

    /// The inbox for the first message in a context on the wire.
    pub fn inbox_for(
        &mut self,
        conns: &mut Connections,
        inbound: &mut Inbound,
        conn: ConnId,
        wire: u64,
    ) -> Result<InboxId, Fault> {
        if !CONTEXTS.contains(&wire) || wire == context::SILENT {
            return Err(format!("a message in the foreign context {wire}").into());
        }
        Ok(self.add_inbox(conns, inbound, Route::peer(Some(conn), wire)))
    }

    /// Takes a frame about the connection as a whole.
    pub fn on_frame(
        &mut self,
        conns: &mut Connections,
        inbound: &mut Inbound,
        conn: ConnId,
        frame: Frame,
    ) -> Result<(), Fault> {
        let peer = self.peer(conn);
        match frame {
            Frame::Left { context: 0, calls, .. } if !peer.has_left => {
                peer.has_left = true;
                let error = conns[conn].closed_by_other_end();
                conns.post(conn, &Frame::LeftAck { context: 0 });
                conns.fail_queued(conn, &ALL_CONTEXTS, &error);
                if let (ALL_CALLS_ANSWERED, Some(replies)) = (calls, conns[conn].inbox(context::REPLY)) {
                    inbound.end_inbox(conns, replies, &error.before_running());
                }
                conns[conn].inboxes().into_iter().for_each(|inbox| inbound.end_inbox(conns, inbox, &error));
                conns.out().notices.push_back(Notice::Drained(conn, 0));
            }
            Frame::LeftAck { context: 0 } => {
                peer.closing.iter_mut().for_each(|closing| closing.on_ack(conn));
                conns.out().notices.push_back(Notice::Drained(conn, 0));
            }
            Frame::Ready => {}
            _ => return Err("a notice that a peer cannot send".to_owned().into()),
        }
        Ok(())
    }

    /// Ends a connection for good, and fails what needs it.
    pub fn end(&mut self, conns: &mut Connections, inbound: &mut Inbound, conn: ConnId, error: Error) {
        let is_orderly = error.kind() == ErrorKind::Closed || self.peer(conn).has_left;
        let log = Deferred::LogEnd(conns[conn].title(), (!is_orderly).then(|| error.clone()));
        conns.out().deferred.push(log);
        conns.hang_up(conn, Phase::Ended(error.clone()));
        let error = self.departure(conn, &conns[conn]).unwrap_or(error);
        conns[conn].inboxes().into_iter().for_each(|inbox| inbound.end_inbox(conns, inbox, &error));
        inbound.end_connection(conns, conn);
        conns.fail_all(conn, |_| error.clone());
        conns.out().notices.push_back(Notice::Drained(conn, 0));
    }

    /// Declines the calls that no stream has yielded, and closes once the others are answered.
    pub fn drain(&mut self, conns: &mut Connections, inbound: &mut Inbound, links: &mut impl Links, conn: ConnId) {
        let peer = self.peer(conn);
        if peer.closing.is_none() && peer.draining.is_none() {
            peer.draining = Some(Vec::new());
            conns.out().timers.set(Timer::Drain(conn), self.close_timeout);
            conns.decline_untaken(conn);
            let requests = conns[conn].inbox(context::REQUEST);
            requests.into_iter().for_each(|inbox| inbound.purge(conns, inbox, Refusal::Discarded));
            inbound.serve(conns);
            self.advance_close(conns, inbound, links, conn);
        }
    }

    /// The close timeout has passed since a drain began. A close that has yet to begin gets a moment to say so.
    pub fn give_up_drain(
        &mut self,
        conns: &mut Connections,
        inbound: &mut Inbound,
        links: &mut impl Links,
        conn: ConnId,
    ) {
        let left = match conns[conn].unanswered.count() {
            0 => "messages to it undelivered".to_owned(),
            count => format!("{count} of its calls unanswered"),
        };
        let (title, timeout) = (conns[conn].title(), self.close_timeout);
        let text = format!("gave up draining {title} after {timeout:?} (TAGWIRE_CLOSE_TIMEOUT), with {left}");
        let error = self.peer(conn).drain_failure.get_or_insert(Error::new(ErrorKind::TimedOut, text)).clone();
        if self.peer(conn).closing.is_some() {
            return self.finish_close(conns, inbound, conn, Err(error));
        }
        conns.out().timers.set(Timer::Drain(conn), LAST_WORD);
        self.close(conns, inbound, links, conn);
    }

    /// Starts to close, unless that has happened.
    pub fn close(&mut self, conns: &mut Connections, inbound: &mut Inbound, links: &mut impl Links, conn: ConnId) {
        if self.peer(conn).closing.is_some() {
            return;
        }
        let mut closing =
            Closing::start(conns.out(), Endpoint::Peer(conn), Leaving::Closed, ALL_CONTEXTS, self.close_timeout);
        self.peer(conn).draining.take().into_iter().flatten().for_each(|waiter| closing.park(waiter));
        self.peer(conn).closing = Some(closing);
        conns.decline_untaken(conn);
        let error = self.dead_end(conns, conn).expect("it is closing");
        conns[conn].inboxes().into_iter().for_each(|inbox| inbound.close_inbox(conns, inbox, &error, Refusal::Closed));
        inbound.serve(conns);
        let is_all_answered = conns[conn].unanswered.count() == 0 && conns[conn].agreement().version >= Version::V2;
        let calls = if is_all_answered { ALL_CALLS_ANSWERED } else { 0 };
        self.peer(conn).closing.iter_mut().for_each(|closing| closing.set_audience(conns, links, &[conn], calls, true));
        self.advance_close(conns, inbound, links, conn);
    }

    /// A handle is gone. With the last, the peer closes.
    pub fn release(&mut self, conns: &mut Connections, inbound: &mut Inbound, links: &mut impl Links, conn: ConnId) {
        if self.unshare(conn) {
            return;
        }
        self.peer(conn).handles = 0;
        self.by_id.remove(&conns[conn].name());
        if let (Some(_), Some(inbox)) = (self.departure(conn, &conns[conn]), conns[conn].inbox(context::PLAIN)) {
            inbound.keep_leftovers(conns, inbox, self.former_peers, |tag| self.interest.covers(tag));
            self.watch_leftovers(conns, inbound);
        }
        match self.peer(conn).closing {
            None => self.close(conns, inbound, links, conn),
            Some(_) => self.forget_if_unused(conns, inbound, conn),
        }
    }

    pub fn closing(&mut self, conn: ConnId) -> Option<&mut Closing> {
        self.all.get_mut(&conn)?.closing.as_mut()
    }

    /// Has `waiter` woken when the close ends, which a drain may have yet to begin.
    pub fn park_close(&mut self, conn: ConnId, waiter: WaiterId) {
        let Peer { closing, draining, .. } = self.peer(conn);
        closing.iter_mut().for_each(|closing| closing.park(waiter));
        draining.iter_mut().for_each(|waiters| waiters.push(waiter));
    }

    /// The peers whose close has begun and not ended.
    pub fn closes(&self) -> impl Iterator<Item = ConnId> {
        let is_closing = |peer: &Peer| peer.closing.as_ref().is_some_and(|closing| closing.result().is_none());
        self.all.iter().filter(move |(_, peer)| is_closing(peer)).map(|(&conn, _)| conn)
    }

    /// Takes the next steps of the peer's close, if it has one under way.
    pub fn advance_close(
        &mut self,
        conns: &mut Connections,
        inbound: &mut Inbound,
        links: &mut impl Links,
        conn: ConnId,
    ) {
        if self.all.get(&conn).is_some_and(|peer| peer.draining.is_some())
            && (conns[conn].unanswered.count() == 0 || self.departure(conn, &conns[conn]).is_some())
        {
            return self.close(conns, inbound, links, conn);
        }
        let Some(closing) = self.closing(conn).filter(|closing| closing.result().is_none()) else { return };
        closing.advance(conns, links, conn);
        if closing.waits_for(conn) {
            return;
        }
        let is_confirmed = closing.has_confirmation() || self.peer(conn).has_left;
        let result = match conns[conn].phase() {
            Phase::Ended(error) if conns[conn].has_sent() && !is_confirmed => Err(error.clone()),
            _ => Ok(()),
        };
        self.finish_close(conns, inbound, conn, result);
    }

    /// A close that gives up hangs up without a word, so the other end sees a loss and never a clean end.
    pub fn check_close(
        &mut self,
        conns: &mut Connections,
        inbound: &mut Inbound,
        links: &mut impl Links,
        conn: ConnId,
        now: Duration,
    ) {
        let Some(closing) = self.closing(conn) else { return };
        match closing.check(conns, links, now, 0).then(|| closing.give_up_error(conns)).flatten() {
            Some(error) => self.finish_close(conns, inbound, conn, Err(error)),
            None => self.advance_close(conns, inbound, links, conn),
        }
    }

    fn finish_close(&mut self, conns: &mut Connections, inbound: &mut Inbound, conn: ConnId, result: Result<()>) {
        if conns[conn].is_open() {
            let error = result.clone().err().or_else(|| self.dead_end(conns, conn)).expect("it is closing");
            self.end(conns, inbound, conn, error);
        }
        conns.out().timers.cancel(Timer::Drain(conn));
        let result = self.peer(conn).drain_failure.take().map_or(result, Err);
        self.peer(conn).closing.iter_mut().for_each(|closing| closing.finish(conns.out(), result.clone()));
        self.forget_if_unused(conns, inbound, conn);
    }

    fn forget_if_unused(&mut self, conns: &mut Connections, inbound: &mut Inbound, conn: ConnId) {
        let peer = self.peer(conn);
        if peer.handles > 0 || peer.closing.as_ref().is_none_or(|closing| closing.result().is_none()) {
            return;
        }
        inbound.serve(conns);
        for wire in CONTEXTS {
            inbound.remove_inbox(conns, Route::peer(None, wire).context, conn.index());
        }
        self.all.remove(&conn);
        self.forgotten.add(&PeerStats { unanswered_calls: 0, ..conns.remove(conn) });
    }

    /// A receive has asked for the plain messages of any peer.
    #[inline]
    pub fn note_interest(&mut self, filter: Filter) {
        Interest::merge(&mut self.interest.recent[0], filter);
    }

    /// A stream of such receives has begun, or with `None` one has ended.
    pub fn note_stream(&mut self, filter: Option<Filter>) {
        let Interest { standing, streams, .. } = &mut self.interest;
        *streams = if filter.is_some() { *streams + 1 } else { *streams - 1 };
        match filter {
            Some(filter) => Interest::merge(standing, filter),
            None if *streams == 0 => standing.clear(),
            None => {}
        }
    }

    /// Whether any receive from any peer has been seen of late.
    pub fn has_interest(&self) -> bool {
        self.interest.filters().next().is_some()
    }

    /// Makes sure that the messages of former peers are looked at again, if there are any.
    pub fn watch_leftovers(&mut self, conns: &mut Connections, inbound: &Inbound) {
        if inbound.inbox(self.former_peers).unexpected.len() > 0 {
            conns.out().timers.set_unless_running(Timer::Leftovers, INTEREST_LASTS);
        }
    }

    /// Frees the messages of former peers that nobody has asked for in a whole period.
    pub fn expire_leftovers(&mut self, conns: &mut Connections, inbound: &mut Inbound) {
        self.interest.recent = [Vec::new(), std::mem::take(&mut self.interest.recent[0])];
        inbound.keep_leftovers(conns, self.former_peers, self.former_peers, |tag| self.interest.covers(tag));
        self.watch_leftovers(conns, inbound);
    }
}
