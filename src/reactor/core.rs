//! What is under the lock, and one pass over it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::clients::{Identity, NewPeer, Tally};
use super::drive::Driven;
use super::housekeeping::{Housekeeper, Round};
use super::links::{Alarm, Link, LinkSet, Terms};
use super::waiters::{Waiters, WakerWork};
use crate::collectives::{Call, CallId, Computed, DeferredWork, Layout, Member, Runner, Segments};
use crate::config::Config;
use crate::memory::pool::Pool;
use crate::memory::{Payload, Storage};
use crate::proto::wire::Remote;
use crate::proto::{AccessToken, Accessed, Outgoing, Owner, Route, SendTicket};
use crate::proto::{Agreement, ConnId, Deferred, DirectTarget, Endpoint, Engine, GroupId, Limits, LinkAction, Links};
use crate::services::call::TakenCall;
use crate::shm::NamedSegments;
use crate::transport::{Job, Meter, Receiver, Turn};
use crate::{Error, Result};

/// The longest wait for word that a rank which refuses connections has left in good order.
const NEWS_PATIENCE: Duration = Duration::from_secs(3);

/// Where shared segments come from, unless the settings rule shared memory out.
pub fn segments(config: &Config) -> Option<&'static dyn Segments> {
    config.exclusion(crate::Transport::Shm).is_none().then_some(&NamedSegments)
}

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
    /// See [`Driven::ranks_per_core`].
    pub ranks_per_core: u32,
    pub(super) waiters: Waiters,
    housekeeper: Housekeeper,
    jobs: Vec<Job>,
    dialer: Option<Dialer>,
    /// This rank's connection to itself.
    local: Option<ConnId>,
    calls_started: u64,
    /// Of each peer, until its connection's number is used again; and its slot, until its link goes.
    peers: HashMap<ConnId, (Arc<Identity>, Option<Tally>)>,
}

impl Core {
    pub(super) fn new(config: &Config) -> Result<Core> {
        let pool = Pool::new(config.pool_limit);
        Ok(Core {
            engine: Engine::new(Limits {
                eager_bytes: config.eager_limit(),
                budget_bytes: config.receive_budget,
                close_timeout: config.close_timeout(),
                news_patience: config.peer_timeout.min(NEWS_PATIENCE),
                heartbeat: config.heartbeat,
            }),
            links: LinkSet::new(config.io)?,
            runner: Runner::new(segments(config)),
            housekeeper: Housekeeper::new(pool.clone()),
            pool,
            ranks_per_core: 1,
            waiters: Waiters::default(),
            jobs: Vec::new(),
            dialer: None,
            local: None,
            calls_started: 0,
            peers: HashMap::default(),
        })
    }

    pub(super) fn add_peer(&mut self, NewPeer { link, terms, label, identity, slot }: NewPeer) -> Result<ConnId> {
        self.act_on_links();
        let agreement = Agreement { version: terms.version, max_message_bytes: terms.max_message_size };
        let link = link.on_terms(terms, &self.pool, &label);
        let conn = self.engine.add_peer(label, agreement);
        self.peers.insert(conn, (Arc::new(identity), slot));
        self.links.add(conn, link).map(|()| conn).map_err(|cause| {
            self.engine.handle_link_end(conn, "its socket cannot be watched");
            self.release(Endpoint::Peer(conn));
            Error::io("cannot watch a new connection", cause)
        })
    }

    pub(super) fn add_pair(&mut self, terms: Terms) -> Result<[ConnId; 2]> {
        let mut add = || {
            let (label, identity) = ("the other end of its pair".to_owned(), Identity::default());
            self.add_peer(NewPeer { link: Link::loopback(), terms, label, identity, slot: None })
        };
        let conns = [add()?, add()?];
        self.links.cross_over(conns);
        Ok(conns)
    }

    pub fn identity(&self, conn: ConnId) -> Arc<Identity> {
        self.peers[&conn].0.clone()
    }

