//! The two halves of a streaming all-to-all.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use futures::stream::FusedStream;
use futures::{FutureExt, Stream};

use super::handle::Handle;
use crate::collectives::ShuffleId;
use crate::proto::{Delivery, Outgoing, WaiterId};
use crate::reactor::{Awaited, Core, Operation};
use crate::{Error, ErrorKind, Group, Message, Payload, Result, SendFuture};

/// What the two halves and their futures share.
struct Channel {
    /// The group's.
    handle: Arc<Handle>,
    id: ShuffleId,
    /// Whether every rank made the same call, once a send has had to know.
    check: OnceLock<Result<()>>,
    /// Why a send failed whose future was dropped, or that a clone of the sender was dropped unfinished.
    unheard_failure: OnceLock<Error>,
    /// How many clones of the sender have not finished.
    feeders: AtomicUsize,
}

impl Drop for Channel {
    fn drop(&mut self) {
        let _ =
            self.handle.reactor.enter(|core| core.runner.shuffles(self.id.group).release(&mut core.engine, self.id));
    }
}

/// The barrier that shows whether every rank made the same call.
struct Check(ShuffleId);

impl Operation for Check {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.runner.shuffles(self.0.group).check(self.0).is_some()
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.runner.shuffles(self.0.group).park(&mut core.engine, self.0, waiter, false);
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
        let started =
            self.handle.reactor.enter(|core| core.runner.start_shuffle(&mut core.engine, &mut core.links, self.id));
        let channel = started.unwrap_or_else(|poisoned| Err(poisoned.into())).map(|id| {
            Arc::new(Channel {
                handle: self.handle.clone(),
                id,
                check: OnceLock::new(),
                unheard_failure: OnceLock::new(),
                feeders: AtomicUsize::new(1),
            })
        });
        let reading = channel.clone().map(|channel| Reading { next: Awaited::new(Next(channel.id, None)), channel });
        (ShuffleSender { channel, finished: false }, ShuffleReceiver(Some(reading)))
    }
}

/// The sending half of a [`Group::shuffle`]. End with [`finish`](ShuffleSender::finish): dropping it unfinished gives
/// every rank's receiver a [`PeerLost`](ErrorKind::PeerLost) error.
///
/// Clones feed the same shuffle, so each task can have one. Every clone must finish, and the last to do so tells the ranks.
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
            let send = SendFuture::start_by(&channel.handle, Outgoing::new(0, 0, payload.into()), |core, message| {
                core.runner.shuffles(channel.id.group).send(&mut core.engine, &mut core.links, channel.id, to, message)
            });
            Ok(vec![send])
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
        ShuffleFuture::start(channel, None, |Channel { handle, id, feeders, .. }| {
            if feeders.fetch_sub(1, AcqRel) > 1 {
                return Ok(Vec::new());
            }
            let markers = handle
                .reactor
                .enter(|core| core.runner.shuffles(id.group).finish(&mut core.engine, &mut core.links, *id))?;
            Ok(markers.into_iter().map(|ticket| SendFuture::of(handle, ticket)).collect())
        })
    }
}

impl Clone for ShuffleSender {
    fn clone(&self) -> ShuffleSender {
        self.channel.iter().for_each(|channel| _ = channel.feeders.fetch_add(1, AcqRel));
        ShuffleSender { channel: self.channel.clone(), finished: false }
    }
}

