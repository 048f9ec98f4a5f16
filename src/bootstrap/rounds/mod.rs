//! The bootstrap's rounds: in each, every rank sends its part to rank 0, and all get the same result or the same error.
//!
//! Rank 0 is the `root`, and keeps the `state`. Every other rank is a `client`. While the root has descriptors to
//! spare, it keeps a client's connection open, and so sees that client's death at once. The other clients poll: they
//! connect, get an answer, and are disconnected.

mod client;
mod root;
mod state;

use self::{client::RootClient, root::Root};
use super::{
    address::JobSpec,
    deadline::Deadline,
    forward::Forwarder,
    ticket::{Occasion, Ticket},
};
use crate::{
    Error, ErrorKind, Result,
    config::{Config, Secret},
    proto::handshake::Service,
    setup::{
        auth::Authenticator,
        codec::{Wire, wire},
        network::Network,
        thread::Task,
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
    /// A hash of the launcher's name for the job.
    job: Option<[u8; 32]>,
    /// See [`Occasion`].
    expects_restarts: bool,
    /// Only a survivor has one.
    ticket: Option<Ticket>,
}
wire!(struct Identity { rank, size, process, job, expects_restarts, ticket });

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
    /// This root belongs to another job. The client's own may come once the address is free.
    OtherJob,
    /// Some rank expects restarts, so the client must too. It then asks again.
    ExpectRestarts,
}
wire!(enum Reply {
    0 => Done(result), 1 => Failed(error), 2 => Later, 3 => Over, 4 => Redirect(name), 5 => OtherJob, 6 => ExpectRestarts,
});

/// A reply, and whether the root keeps the connection.
type Response = (Reply, bool);

pub(super) struct Bootstrap {
    pub rank: usize,
    pub size: usize,
    pub secret: Option<Secret>,
    pub deadline: Deadline,
    timed_out: bool,
    side: Side,
    /// This rank's part in forwarding, if it has one.
    _forwarding: Option<Task<()>>,
}

enum Side {
    Root(Root),
    Client(Box<RootClient>),
}

impl Bootstrap {
    pub fn open(
        spec: JobSpec,
        (ticket, occasion): (Option<Ticket>, Occasion),
        config: &Config,
        network: &Network,
        deadline: Deadline,
    ) -> Result<Bootstrap> {
        let (rank, size, secret) = (spec.rank, spec.size, spec.secret.clone());
        let identity = Identity {
            rank: rank as u32,
            size: size as u32,
            process: u64::from_le_bytes(crate::setup::random()?),
            job: spec.job.as_ref().map(|job| blake3::hash(job.as_bytes()).into()),
            expects_restarts: occasion.expects_restarts,
            ticket,
        };
        let service = Service::named(format!("bootstrap {}", spec.label).as_bytes());
        let authenticator = Authenticator::of_job(config, service, secret.clone());
        let forwarder = Forwarder::of(&spec, &authenticator, network);
        let (side, forwarding) = if rank == 0 {
            let root = Root::open(spec, identity, occasion, authenticator, network)?;
            let announcing = forwarder.zip(root.port).map(|(forwarder, port)| Task::spawn(forwarder.announce(port)));
            (Side::Root(root), announcing)
        } else {
            let serving = forwarder.clone().map(|forwarder| Task::spawn(forwarder.serve()));
            let client = RootClient::new(spec.root, forwarder, identity, authenticator, network.clone());
            (Side::Client(Box::new(client)), serving)
        };
        Ok(Bootstrap { rank, size, secret, deadline, timed_out: false, side, _forwarding: forwarding })
    }

    /// Sends this rank's part, and waits for the round's result.
    pub async fn exchange<T: Wire>(&mut self, round: Round, part: &(impl Wire + Sync)) -> Result<T> {
        let exchange = async {
            match &mut self.side {
                Side::Root(root) => root.exchange(round, part.encode()).await,
                Side::Client(client) => client.ask(Message::Part((round, part.encode()))).await,
            }
        };
        let result = self.deadline.limit(exchange).await;
        T::decode(&result.ok_or_else(|| self.time_out())??)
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
        let result = self.deadline.limit(watched).await;
        result.ok_or_else(|| self.time_out())?
    }

    fn time_out(&mut self) -> Error {
        self.timed_out = true;
        let text = format!("rank {} gave up after {:?} (TAGWIRE_JOIN_TIMEOUT)", self.rank, self.deadline.total);
        Error::new(ErrorKind::TimedOut, text)
    }

    pub fn occasion(&self) -> Occasion {
        match &self.side {
            Side::Root(root) => root.occasion(),
            Side::Client(client) => client.occasion(),
        }
    }

    /// Ends the bootstrap for all, and returns its first failure, of which `error` may be only an effect.
    pub async fn fail(&mut self, error: Error) -> Error {
        let message = if self.timed_out { Message::GiveUp } else { Message::Fail(error.clone()) };
        match &mut self.side {
            Side::Root(root) => root.fail(message).await.unwrap_or(error),
            Side::Client(client) => client.fail(message, error).await,
        }
    }

    /// Ends the bootstrap after its last round.
    pub async fn finish(&mut self) {
        if let Side::Root(root) = &mut self.side {
            root.finish(self.deadline.total).await;
        }
    }
}

fn lost(rank: usize, how: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {rank} was lost while the job was starting: {how}")).with_rank(rank)
}
