//! Byte streams: many on one peer, each a pair of tags.
//!
//! Each write is a message, which waits unasked at the other end until it is read. The reader returns credit for what
//! it has taken, so one stream's unread bytes are few, and leave the connection free for the others.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::recv::Receiving;
use super::stream::{InFlight, Receives};
use crate::memory::Storage;
use crate::proto::{Route, Sink, context};
use crate::{Payload, Peer, Result, SendFuture, TagFilter};

/// The credit that each direction starts with.
const WINDOW_BYTES: usize = 256 << 10;
/// What a write takes of it beyond its length.
const WRITE_COST_BYTES: usize = 64;
/// The most that one write takes, and the step in which credit goes back.
const PIECE_BYTES: usize = 64 << 10;

/// The `aux` word of a data message.
const MORE: u64 = 0;
const END: u64 = 1;
/// In place of credit: the reader is gone.
const STOP: u64 = u64::MAX;

impl Peer {
    /// Opens a byte stream. It can be written to at once; the other end finds it through
    /// [`accept_stream`](Peer::accept_stream). This fails only if the connection is known to be over.
    pub fn open_stream(&self) -> Result<ByteStream> {
        let stream = ByteStream::new(self.clone(), false);
        let to = Route::Peer { conn: self.conn, context: context::STREAM_OPEN };
        let opening = SendFuture::start(&self.handle, to, [0, 0], Payload::default(), false);
        opening.refusal().cloned().map_or(Ok(stream), Err)
    }

    /// Waits for the next byte stream that the other end opens. Streams come in the order of their opening.
    ///
    /// # Cancel safety
    /// Dropping the future loses no stream.
    pub fn accept_stream(&self) -> impl Future<Output = Result<ByteStream>> + Send + Unpin + 'static + use<> {
        let (peer, from) = (self.clone(), Route::Peer { conn: self.conn, context: context::STREAM_OPEN });
        let mut opening = Receiving::start(&self.handle, from, TagFilter::ANY, Sink::Fresh);
        std::future::poll_fn(move |cx| opening.poll(cx).map_ok(|_| ByteStream::new(peer.clone(), true)))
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
    /// Of incoming messages; outgoing ones have the lowest bit flipped.
    tag: u64,
    data: Receives,
    unread: Bytes,
    /// Credit that the other end has not been given back.
    owed_bytes: usize,
    read_all: bool,
    credits: Receives,
    credit_bytes: usize,
    /// A piece, or the connection's limit on messages if that is less.
    longest_write: usize,
    in_flight: InFlight,
    shut_down: bool,
    /// The other end has dropped the stream.
    stopped: bool,
}

impl ByteStream {
    fn new(peer: Peer, accepting: bool) -> ByteStream {
        let mut core = peer.handle.reactor.lock_even_if_poisoned();
        let (tag, limit) = (core.engine.start_stream(peer.conn, accepting), core.engine.max_message_bytes(peer.conn));
        drop(core);
        let receives =
            |context| Receives::new(peer.handle.clone(), Route::Peer { conn: peer.conn, context }, tag.into());
        ByteStream {
            tag,
            data: receives(context::STREAM_DATA),
            unread: Bytes::new(),
            owed_bytes: 0,
            read_all: false,
            credits: receives(context::STREAM_CREDIT),
            credit_bytes: WINDOW_BYTES,
            longest_write: limit.clamp(1, PIECE_BYTES as u64) as usize,
            in_flight: InFlight::default(),
            shut_down: false,
            stopped: false,
            peer,
        }
    }

    fn send(&self, context: u64, aux: u64, payload: Payload) -> SendFuture {
        let to = Route::Peer { conn: self.peer.conn, context };
        SendFuture::start(&self.peer.handle, to, [self.tag ^ 1, aux], payload, false)
    }

    /// How many bytes the next write may take.
    fn poll_credit(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        while self.credit_bytes <= WRITE_COST_BYTES && !self.stopped && !self.shut_down {
            match ready!(self.credits.poll(cx))?.aux {
                STOP => self.stopped = true,
                bytes => self.credit_bytes += bytes.min((WINDOW_BYTES - self.credit_bytes) as u64) as usize,
            }
        }
        let why = match (self.shut_down, self.stopped) {
            (true, _) => "cannot write to a byte stream after shutting it down",
            (_, true) => "cannot write to a byte stream that the other end has dropped",
            _ => return Poll::Ready(Ok(self.longest_write.min(self.credit_bytes - WRITE_COST_BYTES))),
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
            stream.unread = piece.into_message(Storage::into_bytes).payload;
            stream.owed_bytes += stream.unread.len() + WRITE_COST_BYTES;
            if stream.owed_bytes >= PIECE_BYTES && !stream.read_all {
                let owed = std::mem::take(&mut stream.owed_bytes);
                drop(stream.send(context::STREAM_CREDIT, owed as u64, Payload::default()));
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
        self.credit_bytes -= len + WRITE_COST_BYTES;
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
        let _ = self.peer.handle.reactor.enter(|core| core.engine.end_stream(self.peer.conn, self.tag));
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
        fields.field("peer", &self.peer.id()).field("number", &(self.tag >> 1)).finish_non_exhaustive()
    }
}
