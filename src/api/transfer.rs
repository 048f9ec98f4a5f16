//! Sends and receives on memory that the caller lends with no scope around it, as MPI's do.

use std::fmt;
use std::ptr::NonNull;
use std::task::{Context, Poll, ready};

use futures::future::{BoxFuture, FutureExt};

use super::recv::wanted;
use super::scope::SHORTEST_DIRECT_BYTES;
use super::watch::Watch;
use crate::memory::{Lender, Loan, LoanMut, Storage};
use crate::proto::{Body, Delivery, Outgoing, RecvId, RecvTarget, SendTicket};
use crate::reactor::{Awaited, Driven, Operation, Poisoned};
use crate::{Envelope, Error, Group, Payload, Result, Source, TagFilter};

/// Keeps track of memory that links may be using.
#[derive(Default)]
pub struct Loans(Option<Box<Lending>>);

enum Lending {
    Open(Lender),
    Ending(BoxFuture<'static, ()>),
}

impl Loans {
    #[inline(always)]
    fn lender_for(&mut self, len: usize) -> Option<&Lender> {
        (len >= SHORTEST_DIRECT_BYTES).then(|| self.lender())
    }

    fn lender(&mut self) -> &Lender {
        match &**self.0.get_or_insert_with(|| Box::new(Lending::Open(Lender::default()))) {
            Lending::Open(lender) => lender,
            Lending::Ending(_) => panic!("nothing may be lent while the loans are being waited for"),
        }
    }

    /// A payload that reads straight from `bytes`, unless they are so few that a copy is cheaper.
    ///
    /// # Safety
    /// `bytes` are initialised, and stay allocated and unchanged until [`Loans::poll_returned`] is ready.
    #[inline(always)]
    pub unsafe fn lend(&mut self, bytes: NonNull<[u8]>) -> Payload {
        // SAFETY: promised by the caller.
        unsafe { self.lender_for(bytes.len()).map_or_else(|| bytes.as_ref().into(), |lender| lender.lend(bytes)) }
    }

    /// Room that a link may fill, unless `bytes` are so few that a copy is cheaper.
    ///
    /// # Safety
    /// `bytes` are initialised, and stay allocated and otherwise unused until [`Loans::poll_returned`] is ready.
    #[inline(always)]
    pub unsafe fn lend_room(&mut self, bytes: NonNull<[u8]>) -> Option<Room> {
        // SAFETY: promised by the caller.
        self.lender_for(bytes.len()).map(|lender| Room(unsafe { lender.lend_mut(bytes) }))
    }

    /// Ready once all that was lent has been dropped.
    #[inline(always)]
    pub fn poll_returned(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.take().map_or(Poll::Ready(()), |lending| {
            self.0 = lending.poll(cx);
            if self.0.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
    }

    /// The worker has stopped. After a panic it drops its loans; in a forked child nothing can reach the memory.
    #[cold]
    fn handle_stop(&mut self, poisoned: Poisoned) -> Error {
        self.0.take_if(|_| poisoned == Poisoned::ByFork);
        poisoned.into()
    }
}

impl Lending {
    /// `None` once all has been returned.
    fn poll(mut self: Box<Self>, cx: &mut Context<'_>) -> Option<Box<Lending>> {
        let mut returned = match *self {
            Lending::Open(lender) => lender.all_returned().boxed(),
            Lending::Ending(returned) => returned,
        };
        let is_pending = returned.poll_unpin(cx).is_pending();
        *self = Lending::Ending(returned);
        is_pending.then_some(self)
    }
}

impl fmt::Debug for Loans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loans").finish_non_exhaustive()
    }
}

/// Lent memory that may be written.
#[derive(Debug)]
pub struct Room(pub(super) LoanMut);

/// When a send ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// As for [`Group::send`].
    Standard,
    /// The same, but a short message ends as soon as the link has a copy. It leaves, with others, at the next wait or
    /// [`flush`], or else when the driver thread looks.
    Gathered,
    /// As for [`Group::send_sync`].
    Synchronous,
}

/// How a [`Transfer`] has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The message is on its way.
    Sent,
    /// The length is the message's. A receive with less room has got the start of it; the rest is lost.
    Matched(Envelope),
    /// It was cancelled before it had any effect.
    Withdrawn,
}

/// A send, receive or probe that has started. To spare a count it holds no handle: each method takes the group that it
/// was started on. It must be polled until it is ready.
#[derive(Debug)]
pub struct Transfer {
    state: State,
    loans: Loans,
}

