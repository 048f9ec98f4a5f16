//! What is under the lock, and one pass over it.

use std::fmt;
use std::time::Duration;

use super::drive::Driven;
use super::housekeeping::{Housekeeper, Round};
use super::links::{Alarm, Link, LinkSet, Terms};
use crate::collectives::{Call, CallId, Chore, Computed, Layout, Member, Runner};
use crate::config::Config;
use crate::memory::Storage;
use crate::memory::pool::Pool;
use crate::proto::{
    ConnId, Deferred, DirectTarget, Endpoint, Engine, Limits, Links, Outbound, Request, Route, ScopeId, Ticket,
};
use crate::transport::{Job, Meter, Receiver, Turn};
use crate::{Error, Result};

/// How often a close that waits looks whether the link has delivered, or the deadline has passed.
const DEADLINE_CHECK: Duration = Duration::from_millis(10);

struct Dialer(Box<dyn Fn(usize) + Send + Sync>);

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Dialer")
    }
}

/// The engine and the links of one worker.
#[derive(Debug)]
pub struct Core {
    pub engine: Engine,
    pub links: LinkSet,
    pub runner: Runner,
    pub pool: Pool,
    housekeeper: Housekeeper,
    jobs: Vec<Job>,
    dialer: Option<Dialer>,
    /// This rank's connection to itself.
    local: ConnId,
    /// Swapped with the engine's list of dirty connections.
    transmitting: Vec<ConnId>,
}

impl Core {
    pub(super) fn new(config: &Config) -> Result<Core> {
        let eager_bytes = config.eager_limit();
        let pool = Pool::default();
        Ok(Core {
            engine: Engine::new(Limits {
                eager_bytes,
                budget_bytes: config.receive_budget,
                close_timeout: config.close_timeout(),
            }),
            links: LinkSet::new(config.io)?,
            runner: Runner::default(),
            housekeeper: Housekeeper::new(pool.clone()),
            pool,
            jobs: Vec::new(),
            dialer: None,
            local: ConnId::ANY,
            transmitting: Vec::new(),
        })
    }

    pub(super) fn add_peer(&mut self, link: Link, terms: Terms, label: String) -> Result<ConnId> {
        self.serve_requests();
        let conn = self.engine.add_peer(label, terms.max_message_size);
        self.links.add(conn, link.on_terms(terms)).map(|()| conn).map_err(|cause| {
            self.engine.link_ended(conn, "its socket cannot be watched");
            self.engine.release_handle(Endpoint::Peer(conn));
            Error::io("cannot watch a new connection", cause)
        })
    }

    pub(super) fn start_job(
        &mut self,
        rank: usize,
        size: usize,
        max_message_size: u64,
        dial: Box<dyn Fn(usize) + Send + Sync>,
    ) -> Result<ScopeId> {
        self.serve_requests();
        let (scope, local) = self.engine.start_job(rank, size, max_message_size)?;
        (self.dialer, self.local) = (Some(Dialer(dial)), local);
        self.runner.open(scope, Member::new(rank, Layout::new(vec![0; size], false)));
        self.links.add(local, Link::loopback())?;
        Ok(scope)
    }

    pub(super) fn attach_rank(&mut self, rank: usize, link: Link, terms: Terms) {
        self.serve_requests();
        if let Some(conn) = self.engine.attach_rank(rank, terms.max_message_size)
            && let Err(cause) = self.links.add(conn, link.on_terms(terms))
        {
            self.engine.link_ended(conn, &format!("its socket cannot be watched: {cause}"));
        }
    }

    /// Starts a send.
    #[inline(always)]
    pub fn send(&mut self, to: Route, message: &mut Outbound) -> Ticket {
        let ticket = self.engine.send(&mut self.links, to, message);
        // A message to oneself is there at once, or a receive might conclude that nobody is left to send one.
        if let Route::Member { scope, rank } = to
            && rank == self.engine.place_in(scope).0
        {
            self.engine.transmit(&mut self.links, self.local);
            self.links.read(&mut self.engine, self.local, Turn::Full);
        }
        ticket
    }

    /// Starts a collective, or fails it on every rank if its arguments were wrong.
    #[inline(always)]
    pub fn start_collective(&mut self, scope: ScopeId, call: Result<Call>) -> Result<CallId> {
        let started = match call {
            Ok(call) => self.runner.start(&mut self.engine, &mut self.links, scope, call),
            Err(error) => Err(self.runner.refuse(&mut self.engine, scope, error)),
        };
        if started.is_err() {
            // The caller may end at once, and the others should learn why.
            self.push();
        }
        started
    }

    fn transmit(&mut self) {
        std::mem::swap(&mut self.transmitting, &mut self.engine.outbox.dirty);
        for conn in self.transmitting.drain(..) {
            self.engine.transmit(&mut self.links, conn);
        }
    }

    fn serve_requests(&mut self) {
        while let Some(request) = self.engine.outbox.requests.pop_front() {
            match (request, &self.dialer) {
                (Request::HangUp(conn), _) => {
                    self.engine.outbox.deferred.extend(self.links.remove(conn).into_iter().map(Deferred::DropPayload));
                }
                (Request::Dial(rank), Some(Dialer(dial))) => dial(rank),
                (Request::Dial(_), None) => {}
            }
        }
    }
}

/// Work that must wait until the lock is free.
pub enum Work {
    Engine(Deferred),
    Collective(Chore),
    Links(Job),
}

