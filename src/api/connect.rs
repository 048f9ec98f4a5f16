//! Listening for peers, and connecting to them.
//!
//! The work is done on the worker's set-up thread, so these futures need no particular executor.

use super::{Listener, Peer, Worker};
use crate::{Result, setup::peers};

impl Worker {
    /// Listens for peers at `host:port`. Port 0 takes a free one.
    ///
    /// If the worker has a [secret](crate::Builder::secret), only its holders are admitted; otherwise anybody is who
    /// can reach the port. Traffic is not encrypted.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed address, `Unavailable` for a name that does not resolve, and `Io` if the address
    /// is taken or is not this machine's.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing listening.
    pub fn listen(&self, address: impl ToString) -> impl Future<Output = Result<Listener>> + Send + 'static {
        let worker = self.clone();
        let task = self.setup().spawn(peers::listen(self.reactor().clone(), address.to_string()));
        async move { task.await.map(|listening| Listener::new(worker, listening)) }
    }

    /// Connects to the [`Listener`] at `host:port`, over the best transport that both ends have.
    ///
    /// # Errors
    ///
    /// | kind | cause |
    /// |---|---|
    /// | `InvalidInput` | the address is malformed |
    /// | `Io` | nobody listens there; the call does not wait for a listener to appear |
    /// | `TimedOut` | there is no answer within the peer timeout |
    /// | `Denied` | the two ends do not have the same secret |
    /// | `Protocol` | the other end is not a tagwire listener, or speaks another version |
    /// | `Unavailable` | the name does not resolve, or no transport suits both ends; the text says why for each |
    ///
    /// # Cancel safety
    ///
    /// Dropping the future abandons the attempt. The listener may still accept a peer, and finds it gone.
    pub fn connect(&self, address: impl ToString) -> impl Future<Output = Result<Peer>> + Send + 'static {
        let worker = self.clone();
        let task = self.setup().spawn(peers::connect(self.reactor().clone(), address.to_string()));
        async move { task.await.map(|connection| Peer::new(worker, connection.claim())) }
    }
}
