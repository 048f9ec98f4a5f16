//! The job's groups: how they form, and what each learns of its members.
//!
//! A rank knows a group from the moment at which it calls the collective that makes it, and no member can have the
//! group before every member has called. So a frame about a group that this rank does not know is about one that it has
//! left, and nothing need be remembered of a closed group. A rank that leaves tells the members that it is connected
//! to; one that connects later asks.

use std::time::Duration;

use foldhash::HashMap;
use slotmap::SlotMap;

use super::consensus::{Absentees, Step};
use super::group::{Departure, Group, Halt, Life, Members, Role};
use super::handover::Handover;
use super::membership::Membership;
use crate::proto::connection::Connections;
use crate::proto::fault::Fault;
use crate::proto::ids::{ConnId, ContextId, GroupId, InboxId};
use crate::proto::inbound::Inbound;
use crate::proto::output::{Event, Notice};
use crate::proto::wire::{Frame, Leaving, Refusal, context};
use crate::{Error, ErrorKind, Result};

/// The parts of the engine below the job.
#[derive(Debug)]
pub struct Lower<'a> {
    pub conns: &'a mut Connections,
    pub inbound: &'a mut Inbound,
}

/// This process's place among the ranks that were started together.
#[derive(Debug)]
pub struct Job {
    pub(super) membership: Membership,
    pub(super) groups: SlotMap<GroupId, Group>,
    pub(super) by_wire: HashMap<u64, GroupId>,
    /// How many groups this rank has not left yet.
    pub(super) present_in: usize,
    pub(super) has_left_world: bool,
    /// A close has given up on a rank that could not be told, so this rank must never pass for one that left in order.
    pub(super) is_in_debt: bool,
    /// Why this rank has given up all the others.
    pub(super) abandoned: Option<Error>,
    pub(super) handover: Option<Handover>,
    /// The groups whose close waits for that.
    pub(super) leaving: Vec<GroupId>,
    pub(super) close_timeout: Duration,
}

impl Job {
    pub fn rank(&self) -> u32 {
        self.membership.rank()
    }

    /// Returns also the job's own group.
    pub fn new(lower: &mut Lower<'_>, membership: Membership, close_timeout: Duration) -> (Job, GroupId) {
        let (members, rank) = (Members::All(membership.size() as u32), membership.rank() as usize);
        let (groups, by_wire, handover, leaving) = Default::default();
        let mut job = Job {
            membership,
            groups,
            by_wire,
            present_in: 0,
            has_left_world: false,
            is_in_debt: false,
            abandoned: None,
            handover,
            leaving,
            close_timeout,
        };
        let world = job.add_main_group(lower, context::WORLD, members, rank);
        job.open_group(lower, world, None);
        (job, world)
    }

    #[inline]
    pub fn group(&self, id: GroupId) -> &Group {
        &self.groups[id]
    }

