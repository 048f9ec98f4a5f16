//! Serving all of a worker's peers from one place.

use std::sync::Arc;

use super::handle::Handle;
use crate::proto::{ConnId, Endpoint, Route, context};
use crate::{MessageStream, Peer, RecvFuture, RequestStream, TagFilter, Worker};

const ANY_PEER: Route = Route::Peer { conn: ConnId::ANY, context: context::PLAIN };

impl Worker {
    fn all_peers(&self) -> Arc<Handle> {
        Handle::new(self.clone(), Endpoint::Peer(ConnId::ANY))
    }

    /// Receives the oldest matching message from any of this worker's peers, even one that waits to be accepted.
    /// [`Worker::peer`] turns its [`source`](crate::Message::source) into somebody to answer.
    ///
    /// Peers that close or die do not fail it, and neither does having none: [`Peer::closed`] tells of those. Messages
    /// of groups never match.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message.
    pub fn recv(&self, tag: impl Into<TagFilter>) -> RecvFuture {
        RecvFuture::start(&self.all_peers(), ANY_PEER, tag.into())
    }

    /// [`Worker::recv`] over and over, as a stream, which no peer's departure ends.
    pub fn messages(&self, tag: impl Into<TagFilter>) -> MessageStream {
        MessageStream::new(self.all_peers(), ANY_PEER, tag.into())
    }

    /// The calls of all this worker's peers whose method matches, as a stream, which no peer's departure ends.
    pub fn requests(&self, method: impl Into<TagFilter>) -> RequestStream {
        RequestStream::new(self.all_peers(), ConnId::ANY, method.into())
    }

    /// A clone of the peer with this [`id`](Peer::id); `None` once its last clone has been dropped.
    pub fn peer(&self, id: usize) -> Option<Peer> {
        let conn = self.reactor().lock_even_if_poisoned().engine.share_peer(id)?;
        Some(Peer::new(self.clone(), conn))
    }
}
