//! The streaming all-to-all.
//!
//! A shuffle's messages are ordinary ones in a scope of its own, so the receive budget holds senders back and shares
//! room among them. Each sender ends with a marker for every rank, which counts the messages before it. Sending starts
//! at once, but nothing is handed out until a barrier has shown that every rank made the same call.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use futures::future::Shared;
use futures::stream::FusedStream;
use futures::{FutureExt, Stream};

use super::handle::Handle;
use super::recv::Receiving;
use crate::collectives::Kind;
use crate::memory::Storage;
use crate::proto::{Delivery, Endpoint, Route, ScopeId, Sink};
use crate::{CollectiveFuture, Error, ErrorKind, Group, Message, Payload, Result, SendFuture, TagFilter};

/// What a message's `aux` word says.
const DATA: u64 = 0;
/// With the number of messages as its tag.
const END: u64 = 1;
const ABORT: u64 = 2;

type Check = Shared<CollectiveFuture<()>>;

/// What the two halves and their futures share.
struct Channel {
    handle: Arc<Handle>,
    scope: ScopeId,
    rank: usize,
    check: Check,
    /// Messages sent to each rank, but for those whose failure the caller has been told of.
    sent: Vec<AtomicU64>,
    /// Why a send failed whose future was dropped.
    unheard_failure: OnceLock<Error>,
}

impl Channel {
    fn send(&self, to: usize, words: [u64; 2], payload: Payload) -> SendFuture {
        SendFuture::start(&self.handle, Route::Member { scope: self.scope, rank: to }, words, payload, false)
    }

    /// The next ranks first, so that the markers of all senders do not fall on one rank at once.
    fn send_markers(&self, marker: u64) -> Vec<SendFuture> {
        let ranks = (self.rank..self.sent.len()).chain(0..self.rank);
        ranks.map(|to| self.send(to, [self.sent[to].load(Relaxed), marker], Payload::default())).collect()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let _ = self.handle.reactor.enter(|core| core.engine.close(self.handle.endpoint));
    }
}

/// A rank leaves a shuffle only after its receiver is gone, and that discards.
fn is_discard(error: &Error) -> bool {
    error.kind() == ErrorKind::Closed
}

impl Group {
    /// Starts an all-to-all stream: each rank sends any number of messages to any ranks, and reads what was sent to it
    /// until all have finished.
    ///
    /// This is a collective, and takes its place in their order; the stream itself holds up no later one. Read while
    /// you send, since a sender waits once its share of the receiver's budget is full.
    ///
    /// ```no_run
    /// # async fn example(world: tagwire::Group, words: Vec<String>) -> tagwire::Result<()> {
    /// use futures::TryStreamExt;
    ///
    /// let (sender, receiver) = world.shuffle();
    /// let send = async {
    ///     for word in words {
    ///         sender.send(word.len() % world.size(), word).await?;
    ///     }
    ///     sender.finish().await
    /// };
    /// let ((), mine) = futures::try_join!(send, receiver.try_collect::<Vec<_>>())?;
    /// # Ok(()) }
    /// ```
    pub fn shuffle(&self) -> (ShuffleSender, ShuffleReceiver) {
        let opened = self.handle.reactor.enter(|core| {
            let check = core.start_collective(self.scope, Ok(self.member.meeting(Kind::Shuffle)))?;
            Ok::<_, Error>((check, core.engine.open_annex(self.scope, core.runner.number(check))))
        });
        let channel = opened.unwrap_or_else(|poisoned| Err(poisoned.into())).map(|(check, scope)| {
            Arc::new(Channel {
                handle: Handle::new(self.worker().clone(), Endpoint::Scope(scope)),
                scope,
                rank: self.rank(),
                check: CollectiveFuture::of(self, Ok(check), |_, _| ()).shared(),
                sent: (0..self.size()).map(|_| AtomicU64::new(0)).collect(),
                unheard_failure: OnceLock::new(),
            })
        });
        let reading = channel.clone().map(|channel| Reading {
            receive: None,
            check: Some(channel.check.clone()),
            received: vec![Some(0); self.size()],
            unfinished: self.size(),
            channel,
        });
        (ShuffleSender { channel, finished: false }, ShuffleReceiver(Some(reading)))
    }
}

/// The sending half of a [`Group::shuffle`]. End with [`finish`](ShuffleSender::finish): dropping it unfinished gives
/// every rank's receiver a [`PeerLost`](ErrorKind::PeerLost) error.
#[must_use = "a sender that is dropped unfinished fails the shuffle"]
pub struct ShuffleSender {
    channel: Result<Arc<Channel>>,
    finished: bool,
}

impl ShuffleSender {
    /// Sends `payload` to rank `to`, which may be this one. It waits while that rank's budget has no room for this
    /// sender. One sender's messages arrive in call order.
    ///
    /// # Cancel safety
    /// A dropped send still runs to its end. If it fails, so does the shuffle.
    pub fn send(&self, to: usize, payload: impl Into<Payload>) -> ShuffleFuture {
        ShuffleFuture::start(self.channel.clone(), Some(to), |channel| {
            channel.sent.get(to).map(|sent| sent.fetch_add(1, Relaxed));
            vec![channel.send(to, [0, DATA], payload.into())]
        })
    }

    /// Tells every rank that nothing follows the sends that were called. It does not wait for other ranks to finish, or
    /// even to start; the group's [`close`](Group::close) makes sure of delivery.
    ///
    /// # Cancel safety
    /// A dropped finish still runs to its end.
    pub fn finish(mut self) -> ShuffleFuture {
        let channel = self.channel.clone().and_then(|it| it.unheard_failure.get().cloned().map_or(Ok(it), Err));
        self.finished = channel.is_ok();
        ShuffleFuture::start(channel, None, |channel| channel.send_markers(END))
    }
}

