//! One group: who is in it, who has gone from it, and how far its collectives are.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;

use super::agreements::Agreements;
use crate::proto::closing::Closing;
use crate::proto::ids::{ContextId, GroupId};
use crate::proto::wire::{Frame, Leaving, context};
use crate::{Error, ErrorKind, Result};

/// A group's ranks as ranks of the job. Clones share the list.
#[derive(Clone, Debug)]
pub enum Members {
    /// The whole job, of this size, in its order.
    All(u32),
    Listed(Arc<(Vec<u32>, HashMap<u32, u32>)>),
}

impl Members {
    pub fn listed(job_ranks: Vec<u32>) -> Members {
        let index = job_ranks.iter().copied().zip(0..).collect();
        Members::Listed(Arc::new((job_ranks, index)))
    }

    pub fn len(&self) -> usize {
        match self {
            Members::All(size) => *size as usize,
            Members::Listed(list) => list.0.len(),
        }
    }

    pub fn job_rank(&self, rank: usize) -> u32 {
        match self {
            Members::All(_) => rank as u32,
            Members::Listed(list) => list.0[rank],
        }
    }

    pub fn rank_of(&self, job_rank: u32) -> Option<usize> {
        match self {
            Members::All(size) => (job_rank < *size).then_some(job_rank as usize),
            Members::Listed(list) => list.1.get(&job_rank).map(|&rank| rank as usize),
        }
    }

    pub fn job_ranks(&self) -> impl Iterator<Item = u32> + use<> {
        let members = self.clone();
        (0..self.len()).map(move |rank| members.job_rank(rank))
    }
}

/// Why nothing new will come from a member.
#[derive(Clone, Debug)]
pub enum Departure {
    Left(Leaving),
    /// With the cause, which names its rank in the job.
    Failed(Error),
}

/// A group's collectives fail from number `call` on.
#[derive(Debug)]
pub struct Halt {
    pub call: u64,
    pub error: Error,
}

/// What a group is for.
#[derive(Debug)]
pub enum Role {
    /// A user's, with the contexts of its collectives, requests and replies, and the sub-group of its shuffles once it has
    /// had one.
    Main { collectives: ContextId, calls: [ContextId; 2], shuffles: Option<GroupId> },
    /// It carries the shuffles of `parent`, which may outlast that group's close. So many of them have a handle.
    Shuffles { parent: GroupId, handles: usize },
}

/// How far a group is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// The collective that makes it has been called, so its members may send to it at any time. Until that ends, the
    /// members are taken to be those of its parent.
    Forming,
    Open,
    /// It is closed, and waits for the collectives and agreements that were called.
    Finishing,
    /// It waits for delivery.
    Delivering,
    /// It waits for the hand-over of this rank's leave records.
    Leaving,
    Closed,
}

#[derive(Debug)]
pub struct Group {
    pub wire: u64,
    pub members: Members,
    pub rank: usize,
    pub messages: ContextId,
    pub role: Role,
    pub life: Life,
    /// By the membership's clock. A member that was connected by then tells this rank when it leaves.
    pub made_at: u64,
    /// By job rank.
    pub gone: BTreeMap<u32, Departure>,
    /// The notes and steps of agreements that came while it was forming, each with its sender's job rank.
    pub early_frames: Vec<(u32, Frame)>,
    pub name: Option<Box<str>>,
    /// If it serves a window: the context of the group that made it, with which it is revoked.
    pub window_of: Option<u64>,
    /// The job rank that has revoked it.
    pub revoked_by: Option<u32>,
    pub agreements: Option<Box<Agreements>>,
    /// How far on the member is whose presence keeps any-source receives waiting, and whether it is being watched.
    pub watch: (usize, bool),
    pub calls_started: u64,
    pub calls_finished: u64,
    pub halt: Option<Halt>,
    /// Some collective has failed here, so `close` need not tell of the halt.
    pub failure_seen: bool,
    /// Why a send failed that nobody waited for, or that `close` did.
    pub undelivered: Option<Error>,
    /// How many failed sends have a future that has yet to say so, and the latest of their errors.
    pub unreported: (isize, Option<Error>),
    pub closing: Option<Closing>,
    /// Its members are still its parent's, so the ranks in its errors would mean nothing to those that did get it.
    pub has_failed_to_form: bool,
    /// No handle is left.
    pub released: bool,
}

impl Group {
    pub fn new(wire: u64, members: Members, rank: usize, messages: ContextId, role: Role, made_at: u64) -> Group {
        Group {
            wire,
            members,
            rank,
            messages,
            role,
            life: Life::Forming,
            made_at,
            gone: BTreeMap::new(),
            early_frames: Vec::new(),
            name: None,
            window_of: None,
            revoked_by: None,
            agreements: None,
            watch: (1, false),
            calls_started: 0,
            calls_finished: 0,
            halt: None,
            failure_seen: false,
            undelivered: None,
            unreported: (0, None),
            closing: None,
            has_failed_to_form: false,
            released: false,
        }
    }

