//! The bootstrap's rounds: in each, every rank sends its part to rank 0, and all get the same result or the same error.
//!
//! Rank 0 is the `root`, and keeps the `state`. Every other rank is a `client`. While the root has descriptors to
//! spare, it keeps a client's connection open, and so sees that client's death at once. The other clients poll: they
//! connect, get an answer, and are disconnected.

mod client;
mod root;
mod state;

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use self::{client::RootClient, root::Root};
use super::address::JobSpec;
use crate::{
    Error, ErrorKind, Result,
    config::{Config, Secret},
    proto::handshake::Service,
    setup::{
        auth::Authenticator,
        codec::{Wire, wire},
        network::Network,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Round {
    Places,
    Addresses,
    Ready,
}
wire!(enum Round { 0 => Places, 1 => Addresses, 2 => Ready });

/// The sender of a message to the root.
#[derive(Clone, Copy)]
struct Identity {
    rank: u32,
    size: u32,
    /// Random, to tell a rank that reconnects from a second process with its number.
    process: u64,
}
wire!(struct Identity { rank, size, process });

#[derive(Clone)]
enum Message {
    Part((Round, Vec<u8>)),
    /// The sender's join timeout has passed.
    GiveUp,
    Fail(Error),
}
wire!(enum Message { 0 => Part(part), 1 => GiveUp, 2 => Fail(error) });

#[derive(Debug)]
enum Reply {
    Done(Vec<u8>),
    Failed(Error),
    /// The round is not over; ask again.
    Later,
    /// This bootstrap has finished. The client belongs to a later one at the same address, and should wait for it.
    Over,
    /// There is no secret, so reconnect to this Unix socket, where the kernel tells each end the other's user.
    Redirect(String),
}
wire!(enum Reply { 0 => Done(result), 1 => Failed(error), 2 => Later, 3 => Over, 4 => Redirect(name) });

/// A reply, and whether the root keeps the connection.
type Response = (Reply, bool);

pub(super) struct Bootstrap {
    pub rank: usize,
    pub size: usize,
    pub secret: Option<Secret>,
    deadline: Instant,
    patience: Duration,
    timed_out: bool,
    side: Side,
}

enum Side {
    Root(Root),
    Client(Box<RootClient>),
}

impl Bootstrap {
    pub fn open(spec: JobSpec, config: &Config, network: &Network, deadline: Instant) -> Result<Bootstrap> {
        let (rank, size, secret) = (spec.rank, spec.size, spec.secret.clone());
        let identity =
            Identity { rank: rank as u32, size: size as u32, process: u64::from_le_bytes(crate::setup::random()?) };
        let service = Service::named(format!("meeting {}", spec.label).as_bytes());
        let authenticator = Authenticator { service, secret: secret.clone(), peer_timeout: config.peer_timeout };
        let side = match rank {
            0 => Side::Root(Root::open(spec, identity, authenticator, network)?),
            _ => Side::Client(Box::new(RootClient::new(spec.root, identity, authenticator, network.clone()))),
        };
        Ok(Bootstrap { rank, size, secret, deadline, patience: config.join_timeout, timed_out: false, side })
    }

    /// Sends this rank's part, and waits for the round's result.
    pub async fn exchange<T: Wire>(&mut self, round: Round, part: &(impl Wire + Sync)) -> Result<T> {
        let exchange = async {
            match &mut self.side {
                Side::Root(root) => root.exchange(round, part.encode()).await,
                Side::Client(client) => client.ask(Message::Part((round, part.encode()))).await,
            }
        };
        let result = timeout_at(self.deadline, exchange).await;
        T::decode(&result.map_err(|_| self.time_out())??)
    }

    /// Does `work` between two rounds, unless the bootstrap fails or the deadline passes first.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let watched = async {
            match &mut self.side {
                Side::Root(root) => tokio::select! { result = work => result, error = root.failure() => Err(error) },
                Side::Client(client) => tokio::select! {
                    result = work => result,
                    () = client.failure_arrived() => Err(client.read_failure().await),
                },
            }
        };
        let result = timeout_at(self.deadline, watched).await;
        result.map_err(|_| self.time_out())?
    }

    fn time_out(&mut self) -> Error {
        self.timed_out = true;
        let text = format!("rank {} gave up after {:?} (TAGWIRE_JOIN_TIMEOUT)", self.rank, self.patience);
        Error::new(ErrorKind::TimedOut, text)
    }

    /// Ends the bootstrap for all, and returns its first failure, of which `error` may be only an effect.
    pub async fn fail(self, error: Error) -> Error {
        let message = if self.timed_out { Message::GiveUp } else { Message::Fail(error.clone()) };
        match self.side {
            Side::Root(root) => root.fail(message).await.unwrap_or(error),
            Side::Client(client) => client.fail(message, error).await,
        }
    }

    /// Ends the bootstrap after its last round.
    pub async fn finish(self) {
        if let Side::Root(root) = self.side {
            root.finish(self.patience).await;
        }
    }
}

fn lost(rank: usize, how: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {rank} was lost while the job was starting: {how}")).with_rank(rank)
}