    pub(super) fn start_job(
        &mut self,
        rank: usize,
        size: usize,
        max_message_size: u64,
        dial: Box<dyn Fn(usize) + Send + Sync>,
    ) -> Result<GroupId> {
        self.act_on_links();
        let (world, local) = self.engine.start_job(rank, size, max_message_size)?;
        (self.dialer, self.local) = (Some(Dialer(dial)), Some(local));
        self.open_world(world, Member::new(rank, Layout::new(vec![0; size], false)));
        self.links.add(local, Link::loopback())?;
        Ok(world)
    }

    /// Sets the layout that the collectives of the job's own group go by.
    pub fn open_world(&mut self, world: GroupId, member: Member) {
        self.runner.open(&self.engine, world, member);
    }

    pub(super) fn attach_rank(&mut self, rank: usize, link: Link, terms: Terms) {
        self.act_on_links();
        if let Some(conn) = self.engine.attach_rank(rank, terms.max_message_size)
            && let Err(cause) = self.links.add(conn, link.on_terms(terms, &self.pool, &format!("rank {rank}")))
        {
            self.engine.handle_link_end(conn, &format!("its socket cannot be watched: {cause}"));
        }
    }

    /// A handle of `endpoint` is gone.
    pub fn release(&mut self, endpoint: Endpoint) {
        self.engine.release(&mut self.links, endpoint);
    }

    /// Starts to close, unless that has happened.
    pub fn close(&mut self, endpoint: Endpoint) {
        // An end that is known to have left needs no farewell.
        self.look_everywhere();
        if let Endpoint::Group(group) = endpoint {
            self.runner.shuffles(group).prepare_close(&mut self.engine, &mut self.links);
        }
        self.engine.close(&mut self.links, endpoint);
        self.settle();
    }

    /// Starts to close once the peer's calls are answered, and declines further ones.
    pub fn drain(&mut self, conn: ConnId) {
        self.engine.drain(&mut self.links, conn);
        self.settle();
    }

    /// A number that no other call of this worker has.
    #[inline]
    pub fn number_call(&mut self) -> u64 {
        self.calls_started += 1;
        self.calls_started
    }

    /// Starts a send.
    #[inline(always)]
    pub fn send(&mut self, to: Route, message: &mut Outgoing) -> SendTicket {
        let ticket = self.engine.send(&mut self.links, to, message, Owner::Future);
        let conn = if let SendTicket::Written { conn, .. } = ticket { Some(conn) } else { self.engine.conn_on(to) };
        if let Some(local) = self.local.filter(|&local| conn == Some(local)) {
            self.deliver_locally(local);
        }
        ticket
    }

    /// Starts the reply to a call.
    #[inline]
    pub fn answer(&mut self, call: &TakenCall, reply: &mut Outgoing) -> SendTicket {
        let ticket = call.answer(&mut self.engine, &mut self.links, reply);
        if Some(call.conn) == self.local {
            self.deliver_locally(call.conn);
        }
        ticket
    }

    /// A message to oneself is there at once, or a receive might conclude that nobody is left to send one.
    #[inline(never)]
    fn deliver_locally(&mut self, local: ConnId) {
        self.engine.handle_room(&mut self.links, local);
        self.links.read(&mut self.engine, local, Turn::Full);
    }

    /// Starts a collective, or fails it on every rank if its arguments were wrong.
    #[inline(always)]
    pub fn start_collective(&mut self, group: GroupId, call: Result<impl Into<Call>>) -> Result<CallId> {
        let started = match call {
            Ok(call) => self.runner.start(&mut self.engine, &mut self.links, group, call),
            Err(error) => Err(self.runner.refuse(&mut self.engine, group, error)),
        };
        if started.is_err() {
            // The caller may end at once, and the others should learn why.
            self.push();
        }
        started
    }

