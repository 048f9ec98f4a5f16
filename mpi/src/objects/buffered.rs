//! Buffered sends. Their copies lie in the library's own memory; the attached buffer only sets how much that may be.

use std::collections::VecDeque;
use std::sync::Mutex;

use tagwire::internals::SendMode;

use super::comm::Comm;
use crate::edge::{Address, Buffer};
use crate::error::Result;
use crate::operation::Operation;
use crate::{abi, lock, progress};

struct Attached {
    start: Address,
    size: usize,
    /// The total length of `sends`.
    used: usize,
    /// Each with its length, oldest first.
    sends: VecDeque<(Operation, usize)>,
}

impl Attached {
    fn has_room(&self, len: usize) -> bool {
        self.start.0 == abi::BUFFER_AUTOMATIC || self.used + len <= self.size
    }

    fn send(&mut self, comm: &Comm, to: usize, tag: u64, buffer: &Buffer) -> Result<()> {
        // A send that has failed has lost its receiver, which the next call that needs that rank reports.
        while let Some((_, len)) = self.sends.pop_front_if(|send| send.0.finish_if_ready()) {
            self.used -= len;
        }
        let len = buffer.len();
        let room = progress::test(|| {
            if !self.has_room(len) {
                self.sends.retain_mut(|send| !send.0.finish_if_ready());
                self.used = self.sends.iter().map(|send| send.1).sum();
            }
            self.has_room(len).then_some(())
        });
        let Attached { size, used, .. } = *self;
        ensure!(
            room?.is_some(),
            ERR_BUFFER,
            "{len} bytes do not fit the attached buffer, of whose {size} {used} are in use"
        );
        match Operation::send(comm, Some(to), tag, buffer.packed()?.into(), SendMode::Standard)? {
            Operation::Ended(result) => return result.map(drop),
            send => self.sends.push_back((send, len)),
        }
        self.used += len;
        Ok(())
    }
}

/// A place where a buffer can be attached.
#[derive(Default)]
pub struct SendBuffer(Mutex<Option<Attached>>);

/// For the communicators that have no buffer of their own.
pub static OF_PROCESS: SendBuffer = SendBuffer(Mutex::new(None));

impl SendBuffer {
    pub fn attach(&self, start: Address, size: i64) -> Result<()> {
        let size = if start.0 == abi::BUFFER_AUTOMATIC { 0 } else { size };
        ensure!(size >= 0, ERR_ARG, "the size is {size}, but must not be negative");
        let mut attached = lock(&self.0);
        ensure!(attached.is_none(), ERR_BUFFER, "a buffer is attached already; detach it first");
        *attached = Some(Attached { start, size: size as usize, used: 0, sends: VecDeque::new() });
        Ok(())
    }

    /// Hands over the sends that have not ended.
    pub fn flush(&self) -> Operation {
        let sends = lock(&self.0).as_mut().map(|attached| {
            attached.used = 0;
            attached.sends.drain(..).map(|send| send.0).collect()
        });
        Operation::All(sends.unwrap_or_default())
    }

    /// Waits until all sends have ended, and gives the buffer back.
    pub fn detach(&self) -> Result<(Address, usize)> {
        let flushed = self.flush().wait();
        let detached = lock(&self.0).take().map(|attached| (attached.start, attached.size));
        flushed.map(|_| detached.unwrap_or_default())
    }
}

pub fn send(comm: &Comm, to: usize, tag: u64, buffer: &Buffer) -> Result<()> {
    let send_from = |place: &SendBuffer| lock(&place.0).as_mut().map(|attached| attached.send(comm, to, tag, buffer));
    let sent = send_from(&comm.send_buffer).or_else(|| send_from(&OF_PROCESS));
    sent.unwrap_or_else(|| Err(error!(ERR_BUFFER, "no buffer is attached; call MPI_Buffer_attach")))
}
