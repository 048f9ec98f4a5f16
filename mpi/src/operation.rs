//! Communication that has started, and how it ends.
//!
//! Much of a short message's way, here and in the callers, is always inlined. An operation that a call returned would be
//! copied just after it was written, in pieces of another size, which stalls the processor.

use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tagwire::internals::{Ending, SendMode, Watch};
use tagwire::{Source, TagFilter};

use crate::abi::Status;
use crate::edge::{Buffer, LentTransfer, Memory};
use crate::error::Result;
use crate::objects::comm::Comm;
use crate::objects::generalized::Generalized;
use crate::progress;

/// What a message is for. That is the high half of its tag in tagwire; the program's tag is the low half.
#[derive(Clone, Copy)]
pub enum Purpose {
    Program,
    Neighbours,
    /// `MPI_Comm_create_group`.
    Forming,
    /// `MPI_Intercomm_create`.
    Leaders,
    /// A matched probe has taken the message out of the program's matching.
    Reserved,
}

impl Purpose {
    pub fn tag(self, low: u32) -> u64 {
        (self as u64) << 32 | u64::from(low)
    }

    pub fn any_tag(self) -> TagFilter {
        TagFilter::masked(self.tag(0), u64::MAX << 32)
    }
}

/// What stands between an operation and its end.
pub enum Obstacle<'a> {
    Transfer(Watch<'a>),
    /// The program has not completed its generalized request.
    Program,
}

/// A collective that has started.
pub trait Collective: Send {
    fn unfinished(&mut self) -> Option<Watch<'_>>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;
}

/// It holds its communicator, which so stays open even if the program frees it.
pub enum Operation {
    Ended(Result<Status>),
    Send(Comm, LentTransfer),
    /// With the buffer, if it has gaps; and the tag to report, if that is not the one which it matches.
    Receive(Comm, LentTransfer, Option<Box<Buffer>>, Option<i32>),
    Collective(Comm, Box<dyn Collective>),
    /// It ends when all of them have, with the first error, or else the status of the first.
    All(Vec<Operation>),
    Generalized(Arc<Generalized>),
}

impl Operation {
    pub const EMPTY: Operation = Operation::Ended(Ok(Status::EMPTY));

