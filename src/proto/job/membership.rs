//! Who of the job's ranks is alive, has left or has failed, and which neighbours were told.
//!
//! ```text
//!           first use           link             link ends
//! Unknown ------------> Dialing ----> Connected ------------> Gone
//!                          |            ^   | link ends         ^
//!                  refused |     dials  |   | before `Ready`    | a leave record, a failure notice,
//!                          +-> Absent --+ <-+                   | or no news for a while
//!                                 +-----------------------------+
//! ```
//!
//! - A rank counts as having left only on evidence: its own word on a connection, or its leave record.
//! - A rank counts as failed only on this rank's own evidence: a link that ends, or a dial that fails. A failure notice
//!   from others only makes it dial. So a broken connection between two living ranks cuts no other pair.
//! - Each rank stays connected to the next one that is still there. So every death has a witness, and what is known
//!   reaches every rank.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::records::{Records, Stage};
use super::revoke_log::RevokeLog;
use crate::proto::connection::{Agreement, Connections, Phase, Remote};
use crate::proto::fault::Fault;
use crate::proto::ids::ConnId;
use crate::proto::output::{LinkAction, Notice};
use crate::proto::timers::Timer;
use crate::proto::wire::{Frame, Version};
use crate::{Error, ErrorKind};

/// Leave records are passed on in batches, so that the end of a large job is not a flood.
const GOSSIP_DELAY: Duration = Duration::from_millis(20);
/// Ranks tend to leave together, and one that is about to needs no new neighbour.
const RING_REPAIR_DELAY: Duration = Duration::from_millis(50);
/// How long a rank that others have lost has to answer a dial.
const SUSPECT_PATIENCE: Duration = Duration::from_secs(2);
/// Every rank keeps every drop notice for good, so each may issue only so many.
pub const MOST_DROP_NOTICES: u8 = 16;

/// What has become of a rank that cannot be reached any more.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// The groups that this covers were left in good order, unless a drop notice says otherwise.
    pub stage: Stage,
    /// For the other groups.
    pub error: Error,
    /// It was connected to the end, so this rank would have been told of any group that it left.
    pub witnessed: bool,
}

#[derive(Debug, Default)]
pub enum Standing {
    #[default]
    Unknown,
    Dialing,
    Connected,
    /// Nobody listens where it did, with the error for that.
    Absent(Error),
    Gone(Box<Verdict>),
}

#[derive(Debug, Default)]
struct Rank {
    conn: Option<ConnId>,
    standing: Standing,
    /// A failure notice names it.
    suspected: bool,
    drop_notices: u8,
}

/// A connected rank.
#[derive(Debug)]
struct Neighbour {
    conn: ConnId,
    /// When it said `Ready`, by the membership's clock.
    ready_at: Option<u64>,
    /// What it has said of itself. Only this is sure to come behind all of its messages.
    stage: Stage,
    told: Told,
}

/// How many notices of each kind a neighbour was told, and which version of the records.
#[derive(Clone, Copy, Debug, Default)]
struct Told {
    revokes: usize,
    drops: usize,
    failures: usize,
    records: u64,
}

/// What the groups have to act on.
#[derive(Debug)]
pub enum Change {
    Gone(u32),
    /// It is absent, or more is known of it while it is.
    Absent(u32),
    Dropped {
        context: u64,
        rank: u32,
    },
    Revoked {
        context: u64,
        rank: u32,
    },
}

#[derive(Debug)]
pub struct Membership {
    rank: u32,
    ranks: Vec<Rank>,
    neighbours: BTreeMap<u32, Neighbour>,
    records: Records,
    /// The groups that were dropped by a rank which could not tell every member itself, with the collectives that it
    /// had finished, by context and rank; and the same in the order in which they became known.
    drops: BTreeMap<(u64, u32), u64>,
    drop_log: Vec<(u64, u32)>,
    failure_log: Vec<u32>,
    revokes: RevokeLog,
    /// How far on the next rank is that may still be there.
    ring_distance: usize,
    /// How many other ranks are absent or gone.
    unreachable: usize,
    changes: VecDeque<Change>,
    clock: u64,
    max_message_bytes: u64,
    /// How long news of an absent rank may take.
    news_patience: Duration,
}

