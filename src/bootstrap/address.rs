//! The root's address: what rank 0 listens on during the bootstrap, and what the other ranks dial.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
};

use crate::{
    Error, ErrorKind, Result,
    config::Secret,
    setup::{
        codec::wire,
        dial,
        network::{self, EVERYWHERE, LOOPBACK, Network},
        socket::Address,
    },
};

pub(super) const MAKE_A_SECRET: &str = "a job on several machines needs the same TAGWIRE_SECRET in every rank; \
    make one with: export TAGWIRE_SECRET=$(head -c 24 /dev/urandom | base64)";

/// All that a process needs in order to find its job.
#[derive(Debug)]
pub(super) struct JobSpec {
    pub rank: usize,
    pub size: usize,
    pub root: RootAddress,
    /// Tells this job from others that may use the same root address.
    pub label: String,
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

    /// Rank 0's sockets. Without a secret a job cannot span machines, so they are then on loopback whatever was asked.
    pub fn listen(&self, network: &Network, has_secret: bool) -> Result<Vec<socket2::Socket>> {
        let opened = match self {
            RootAddress::Local(name) => Address::Local(name.clone()).listen().map(|listener| vec![listener]),
            RootAddress::Advertised((_, port)) => return Ok(network.open_to_others(*port)?.listeners),
            RootAddress::Host((host, ports)) => {
                let addresses = match host.parse::<IpAddr>() {
                    Ok(literal) if literal.is_loopback() || has_secret => &[literal][..],
                    Ok(literal) if !network.is_own(literal) => &[literal][..],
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
            let advice = match error.kind() {
                io::ErrorKind::AddrInUse => "either two processes are rank 0, or TAGWIRE_ROOT needs another port",
                io::ErrorKind::AddrNotAvailable => "TAGWIRE_ROOT must name the machine on which rank 0 runs",
                _ => return Error::io(format_args!("rank 0 cannot listen at {self}"), error),
            };
            Error::new(ErrorKind::Config, format!("rank 0 cannot listen at {self}: {error}; {advice}"))
        })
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
                    let text = format!("rank 0 is on another machine ({self}), and {MAKE_A_SECRET}");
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
