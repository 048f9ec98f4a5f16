//! What a survivor shows when it rejoins its job, so that no process from an earlier generation gets in.

use crate::{
    Error, ErrorKind,
    setup::{codec::wire, mesh::JobId},
};

/// All who have agreed on a rejoin hold the same. Where tickets differ, the greatest is valid: that of the latest
/// generation, and after a partition that of the larger side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    /// The one that is to be made.
    pub generation: u64,
    survivors: u32,
    /// Of the job and its absent ranks.
    digest: [u8; 32],
}
wire!(struct Ticket { generation, survivors, digest });

impl Ticket {
    pub fn new(job: &JobId, generation: u64, size: usize, absent: &[usize]) -> Ticket {
        let mut digest = blake3::Hasher::new_keyed(job);
        absent.iter().for_each(|&rank| _ = digest.update(&(rank as u64).to_le_bytes()));
        Ticket { generation, survivors: (size - absent.len()) as u32, digest: digest.finalize().into() }
    }

    /// The least ticket of its generation.
    pub fn least(self) -> Ticket {
        Ticket { survivors: 0, digest: [0; 32], ..self }
    }

    /// The error for its holder, once a greater ticket has been shown.
    pub fn shut_out(&self, rank: usize) -> Error {
        let text = format!(
            "rank {rank} of generation {} cannot rejoin: the job has gone on without this process; start it anew",
            self.generation.saturating_sub(1)
        );
        Error::new(ErrorKind::Denied, text).with_rank(rank)
    }
}

/// What a process knows about the kind of join that it takes part in. It learns more from the others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Occasion {
    /// Whether ranks that die are expected to be restarted, so that a death only makes the join begin again.
    pub expects_restarts: bool,
    /// The greatest ticket that it has seen.
    pub valid: Option<Ticket>,
}

impl Occasion {
    pub fn begins_again_after(&self, failure: &Error) -> bool {
        self.expects_restarts && failure.kind() == ErrorKind::PeerLost
    }
}