impl Membership {
    /// Returns also this rank's connection to itself.
    pub fn new(
        conns: &mut Connections,
        rank: usize,
        size: usize,
        max_message_bytes: u64,
        news_patience: Duration,
    ) -> (Membership, ConnId) {
        let (neighbours, drops, drop_log, failure_log, changes) = Default::default();
        let mut membership = Membership {
            rank: rank as u32,
            ranks: (0..size).map(|_| Rank::default()).collect(),
            neighbours,
            records: Records::new(size),
            drops,
            drop_log,
            failure_log,
            revokes: RevokeLog::default(),
            ring_distance: 1,
            unreachable: 0,
            changes,
            clock: 0,
            max_message_bytes,
            news_patience,
        };
        let own = membership.conn(conns, rank as u32);
        conns.open(own, max_message_bytes);
        membership.ranks[rank].standing = Standing::Connected;
        membership.repair_ring(conns);
        (membership, own)
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The rank so many places on from this one.
    pub fn ahead(&self, distance: usize) -> u32 {
        ((self.rank as usize + distance) % self.size()) as u32
    }

    pub fn standing(&self, rank: u32) -> &Standing {
        &self.ranks[rank as usize].standing
    }

    pub fn is_unreachable(&self, rank: u32) -> bool {
        matches!(self.standing(rank), Standing::Absent(_) | Standing::Gone(_))
    }

    pub fn stage(&self, rank: u32) -> Stage {
        self.records.stage(rank)
    }

    /// A number that grows whenever more is known.
    pub fn knowledge(&self) -> u64 {
        self.records.version() + (self.drop_log.len() + self.failure_log.len() + self.revokes.count()) as u64
    }

    pub fn neighbours(&self) -> impl Iterator<Item = (u32, ConnId)> {
        self.neighbours.iter().map(|(&rank, neighbour)| (rank, neighbour.conn))
    }

    /// Orders the making of groups among the `Ready` frames.
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn ready_at(&self, rank: u32) -> Option<u64> {
        self.neighbours.get(&rank)?.ready_at
    }

    pub fn pop_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// The connection to `rank`, if it was ever needed.
    #[inline]
    pub fn existing_conn(&self, rank: u32) -> Option<ConnId> {
        self.ranks[rank as usize].conn
    }

    /// The connection to `rank`, which need not have a link.
    pub fn conn(&mut self, conns: &mut Connections, rank: u32) -> ConnId {
        let Rank { conn, standing, .. } = &mut self.ranks[rank as usize];
        *conn.get_or_insert_with(|| {
            let phase = if let Standing::Gone(verdict) = standing {
                Phase::Ended(verdict.error.clone())
            } else {
                Phase::Dialing
            };
            let agreement = Agreement { version: Version::V2, max_message_bytes: self.max_message_bytes };
            conns.add(Remote::Rank(rank), phase, agreement)
        })
    }

    /// The same, dialled unless that has happened.
    pub fn connect(&mut self, conns: &mut Connections, rank: u32) -> ConnId {
        if let standing @ Standing::Unknown = &mut self.ranks[rank as usize].standing {
            *standing = Standing::Dialing;
            conns.out().actions.push_back(LinkAction::Dial(rank as usize));
        }
        self.conn(conns, rank)
    }

    /// The link to `rank` is ready. `None` means that it comes too late.
    pub fn attach(&mut self, conns: &mut Connections, rank: u32, max_message_bytes: u64) -> Option<ConnId> {
        let conn = self.conn(conns, rank);
        if !matches!(conns[conn].phase(), Phase::Dialing) {
            return None;
        }
        self.set_standing(rank, Standing::Connected);
        conns.out().timers.cancel(Timer::Verdict(rank));
        conns.open(conn, max_message_bytes);
        self.neighbours.insert(rank, Neighbour { conn, ready_at: None, stage: Stage::Present, told: Told::default() });
        // First, so that whoever has seen `Ready` knows how far this rank has left.
        self.tell(conns, rank);
        conns.post(conn, &Frame::Ready);
        Some(conn)
    }

    pub fn on_ready(&mut self, rank: u32) {
        let now = self.tick();
        self.neighbours.entry(rank).and_modify(|neighbour| neighbour.ready_at = Some(now));
    }

    fn set_standing(&mut self, rank: u32, standing: Standing) {
        self.unreachable -= usize::from(self.is_unreachable(rank));
        self.ranks[rank as usize].standing = standing;
        self.unreachable += usize::from(self.is_unreachable(rank));
    }

    /// The link to `rank` has ended, or has to.
    pub fn on_link_end(&mut self, conns: &mut Connections, rank: u32, error: Error) {
        let Some(Neighbour { conn, ready_at, stage, .. }) = self.neighbours.remove(&rank) else { return };
        if ready_at.is_none() && error.kind() == ErrorKind::PeerLost {
            conns.hang_up(conn, Phase::Broken);
            return self.mark_absent(conns, rank, error);
        }
        self.conclude(conns, rank, Verdict { stage, error, witnessed: true });
    }

    /// The host of `rank` says that nobody listens there. It may have left, or died, or be behind a firewall.
    pub fn on_refused(&mut self, conns: &mut Connections, rank: u32, error: Error) {
        if let Standing::Unknown | Standing::Dialing = self.standing(rank) {
            self.mark_absent(conns, rank, error);
        }
    }

    /// No link to `rank` can be made.
    pub fn on_unreachable(&mut self, conns: &mut Connections, rank: u32, error: Error) {
        if let Standing::Unknown | Standing::Dialing = self.standing(rank) {
            self.conclude_unseen(conns, rank, error);
        }
    }

    fn mark_absent(&mut self, conns: &mut Connections, rank: u32, error: Error) {
        self.set_standing(rank, Standing::Absent(error));
        conns.out().timers.set(Timer::Verdict(rank), self.news_patience);
        self.judge_absent(conns, rank);
        self.after_loss_of(conns, rank);
    }

    /// Concludes what has become of an absent rank, if enough is known.
    fn judge_absent(&mut self, conns: &mut Connections, rank: u32) {
        let Rank { standing: Standing::Absent(error), suspected, .. } = &self.ranks[rank as usize] else { return };
        match (*suspected, self.stage(rank)) {
            (true, _) | (_, Stage::LeftAll) => self.conclude_unseen(conns, rank, reported_lost(rank)),
            _ if self.unreachable + 1 == self.size() => self.conclude_unseen(conns, rank, error.clone()),
            _ => self.changes.push_back(Change::Absent(rank)),
        }
    }

    /// An absent rank has had its time for news of it to come, or a suspected one for answering.
    pub fn on_verdict_due(&mut self, conns: &mut Connections, rank: u32) {
        match self.standing(rank) {
            Standing::Absent(error) => self.conclude_unseen(conns, rank, error.clone()),
            Standing::Dialing => self.conclude_unseen(conns, rank, reported_lost(rank)),
            _ => {}
        }
    }

    fn conclude_unseen(&mut self, conns: &mut Connections, rank: u32, error: Error) {
        self.conclude(conns, rank, Verdict { stage: self.stage(rank), error, witnessed: false });
    }

    fn conclude(&mut self, conns: &mut Connections, rank: u32, verdict: Verdict) {
        let has_failed = verdict.stage < Stage::LeftAll && verdict.error.kind() == ErrorKind::PeerLost;
        let was_reachable = !self.is_unreachable(rank);
        self.cut_off(conns, rank, verdict);
        if has_failed {
            self.suspect(conns, rank);
        }
        if was_reachable {
            self.after_loss_of(conns, rank);
        }
    }

    /// Ends the connection to `rank`, made or not, and tells no other rank.
    pub fn cut_off(&mut self, conns: &mut Connections, rank: u32, verdict: Verdict) {
        self.neighbours.remove(&rank);
        conns.out().timers.cancel(Timer::Verdict(rank));
        self.existing_conn(rank).into_iter().for_each(|conn| conns.hang_up(conn, Phase::Ended(verdict.error.clone())));
        self.set_standing(rank, Standing::Gone(Box::new(verdict)));
        self.changes.push_back(Change::Gone(rank));
    }

    /// `rank` has just become unreachable.
    fn after_loss_of(&mut self, conns: &mut Connections, rank: u32) {
        conns.out().notices.push_back(Notice::Handover);
        if self.unreachable + 1 == self.size() {
            // Nobody is left who could bring news.
            (0..self.size() as u32).for_each(|other| self.judge_absent(conns, other));
        } else if rank == self.ahead(self.ring_distance) {
            match self.standing(rank) {
                Standing::Gone(verdict) if verdict.witnessed && verdict.stage == Stage::LeftAll => {
                    conns.out().timers.set_unless_running(Timer::RingRepair, RING_REPAIR_DELAY);
                }
                _ => self.repair_ring(conns),
            }
        }
    }

    /// Makes sure of a connection to the next rank that may still be there.
    pub fn repair_ring(&mut self, conns: &mut Connections) {
        while self.ring_distance < self.size() && self.stage(self.rank) < Stage::LeftAll {
            let next = self.ahead(self.ring_distance);
            if !self.is_unreachable(next) && self.stage(next) < Stage::LeftAll {
                self.connect(conns, next);
                return;
            }
            self.ring_distance += 1;
        }
    }

    /// Takes a `Failure`, `Dropped`, `Revoke` or `Records` frame from the neighbour `from`.
    pub fn on_notice(&mut self, conns: &mut Connections, from: u32, frame: Frame) -> Result<(), Fault> {
        let stranger = || Fault::from("a notice about a rank that is not in the job".to_owned());
        match frame {
            Frame::Failure { job_rank } | Frame::Dropped { job_rank, .. } | Frame::Revoke { job_rank, .. }
                if job_rank as usize >= self.size() =>
            {
                return Err(stranger());
            }
            Frame::Failure { job_rank } if job_rank != self.rank => self.suspect(conns, job_rank),
            Frame::Dropped { context, job_rank, calls } if job_rank != self.rank => {
                let too_many = || format!("more than {MOST_DROP_NOTICES} notices of one rank's dropped groups");
                self.note_drop(conns, context, job_rank, calls).then_some(()).ok_or_else(too_many)?;
            }
            Frame::Revoke { context, job_rank, serial } => self.note_revoke(conns, context, job_rank, serial),
            Frame::Records { first, words } => {
                let changed = self.records.merge(first, &words, self.rank).ok_or_else(stranger)?;
                if let (Some(stage), Some(neighbour)) =
                    (Records::stage_in(first, &words, from), self.neighbours.get_mut(&from))
                {
                    neighbour.stage = neighbour.stage.max(stage);
                }
                changed.into_iter().for_each(|rank| self.on_stage_of(conns, rank));
            }
            _ => {}
        }
        Ok(())
    }

    fn on_stage_of(&mut self, conns: &mut Connections, rank: u32) {
        self.judge_absent(conns, rank);
        if self.stage(self.rank) < Stage::LeftAll {
            conns.out().timers.set_unless_running(Timer::Gossip, GOSSIP_DELAY);
            if rank == self.ahead(self.ring_distance) && self.stage(rank) == Stage::LeftAll {
                conns.out().timers.set_unless_running(Timer::RingRepair, RING_REPAIR_DELAY);
            }
        }
    }

    /// Somebody has lost touch with `rank`: passes that on, once, and finds out whether it is so for this rank too.
    fn suspect(&mut self, conns: &mut Connections, rank: u32) {
        if std::mem::replace(&mut self.ranks[rank as usize].suspected, true) {
            return;
        }
        self.failure_log.push(rank);
        self.gossip(conns);
        match self.standing(rank) {
            Standing::Unknown | Standing::Dialing if self.stage(rank).max(self.stage(self.rank)) < Stage::LeftAll => {
                self.connect(conns, rank);
                conns.out().timers.set(Timer::Verdict(rank), SUSPECT_PATIENCE);
            }
            _ => self.judge_absent(conns, rank),
        }
    }

    /// Records that `rank` has dropped a group, and passes that on, once. `false` if it has used up its notices.
    pub fn note_drop(&mut self, conns: &mut Connections, context: u64, rank: u32, calls: u64) -> bool {
        let count = &mut self.ranks[rank as usize].drop_notices;
        if self.drops.contains_key(&(context, rank)) || *count == MOST_DROP_NOTICES {
            return self.drops.contains_key(&(context, rank));
        }
        *count += 1;
        self.drops.insert((context, rank), calls);
        self.drop_log.push((context, rank));
        self.changes.push_back(Change::Dropped { context, rank });
        self.gossip(conns);
        true
    }

    /// The collectives that `rank` had finished, if a notice says that it has dropped this group.
    pub fn drop_of(&self, context: u64, rank: u32) -> Option<u64> {
        self.drops.get(&(context, rank)).copied()
    }

    /// Tells every rank, this one included, that this rank has revoked a group.
    pub fn revoke(&mut self, conns: &mut Connections, context: u64) {
        self.note_revoke(conns, context, self.rank, self.revokes.next_serial(self.rank));
    }

    fn note_revoke(&mut self, conns: &mut Connections, context: u64, rank: u32, serial: u64) {
        if self.revokes.add(context, rank, serial) {
            self.changes.push_back(Change::Revoked { context, rank });
            self.gossip(conns);
        }
    }

    /// A group has agreed that `rank` is lost. From now on it is, unless it has left in good order.
    pub fn shut_out(&mut self, conns: &mut Connections, rank: u32) {
        if !matches!(self.standing(rank), Standing::Gone(_)) && self.stage(rank) < Stage::LeftAll {
            let text =
                format!("rank {rank} was lost: some rank had lost touch with it, and all have agreed to do without it");
            self.conclude_unseen(conns, rank, Error::new(ErrorKind::PeerLost, text));
        }
    }

    /// This rank has reached `stage`.
    pub fn advance_own_stage(&mut self, stage: Stage) {
        self.records.set(self.rank, stage);
    }

    /// Tells each neighbour that has not left what it has not been told.
    pub fn gossip(&mut self, conns: &mut Connections) {
        let present = self.neighbours.keys().copied().filter(|&rank| self.stage(rank) < Stage::LeftAll);
        present.collect::<Vec<_>>().into_iter().for_each(|rank| self.tell(conns, rank));
    }

    /// The order matters: a drop notice qualifies a leave record, and a leave record a failure notice.
    pub fn tell(&mut self, conns: &mut Connections, rank: u32) {
        let Some(Neighbour { conn, told, .. }) = self.neighbours.get_mut(&rank) else { return };
        let (drops, failures) = (self.drop_log.len(), self.failure_log.len());
        let all = Told { revokes: self.revokes.count(), drops, failures, records: self.records.version() };
        let Told { revokes, drops, failures, records } = std::mem::replace(told, all);
        self.revokes.frames_after(revokes).for_each(|frame| conns.post(*conn, frame));
        for &(context, job_rank) in &self.drop_log[drops..] {
            conns.post(*conn, &Frame::Dropped { context, job_rank, calls: self.drops[&(context, job_rank)] });
        }
        if records != all.records {
            self.records.frames().for_each(|frame| conns.post(*conn, &frame));
        }
        self.failure_log[failures..].iter().for_each(|&job_rank| conns.post(*conn, &Frame::Failure { job_rank }));
    }
}

fn reported_lost(rank: u32) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {rank} was lost: other ranks report its end, and it does not answer"))
}
