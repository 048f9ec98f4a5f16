//! A future's poll: the task that waits drives the worker.

use std::hint::spin_loop;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::contract::{Driven, Platform, Wait};
use super::lock::{Locked, Poisoned, Shared};
use super::owner::Owner;
use super::slice::Slice;
use super::spin::{Advice, Stride};
use super::state::State;
use crate::transport::Turn;

/// A future that may not spin still looks at the hot links once, if they are no more than this.
const FEW_LINKS: usize = 4;
/// Between two reads of a silent socket. Each takes the socket's lock, which the kernel needs to deliver the answer.
const SOCKET_PAUSES: usize = 24;

/// When a result costs one unit of the task's cooperative budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charged {
    Always,
    /// For the answer in an exchange, where a yield would delay the next message. Spinning counts against the time slice.
    UnlessSpunFor,
}

/// Why a future has stopped polling the links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    /// The result was there, in the engine or in a link.
    Ready,
    /// It came while the future spun.
    Arrived,
    /// There is nothing to be gained by going on.
    Park,
    /// Other tasks must have the thread for a moment.
    SliceOver,
}

impl<C: Driven, P: Platform> Shared<C, P> {
    /// Polls `operation`, spinning for a while if need be. Once it is ready, `collect` takes its result.
    #[inline(always)]
    pub fn wait<W: Wait<C>, T>(
        self: &Arc<Self>,
        cx: &mut Context<'_>,
        operation: &mut W,
        collect: impl FnOnce(&mut W, &mut C) -> T,
    ) -> Poll<Result<T, Poisoned>> {
        let mut locked = ready!(self.wait_for(cx, operation, Charged::Always))?;
        let result = collect(operation, &mut locked);
        self.leave_ready(locked);
        Poll::Ready(Ok(result))
    }

    /// As [`Shared::wait`], but the caller takes the result itself, and then calls [`Shared::leave_ready`].
    // Inlined so that the guard stays in registers, and a result that is there already costs no call.
    #[inline(always)]
    pub fn wait_for(
        self: &Arc<Self>,
        cx: &mut Context<'_>,
        operation: &mut impl Wait<C>,
        charged: Charged,
    ) -> Poll<Result<Locked<'_, C, P>, Poisoned>> {
        let charge = ready!(P::poll_budget(cx));
        let mut locked = self.lock()?;
        if locked.has_output() && !locked.state().may_put_off_push(cx.waker().data().addr()) {
            locked.push();
            self.publish_flushes(&locked);
        }
        let stop;
        (locked, stop) = if locked.state().slice.handle_poll() == Slice::Over {
            (locked, Stop::SliceOver)
        } else if operation.is_ready(&mut locked) {
            (locked, Stop::Ready)
        } else {
            self.drive_for(locked, operation, cx.waker())?
        };
        match stop {
            Stop::Arrived if charged == Charged::UnlessSpunFor => {}
            Stop::Ready | Stop::Arrived => P::spend(charge),
            Stop::Park | Stop::SliceOver => {
                drop(charge);
                self.leave_pending(locked, cx, stop);
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(locked))
    }

    /// Unlocks after [`Shared::wait_for`].
    // Inlined so that the guard stays in registers.
    #[inline(always)]
    pub fn leave_ready(self: &Arc<Self>, mut locked: Locked<'_, C, P>) {
        if locked.state().step(Stride::Working) {
            self.check_slice(locked.state());
        }
        self.leave(locked);
    }

    #[inline(never)]
    fn check_slice(&self, state: &mut State<C, P>) {
        self.keep_time(state);
        if state.review_slice() == Slice::Over && !P::exhaust_budget() {
            state.slice.require_yield();
        }
    }

    #[inline(never)]
    fn leave_pending(self: &Arc<Self>, mut locked: Locked<'_, C, P>, cx: &mut Context<'_>, stop: Stop) {
        if stop == Stop::SliceOver {
            self.leave(locked);
            P::reschedule(cx);
        } else {
            locked.state().slice.end();
            if P::adopt(self) { drop(locked) } else { self.hand_over(locked) }
        }
        self.make_way();
    }

