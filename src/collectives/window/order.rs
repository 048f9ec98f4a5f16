//! The target's side of an access that has come as a message.

use std::sync::Arc;

use super::access::{Access, Found, kind};
use crate::memory::{Payload, WindowMemory};
use crate::proto::wire::MAX_EAGER_BYTES;
use crate::proto::{Delivery, Outgoing};

/// A request that is still to be carried out.
pub(crate) struct Order {
    memory: Arc<WindowMemory>,
    from: usize,
    number: u64,
    /// `None` if it is malformed.
    access: Option<Access>,
}

/// What goes back to the origin.
pub(crate) struct Answer {
    pub(super) to: usize,
    pub(super) message: Outgoing,
}

impl Order {
    pub(super) fn new(memory: &Arc<WindowMemory>, Delivery { tag, aux, source, contents }: Delivery) -> Order {
        let access = Access::from_message(tag, contents.into_storage()).filter(|it| it.fault(memory.len()).is_none());
        Order { memory: memory.clone(), from: source, number: aux, access }
    }

    /// Whether it copies too much to be run while the worker is locked.
    pub(super) fn is_long(&self) -> bool {
        self.access.as_ref().is_some_and(|access| access.extent().1 > MAX_EAGER_BYTES)
    }

    pub fn run(self) -> Answer {
        let body: Payload = match self.access.and_then(|access| access.apply(&self.memory)) {
            Some(Found::Word(word)) => [word].into(),
            Some(Found::Bytes(bytes)) => bytes.into(),
            None => return Answer::refusal(self.from, self.number),
        };
        Answer { to: self.from, message: Outgoing::new(kind::ANSWER, self.number, body) }
    }
}

impl Answer {
    pub(super) fn refusal(to: usize, number: u64) -> Answer {
        Answer { to, message: Outgoing::new(kind::REFUSAL, number, Payload::default()) }
    }
}
