//! How the members of a group learn that one of them is gone.
//!
//! A rank that leaves tells those it is connected to; a connection that ends without that notice means death. Each
//! member keeps a connection to the next one that is still there, so every death has a witness, and news of losses and
//! of broken collectives floods the connections that exist. News never overrules a live connection, whose last
//! messages may still be on the way. A rank that refuses connections, and of which no bad news comes, has closed.

use super::conn::Phase;
use super::parse::Fault;
use super::receive::{RecvState, Sink};
use super::scope::{Context, Scope};
use super::send::SendState;
use super::wire::Frame;
use super::{ConnId, Engine, ScopeId};
use crate::{Error, ErrorKind};

/// Notices that one rank may send about groups that this one has yet to open, besides a few for each rank's loss.
const EARLY_NOTICES: usize = 4096;

impl Scope {
    /// An error about the member with `job_rank`; `what` follows its name.
    fn about(&self, job_rank: u32, kind: ErrorKind, what: &str) -> Error {
        let rank = self.members.rank_of(job_rank).unwrap_or(job_rank as usize);
        let alias = if rank == job_rank as usize { String::new() } else { format!(" (rank {job_rank} of the job)") };
        Error::new(kind, format!("rank {rank}{alias} {what}")).with_rank(rank)
    }

    fn left(&self, job_rank: u32, dropped: bool) -> Error {
        match dropped {
            true => self.about(job_rank, ErrorKind::PeerLost, "was lost: it dropped the group without closing it"),
            false => self.about(job_rank, ErrorKind::Closed, "has closed the group"),
        }
    }

    fn rumoured(&self, job_rank: u32) -> Error {
        self.about(job_rank, ErrorKind::PeerLost, "was lost: it died, or dropped the group without closing it")
    }

    /// All the bad news that this member has.
    pub(super) fn news(&self) -> impl Iterator<Item = Frame> + use<'_> {
        let context = self.context;
        let losses = self.rumours.iter().map(move |(&job_rank, &calls)| Frame::Lost { context, job_rank, calls });
        self.broken_frame().into_iter().chain(losses)
    }

    pub(super) fn broken_frame(&self) -> Option<Frame> {
        self.broken.as_ref().filter(|broken| broken.spread).map(|broken| Frame::Broken {
            context: self.context,
            call: broken.call,
            kind: broken.error.kind(),
            rank: broken.error.rank().map(|rank| rank as u32),
            text: broken.error.to_string(),
        })
    }
}

impl Engine {
    /// Takes a `Left`, `Lost` or `Broken` frame.
    pub(super) fn on_notice(&mut self, conn: ConnId, context: u64, notice: Frame) -> Result<(), Fault> {
        let is_left = matches!(notice, Frame::Left { .. });
        if is_left {
            self.post(conn, &Frame::LeftAck { context });
        }
        if let Some(peer) = &mut self.conns[conn].peer {
            if !is_left || std::mem::replace(&mut peer.left, true) {
                return Err("a notice that a peer cannot send".to_owned().into());
            }
            self.fail_sends(conn, |send| matches!(send.state, SendState::Queued));
            self.review_receives();
            return Ok(());
        }
        let most_early = EARLY_NOTICES + 4 * self.job().conns.len();
        match self.contexts.entry(context).or_insert(Context::Early(Vec::new())) {
            Context::Early(_) if self.conns[conn].rx.early_notices >= most_early => {
                return Err(format!("more than {most_early} notices about groups that this rank is not in").into());
            }
            Context::Early(notices) => {
                notices.push((conn, notice));
                self.conns[conn].rx.early_notices += 1;
            }
            &mut Context::Known(scope) => {
                self.apply(scope, conn, notice);
                self.review_receives();
            }
            Context::Retired(_) => {}
        }
        Ok(())
    }

