//! The meeting at rank 0: in each round every rank hands in a part, and all get the same result or the same error.
//!
//! Rank 0 keeps the `board` and is its `host`; each other rank is a `guest`. The host keeps a guest's connection while
//! it has descriptors to spare, and so sees that guest's death at once. The rest are told to call again.

mod board;
mod guest;
mod host;

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use self::{guest::Guest, host::Host};
use super::root::Summons;
use crate::{
    Error, ErrorKind, Result,
    config::{Config, Secret},
    proto::handshake::Service,
    setup::{
        codec::{Wire, wire},
        greet::Greeting,
        network::Network,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Round {
    Places,
    Cards,
    Ready,
}
wire!(enum Round { 0 => Places, 1 => Cards, 2 => Ready });

/// Who is calling.
#[derive(Clone, Copy)]
struct Badge {
    rank: u32,
    size: u32,
    /// Random, to tell a rank that calls again from a second process with its number.
    process: u64,
}
wire!(struct Badge { rank, size, process });

#[derive(Clone)]
enum Call {
    Part((Round, Vec<u8>)),
    /// The caller's join timeout has passed.
    GiveUp,
    Fail(Error),
}
wire!(enum Call { 0 => Part(part), 1 => GiveUp, 2 => Fail(error) });

#[derive(Debug)]
enum Reply {
    Done(Vec<u8>),
    Failed(Error),
    /// The round is not over; call again.
    Later,
    /// This meeting is over, and the caller must mean the next one at this address.
    Over,
    /// With no secret to prove, call at this Unix socket, where the kernel vouches for the user.
    Redirect(String),
}
wire!(enum Reply { 0 => Done(result), 1 => Failed(error), 2 => Later, 3 => Over, 4 => Redirect(name) });

/// A reply, and whether the host keeps the connection.
type Response = (Reply, bool);

pub(super) struct Meeting {
    pub rank: usize,
    pub size: usize,
    pub secret: Option<Secret>,
    deadline: Instant,
    patience: Duration,
    timed_out: bool,
    seat: Seat,
}

enum Seat {
    Host(Host),
    Guest(Box<Guest>),
}

impl Meeting {
    pub fn open(summons: Summons, config: &Config, network: &Network, deadline: Instant) -> Result<Meeting> {
        let (rank, size, secret) = (summons.rank, summons.size, summons.secret.clone());
        let badge =
            Badge { rank: rank as u32, size: size as u32, process: u64::from_le_bytes(crate::setup::random()?) };
        let service = Service::named(format!("meeting {}", summons.label).as_bytes());
        let greeting = Greeting { service, secret: secret.clone(), peer_timeout: config.peer_timeout };
        let seat = match rank {
            0 => Seat::Host(Host::open(summons, badge, greeting, network)?),
            _ => Seat::Guest(Box::new(Guest::new(summons.root, badge, greeting, network.clone()))),
        };
        Ok(Meeting { rank, size, secret, deadline, patience: config.join_timeout, timed_out: false, seat })
    }

    /// Hands in this rank's part, and waits for the round's result.
    pub async fn exchange<T: Wire>(&mut self, round: Round, part: &(impl Wire + Sync)) -> Result<T> {
        let exchange = async {
            match &mut self.seat {
                Seat::Host(host) => host.exchange(round, part.encode()).await,
                Seat::Guest(guest) => guest.call(Call::Part((round, part.encode()))).await,
            }
        };
        let result = timeout_at(self.deadline, exchange).await;
        T::decode(&result.map_err(|_| self.time_out())??)
    }

    /// Does `work` between two rounds, unless the meeting fails or the deadline passes first.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let watched = async {
            match &mut self.seat {
                Seat::Host(host) => tokio::select! { result = work => result, error = host.failure() => Err(error) },
                Seat::Guest(guest) => tokio::select! {
                    result = work => result,
                    () = guest.has_news() => Err(guest.news().await),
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

    /// Ends the meeting for all, and returns its first failure, of which `error` may be only an effect.
    pub async fn fail(self, error: Error) -> Error {
        let call = if self.timed_out { Call::GiveUp } else { Call::Fail(error.clone()) };
        match self.seat {
            Seat::Host(host) => host.fail(call).await.unwrap_or(error),
            Seat::Guest(guest) => guest.fail(call, error).await,
        }
    }

    /// Ends the meeting after its last round.
    pub async fn adjourn(self) {
        if let Seat::Host(host) = self.seat {
            host.adjourn(self.patience).await;
        }
    }
}

fn lost(rank: usize, how: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {rank} was lost while the job was starting: {how}")).with_rank(rank)
}
