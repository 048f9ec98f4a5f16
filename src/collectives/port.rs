//! Turns an execution's sends and receives into the engine's parts.

use super::{
    execution::{Incoming, Outgoing, Port},
    signature::Signature,
};
use crate::{
    memory::Storage,
    proto::{Body, Combine, Engine, Links, Range, Route, ScopeId, Target},
};

/// Which step of which group's running call a part belongs to.
pub(super) struct PartName {
    pub scope: ScopeId,
    pub step: u32,
}

impl From<u64> for PartName {
    #[inline]
    fn from(owner: u64) -> PartName {
        PartName { scope: ScopeId::new((owner >> 32) as usize), step: owner as u32 }
    }
}

pub(super) struct EnginePort<'a, L> {
    engine: &'a mut Engine,
    links: &'a mut L,
    scope: ScopeId,
    signature: Signature,
    buffer: usize,
    /// The engine has withdrawn the group's parts, and the runner is about to hear of it. A call that has all it needs
    /// may still finish, but nothing new may refer to its vector.
    broken: bool,
}

impl<'a, L> EnginePort<'a, L> {
    #[inline]
    pub fn new(
        engine: &'a mut Engine,
        links: &'a mut L,
        scope: ScopeId,
        signature: Signature,
        buffer: Option<usize>,
    ) -> Self {
        let broken = engine.collectives_are_broken(scope);
        EnginePort { engine, links, scope, signature, buffer: buffer.unwrap_or(usize::MAX), broken }
    }

    #[inline]
    fn range(&self, bytes: std::ops::Range<usize>) -> Range {
        Range { buffer: self.buffer, offset: bytes.start, len: bytes.len() }
    }

    #[inline]
    fn route(&self, rank: u32) -> Route {
        Route::Member { scope: self.scope, rank: rank as usize }
    }

    #[inline]
    fn owner(&self, step: u32) -> u64 {
        (self.scope.index() as u64) << 32 | u64::from(step)
    }
}

impl<L: Links> Port for EnginePort<'_, L> {
    fn vector(&mut self) -> &mut Storage {
        &mut self.engine.arena[self.buffer]
    }

    #[inline(always)]
    fn send(&mut self, to: u32, what: Outgoing) -> bool {
        let body = match what {
            Outgoing::Payload(payload) if self.broken => {
                self.engine.outbox.deferred.push(crate::proto::Deferred::DropPayload(payload));
                return false;
            }
            Outgoing::Vector(_) if self.broken => return false,
            Outgoing::Payload(payload) => Body::Owned(payload),
            Outgoing::Vector(bytes) => Body::Range(self.range(bytes)),
        };
        self.engine.send_part(self.links, self.scope, to as usize, self.signature.0, body, self.owner(0))
    }

    #[inline(always)]
    fn receive(&mut self, from: u32, step: u32, into: Incoming) {
        let target = match into {
            _ if self.broken => return,
            Incoming::Nothing => Target::Range(self.range(0..0), None),
            Incoming::Fresh => Target::Fresh,
            Incoming::Overwrite(bytes) => Target::Range(self.range(bytes), None),
            Incoming::Combine { range, element_bytes, kernel } => {
                Target::Range(self.range(range), Some(Combine { unit: element_bytes, apply: kernel }))
            }
        };
        if let Target::Range(range, combine) = target
            && self.engine.express_recv_part(self.route(from), self.signature.0, (range, combine), self.owner(step))
        {
            return;
        }
        self.engine.recv_part(self.scope, from as usize, self.signature.0, target, self.owner(step));
    }
}
