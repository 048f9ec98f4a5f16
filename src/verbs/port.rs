//! Polls the worker's RDMA ports. Their links share completion queues, so they are hot or cold together.

use std::{collections::VecDeque, io, sync::Arc};

use super::{Event, Fabric};
use crate::{
    proto::ConnId,
    transport::{COOLING_TICKS, Common, Poller, Receiver},
};

/// What a worker's RDMA links share.
#[derive(Debug, Default)]
pub struct Port {
    /// Opened for the first connection that could use it.
    fabric: Option<Arc<dyn Fabric>>,
    /// Polled in every pass; otherwise armed.
    is_hot: bool,
    quiet_ticks: u8,
    /// Links that have room again.
    unblocked: VecDeque<ConnId>,
}

impl Port {
    pub fn fabric(&self) -> Option<Arc<dyn Fabric>> {
        self.fabric.clone()
    }

    /// Takes charge of `fabric`, which must be the only one, and of the ports that it has opened since the last call.
    pub fn watch(&mut self, fabric: Arc<dyn Fabric>, poller: &Poller) -> io::Result<()> {
        let watched = self.fabric.insert(fabric).watch(poller);
        self.warm();
        watched
    }

    /// Lets go of the fabric. Links keep it open until they go.
    pub fn close(&mut self, poller: &Poller) {
        std::mem::take(self).fabric.iter().for_each(|fabric| fabric.unwatch(poller));
    }

    #[inline]
    pub fn is_hot(&self) -> bool {
        self.is_hot
    }

    #[inline]
    pub(super) fn warm(&mut self) {
        (self.is_hot, self.quiet_ticks) = (self.fabric.is_some(), 0);
    }

    /// Reports one batch of completions, and says whether there was anything. Call [`Port::pop_unblocked`] afterwards.
    pub fn poll(&mut self, common: &mut Common, receiver: &mut impl Receiver) -> bool {
        let Some(fabric) = &self.fabric else { return false };
        // A completion without bytes is traffic too.
        let mut moved = 1;
        let worked = fabric.poll(&mut |conn, event| match event {
            Event::Bytes(bytes) => {
                moved += bytes.len();
                receiver.handle_bytes(conn, bytes);
            }
            Event::Registered(id, outcome) => receiver.handle_registered(conn, id, outcome),
            Event::Fetched(id, storage) => receiver.handle_fetched(conn, id, storage),
            Event::Accessed(token, accessed) => receiver.handle_accessed(conn, token, accessed),
            Event::Room => self.unblocked.push_back(conn),
            Event::Fallback(line) => common.jobs.defer(move || tracing::debug!("verbs: {line}")),
            Event::Lost(cause) => receiver.handle_link_end(conn, cause),
        });
        if worked {
            common.meter.count_bytes(moved);
            self.quiet_ticks = 0;
        }
        worked
    }

    /// A link that has room again.
    pub fn pop_unblocked(&mut self) -> Option<ConnId> {
        self.unblocked.pop_front()
    }

    /// The descriptor with this number is readable.
    pub fn handle_event(&mut self, descriptor: u64) {
        self.fabric.iter().for_each(|fabric| fabric.wake(descriptor));
        self.warm();
    }

    /// A tick has passed: arms the port if it has been quiet for long.
    pub fn age(&mut self, common: &mut Common, receiver: &mut impl Receiver) {
        self.quiet_ticks = self.quiet_ticks.saturating_add(1);
        if self.quiet_ticks > COOLING_TICKS {
            self.arm(common, receiver);
        }
    }

    /// Arms the ports, which takes a [`Port::poll`]; they stay hot if that finds work. A broken one is closed, so that a
    /// later connection can open it afresh.
    pub fn arm(&mut self, common: &mut Common, receiver: &mut impl Receiver) {
        let Some(fabric) = self.fabric.as_ref().filter(|_| self.is_hot) else { return };
        fabric.close_broken(&common.poller);
        fabric.arm();
        self.is_hot = self.poll(common, receiver);
    }
}
