//! The accepting side of a service.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, net::SocketAddr};

use futures::stream::{BoxStream, Fuse, FusedStream};
use futures::{Stream, StreamExt};

use super::{Peer, Worker};
use crate::{Error, ErrorKind, Result, setup::listening::Listening};

/// A port on which other processes connect. Made by [`Worker::listen`].
///
/// Connections are set up in the background, whether or not anybody waits in [`accept`](Listener::accept); once 128
/// are waiting to be accepted, further ones wait to be set up. Dropping the listener frees the port at once and closes
/// the connections that were never accepted. Accepted peers live on.
pub struct Listener {
    pub(super) listening: Listening,
    worker: Worker,
}

impl Listener {
    pub(super) fn new(worker: Worker, listening: Listening) -> Listener {
        Listener { listening, worker }
    }

    /// Waits for the next peer. A connection that fails its handshake never shows here, nor does a passing shortage
    /// of descriptors.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no peer.
    pub async fn accept(&self) -> Result<Peer> {
        self.worker.check_origin()?;
        let arrival = self.listening.accept().await;
        let stopped = || Error::new(ErrorKind::Closed, format!("the listener on {} has stopped", self.local_addr()));
        Ok(Peer::new(self.worker.clone(), arrival.ok_or_else(stopped)?))
    }

    /// [`accept`](Listener::accept) over and over, as a stream that owns the listener, and ends after an error.
    pub fn incoming(self) -> Incoming {
        let next = async |listener: Listener| Ok(Some((listener.accept().await?, listener)));
        Incoming(futures::stream::try_unfold(self, next).boxed().fuse())
    }

    /// The address that it listens on, with the port that the system chose if 0 was asked for; `0.0.0.0:0` for a Unix
    /// socket.
    pub fn local_addr(&self) -> SocketAddr {
        self.listening.address
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}

/// The peers that connect to a [`Listener`], from [`Listener::incoming`].
///
/// # Cancel safety
/// Dropping a `next()` loses no peer. Dropping the stream drops the listener.
#[must_use = "a stream accepts nothing until it is polled"]
pub struct Incoming(Fuse<BoxStream<'static, Result<Peer>>>);

impl Stream for Incoming {
    type Item = Result<Peer>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Peer>>> {
        self.0.poll_next_unpin(cx)
    }
}

impl FusedStream for Incoming {
    fn is_terminated(&self) -> bool {
        self.0.is_terminated()
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").finish_non_exhaustive()
    }
}
