//! A connection to one other process.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, ready};

use super::handle::Handle;
use super::recv::Receiving;
use crate::proto::wire::context;
use crate::proto::{ConnId, Endpoint, Route};
use crate::reactor::Identity;
use crate::{CloseFuture, Envelope, Payload, ProbeFuture, RecvBuffer, RecvFuture, RecvIntoFuture, SendFuture};
use crate::{Error, ErrorKind, Pod, RecvSliceFuture, Result, TagFilter, Transport, Worker};

/// A connection to another worker, from [`Worker::connect`] or a [`Listener`](crate::Listener). Clones share it.
///
/// Each call starts its operation at once, and so fixes its order, whether or not its future is polled. That includes
/// a call in a disabled branch of `select!`.
///
/// When the last clone and the last future are dropped, the peer closes as well as it can; only
/// [`close`](Peer::close) makes sure of delivery.
#[derive(Clone)]
pub struct Peer {
    pub(super) handle: Arc<Handle>,
    pub(super) conn: ConnId,
    id: usize,
    transport: Transport,
    identity: Arc<Identity>,
}

impl Peer {
    pub(crate) fn new(worker: Worker, conn: ConnId) -> Peer {
        Peer::of(Handle::new(worker, Some(Endpoint::Peer(conn)))).expect("the handle is a peer's")
    }

    /// The peer that `handle` keeps open, if it is not a group's.
    pub(super) fn of(handle: Arc<Handle>) -> Option<Peer> {
        let Some(Endpoint::Peer(conn)) = handle.endpoint else { return None };
        let core = handle.reactor.lock_even_if_poisoned();
        let (id, transport) = (core.engine.name_of(conn), core.links.transport(conn).expect("a peer has had a link"));
        let identity = core.identity(conn);
        drop(core);
        Some(Peer { handle, conn, id, transport, identity })
    }

    /// Two peers that are connected to each other, for tests. Both belong to one new worker.
    ///
    /// There is no socket between them, and each call does all the work that it causes before it returns. So they work
    /// under tokio's paused time. Only the worker's own timeouts, such as that of a close, go by the real clock.
    pub fn pair() -> Result<(Peer, Peer)> {
        let (worker, [first, second]) = Worker::for_pair()?;
        Ok((Peer::new(worker.clone(), first), Peer::new(worker, second)))
    }

    #[inline]
    pub(super) fn route(&self) -> Route {
        Route::peer(Some(self.conn), context::PLAIN)
    }

    /// Sends `payload` with `tag`. It needs no waiting receive while the other end's budget has room.
    ///
    /// # Cancel safety
    /// A dropped send still runs to its end.
    #[inline(always)]
    pub fn send(&self, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        SendFuture::start(&self.handle, self.route(), [tag, 0], payload.into(), false)
    }

    /// As [`send`](Peer::send), but resolves only after a receive has matched the message.
    ///
    /// # Cancel safety
    /// A dropped send still runs to its end.
    pub fn send_sync(&self, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        SendFuture::start(&self.handle, self.route(), [tag, 0], payload.into(), true)
    }

    /// Receives the oldest message whose tag matches. The payload is 8-byte aligned, and 64-byte aligned from 1 KiB on.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message.
    #[inline(always)]
    pub fn recv(&self, tag: impl Into<TagFilter>) -> RecvFuture {
        RecvFuture::start(&self.handle, self.route(), tag.into())
    }

    /// As [`recv`](Peer::recv), but replaces the contents of `buffer`, which grows if it must.
    ///
    /// A message that is no whole number of the buffer's elements gives [`Mismatch`](crate::ErrorKind::Mismatch), and
    /// stays for the next receive.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message, but its buffer does not come back.
    #[inline(always)]
    pub fn recv_into<B: RecvBuffer>(&self, tag: impl Into<TagFilter>, buffer: B) -> RecvIntoFuture<B> {
        RecvIntoFuture::start(&self.handle, self.route(), tag.into(), buffer)
    }

