//! Reaches one service that may be behind any of several addresses.

use std::{
    fmt, io,
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{sleep, timeout};

use super::{Fault, address::Address, auth::Authenticator, socket::Socket, thread::off_thread};
use crate::{Error, ErrorKind, Result};

/// The head start of each address over the next, so that the better one wins if it works.
const HEAD_START: Duration = Duration::from_millis(50);
/// How often to dial again after a hang-up during the handshake, which a full accept loop causes.
const RETRIES: u32 = 4;

/// What went wrong at each address that was tried.
#[derive(Debug, Default)]
pub(crate) struct Faults(pub Vec<(Address, Fault)>);

impl Faults {
    pub fn any(&self, test: impl Fn(&Fault) -> bool) -> bool {
        self.0.iter().any(|(_, fault)| test(fault))
    }

    pub fn are_all_on_this_machine(&self) -> bool {
        !self.0.iter().any(|(address, _)| matches!(address, Address::Tcp(tcp) if !tcp.ip().is_loopback()))
    }

    /// What the faults at a rank's addresses point to, as the end of a sentence. A firewall is named only if one could
    /// cause them.
    pub fn advice(&self) -> &'static str {
        if self.are_all_on_this_machine() || self.any(Fault::is_hang_up) {
            "; it has most likely ended, and its own output says why"
        } else if self.any(Fault::is_absence) {
            "; it has most likely ended; if it still runs, a firewall rejects its port (see TAGWIRE_PORTS)"
        } else {
            "; if its host is up, check the firewall (TAGWIRE_PORTS) and the choice of network (TAGWIRE_INTERFACES)"
        }
    }

    /// Removes and returns a final refusal, such as for a wrong secret. It came from the right service, so neither
    /// another address nor a later try would help.
    pub fn take_verdict(&mut self) -> Option<Fault> {
        let is_verdict = |fault: &Fault| !matches!(fault, Fault::Io(_)) && !fault.is_absence();
        self.0.iter().position(|(_, fault)| is_verdict(fault)).map(|index| self.0.remove(index).1)
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<_> = self.0.iter().map(|(address, fault)| format!("{address}: {fault}")).collect();
        f.write_str(&each.join("; "))
    }
}

/// Tries the addresses side by side, and returns the first on which the handshake succeeds.
///
/// Without `patience`, a host that has answered may take for ever over the handshake, since its process may be stopped.
pub(crate) async fn race(
    addresses: Vec<Address>,
    authenticator: &Authenticator,
    patience: Option<Duration>,
) -> Result<(Socket, Address), Faults> {
    let attempt = async |address: Address| {
        let result = timeout(patience.unwrap_or(Duration::MAX), reach(&address, authenticator)).await;
        (address, result.unwrap_or_else(|_| Err(no_answer().into())))
    };
    let (mut waiting, mut running, mut faults) = (addresses.into_iter(), FuturesUnordered::new(), Faults::default());
    loop {
        running.extend(waiting.next().map(attempt));
        tokio::select! {
            finished = running.next() => match finished {
                Some((address, Ok(socket))) => return Ok((socket, address)),
                Some((address, Err(fault))) => faults.0.push((address, fault)),
                None => return Err(faults),
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

async fn reach(address: &Address, authenticator: &Authenticator) -> Result<Socket, Fault> {
    let once = async || {
        let patience = authenticator.silence.unwrap_or(authenticator.peer_timeout);
        let socket = timeout(patience, Socket::connect(address)).await.map_err(|_| no_answer())??;
        authenticator.as_dialer(&socket).await.map(|()| socket)
    };
    let mut backoff = Backoff::default();
    for _ in 0..RETRIES {
        match once().await {
            Err(fault) if fault.is_hang_up() => backoff.wait().await,
            result => return result,
        }
    }
    once().await
}

fn no_answer() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "no answer")
}

/// Pauses that start short, since most waits are for a process that is just starting, and grow to a fifth of a second.
#[derive(Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub async fn wait(&mut self) {
        self.0 = (self.0 * 3 / 2).clamp(Duration::from_millis(1), Duration::from_millis(200));
        sleep(self.0).await;
    }
}

/// Splits `host:port` or `[host]:port`.
pub(crate) fn split(address: &str) -> Result<(&str, u16)> {
    let parts = address.trim().rsplit_once(':').and_then(|(host, port)| {
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
        let plausible = !host.is_empty() && !host.contains(|c: char| c.is_whitespace() || "/[]\0".contains(c));
        Some((host, port.parse().ok()?)).filter(|_| plausible)
    });
    parts.ok_or_else(|| {
        let text = format!("{address:?} is not an address; write host:port, as in 127.0.0.1:7000 or [::1]:7000");
        Error::new(ErrorKind::InvalidInput, text)
    })
}

/// The addresses of `host`, of which there is at least one.
pub(crate) async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    if let Ok(literal) = host.parse() {
        return Ok(vec![SocketAddr::new(literal, port)]);
    }
    let name = host.to_owned();
    let why = match off_thread(move || (name, port).to_socket_addrs().map(Vec::from_iter)).await? {
        Ok(addresses) if !addresses.is_empty() => return Ok(addresses),
        Ok(_) => "it has no address".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::new(ErrorKind::Unavailable, format!("cannot resolve {host:?}: {why}")))
}
