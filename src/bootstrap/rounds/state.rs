//! Rank 0's record of a bootstrap. It does no I/O.

use super::{Identity, Message, Reply, Round, lost};
use crate::{
    Error, ErrorKind,
    bootstrap::{address::secret_advice, ticket::Occasion},
};

/// From where the root can be reached.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Network,
    ThisMachine,
    /// Its address is one that other machines could use, but without a secret it listens on loopback.
    ThisMachineForLackOfSecret,
}

pub(super) struct RootState {
    /// The process that holds each rank.
    holders: Vec<Option<u64>>,
    /// Whether the root keeps that process's connection, and so would see it die.
    pub is_connected: Vec<bool>,
    pub occasion: Occasion,
    /// A rank that has come in with the ticket that is valid so far.
    survivor: Option<usize>,
    /// Whether a greater ticket has come after a smaller one had got in.
    has_evicted: bool,
    /// Each rank's part in the current round.
    parts: Vec<Option<Vec<u8>>>,
    parts_missing: usize,
    /// One for each finished round.
    results: Vec<Vec<u8>>,
    pub failure: Option<Error>,
    /// Which ranks have had their final reply, or have gone.
    released: Vec<bool>,
    unreleased: usize,
    /// How many ranks have not turned up.
    absent: usize,
    /// Why a connection was last turned away, which may explain a missing rank.
    pub last_refusal: Option<String>,
    reach: Reach,
}

impl RootState {
    pub fn new(size: usize, reach: Reach, occasion: Occasion) -> RootState {
        RootState {
            holders: vec![None; size],
            is_connected: vec![false; size],
            occasion,
            survivor: None,
            has_evicted: false,
            parts: vec![None; size],
            parts_missing: size,
            results: Vec::new(),
            failure: None,
            released: vec![false; size],
            unreleased: size,
            absent: size,
            last_refusal: None,
            reach,
        }
    }

    /// Changes only when something happens that a waiter may be waiting for.
    pub fn progress(&self) -> impl PartialEq + use<> {
        (self.results.len(), self.failure.is_some(), self.all_released(), self.all_present_released(), self.occasion)
    }

    /// What the next attempt starts from. The survivors may agree anew before it, and be fewer. So their ticket stays the
    /// valid one only if this attempt has failed in order to be rid of a smaller one.
    pub fn next_occasion(&self) -> Occasion {
        let valid = self.occasion.valid.map(|ticket| if self.has_evicted { ticket } else { ticket.least() });
        Occasion { valid, ..self.occasion }
    }

    /// Records a message. `Err` is the reply for a sender that does not belong to this job.
    pub fn record(&mut self, identity: Identity, message: Message) -> Result<(), Reply> {
        let (rank, size) = (identity.rank as usize, self.holders.len());
        let holder = self.holders.get(rank).copied().flatten();
        if identity.size as usize == size && rank < size && holder != Some(identity.process) && !self.is_complete() {
            self.admit(identity, &message)?;
        }
        if identity.size as usize != size || rank >= size || holder.is_some_and(|holder| holder != identity.process) {
            return Err(self.refuse(identity));
        }
        self.absent -= usize::from(self.holders[rank].replace(identity.process).is_none());
        match message {
            Message::Part((round, part)) if round as usize == self.results.len() => self.add_part(rank, round, part),
            Message::Part(_) => {}
            // A restarted process may have begun to wait long before the survivors, and can be restarted once more.
            Message::GiveUp if identity.ticket.is_none() && self.occasion.valid.is_some() => {
                self.fail(lost(rank, self.timed_out(rank)));
            }
            Message::GiveUp => self.fail(self.timed_out(rank)),
            Message::Fail(error) if rank == 0 => self.fail(error),
            Message::Fail(error) => {
                let passed_on = Error::new(error.kind(), format!("rank {rank} cannot join: {error}"));
                self.fail(passed_on.with_rank(error.rank().unwrap_or(rank)));
            }
        }
        Ok(())
    }