    /// `to` is a rank in the communicator's group of tagwire's, or `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    pub fn send(comm: &Comm, to: Option<usize>, tag: u64, memory: Memory, mode: SendMode) -> Result<Operation> {
        let Some(to) = to else { return Ok(Operation::EMPTY) };
        let transfer = LentTransfer::send(comm.group()?, to, tag, memory, mode);
        Ok(transfer.map_or(Operation::EMPTY, |transfer| Operation::of_send(comm, transfer)))
    }

    /// A send that has failed at once has ended, so that a buffered one can report it.
    fn of_send(comm: &Comm, transfer: LentTransfer) -> Operation {
        let has_ended = transfer.has_ended();
        let mut send = Operation::Send(comm.clone(), transfer);
        if has_ended {
            let _ = send.poll(&mut Context::from_waker(Waker::noop()));
        }
        send
    }

    /// `from` is `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    pub fn receive(comm: &Comm, from: Option<Source>, tag: TagFilter, buffer: &Buffer) -> Result<Operation> {
        let Some(from) = from else { return Ok(Operation::Ended(Ok(Status::NO_PROCESS))) };
        let (room, with_gaps) = match buffer.contiguous() {
            Some(room) => (room, None),
            None => (buffer.room()?, Some(Box::new(buffer.clone()))),
        };
        Ok(Operation::Receive(comm.clone(), LentTransfer::recv(comm.group()?, from, tag, room), with_gaps, None))
    }

    /// Starts each in turn. If one cannot start, those before it are cancelled.
    pub fn all(starts: impl IntoIterator<Item = Result<Operation>>) -> Result<Operation> {
        let mut started = Vec::new();
        for start in starts {
            match start {
                Ok(operation) => started.push(operation),
                Err(error) => {
                    let mut all = Operation::All(started);
                    all.cancel();
                    let _ = all.wait();
                    return Err(error);
                }
            }
        }
        Ok(Operation::All(started))
    }

    /// `None` if a wait would return at once.
    pub fn obstacle(&mut self) -> Option<Obstacle<'_>> {
        match self {
            Operation::Ended(_) => None,
            Operation::Send(comm, transfer) | Operation::Receive(comm, transfer, ..) => {
                transfer.unfinished(comm.group().ok()?).map(Obstacle::Transfer)
            }
            Operation::Collective(_, collective) => collective.unfinished().map(Obstacle::Transfer),
            Operation::All(parts) => parts.iter_mut().find_map(Operation::obstacle),
            Operation::Generalized(request) => (!request.is_complete()).then_some(Obstacle::Program),
        }
    }

    pub fn is_ready(&mut self) -> bool {
        self.obstacle().is_none()
    }

    /// For an operation whose result nobody wants. Says whether it has ended.
    pub fn finish_if_ready(&mut self) -> bool {
        self.is_ready().then(|| self.wait()).is_some()
    }

    pub fn cancel(&mut self) {
        match self {
            Operation::Send(comm, transfer) | Operation::Receive(comm, transfer, ..) => {
                comm.group().into_iter().for_each(|group| transfer.cancel(group));
            }
            Operation::All(parts) => parts.iter_mut().for_each(Operation::cancel),
            Operation::Ended(_) | Operation::Collective(..) | Operation::Generalized(_) => {}
        }
    }

    /// Once it is ready, later polls give the same result.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Status>> {
        let result = ready!(self.poll_last(cx));
        if !matches!(self, Operation::Generalized(_)) {
            *self = Operation::Ended(result.clone());
        }
        Poll::Ready(result)
    }

    /// Once it is ready, it may only be dropped.
    #[inline(always)]
    pub fn poll_last(&mut self, cx: &mut Context<'_>) -> Poll<Result<Status>> {
        let (result, comm) = match self {
            Operation::Receive(comm, transfer, with_gaps, tag) => {
                let (ending, room) = ready!(transfer.poll(comm.group()?, cx));
                let received = match ending {
                    Ok(ending) => received(comm, ending, with_gaps.as_deref(), &room, *tag),
                    Err(error) => Err(error.into()),
                };
                (received, comm)
            }
            Operation::Collective(comm, collective) => (ready!(collective.poll(cx)).map(|()| Status::EMPTY), comm),
            _ => return self.poll_other(cx),
        };
        Poll::Ready(result.map_err(|error| error.reported_by(Some(comm.reporter()))))
    }

    fn poll_other(&mut self, cx: &mut Context<'_>) -> Poll<Result<Status>> {
        match self {
            Operation::Ended(result) => Poll::Ready(result.clone()),
            Operation::Generalized(request) => request.poll(),
            Operation::All(parts) => {
                for part in parts.iter_mut() {
                    let _ = ready!(part.poll(cx));
                }
                let mut results = parts.iter_mut().map(|part| part.poll(cx));
                let first = results.next().unwrap_or(Poll::Ready(Ok(Status::EMPTY)));
                let is_failure = |result: &Poll<Result<Status>>| matches!(result, Poll::Ready(Err(_)));
                if is_failure(&first) { first } else { results.find(is_failure).unwrap_or(first) }
            }
            Operation::Send(comm, transfer) => {
                let status = |ending| if ending == Ending::Withdrawn { Status::CANCELLED } else { Status::EMPTY };
                let result: Result<_> = ready!(transfer.poll(comm.group()?, cx)).0.map(status).map_err(Into::into);
                Poll::Ready(result.map_err(|error| error.reported_by(Some(comm.reporter()))))
            }
            Operation::Receive(..) | Operation::Collective(..) => unreachable!("`poll_last` has these"),
        }
    }

    pub fn wait(&mut self) -> Result<Status> {
        progress::wait(|cx| self.poll(cx))
    }

    #[inline(always)]
    pub fn finish(mut self) -> Result<Status> {
        match self {
            Operation::Ended(result) => result,
            _ => progress::wait(
                #[inline(always)]
                |cx| self.poll_last(cx),
            ),
        }
    }
}

#[inline(always)]
fn received(
    comm: &Comm,
    ending: Ending,
    with_gaps: Option<&Buffer>,
    room: &Memory,
    tag: Option<i32>,
) -> Result<Status> {
    let Ending::Matched(envelope) = ending else { return Ok(Status::CANCELLED) };
    let (len, mut status) = (envelope.len().min(room.len()), comm.status_of(envelope));
    status.tag = tag.unwrap_or(status.tag);
    with_gaps.into_iter().for_each(|buffer| buffer.take(room, len));
    if len < envelope.len() {
        return Err(truncated(status.source as usize, envelope.len(), len).with_status(status.with_bytes(len as u64)));
    }
    Ok(status)
}

pub fn truncated(source: usize, len: usize, room: usize) -> crate::error::Error {
    error!(ERR_TRUNCATE, "rank {source} has sent {len} bytes, but the buffer holds only {room}")
}
