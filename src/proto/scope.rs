//! Groups as the engine sees them: who is in one, and how each member is reached.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::close::Closing;
use super::conn::{Conn, Phase};
use super::wire::{FIRST_GROUP_CONTEXT, Frame, Refusal, USER_LANE, lane_of};
use super::{ConnId, Engine, Request};
use crate::{Error, ErrorKind, Result};

/// Names a group until its last handle is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScopeId(u32);

impl ScopeId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub fn new(index: usize) -> ScopeId {
        ScopeId(index as u32)
    }
}

impl Index<ScopeId> for Slab<Scope> {
    type Output = Scope;

    #[inline]
    fn index(&self, id: ScopeId) -> &Scope {
        &self[id.index()]
    }
}

impl IndexMut<ScopeId> for Slab<Scope> {
    #[inline]
    fn index_mut(&mut self, id: ScopeId) -> &mut Scope {
        &mut self[id.index()]
    }
}

/// This process's place among the ranks that were started together.
#[derive(Debug)]
pub struct Job {
    pub rank: u32,
    /// By job rank; made on first use.
    pub conns: Vec<Option<ConnId>>,
    pub max_message_bytes: u64,
    /// For groups that this rank has left: the frames that tell a member who connects later.
    pub farewells: Vec<(Members, Vec<u8>)>,
}

/// A group's ranks as ranks of the job. Clones share the list.
#[derive(Clone, Debug)]
pub enum Members {
    /// The whole job, of this size, in its order.
    All(u32),
    Listed(Arc<(Vec<u32>, HashMap<u32, u32>)>),
}

impl Members {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Members::All(size) => *size as usize,
            Members::Listed(list) => list.0.len(),
        }
    }

    #[inline]
    pub fn job_rank(&self, rank: usize) -> u32 {
        match self {
            Members::All(_) => rank as u32,
            Members::Listed(list) => list.0[rank],
        }
    }

    #[inline]
    pub fn rank_of(&self, job_rank: u32) -> Option<usize> {
        match self {
            Members::All(size) => (job_rank < *size).then_some(job_rank as usize),
            Members::Listed(list) => list.1.get(&job_rank).map(|&rank| rank as usize),
        }
    }
}

/// What is known of a group's context.
#[derive(Debug)]
pub enum Context {
    /// Other members have the group already, and sent these notices.
    Early(Vec<(ConnId, Frame)>),
    Known(ScopeId),
    /// The group is forgotten; late messages get this answer.
    Retired(Refusal),
}

/// A group's collectives fail from number `call` on.
#[derive(Debug)]
pub struct Break {
    pub call: u64,
    pub error: Error,
    /// The other members have been told.
    pub spread: bool,
}

#[derive(Debug)]
pub struct Scope {
    /// Even; the next one is the collectives'.
    pub context: u64,
    pub members: Members,
    pub rank: usize,
    /// Job ranks from which nothing new will come, with the error for whatever needs them.
    pub gone: BTreeMap<u32, Error>,
    /// Deaths that no any-source receive has reported, with their place among the arrivals.
    pub unreported: VecDeque<(u64, u32)>,
    /// Job ranks that are said to be lost, with the collectives that they had finished.
    pub rumours: BTreeMap<u32, u64>,
    /// The next member that is still there.
    pub watched: Option<ConnId>,
    pub calls_started: u64,
    pub calls_finished: u64,
    pub broken: Option<Break>,
    /// Some collective has failed here, so `close` need not tell of the break.
    pub break_seen: bool,
    /// Incoming messages are thrown away.
    pub discarding: bool,
    /// Why a send failed that nobody waited for, or that `close` did.
    pub undelivered: Option<Error>,
    pub closing: Option<Closing>,
    /// The context of the group whose close also waits for this scope's sends.
    pub annex_of: Option<u64>,
    /// No handle is left.
    pub released: bool,
}

impl Scope {
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        match self.closing {
            None => Ok(()),
            Some(_) => Err(Error::new(ErrorKind::Closed, "this rank has closed the group").with_rank(self.rank)),
        }
    }

    /// The break, once every collective before it has ended.
    #[inline]
    pub fn break_in_force(&self) -> Option<&Break> {
        self.broken.as_ref().filter(|broken| broken.call <= self.calls_finished)
    }
}