    /// Checks a newcomer to a join that may be a rejoin, or may have begun again.
    fn admit(&mut self, identity: Identity, message: &Message) -> Result<(), Reply> {
        let rank = identity.rank as usize;
        // A join that is under way without restarts stays so, since its ranks can no longer all be told.
        if !self.occasion.expects_restarts && !self.results.is_empty() {
            return if identity.expects_restarts { Err(Reply::Over) } else { Ok(()) };
        }
        self.occasion.expects_restarts |= identity.expects_restarts;
        if !self.occasion.expects_restarts {
            return Ok(());
        }
        let is_from_earlier_attempt = match message {
            Message::Part((round, _)) => *round != Round::Places,
            Message::Fail(error) => error.kind() == ErrorKind::PeerLost,
            Message::GiveUp => false,
        };
        if is_from_earlier_attempt {
            return Err(Reply::Failed(lost(0, "it has begun again")));
        }
        match identity.ticket {
            Some(ticket) if Some(ticket) < self.occasion.valid => return Err(Reply::Failed(ticket.shut_out(rank))),
            Some(ticket) => {
                let outdated = self.survivor.replace(rank).filter(|_| self.occasion.valid != Some(ticket));
                self.has_evicted |= outdated.is_some();
                outdated.into_iter().for_each(|it| self.fail(lost(it, "the job has gone on without its process")));
                self.occasion.valid = Some(ticket);
            }
            None => {}
        }
        if self.holders[rank].is_none() {
            return Ok(());
        }
        // The rank's last process has probably died. If its connection will show that, the newcomer can wait.
        if !self.is_connected[rank] {
            self.fail(lost(rank, "another process has come in its place"));
        }
        self.last_refusal = Some(format!("a second process that claims rank {rank}"));
        Err(Reply::Over)
    }

