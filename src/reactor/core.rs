//! What is under the lock, and one pass over it.

use std::fmt;
use std::time::{Duration, Instant};

use super::Terms;
use super::attention::Attention;
use super::links::{Link, LinkSet};
use super::pace::Pace;
use crate::collectives::{Call, CallId, Layout, Member, Runner};
use crate::config::Config;
use crate::memory::pool::Pool;
use crate::proto::{ConnId, Endpoint, Engine, Limits, Outbound, Request, Route, ScopeId, Ticket};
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
    /// How often the links were armed after being polled.
    pub sleeps: u64,
    pub(super) pace: Pace,
    pub(super) attention: Attention,
    dialer: Option<Dialer>,
    /// This rank's connection to itself.
    local: ConnId,
    /// Swapped with the engine's list of dirty connections.
    transmitting: Vec<ConnId>,
    born: Instant,
    /// When the alarm goes off.
    alarm: Option<Instant>,
    housekeeping: Option<Instant>,
}

impl Core {
    pub(super) fn new(config: &Config) -> Result<Core> {
        let eager_bytes = config.eager_limit();
        let born = Instant::now();
        Ok(Core {
            engine: Engine::new(Limits {
                eager_bytes,
                budget_bytes: config.receive_budget,
                close_timeout: config.close_timeout(),
            }),
            links: LinkSet::new(config.io)?,
            runner: Runner::default(),
            pool: Pool::default(),
            sleeps: 0,
            pace: Pace::new(born),
            attention: Attention::default(),
            dialer: None,
            local: ConnId::ANY,
            transmitting: Vec::new(),
            born,
            alarm: None,
            housekeeping: None,
        })
    }

    pub(super) fn add_peer(&mut self, link: Link, terms: Terms, label: String) -> Result<ConnId> {
        self.serve_requests();
        tracing::debug!(peer = label, transport = link.transport().map(display), terms.views, "connected");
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
        self.links.add(local, Link::Local(Vec::new()))?;
        Ok(scope)
    }

    pub(super) fn attach_rank(&mut self, rank: usize, link: Link, terms: Terms) {
        self.serve_requests();
        tracing::debug!(rank, transport = link.transport().map(display), "connected");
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
            self.links.read(&mut self.engine, self.local, true);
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

    /// Whether there is work that must wait until the lock is free.
    #[inline]
    pub(super) fn has_deferred(&self) -> bool {
        !(self.engine.outbox.deferred.is_empty() && self.runner.chores.is_empty())
    }

    /// Counts a call, and says whether a poll after it would have nothing to do: no output, and no clock to read.
    #[inline(always)]
    pub fn needs_no_poll(&mut self) -> bool {
        !self.has_output() && !self.step(4)
    }

    /// Whether [`Core::push`] has anything to do.
    #[inline]
    pub(super) fn has_output(&self) -> bool {
        let outbox = &self.engine.outbox;
        !(outbox.dirty.is_empty()
            && outbox.requests.is_empty()
            && outbox.parts.is_empty()
            && self.links.unflushed.is_empty())
    }

    /// Gives each connection that has something to say one turn, and flushes.
    #[inline]
    pub fn push(&mut self) {
        self.runner.drain(&mut self.engine, &mut self.links);
        if !self.engine.outbox.dirty.is_empty() {
            self.transmit();
        }
        self.links.flush(&mut self.engine);
        if !self.engine.outbox.requests.is_empty() {
            self.serve_requests();
        }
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
                    self.links.take_registered(&mut self.engine, conn);
                    self.links.remove(conn);
                }
                (Request::Dial(rank), Some(Dialer(dial))) => dial(rank),
                (Request::Dial(_), None) => {}
            }
        }
    }

    /// Polls the links once, and sends what that calls for. Says whether any bytes moved.
    #[inline(always)]
    pub(super) fn pass(&mut self, greedy: bool) -> bool {
        let before = self.links.moved;
        if self.links.relies_on_poller() {
            self.poll_cold();
        }
        self.links.poll_hot(&mut self.engine, greedy);
        if self.has_output() {
            self.push();
        }
        self.links.moved != before
    }

    pub(super) fn poll_cold(&mut self) {
        if self.links.poll_cold(&mut self.engine) {
            self.alarm = None;
            self.links.poller.alarm.set(Duration::ZERO);
            self.settle();
        }
        self.serve_requests();
    }

    /// Looks at every link once, hot or cold.
    pub fn look_everywhere(&mut self) {
        self.poll_cold();
        self.pass(true);
    }

    /// Does all that was put off, and sets the alarm for what must wait longer.
    pub fn settle(&mut self) {
        let now = Instant::now();
        self.push();
        self.engine.settle(&mut self.links, now - self.born);
        if self.housekeeping.take_if(|due| *due <= now).is_some() {
            self.keep_house();
        }
        self.push();
        if self.links.needs_housekeeping() || self.links.moved != self.pace.moved_at_housekeeping {
            self.housekeeping.get_or_insert(now + LinkSet::HOUSEKEEPING);
        }
        let due = if self.engine.has_deadlines() { Some(now + DEADLINE_CHECK) } else { self.housekeeping };
        if let Some(due) = due.filter(|&due| self.alarm.is_none_or(|alarm| due < alarm)) {
            self.alarm = Some(due);
            self.links.poller.alarm.set(due.saturating_duration_since(now).max(Duration::from_micros(1)));
        }
    }

    fn keep_house(&mut self) {
        self.links.keep_house(&mut self.engine);
        if std::mem::replace(&mut self.pace.moved_at_housekeeping, self.links.moved) == self.links.moved {
            self.engine.trim();
            self.pool.trim();
            self.links.fabric().iter().for_each(|fabric| fabric.trim());
            crate::memory::cache::trim();
        } else {
            self.housekeeping = Some(Instant::now() + LinkSet::HOUSEKEEPING);
        }
    }
}
