//! Listening for peers, and connecting to them.
//!
//! The work is done on the worker's set-up thread, so these futures need no particular executor.

use std::pin::Pin;

use super::{Listener, Peer, Worker};
use crate::Result;
use crate::setup::{listening::Listening, peers};

/// Unlike an `impl Future`, it has no part in the lifetimes of the worker or of the address.
type Detached<T> = Pin<Box<dyn Future<Output = Result<T>> + Send + Sync>>;

impl Worker {
    /// Listens for peers at `host:port`, or at the Unix socket `unix:PATH`. Port 0 takes a free one.
    ///
    /// If the worker has a [secret](crate::Builder::secret), only its holders are admitted; otherwise anybody is who
    /// can reach the port. Traffic is in clear text, unless the worker [encrypts](crate::Builder::encrypt).
    ///
    /// A socket file that nobody listens on is replaced. The new one stays when the listener ends.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed address, `Unavailable` for a name that does not resolve, `Io` if the address is
    /// taken or is not this machine's, and `Config` for encryption with neither a secret nor a certificate.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing listening.
    pub fn listen(&self, address: impl ToString) -> Detached<Listener> {
        let worker = self.clone();
        let task = self.setup().spawn(Listening::at(self.reactor().clone(), address.to_string()));
        Box::pin(async move { task.await.map(|listening| Listener::new(worker, listening)) })
    }

    /// As [`listen`](Worker::listen), on a socket that listens already: one with `SO_REUSEPORT`, or one from a service
    /// manager. The socket is made non-blocking. When the listener ends it is only closed, so other processes that have
    /// it go on listening.
    pub fn listen_on(&self, socket: std::net::TcpListener) -> Result<Listener> {
        let listening = self.setup().enter(|| Listening::on(self.reactor().clone(), socket.into()))??;
        Ok(Listener::new(self.clone(), listening))
    }

    /// Connects to the [`Listener`] at `host:port` or `unix:PATH`, over the best transport that both ends have.
    ///
    /// # Errors
    ///
    /// | kind | cause |
    /// |---|---|
    /// | `InvalidInput` | the address is malformed |
    /// | `Io` | nobody listens there; the call does not wait for a listener to appear |
    /// | `TimedOut` | there is no answer within the peer timeout |
    /// | `Denied` | the two ends do not have the same secret, only one encrypts, or a certificate is refused |
    /// | `Config` | this end encrypts with neither a secret nor roots |
    /// | `Protocol` | the other end is not a tagwire listener, or speaks another version |
    /// | `Unavailable` | the name does not resolve, the listener has all the clients that it may, or no transport suits both ends |
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt. The listener may still accept a peer, and finds it gone.
    pub fn connect(&self, address: impl ToString) -> Detached<Peer> {
        let worker = self.clone();
        let task = self.setup().spawn(peers::connect(self.reactor().clone(), address.to_string(), None));
        Box::pin(async move { task.await.map(|connection| Peer::new(worker, connection.claim())) })
    }
}
