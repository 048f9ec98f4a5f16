//! A client of the root: the bootstrap as every rank but 0 runs it.

use std::{os::fd::OwnedFd, time::Duration};

use rustix::event::{EventfdFlags, eventfd};
use tokio::time::timeout;

use super::{Identity, Message, Reply, Response, lost};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{address::RootAddress, forward::Forwarder, ticket::Occasion},
    setup::{
        Fault,
        address::Address,
        auth::Authenticator,
        codec::malformed,
        dial::{self, Backoff, Faults},
        network::Network,
        socket::Socket,
        users::require_same_user,
    },
};

/// Room for the directory of the largest job.
const LONGEST_REPLY_BYTES: usize = 256 << 20;
/// How long one try at the root may take. After it the name is looked up again, in case it has moved.
const ATTEMPT: Duration = Duration::from_secs(3);
/// How long rank 0 gets to say why the bootstrap failed.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct RootClient {
    root: RootAddress,
    forwarder: Option<Forwarder>,
    /// Where the forwarder has said that the root is.
    forwarded_to: Option<Vec<Address>>,
    identity: Identity,
    authenticator: Authenticator,
    network: Network,
    socket: Option<Socket>,
    /// Held between connections, so that a rank that runs out of descriptors can still tell the root so.
    spare_descriptor: Option<OwnedFd>,
    /// Where rank 0 has answered. If it later refuses connections there, it has died.
    found_at: Option<Address>,
    /// Why the root could not be reached at the last try.
    obstacle: String,
    /// If so, `obstacle` says that, and a later failure to connect does not replace it.
    met_other_job: bool,
    /// Whether the bootstrap is known to have failed, so that rank 0 need not be told.
    over: bool,
}

impl RootClient {
    pub fn new(
        root: RootAddress,
        forwarder: Option<Forwarder>,
        identity: Identity,
        authenticator: Authenticator,
        network: Network,
    ) -> RootClient {
        let obstacle = "no answer".into();
        RootClient {
            root,
            forwarder,
            forwarded_to: None,
            identity,
            authenticator,
            network,
            socket: None,
            spare_descriptor: None,
            found_at: None,
            obstacle,
            met_other_job: false,
            over: false,
        }
    }

    pub fn occasion(&self) -> Occasion {
        Occasion { expects_restarts: self.identity.expects_restarts, valid: self.identity.ticket }
    }

    /// Sends `message`, reconnecting and repeating it as needed, until the root gives a result.
    pub async fn ask(&mut self, message: Message) -> Result<Vec<u8>> {
        let result = self.keep_asking(message).await;
        self.over |= result.is_err();
        result
    }

    async fn keep_asking(&mut self, message: Message) -> Result<Vec<u8>> {
        let mut backoff = Backoff::default();
        loop {
            let fresh = self.socket.is_none();
            let socket = match self.socket.take() {
                Some(socket) => self.socket.insert(socket),
                None => match self.connect().await? {
                    Some(socket) => self.socket.insert(socket),
                    None => {
                        backoff.wait().await;
                        continue;
                    }
                },
            };
            // If this fails, rank 0's error may still be there to read.
            let _ = socket.send(&(self.identity, message.clone())).await;
            let trusted = self.authenticator.secret.is_some() || socket.is_local();
            let response = socket.recv_up_to::<Response>(LONGEST_REPLY_BYTES).await;
            if !matches!(response, Ok((_, true))) {
                self.socket = None;
                self.spare_descriptor = eventfd(0, EventfdFlags::CLOEXEC).ok();
            }
            match response.map(|(reply, _)| reply) {
                Ok(Reply::Redirect(name)) if !trusted => self.found_at = Some(Address::Local(name)),
                Ok(Reply::OtherJob) => {
                    self.found_at = None;
                    self.obstacle = "another job's rank 0 is there; give each job its own TAGWIRE_ROOT".into();
                    self.met_other_job = true;
                    backoff.wait().await;
                }
                Ok(_) if !trusted => return Err(malformed()),
                Ok(Reply::Done(result)) => return Ok(result),
                Ok(Reply::Failed(error)) => return Err(error),
                Ok(Reply::ExpectRestarts) => self.identity.expects_restarts = true,
                Ok(Reply::Over) => self.found_at = None,
                Ok(Reply::Later | Reply::Redirect(_)) => {}
                // Rank 0's accept loop was full, or else the next try finds it gone.
                Err(fault) if fresh && fault.is_hang_up() => {}
                Err(fault) => return Err(lost(0, fault)),
            }
            if trusted {
                backoff.wait().await;
            }
        }
    }

