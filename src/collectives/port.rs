//! Turns an execution's sends and receives into the engine's, which borrow their bytes from the call's vector.

use std::ops::Range;
use std::ptr::NonNull;

use super::execution::{Incoming, Outgoing, Port};
use super::signature::Signature;
use crate::memory::{Loan, LoanMut, Storage};
use crate::proto::{self, Body, Combine, ContextId, Deferred, Engine, Event, Filter, GroupId, Lent, Links, Owner};
use crate::proto::{RecvTarget, Route, SendTicket, Wanted};

pub(super) struct EnginePort<'a, L> {
    pub engine: &'a mut Engine,
    pub links: &'a mut L,
    pub group: GroupId,
    pub context: ContextId,
    pub signature: Signature,
    /// The runner keeps it unchanged while any send or receive of the call is unfinished.
    pub vector: &'a mut Option<Storage>,
    /// The engine has withdrawn the group's sends and receives, and the runner is about to hear of it. A call that has
    /// all it needs may still finish, but nothing new may borrow its vector.
    pub is_halted: bool,
}

impl<L> EnginePort<'_, L> {
    #[inline]
    fn bytes(&mut self, range: Range<usize>) -> NonNull<[u8]> {
        if range.is_empty() {
            return NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        }
        let vector = self.vector.as_mut().expect("a call with spans has a vector");
        let all = vector.as_raw().unwrap_or_else(|| NonNull::from(vector.as_mut_slice()));
        assert!(range.end <= all.len(), "a span lies within its vector");
        // SAFETY: the range was just seen to lie within the allocation.
        NonNull::slice_from_raw_parts(unsafe { all.cast::<u8>().add(range.start) }, range.len())
    }

    #[inline]
    fn route(&self, rank: u32) -> Route {
        Route { context: self.context, member: Some(rank as usize) }
    }

    #[cold]
    fn fail(&mut self, error: crate::Error) {
        self.engine.output_mut().events.push_back((self.group, Event::Failed(error)));
    }
}

impl<L: Links> Port for EnginePort<'_, L> {
    fn vector(&mut self) -> &mut Storage {
        self.vector.as_mut().expect("the call has a vector")
    }

    #[inline]
    fn send(&mut self, to: u32, what: Outgoing) -> bool {
        let body = match what {
            Outgoing::Payload(payload) => Body::Owned(payload),
            // SAFETY: the execution lets no receive write a span that an unfinished send reads, and touches the vector
            // itself only with nothing in flight. The vector leaves the runner only when the engine has ended every
            // send and receive of the call, or has withdrawn them all.
            Outgoing::Vector(range) => Body::Lent(unsafe { Loan::new(self.bytes(range)) }),
        };
        let [tag, aux] = self.signature.0;
        let mut message = proto::Outgoing { tag, aux, sync: false, body };
        let ticket = (!self.is_halted)
            .then(|| self.engine.send(self.links, self.route(to), &mut message, Owner::Collective(self.group, 0)));
        if let Body::Owned(payload) = message.body {
            self.engine.output_mut().deferred.push(Deferred::Drop(payload));
        }
        match ticket {
            Some(SendTicket::Written { .. }) => return true,
            Some(SendTicket::Failed(error)) => self.fail(error),
            Some(SendTicket::Pending(_)) | None => {}
        }
        false
    }

    #[inline]
    fn receive(&mut self, from: u32, step: u32, into: Incoming) {
        if self.is_halted {
            return;
        }
        let mut span = |range, combine| {
            // SAFETY: as in `send`. A span that anything else in its round uses is received into a fresh buffer.
            RecvTarget::Lent(Lent { bytes: unsafe { LoanMut::new(self.bytes(range)) }, combine })
        };
        let target = match into {
            Incoming::Fresh => RecvTarget::Fresh,
            Incoming::UpTo(room) => RecvTarget::UpTo(room),
            Incoming::Nothing => span(0..0, None),
            Incoming::Overwrite(range) => span(range, None),
            Incoming::Combine { range, element_bytes, kernel } => {
                span(range, Some(Combine { unit: element_bytes, apply: kernel }))
            }
        };
        let [tag, aux] = self.signature.0;
        let wanted = Wanted { filter: Filter::exact(tag), aux, owner: Owner::Collective(self.group, step) };
        if let Err(error) = self.engine.recv(self.route(from), wanted, target) {
            self.fail(error);
        }
    }
}