#[derive(Debug)]
enum State {
    Send(Awaited<SendTicket>, SendMode),
    /// With its memory, for a message that turns out to have arrived elsewhere. A probe has none.
    Receive(Awaited<RecvId>, Option<LoanMut>),
    /// The message is in memory of the library's, and is copied once no link can write to the caller's any more.
    Elsewhere(Box<(Envelope, Storage, LoanMut)>),
    Ended(Result<Ending>),
}

impl Transfer {
    /// Sends straight from `bytes`. What can leave at once does so before this returns. `None` if the send has succeeded
    /// already. Otherwise it is rare or long enough not to mind a box.
    ///
    /// # Safety
    /// `bytes` are initialised, and stay allocated and unchanged until [`Transfer::poll`] is ready.
    #[inline(never)]
    pub unsafe fn send(
        group: &Group,
        to: usize,
        tag: u64,
        bytes: NonNull<[u8]>,
        mode: SendMode,
    ) -> Option<Box<Transfer>> {
        let mut loans = Loans::default();
        let body = match loans.lender_for(bytes.len()) {
            // SAFETY: `poll` waits for the lender.
            Some(lender) => Body::Owned(unsafe { lender.lend(bytes) }),
            // SAFETY: `poll` ends the send or has it copied.
            None => Body::Lent(unsafe { Loan::new(bytes) }),
        };
        let mut message = Outgoing { tag, aux: 0, sync: mode == SendMode::Synchronous, body };
        let reactor = &group.handle.reactor;
        let mut core = match reactor.lock() {
            Ok(core) => core,
            Err(poisoned) => return Some(Box::new(Transfer { state: State::Ended(Err(poisoned.into())), loans })),
        };
        let mut ticket = core.send(group.route(to.into()), &mut message);
        // A link that has taken all of a message has copied it.
        let is_sent = match ticket {
            SendTicket::Written { .. } if mode == SendMode::Gathered => true,
            SendTicket::Written { conn, .. } if core.links.flush_if_cheap(conn) => {
                if !core.needs_no_poll() {
                    core.push();
                }
                true
            }
            _ => {
                core.engine.mark_borrowed(&ticket);
                core.push();
                false
            }
        };
        let state = match is_sent {
            true => None,
            false if ticket.is_ready(&mut core) => match core.engine.collect_send(&ticket) {
                Ok(()) if loans.0.is_none() => None,
                result => Some(State::Ended(result.map(|()| Ending::Sent))),
            },
            false => Some(State::Send(Awaited::new(ticket), mode)),
        };
        reactor.leave(core);
        state.map(|state| Box::new(Transfer { state, loans }))
    }

    /// Receives the oldest matching message, of any length, straight into the start of `room`.
    ///
    /// # Safety
    /// `room` is initialised, and stays allocated and otherwise unused until [`Transfer::poll`] is ready.
    #[inline(always)]
    pub unsafe fn recv(group: &Group, from: Source, tag: TagFilter, room: NonNull<[u8]>) -> Transfer {
        let mut loans = Loans::default();
        // SAFETY: `poll` ends the receive and waits for the lender. The second loan is used only after the receive.
        let (first, second) =
            unsafe { (loans.lend_room(room).map_or_else(|| LoanMut::new(room), |it| it.0), LoanMut::new(room)) };
        Transfer { state: post(group, from, tag, RecvTarget::UpTo(first), Some(second)), loans }
    }

    /// As [`Group::probe`]. With `new_tag` it reserves the message, which from then on has that tag. No receive or
    /// probe but the one that is to take the message may fit that tag.
    pub fn probe(group: &Group, from: Source, tag: TagFilter, new_tag: Option<u64>) -> Transfer {
        let target = new_tag.map_or(RecvTarget::Probe(0), RecvTarget::Retag);
        Transfer { state: post(group, from, tag, target, None), loans: Loans::default() }
    }

