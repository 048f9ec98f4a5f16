//! Before a rank's process may end, the leave records that it holds must be with a rank that will pass them on.
//!
//! Otherwise a rank that stays could not tell those that left from those that died. A *keeper* is a rank that has not
//! reached the same stage of leaving, or one that has, but has a lower number and is still looking for a keeper itself.
//! So when all leave at once the records flow towards rank 0, and never in a circle. No keeper is needed if every rank
//! that stays is a neighbour.

use std::collections::BTreeSet;
use std::time::Duration;

use super::membership::{Membership, Standing};
use super::records::Stage;
use crate::proto::connection::Connections;
use crate::proto::link::Links;
use crate::proto::output::Notice;
use crate::proto::timers::Timer;
use crate::proto::wire::Frame;

const FIRST_CHECK: Duration = Duration::from_millis(1);
/// A neighbour that has not answered in this time is stopped or busy, and will find the records when it goes on.
const ANSWER_PATIENCE: Duration = Duration::from_millis(200);
/// A close does not wait longer for the sake of other ranks' records.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Handover {
    stage: Stage,
    /// Tells the answers to this round of asking from those to earlier ones.
    serial: u64,
    /// What the membership knew when the round began. `None` calls for a new round.
    knowledge: Option<u64>,
    unanswered: BTreeSet<u32>,
    /// The neighbours whose links may not have delivered what they were told.
    unconfirmed: BTreeSet<u32>,
    /// Neighbours that are leaving too, and are asked only if none that stays keeps the records.
    reserve: Vec<u32>,
    is_kept: bool,
    /// How far on the search for a keeper is, and the ranks that it has dialled.
    distance: usize,
    dialled: Vec<u32>,
    check_interval: Duration,
    /// When the hand-over began, and when it last stopped waiting for an answer.
    times: Option<(Duration, Duration)>,
}

impl Handover {
    /// Tells every neighbour that this rank has reached `stage`.
    pub fn start(conns: &mut Connections, membership: &mut Membership, stage: Stage) -> Handover {
        membership.advance_own_stage(stage);
        let (unanswered, unconfirmed, dialled) = Default::default();
        let mut handover = Handover {
            stage,
            serial: membership.tick(),
            knowledge: Some(membership.knowledge()),
            unanswered,
            unconfirmed,
            reserve: Vec::new(),
            is_kept: false,
            distance: 1,
            dialled,
            check_interval: FIRST_CHECK,
            times: None,
        };
        let neighbours: Vec<_> = membership.neighbours().map(|(rank, _)| rank).collect();
        neighbours.into_iter().for_each(|rank| handover.ask(conns, membership, rank));
        conns.out().timers.set(Timer::Handover, FIRST_CHECK);
        conns.out().notices.push_back(Notice::Handover);
        handover
    }

    fn stays(&self, membership: &Membership, rank: u32) -> bool {
        membership.stage(rank) < self.stage
    }

    /// The next rank that may be staying, and is no neighbour.
    fn next_stranger(&mut self, membership: &Membership) -> Option<u32> {
        while self.distance < membership.size() {
            let rank = membership.ahead(self.distance);
            if self.stays(membership, rank)
                && matches!(membership.standing(rank), Standing::Unknown | Standing::Dialing)
            {
                return Some(rank);
            }
            self.distance += 1;
        }
        None
    }

    fn needs_keeper(&mut self, membership: &Membership) -> bool {
        self.dialled.retain(|&rank| matches!(membership.standing(rank), Standing::Dialing));
        self.next_stranger(membership).is_some() || self.dialled.iter().any(|&rank| self.stays(membership, rank))
    }

    /// Gives a neighbour the records, and asks it to keep them.
    pub fn ask(&mut self, conns: &mut Connections, membership: &mut Membership, rank: u32) {
        let Some(conn) = membership.existing_conn(rank) else { return };
        membership.tell(conns, rank);
        let seeks_keeper = self.needs_keeper(membership);
        conns.post(conn, &Frame::Handover { stage: self.stage as u8, serial: self.serial, seeks_keeper });
        self.unanswered.insert(rank);
        self.unconfirmed.insert(rank);
    }