impl Driven for Core {
    type Source = ConnId;
    type Deferred = Work;
    type Outcome = Computed;

    #[inline]
    fn meter(&self) -> Meter {
        self.links.meter()
    }

    #[inline]
    fn flushes(&self) -> u64 {
        self.links.flushes()
    }

    #[inline]
    fn hot_count(&self) -> usize {
        self.links.hot_count()
    }

    #[inline]
    fn relies_on_poller(&self) -> bool {
        self.links.relies_on_poller()
    }

    #[inline]
    fn warm(&mut self, conn: ConnId) {
        self.links.warm(conn);
    }

    #[inline]
    fn poll_hot(&mut self, turn: Turn) {
        self.links.poll_hot(&mut self.engine, turn);
    }

    #[inline]
    fn age(&mut self) {
        self.links.age(&mut self.engine);
    }

    #[inline]
    fn arm(&mut self) -> bool {
        self.links.arm(&mut self.engine)
    }

    #[inline]
    fn wants_settling(&self) -> bool {
        self.engine.wants_settling()
    }

    #[inline]
    fn has_deadlines(&self) -> bool {
        self.engine.has_deadlines()
    }

    #[inline]
    fn parked(&self) -> usize {
        self.engine.outbox.parked
    }

    #[inline]
    fn woken(&self) -> usize {
        self.engine.outbox.woken
    }

    #[inline]
    fn forget_woken(&mut self) {
        self.engine.outbox.woken = 0;
    }

    #[inline]
    fn take_came_back(&mut self) -> bool {
        std::mem::take(&mut self.engine.outbox.one_came_back)
    }

    #[inline]
    fn has_deferred(&self) -> bool {
        !(self.engine.outbox.deferred.is_empty() && self.runner.chores.is_empty() && self.jobs.is_empty())
    }

    #[inline]
    fn has_output(&self) -> bool {
        let outbox = &self.engine.outbox;
        !(outbox.dirty.is_empty() && outbox.requests.is_empty() && outbox.parts.is_empty())
            || self.links.has_unflushed()
    }

    #[inline]
    fn push(&mut self) {
        self.runner.drain(&mut self.engine, &mut self.links);
        if !self.engine.outbox.dirty.is_empty() {
            self.transmit();
        }
        self.links.flush(&mut self.engine);
        if !self.engine.outbox.requests.is_empty() {
            self.serve_requests();
        }
    }

    fn poll_cold(&mut self) {
        if self.links.poll_cold(&mut self.engine) == Alarm::Ringing {
            self.housekeeper.handle_alarm(&self.links);
            self.settle();
        }
        self.serve_requests();
    }

    fn settle(&mut self) {
        let now = self.housekeeper.now();
        self.push();
        self.engine.settle(&mut self.links, now);
        if self.housekeeper.keep_house(now, &mut self.links, &mut self.engine) == Round::Idle {
            self.engine.trim();
        }
        self.push();
        self.housekeeper.set_alarm(now, &self.links, self.engine.has_deadlines().then(|| now + DEADLINE_CHECK));
        self.jobs.extend(self.links.take_jobs());
    }

    fn drop_links(&mut self) {
        self.engine.outbox.deferred.extend(self.links.remove_all().into_iter().map(Deferred::DropPayload));
    }

    fn wake_all(&mut self) {
        self.engine.wake_all();
        self.runner.wake_all(&mut self.engine);
    }

    fn take_deferred(&mut self, into: &mut Vec<Work>) {
        into.extend(self.engine.outbox.deferred.drain(..).map(Work::Engine));
        into.extend(self.runner.chores.drain(..).map(Work::Collective));
        into.extend(self.jobs.drain(..).map(Work::Links));
    }

    fn run_deferred(work: Work) -> Option<Computed> {
        match work {
            Work::Engine(deferred) => deferred.run(),
            Work::Collective(chore) => return chore.run(),
            Work::Links(job) => job.run(),
        }
        None
    }

    fn resume(&mut self, computed: Computed) {
        self.runner.resume(&mut self.engine, &mut self.links, computed);
    }
}

impl Receiver for Engine {
    #[inline]
    fn handle_bytes(&mut self, conn: ConnId, bytes: &[u8]) {
        self.receive(conn, bytes);
    }

    #[inline]
    fn direct_target(&mut self, conn: ConnId, worthwhile: usize) -> Option<DirectTarget<'_>> {
        Engine::direct_target(self, conn, worthwhile)
    }

    #[inline]
    fn handle_direct(&mut self, conn: ConnId, count: usize) {
        Engine::handle_direct(self, conn, count);
    }

    #[inline]
    fn handle_fetched(&mut self, conn: ConnId, id: u64, storage: Storage) {
        self.fetched(conn, id, storage);
    }

    #[inline]
    fn handle_link_end(&mut self, conn: ConnId, cause: &str) {
        self.link_ended(conn, cause);
    }

    #[inline]
    fn is_blocked(&self, conn: ConnId) -> bool {
        Engine::is_blocked(self, conn)
    }

    #[inline]
    fn handle_room(&mut self, links: &mut impl Links, conn: ConnId) {
        self.transmit(links, conn);
    }

    #[inline]
    fn handle_flushed(&mut self, links: &impl Links, conn: ConnId) {
        self.flushed(links, conn);
    }

    #[inline]
    fn woken(&self) -> usize {
        self.outbox.woken
    }
}
