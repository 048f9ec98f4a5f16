//! Moves a connection to RDMA, if both ends have a port and a probe gets through each way.
//!
//! The ends trade the lists of their ports, and try the best pairings of these; if all of those fail, they try several
//! more at once. A try has three steps: make a queue pair, connect it, and probe. After each the ends tell each other how
//! it went, so they give up together, and neither sends to a queue pair that is not ready. Wire version 1 has no lists,
//! and one try.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use tokio::time::timeout;

use super::{Fault, codec::Wire, socket::Socket, thread::off_thread};
use crate::{
    proto::{handshake::Role, wire::Version},
    reactor::Reactor,
    verbs::{
        self, Channel, Choice, Fabric, Way,
        pairing::{self, Pairing, PortCard},
    },
};

/// For connecting a queue pair, and again for its probe. Only kernels and adapters take part, so a busy peer does not
/// matter. Two tries must fit in a listener's patience.
const STEP_PATIENCE: Duration = Duration::from_millis(2500);
const LONGEST_MESSAGE_BYTES: usize = 64 << 10;

/// A reason, with its remedy, in place of an error.
type Outcome<T> = Result<T, String>;

/// The proven channel, or why there is none. `has_fallback` says whether TCP is then used.
pub(super) async fn try_it(
    tcp: &Socket,
    reactor: &Reactor,
    role: Role,
    has_fallback: bool,
) -> Result<Outcome<Box<dyn Channel>>, Fault> {
    let (history, config) = (reactor.rdma_history(), reactor.config());
    let fabric = fabric(reactor);
    let ports = fabric.clone().and_then(|fabric| fabric.ports(history.spread()));
    // A `connect` must have time left for TCP.
    let patience = if has_fallback { STEP_PATIENCE.min(config.peer_timeout / 5) } else { STEP_PATIENCE };
    let talk = Talk { tcp, reactor, role, fabric, patience };
    let (outcome, both_have_ports) = if tcp.wire_version() == Version::V1 {
        let tried = talk.try_all(vec![ports.map(|ports| talk.choice(&ports[0]))]).await?.remove(0);
        (tried.channel, tried.has_used_network)
    } else {
        let ours = ports.map(|ports| (config.rdma.rails, ports));
        let theirs = talk.trade(vec![ours.clone()]).await?.remove(0);
        match both(ours, theirs) {
            Ok((ours, theirs)) => {
                let rails = ours.0.min(theirs.0).into();
                (talk.try_pairings([&ours.1, &theirs.1], rails, has_fallback).await?, true)
            }
            Err(why) => (Err(why), false),
        }
    };
    if let (Err(why), true) = (&outcome, both_have_ports && has_fallback) {
        let line = format!("the connection with {} uses TCP, although both ends have RDMA: {why}", tcp.peer_name());
        if history.fallback.set(line.clone()).is_ok() {
            tracing::warn!("{line}");
        }
    }
    Ok(outcome)
}

/// The worker's fabric. Only the set-up thread opens it and its ports, and does so without holding up the reactor.
fn fabric(reactor: &Reactor) -> Outcome<Arc<dyn Fabric>> {
    let known = reactor.lock_even_if_poisoned().links.fabric();
    known.map_or_else(|| verbs::open(reactor.config()).and_then(|new| watch(reactor, &new).map(|()| new)), Ok)
}

fn watch(reactor: &Reactor, fabric: &Arc<dyn Fabric>) -> Outcome<()> {
    let watched = reactor.enter_and_settle(|core| core.links.watch_fabric(fabric.clone()));
    let watched = watched.map_err(|poisoned| crate::Error::from(poisoned).to_string())?;
    watched.map_err(|error| format!("the device cannot be watched: {error}"))
}

/// One end of the exchange.
struct Talk<'a> {
    tcp: &'a Socket,
    reactor: &'a Reactor,
    role: Role,
    fabric: Outcome<Arc<dyn Fabric>>,
    patience: Duration,
}

struct Try {
    channel: Outcome<Box<dyn Channel>>,
    /// Both ends have made their queue pairs, so that the outcome says something about the way between them.
    has_used_network: bool,
}