impl Drop for ShuffleSender {
    fn drop(&mut self) {
        if let (Ok(channel), false) = (&self.channel, self.finished) {
            channel.send_markers(ABORT);
        }
    }
}

/// A [`ShuffleSender`]'s send or finish, which has started.
///
/// # Cancel safety
/// Dropping it does not stop it.
#[must_use = "it has started, but only awaiting it holds a fast sender back and tells whether it succeeded"]
pub struct ShuffleFuture {
    sends: Vec<SendFuture>,
    channel: Result<Arc<Channel>>,
    /// Polled only while a send waits: ranks that made another call would never make room.
    check: Option<Check>,
    /// The rank that a message of the caller's goes to.
    to: Option<usize>,
}

impl ShuffleFuture {
    fn start(channel: Result<Arc<Channel>>, to: Option<usize>, send: impl FnOnce(&Channel) -> Vec<SendFuture>) -> Self {
        ShuffleFuture { sends: channel.as_deref().map(send).unwrap_or_default(), channel, check: None, to }
    }

    fn poll_sends(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let channel = self.channel.as_ref().map_err(Error::clone)?;
        while let Some(send) = self.sends.last_mut() {
            let Poll::Ready(result) = send.poll_unpin(cx) else {
                match channel.check.peek() {
                    Some(verdict) => verdict.clone()?,
                    None => ready!(self.check.get_or_insert_with(|| channel.check.clone()).poll_unpin(cx))?,
                }
                return Poll::Pending;
            };
            self.sends.pop();
            if let Some(error) = result.err().filter(|error| !is_discard(error)) {
                self.to.and_then(|to| channel.sent.get(to)).map(|sent| sent.fetch_sub(1, Relaxed));
                return Poll::Ready(Err(error));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Future for ShuffleFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_sends(cx)
    }
}

impl Drop for ShuffleFuture {
    fn drop(&mut self) {
        let failure = self.sends.iter().filter_map(SendFuture::refusal).find(|error| !is_discard(error));
        if let (Some(error), Ok(channel)) = (failure, &self.channel) {
            channel.unheard_failure.get_or_init(|| error.clone());
        }
    }
}

/// The receiving half of a [`Group::shuffle`]: a stream of what was sent to this rank, in the order of arrival. It ends
/// when every rank has finished, or after one error.
///
/// # Cancel safety
/// Dropping a `next()` loses nothing. Dropping the receiver discards what is left, and holds no sender back.
#[must_use = "dropping a receiver discards its messages"]
pub struct ShuffleReceiver(Option<Result<Reading>>);

struct Reading {
    receive: Option<Receiving>,
    /// `None` once it has passed.
    check: Option<Check>,
    /// How many messages each rank has sent so far; `None` once it has finished.
    received: Vec<Option<u64>>,
    unfinished: usize,
    channel: Arc<Channel>,
}

impl Reading {
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        if let Some(check) = &mut self.check {
            ready!(check.poll_unpin(cx))?;
            self.check = None;
        }
        let Channel { handle, scope, rank, .. } = &*self.channel;
        while self.unfinished > 0 {
            // An any-source receive fails once all other ranks have left, which they may when they have finished.
            let from = match (self.unfinished, self.received[*rank]) {
                (1, Some(_)) => Route::Member { scope: *scope, rank: *rank },
                _ => Route::AnyMember { scope: *scope },
            };
            let receive =
                self.receive.get_or_insert_with(|| Receiving::start(handle, from, TagFilter::ANY, Sink::Fresh));
            let result = ready!(receive.poll(cx));
            self.receive = None;
            let delivery = match result {
                Ok(delivery) => delivery,
                // A rank whose every message is here is not missed.
                Err(error)
                    if error.kind() == ErrorKind::PeerLost
                        && error.rank().is_some_and(|it| self.received[it].is_none()) =>
                {
                    continue;
                }
                Err(error) => return Poll::Ready(Err(error)),
            };
            match (delivery.aux, &mut self.received[delivery.source]) {
                (DATA, Some(count)) => {
                    *count += 1;
                    return Poll::Ready(Ok(Some(delivery.into_message(Storage::into_aligned_bytes))));
                }
                (END, count) if *count == Some(delivery.tag) => (*count, self.unfinished) = (None, self.unfinished - 1),
                _ => return Poll::Ready(Err(incomplete(&delivery))),
            }
        }
        Poll::Ready(Ok(None))
    }
}

#[cold]
fn incomplete(&Delivery { aux, source, .. }: &Delivery) -> Error {
    let why = match aux {
        END => "finished, but not all of its messages could be delivered",
        _ => "did not finish: it dropped its sender, or a send failed that it had not awaited",
    };
    Error::new(ErrorKind::PeerLost, format!("the shuffle is incomplete: rank {source} {why}")).with_rank(source)
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.receive = None;
        let _ = self.channel.handle.reactor.enter(|core| core.engine.discard_incoming(self.channel.scope));
    }
}

impl Stream for ShuffleReceiver {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Message>>> {
        let next = match &mut self.0 {
            Some(Ok(reading)) => ready!(reading.poll_message(cx)).transpose(),
            Some(Err(error)) => Some(Err(error.clone())),
            None => None,
        };
        if !matches!(next, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(next)
    }
}

impl FusedStream for ShuffleReceiver {
    fn is_terminated(&self) -> bool {
        self.0.is_none()
    }
}

impl fmt::Debug for ShuffleSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleSender").finish_non_exhaustive()
    }
}

impl fmt::Debug for ShuffleFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleFuture").field("to", &self.to).finish_non_exhaustive()
    }
}

impl fmt::Debug for ShuffleReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShuffleReceiver").field("ended", &self.0.is_none()).finish_non_exhaustive()
    }
}