    pub fn collectives(&self) -> Option<ContextId> {
        if let Role::Main { collectives, .. } = self.role { Some(collectives) } else { None }
    }

    pub fn shuffles(&self) -> Option<GroupId> {
        if let Role::Main { shuffles, .. } = self.role { shuffles } else { None }
    }

    pub fn calls(&self) -> Option<[ContextId; 2]> {
        if let Role::Main { calls, .. } = self.role { Some(calls) } else { None }
    }

    /// The contexts of what users send themselves, as opposed to collectives.
    pub fn user_contexts(&self) -> impl Iterator<Item = ContextId> + use<> {
        [self.messages].into_iter().chain(self.calls().into_iter().flatten())
    }

    pub fn contexts(&self) -> impl Iterator<Item = ContextId> + use<> {
        self.user_contexts().chain(self.collectives())
    }

    /// Its own contexts on the wire, or with `shuffles` those of its shuffles too.
    pub fn wires(&self, shuffles: bool) -> RangeInclusive<u64> {
        match self.role {
            Role::Main { .. } => self.wire..=self.wire + if shuffles { context::SHUFFLES } else { context::REPLY },
            Role::Shuffles { .. } => self.wire..=self.wire,
        }
    }

    pub fn closed_error(&self) -> Error {
        self.named(Error::new(ErrorKind::Closed, "this rank has closed the group").with_rank(self.rank))
    }

    /// The error of every operation, once the group is revoked.
    pub fn revocation(&self) -> Option<Error> {
        self.revoked_by.map(|job_rank| self.about(job_rank, ErrorKind::Revoked, "has revoked the group"))
    }

    /// `error` with the group's name, if it has one.
    pub fn named(&self, error: Error) -> Error {
        let mention = self.name.as_ref().map(|name| format!(" (in the group {name:?})"));
        mention
            .filter(|mention| !error.to_string().ends_with(mention))
            .map_or(error.clone(), |it| error.followed_by(it))
    }

    /// How errors and snapshots name the member with `job_rank`, and its number here.
    pub fn title_of(&self, job_rank: u32) -> (usize, String) {
        let rank = self.members.rank_of(job_rank).unwrap_or(job_rank as usize);
        let alias = if rank == job_rank as usize { String::new() } else { format!(" (rank {job_rank} of the job)") };
        (rank, format!("rank {rank}{alias}"))
    }

    /// The halt, once every collective before it has ended.
    #[inline]
    pub fn halt_in_force(&self) -> Option<&Halt> {
        self.halt.as_ref().filter(|halt| halt.call <= self.calls_finished)
    }

    pub fn halt_frame(&self) -> Option<Frame> {
        self.halt.as_ref().map(|Halt { call, error }| Frame::Halt {
            context: self.wire,
            call: *call,
            kind: error.kind(),
            rank: error.rank().map(|rank| rank as u32),
            text: error.to_string(),
        })
    }

    /// The collectives that the other members can count on this rank for.
    pub fn calls_completed(&self) -> u64 {
        self.halt.as_ref().map_or(u64::MAX, |halt| halt.call).min(self.calls_finished)
    }

    /// An error about the member with `job_rank`; `what` follows its name.
    fn about(&self, job_rank: u32, kind: ErrorKind, what: &str) -> Error {
        let (rank, title) = self.title_of(job_rank);
        self.named(Error::new(kind, format!("{title} {what}")).with_rank(rank))
    }

    /// The error for whatever needs a member that has departed.
    pub fn explain(&self, job_rank: u32, departure: &Departure) -> Error {
        let lost = |what| self.about(job_rank, ErrorKind::PeerLost, what);
        match departure {
            Departure::Left(Leaving::Closed) => self.about(job_rank, ErrorKind::Closed, "has closed the group"),
            Departure::Left(Leaving::Dropped) => lost("was lost: it dropped the group without closing it"),
            Departure::Left(Leaving::GaveUp) => {
                lost("was lost: its close gave up before this rank had taken all its messages (TAGWIRE_CLOSE_TIMEOUT)")
            }
            // The cause names the job's rank, which this group may number differently.
            Departure::Failed(cause) => match cause.to_string().strip_prefix(&format!("rank {job_rank} ")) {
                Some(what) => self.about(job_rank, cause.kind(), what),
                None => self.about(job_rank, cause.kind(), &format!("cannot be reached: {cause}")),
            },
        }
    }

    pub fn departure_error(&self, job_rank: u32) -> Option<Error> {
        self.gone.get(&job_rank).map(|departure| self.explain(job_rank, departure))
    }

    /// What a close reports that has nothing left to wait for.
    pub fn close_verdict(&self) -> Result<()> {
        let unseen = self.halt.as_ref().filter(|it| !self.failure_seen && it.call < self.calls_finished);
        let misuse = |error: &&Error| matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::InvalidInput);
        let unreported = self.unreported.1.as_ref().filter(|_| self.unreported.0 > 0);
        self.undelivered
            .as_ref()
            .or(unreported)
            .or(unseen.map(|it| &it.error).filter(misuse))
            .cloned()
            .map_or(Ok(()), Err)
    }
}