    /// Whether it is known to have ended, without a look at the worker.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    /// What it waits for, unless the worker has its result.
    pub fn unfinished(&mut self, group: &Group) -> Option<Watch<'_>> {
        match &mut self.state {
            State::Send(send, _) => Watch::unless_ready(&group.handle, &mut send.operation),
            State::Receive(receive, _) => Watch::unless_ready(&group.handle, &mut receive.operation),
            State::Elsewhere(_) | State::Ended(_) => None,
        }
    }

    /// Withdraws a receive or probe that no message has matched, or a standard send of which nothing has left. Any
    /// other standard send goes on from a copy, and counts as sent. A synchronous one still waits for its receive.
    pub fn cancel(&mut self, group: &Group) {
        let ending = group.handle.enter(|core| {
            Ok(match &mut self.state {
                State::Send(send, SendMode::Standard | SendMode::Gathered) => {
                    (!send.operation.is_ready(core)).then(|| {
                        let ticket = send.stop_waiting(core);
                        if core.engine.cancel_send(ticket) {
                            return Ending::Withdrawn;
                        }
                        core.engine.copy_send(ticket);
                        Ending::Sent
                    })
                }
                State::Receive(receive, _) if core.engine.is_unmatched(receive.operation) => {
                    let id = *receive.stop_waiting(core);
                    core.engine.cancel_recv(id);
                    Some(Ending::Withdrawn)
                }
                _ => None,
            })
        });
        if let Ok(Some(ending)) = ending {
            self.state = State::Ended(Ok(ending));
        }
    }

    /// Polls as a future does. Once it is ready, nothing touches the memory any more, and it is of no further use.
    // A receive that finds its message in place is inlined, so that its result stays in registers.
    #[inline(always)]
    pub fn poll(&mut self, group: &Group, cx: &mut Context<'_>) -> Poll<Result<Ending>> {
        if let State::Receive(receive, room) = &mut self.state {
            let collected = ready!(group.handle.reactor.wait(
                cx,
                receive,
                #[inline(always)]
                |receive, core| {
                    let id = *receive.stop_waiting(core);
                    core.engine.collect_recv_by(id, open)
                }
            ));
            let collected = collected.unwrap_or_else(|poisoned| Err(self.loans.handle_stop(poisoned)));
            let ending = collected
                .map(|Delivery { tag, source, contents: (len, message), .. }| (Envelope { tag, source, len }, message));
            self.state = match ending {
                Ok((envelope, None)) if self.loans.0.is_none() => return Poll::Ready(Ok(Ending::Matched(envelope))),
                Ok((envelope, Some(message))) if let Some(room) = room.take() => {
                    State::Elsewhere(Box::new((envelope, *message, room)))
                }
                ending => State::Ended(ending.map(|(envelope, _)| Ending::Matched(envelope))),
            };
        }
        self.poll_rest(group, cx)
    }

    fn poll_rest(&mut self, group: &Group, cx: &mut Context<'_>) -> Poll<Result<Ending>> {
        let result = match &mut self.state {
            State::Send(send, _) => ready!(group.handle.reactor.wait(cx, send, |send, core| {
                let ticket = send.stop_waiting(core);
                // A revocation fails a send that is still under way.
                core.engine.copy_send(ticket);
                core.engine.collect_send(ticket).map(|()| Ending::Sent)
            }))
            .unwrap_or_else(|poisoned| Err(self.loans.handle_stop(poisoned))),
            State::Receive(..) => unreachable!("it has ended"),
            State::Elsewhere(arrived) => {
                ready!(self.loans.poll_returned(cx));
                let (envelope, message, room) = &mut **arrived;
                let kept = envelope.len.min(room.len());
                room[..kept].copy_from_slice(&message.as_slice()[..kept]);
                Ok(Ending::Matched(*envelope))
            }
            State::Ended(result) => result.clone(),
        };
        self.state = State::Ended(result.clone());
        self.loans.poll_returned(cx).map(|()| result)
    }
}

/// Sends what [`SendMode::Gathered`] has left in the worker's links.
pub fn flush(group: &Group) {
    let _ = group.handle.reactor.enter(Driven::push);
}

#[inline(always)]
fn post(group: &Group, from: Source, tag: TagFilter, target: RecvTarget, room: Option<LoanMut>) -> State {
    let posted = group.handle.enter(
        #[inline(always)]
        |core| {
            let id = core.engine.recv(group.route(from), wanted(tag), target)?;
            if core.has_output() {
                core.push();
            }
            Ok(id)
        },
    );
    match posted {
        Ok(id) => State::Receive(Awaited::new(id), room),
        Err(error) => State::Ended(Err(error)),
    }
}

