//! The engine under test, with what a worker does around it: links, time, and the end.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

use super::link::{Drain, Fetch, MAX_MESSAGE_BYTES, ZEROS};
use super::user::User;
use crate::collectives::{Layout, Member, Runner};
use crate::proto::wire::{Frame, Version};
use crate::proto::{Agreement, ConnId, Deferred, Engine, GroupId, Limits, LinkAction};
use crate::{Error, ErrorKind};

const LIMIT: u64 = MAX_MESSAGE_BYTES as u64;
const JOB_SIZE: usize = 4;

/// The victim's place in its job. Small as that is, its shuffles end with notes, as those of a large one do.
static MEMBER: LazyLock<Member> = LazyLock::new(|| {
    let member = Member::new(0, Layout::new([0; JOB_SIZE], false));
    let mut tuning = Box::new(*member.tuning);
    tuning.marker_ranks = 1;
    Member { tuning: Box::leak(tuning), ..member }
});

/// Who is at the other ends of a victim's connections, of which it starts with two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtherEnds {
    Peers(Version),
    /// Ranks 1 and 2 of four. The victim is rank 0, and has no link to rank 3 yet.
    Ranks,
}

impl OtherEnds {
    pub const ALL: [OtherEnds; 3] = [OtherEnds::Peers(Version::V1), OtherEnds::Peers(Version::V2), OtherEnds::Ranks];
}

#[derive(Debug)]
pub struct Victim {
    pub engine: Engine,
    pub runner: Runner,
    pub link: Drain,
    pub ends: OtherEnds,
    /// The connection that steps apply to, and the others.
    pub conn: ConnId,
    idle_conns: VecDeque<ConnId>,
    /// The job's group, among ranks.
    pub world: Option<GroupId>,
    pub user: User,
    hung_up: Vec<ConnId>,
    now: Duration,
}

impl Victim {
    pub fn new(ends: OtherEnds, budget_bytes: usize) -> Victim {
        let (close_timeout, news_patience) = (Duration::from_secs(3), Duration::from_secs(1));
        let mut engine =
            Engine::new(Limits { eager_bytes: 1000, budget_bytes, close_timeout, news_patience, heartbeat: None });
        let (mut runner, mut link) = (Runner::default(), Drain::default());
        let ([conn, idle_conn], world) = match ends {
            OtherEnds::Peers(version) => ([(); 2].map(|()| add_peer(&mut engine, version)), None),
            OtherEnds::Ranks => {
                let (world, own) = engine.start_job(0, JOB_SIZE, LIMIT).unwrap();
                runner.open(&engine, world, MEMBER.clone());
                link.loopback = Some((own, Vec::new()));
                ([1, 2].map(|rank| engine.attach_rank(rank, LIMIT).unwrap()), Some(world))
            }
        };
        let (user, hung_up, now) = Default::default();
        Victim { engine, runner, link, ends, conn, idle_conns: [idle_conn].into(), world, user, hung_up, now }
    }

    pub fn switch_connection(&mut self) {
        self.idle_conns.push_back(self.conn);
        self.conn = self.idle_conns.pop_front().unwrap();
    }

    /// The other end sends `frame`, without the message bytes that follow it.
    pub fn hear(&mut self, frame: &Frame) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.engine.handle_bytes(self.conn, &bytes);
    }

    /// Whether the engine had ended the connection by the last [`Victim::serve`].
    pub fn is_cut_off(&self) -> bool {
        self.hung_up.contains(&self.conn)
    }

    /// Does what the engine has left for its caller, short of writing.
    pub fn serve(&mut self) {
        self.runner.drain(&mut self.engine, &mut self.link);
        self.runner.deferred.clear();
        let output = self.engine.output_mut();
        output.deferred.drain(..).for_each(Deferred::run);
        for action in output.actions.drain(..) {
            if let LinkAction::HangUp(conn) = action {
                self.link.hang_up(conn);
                self.hung_up.push(conn);
            }
        }
    }

    /// Gives every connection a turn to write.
    pub fn transmit(&mut self) {
        self.engine.handle_room(&mut self.link, self.conn);
        self.serve();
        self.engine.transmit(&mut self.link);
        self.serve();
        if let Some((own, written)) = &mut self.link.loopback {
            self.engine.handle_bytes(*own, &std::mem::take(written));
        }
        self.serve();
    }

    /// Ends the latest read, with its bytes or without.
    pub fn end_fetch(&mut self, succeeds: bool) {
        if let Some(Fetch { conn, id, len, mut storage }) = self.link.fetching.pop() {
            storage.extend(&ZEROS[..if succeeds { len } else { 0 }]);
            self.engine.handle_fetched(conn, id, storage);
        }
    }

    pub fn pass_time(&mut self, time: Duration) {
        self.now += time;
        self.engine.handle_time(&mut self.link, self.now);
        self.serve();
    }

    /// Drops the current peer for a new one. Among ranks, the last one connects, or turns out not to listen.
    pub fn change_membership(&mut self, connects: bool) {
        let OtherEnds::Peers(version) = self.ends else {
            return match connects {
                true => self.idle_conns.extend(self.engine.attach_rank(JOB_SIZE - 1, LIMIT)),
                false => self.engine.rank_refused(JOB_SIZE - 1, Error::new(ErrorKind::PeerLost, "nobody listens")),
            };
        };
        self.end_operations();
        self.release();
        self.serve();
        self.conn = add_peer(&mut self.engine, version);
        self.hung_up.retain(|&conn| conn != self.conn);
    }

    fn release(&mut self) {
        let endpoint = self.endpoint();
        self.engine.release(&mut self.link, endpoint);
    }

    /// Whatever has happened, all can be ended and freed.
    pub fn shut_down(mut self) {
        for _ in 0..=self.idle_conns.len() {
            self.switch_connection();
            self.engine.handle_link_end(self.conn, "it hung up");
            self.serve();
        }
        self.end_operations();
        self.release();
        self.serve();
        if self.world.is_some() {
            self.engine.rank_unreachable(JOB_SIZE - 1, Error::new(ErrorKind::PeerLost, "it does not answer"));
        } else {
            self.switch_connection();
            self.release();
        }
        // The longest wait is that of former peers' messages for a receive: two periods of 30 seconds.
        for _ in 0..8 {
            self.serve();
            self.transmit();
            self.pass_time(Duration::from_secs(20));
        }
        self.engine.audit(self.user.overdraft_bytes);
        #[cfg(test)]
        assert_eq!(self.engine.census(), [0; 5]);
        let is_idle = self.engine.next_deadline().is_none() && self.engine.unfinished().is_empty();
        assert!(is_idle && !self.engine.has_operations(), "something is left: {:?}", self.engine);
    }
}

fn add_peer(engine: &mut Engine, version: Version) -> ConnId {
    engine.add_peer(String::new(), Agreement { version, max_message_bytes: LIMIT })
}