    fn apply(&mut self, scope: ScopeId, from: ConnId, notice: Frame) {
        match notice {
            Frame::Left { dropped, calls, .. } => {
                let job_rank = self.conns[from].name as u32;
                self.depart(scope, job_rank, self.scopes[scope].left(job_rank, dropped));
                if dropped {
                    self.spread_loss(scope, job_rank, calls);
                }
            }
            Frame::Lost { job_rank, calls, .. } => self.spread_loss(scope, job_rank, calls),
            Frame::Broken { call, kind, rank, text, .. } => {
                let error = Error::new(kind, text);
                self.break_collectives(scope, call, rank.map_or(error.clone(), |rank| error.with_rank(rank as usize)));
            }
            _ => unreachable!("only notices come here"),
        }
    }

    /// Tells a new group what happened before it was opened.
    pub(super) fn catch_up(&mut self, scope: ScopeId, early: Vec<(ConnId, Frame)>) {
        for (conn, notice) in early {
            self.conns[conn].rx.early_notices -= 1;
            self.apply(scope, conn, notice);
        }
        for conn in self.member_conns(scope) {
            if let Phase::Ended(error) = &self.conns[conn].phase {
                self.end_member(scope, self.conns[conn].name as u32, &error.clone());
            }
        }
        self.watch(scope);
    }

    /// Tells a rank that has just connected what it could not be told before.
    pub(super) fn brief(&mut self, conn: ConnId) {
        let job_rank = self.conns[conn].name as u32;
        for scope in self.scopes_with(job_rank) {
            self.send_news(scope, conn);
        }
        let Some(job) = &self.job else { return };
        for (_, frames) in job.farewells.iter().filter(|(members, _)| members.rank_of(job_rank).is_some()) {
            self.conns[conn].tx.control.extend_from_slice(frames);
        }
    }

    fn send_news(&mut self, scope: ScopeId, conn: ConnId) {
        for frame in self.scopes[scope].news().collect::<Vec<_>>() {
            self.post(conn, &frame);
        }
    }

    pub(super) fn flood(&mut self, scope: ScopeId, news: &Frame) {
        for conn in self.member_conns(scope) {
            if self.conns[conn].is_open() {
                self.post(conn, news);
            }
        }
    }

    fn scopes_with(&self, job_rank: u32) -> Vec<ScopeId> {
        let with = self.scopes.iter().filter(|(_, scope)| scope.members.rank_of(job_rank).is_some());
        with.map(|(index, _)| ScopeId::new(index)).collect()
    }

    /// The rank at `conn` refuses connections: believes what is said of it, and watches past it.
    pub(super) fn member_absent(&mut self, conn: ConnId) {
        let job_rank = self.conns[conn].name as u32;
        for scope in self.scopes_with(job_rank) {
            if self.scopes[scope].rumours.contains_key(&job_rank) {
                self.depart(scope, job_rank, self.scopes[scope].rumoured(job_rank));
            }
            self.watch(scope);
        }
        self.review_receives();
    }

    pub(super) fn member_ended(&mut self, conn: ConnId, error: &Error) {
        let job_rank = self.conns[conn].name as u32;
        for scope in self.scopes_with(job_rank) {
            self.end_member(scope, job_rank, error);
        }
    }

    fn end_member(&mut self, id: ScopeId, job_rank: u32, cause: &Error) {
        let scope = &self.scopes[id];
        if scope.gone.contains_key(&job_rank) {
            return;
        }
        // The cause names the job's rank, which this group may number differently.
        let (text, name) = (cause.to_string(), format!("rank {job_rank} "));
        let error = match (cause.kind(), text.strip_prefix(&name)) {
            (ErrorKind::Closed, _) => scope.left(job_rank, false),
            (kind, Some(what)) => scope.about(job_rank, kind, what),
            (kind, None) => scope.about(job_rank, kind, &format!("cannot be reached: {text}")),
        };
        self.depart(id, job_rank, error);
        if cause.kind() == ErrorKind::PeerLost {
            self.spread_loss(id, job_rank, 0);
        }
    }

