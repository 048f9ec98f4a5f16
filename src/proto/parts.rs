//! What collectives are built from: sends and receives on a group's own lane, and the count of its calls.

use slab::Slab;

use super::matching::Pattern;
use super::receive::{RecvState, Sink};
use super::scope::Break;
use super::send::SendState;
use super::wire::Refusal;
use super::{Body, Engine, Links, Outbound, Owner, ScopeId, Ticket};
use crate::memory::Storage;
use crate::{Error, Result};

/// Filled bytes of a buffer in [`Engine::arena`].
#[derive(Clone, Copy, Debug)]
pub struct Range {
    pub buffer: usize,
    pub offset: usize,
    pub len: usize,
}

impl Range {
    #[inline(always)]
    pub(super) fn bytes<'a>(&self, arena: &'a Slab<Storage>) -> &'a [u8] {
        if self.len == 0 { &[] } else { &arena[self.buffer].as_slice()[self.offset..][..self.len] }
    }

    /// Writes or combines `bytes` at `at` within the range.
    #[inline]
    pub(super) fn land(&self, arena: &mut Slab<Storage>, at: usize, bytes: &[u8], combine: Option<Combine>) {
        if bytes.is_empty() {
            return;
        }
        let into = &mut arena[self.buffer].as_mut_slice()[self.offset + at..][..bytes.len()];
        match combine {
            Some(combine) => (combine.apply)(into, bytes),
            None => into.copy_from_slice(bytes),
        }
    }
}

/// A reduction that runs on bytes where they arrive.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// The size of an element: at most 16.
    pub unit: usize,
    /// Folds the second slice, which may be unaligned, into the first. Both hold the same whole number of elements.
    pub apply: fn(&mut [u8], &[u8]),
}

/// Where a part's bytes go.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// A new buffer, of any length.
    Fresh,
    /// Exactly this range. An empty one needs no buffer.
    Range(Range, Option<Combine>),
}

/// How a part has ended; `owner` is the caller's own name for it.
#[derive(Debug)]
pub enum PartEvent {
    Sent {
        owner: u64,
    },
    /// With the buffer, for [`Target::Fresh`].
    Received {
        owner: u64,
        storage: Option<Storage>,
    },
    /// The message of rank `from` has another signature or length, and was not taken.
    Differs {
        owner: u64,
        from: usize,
        signature: [u64; 2],
    },
    Failed {
        owner: u64,
        error: Error,
    },
    /// The group's running and later collectives fail. Their parts are withdrawn, and use their buffers no more.
    Broken {
        scope: ScopeId,
        error: Error,
    },
}

impl Engine {
    /// Counts a collective call and returns its number. The caller later calls [`Engine::end_call`], in order.
    #[inline]
    pub fn begin_call(&mut self, id: ScopeId) -> Result<u64> {
        let scope = &mut self.scopes[id];
        scope.check_open()?;
        if let Some(broken) = scope.break_in_force() {
            let (call, error) = (broken.call, broken.error.clone());
            scope.break_seen = true;
            return Err(self.break_collectives(id, call, error));
        }
        scope.calls_started += 1;
        Ok(scope.calls_started - 1)
    }

    /// The oldest running call has ended. If that puts a break in force, a [`PartEvent::Broken`] follows.
    #[inline]
    pub fn end_call(&mut self, id: ScopeId, succeeded: bool) {
        let scope = &mut self.scopes[id];
        scope.calls_finished += 1;
        scope.break_seen |= !succeeded;
        if scope.broken.as_ref().is_some_and(|broken| broken.call == scope.calls_finished) {
            self.enforce_break(id);
        }
    }

    /// Whether a break is in force, so that no more parts may be started.
    #[inline]
    pub fn collectives_are_broken(&self, id: ScopeId) -> bool {
        self.scopes[id].break_in_force().is_some()
    }

