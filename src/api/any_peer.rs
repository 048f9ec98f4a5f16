//! Serving all of a worker's peers from one place.

use std::sync::Arc;

use super::handle::Handle;
use crate::proto::Route;
use crate::proto::wire::context;
use crate::{MessageStream, Peer, RecvFuture, RequestStream, TagFilter, Worker};

/// While it exists, the messages that a stream of all peers would take outlast the peer that sent them.
#[derive(Debug)]
pub(super) struct Interest(Arc<Handle>);

impl Interest {
    fn new(handle: Arc<Handle>, filter: TagFilter) -> Interest {
        let _ = handle.reactor.enter(|core| core.engine.note_stream_of_all_peers(Some(filter.into())));
        Interest(handle)
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        let _ = self.0.reactor.enter(|core| core.engine.note_stream_of_all_peers(None));
    }
}

impl Worker {
    fn all_peers(&self) -> Arc<Handle> {
        Handle::new(self.clone(), None)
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
        RecvFuture::start(&self.all_peers(), Route::peer(None, context::PLAIN), tag.into())
    }

    /// [`Worker::recv`] over and over, as a stream, which no peer's departure ends.
    pub fn messages(&self, tag: impl Into<TagFilter>) -> MessageStream {
        let (handle, filter) = (self.all_peers(), tag.into());
        let interest = Interest::new(handle.clone(), filter);
        MessageStream::new(handle, Route::peer(None, context::PLAIN), filter, Some(interest))
    }

    /// The calls of all this worker's peers whose method matches, as a stream, which no peer's departure ends.
    pub fn requests(&self, method: impl Into<TagFilter>) -> RequestStream {
        RequestStream::of_peers(self.all_peers(), None, method.into())
    }

    /// A clone of the peer with this [`id`](Peer::id); `None` once its last clone has been dropped.
    pub fn peer(&self, id: usize) -> Option<Peer> {
        let conn = self.reactor().lock_even_if_poisoned().engine.share_peer(id)?;
        Some(Peer::new(self.clone(), conn))
    }
}