impl Engine {
    /// Makes this worker `rank` of a job of `size`. Returns the job's group, and the connection of this rank to itself,
    /// for which the caller supplies a link.
    pub fn start_job(&mut self, rank: usize, size: usize, max_message_bytes: u64) -> Result<(ScopeId, ConnId)> {
        self.check_no_job()?;
        self.job = Some(Job { rank: rank as u32, conns: vec![None; size], max_message_bytes, farewells: Vec::new() });
        let own = self.add_rank(rank);
        self.conns[own].phase = Phase::Open;
        Ok((self.add_scope(FIRST_GROUP_CONTEXT, Members::All(size as u32), rank), own))
    }

    pub fn check_no_job(&self) -> Result<()> {
        match self.job {
            None => Ok(()),
            Some(_) => {
                Err(Error::new(ErrorKind::InvalidInput, "this worker has joined a job already; clone its group"))
            }
        }
    }

    /// Opens a group of the given `ranks` of `parent`, or of all. Its members must all pass the same `name`, and no
    /// other group made from `parent` may have it.
    pub fn open_scope(&mut self, parent: ScopeId, name: [u64; 2], ranks: Option<&[usize]>) -> ScopeId {
        let parent = &self.scopes[parent];
        let hash = blake3::hash(bytemuck::cast_slice(&[parent.context, name[0], name[1]].map(u64::to_le)));
        let context = u64::from_le(bytemuck::pod_read_unaligned(&hash.as_bytes()[..8])) << 1 | 1 << 63;
        let members = ranks.map_or_else(
            || parent.members.clone(),
            |ranks| {
                let list: Vec<u32> = ranks.iter().map(|&rank| parent.members.job_rank(rank)).collect();
                let index = list.iter().copied().zip(0..).collect();
                Members::Listed(Arc::new((list, index)))
            },
        );
        let rank = members.rank_of(self.job().rank).expect("a rank opens only groups that it is in");
        self.add_scope(context, members, rank)
    }

    /// Opens a scope for the messages of `parent`'s collective number `call`, whose delivery `parent`'s close ensures.
    pub fn open_annex(&mut self, parent: ScopeId, call: u64) -> ScopeId {
        let annex = self.open_scope(parent, [call, 0], None);
        self.scopes[annex].annex_of = Some(self.scopes[parent].context);
        annex
    }

    fn add_scope(&mut self, context: u64, members: Members, rank: usize) -> ScopeId {
        let scope = ScopeId::new(self.scopes.insert(Scope {
            context,
            members,
            rank,
            gone: BTreeMap::new(),
            unreported: VecDeque::new(),
            rumours: BTreeMap::new(),
            watched: None,
            calls_started: 0,
            calls_finished: 0,
            broken: None,
            break_seen: false,
            discarding: false,
            undelivered: None,
            closing: None,
            annex_of: None,
            released: false,
        }));
        let early = match self.contexts.insert(context, Context::Known(scope)) {
            Some(Context::Early(notices)) => notices,
            _ => Vec::new(),
        };
        self.catch_up(scope, early);
        scope
    }

    #[inline]
    pub(super) fn job(&self) -> &Job {
        self.job.as_ref().expect("groups exist only in a job")
    }

    /// This rank's number in the group, and the group's size.
    #[inline]
    pub fn place_in(&self, scope: ScopeId) -> (usize, usize) {
        (self.scopes[scope].rank, self.scopes[scope].members.len())
    }

    /// The job rank of a member.
    pub fn job_rank(&self, scope: ScopeId, rank: usize) -> usize {
        self.scopes[scope].members.job_rank(rank) as usize
    }

    /// The connection to a member, if it was ever used.
    #[inline]
    pub fn existing_conn(&self, scope: ScopeId, rank: usize) -> Option<ConnId> {
        let members = &self.scopes[scope].members;
        (rank < members.len()).then(|| self.job().conns[members.job_rank(rank) as usize])?
    }