    /// Polls the links for an operation that is not ready. After [`Stop::Park`] it has been parked.
    #[inline(never)]
    fn drive_for<'a>(
        &'a self,
        mut locked: Locked<'a, C, P>,
        operation: &mut impl Wait<C>,
        waker: &Waker,
    ) -> Result<(Locked<'a, C, P>, Stop), Poisoned> {
        if !operation.is_due() {
            return self.park(locked, operation, waker);
        }
        let state = locked.state();
        self.take_over(state, operation);
        let advice = state.spin.handle_waiter(waker.data().addr(), state.core.meter());
        let stop;
        (locked, stop) = if advice == Advice::Spin && state.core.woken() == 0 {
            self.spin(locked, operation)?
        } else {
            let stop = look_once(state, operation);
            (locked, stop)
        };
        if stop == Stop::Park { self.park(locked, operation, waker) } else { Ok((locked, stop)) }
    }

    #[inline(always)] // A call would cost a small message as much as the body does.
    fn take_over(&self, state: &mut State<C, P>, operation: &impl Wait<C>) {
        if state.progress.owner() != Owner::Task {
            state.claim(self.platform(), Owner::Caller);
        }
        if let Some(source) = operation.expects(&state.core) {
            state.core.warm(source);
        }
    }

    #[inline]
    fn spin<'a>(
        &'a self,
        mut locked: Locked<'a, C, P>,
        operation: &mut impl Wait<C>,
    ) -> Result<(Locked<'a, C, P>, Stop), Poisoned> {
        let pauses = locked.state().hold_off.take_pauses();
        (0..pauses.unwrap_or(0)).for_each(|_| spin_loop());
        let (mut turn, mut empty_passes, bytes_before) = (Turn::Short, 0, locked.meter().bytes());
        loop {
            let state = locked.state();
            let moved = state.pass(turn);
            if operation.is_ready(&mut state.core) {
                state.spin.handle_hit();
                if pauses.is_some() {
                    state.hold_off.handle_answer(empty_passes, state.core.meter().bytes().wrapping_sub(bytes_before));
                }
                return Ok((locked, if empty_passes == 0 { Stop::Ready } else { Stop::Arrived }));
            }
            if state.core.woken() > 0 || self.is_contended() {
                return Ok((locked, Stop::Park));
            }
            // What came was for others, so more is likely to lie before the result.
            turn = if moved { Turn::Full } else { Turn::Short };
            if !moved {
                empty_passes += 1;
                // Without this the processor runs ahead through further passes, and has to undo them.
                spin_loop();
                if state.core.polls_one_socket() {
                    (0..SOCKET_PAUSES).for_each(|_| spin_loop());
                }
            }
            let reads_clock = state.step(Stride::Spinning) || (!moved && state.yielding.is_crowded());
            if reads_clock || state.core.has_deferred() {
                let stop;
                (locked, stop) = self.pause_spin(locked, operation, moved)?;
                if let Some(stop) = stop {
                    return Ok((locked, stop));
                }
            }
        }
    }

    /// Runs the deferred work, which the operation may be waiting for, reads the clock, and says whether to stop.
    #[inline(never)]
    fn pause_spin<'a>(
        &'a self,
        mut locked: Locked<'a, C, P>,
        operation: &mut impl Wait<C>,
        moved: bool,
    ) -> Result<(Locked<'a, C, P>, Option<Stop>), Poisoned> {
        if locked.has_deferred() {
            drop(locked);
            locked = self.lock()?;
        }
        if moved {
            self.keep_time(locked.state());
        } else {
            locked = self.keep_time_idly(locked)?;
        }
        let state = locked.state();
        if !state.progress.is_watched() {
            self.take_over(state, operation);
        }
        let stop = if operation.is_ready(&mut state.core) {
            Some(Stop::Ready)
        } else if state.review_slice() == Slice::Over {
            Some(Stop::SliceOver)
        } else if state.spin.advise_future(state.core.meter()) == Advice::Stop {
            state.spin.handle_miss();
            Some(Stop::Park)
        } else {
            None
        };
        Ok((locked, stop))
    }

    /// Leaves a clone of `waker` with the operation, unless that turns out to be ready. Cloning or dropping a waker
    /// runs the user's code, so the lock is given up for either.
    #[inline(never)]
    fn park<'a>(
        &'a self,
        mut locked: Locked<'a, C, P>,
        operation: &mut impl Wait<C>,
        waker: &Waker,
    ) -> Result<(Locked<'a, C, P>, Stop), Poisoned> {
        while !operation.is_parked_with(&locked, waker) {
            drop(locked);
            let clone = waker.clone();
            locked = self.lock()?;
            if !operation.is_ready(&mut locked) {
                operation.park(&mut locked, clone);
                break;
            }
            drop(locked);
            drop(clone);
            locked = self.lock()?;
            if operation.is_ready(&mut locked) {
                return Ok((locked, Stop::Ready));
            }
        }
        Ok((locked, Stop::Park))
    }
}

/// What a poll does when others are waiting for the thread, or spinning has not paid of late.
fn look_once<C: Driven, P: Platform>(state: &mut State<C, P>, operation: &mut impl Wait<C>) -> Stop {
    let (has_queue, core) = (state.has_queue(), &mut state.core);
    if core.hot_count() <= FEW_LINKS && !has_queue {
        core.poll_hot(Turn::Full);
        core.push();
    }
    if operation.is_ready(core) { Stop::Ready } else { Stop::Park }
}
