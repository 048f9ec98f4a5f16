//! The connections between a job's ranks: made on first use, and exactly one for each pair.
//!
//! When two ranks dial each other at once, the lower rank's dial wins. It counts as dialling from its first try until
//! the pair is settled, and answers the other's with "crossed" all that time.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

use super::{
    Fault,
    accept::{self, PendingConnection, SHORTAGE_PATIENCE},
    address::Address,
    auth::Authenticator,
    codec::malformed,
    dial::{self, Backoff, Faults},
    directory::Directory,
    negotiate::{self, ConnectRequest, Negotiated},
    network::Network,
    socket::Socket,
};
use crate::{
    Error, ErrorKind, Result,
    config::Secret,
    proto::{GroupId, handshake::Service},
    reactor::Reactor,
};

/// Random bytes from rank 0, which set this job apart from others with the same secret.
pub(crate) type JobId = [u8; 32];

/// What the bootstrap gives a rank, so that it can connect to the others.
pub(crate) struct MeshSpec {
    pub rank: usize,
    pub job: JobId,
    pub secret: Secret,
    pub directory: Directory,
    pub network: Network,
}

pub(crate) struct Mesh {
    reactor: Arc<Reactor>,
    me: MeshSpec,
    /// Only for ranks that have been dialled or have dialled.
    pairs: Mutex<HashMap<usize, watch::Sender<Pair>>>,
    /// For each host that has been reached, the address that worked.
    routes: Mutex<HashMap<u32, IpAddr>>,
}

#[derive(Default)]
struct Pair {
    dialling: bool,
    accepting: bool,
    /// Set together with the call that tells the reactor.
    settled: Option<Result<()>>,
    /// It was settled by a refusal. That may be a firewall's, so the other's own dial is still welcome.
    refused: bool,
}

/// Why a rank got no link.
enum Failure {
    /// Its host says that it is not there.
    Absent(Error),
    Unreachable(Error),
}

impl Mesh {
    /// Starts the job in the reactor. From now on this rank answers on `listeners`, and dials when the reactor asks.
    pub fn start(reactor: Arc<Reactor>, me: MeshSpec, listeners: Vec<Socket>) -> Result<(Arc<Mesh>, GroupId)> {
        let (want, mut wanted) = mpsc::unbounded_channel();
        let world = reactor.start_job(me.rank, me.directory.size(), Box::new(move |rank| _ = want.send(rank)))?;
        reactor.lock()?.ranks_per_core = me.directory.ranks_per_core(me.rank);
        reactor.rdma_history().local_rank.get_or_init(|| me.directory.local_rank(me.rank));
        let mesh = Arc::new(Mesh { reactor, me, pairs: Mutex::default(), routes: Mutex::default() });

        let acceptor = mesh.clone();
        tokio::spawn(async move { accept::serve(&listeners, |pending| acceptor.clone().admit(pending)).await });
        let dialer = mesh.clone();
        tokio::spawn(async move {
            while let Some(rank) = wanted.recv().await {
                tokio::spawn(dialer.clone().connect(rank));
            }
        });
        Ok((mesh, world))
    }

    /// Waits until the pair with `rank` is settled, and dials it unless that is already being done.
    pub async fn connect(self: Arc<Mesh>, rank: usize) -> Result<()> {
        let pair = self.pair(rank);
        let mut changes = pair.subscribe();
        let _ = changes.wait_for(|pair| !pair.accepting).await;
        let ours = pair.send_if_modified(|pair| pair.settled.is_none() && !std::mem::replace(&mut pair.dialling, true));
        let settled = async move {
            let settled = changes.wait_for(|pair| pair.settled.is_some()).await.ok();
            settled.and_then(|pair| pair.settled.clone()).expect("the sender outlives this wait")
        };
        tokio::pin!(settled);
        tokio::select! {
            biased;
            result = &mut settled => return result,
            outcome = self.dial(rank), if ours => self.settle(rank, outcome),
        }
        settled.await
    }

    async fn dial(&self, rank: usize) -> Result<Negotiated, Failure> {
        let failed =
            |fault: Fault| fault.into_error(format_args!("rank {} cannot connect to rank {rank}", self.me.rank));
        let authenticator = self.authenticator(rank);
        let mut backoff = Backoff::default();
        let mut troubled_since = None;
        loop {
            let faults = match self.reach(rank, &authenticator).await {
                Ok((socket, address)) => {
                    match negotiate::request(socket, &self.reactor, Some(self.me.rank as u32)).await {
                        Ok(Some(connection)) => return Ok(connection),
                        // The other's dial settles the pair, unless it fails; then ours gets through.
                        Ok(None) => {
                            backoff.wait().await;
                            continue;
                        }
                        Err(fault) => Faults(vec![(address, fault)]),
                    }
                }
                Err(faults) => faults,
            };
            let trouble = troubled_since.get_or_insert_with(Instant::now).elapsed();
            let may_pass = (faults.any(Fault::is_hang_up) && trouble < authenticator.peer_timeout)
                || (faults.any(Fault::is_out_of_descriptors) && trouble < SHORTAGE_PATIENCE);
            if !may_pass {
                return Err(judge(faults, failed));
            }
            backoff.wait().await;
        }
    }