    /// The connections that exist to the other members.
    pub(super) fn member_conns(&self, scope: ScopeId) -> Vec<ConnId> {
        let Scope { members, rank, .. } = &self.scopes[scope];
        (0..members.len()).filter(|other| other != rank).filter_map(|rank| self.existing_conn(scope, rank)).collect()
    }

    pub(super) fn add_rank(&mut self, job_rank: usize) -> ConnId {
        let job = self.job.as_mut().expect("ranks exist only in a job");
        let conn = ConnId::new(self.conns.insert(Conn::new(job_rank, None, Phase::Dialing, job.max_message_bytes)));
        job.conns[job_rank] = Some(conn);
        conn
    }

    /// The connection to a member, which is dialled on first use.
    #[inline]
    pub(super) fn conn_of(&mut self, scope: ScopeId, rank: usize) -> Result<ConnId> {
        self.existing_conn(scope, rank).map_or_else(|| self.dial(scope, rank), Ok)
    }

    #[cold]
    fn dial(&mut self, scope: ScopeId, rank: usize) -> Result<ConnId> {
        let size = self.scopes[scope].members.len();
        if rank >= size {
            let text = format!("rank {rank} is out of range: the group has ranks 0 to {}", size - 1);
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let job_rank = self.job_rank(scope, rank);
        self.outbox.requests.push_back(Request::Dial(job_rank));
        Ok(self.add_rank(job_rank))
    }

    /// The connection to a member that can still be sent to.
    #[inline]
    pub(super) fn reach(&mut self, scope: ScopeId, rank: usize) -> Result<ConnId> {
        let conn = self.conn_of(scope, rank)?;
        let gone = &self.scopes[scope].gone;
        if gone.is_empty() {
            Ok(conn)
        } else {
            gone.get(&(self.conns[conn].name as u32)).cloned().map_or(Ok(conn), Err)
        }
    }

    /// Why nothing will come from `source` in the group's `context`, if that is so.
    #[inline]
    pub(super) fn scope_dead_end(&self, scope: ScopeId, context: u64, source: ConnId) -> Option<Error> {
        let scope = &self.scopes[scope];
        if scope.closing.is_some() && lane_of(context) == USER_LANE {
            return scope.check_open().err();
        }
        if scope.gone.is_empty() {
            return None;
        }
        if source != ConnId::ANY {
            return scope.gone.get(&(self.conns[source].name as u32)).cloned();
        }
        (scope.gone.len() + 1 == scope.members.len()).then(|| {
            let error = Error::new(ErrorKind::Closed, "every other rank has left the group");
            if scope.gone.len() == 1 { error.with_rank(1 - scope.rank) } else { error }
        })
    }

    pub(super) fn scope_of(&self, context: u64) -> Option<ScopeId> {
        match self.contexts.get(&(context & !1)) {
            Some(&Context::Known(scope)) => Some(scope),
            _ => None,
        }
    }

    /// Why a message that no receive has matched is not to be kept, if that is so.
    pub(super) fn refusal(&self, conn: ConnId, context: u64) -> Option<Refusal> {
        if let Some(peer) = &self.conns[conn].peer {
            return peer.closing.as_ref().map(|_| Refusal::Closed);
        }
        let scope = match self.contexts.get(&(context & !1))? {
            Context::Early(_) => return None,
            Context::Retired(why) => return Some(*why),
            Context::Known(scope) => &self.scopes[*scope],
        };
        let closed = scope.closing.as_ref().map(Closing::refusal);
        match lane_of(context) {
            USER_LANE if scope.discarding => Some(Refusal::Discarded),
            USER_LANE => closed,
            _ if scope.break_in_force().is_some() => Some(Refusal::Discarded),
            _ => closed.filter(|_| scope.calls_finished == scope.calls_started),
        }
    }

    /// Throws away the group's unread messages, and all that come later. No receive may be waiting.
    pub fn discard_incoming(&mut self, scope: ScopeId) {
        let context = self.scopes[scope].context;
        self.scopes[scope].discarding = true;
        self.purge(Refusal::Discarded, |message| message.label.context == context);
    }
}
