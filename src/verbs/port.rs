//! Polls the worker's RDMA port. Its links share one completion queue, so they are hot or cold together.

use std::{collections::VecDeque, io, sync::Arc};

use super::{Event, Fabric};
use crate::{
    proto::ConnId,
    transport::{COOLING_TICKS, Common, Poller, Receiver, Token},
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

    /// Takes charge of `fabric`. There must be none yet.
    pub fn open(&mut self, fabric: Arc<dyn Fabric>, poller: &Poller) -> io::Result<()> {
        let watched = fabric.descriptors(&mut |number, fd| poller.add(fd, Token::Port(number), false));
        self.fabric = Some(fabric);
        self.warm();
        watched.inspect_err(|_| self.close(poller))
    }

    /// Lets go of the fabric. Links keep it open until they go.
    pub fn close(&mut self, poller: &Poller) {
        if let Some(fabric) = std::mem::take(self).fabric {
            let _ = fabric.descriptors(&mut |_, fd| {
                poller.remove(fd);
                Ok(())
            });
        }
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
            Event::Fetched(id, storage) => receiver.handle_fetched(conn, id, storage),
            Event::Accessed(token, accessed) => receiver.handle_accessed(conn, token, accessed),
            Event::Room => self.unblocked.push_back(conn),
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

    /// Arms the port, which takes a [`Port::poll`]; it stays hot if that finds work. A broken one is let go, so that a
    /// later connection can open it afresh.
    pub fn arm(&mut self, common: &mut Common, receiver: &mut impl Receiver) {
        let Some(fabric) = self.fabric.as_ref().filter(|_| self.is_hot) else { return };
        fabric.arm();
        let is_broken = fabric.is_broken();
        self.is_hot = self.poll(common, receiver);
        if is_broken && !self.is_hot {
            self.close(&common.poller);
        }
    }
}