    /// One try at reaching rank 0. `None` means that a later one may succeed.
    async fn connect(&mut self) -> Result<Option<Socket>> {
        self.spare_descriptor = None;
        let has_secret = self.authenticator.secret.is_some();
        let addresses = match self.found_at.clone().map(|address| vec![address]).or(self.forwarded_to.take()) {
            Some(addresses) => addresses,
            None => match self.root.addresses(&self.network, has_secret).await {
                Ok(addresses) => addresses,
                Err(error) if error.kind() == ErrorKind::Config => return Err(error),
                Err(error) => {
                    self.obstacle = error.to_string();
                    return Ok(None);
                }
            },
        };
        let cannot_join = format!("rank {} cannot join the job at {}", self.identity.rank, self.root);
        let mut faults = match dial::race(addresses, &self.authenticator, Some(ATTEMPT)).await {
            Ok((socket, address)) => {
                if !has_secret && socket.is_local() {
                    require_same_user(socket.raw()).map_err(|why| {
                        Error::new(
                            ErrorKind::Denied,
                            format!("{cannot_join}: {why}; give both the same TAGWIRE_SECRET"),
                        )
                    })?;
                }
                self.found_at = Some(address);
                return Ok(Some(socket));
            }
            Err(faults) => faults,
        };
        if let Some(verdict) = faults.take_verdict() {
            return Err(verdict.into_error(cannot_join));
        }
        if faults.any(Fault::is_out_of_descriptors) {
            return Err(Error::new(ErrorKind::Io, format!("{cannot_join}: {faults}")));
        }
        if self.found_at.is_some() && faults.any(Fault::is_absence) {
            return Err(lost(0, faults));
        }
        // A restarted rank 0 may have the old name and a new address.
        self.found_at.take_if(|address| self.identity.expects_restarts && !matches!(address, Address::Local(_)));
        if !self.met_other_job {
            self.obstacle = format!("{faults}{}", advice(&faults));
        }
        if let (Some(forwarder), None) = (&self.forwarder, &self.found_at) {
            self.forwarded_to = forwarder.ask().await;
        }
        Ok(None)
    }

    /// Waits until rank 0 sends something or hangs up. Between rounds, either means failure. Cancel-safe.
    pub async fn failure_arrived(&self) {
        match &self.socket {
            Some(socket) => socket.readable().await,
            None => std::future::pending().await,
        }
    }

    pub async fn read_failure(&mut self) -> Error {
        self.over = true;
        let Some(socket) = self.socket.take() else { return malformed() };
        match socket.recv::<Response>().await {
            Ok((Reply::Failed(error), _)) => error,
            Ok(_) => malformed(),
            Err(fault) => lost(0, fault),
        }
    }

    /// Tells rank 0 that this rank is leaving, and returns rank 0's account of why, if there is one to be had.
    pub async fn fail(&mut self, message: Message, error: Error) -> Error {
        if self.over {
            return error;
        }
        if self.found_at.is_none() {
            let text = format!("rank 0 never turned up at {}, and {error}: {}", self.root, self.obstacle);
            return Error::new(error.kind(), text).with_rank(0);
        }
        // The result of an earlier message may come first.
        let account = async {
            self.ask(message.clone()).await?;
            self.ask(message).await
        };
        timeout(EXPLANATION_TIMEOUT, account).await.ok().and_then(Result::err).unwrap_or(error)
    }
}

/// What the faults at the root's addresses point to, as the end of a sentence.
fn advice(faults: &Faults) -> &'static str {
    if faults.any(|fault| matches!(fault, Fault::Refused(_))) {
        ""
    } else if faults.any(Fault::is_absence) {
        "; rank 0 has ended, or has not called tagwire::init yet"
    } else if faults.are_all_on_this_machine() {
        "; rank 0 may be stopped"
    } else {
        "; its host is down, it is stopped, or a firewall drops this port"
    }
}
