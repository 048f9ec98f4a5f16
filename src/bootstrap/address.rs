//! The root's address: what rank 0 listens on during the bootstrap, and what the other ranks dial.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
};

use crate::{
    Error, ErrorKind, Result,
    config::Secret,
    setup::{
        address::Address,
        codec::wire,
        dial,
        network::{self, EVERYWHERE, LOOPBACK, Network},
    },
};

/// What to tell the user of a job that spans machines without a secret.
pub(super) fn secret_advice() -> String {
    // `TAGWIRE_SECRET=$(cat FILE)` leaves the variable empty if this machine lacks the file.
    let remedy = match std::env::var_os("TAGWIRE_SECRET") {
        Some(_) => "here it is set but empty, so check the command or file that should give it",
        None => "make one with: export TAGWIRE_SECRET=$(head -c 24 /dev/urandom | base64)",
    };
    format!("a job on several machines needs the same TAGWIRE_SECRET in every rank; {remedy}")
}

/// All that a process needs in order to find its job.
#[derive(Debug)]
pub(super) struct JobSpec {
    pub rank: usize,
    pub size: usize,
    pub root: RootAddress,
    /// Whether `root` was worked out from the launcher's variables, rather than given.
    pub root_is_derived: bool,
    /// Goes into the handshake, so that a client passes over the root of another job whose derived ports overlap.
    pub label: String,
    /// The launcher's name for the job. Two processes that both have one join only if it is the same.
    pub job: Option<String>,
    pub secret: Option<Secret>,
    /// In rank 0, the root's sockets if they are open already.
    pub listeners: Vec<socket2::Socket>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum RootAddress {
    /// An abstract Unix socket.
    Local(String),
    /// A host's name or address. Rank 0 takes the first of the ports that is free.
    Host((String, Vec<u16>)),
    /// The addresses and port that rank 0 has published through the launcher.
    Advertised((Vec<IpAddr>, u16)),
}
wire!(enum RootAddress { 0 => Local(name), 1 => Host(host), 2 => Advertised(addresses) });

impl JobSpec {
    /// A copy for one bootstrap, which takes the open sockets along.
    pub fn for_attempt(&mut self) -> JobSpec {
        JobSpec { listeners: std::mem::take(&mut self.listeners), ..self.without_listeners() }
    }

    pub fn without_listeners(&self) -> JobSpec {
        let (root, label, job, secret) = (self.root.clone(), self.label.clone(), self.job.clone(), self.secret.clone());
        JobSpec { root, label, job, secret, listeners: Vec::new(), ..*self }
    }

    /// Rank 0's sockets. Without a secret a job cannot span machines, so they are then on loopback whatever was asked.
    pub fn listen(&self, network: &Network) -> Result<Vec<socket2::Socket>> {
        let (root, has_secret) = (&self.root, self.secret.is_some());
        let opened = match root {
            RootAddress::Local(name) => Address::Local(name.clone()).listen().map(|listener| vec![listener]),
            RootAddress::Advertised((_, port)) => return Ok(network.open_to_others(Some(*port))?.listeners),
            RootAddress::Host((host, ports)) => {
                let addresses = match host.parse::<IpAddr>() {
                    // The other ranks will be forwarded from there.
                    Ok(literal) if !network.is_own(literal) && self.root_is_derived && has_secret => &EVERYWHERE,
                    Ok(literal) if literal.is_loopback() || has_secret || !network.is_own(literal) => &[literal][..],
                    _ if !has_secret || is_localhost(host) => &LOOPBACK,
                    // A machine's own name often resolves to loopback on it, or not at all until it has started.
                    _ => &EVERYWHERE,
                };
                let mut opened = Err(io::ErrorKind::AddrInUse.into());
                for &port in ports {
                    opened = opened.or_else(|_| network::listen_on_first(addresses, port));
                }
                opened.map(|bound| bound.listeners)
            }
        };
        opened.map_err(|error| {
            let advice = match (error.kind(), self.root_is_derived, root) {
                (io::ErrorKind::AddrInUse, false, _) => {
                    "either two processes are rank 0, or another job or program has this TAGWIRE_ROOT".into()
                }
                (io::ErrorKind::AddrInUse, true, RootAddress::Local(_)) => "two processes are rank 0".into(),
                (io::ErrorKind::AddrInUse, true, _) => "choose other ports with TAGWIRE_PORTS".into(),
                (io::ErrorKind::AddrNotAvailable, false, _) => {
                    "TAGWIRE_ROOT must name the machine on which rank 0 runs".into()
                }
                (io::ErrorKind::AddrNotAvailable, true, _) => {
                    format!("that is another machine, and {}", secret_advice())
                }
                _ => return Error::io(format_args!("rank 0 cannot listen at {root}"), error),
            };
            Error::new(ErrorKind::Config, format!("rank 0 cannot listen at {root}: {error}; {advice}"))
        })
    }
}

impl RootAddress {
    /// Reads `TAGWIRE_ROOT`.
    pub fn parse(text: &str) -> Result<RootAddress> {
        if let Some(name) = text.strip_prefix('@') {
            return Ok(RootAddress::Local(name.to_ascii_lowercase()));
        }
        let (host, port) =
            dial::split(text).map_err(|why| Error::new(ErrorKind::Config, format!("TAGWIRE_ROOT: {why}")))?;
        Ok(RootAddress::Host((host.to_owned(), vec![port])))
    }

    /// Whether the address could be meant for other machines, rather than for this one alone.
    pub fn may_span_machines(&self) -> bool {
        match self {
            RootAddress::Local(_) => false,
            RootAddress::Host((host, _)) => {
                !is_localhost(host) && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
            }
            RootAddress::Advertised(_) => true,
        }
    }

    /// What another rank should dial. Only a `Config` error is final: a name may begin to resolve later.
    pub async fn addresses(&self, network: &Network, has_secret: bool) -> Result<Vec<Address>> {
        let (ips, ports) = match self {
            RootAddress::Local(name) => return Ok(vec![Address::Local(name.clone())]),
            RootAddress::Advertised((ips, port)) => (ips.clone(), &[*port][..]),
            RootAddress::Host((host, ports)) if is_localhost(host) => (LOOPBACK.to_vec(), &ports[..]),
            RootAddress::Host((host, ports)) => {
                let ips: Vec<_> = dial::resolve(host, 0).await?.iter().map(SocketAddr::ip).collect();
                if has_secret || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
                    (ips, &ports[..])
                } else if ips.iter().any(|&ip| network.is_own(ip)) {
                    (LOOPBACK.to_vec(), &ports[..])
                } else {
                    let text = format!("rank 0 is on another machine ({self}), and {}", secret_advice());
                    return Err(Error::new(ErrorKind::Config, text));
                }
            }
        };
        Ok(ports.iter().flat_map(|&port| ips.iter().map(move |&ip| Address::Tcp((ip, port).into()))).collect())
    }
}

fn is_localhost(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
}

impl fmt::Display for RootAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<String> = match self {
            RootAddress::Local(name) => vec![format!("@{name}")],
            RootAddress::Host((host, ports)) if host.contains(':') => {
                ports.iter().map(|p| format!("[{host}]:{p}")).collect()
            }
            RootAddress::Host((host, ports)) => ports.iter().map(|port| format!("{host}:{port}")).collect(),
            RootAddress::Advertised((ips, port)) => {
                ips.iter().map(|&ip| SocketAddr::new(ip, *port).to_string()).collect()
            }
        };
        f.write_str(&each.join(" or "))
    }
}
