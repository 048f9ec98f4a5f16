//! A link of any kind.

use crate::memory::pool::Pool;
use crate::proto::wire::Version;
use crate::transport::{Context, Loopback, Polling, Transport};
use crate::{shm, tcp, verbs};

/// What the two ends of a connection have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub version: Version,
    pub max_message_size: u64,
    /// Pool buffers may be handed over as views.
    pub views: bool,
}

/// A way to one other process.
#[derive(Debug)]
// A tag of its own is quicker to test than one that is folded into a field of the largest variant.
#[repr(u8)]
pub enum Link {
    Shm(shm::Link),
    Tcp(tcp::Link),
    Verbs(verbs::Link),
    Loopback(Loopback),
    Gone(Gone),
}

/// Evaluates `$body` with `$link` bound to the [`Transport`] within a [`Link`].
macro_rules! with_transport {
    ($any:expr, |$link:ident| $body:expr) => {
        match $any {
            Link::Shm($link) => $body,
            Link::Tcp($link) => $body,
            Link::Verbs($link) => $body,
            Link::Loopback($link) => $body,
            Link::Gone($link) => $body,
        }
    };
}
pub(super) use with_transport;

impl Link {
    /// A link from a rank to itself.
    pub fn loopback() -> Link {
        Link::Loopback(Loopback::default())
    }

    /// The link, allowed what the two ends have agreed on. `peer` names the other end in logs.
    pub fn on_terms(mut self, terms: Terms, pool: &Pool, peer: &str) -> Link {
        if terms.views {
            with_transport!(&mut self, |link| link.trust(pool, peer));
        }
        self
    }

    pub fn transport(&self) -> Option<crate::Transport> {
        match self {
            Link::Loopback(_) | Link::Shm(_) => Some(crate::Transport::Shm),
            Link::Tcp(_) => Some(crate::Transport::Tcp),
            Link::Verbs(_) => Some(crate::Transport::Verbs),
            Link::Gone(_) => None,
        }
    }

    pub(super) fn gone(lost_bytes: usize) -> Link {
        Link::Gone(Gone { lost_bytes })
    }
}

/// Stands in for a link that has been removed, or not yet added. It takes nothing.
#[derive(Debug)]
pub struct Gone {
    /// The backlog at the removal, which tells the sends that left from those that did not.
    lost_bytes: usize,
}

impl Transport for Gone {
    type Shared = ();

    fn write(&mut self, _: Context<'_, ()>, _: &[u8], _: &[u8]) -> usize {
        0
    }

    fn backlog(&self) -> usize {
        self.lost_bytes
    }

    fn warm(&mut self, _: Context<'_, ()>) -> Polling {
        Polling::Shared
    }
}
