//! One-sided access to memory of each rank.

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::collectives::adopt;
use super::pending::{GiveUp, Pending};
use crate::collectives::window::{Access, Found, WindowMap};
use crate::proto::{ConnId, GroupId, WaiterId};
use crate::reactor::{Core, Driven, Operation, poll_charge, segments};
use crate::{CollectiveFuture, Error, ErrorKind, Group, Payload, Result};

impl Group {
    /// Makes a [`Window`], to which this rank gives `len` zeroed bytes. It is a collective; the ranks' lengths may differ.
    ///
    /// # Cancel safety
    /// A dropped call still makes the window, in which this rank then counts as lost.
    pub fn window(&self, len: usize) -> CollectiveFuture<Window> {
        let call = self.member.window(len, segments(self.handle.reactor.config()));
        CollectiveFuture::start(self, call, |call, caller| {
            let group = adopt(call, caller)?;
            let map = group.handle.reactor.lock()?.runner.window(group.id).map()?;
            Ok(Window { group, map })
        })
    }
}

/// Memory of each rank of a group, which every rank can read and write. Clones share it. Offsets are in bytes.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> tagwire::Result<()> {
/// let world = tagwire::init().await?;
/// let window = world.window(8).await?;
/// let ticket = window.fetch_add(0, 0, 1).await?; // no other rank draws the same
/// assert!(ticket < world.size() as u64);
/// window.close().await?;
/// # world.close().await }
/// ```
///
/// The call starts an operation, and its future resolves once it has taken effect at the target. The target's own code
/// takes no part, and may be computing. One rank's operations on one target take effect in call order. Puts and gets of
/// different ranks that overlap may tear; the atomics are atomic among all ranks, on any mix of transports.
///
/// A rank or range that the window does not have, or an atomic at an offset that is no multiple of 8, gives
/// [`InvalidInput`](ErrorKind::InvalidInput). A target that is known to be lost gives [`PeerLost`](ErrorKind::PeerLost),
/// and the others can still be reached. Revoking the group revokes its windows.
///
/// End with [`close`](Window::close). A rank that drops its last clone without it counts as lost in the window.
#[derive(Clone)]
pub struct Window {
    /// The window's own.
    group: Group,
    map: Arc<WindowMap>,
}

impl Window {
    /// Writes `payload` to the memory of `rank`, from `offset` on.
    #[inline(always)]
    pub fn put(&self, rank: usize, offset: usize, payload: impl Into<Payload>) -> WindowFuture<()> {
        self.access(rank, Access::Put(offset, payload.into()), drop)
    }

    /// Reads a range of the memory of `rank`. The copy is aligned as for [`Group::recv`].
    #[inline(always)]
    pub fn get(&self, rank: usize, range: Range<usize>) -> WindowFuture<Bytes> {
        self.access(rank, Access::Get(range), |found| match found {
            Found::Bytes(bytes) => bytes,
            Found::Word(_) => unreachable!("a get finds bytes"),
        })
    }

    /// Adds `value` to the `u64` at `offset`, wrapping around, and gives what was there before.
    #[inline(always)]
    pub fn fetch_add(&self, rank: usize, offset: usize, value: u64) -> WindowFuture<u64> {
        self.access(rank, Access::FetchAdd(offset, value), word)
    }

    /// Replaces the `u64` at `offset` with `new` if it equals `current`. Either way, gives what was there before.
    #[inline(always)]
    pub fn compare_exchange(&self, rank: usize, offset: usize, current: u64, new: u64) -> WindowFuture<u64> {
        self.access(rank, Access::CompareExchange(offset, [current, new]), word)
    }

