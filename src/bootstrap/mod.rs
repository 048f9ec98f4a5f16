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
//! fails; it never goes on alone.

mod address;
mod ancestors;
mod deadline;
mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod launcher;
mod orphan;
mod pmi;
mod pmix;
mod rank_mark;
mod rounds;
mod store;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::try_join_all;
use rustix::process::Pid;

use self::{
    address::JobSpec,
    ancestors::Ancestor,
    deadline::Deadline,
    launcher::{Environment, Launch, Origin},
    rank_mark::RankMark,
    rounds::{Bootstrap, Round},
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

/// How long a program that a rank has started waits for the other ranks to start theirs.
const CHILD_JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The result of the first round.
struct Plan {
    job: JobId,
    one_machine: bool,
}
wire!(struct Plan { job, one_machine });

/// Joins the job that the environment describes. It must run on the set-up thread.
///
/// `own` turns the job's world_id into a handle as soon as there is one, so that a later failure, which drops the handle,
/// shows to the other ranks as a loss.
pub(crate) async fn join<G>(reactor: Arc<Reactor>, own: impl FnOnce(GroupId) -> G) -> Result<G> {
    reactor.lock()?.engine.check_no_job()?;
    let config = reactor.config();
    let ancestors = ancestors::read();
    let variables = |name: &str| std::env::var(name).ok();
    let (mut launch, origin) = launcher::detect(config, Environment { variables: &variables, ancestors: &ancestors })?;
    let parents = inherited_rank(&launch, &origin, &ancestors);
    let mut deadline = Deadline::after(config.join_timeout);
    let parent = parents.first().map(|parent| parent.pid);
    let explain = |error| explain(error, &origin, parent);
    match (&mut launch, parent) {
        (_, None) | (Launch::Alone, _) => {}
        // If every rank has started such a program, these form a job of their own.
        (Launch::Direct(spec), Some(_)) => {
            spec.label += &format!(" generation {}", parents.len());
            deadline = Deadline::after(config.join_timeout.min(CHILD_JOIN_TIMEOUT));
        }
        (Launch::Through(_), Some(_)) => {
            return Err(explain(Error::new(ErrorKind::Config, "the launcher talks only to the rank itself")));
        }
    }
    let launcher = orphan::Launcher::find(&ancestors);
    drop(ancestors);
    join_as(launch, launcher, deadline, &reactor, own).await.map_err(explain)
}

/// The ancestors that have joined, or are joining, as the very rank that this process's variables give it. This also
/// marks the process, so that its own descendants find it.
fn inherited_rank<'a>(launch: &Launch, origin: &Origin, ancestors: &'a [Ancestor]) -> Vec<&'a Ancestor> {
    let mark = RankMark::new(&match launch {
        Launch::Alone => return Vec::new(),
        Launch::Direct(JobSpec { rank, size, root, label, .. }) => format!("{rank} {size} {root} {label}"),
        Launch::Through(service) => format!("{service:?} {}", origin.evidence),
    });
    let holders = ancestors.iter().take(origin.ancestors).filter(|ancestor| mark.is_on(ancestor)).collect();
    mark.put_on();
    holders
}

/// Adds why this process took itself for one of several ranks, where that may be what is wrong.
fn explain(error: Error, origin: &Origin, parent: Option<Pid>) -> Error {
    let Origin { evidence, caveat, .. } = origin;
    let (kind, text) = match (parent, error.kind()) {
        (Some(parent), ErrorKind::TimedOut | ErrorKind::Config) => {
            let why = match error.kind() {
                ErrorKind::TimedOut => "the other ranks have started no such program".to_owned(),
                _ => error.to_string(),
            };
            let text = format!(
                "this process has only inherited its rank, {evidence}, from process {}, and {why}; \
                 to run it alone, give it TAGWIRE_RANK=0 TAGWIRE_SIZE=1",
                parent.as_raw_pid()
            );
            (ErrorKind::Config, text)
        }
        (None, kind @ (ErrorKind::TimedOut | ErrorKind::Config)) if !error.to_string().contains(evidence) => {
            let caveat = caveat.map(|caveat| format!("; {caveat}")).unwrap_or_default();
            (kind, format!("{error}; this process has its rank from {evidence}{caveat}"))
        }
        _ => return error,
    };
    let explained = Error::new(kind, text);
    error.rank().map(|rank| explained.with_rank(rank)).unwrap_or(explained)
}

async fn join_as<G>(
    launch: Launch,
    launcher: Option<orphan::Launcher>,
    mut deadline: Deadline,
    reactor: &Arc<Reactor>,
    own: impl FnOnce(GroupId) -> G,
) -> Result<G> {
    let config = reactor.config();
    let spec = match launch {
        Launch::Alone => None,
        Launch::Direct(spec) => Some(spec),
        Launch::Through(service) => store::through(service, config, Network::survey(config)?, &mut deadline).await?,
    };
    let Some(spec) = spec else { return reactor.start_job(0, 1, Box::new(drop)).map(own) };
    tracing::debug!(spec.rank, spec.size, root = %spec.root, "joining a job");

    let network = Network::survey(config)?;
    let mut bootstrap = Bootstrap::open(spec, config, &network, deadline)?;
    match run_rounds(&mut bootstrap, reactor, network, own).await {
        Ok(group) => {
            bootstrap.finish().await;
            if let Some(launcher) = launcher {
                tokio::spawn(launcher.watch(reactor.clone()));
            }
            Ok(group)
        }
        Err(error) => Err(bootstrap.fail(error).await),
    }
}

async fn run_rounds<G>(
    bootstrap: &mut Bootstrap,
    reactor: &Arc<Reactor>,
    network: Network,
    own: impl FnOnce(GroupId) -> G,
) -> Result<G> {
    let (rank, size, place) = (bootstrap.rank, bootstrap.size, network.place());
    let Plan { job, one_machine } = bootstrap.exchange(Round::Places, &place).await?;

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
    Ok(group)
}

/// What rank 0 makes of all ranks' parts in a round.
fn conclude(round: Round, parts: Vec<Vec<u8>>, over_loopback: bool) -> Result<Vec<u8>> {
    let parts = parts.iter().map(Vec::as_slice);
    Ok(match round {
        Round::Places => {
            let places = parts.map(Place::decode).collect::<Result<BTreeSet<_>>>()?;
            Plan { job: crate::setup::random()?, one_machine: over_loopback || places.len() == 1 }.encode()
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
