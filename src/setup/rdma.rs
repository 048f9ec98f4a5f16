//! Moves a connection to RDMA, if both ends have a port and a probe gets through each way.
//!
//! There are three steps: make a queue pair, connect it, and probe. After each the ends tell each other how it went,
//! so they give up together, and neither sends to a queue pair that is not ready.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Fault, socket::Socket};
use crate::{
    proto::handshake::Role,
    reactor::Reactor,
    verbs::{self, Channel, Fabric},
};

/// Enough for a probe to be sent again several times. Only adapters take part, so a busy peer does not matter.
const PROBE_PATIENCE: Duration = Duration::from_secs(5);

/// The proven channel, or why there is none.
pub(super) async fn try_it(
    tcp: &Socket,
    reactor: &Reactor,
    role: Role,
) -> Result<Result<Box<dyn Channel>, String>, Fault> {
    let reached_at = tcp.raw().local_addr().ok().and_then(|address| address.as_socket()).map(|address| address.ip());
    let begin = || fabric(reactor).map(|fabric| fabric.begin(reached_at));
    // The reactor may let a port go between the two steps; the second try then opens it afresh.
    let begun = begin().and_then(|begun| begun.or_else(|_| begin()?));
    let address = begun.as_ref().map(|(_, address)| address.clone()).map_err(String::clone);
    let (address, channel) = match (compare(tcp, role, address).await?, begun) {
        (Ok(address), Ok((channel, _))) => (address, channel),
        (Err(why), _) | (_, Err(why)) => return Ok(Err(why)),
    };
    if let Err(why) = compare(tcp, role, channel.connect(&address).map(|()| Vec::new())).await? {
        return Ok(Err(why));
    }
    let verdict = timeout(PROBE_PATIENCE.min(reactor.config().peer_timeout / 2), channel.prove()).await;
    let verdict = verdict.ok().and_then(Result::ok).unwrap_or_else(|| Err("a probe got no answer".into()));
    let verdict = verdict.map_err(|why| format!("{why}; check that the RDMA ports reach each other (TAGWIRE_DEVICES)"));
    Ok(compare(tcp, role, verdict.map(|()| Vec::new())).await?.map(|_| channel))
}

/// The worker's port. Only the set-up thread opens it, and does so without holding up the reactor.
fn fabric(reactor: &Reactor) -> Result<Arc<dyn Fabric>, String> {
    if let Some(fabric) = reactor.lock_even_if_poisoned().links.fabric() {
        return Ok(fabric);
    }
    let fabric = verbs::open(&reactor.config().devices)?;
    let added = reactor.enter_and_settle(|core| core.links.add_fabric(fabric.clone()));
    let added = added.map_err(|poisoned| crate::Error::from(poisoned).to_string())?;
    added.map(|()| fabric).map_err(|error| format!("the device cannot be watched: {error}"))
}

/// Trades one step's outcome for the other end's, and returns that if both succeeded. The acceptor writes last.
async fn compare(tcp: &Socket, role: Role, ours: Result<Vec<u8>, String>) -> Result<Result<Vec<u8>, String>, Fault> {
    if role == Role::Dialer {
        tcp.send(&ours).await?;
    }
    let theirs: Result<Vec<u8>, String> = tcp.recv().await?;
    if role == Role::Acceptor {
        tcp.send(&ours).await?;
    }
    Ok(match (ours, theirs) {
        (Ok(_), Ok(theirs)) => Ok(theirs),
        (Err(here), Err(there)) if here == there => Err(format!("at both ends, {here}")),
        (Err(here), Err(there)) => Err(format!("at this end, {here}; at the other, {there}")),
        (Err(here), Ok(_)) => Err(format!("at this end, {here}")),
        (Ok(_), Err(there)) => Err(format!("at the other end, {there}")),
    })
}
