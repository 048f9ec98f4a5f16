//! Why a connection cannot go on.

use crate::{Error, ErrorKind};

#[derive(Debug)]
pub enum Fault {
    /// The other end broke the protocol. The text completes "it sent ".
    Sent(String),
    /// There is no memory for a message of this length, which cannot be left with its sender.
    NoMemory(usize),
}

impl From<String> for Fault {
    fn from(what: String) -> Fault {
        Fault::Sent(what)
    }
}

impl Fault {
    #[cold]
    pub fn stray(frame: &str, id: u64) -> Fault {
        format!("{frame} for the transfer {id}, which expects none").into()
    }

    /// `title` names the other end.
    pub fn into_error(self, title: &str) -> Error {
        match self {
            Fault::Sent(what) => Error::new(ErrorKind::Protocol, format!("{title} broke the protocol: it sent {what}")),
            Fault::NoMemory(len) => {
                let cause = std::io::Error::from_raw_os_error(libc::ENOMEM);
                Error::io(format_args!("cannot keep a message of {len} bytes from {title}"), cause)
            }
        }
    }
}