impl Drop for ShuffleSender {
    fn drop(&mut self) {
        if let (Ok(Channel { handle, id, unheard_failure, .. }), false) = (self.channel.as_deref(), self.finished) {
            handle.reactor.notify(|core| {
                let shuffles = core.runner.shuffles(id.group);
                shuffles.abort(&mut core.engine, &mut core.links, *id);
                unheard_failure.get_or_init(|| shuffles.aborted());
            });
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
    /// `None` once it has resolved, so that a future that is kept does not keep the shuffle.
    channel: Option<Result<Arc<Channel>>>,
    check: Option<Awaited<Check>>,
    /// The rank that a message of the caller's goes to.
    to: Option<usize>,
}

impl ShuffleFuture {
    fn start(
        channel: Result<Arc<Channel>>,
        to: Option<usize>,
        send: impl FnOnce(&Channel) -> Result<Vec<SendFuture>>,
    ) -> ShuffleFuture {
        let (sends, channel) = match channel.and_then(|channel| Ok((send(&channel)?, channel))) {
            Ok((sends, channel)) => (sends, Ok(channel)),
            Err(error) => (Vec::new(), Err(error)),
        };
        ShuffleFuture { sends, channel: Some(channel), check: None, to }
    }

    fn poll_sends(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(channel) = &self.channel else { return Poll::Ready(Ok(())) };
        let channel = channel.as_ref().map_err(Error::clone)?;
        while let Some(send) = self.sends.last_mut() {
            let had_started = send.refusal().is_none();
            let Poll::Ready(result) = send.poll_unpin(cx) else {
                // Ranks that made another call would never make room.
                ready!(channel.poll_check(cx, &mut self.check))?;
                return Poll::Pending;
            };
            self.sends.pop();
            if let Some(error) = result.err().filter(|error| !is_discard(error)) {
                if let Some(to) = self.to.filter(|_| had_started) {
                    channel
                        .handle
                        .reactor
                        .enter(|core| core.runner.shuffles(channel.id.group).uncount(channel.id, to))?;
                }
                return Poll::Ready(Err(error));
            }
        }
        if channel.id.is_far_ahead { channel.poll_check(cx, &mut self.check) } else { Poll::Ready(Ok(())) }
    }

    fn let_go(&mut self) {
        let Some(Ok(channel)) = self.channel.take() else { return };
        self.check.iter_mut().for_each(|check| channel.handle.stop_waiting(check));
        if let Some(error) = self.sends.iter().filter_map(SendFuture::refusal).find(|error| !is_discard(error)) {
            channel.unheard_failure.get_or_init(|| error.clone());
        }
        self.sends.clear();
    }
}

impl Channel {
    fn poll_check(&self, cx: &mut Context<'_>, check: &mut Option<Awaited<Check>>) -> Poll<Result<()>> {
        if let Some(verdict) = self.check.get() {
            return Poll::Ready(verdict.clone());
        }
        let check = check.get_or_insert_with(|| Awaited::new(Check(self.id)));
        let verdict = ready!(self.handle.reactor.wait(cx, check, |check, core| {
            check.stop_waiting(core);
            core.runner.shuffles(self.id.group).check(self.id).expect("it is ready")
        }))?;
        Poll::Ready(self.check.get_or_init(|| verdict).clone())
    }
}

impl Future for ShuffleFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let result = ready!(self.poll_sends(cx));
        self.let_go();
        Poll::Ready(result)
    }
}

impl Drop for ShuffleFuture {
    fn drop(&mut self) {
        self.let_go();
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
    next: Awaited<Next>,
    channel: Arc<Channel>,
}

/// The stream's next item, once it has been taken from the core.
struct Next(ShuffleId, Option<Result<Option<Delivery>>>);

impl Operation for Next {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        if self.1.is_none() {
            self.1 = core.runner.shuffles(self.0.group).next(&mut core.engine, self.0);
        }
        self.1.is_some()
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.runner.shuffles(self.0.group).park(&mut core.engine, self.0, waiter, true);
    }
}

impl Reading {
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        let take = |next: &mut Awaited<Next>, core: &mut Core| next.stop_waiting(core).1.take().expect("it is ready");
        let delivery = ready!(self.channel.handle.reactor.wait(cx, &mut self.next, take))??;
        Poll::Ready(Ok(delivery.map(|delivery| Message { tag: 0, ..delivery.into_message() })))
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        let _ = self.channel.handle.reactor.enter(|core| {
            let id = self.next.stop_waiting(core).0;
            core.runner.shuffles(id.group).stop_reading(&mut core.engine, id);
        });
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
