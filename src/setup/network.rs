//! This process's view of the network: where it is, and on which addresses a job may reach it.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
};

use super::address::Address;
use crate::{
    Error, ErrorKind, Result,
    config::{Config, Interfaces},
};

pub(crate) const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// The first takes IPv4 too; the second is for kernels without IPv6.
pub(crate) const EVERYWHERE: [IpAddr; 2] = [IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::UNSPECIFIED)];
/// Keeps rank 0's entry in a PMI store within the 1,024 bytes that Slurm reads.
const MOST_ADVERTISED: usize = 16;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// Bridges with these names usually lead only to the machine's own containers, so they are tried last.
const INWARD_PREFIXES: [&str; 8] = ["docker", "br-", "veth", "virbr", "cni", "podman", "lxcbr", "lxdbr"];

/// Identifies a network namespace on one machine: it is equal for processes that share a loopback interface.
pub(crate) type Place = [u8; 16];

#[derive(Clone, Debug)]
pub(crate) struct Network {
    /// Each interface address with its interface's name, the most promising first.
    addresses: Vec<(String, IpAddr)>,
    choice: Interfaces,
    /// `TAGWIRE_PORTS`.
    ports: Option<RangeInclusive<u16>>,
}

/// Sockets that listen on one port, and the addresses to advertise for them.
pub(crate) struct BoundSockets {
    pub listeners: Vec<socket2::Socket>,
    pub addresses: Vec<IpAddr>,
    pub port: u16,
}

impl Network {
    /// Fails if the user's choice of interfaces matches none.
    pub fn survey(config: &Config) -> Result<Network> {
        let choice = &config.interfaces;
        // A sandbox may forbid the listing; a job on one machine works all the same.
        let found = if_addrs::get_if_addrs().inspect_err(|error| tracing::debug!(%error, "cannot list interfaces"));
        let mut found = found.unwrap_or_default();
        // These cannot be bound without a scope, and are listed if any crate of the program asks `if-addrs` for them.
        found.retain(|each| !(each.ip().is_ipv6() && each.is_link_local()));
        found.sort_by_key(|each| {
            let inward = INWARD_PREFIXES.iter().any(|prefix| each.name.starts_with(prefix));
            (inward, !each.is_oper_up(), each.is_link_local(), each.ip().is_ipv6())
        });
        let addresses = found.into_iter().map(|each| (each.name.clone(), each.ip())).collect();
        let network = Network { addresses, choice: choice.clone(), ports: config.ports.clone() };
        if choice.is_set() && network.chosen().next().is_none() {
            return Err(network.unusable("matches no interface"));
        }
        Ok(network)
    }

    pub fn place(&self) -> Place {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
        hasher.update(fs::read_link("/proc/self/ns/net").unwrap_or_default().as_os_str().as_encoded_bytes());
        // Virtual machines that were cloned from a snapshot differ in nothing else.
        hasher.update(format!("{:?}", self.addresses).as_bytes());
        let hash = hasher.finalize();
        std::array::from_fn(|index| hash.as_bytes()[index])
    }

    /// Whether connecting to `address` would lead back to this machine.
    pub fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || address.is_unspecified() || self.addresses.iter().any(|&(_, own)| own == address)
    }

    fn chosen(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter(|(name, address)| self.choice.admits(name, *address)).map(|&(_, address)| address)
    }

    /// The addresses at which other machines may reach this one.
    pub fn advertised(&self) -> Result<Vec<IpAddr>> {
        let addresses: Vec<_> = self.chosen().filter(|address| !address.is_loopback()).take(MOST_ADVERTISED).collect();
        if addresses.is_empty() {
            return Err(self.unusable("leaves no interface by which the job's other machines could reach this one"));
        }
        Ok(addresses)
    }

    /// Those of another host's `advertised` addresses that are worth dialling. One that this host has too, such as
    /// docker0's, leads back here, so it is left out. If that leaves none, the other host is this one.
    pub fn worth_dialling(&self, advertised: &[IpAddr]) -> Vec<IpAddr> {
        let foreign: Vec<_> = advertised.iter().copied().filter(|&address| !self.is_own(address)).collect();
        if foreign.is_empty() { advertised.to_vec() } else { foreign }
    }

    /// Listens for the ranks of this machine, on a free port.
    pub fn open_to_this_machine(&self) -> Result<BoundSockets> {
        self.on_a_port(None, |port| listen_on_first(&LOOPBACK, port))
    }

    /// Listens for other machines on `port`, or else on a free one.
    pub fn open_to_others(&self, port: Option<u16>) -> Result<BoundSockets> {
        let addresses = self.advertised()?;
        let listen = |port| match self.choice.is_set() {
            true => listen_on_all(&addresses, port),
            false => listen_on_first(&EVERYWHERE, port),
        };
        let bound = self.on_a_port(port, listen)?;
        Ok(BoundSockets { addresses, ..bound })
    }

    /// Calls `listen` with `port` if there is one, and otherwise with the allowed ports until one is free.
    fn on_a_port(&self, port: Option<u16>, listen: impl Fn(u16) -> io::Result<BoundSockets>) -> Result<BoundSockets> {
        let failed = |error| Error::io("cannot listen for the job's other ranks", error);
        let (None, Some(range)) = (port, &self.ports) else { return listen(port.unwrap_or(0)).map_err(failed) };
        let mut why = "are all in use here; allow one for each rank of this machine (two to rejoin), and two more";
        // Two processes that take a port at the same moment may both lose it, so there is a second pass.
        for port in range.clone().chain(range.clone()) {
            match listen(port) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && port < FIRST_UNPRIVILEGED_PORT => {
                    why = "are in use or only for root; choose ports from 1024 up";
                }
                result => return result.map_err(failed),
            }
        }
        let text = format!("the ports of TAGWIRE_PORTS={}-{} {why}", range.start(), range.end());
        Err(Error::new(ErrorKind::Config, text))
    }

    fn unusable(&self, what: &str) -> Error {
        let all: Vec<_> = self.addresses.iter().map(|(name, address)| format!("{name} {address}")).collect();
        let all = if all.is_empty() { "none".into() } else { all.join(", ") };
        if self.choice.is_set() {
            Error::new(ErrorKind::Config, format!("TAGWIRE_INTERFACES={} {what} (found {all})", self.choice))
        } else {
            Error::new(ErrorKind::Unavailable, format!("the network's set-up {what} (found {all})"))
        }
    }
}

/// Listens on the first of `addresses` that this machine has.
pub(crate) fn listen_on_first(addresses: &[IpAddr], port: u16) -> io::Result<BoundSockets> {
    let mut first_error = None;
    for &address in addresses {
        match listen_on_all(&[address], port) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => first_error = first_error.or(Some(error)),
            result => return result,
        }
    }
    Err(first_error.unwrap_or(io::ErrorKind::AddrNotAvailable.into()))
}

fn listen_on_all(addresses: &[IpAddr], port: u16) -> io::Result<BoundSockets> {
    let attempt = || {
        let mut bound = BoundSockets { listeners: Vec::new(), addresses: addresses.to_vec(), port };
        for &address in addresses {
            let listener = Address::Tcp(SocketAddr::new(address, bound.port)).listen()?;
            bound.port = local_address(&listener)?.port();
            bound.listeners.push(listener);
        }
        Ok(bound)
    };
    // A port that is free on the first address may be taken on another.
    let taken = |result: &io::Result<_>| result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
    let retries = if port == 0 { 8 } else { 0 };
    (0..retries).map(|_| attempt()).find(|result| !taken(result)).unwrap_or_else(attempt)
}

fn local_address(socket: &socket2::Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput.into())
}