impl Talk<'_> {
    /// `ports` are this end's and the other's.
    async fn try_pairings(
        &self,
        ports: [&[PortCard]; 2],
        rails: usize,
        has_fallback: bool,
    ) -> Result<Outcome<Box<dyn Channel>>, Fault> {
        let (history, own) = (self.reactor.rdma_history(), usize::from(self.role == Role::Acceptor));
        let cards = |pairing: &Pairing| [&ports[0][pairing.ports[own]], &ports[1][pairing.ports[1 - own]]];
        let host = self.tcp.remote_address().map(|address| address.ip());
        let way = |it: &Pairing| Way { host, ports: cards(it).map(|card| card.name.clone()), gid_class: it.gid_class };
        let all = match pairing::pairings(ports[own], ports[1 - own]) {
            Ok(all) => all,
            Err(why) => return Ok(Err(why)),
        };

        let ours: Vec<_> = all.iter().map(|pairing| history.failure(&way(pairing), Instant::now())).collect();
        let theirs = self.trade(vec![ours.clone()]).await?.remove(0);
        let failures: Vec<_> = ours.into_iter().zip(theirs).map(|(ours, theirs)| ours.or(theirs)).collect();
        let fresh: Vec<_> =
            all.iter().zip(&failures).filter(|(_, failure)| failure.is_none()).map(|it| *it.0).collect();
        let candidates = match failures.into_iter().flatten().next() {
            _ if !fresh.is_empty() => fresh,
            Some(why) if has_fallback => return Ok(Err(format!("it has failed within the last minute: {why}"))),
            _ => all,
        };

        let best = pairing::best(&candidates, rails).into_iter().map(|at| candidates[at]).collect();
        let mut first_reason = None;
        for wave in [best, pairing::second_try(&candidates)] {
            let choice = |it: &Pairing| {
                Ok(Choice { gid_class: it.gid_class, partition: Some(it.partition), ..self.choice(cards(it)[0]) })
            };
            let (mut proven, mut channels) = (Vec::new(), Vec::new());
            for (pairing, tried) in wave.iter().zip(self.try_all(wave.iter().map(choice).collect()).await?) {
                let [ours, theirs] = cards(pairing).map(|card| &card.name);
                let channel = tried.channel.map_err(|why| format!("from {ours} to {theirs}, {why}"));
                if tried.has_used_network {
                    history.record(way(pairing), channel.as_ref().err().cloned(), Instant::now());
                }
                match channel {
                    Ok(channel) => {
                        proven.push(*pairing);
                        channels.push(Some(channel));
                    }
                    Err(why) => _ = first_reason.get_or_insert(why),
                }
            }
            let mut chosen = pairing::best(&proven, rails).into_iter().filter_map(|at| channels[at].take());
            if let Some(first) = chosen.next() {
                chosen.for_each(|other| first.add_rail(other));
                return Ok(Ok(first));
            }
        }
        Ok(Err(first_reason.unwrap_or_default()))
    }

    fn choice(&self, port: &PortCard) -> Choice {
        let address = self.tcp.raw().local_addr().ok().and_then(|address| address.as_socket());
        let (reached_at, spread) = (address.map(|address| address.ip()), self.reactor.rdma_history().spread());
        Choice { port: port.name.clone(), gid_class: None, partition: None, reached_at, spread }
    }

    /// Takes all of them through the three steps together.
    async fn try_all(&self, choices: Vec<Outcome<Choice>>) -> Result<Vec<Try>, Fault> {
        let begun: Vec<_> = choices.into_iter().map(|choice| self.begin(&choice?)).collect();
        let addresses = begun.iter().map(|it| it.as_ref().map(|(_, address)| address.clone()).map_err(String::clone));
        let addresses = self.trade(addresses.collect()).await?;
        let (mut tries, mut routings) = (Vec::new(), Vec::new());
        for (ours, theirs) in begun.into_iter().zip(addresses) {
            let begun = both(ours, theirs);
            routings.extend(begun.as_ref().ok().map(|((channel, _), address)| channel.route(address)));
            tries.push(Try { has_used_network: begun.is_ok(), channel: begun.map(|((channel, _), _)| channel) });
        }

        let routed =
            routings.into_iter().map(async |routing| match timeout(self.patience, off_thread(routing?)).await {
                Ok(outcome) => outcome.map_err(|error| error.to_string())?,
                Err(_) => Err("the queue pair finds no path to the peer's port in time".to_owned()),
            });
        self.compare(&mut tries, join_all(routed).await).await?;

        let probes = tries.iter().filter_map(|it| Some(timeout(self.patience, it.channel.as_ref().ok()?.prove())));
        let verdicts = join_all(probes.collect::<Vec<_>>()).await.into_iter().map(|verdict| {
            let verdict = verdict.ok().and_then(Result::ok).unwrap_or_else(|| Err("a probe got no answer".into()));
            verdict.map_err(|why| format!("{why}; check that the RDMA ports reach each other (TAGWIRE_DEVICES)"))
        });
        self.compare(&mut tries, verdicts.collect()).await?;
        Ok(tries)
    }

    fn begin(&self, choice: &Choice) -> Outcome<(Box<dyn Channel>, Vec<u8>)> {
        let fabric = self.fabric.clone()?;
        let begun = fabric.clone().begin(choice);
        watch(self.reactor, &fabric).and(begun)
    }

    /// Ends the tries whose step has failed at either end. `ours` are for those that had not ended before.
    async fn compare(&self, tries: &mut [Try], ours: Vec<Outcome<()>>) -> Result<(), Fault> {
        let ours: Vec<_> = ours.into_iter().map(|outcome| outcome.map(|()| Vec::<u8>::new())).collect();
        let outcomes = self.trade(ours.clone()).await?.into_iter().zip(ours).map(|(theirs, ours)| both(ours, theirs));
        for (tried, outcome) in tries.iter_mut().filter(|it| it.channel.is_ok()).zip(outcomes) {
            if let Err(why) = outcome {
                tried.channel = Err(why);
            }
        }
        Ok(())
    }

    /// Trades messages for as many of the other end's. The acceptor writes last.
    async fn trade<T: Wire + Sync>(&self, ours: Vec<T>) -> Result<Vec<T>, Fault> {
        let mut theirs = Vec::new();
        for writer in [Role::Dialer, Role::Acceptor] {
            for message in &ours {
                if writer == self.role {
                    self.tcp.send(message).await?;
                } else {
                    theirs.push(self.tcp.recv_up_to(LONGEST_MESSAGE_BYTES).await?);
                }
            }
        }
        Ok(theirs)
    }
}

fn both<A, B>(ours: Outcome<A>, theirs: Outcome<B>) -> Outcome<(A, B)> {
    match (ours, theirs) {
        (Ok(ours), Ok(theirs)) => Ok((ours, theirs)),
        (Err(here), Err(there)) if here == there => Err(format!("at both ends, {here}")),
        (Err(here), Err(there)) => Err(format!("at this end, {here}; at the other, {there}")),
        (Err(here), Ok(_)) => Err(format!("at this end, {here}")),
        (Ok(_), Err(there)) => Err(format!("at the other end, {there}")),
    }
}