    #[inline(never)]
    fn poll_boards(&mut self) {
        self.runner.poll_boards(&mut self.engine, &mut self.links);
    }

    #[inline(always)]
    fn engine_has_output(&self) -> bool {
        let output = self.engine.output();
        self.engine.wants_transmit() || output.actions.len() | output.events.len() != 0
    }

    fn act_on_links(&mut self) {
        while let Some(action) = self.engine.output_mut().actions.pop_front() {
            match (action, &self.dialer) {
                (LinkAction::HangUp(conn), _) => {
                    self.peers.entry(conn).and_modify(|(_, slot)| *slot = None);
                    self.engine.output_mut().deferred.extend(self.links.remove(conn).into_iter().map(Deferred::Drop));
                }
                (LinkAction::Dial(rank), Some(Dialer(dial))) => dial(rank),
                (LinkAction::Dial(_), None) => {}
            }
        }
    }

    fn collect_wakers(&mut self) {
        self.engine.output_mut().woken.drain(..).for_each(|waiter| self.waiters.wake(waiter));
    }
}

/// Work that must wait until the lock is free.
pub enum Work {
    Engine(Deferred),
    Collective(DeferredWork),
    Waker(WakerWork),
    Links(Job),
}

impl Driven for Core {
    type Source = ConnId;
    type Deferred = Work;
    type Outcome = Computed;

