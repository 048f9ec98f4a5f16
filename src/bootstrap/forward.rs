//! Finds rank 0 when it is not on the host that the launcher names.
//!
//! After an elastic restart, torchrun's `MASTER_ADDR` may name a host that no longer has rank 0. Slurm, too, can place
//! rank 0 on a node other than the first. One rank on the named host then acts as a forwarder: rank 0 tells it where it
//! listens, and the other ranks ask it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::time::timeout;

use super::address::{JobSpec, RootAddress};
use crate::{
    Result,
    proto::handshake::Service,
    setup::{
        accept::{self, PendingConnection},
        address::Address,
        auth::Authenticator,
        dial::{self, Backoff},
        network::{self, EVERYWHERE, Network},
        socket::Socket,
    },
};

/// How long one exchange with the forwarder may take.
const ATTEMPT: Duration = Duration::from_secs(3);

/// Rank 0's addresses and port. Each request carries them if the sender knows them, and so does each reply.
type Location = Option<(Vec<IpAddr>, u16)>;

/// Where a job's forwarder listens, if it needs one.
#[derive(Clone)]
pub(super) struct Forwarder {
    host: String,
    port: u16,
    authenticator: Authenticator,
    network: Network,
}

impl Forwarder {
    /// `None` if the root's address is certain, or if there is no secret, without which a job stays on one machine.
    pub fn of(spec: &JobSpec, authenticator: &Authenticator, network: &Network) -> Option<Forwarder> {
        let RootAddress::Host((host, ports)) = &spec.root else { return None };
        let service = Service::named(format!("forwarder {}", spec.label).as_bytes());
        let authenticator = Authenticator { service, ..authenticator.clone() };
        // The root takes the first of these ports that is free, so the last is the least likely to be wanted.
        let forwarder = Forwarder { host: host.clone(), port: *ports.last()?, authenticator, network: network.clone() };
        (spec.root_is_derived && spec.secret.is_some()).then_some(forwarder)
    }

    /// Acts as the forwarder for ever, if this is the named host.
    pub async fn serve(self) -> Result<()> {
        if !self.is_here().await {
            return Ok(());
        }
        let mut backoff = Backoff::default();
        let listeners = loop {
            match network::listen_on_first(&EVERYWHERE, self.port) {
                Ok(bound) => break bound.listeners.into_iter().flat_map(Socket::new).collect::<Vec<_>>(),
                // Another rank of this host is the forwarder, or the port will be free in a moment.
                Err(_) => backoff.wait().await,
            }
        };
        let known = Arc::new(Mutex::new(Location::None));
        let answer = |PendingConnection { socket, .. }| {
            let (authenticator, known) = (self.authenticator.clone(), known.clone());
            async move {
                authenticator.as_acceptor(&socket).await?;
                let told: Location = socket.recv().await?;
                let reply = {
                    let mut known = known.lock().unwrap_or_else(PoisonError::into_inner);
                    *known = told.or(known.take());
                    known.clone()
                };
                Ok(socket.send(&reply).await?)
            }
        };
        accept::serve(&listeners, answer).await;
        Ok(())
    }

    /// In rank 0: keeps telling the forwarder that the root listens on `port`, unless this is the named host.
    pub async fn announce(self, port: u16) -> Result<()> {
        if self.is_here().await {
            return Ok(());
        }
        let (location, mut backoff) = (Some((self.network.advertised()?, port)), Backoff::default());
        loop {
            self.exchange(&location).await;
            backoff.wait().await;
        }
    }

    /// Where rank 0 listens, if there is a forwarder and it knows.
    pub async fn ask(&self) -> Option<Vec<Address>> {
        let (advertised, port) = self.exchange(&None).await?;
        Some(self.network.worth_dialling(&advertised).into_iter().map(|ip| Address::Tcp((ip, port).into())).collect())
    }

    async fn exchange(&self, request: &Location) -> Location {
        let exchange = async {
            let addresses = dial::resolve(&self.host, self.port).await.ok()?.into_iter().map(Address::Tcp).collect();
            let (socket, _) = dial::race(addresses, &self.authenticator, None).await.ok()?;
            socket.send(request).await.ok()?;
            socket.recv::<Location>().await.ok()?
        };
        timeout(ATTEMPT, exchange).await.ok()?
    }

    /// Whether this is the named host. It waits until the name resolves.
    async fn is_here(&self) -> bool {
        let mut backoff = Backoff::default();
        loop {
            match dial::resolve(&self.host, self.port).await {
                Ok(addresses) => return addresses.iter().map(SocketAddr::ip).any(|ip| self.network.is_own(ip)),
                Err(_) => backoff.wait().await,
            }
        }
    }
}
