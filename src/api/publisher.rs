//! Sends each message to many peers, with a policy for those that fall behind.
//!
//! Each message is a `send_sync`, which ends when a receive has it. So the sends that have not ended are a subscriber's
//! backlog, and a subscriber needs nothing but a plain receive.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures::future::{BoxFuture, join_all};

use crate::reactor::Driven;
use crate::transport::WAKE_BATCH;
use crate::{ErrorKind, Peer, SendFuture};

/// What a [`Publisher`] does about a subscriber that has `depth` messages which it has not received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WhenBehind {
    /// It gets the new message too, and [`publish`](Publisher::publish) resolves only once it has received the oldest. So
    /// the slowest subscriber sets the pace.
    Wait,
    /// It misses the new message.
    Skip,
    /// Its connection is cut, for all uses, and it gets [`PeerLost`](ErrorKind::PeerLost).
    Disconnect,
}

/// Sends each message to all its subscribers, which receive it with a plain [`recv`](Peer::recv). Clones share them.
///
/// All get the same memory. If that is a [frozen](crate::Buffer::freeze) buffer, trusted subscribers on this machine
/// view it without a copy. A subscriber that closes or is lost is forgotten.
///
/// A `tracing` subscriber or a payload's destructor must not use it: they may run within `publish`, and would wait for that.
#[derive(Clone)]
pub struct Publisher {
    tag: u64,
    depth: usize,
    when_behind: WhenBehind,
    subscribers: Arc<Mutex<Vec<Subscriber>>>,
}

struct Subscriber {
    peer: Peer,
    /// Oldest first.
    unreceived: VecDeque<SendFuture>,
}

impl Publisher {
    /// A publisher with no subscribers, whose messages have `tag`. Each subscriber may be `depth` messages behind; 0
    /// counts as 1.
    pub fn new(tag: u64, depth: usize, when_behind: WhenBehind) -> Publisher {
        Publisher { tag, depth: depth.max(1), when_behind, subscribers: Arc::default() }
    }

    /// Sends later messages to `peer` too, and keeps it open. Subscribing a peer again changes nothing.
    pub fn subscribe(&self, peer: Peer) {
        let is_same = |known: &Peer| known.id() == peer.id() && share_worker(known, &peer);
        let mut subscribers = self.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        if subscribers.len() == subscribers.capacity() {
            subscribers.retain(|known| !known.peer.is_closed());
            let count = subscribers.len();
            subscribers.reserve(count);
        }
        if !subscribers.iter().any(|known| is_same(&known.peer)) {
            subscribers.push(Subscriber { peer, unreceived: VecDeque::new() });
        }
    }

    /// Starts to send `payload`, and gives the number of subscribers that it was sent to. Only with
    /// [`WhenBehind::Wait`] can the future have to wait.
    ///
    /// # Cancel safety
    /// Dropping the future does not stop the sends.
    pub fn publish(&self, payload: impl Into<Bytes>) -> BoxFuture<'static, usize> {
        let (payload, mut awaited, mut count) = (payload.into(), Vec::new(), 0);
        let mut subscribers = self.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        subscribers
            .chunk_by_mut(|a, b| share_worker(&a.peer, &b.peer))
            .for_each(|alike| forget_received(alike, self.depth));
        subscribers.retain_mut(|Subscriber { peer, unreceived }| {
            match self.when_behind {
                _ if peer.is_closed() => return false,
                _ if unreceived.len() < self.depth => {}
                WhenBehind::Wait => {}
                WhenBehind::Skip => return true,
                WhenBehind::Disconnect => {
                    let cause = format!("it was cut off for being {} messages behind its publisher", self.depth);
                    peer.handle.reactor.notify(|core| core.engine.handle_link_end(peer.conn, &cause));
                    return false;
                }
            }
            let send = peer.send_sync(self.tag, payload.clone());
            match send.refusal() {
                None => count += 1,
                Some(error) if error.kind() == ErrorKind::TooLarge => {
                    tracing::warn!(peer = peer.title(), %error, "a subscriber misses a message");
                    return true;
                }
                Some(_) => return false,
            }
            // The first subscriber can wake on another core meanwhile.
            if count == 1 {
                push(peer);
            }
            unreceived.push_back(send);
            awaited.extend(unreceived.drain(..unreceived.len().saturating_sub(self.depth)));
            true
        });
        subscribers.chunk_by(|a, b| share_worker(&a.peer, &b.peer)).for_each(|alike| push(&alike[0].peer));
        Box::pin(async move {
            // A loop that only publishes must let other tasks run.
            tokio::task::coop::consume_budget().await;
            count - join_all(awaited).await.iter().filter(|sent| sent.is_err()).count()
        })
    }
}

/// Sends what the worker of `peer` has to say.
fn push(peer: &Peer) {
    let _ = peer.handle.reactor.enter(|core| core.push());
}

fn share_worker(one: &Peer, other: &Peer) -> bool {
    Arc::ptr_eq(&one.handle.reactor, &other.handle.reactor)
}

/// Takes in the reports of subscribers that share a worker.
fn forget_received(subscribers: &mut [Subscriber], depth: usize) {
    let (reactor, mut ended) = (subscribers[0].peer.handle.reactor.clone(), Vec::new());
    let _ = reactor.enter(|core| {
        // A look at the links takes system calls, and finds a limited number of reports.
        for looks_left in (0..=subscribers.len().div_ceil(WAKE_BATCH)).rev() {
            for Subscriber { unreceived, .. } in &mut *subscribers {
                ended.extend(std::iter::from_fn(|| unreceived.pop_front_if(|send| send.has_ended(core))));
            }
            if looks_left == 0 || subscribers.iter().all(|subscriber| subscriber.unreceived.len() < depth) {
                break;
            }
            core.look_everywhere();
        }
    });
    // Dropping a send takes the lock.
    drop(ended);
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Publisher");
        fields
            .field("tag", &self.tag)
            .field("depth", &self.depth)
            .field("when_behind", &self.when_behind)
            .finish_non_exhaustive()
    }
}