/// The message's length, and the message unless it is in its place. No memory is left in the target.
#[inline(always)]
fn open(target: &mut RecvTarget) -> (usize, Option<Box<Storage>>) {
    #[cold]
    fn take(target: &mut RecvTarget) -> (usize, Option<Box<Storage>>) {
        match target.take() {
            RecvTarget::Lent(lent) => (lent.bytes.len(), None),
            RecvTarget::Exact(len) | RecvTarget::Probe(len) => (len, None),
            other => {
                let message = other.into_storage();
                (message.as_slice().len(), Some(message.into()))
            }
        }
    }
    match target {
        RecvTarget::Lent(lent) if !lent.bytes.is_awaited() => (lent.bytes.len(), None),
        _ => take(target),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::future::poll_fn;

    use super::*;
    use crate::{block_on, local_job};

    pub fn finish(mut transfer: Transfer, group: &Group) -> Ending {
        block_on(poll_fn(|cx| transfer.poll(group, cx))).unwrap()
    }

    #[test]
    fn a_receive_takes_a_message_of_any_length_whichever_comes_first() {
        let ranks = block_on(local_job(2)).unwrap();
        let lengths = [0, 5, 40_000, 3 << 20];
        for (len, room_len) in lengths.into_iter().flat_map(|len| lengths.map(|room| (len, room))) {
            for is_expected in [false, true] {
                let (message, mut room) = (vec![7u8; len], vec![0u8; room_len]);
                // SAFETY: both vectors are left alone until both transfers have been finished.
                let (send, receive) = unsafe {
                    let send = || Transfer::send(&ranks[0], 1, 3, message[..].into(), SendMode::Standard);
                    let early = (!is_expected).then(|| (send(), block_on(ranks[1].probe(0, 3)).unwrap()).0);
                    let receive = Transfer::recv(&ranks[1], Source::Any, TagFilter::ANY, (&mut room[..]).into());
                    (early.unwrap_or_else(send), receive)
                };
                assert_eq!(finish(receive, &ranks[1]), Ending::Matched(Envelope { tag: 3, source: 0, len }));
                assert_eq!(send.map_or(Ending::Sent, |send| finish(*send, &ranks[0])), Ending::Sent);
                let (written, rest) = room.split_at(len.min(room_len));
                assert!(*written == message[..written.len()] && !rest.contains(&7), "{len} into {room_len}");
            }
        }
    }

    #[test]
    fn a_reserved_message_goes_only_to_the_receive_for_its_new_tag() {
        let world = block_on(local_job(1)).unwrap().remove(0);
        let probes = [8, 9].map(|new_tag| Transfer::probe(&world, Source::Any, 1.into(), Some(new_tag)));
        ["a", "bb", "ccc"].into_iter().for_each(|text| block_on(world.send(0, 1, text)).unwrap());
        let seen = probes.map(|probe| finish(probe, &world));
        assert_eq!(seen, [1, 2].map(|len| Ending::Matched(Envelope { tag: 1, source: 0, len })));
        let texts = [1, 9, 8].map(|tag| block_on(world.recv(Source::Any, tag)).unwrap().into_payload());
        assert_eq!(texts, ["ccc", "bb", "a"]);
    }

    #[test]
    fn only_an_unmatched_receive_is_withdrawn() {
        let world = block_on(local_job(1)).unwrap().remove(0);
        block_on(world.send(0, 1, "")).unwrap();
        let endings = [1, 1].map(|tag| {
            // SAFETY: there is no memory.
            let mut receive = unsafe { Transfer::recv(&world, 0.into(), tag.into(), (&mut [][..]).into()) };
            receive.cancel(&world);
            finish(receive, &world)
        });
        assert_eq!(endings, [Ending::Matched(Envelope { tag: 1, source: 0, len: 0 }), Ending::Withdrawn]);
    }
}

#[test]
fn a_worker_that_has_panicked_fails_its_operations_and_returns_what_they_were_lent() {
    use std::future::poll_fn;

    use super::in_place::{Exchange, exchange};
    use crate::block_on;

    let ranks = block_on(crate::local_job(2)).unwrap();
    let (group, mut memory, mut loans) = (&ranks[0], [(); 3].map(|()| vec![0u8; 1 << 20]), Loans::default());
    let [sent, received, room] = memory.each_mut().map(|bytes| NonNull::from(&mut bytes[..]));
    // SAFETY: the memory is left alone until all three have ended.
    let (mut send, mut receive, room) = unsafe {
        let send = Transfer::send(group, 1, 0, sent, SendMode::Synchronous).unwrap();
        (send, Transfer::recv(group, 1.into(), 0.into(), received), loans.lend_room(room).unwrap())
    };
    let gather = exchange(group, Exchange::AllGather([1u8].into()), vec![(1, room)]);
    group.handle.reactor.lock().unwrap().poison_for_panic();
    assert!(block_on(gather).is_err());
    assert!(loans.poll_returned(&mut Context::from_waker(std::task::Waker::noop())).is_ready());
    for transfer in [&mut *send, &mut receive] {
        assert!(block_on(poll_fn(|cx| transfer.poll(group, cx))).is_err() && transfer.loans.0.is_none());
    }
}