    /// As [`recv`](Peer::recv), but copies the message to `into`. One of another length gives
    /// [`Mismatch`](crate::ErrorKind::Mismatch), and stays for the next receive.
    ///
    /// # Cancel safety
    /// A dropped receive loses no message, and leaves the slice as it was.
    pub fn recv_slice<'a, T: Pod>(&self, tag: impl Into<TagFilter>, into: &'a mut [T]) -> RecvSliceFuture<'a> {
        RecvSliceFuture::start(&self.handle, self.route(), tag.into(), into)
    }

    /// Waits for a matching message, and describes it without taking it.
    ///
    /// # Cancel safety
    /// A dropped probe changes nothing.
    pub fn probe(&self, tag: impl Into<TagFilter>) -> ProbeFuture {
        ProbeFuture::start(&self.handle, self.route(), tag.into())
    }

    /// Describes the oldest matching message that has arrived, if any. Only [`probe`](Peer::probe) reports errors.
    pub fn try_probe(&self, tag: impl Into<TagFilter>) -> Option<Envelope> {
        ProbeFuture::once(&self.handle, self.route(), tag.into())
    }

    /// Waits until either end has closed, or the other is lost, and says which. Messages that came before can still be
    /// received, for as long as this end is open.
    ///
    /// # Cancel safety
    /// Dropping the future changes nothing. Until then it keeps the peer open, as a clone does.
    pub fn closed(&self) -> impl Future<Output = Error> + Send + Unpin + 'static + use<> {
        let from = Route::peer(Some(self.conn), context::SILENT);
        let mut silence = Receiving::allocating(&self.handle, from, TagFilter::ANY);
        let broken = || Error::new(ErrorKind::Protocol, "the peer broke the protocol: it used a reserved context");
        let (peer, mut end, mut unread_before) = (self.clone(), None, None);
        std::future::poll_fn(move |cx| {
            if end.is_none() {
                end = Some(ready!(silence.poll(cx)).err().unwrap_or_else(broken));
            }
            // The caller is likely to drop the peer next. While a receive from all peers is working through its last
            // messages, give that its turn first, so that `Worker::peer` still knows their source.
            let unread = peer.unread_for_all_peers();
            if unread.is_some() && std::mem::replace(&mut unread_before, unread) != unread {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Poll::Ready(end.clone().expect("it was set above"))
        })
    }

    /// How many plain messages wait, if receives from all peers are in use.
    fn unread_for_all_peers(&self) -> Option<usize> {
        let core = self.handle.reactor.lock().ok()?;
        core.engine.serves_all_peers().then(|| core.engine.unexpected_count(self.route()))
    }

    /// A number that no other peer of this worker has, or ever had.
    pub fn id(&self) -> usize {
        self.id
    }

    /// Whether this end knows by now that [`closed`](Peer::closed) has come about.
    pub fn is_closed(&self) -> bool {
        self.handle.reactor.lock().map_or(true, |core| core.engine.is_closed(self.conn))
    }

    /// The address that the connection came from or went to, even if it has moved to shared memory or RDMA since; `None`
    /// for a Unix socket and for a [pair](Peer::pair).
    pub fn remote_addr(&self) -> Option<SocketAddr> {
        self.identity.address
    }

    /// The user that the other process runs as, where the kernel vouches for it: over a Unix socket or shared memory.
    pub fn user_id(&self) -> Option<u32> {
        self.identity.user
    }

    /// The other end's certificate, followed by the issuers that it sent. They were checked against this worker's
    /// [roots](crate::Builder::tls_trust); without roots there are none.
    #[cfg(feature = "tls")]
    pub fn certificates(&self) -> &[crate::CertificateDer<'static>] {
        &self.identity.certificates
    }

    /// Its name in errors and logs.
    pub(super) fn title(&self) -> String {
        self.handle.reactor.lock_even_if_poisoned().engine.title_of(self.conn)
    }

    /// What carries the messages. A Unix socket counts as TCP.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The worker that this peer belongs to.
    pub fn worker(&self) -> &Worker {
        &self.handle.worker
    }

    /// Closes this end for all clones, frees its unread messages, and makes sure that what it sent is delivered.
    ///
    /// The other end reads all that was sent, and then gets [`Closed`](crate::ErrorKind::Closed).
    ///
    /// # Cancel safety
    /// A dropped close goes on.
    pub fn close(&self) -> CloseFuture {
        CloseFuture::start(&self.handle, Endpoint::Peer(self.conn))
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer").field("id", &self.id).field("transport", &self.transport).finish()
    }
}