    fn refuse(&mut self, identity: Identity) -> Reply {
        let (Identity { rank, size: theirs, .. }, ours) = (identity, self.holders.len());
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
            match crate::bootstrap::conclude(round, parts, self.reach != Reach::Network, self.occasion) {
                Ok(result) => self.results.push(result),
                Err(error) => self.fail(error),
            }
        }
    }

    /// Fails the bootstrap, unless it has ended already.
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

    pub fn release(&mut self, rank: usize) {
        self.unreleased -= usize::from(!std::mem::replace(&mut self.released[rank], true));
    }

    pub fn all_released(&self) -> bool {
        self.unreleased == 0
    }

    pub fn all_present_released(&self) -> bool {
        self.unreleased <= self.absent
    }

    fn timed_out(&self, timed_out_rank: usize) -> Error {
        let missing: Vec<_> = (0..self.parts.len()).filter(|&rank| self.parts[rank].is_none()).collect();
        let what = if self.results.is_empty() { "never turned up" } else { "did not finish joining" };
        let mut text = format!("{} {what} within rank {timed_out_rank}'s TAGWIRE_JOIN_TIMEOUT", list(&missing));
        const NOT_STARTED: &str = "; a missing rank has ended, is stopped, or has not called tagwire::init yet";
        text += &match (&self.last_refusal, self.reach) {
            _ if !self.results.is_empty() => String::new(),
            (Some(refusal), _) => format!("; rank 0 turned a connection away from {refusal}"),
            (None, Reach::ThisMachine) => NOT_STARTED.into(),
            (None, Reach::Network) => format!("{NOT_STARTED}, unless its own error says that it cannot reach rank 0"),
            (None, Reach::ThisMachineForLackOfSecret) => {
                format!("{NOT_STARTED}, unless it is on another machine: {}", secret_advice())
            }
        };
        Error::new(ErrorKind::TimedOut, text).with_rank(missing.first().copied().unwrap_or(timed_out_rank))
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

    fn submit(state: &mut RootState, rank: u32, process: u64) -> Result<(), Reply> {
        let identity = Identity {
            rank,
            size: state.holders.len() as u32,
            process,
            job: None,
            expects_restarts: false,
            ticket: None,
        };
        state.record(identity, Message::Part((Round::Places, vec![0; 16])))
    }

    #[test]
    fn rank_that_reconnects_counts_once() {
        let mut state = RootState::new(2, Reach::ThisMachine, Occasion::default());
        (0..3).for_each(|_| submit(&mut state, 1, 7).unwrap());
        assert!(state.outcome(Round::Places).is_none());
        submit(&mut state, 0, 8).unwrap();
        assert!(matches!(state.outcome(Round::Places), Some(Ok(_))));
    }

    #[test]
    fn latecomer_with_a_taken_rank_fails_alone() {
        let mut state = RootState::new(2, Reach::ThisMachine, Occasion::default());
        (0..2).for_each(|rank| submit(&mut state, rank, 7).unwrap());
        assert!(matches!(submit(&mut state, 1, 8), Err(Reply::Failed(_))));
        assert!(state.failure.is_none());
    }

    fn rejoin(state: &mut RootState, rank: u32, generation: u64, absent: &[usize]) -> Result<(), Reply> {
        let ticket = Some(crate::bootstrap::ticket::Ticket::new(&[0; 32], generation, 3, absent));
        let identity = Identity { rank, size: 3, process: generation, job: None, expects_restarts: true, ticket };
        state.record(identity, Message::Part((Round::Places, vec![0; 16])))
    }

    #[test]
    fn survivors_that_have_agreed_anew_and_are_fewer_get_in() {
        let mut state = RootState::new(3, Reach::ThisMachine, Occasion::default());
        rejoin(&mut state, 1, 2, &[0]).unwrap();
        state.fail(lost(1, "it hung up"));
        let mut state = RootState::new(3, Reach::ThisMachine, state.next_occasion());
        assert!(matches!(rejoin(&mut state, 2, 1, &[]), Err(Reply::Failed(_))));
        rejoin(&mut state, 1, 2, &[0, 2]).unwrap();
        assert!(state.failure.is_none());
    }

    #[test]
    fn timeout_of_a_restarted_process_only_makes_the_survivors_begin_again() {
        let mut state = RootState::new(3, Reach::ThisMachine, Occasion::default());
        rejoin(&mut state, 0, 1, &[1, 2]).unwrap();
        let restarted = Identity { rank: 1, size: 3, process: 9, job: None, expects_restarts: true, ticket: None };
        state.record(restarted, Message::GiveUp).unwrap();
        assert!(state.occasion.begins_again_after(state.failure.as_ref().unwrap()));
    }

    #[test]
    fn earlier_generation_or_smaller_side_never_gets_in_whoever_comes_first() {
        for (generation, absent) in [(1, &[][..]), (2, &[0, 1])] {
            let mut state = RootState::new(3, Reach::ThisMachine, Occasion::default());
            rejoin(&mut state, 2, generation, absent).unwrap();
            rejoin(&mut state, 1, 2, &[2]).unwrap();
            assert!(state.occasion.begins_again_after(state.failure.as_ref().unwrap()));

            let mut state = RootState::new(3, Reach::ThisMachine, state.next_occasion());
            let reply = rejoin(&mut state, 2, generation, absent);
            assert!(matches!(reply, Err(Reply::Failed(error)) if error.kind() == ErrorKind::Denied));
            assert!(state.failure.is_none() && state.holders[2].is_none());
        }
    }

    #[test]
    fn missing_ranks_are_listed_in_runs_and_the_list_is_bounded() {
        assert_eq!(list(&[3]), "rank 3");
        assert_eq!(list(&[1, 2, 5, 6, 7, 8, 9]), "ranks 1, 2, 5-9");
        assert!(list(&(0..10_000).step_by(2).collect::<Vec<_>>()).ends_with("96, 98, ... (5000 in all)"));
    }
}