    /// Sends a part of the running call. `true` means that the link took it all; otherwise an event follows.
    #[inline(never)]
    pub fn send_part(
        &mut self,
        links: &mut impl Links,
        scope: ScopeId,
        to: usize,
        signature: [u64; 2],
        body: Body,
        owner: u64,
    ) -> bool {
        let mut message = Outbound { tag: signature[0], aux: signature[1], sync: false, body };
        let ticket = match self.reach(scope, to) {
            Ok(conn) => self.start_send(links, conn, self.scopes[scope].context + 1, &mut message, Owner::Part(owner)),
            Err(error) => Ticket::Failed(error),
        };
        if let Body::Owned(payload) = message.body {
            self.outbox.deferred.push(super::Deferred::DropPayload(payload));
        }
        match ticket {
            Ticket::Written { .. } => return true,
            Ticket::Failed(error) => self.outbox.parts.push_back(PartEvent::Failed { owner, error }),
            Ticket::Pending(_) => {}
        }
        false
    }

    /// Receives the next part that rank `from` sends, which must have `signature`. An event follows.
    #[inline(never)]
    pub fn recv_part(&mut self, scope: ScopeId, from: usize, signature: [u64; 2], target: Target, owner: u64) {
        let source = self.conn_of(scope, from).expect("plans name only members");
        let pattern = Pattern { context: self.scopes[scope].context + 1, tag: signature[0], mask: 0, source };
        let sink = match target {
            Target::Fresh => Sink::Fresh,
            Target::Range(range, combine) => Sink::Range(range, combine),
        };
        self.start_receive(pattern, signature[1], Some(scope), sink, Owner::Part(owner));
    }

    /// Fails the group's collectives from number `call` on, on every member. Returns the error that stands: an earlier
    /// or equal break wins.
    #[cold]
    pub fn break_collectives(&mut self, id: ScopeId, call: u64, error: Error) -> Error {
        self.note_break(id, call, error);
        let broken = self.scopes[id].broken.as_mut().expect("just noted");
        let error = broken.error.clone();
        if !std::mem::replace(&mut broken.spread, true)
            && let Some(news) = self.scopes[id].broken_frame()
        {
            self.flood(id, &news);
        }
        error
    }

    /// As [`Engine::break_collectives`], for this rank alone.
    pub(super) fn note_break(&mut self, id: ScopeId, call: u64, error: Error) {
        let scope = &mut self.scopes[id];
        if scope.broken.as_ref().is_some_and(|known| known.call <= call) {
            return;
        }
        let was_in_force = scope.break_in_force().is_some();
        scope.broken = Some(Break { call, error, spread: false });
        if !was_in_force && scope.break_in_force().is_some() {
            self.enforce_break(id);
        }
    }

    #[cold]
    fn enforce_break(&mut self, scope: ScopeId) {
        let context = self.scopes[scope].context + 1;
        self.purge(Refusal::Discarded, |message| message.label.context == context);
        let receives = self.receives.iter().filter(|(_, receive)| receive.pattern.context == context);
        for key in receives.map(|(key, _)| key).collect::<Vec<_>>() {
            if let RecvState::Posted = self.receives[key].state {
                self.unpost(key as u32);
            }
            self.receives.remove(key);
        }
        let sends = self.sends.iter().filter(|(_, send)| send.label.context == context);
        for key in sends.map(|(key, _)| key).collect::<Vec<_>>() {
            let send = &mut self.sends[key];
            send.owner = Owner::Nobody;
            if matches!(send.state, SendState::Queued) {
                self.withdraw(key as u32, Ok(()));
            } else if let Body::Range(_) = send.body {
                // The other end may yet pull it, and a frame that has begun must end.
                send.body = Body::Owned(send.body.run_at(&self.arena, 0).into());
            }
        }
        let error = self.scopes[scope].broken.as_ref().expect("a break is in force").error.clone();
        self.outbox.parts.push_back(PartEvent::Broken { scope, error });
    }
}