    /// Records that a member is lost after `calls` collectives, and passes that on, once.
    fn spread_loss(&mut self, id: ScopeId, job_rank: u32, calls: u64) {
        let scope = &mut self.scopes[id];
        if scope.members.rank_of(job_rank).is_none() || scope.rumours.contains_key(&job_rank) {
            return;
        }
        scope.rumours.insert(job_rank, calls);
        let (context, rumoured) = (scope.context, scope.rumoured(job_rank));
        let error =
            scope.gone.get(&job_rank).filter(|known| known.kind() == ErrorKind::PeerLost).unwrap_or(&rumoured).clone();
        tracing::debug!(context, %error, "group lost a member");
        self.flood(id, &Frame::Lost { context, job_rank, calls });
        self.note_break(id, calls, error);
        if !self.job().conns[job_rank as usize].is_some_and(|conn| self.conns[conn].is_usable()) {
            self.depart(id, job_rank, rumoured);
        }
    }

    /// Nothing new will come from a member. The caller then reviews the receives.
    fn depart(&mut self, id: ScopeId, job_rank: u32, error: Error) {
        let order = self.next_order();
        let scope = &mut self.scopes[id];
        if scope.gone.contains_key(&job_rank) || scope.members.rank_of(job_rank).is_none() {
            return;
        }
        if error.kind() != ErrorKind::Closed {
            scope.unreported.push_back((order, job_rank));
        }
        scope.gone.insert(job_rank, error);
        let context = scope.context;
        if let Some(conn) = self.job().conns[job_rank as usize] {
            self.fail_sends(conn, |send| send.label.context & !1 == context && matches!(send.state, SendState::Queued));
        }
        self.watch(id);
    }

    /// Makes sure of a connection to the next member that may still be there, and that it has our news.
    fn watch(&mut self, id: ScopeId) {
        let scope = &self.scopes[id];
        if scope.closing.is_some() {
            return;
        }
        let size = scope.members.len();
        let next = (1..size).map(|step| (scope.rank + step) % size).find(|&rank| {
            !scope.gone.contains_key(&scope.members.job_rank(rank))
                && self.existing_conn(id, rank).is_none_or(|conn| self.conns[conn].is_usable())
        });
        let conn = next.and_then(|rank| self.conn_of(id, rank).ok());
        if std::mem::replace(&mut self.scopes[id].watched, conn) != conn
            && let Some(conn) = conn.filter(|&conn| self.conns[conn].is_open())
        {
            self.send_news(id, conn);
        }
    }

    /// The error for a send in `context` whose receiver, at `conn`, is gone, or has closed or `dropped` the group.
    pub(super) fn departure_error(&self, conn: ConnId, context: u64, dropped: bool) -> Error {
        let conn = &self.conns[conn];
        let scope = self.scope_of(context).map(|scope| &self.scopes[scope]);
        match (scope, &conn.phase) {
            (Some(scope), _) => {
                let job_rank = conn.name as u32;
                scope.gone.get(&job_rank).cloned().unwrap_or_else(|| scope.left(job_rank, dropped))
            }
            (None, Phase::Ended(error)) if conn.peer.as_ref().is_none_or(|peer| !peer.left) => error.clone(),
            (None, _) => conn.closed_by_other_end(),
        }
    }

    pub(super) fn has_death_to_report(&self, key: u32) -> bool {
        let receive = &self.receives[key as usize];
        receive.pattern.source == ConnId::ANY && receive.scope.is_some_and(|it| !self.scopes[it].unreported.is_empty())
    }

    /// Fails an any-source receive with a death that came before the message of `order`, if there is one to report.
    /// A probe sees the death, but leaves it for a receive.
    pub(super) fn report_death(&mut self, key: u32, order: u64) -> bool {
        let receive = &mut self.receives[key as usize];
        let Some(scope) = receive.scope.map(|scope| &mut self.scopes[scope]) else { return false };
        let Some(&(_, job_rank)) = scope.unreported.front().filter(|death| death.0 < order && scope.closing.is_none())
        else {
            return false;
        };
        let report = (!matches!(receive.sink, Sink::Probe(_))).then(|| scope.unreported.pop_front()).map(|_| job_rank);
        receive.state = RecvState::Failed { error: scope.gone[&job_rank].clone(), report };
        self.outbox.wake(&mut receive.owner);
        true
    }
}