    /// Ends the window, for all clones. It is a collective: it waits until every rank has called it, and their earlier
    /// operations have ended. If a rank is lost it fails, and the window is closed all the same. A rank's memory is freed
    /// once it, and the other ranks of its host, have dropped their last clones.
    ///
    /// # Cancel safety
    /// A dropped close goes on, for as long as a clone of the window exists.
    pub fn close(&self) -> impl Future<Output = Result<()>> + Send + Unpin + 'static + use<> {
        let id = self.group.id;
        let mut close = Pending::start(&self.group.handle, |core| {
            core.runner.close_window(&mut core.engine, &mut core.links, id);
            core.push();
            Ok(Close(id))
        });
        std::future::poll_fn(move |cx| {
            close.poll_with(cx, |_, core| core.runner.window(id).close_result(&mut core.engine).expect("it is ready"))
        })
    }

    #[inline(always)]
    fn access<T>(&self, rank: usize, access: Access, finish: fn(Found) -> T) -> WindowFuture<T> {
        WindowFuture(match self.map.find(rank, &access) {
            Ok(Some(memory)) => State::Ended(Some(access.apply(memory).map(finish).ok_or_else(|| no_memory(&access)))),
            Ok(None) => State::Started(self.start(rank, access), finish),
            Err(error) => State::Ended(Some(Err(error))),
        })
    }

    #[inline(never)]
    fn start(&self, rank: usize, mut access: Access) -> Box<Pending<Started>> {
        // An adapter takes one run of bytes.
        if let Access::Put(_, payload) = &mut access
            && payload.first_run().0.len() < payload.len()
        {
            match payload.copy_in_one_run() {
                Some(copy) => *payload = copy,
                None => return Box::new(Pending::new(&self.group.handle, Err(no_memory(&access)))),
            }
        }
        let group = self.group.id;
        Box::new(Pending::start(&self.group.handle, |core| {
            let number = core.runner.window(group).start(&mut core.engine, &mut core.links, rank, access)?;
            Ok(Started { group, number, conn: core.engine.existing_conn(group, rank) })
        }))
    }
}

#[inline]
fn word(found: Found) -> u64 {
    let Found::Word(word) = found else { unreachable!("an atomic finds a word") };
    word
}

#[cold]
fn no_memory(access: &Access) -> Error {
    Error::new(ErrorKind::TooLarge, format!("no memory for {}; free some, or raise ulimit -v", access.describe()))
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("rank", &self.group.rank()).field("size", &self.group.size()).finish()
    }
}

/// An operation on a [`Window`] that has started, and gives a `T`.
///
/// # Cancel safety
/// Dropping it does not stop the operation.
#[must_use = "the operation has started, but only awaiting it tells whether it succeeded"]
pub struct WindowFuture<T>(State<T>);

enum State<T> {
    /// Within its call. `None` once the future has resolved.
    Ended(Option<Result<T>>),
    Started(Box<Pending<Started>>, fn(Found) -> T),
}

impl<T: Unpin> Future for WindowFuture<T> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        match &mut self.0 {
            State::Ended(result) => {
                ready!(poll_charge(cx));
                Poll::Ready(result.take().expect("a future was polled after it resolved"))
            }
            State::Started(pending, finish) => poll_started(pending, cx).map_ok(*finish),
        }
    }
}

#[inline(never)]
fn poll_started(pending: &mut Pending<Started>, cx: &mut Context<'_>) -> Poll<Result<Found>> {
    pending.poll_with(cx, |it, core| core.runner.window(it.group).collect(it.number))
}

impl<T> fmt::Debug for WindowFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WindowFuture").finish_non_exhaustive()
    }
}

/// An access that goes through the worker.
struct Started {
    group: GroupId,
    number: u32,
    conn: Option<ConnId>,
}

impl Operation for Started {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.runner.window(self.group).has_ended(self.number)
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.runner.window(self.group).park(self.number, waiter);
    }

    fn expects(&self, _: &Core) -> Option<ConnId> {
        self.conn
    }
}

impl GiveUp for Started {
    fn give_up(&mut self, core: &mut Core) {
        core.runner.window(self.group).abandon(self.number);
    }
}

struct Close(GroupId);

impl Operation for Close {
    fn is_ready(&mut self, core: &mut Core) -> bool {
        core.runner.window(self.0).close_result(&mut core.engine).is_some()
    }

    fn park(&mut self, core: &mut Core, waiter: WaiterId) {
        core.runner.window(self.0).park_close(&mut core.engine, waiter);
    }
}

impl GiveUp for Close {
    fn give_up(&mut self, _: &mut Core) {}
}
