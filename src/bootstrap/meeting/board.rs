//! Rank 0's record of a meeting. It does no I/O.

use super::{Badge, Call, Reply, Round};
use crate::{Error, ErrorKind, bootstrap::root::MAKE_A_SECRET};

pub(super) struct Board {
    /// The process that holds each rank.
    holders: Vec<Option<u64>>,
    /// Each rank's part in the current round.
    parts: Vec<Option<Vec<u8>>>,
    parts_missing: usize,
    /// One for each finished round.
    results: Vec<Vec<u8>>,
    pub failure: Option<Error>,
    /// Which ranks need hear no more.
    dismissed: Vec<bool>,
    still_to_dismiss: usize,
    /// Why a visitor was last turned away, which may explain a missing rank.
    pub last_refusal: Option<String>,
    /// Whether only this machine can reach the meeting.
    over_loopback: bool,
    has_secret: bool,
}

impl Board {
    pub fn new(size: usize, over_loopback: bool, has_secret: bool) -> Board {
        Board {
            holders: vec![None; size],
            parts: vec![None; size],
            parts_missing: size,
            results: Vec::new(),
            failure: None,
            dismissed: vec![false; size],
            still_to_dismiss: size,
            last_refusal: None,
            over_loopback,
            has_secret,
        }
    }

    /// Changes only when something happens that a waiter may be waiting for.
    pub fn progress(&self) -> impl PartialEq + use<> {
        (self.results.len(), self.failure.is_some(), self.all_dismissed())
    }

    /// Records a call. A caller that has no place here gets its reply at once.
    pub fn hear(&mut self, badge: Badge, call: Call) -> Result<(), Reply> {
        let (rank, size) = (badge.rank as usize, self.holders.len());
        let holder = self.holders.get(rank).copied().flatten();
        if badge.size as usize != size || rank >= size || holder.is_some_and(|holder| holder != badge.process) {
            return Err(self.turn_away(badge));
        }
        self.holders[rank] = Some(badge.process);
        match call {
            Call::Part((round, part)) if round as usize == self.results.len() => self.add_part(rank, round, part),
            Call::Part(_) => {}
            Call::GiveUp => self.fail(self.timed_out(rank)),
            Call::Fail(error) if rank == 0 => self.fail(error),
            Call::Fail(error) => {
                let passed_on = Error::new(error.kind(), format!("rank {rank} cannot join: {error}"));
                self.fail(passed_on.with_rank(error.rank().unwrap_or(rank)));
            }
        }
        Ok(())
    }

    fn turn_away(&mut self, badge: Badge) -> Reply {
        let (Badge { rank, size: theirs, .. }, ours) = (badge, self.holders.len());
        let text = match theirs as usize == ours {
            _ if self.is_complete() => return Reply::Over,
            true => format!("two processes claim rank {rank}; give each its own rank, and each job its own root"),
            false => format!("rank {rank} was started with a job size of {theirs}, and rank 0 with {ours}"),
        };
        let error = Error::new(ErrorKind::Config, text).with_rank(rank as usize);
        // Once every rank has turned up, the job is sound and only the latecomer is wrong.
        if self.results.is_empty() {
            self.fail(error.clone());
        }
        Reply::Failed(error)
    }

    fn add_part(&mut self, rank: usize, round: Round, part: Vec<u8>) {
        self.parts_missing -= usize::from(self.parts[rank].replace(part).is_none());
        if self.parts_missing == 0 && self.failure.is_none() {
            self.parts_missing = self.parts.len();
            let parts = self.parts.iter_mut().filter_map(Option::take).collect();
            match crate::bootstrap::conclude(round, parts, self.over_loopback) {
                Ok(result) => self.results.push(result),
                Err(error) => self.fail(error),
            }
        }
    }

    /// Fails the meeting, unless it has ended already.
    pub fn fail(&mut self, error: Error) {
        if !self.is_complete() {
            self.failure.get_or_insert(error);
        }
    }

    fn is_complete(&self) -> bool {
        self.results.len() > Round::Ready as usize
    }

    /// How `round` ended, if it has.
    pub fn outcome(&self, round: Round) -> Option<Result<&Vec<u8>, &Error>> {
        self.failure.as_ref().map(Err).or(self.results.get(round as usize).map(Ok))
    }

    pub fn dismiss(&mut self, rank: usize) {
        self.still_to_dismiss -= usize::from(!std::mem::replace(&mut self.dismissed[rank], true));
    }

    pub fn all_dismissed(&self) -> bool {
        self.still_to_dismiss == 0
    }

    fn timed_out(&self, impatient: usize) -> Error {
        let missing: Vec<_> = (0..self.parts.len()).filter(|&rank| self.parts[rank].is_none()).collect();
        let what = if self.results.is_empty() { "never turned up" } else { "did not finish joining" };
        let mut text = format!("{} {what} within rank {impatient}'s TAGWIRE_JOIN_TIMEOUT", list(&missing));
        if self.results.is_empty() {
            if let Some(refusal) = &self.last_refusal {
                text += &format!("; rank 0 turned a connection away from {refusal}");
            } else if !self.has_secret {
                text += &format!("; note that {MAKE_A_SECRET}");
            }
        }
        Error::new(ErrorKind::TimedOut, text).with_rank(missing.first().copied().unwrap_or(impatient))
    }
}

/// Reads "rank 3", or "ranks 1, 2, 5-9".
fn list(ranks: &[usize]) -> String {
    const MOST_RUNS: usize = 50;
    let runs: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).collect();
    let mut shown: Vec<_> = (runs.iter().take(MOST_RUNS))
        .map(|run| match run {
            [first, _, _, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
        })
        .collect();
    shown.extend((runs.len() > MOST_RUNS).then(|| format!("... ({} in all)", ranks.len())));
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, shown.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hand_in(board: &mut Board, rank: u32, process: u64) -> Result<(), Reply> {
        let badge = Badge { rank, size: board.holders.len() as u32, process };
        board.hear(badge, Call::Part((Round::Places, vec![0; 16])))
    }

    #[test]
    fn rank_that_calls_again_counts_once() {
        let mut board = Board::new(2, true, true);
        (0..3).for_each(|_| hand_in(&mut board, 1, 7).unwrap());
        assert!(board.outcome(Round::Places).is_none());
        hand_in(&mut board, 0, 8).unwrap();
        assert!(matches!(board.outcome(Round::Places), Some(Ok(_))));
    }

    #[test]
    fn latecomer_with_a_taken_rank_fails_alone() {
        let mut board = Board::new(2, true, true);
        (0..2).for_each(|rank| hand_in(&mut board, rank, 7).unwrap());
        assert!(matches!(hand_in(&mut board, 1, 8), Err(Reply::Failed(_))));
        assert!(board.failure.is_none());
    }

    #[test]
    fn missing_ranks_are_listed_in_runs_and_the_list_is_bounded() {
        assert_eq!(list(&[3]), "rank 3");
        assert_eq!(list(&[1, 2, 5, 6, 7, 8, 9]), "ranks 1, 2, 5-9");
        assert!(list(&(0..10_000).step_by(2).collect::<Vec<_>>()).ends_with("96, 98, ... (5000 in all)"));
    }
}
