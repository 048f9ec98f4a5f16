//! Byte streams, as tokio's I/O traits.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::recv::Receiving;
use super::stream::{InFlight, Receives};
use crate::proto::Route;
use crate::proto::wire::context;
use crate::services::stream::{END, MORE, STOP, Side, StreamState};
use crate::{Payload, Peer, Result, SendFuture, TagFilter};

impl Peer {
    /// Opens a byte stream. It can be written to at once; the other end finds it through
    /// [`accept_stream`](Peer::accept_stream). This fails only if the connection is known to be over.
    pub fn open_stream(&self) -> Result<ByteStream> {
        let stream = ByteStream::new(self.clone(), Side::Opener)?;
        let to = Route::peer(Some(self.conn), context::STREAM_OPEN);
        let opening = SendFuture::start(&self.handle, to, [0, 0], Payload::default(), false);
        opening.refusal().cloned().map_or(Ok(stream), Err)
    }

    /// Waits for the next byte stream that the other end opens. Streams come in the order of their opening.
    ///
    /// # Cancel safety
    /// Dropping the future loses no stream.
    pub fn accept_stream(&self) -> impl Future<Output = Result<ByteStream>> + Send + Unpin + 'static + use<> {
        let (peer, from) = (self.clone(), Route::peer(Some(self.conn), context::STREAM_OPEN));
        let mut opening = Receiving::allocating(&self.handle, from, TagFilter::ANY);
        std::future::poll_fn(move |cx| {
            opening.poll(cx).map(|opened| opened.and_then(|_| ByteStream::new(peer.clone(), Side::Acceptor)))
        })
    }
}

/// An ordered, reliable stream of bytes in both directions, like a `TcpStream`. Made by [`Peer::open_stream`] and
/// [`Peer::accept_stream`]; it keeps its peer open.
///
/// A writer waits once 256 KiB are unread, and holds up no other stream. `shutdown` ends this direction only. Dropping
/// the stream ends both: the other end reads what was written and then the end, and its writes fail with `BrokenPipe`
/// by the time they would have to wait. If the connection is over before a stream's end, reading fails.
///
/// `flush` hands what was written to the kernel, the ring or the adapter; [`Peer::close`] makes sure of delivery.
///
/// # Cancel safety
/// A read or write that is still pending has taken nothing.
pub struct ByteStream {
    peer: Peer,
    state: StreamState,
    data: Receives,
    unread: Bytes,
    read_all: bool,
    credits: Receives,
    in_flight: InFlight,
    shut_down: bool,
}

impl ByteStream {
    fn new(peer: Peer, side: Side) -> Result<ByteStream> {
        let state = peer.handle.reactor.enter(|core| StreamState::start(&mut core.engine, peer.conn, side))?;
        let receives = |context| Receives::new(peer.handle.clone(), state.route(context), state.incoming_tag().into());
        Ok(ByteStream {
            data: receives(context::STREAM_DATA),
            unread: Bytes::new(),
            read_all: false,
            credits: receives(context::STREAM_CREDIT),
            in_flight: InFlight::default(),
            shut_down: false,
            state,
            peer,
        })
    }

    fn send(&self, context: u64, aux: u64, payload: Payload) -> SendFuture {
        SendFuture::start(
            &self.peer.handle,
            self.state.route(context),
            [self.state.outgoing_tag(), aux],
            payload,
            false,
        )
    }

    /// How many bytes the next write may take.
    fn poll_credit(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        while self.state.room() == 0 && !self.state.is_stopped() && !self.shut_down {
            self.state.on_credit(ready!(self.credits.poll(cx))?.aux);
        }
        let why = match (self.shut_down, self.state.is_stopped()) {
            (true, _) => "cannot write to a byte stream after shutting it down",
            (_, true) => "cannot write to a byte stream that the other end has dropped",
            _ => return Poll::Ready(Ok(self.state.room())),
        };
        Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, why)))
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let stream = self.get_mut();
        while stream.unread.is_empty() && !stream.read_all {
            let piece = ready!(stream.data.poll(cx))?;
            stream.read_all = piece.aux != MORE;
            stream.unread = piece.into_message().payload;
            if let Some(credit) = stream.state.on_read(stream.unread.len()).filter(|_| !stream.read_all) {
                drop(stream.send(context::STREAM_CREDIT, credit, Payload::default()));
            }
        }
        Poll::Ready(Ok(&stream.unread))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        // An empty `Bytes` may still hold its allocation, which an idle stream should not.
        if count >= self.unread.len() { self.unread = Bytes::new() } else { self.unread.advance(count) }
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let unread = ready!(self.as_mut().poll_fill_buf(cx))?;
        let count = unread.len().min(buffer.remaining());
        buffer.put_slice(&unread[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let total = slices.iter().map(|slice| slice.len()).fold(0, usize::saturating_add);
        if total == 0 {
            return Poll::Ready(Ok(0));
        }
        ready!(self.in_flight.poll_room(cx))?;
        let len = ready!(self.poll_credit(cx))?.min(total);
        let mut piece = Vec::with_capacity(len);
        slices.iter().for_each(|slice| piece.extend_from_slice(&slice[..slice.len().min(len - piece.len())]));
        let send = self.send(context::STREAM_DATA, MORE, piece.into());
        self.in_flight.push(send)?;
        self.state.on_write(len);
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.in_flight.poll_flush(cx).map_err(io::Error::from)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.shut_down, true) {
            self.credits.withdraw();
            let end = self.send(context::STREAM_DATA, END, Payload::default());
            // An end that has closed in good order waits for no more bytes, and so misses nothing.
            if end.refusal().is_none_or(|error| error.kind() != crate::ErrorKind::Closed) {
                self.in_flight.push(end)?;
            }
        }
        self.poll_flush(cx)
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        self.data.withdraw();
        self.credits.withdraw();
        let _ = self.peer.handle.reactor.enter(|core| self.state.end(&mut core.engine));
        if !self.shut_down {
            drop(self.send(context::STREAM_DATA, END, Payload::default()));
        }
        if !self.read_all {
            drop(self.send(context::STREAM_CREDIT, STOP, Payload::default()));
        }
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ByteStream");
        fields.field("peer", &self.peer.id()).field("number", &(self.state.incoming_tag() >> 1)).finish_non_exhaustive()
    }
}

/// A tonic server takes a stream of these as its connections. A handler finds the [`Peer`] in its request's extensions.
#[cfg(feature = "tonic")]
impl tonic::transport::server::Connected for ByteStream {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}