    /// Whether this rank, which is leaving too, keeps the records of `from`. It then has to hand them over in turn.
    pub fn keeps_for(&mut self, membership: &Membership, from: u32, stage: u8) -> bool {
        let keeps = self.stage as u8 == stage && membership.rank() < from;
        self.knowledge.take_if(|&mut known| keeps && known != membership.knowledge());
        keeps
    }

    pub fn on_answer(&mut self, from: u32, serial: u64, kept: bool) {
        if serial == self.serial {
            self.unanswered.remove(&from);
            self.unconfirmed.remove(&from);
            self.is_kept |= kept;
        }
    }

    /// Takes the next steps, and says whether the records are safe.
    pub fn advance(&mut self, conns: &mut Connections, membership: &mut Membership, links: &mut impl Links) -> bool {
        if self.knowledge.is_none() {
            (self.serial, self.knowledge, self.is_kept) = (membership.tick(), Some(membership.knowledge()), false);
            self.unanswered.clear();
            let may_keep = |&rank: &u32| rank < membership.rank() || self.stays(membership, rank);
            let candidates = membership.neighbours().map(|(rank, _)| rank).filter(may_keep);
            let (keepers, reserve): (Vec<_>, _) = candidates.partition(|&rank| self.stays(membership, rank));
            self.reserve = reserve;
            keepers.into_iter().for_each(|rank| self.ask(conns, membership, rank));
        }
        // One at a time, since this runs for every answer.
        let is_connected = |membership: &Membership, rank| matches!(membership.standing(rank), Standing::Connected);
        while let Some(&rank) = self.unconfirmed.first()
            && (!is_connected(membership, rank) || is_delivered(conns, membership, links, rank))
        {
            self.unconfirmed.pop_first();
        }
        if self.is_kept || !self.needs_keeper(membership) {
            return self.unconfirmed.is_empty();
        }
        while self.unanswered.first().is_some_and(|&rank| !is_connected(membership, rank)) {
            self.unanswered.pop_first();
        }
        if self.unanswered.is_empty() {
            self.reserve.retain(|&rank| is_connected(membership, rank));
            std::mem::take(&mut self.reserve).into_iter().for_each(|rank| self.ask(conns, membership, rank));
        }
        if self.unanswered.is_empty() && self.dialled.is_empty() {
            self.dial_next(conns, membership);
        }
        false
    }

    fn dial_next(&mut self, conns: &mut Connections, membership: &mut Membership) {
        if let Some(rank) = self.next_stranger(membership) {
            membership.connect(conns, rank);
            self.dialled.push(rank);
            self.distance += 1;
        }
    }

    /// The timer has expired. Says whether to give up.
    pub fn check(
        &mut self,
        conns: &mut Connections,
        membership: &mut Membership,
        links: &mut impl Links,
        now: Duration,
    ) -> bool {
        self.check_interval = (2 * self.check_interval).min(ANSWER_PATIENCE / 2);
        conns.out().timers.set(Timer::Handover, self.check_interval);
        let (began, impatient) = *self.times.get_or_insert((now, now));
        if now - impatient >= ANSWER_PATIENCE && !self.is_kept {
            self.times = Some((began, now));
            let silent = self.unanswered.iter().filter(|&&rank| membership.stage(rank) < self.stage);
            self.is_kept = silent.copied().any(|rank| {
                matches!(membership.standing(rank), Standing::Connected) && is_delivered(conns, membership, links, rank)
            });
            if !self.is_kept {
                self.dial_next(conns, membership);
            }
        }
        now - began >= PATIENCE
    }
}

fn is_delivered(conns: &mut Connections, membership: &Membership, links: &mut impl Links, rank: u32) -> bool {
    membership.existing_conn(rank).is_none_or(|conn| conns.undelivered(links, conn) == 0)
}
