//! From a launcher's environment to a running job.
//!
//! A launcher supplies a rank, a size and a way to find rank 0 (`launcher`; for PMI and PMIx, `store`). Whatever
//! the launcher, all ranks then connect to rank 0, the root, and go through three rounds (`rounds`):
//!
//! 1. Each rank says where it is, and learns whether the job spans machines. Only then does it listen.
//! 2. Each rank says where it listens, and gets the directory.
//! 3. Each rank reports that its standing connections are up.
//!
//! A failure in any round reaches every rank, with its cause. A process that was started as one of several joins or
//! fails; it never goes on alone. A rejoin is the same bootstrap once more, on new workers (`join`, `ticket`).

mod address;
mod ancestors;
mod deadline;
mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod identify;
mod join;
mod launcher;
mod orphan;
mod pmi;
mod pmix;
mod rank_mark;
mod rounds;
mod store;
pub mod supervisor;
mod ticket;

use std::{collections::BTreeSet, sync::Arc};

use futures::future::try_join_all;

pub(crate) use self::join::{Join, Seat};
use self::{
    rounds::{Bootstrap, Round},
    ticket::Occasion,
};
use crate::{
    Error, ErrorKind, Result,
    collectives::Member,
    config::Secret,
    proto::GroupId,
    reactor::Reactor,
    setup::{
        codec::{Wire, malformed, wire},
        directory::{Directory, RankAddress},
        mesh::{JobId, Mesh, MeshSpec},
        network::{Network, Place},
        socket::Socket,
    },
};

/// The result of the first round.
#[derive(Clone, Copy, Default)]
struct Plan {
    job: JobId,
    one_machine: bool,
    generation: u64,
}
wire!(struct Plan { job, one_machine, generation });

/// `own` turns the job's own group into a handle as soon as there is one, so that a later failure, which drops the
/// handle, shows to the other ranks as a loss.
async fn run_rounds<G>(
    bootstrap: &mut Bootstrap,
    reactor: &Arc<Reactor>,
    network: Network,
    own: impl FnOnce(GroupId) -> G,
) -> Result<(G, Plan)> {
    let (rank, size, place) = (bootstrap.rank, bootstrap.size, network.place());
    let plan @ Plan { job, one_machine, .. } = bootstrap.exchange(Round::Places, &place).await?;
    if !one_machine && reactor.config().encryption.is_some() && reactor.config().secret.is_none() {
        let text = "an encrypted job on several machines needs the same random TAGWIRE_SECRET in every rank, since one \
                    that the launcher spreads may cross the network in clear text";
        return Err(Error::new(ErrorKind::Config, text));
    }

    let cannot_listen = |error| Error::io(format_args!("rank {rank} cannot listen for the other ranks"), error);
    let bound = if one_machine { network.open_to_this_machine()? } else { network.open_to_others(None)? };
    let listeners = bound.listeners.into_iter().map(Socket::new).collect::<Result<_, _>>().map_err(cannot_listen)?;
    let address = RankAddress { place, addresses: bound.addresses, port: bound.port };
    let directory: Directory = bootstrap.exchange(Round::Addresses, &address).await?;
    if directory.size() != size {
        return Err(malformed());
    }

    // Without a secret, the job's id has crossed only Unix sockets between one user's processes, and can serve as one.
    let secret = bootstrap.secret.clone().unwrap_or(Secret::from_key(job));
    let member = Member::new(rank, directory.layout());
    let (mesh, world_id) = Mesh::start(reactor.clone(), MeshSpec { rank, job, secret, directory, network }, listeners)?;
    reactor.lock()?.open_world(world_id, member);
    let group = own(world_id);
    bootstrap.during(try_join_all(standing_dials(rank, size).map(|other| mesh.clone().connect(other)))).await?;
    bootstrap.exchange::<()>(Round::Ready, &()).await?;
    Ok((group, plan))
}

/// What rank 0 makes of all ranks' parts in a round.
fn conclude(round: Round, parts: Vec<Vec<u8>>, over_loopback: bool, occasion: Occasion) -> Result<Vec<u8>> {
    let parts = parts.iter().map(Vec::as_slice);
    Ok(match round {
        Round::Places => {
            let places = parts.map(Place::decode).collect::<Result<BTreeSet<_>>>()?;
            let generation = occasion.valid.map_or(0, |ticket| ticket.generation);
            Plan { job: crate::setup::random()?, one_machine: over_loopback || places.len() == 1, generation }.encode()
        }
        Round::Addresses => parts.map(RankAddress::decode).collect::<Result<Directory>>()?.encode(),
        Round::Ready => Vec::new(),
    })
}

/// The ranks that `rank` connects to while joining: those at distances 1, 2, 4 and so on. These few connections carry
/// a failure notice to every rank in a logarithmic number of steps. A pair that is that far apart in both directions
/// is left to its lower rank.
fn standing_dials(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let distances = (0..usize::BITS).map(|exponent| 1 << exponent).take_while(move |&distance| distance < size);
    distances.filter_map(move |distance| {
        let other = (rank + distance) % size;
        (rank < other || !(size - distance).is_power_of_two()).then_some(other)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_at_a_power_of_two_is_dialled_exactly_once() {
        for size in 1..70_usize {
            let pair = |a: usize, b: usize| (a.min(b), a.max(b));
            let dials = (0..size).flat_map(|rank| standing_dials(rank, size).map(move |other| pair(rank, other)));
            let mut dials: Vec<_> = dials.collect();
            dials.sort_unstable();
            let all = (0..size).flat_map(|a| (a + 1..size).map(move |b| (a, b)));
            let wanted = all.filter(|(a, b)| (b - a).is_power_of_two() || (size - (b - a)).is_power_of_two());
            assert_eq!(dials, wanted.collect::<Vec<_>>(), "{size} ranks");
        }
    }
}