    #[inline]
    fn meter(&self) -> Meter {
        let mut meter = self.links.meter();
        meter.count_bytes(self.runner.bytes_on_boards() as usize);
        meter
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
    fn polls_one_socket(&self) -> bool {
        self.links.polls_one_socket() && !self.runner.watches_boards()
    }

    fn ranks_per_core(&self) -> u32 {
        self.ranks_per_core
    }

    #[inline]
    fn relies_on_poller(&self) -> bool {
        self.links.relies_on_poller(self.runner.watches_boards())
    }

    #[inline]
    fn warm(&mut self, conn: ConnId) {
        self.links.warm(conn);
    }

    #[inline(always)]
    fn poll_hot(&mut self, turn: Turn) {
        self.links.poll_hot(&mut self.engine, turn);
        if self.runner.watches_boards() {
            self.poll_boards();
        }
    }

    #[inline]
    fn age(&mut self) {
        self.links.age(&mut self.engine);
    }

    #[inline]
    fn arm(&mut self) -> bool {
        self.runner.arm_boards(&mut self.engine, &mut self.links) && self.links.arm(&mut self.engine)
    }

    #[inline]
    fn use_idle_time(&mut self) -> bool {
        self.pool.warm()
    }

    #[inline]
    fn wants_settling(&self) -> bool {
        self.engine.wants_settling()
    }

    #[inline]
    fn has_deadlines(&self) -> bool {
        self.engine.is_closing()
    }

    #[inline]
    fn parked(&self) -> usize {
        self.waiters.parked
    }

    #[inline]
    fn woken(&self) -> usize {
        self.waiters.woken + self.engine.output().woken.len()
    }

    #[inline]
    fn forget_woken(&mut self) {
        self.collect_wakers();
        self.waiters.woken = 0;
    }

    #[inline]
    fn take_came_back(&mut self) -> bool {
        std::mem::take(&mut self.waiters.one_came_back)
    }

    #[inline(always)]
    fn has_deferred(&self) -> bool {
        let output = self.engine.output();
        let deferred =
            [output.deferred.len(), self.runner.deferred.len(), self.waiters.deferred.len(), self.jobs.len()];
        deferred.into_iter().fold(output.woken.len(), |any, count| any | count) != 0
    }

    #[inline(always)]
    fn has_output(&self) -> bool {
        self.engine_has_output() || self.links.has_unflushed()
    }

    fn is_gathering_batch(&self) -> bool {
        !self.engine_has_output() && self.links.is_gathering_batch()
    }

    #[inline]
    fn push(&mut self) {
        self.runner.drain(&mut self.engine, &mut self.links);
        if self.engine.wants_transmit() {
            self.engine.transmit(&mut self.links);
        }
        self.links.flush(&mut self.engine);
        if !self.engine.output().actions.is_empty() {
            self.act_on_links();
        }
    }

    fn poll_cold(&mut self) {
        if self.links.poll_cold(&mut self.engine) == Alarm::Ringing {
            self.housekeeper.handle_alarm(&self.links);
            self.settle();
        }
        self.act_on_links();
    }

    fn settle(&mut self) {
        let now = self.housekeeper.now();
        self.push();
        self.engine.handle_time(&mut self.links, now);
        if self.housekeeper.keep_house(now, self.meter().bytes(), &mut self.links, &mut self.engine) == Round::Idle {
            self.engine.trim();
            self.runner.trim(&self.engine);
        }
        self.push();
        self.housekeeper.set_alarm(now, self.meter().bytes(), &self.links, self.engine.next_deadline());
        self.jobs.extend(self.links.take_jobs());
    }

    fn drop_links(&mut self) {
        self.engine.output_mut().deferred.extend(self.links.remove_all().into_iter().map(Deferred::Drop));
    }

    fn drop_operations(&mut self) {
        let operations = (self.engine.take_transfers(), self.runner.take_calls());
        self.jobs.push(Job::new(move || drop(operations)));
    }

    fn wake_all(&mut self) {
        self.waiters.wake_all();
    }

    fn take_deferred(&mut self, into: &mut Vec<Work>) {
        self.collect_wakers();
        into.extend(self.engine.output_mut().deferred.drain(..).map(Work::Engine));
        into.extend(self.runner.deferred.drain(..).map(Work::Collective));
        into.extend(self.waiters.deferred.drain(..).map(Work::Waker));
        into.extend(self.jobs.drain(..).map(Work::Links));
    }

    fn run_deferred(work: Work) -> Option<Computed> {
        match work {
            Work::Engine(deferred) => deferred.run(),
            Work::Collective(work) => return work.run(),
            Work::Waker(WakerWork::Wake(waker)) => waker.wake(),
            Work::Waker(WakerWork::Drop(waker)) => drop(waker),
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
        Engine::handle_bytes(self, conn, bytes);
    }

    #[inline]
    fn direct_target(&mut self, conn: ConnId, worthwhile: usize) -> Option<DirectTarget<'_>> {
        Engine::direct_target(self, conn, worthwhile)
    }

    #[inline]
    fn handle_direct(&mut self, conn: ConnId, count: usize) {
        Engine::handle_direct(self, conn, count);
    }

    fn handle_registered(&mut self, conn: ConnId, id: u64, outcome: Result<Remote, Payload>) {
        Engine::handle_registered(self, conn, id, outcome);
    }

    #[inline]
    fn handle_fetched(&mut self, conn: ConnId, id: u64, storage: Storage) {
        Engine::handle_fetched(self, conn, id, storage);
    }

    fn handle_accessed(&mut self, conn: ConnId, token: AccessToken, accessed: Accessed) {
        Engine::handle_accessed(self, conn, token, accessed);
    }

    #[inline]
    fn handle_link_end(&mut self, conn: ConnId, cause: &str) {
        Engine::handle_link_end(self, conn, cause);
    }

    #[inline]
    fn is_blocked(&self, conn: ConnId) -> bool {
        Engine::is_blocked(self, conn)
    }

    #[inline]
    fn handle_room(&mut self, links: &mut impl Links, conn: ConnId) {
        Engine::handle_room(self, links, conn);
    }

    #[inline]
    fn handle_flushed(&mut self, links: &impl Links, conn: ConnId) {
        Engine::handle_flushed(self, links, conn);
    }

    #[inline]
    fn woken(&self) -> usize {
        self.output().woken.len()
    }
}
