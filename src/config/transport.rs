//! The names of the transports and I/O drivers.

use std::{fmt, str::FromStr};

use crate::{Error, ErrorKind};

/// What carries a connection's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, between processes of one user on one machine.
    Shm,
    /// TCP.
    Tcp,
    /// RDMA over InfiniBand or RoCE.
    Verbs,
}

impl Transport {
    /// Every transport, the most preferred first.
    pub(crate) const BY_PREFERENCE: [Transport; 3] = [Transport::Shm, Transport::Verbs, Transport::Tcp];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Transport::Shm => "shm",
            Transport::Tcp => "tcp",
            Transport::Verbs => "verbs",
        })
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Transport, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "shm" => Ok(Transport::Shm),
            "tcp" => Ok(Transport::Tcp),
            "verbs" => Ok(Transport::Verbs),
            _ => Err(Error::new(ErrorKind::Config, format!("{text:?} is not a transport (shm, tcp or verbs)"))),
        }
    }
}

/// How TCP sockets are read and written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IoDriver {
    /// io_uring.
    Uring,
    /// Plain system calls, with epoll for readiness.
    Epoll,
}

impl fmt::Display for IoDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            IoDriver::Uring => "uring",
            IoDriver::Epoll => "epoll",
        })
    }
}

impl FromStr for IoDriver {
    type Err = Error;

    fn from_str(text: &str) -> Result<IoDriver, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "uring" | "io_uring" => Ok(IoDriver::Uring),
            "epoll" => Ok(IoDriver::Epoll),
            _ => Err(Error::new(ErrorKind::Config, format!("{text:?} is not an I/O driver (uring or epoll)"))),
        }
    }
}

/// Some of the transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransportSet(u8);

impl TransportSet {
    pub const ALL: TransportSet = TransportSet(0b111);

    pub fn contains(self, transport: Transport) -> bool {
        self.0 & Self::bit(transport) != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The members, the most preferred first.
    pub fn iter(self) -> impl Iterator<Item = Transport> {
        Transport::BY_PREFERENCE.into_iter().filter(move |&transport| self.contains(transport))
    }

    fn bit(transport: Transport) -> u8 {
        1 << transport as u8
    }

    /// Reads `shm,tcp`, `all`, or an exclusion such as `^verbs` or `^shm,verbs`.
    pub(super) fn parse(text: &str) -> Result<TransportSet, String> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(TransportSet::ALL);
        }
        let (excluding, items) = super::units::list(text)?;
        let named = items.into_iter().map(str::parse).collect::<Result<TransportSet, Error>>();
        let named = named.map_err(|error| error.to_string())?;
        let set = if excluding { TransportSet(Self::ALL.0 & !named.0) } else { named };
        if set.is_empty() { Err("it leaves no transport".into()) } else { Ok(set) }
    }
}

impl FromIterator<Transport> for TransportSet {
    fn from_iter<I: IntoIterator<Item = Transport>>(transports: I) -> TransportSet {
        TransportSet(transports.into_iter().fold(0, |bits, transport| bits | Self::bit(transport)))
    }
}

impl fmt::Display for TransportSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.iter().map(|transport| transport.to_string()).collect::<Vec<_>>().join(","))
    }
}
