//! The two traits between a link and the rest of the worker.

use std::os::fd::BorrowedFd;

use bytes::Bytes;
use rustix::event::epoll::EventFlags;

use super::jobs::Jobs;
use super::poller::Poller;
use super::turn::{Meter, Turn};
use crate::memory::pool::Pool;
use crate::memory::{Payload, Storage};
use crate::proto::wire::{Remote, ZeroCopy};
use crate::proto::{AccessToken, Accessed, ConnId, DirectTarget, Links};

/// Whom the links report to. A link may go on reporting after its end, until it is removed.
pub trait Receiver {
    /// The stream's next bytes, of which there may be none.
    fn handle_bytes(&mut self, conn: ConnId, bytes: &[u8]);

    /// Where the next bytes belong, if at least `worthwhile` of them can go there as they are.
    fn direct_target(&mut self, conn: ConnId, worthwhile: usize) -> Option<DirectTarget<'_>>;

    /// `count` bytes were put where [`Receiver::direct_target`] said.
    fn handle_direct(&mut self, conn: ConnId, count: usize);

    /// A [`Links::register`] that took a while has ended.
    fn handle_registered(&mut self, _conn: ConnId, _id: u64, _outcome: Result<Remote, Payload>) {}

    /// A [`Links::fetch`] has ended. Storage that is still empty means that it failed.
    fn handle_fetched(&mut self, conn: ConnId, id: u64, storage: Storage);

    /// A [`Links::access`] has ended.
    fn handle_accessed(&mut self, _conn: ConnId, _token: AccessToken, _accessed: Accessed) {}

    /// Nothing more will arrive. `cause` completes "… was lost: ".
    fn handle_link_end(&mut self, conn: ConnId, cause: &str);

    /// Whether there is more to write than the link took.
    fn is_blocked(&self, conn: ConnId) -> bool;

    /// The link may take more now.
    fn handle_room(&mut self, links: &mut impl Links, conn: ConnId);

    /// The link's backlog may have shrunk.
    fn handle_flushed(&mut self, links: &impl Links, conn: ConnId);

    /// How many futures have been woken and not yet polled. A pass ends once it has added a batch to them.
    fn woken(&self) -> usize;
}

/// What all links of a worker share, whatever their kind.
#[derive(Debug)]
pub struct Common {
    pub poller: Poller,
    pub meter: Meter,
    pub jobs: Jobs,
}

/// What a link may use during one call.
#[derive(Debug)]
pub struct Context<'a, S> {
    pub conn: ConnId,
    /// See [`Transport::Shared`].
    pub shared: &'a mut S,
    pub common: &'a mut Common,
}

/// How a link's incoming traffic is found while some is expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polling {
    /// The link is hot: [`Transport::read`] must be called in every pass, until [`Transport::arm`] succeeds.
    Direct,
    /// Through what the links of its kind share.
    Shared,
}

/// How far a flush has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Done,
    /// The link has joined a batch, which is flushed in one go.
    Batched,
}

/// What a link asks of its holder after a read or an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Followup {
    None,
    /// There may be something to read: call [`Transport::warm`].
    Warm,
    /// There may be room for the backlog: flush again.
    Flush,
}

/// Whether a link needs further checks and attempts to shrink, if nothing more is written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upkeep {
    Needed,
    Finished,
}

/// One link. The methods that [`Links`] also has mean the same here.
pub trait Transport {
    /// What a worker's links of this kind share.
    type Shared;

    /// What the poller watches while the link is cold.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The other end may be given access to this worker's pool. `peer` is its name in logs.
    fn trust(&mut self, _pool: &Pool, _peer: &str) {}

    /// The link has been given its connection.
    fn start(&mut self, _cx: Context<'_, Self::Shared>) {}

    /// The link is about to be dropped. Returns the payloads that are still registered.
    fn stop(&mut self, _cx: Context<'_, Self::Shared>) -> Vec<Payload> {
        Vec::new()
    }

    fn write(&mut self, cx: Context<'_, Self::Shared>, head: &[u8], body: &[u8]) -> usize;

    fn would_keep(&self, _len: usize) -> bool {
        false
    }

    fn write_kept(&mut self, cx: Context<'_, Self::Shared>, head: &[u8], body: &Bytes) -> usize {
        self.write(cx, head, body)
    }

    /// Passes on what was written.
    fn flush(&mut self, _cx: Context<'_, Self::Shared>) -> Flush {
        Flush::Done
    }

    fn backlog(&self) -> usize {
        0
    }

    fn undelivered(&mut self, _cx: Context<'_, Self::Shared>) -> usize {
        0
    }

    /// Traffic is expected on a link that is not hot.
    fn warm(&mut self, cx: Context<'_, Self::Shared>) -> Polling;

    /// Whether [`Transport::read`] is sure to find nothing. Asked in every pass, so it must cost next to nothing.
    fn is_silent(&self) -> bool {
        false
    }

    /// Reports what has arrived on a hot link.
    fn read(&mut self, _cx: Context<'_, Self::Shared>, _receiver: &mut impl Receiver, _turn: Turn) -> Followup {
        Followup::None
    }

    /// Makes a hot link raise an event on new traffic, and on new room if the receiver is blocked. Returns `false`,
    /// and stays hot, if either is there already.
    fn arm(&mut self, _cx: Context<'_, Self::Shared>, _receiver: &mut impl Receiver) -> bool {
        true
    }

    /// The poller has found the descriptor ready.
    fn handle_event(&mut self, _cx: Context<'_, Self::Shared>, _flags: EventFlags) -> Followup {
        Followup::None
    }

    /// Called a few times a second after a write. An error is the cause of the link's end.
    fn check_health(&mut self) -> Result<(), String> {
        Ok(())
    }

    /// Frees the memory of a link that has not been written to for a while.
    fn shrink(&mut self) -> Upkeep {
        Upkeep::Finished
    }

    fn zero_copy(&self, _payload: &Payload) -> ZeroCopy {
        ZeroCopy::None
    }

    fn register(
        &mut self,
        _cx: Context<'_, Self::Shared>,
        _id: u64,
        payload: Payload,
    ) -> Result<Option<Remote>, Payload> {
        Err(payload)
    }

    fn deregister(&mut self, _id: u64, _taken: bool) -> Option<Payload> {
        None
    }

    fn fetch(
        &mut self,
        _cx: Context<'_, Self::Shared>,
        _id: u64,
        _at: Remote,
        _len: usize,
        storage: Storage,
    ) -> Result<(), Storage> {
        Err(storage)
    }

    /// The link must be warm, since this may swallow an event.
    fn view(&mut self, _cx: Context<'_, Self::Shared>, _at: Remote, _len: usize) -> Option<Bytes> {
        None
    }
}
