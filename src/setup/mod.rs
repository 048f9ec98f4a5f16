//! Makes connections, and hands them to the reactor as finished links.
//!
//! Every connection starts as a TCP or Unix socket. The ends prove the secret (`auth`), exchange offers and move to the best transport
//! that works between them (`negotiate`). All of it is plain tokio code on a thread of the worker's own (`thread`), so
//! a process that is busy computing still answers.
//!
//! - Nothing here reads past the last set-up message: what follows belongs to the link.
//! - The acceptor writes the last message and attaches its link in the same poll. So by the time the dialer finishes,
//!   the other end is ready for traffic.
//! - What an unauthenticated peer can make us hold is bounded in number, bytes and time (`accept`).
//! - Dropping the worker ends the thread, so no long-lived task may hold the worker.

pub(crate) mod accept;
pub(crate) mod address;
pub(crate) mod auth;
pub(crate) mod codec;
pub(crate) mod dial;
pub(crate) mod directory;
pub(crate) mod listening;
pub(crate) mod mesh;
mod negotiate;
pub(crate) mod network;
pub(crate) mod peers;
mod rdma;
mod shared_memory;
pub(crate) mod socket;
pub(crate) mod thread;
pub(crate) mod users;

use std::{fmt, io};

use crate::{Error, ErrorKind, Result, proto::handshake::Refusal};

/// Why a connection did not come about.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The socket failed, or the other end hung up.
    Io(io::Error),
    Refused(Refusal),
    /// A complete error for the user. Trying again would not help.
    Failed(Error),
}

impl Fault {
    /// Whether the other end took the connection and then dropped it, as a full accept loop does.
    pub fn is_hang_up(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        matches!(self, Fault::Io(error) if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe))
    }

    /// Whether the host is up, but nothing listens at the port, or another service does.
    pub fn is_absence(&self) -> bool {
        match self {
            Fault::Io(error) => error.kind() == io::ErrorKind::ConnectionRefused,
            Fault::Refused(refusal) => refusal.is_somebody_else(),
            Fault::Failed(_) => false,
        }
    }

    pub fn is_out_of_descriptors(&self) -> bool {
        matches!(self, Fault::Io(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)))
    }

    /// An error that reads "`doing`: this fault".
    pub fn into_error(self, doing: impl fmt::Display) -> Error {
        let kind = match self {
            Fault::Io(error) if error.kind() == io::ErrorKind::TimedOut => {
                return Error::new(ErrorKind::TimedOut, format!("{doing}: {error}"));
            }
            Fault::Io(error) => return Error::io(doing, error),
            Fault::Refused(ref refusal) => refusal.kind(),
            Fault::Failed(ref error) => error.kind(),
        };
        Error::new(kind, format!("{doing}: {self}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::Io(error) => write!(f, "{error}{}", crate::error::remedy(error)),
            Fault::Refused(refusal) => refusal.fmt(f),
            Fault::Failed(error) => error.fmt(f),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Fault {
        error.downcast().map_or_else(Fault::Io, Fault::Failed)
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Fault {
        Fault::Refused(refusal)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        Fault::Failed(error)
    }
}

/// Bytes from the kernel's generator.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|why| Error::new(ErrorKind::Io, format!("cannot get random bytes: {why}")))?;
    Ok(bytes)
}