    pub fn has_group(&self, id: GroupId) -> bool {
        self.groups.contains_key(id)
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    /// The group that a context on the wire belongs to; for that of shuffles, their sub-group.
    pub fn group_on_wire(&self, wire: u64) -> Option<GroupId> {
        self.by_wire.get(&if context::is_shuffles(wire) { wire } else { context::group_of(wire) }).copied()
    }

    fn add_group(&mut self, group: impl FnOnce(GroupId) -> Group) -> GroupId {
        let id = self.groups.insert_with_key(group);
        self.by_wire.insert(self.groups[id].wire, id);
        self.present_in += 1;
        id
    }

    fn add_main_group(&mut self, lower: &mut Lower<'_>, wire: u64, members: Members, rank: usize) -> GroupId {
        let made_at = self.membership.tick();
        self.add_group(|id| {
            let [messages, collectives, calls @ ..] = [0, context::COLLECTIVES, context::REQUEST, context::REPLY]
                .map(|it| lower.inbound.add_context(wire + it, Some(id)));
            Group::new(wire, members, rank, messages, Role::Main { collectives, calls, shuffles: None }, made_at)
        })
    }

    /// Begins a group that is made from `parent`. Its members must all pass the same `name`, which no other group made
    /// from `parent` may have, and none may open it before all have begun it.
    pub fn begin_group(&mut self, lower: &mut Lower<'_>, parent: GroupId, name: [u64; 2]) -> GroupId {
        let parent = &self.groups[parent];
        let hash = blake3::hash(bytemuck::cast_slice(&[parent.wire, name[0], name[1]].map(u64::to_le)));
        let wire = u64::from_le(bytemuck::pod_read_unaligned(&hash.as_bytes()[..8])) << 3 | 1 << 63;
        self.add_main_group(lower, wire, parent.members.clone(), parent.rank)
    }

    pub fn set_name(&mut self, id: GroupId, name: &str) {
        for id in [id].into_iter().chain(self.groups[id].shuffles()) {
            self.groups.get_mut(id).into_iter().for_each(|group| group.name = Some(name.into()));
        }
    }

    /// Opens a group that was begun, with the given `ranks` of its parent, or with all.
    pub fn open_group(&mut self, lower: &mut Lower<'_>, id: GroupId, ranks: Option<&[usize]>) {
        let group = &mut self.groups[id];
        if let Some(ranks) = ranks {
            let parents = group.members.clone();
            group.members = Members::listed(ranks.iter().map(|&rank| parents.job_rank(rank)).collect());
            group.rank = group.members.rank_of(self.membership.rank()).expect("a rank opens only groups that it is in");
            for context in group.contexts() {
                lower.inbound.renumber(lower.conns, context, |old| group.members.rank_of(parents.job_rank(old)));
            }
        }
        group.life = Life::Open;
        let (wire, made_at, told) = (group.wire, group.made_at, std::mem::take(&mut group.gone));
        let (halt, revoked_by) = (group.halt.take(), group.revoked_by.take());
        revoked_by.into_iter().for_each(|job_rank| self.enforce_revocation(lower, id, job_rank));
        if let Some(Halt { call, error }) = halt {
            self.halt(lower, id, call, error);
        }
        for (job_rank, frame) in std::mem::take(&mut self.groups[id].early_frames) {
            self.on_group_frame(lower, id, job_rank, frame);
        }
        for (job_rank, departure) in told {
            // No collective can have finished without this rank.
            if let (Departure::Left(how), Some(_)) = (departure, self.groups[id].members.rank_of(job_rank)) {
                self.on_left(lower, id, job_rank, how, 0);
            }
        }
        for job_rank in self.groups[id].members.job_ranks() {
            self.apply_knowledge(lower, id, job_rank);
            if self.membership.ready_at(job_rank).is_some_and(|ready_at| ready_at > made_at) {
                let conn = self.membership.conn(lower.conns, job_rank);
                lower.conns.post(conn, &Frame::Query { context: wire });
            }
        }
        self.groups[id].shuffles().into_iter().for_each(|shuffles| self.open_group(lower, shuffles, ranks));
    }

    /// The sub-group for the shuffles of `parent`, made on first use unless that has been closed.
    pub(super) fn shuffles_of(&mut self, lower: &mut Lower<'_>, id: GroupId) -> Option<GroupId> {
        let parent = &self.groups[id];
        if parent.shuffles().is_some() || parent.closing.is_some() {
            return parent.shuffles().filter(|&shuffles| self.groups.contains_key(shuffles));
        }
        let (wire, members) = (parent.wire + context::SHUFFLES, parent.members.clone());
        let (rank, made_at, life) = (parent.rank, parent.made_at, parent.life);
        let sub = self.add_group(|sub| {
            let role = Role::Shuffles { parent: id, handles: 0 };
            Group::new(wire, members, rank, lower.inbound.add_context(wire, Some(sub)), role, made_at)
        });
        if let Role::Main { shuffles, .. } = &mut self.groups[id].role {
            *shuffles = Some(sub);
        }
        (self.groups[sub].name, self.groups[sub].revoked_by) =
            (self.groups[id].name.clone(), self.groups[id].revoked_by);
        if self.groups[id].halt_in_force().is_some() {
            lower.inbound.seal_channels(lower.conns, self.groups[sub].messages);
        }
        if life == Life::Open {
            self.open_group(lower, sub, None);
        }
        Some(sub)
    }

    /// The group that a frame from `job_rank` is about, unless this rank has forgotten it.
    fn group_for(&mut self, lower: &mut Lower<'_>, job_rank: u32, wire: u64) -> Result<Option<GroupId>, Fault> {
        if wire < context::WORLD || (wire % 2 == 1 && wire % context::PER_GROUP != context::COLLECTIVES) {
            return Err(format!("a frame about the foreign context {wire}").into());
        }
        let id = match self.group_on_wire(wire) {
            None if context::is_shuffles(wire) => {
                self.group_on_wire(wire - context::SHUFFLES).and_then(|parent| self.shuffles_of(lower, parent))
            }
            known => known,
        };
        Ok(id.filter(|&id| self.groups[id].members.rank_of(job_rank).is_some()))
    }

    /// The inbox for the first message of `job_rank` in a context on the wire, or the answer to its messages.
    pub fn inbox_for(
        &mut self,
        lower: &mut Lower<'_>,
        job_rank: u32,
        wire: u64,
    ) -> Result<Result<InboxId, Refusal>, Fault> {
        let Some(id) = self.group_for(lower, job_rank, wire)? else {
            let has_dropped = !context::is_shuffles(wire)
                && self.membership.drop_of(context::group_of(wire), self.membership.rank()).is_some();
            return Ok(Err(if has_dropped { Refusal::Dropped } else { Refusal::Closed }));
        };
        let group = &self.groups[id];
        let context =
            group.contexts().find(|&it| lower.inbound.context(it).wire == wire).expect("the wire was checked");
        let rank = group.members.rank_of(job_rank).expect("it is a member");
        Ok(Ok(self.add_inbox(lower, id, context, rank)))
    }

    /// Makes a member's inbox for an operation of this rank's, and dials the member.
    pub fn reach(&mut self, lower: &mut Lower<'_>, id: GroupId, context: ContextId, rank: usize) -> Result<InboxId> {
        let size = self.groups[id].members.len();
        match &lower.inbound.context(context).closed {
            Some(closed) => Err(closed.clone()),
            None if rank < size => Ok(self.add_inbox(lower, id, context, rank)),
            None => {
                let text = format!("rank {rank} is out of range: the group has ranks 0 to {}", size - 1);
                Err(self.groups[id].named(Error::new(ErrorKind::InvalidInput, text)))
            }
        }
    }

    fn add_inbox(&mut self, lower: &mut Lower<'_>, id: GroupId, context: ContextId, rank: usize) -> InboxId {
        let group = &self.groups[id];
        let job_rank = group.members.job_rank(rank);
        let ended = group.departure_error(job_rank).filter(|_| group.life != Life::Forming);
        let conn = match ended {
            Some(_) => self.membership.conn(lower.conns, job_rank),
            None => self.membership.connect(lower.conns, job_rank),
        };
        lower.inbound.add_inbox(lower.conns, (context, rank), conn, rank, ended)
    }

    /// Takes a frame about a group, or about the job's ranks.
    pub fn on_frame(&mut self, lower: &mut Lower<'_>, (conn, from): (ConnId, u32), frame: Frame) -> Result<(), Fault> {
        match frame {
            Frame::Ready => {
                self.membership.on_ready(from);
                let is_open = |group: &&Group| matches!(group.life, Life::Open | Life::Finishing | Life::Delivering);
                for group in self.groups.values().filter(is_open).filter(|it| it.members.rank_of(from).is_some()) {
                    lower.conns.post(conn, &Frame::Query { context: group.wire });
                }
            }
            Frame::Query { context } => {
                let group = self.group_for(lower, from, context)?;
                self.answer_query(lower.conns, conn, context, group);
            }
            Frame::Left { context, how, calls } => {
                lower.conns.post(conn, &Frame::LeftAck { context });
                if let Some(id) = self.group_for(lower, from, context)? {
                    self.on_left(lower, id, from, how, calls);
                }
            }
            Frame::LeftAck { context } => {
                if let Some(closing) = self.group_on_wire(context).and_then(|id| self.groups[id].closing.as_mut()) {
                    closing.on_ack(conn);
                    lower.conns.out().notices.push_back(Notice::Drained(conn, context));
                }
            }
            Frame::Halt { context, call, kind, rank, text } => {
                let error = Error::new(kind, text);
                if let Some(id) = self.group_for(lower, from, context)? {
                    self.halt(lower, id, call, rank.map_or(error.clone(), |rank| error.with_rank(rank as usize)));
                }
            }
            Frame::Note { context, .. } | Frame::Agree { context, .. } => {
                if let Some(id) = self.group_for(lower, from, context)? {
                    self.on_group_frame(lower, id, from, frame);
                }
            }
            Frame::Unmap { context } => lower.conns.out().notices.push_back(Notice::Unmap(conn, context)),
            Frame::Handover { stage, serial, seeks_keeper } => {
                let stays = (self.membership.stage(self.membership.rank()) as u8) < stage && self.present_in > 0;
                let keeps = |it: &mut Handover| it.keeps_for(&self.membership, from, stage);
                let kept = stays || (seeks_keeper && self.handover.as_mut().is_some_and(keeps));
                lower.conns.post(conn, &Frame::HandoverAck { serial, kept });
                lower.conns.out().notices.push_back(Notice::Handover);
            }
            Frame::HandoverAck { serial, kept } => {
                self.handover.iter_mut().for_each(|handover| handover.on_answer(from, serial, kept));
                lower.conns.out().notices.push_back(Notice::Handover);
            }
            notice => self.with_membership(lower, |membership, conns| membership.on_notice(conns, from, notice))?,
        }
        Ok(())
    }

    fn answer_query(&self, conns: &mut Connections, conn: ConnId, context: u64, group: Option<GroupId>) {
        let Some(group) = group.map(|id| &self.groups[id]) else {
            let dropped = self.membership.drop_of(context, self.membership.rank());
            let how = if dropped.is_some() { Leaving::Dropped } else { Leaving::Closed };
            return conns.post(conn, &Frame::Left { context, how, calls: dropped.unwrap_or(0) });
        };
        group.halt_frame().into_iter().chain(group.resignation()).for_each(|frame| conns.post(conn, &frame));
        if let Some(closing) = group.closing.as_ref().filter(|it| group.life != Life::Finishing && !it.waits_for(conn))
        {
            conns.post(conn, &closing.left_frame());
        }
    }

    pub(super) fn on_left(&mut self, lower: &mut Lower<'_>, id: GroupId, job_rank: u32, how: Leaving, calls: u64) {
        self.depart(lower, id, job_rank, Departure::Left(how));
        let group = &self.groups[id];
        match how {
            Leaving::Closed => {}
            // A forming group has no numbers for its ranks yet, and so no error. It is halted when it opens.
            Leaving::Dropped if group.life == Life::Forming => {}
            Leaving::Dropped => self.halt(lower, id, calls, group.explain(job_rank, &Departure::Left(how))),
            Leaving::GaveUp => {
                let rank = group.members.rank_of(job_rank).expect("it is a member");
                for context in group.contexts() {
                    let inbox = lower.inbound.context(context).inbox(rank);
                    inbox.into_iter().for_each(|inbox| lower.inbound.cut_short(lower.conns, inbox, true));
                }
            }
        }
    }

    /// Takes a note, or a step of an agreement.
    fn on_group_frame(&mut self, lower: &mut Lower<'_>, id: GroupId, job_rank: u32, frame: Frame) {
        let group = &mut self.groups[id];
        let Some(from) = group.members.rank_of(job_rank) else { return };
        match (group.life, &group.role, frame) {
            (Life::Forming, _, frame) => group.early_frames.push((job_rank, frame)),
            (Life::Open, &Role::Shuffles { parent, .. }, Frame::Note { words, body, .. }) => {
                lower.conns.out().events.push_back((parent, Event::Note { from, words, body }));
            }
            (Life::Open | Life::Finishing, Role::Main { .. }, Frame::Agree { ballot, number, votes, absent, .. }) => {
                let step = Step { ballot, number, votes, absent: Absentees::decode(&absent, group.members.len()) };
                group.agreements().consensus.handle_step(from, step);
                lower.conns.out().notices.push_back(Notice::Agreement(id));
            }
            _ => {}
        }
    }
}