    /// Connects to `rank` and shakes hands.
    async fn reach(&self, rank: usize, authenticator: &Authenticator) -> Result<(Socket, Address), Faults> {
        let (host, advertised, port) = self.me.directory.look_up(rank).unwrap_or_default();
        let at = |ip| Address::Tcp(SocketAddr::new(ip, port));
        let known = lock(&self.routes).get(&host).copied();
        let candidates = known.map_or_else(|| self.me.network.worth_dialling(advertised), |known| vec![known]);
        let (socket, address) = dial::race(candidates.into_iter().map(at).collect(), authenticator, None).await?;
        if let Address::Tcp(address) = address {
            lock(&self.routes).insert(host, address.ip());
        }
        Ok((socket, address))
    }

    async fn admit(self: Arc<Mesh>, pending: PendingConnection) -> Result<(), Fault> {
        let PendingConnection { socket, shortage } = pending;
        self.authenticator(self.me.rank).as_acceptor(&socket).await?;
        let request: ConnectRequest = socket.recv().await?;
        let rank = request.rank.map(|rank| rank as usize);
        let rank =
            rank.filter(|&rank| rank < self.me.directory.size() && rank != self.me.rank).ok_or_else(malformed)?;

        let pair = self.pair(rank);
        let (settled, crossed) = {
            let pair = pair.borrow();
            let wins = pair.dialling && !pair.refused && self.me.rank < rank;
            (pair.settled.clone().filter(|_| !pair.refused), pair.accepting || wins)
        };
        if let Some(settled) = settled {
            let spent = Error::new(ErrorKind::PeerLost, "their one connection was made and has broken");
            return request.decline(socket, settled.err().unwrap_or(spent)).await;
        }
        if crossed {
            return request.crossed(socket).await;
        }
        if let Some(error) = shortage {
            let error = Error::new(error.kind(), format!("rank {} has no room for rank {rank}: {error}", self.me.rank));
            self.settle(rank, Err(Failure::Unreachable(error.clone())));
            return request.decline(socket, error).await;
        }
        pair.send_modify(|pair| pair.accepting = true);
        // An authenticated rank may be stopped for any time, so the rest runs outside the accept loop's time limit.
        tokio::spawn(async move {
            match request.grant(socket, &self.reactor, true).await {
                Ok(connection) => self.settle(rank, Ok(connection)),
                Err(fault @ Fault::Failed(_)) => {
                    let error = fault.into_error(format_args!("rank {} cannot accept rank {rank}", self.me.rank));
                    self.settle(rank, Err(Failure::Unreachable(error)));
                }
                Err(fault) => tracing::debug!(rank, %fault, "a rank's connection broke during set-up"),
            }
            pair.send_modify(|pair| pair.accepting = false);
        });
        Ok(())
    }

    fn settle(&self, rank: usize, outcome: Result<Negotiated, Failure>) {
        let pair = self.pair(rank);
        if pair.borrow().settled.is_some() && !(pair.borrow().refused && outcome.is_ok()) {
            return;
        }
        let refused = matches!(outcome, Err(Failure::Absent(_)));
        let settled = match outcome {
            Ok(Negotiated { link, terms, .. }) => {
                self.reactor.attach_rank(rank, link, terms);
                Ok(())
            }
            Err(Failure::Absent(error)) => {
                self.reactor.rank_refused(rank, error.with_rank(rank));
                Err(error.with_rank(rank))
            }
            Err(Failure::Unreachable(error)) => {
                self.reactor.rank_unreachable(rank, error.with_rank(rank));
                Err(error.with_rank(rank))
            }
        };
        pair.send_modify(|pair| (pair.settled, pair.refused) = (Some(settled), refused));
    }

    fn pair(&self, rank: usize) -> watch::Sender<Pair> {
        lock(&self.pairs).entry(rank).or_default().clone()
    }

    /// For connections that `acceptor` accepts.
    fn authenticator(&self, acceptor: usize) -> Authenticator {
        let service = Service::named(&[&self.me.job[..], &(acceptor as u64).to_le_bytes()].concat());
        Authenticator::of_job(self.reactor.config(), service, Some(self.me.secret.clone()))
    }
}

/// What the faults at all of a rank's addresses add up to.
fn judge(mut faults: Faults, failed: impl Fn(Fault) -> Error) -> Failure {
    if let Some(verdict) = faults.take_verdict() {
        return Failure::Unreachable(failed(verdict));
    }
    if faults.any(Fault::is_out_of_descriptors) {
        return Failure::Unreachable(failed(Error::new(ErrorKind::Io, faults.to_string()).into()));
    }
    let text = format!("{faults}{}", faults.advice());
    let lost = failed(Error::new(ErrorKind::PeerLost, text).into());
    if faults.any(Fault::is_absence) { Failure::Absent(lost) } else { Failure::Unreachable(lost) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
