//! Polls the worker's RDMA port. Its links share one completion queue, so they are hot or cold together.

use std::{io, sync::Arc};

use super::{
    links::{COOLING_TICKS, Link, LinkSet},
    poller::RDMA,
};
use crate::{
    proto::{ConnId, Deferred, Engine},
    verbs::{Channel, Event, Fabric},
};

#[derive(Debug, Default)]
pub struct Rdma {
    /// Opened for the first connection that could use it.
    fabric: Option<Arc<dyn Fabric>>,
    /// Polled in every pass; otherwise armed.
    pub hot: bool,
    quiet_ticks: u8,
    /// Links that have room again.
    unblocked: Vec<ConnId>,
}

impl Rdma {
    #[inline]
    pub fn warm(&mut self) {
        (self.hot, self.quiet_ticks) = (self.fabric.is_some(), 0);
    }
}

impl LinkSet {
    pub fn fabric(&self) -> Option<Arc<dyn Fabric>> {
        self.rdma.fabric.clone()
    }

    /// Takes charge of the worker's port. There must be none yet.
    pub fn add_fabric(&mut self, fabric: Arc<dyn Fabric>) -> io::Result<()> {
        let watched = fabric.descriptors(&mut |number, fd| self.poller.add(fd, RDMA + number, false));
        self.rdma.fabric = Some(fabric);
        self.rdma.warm();
        watched.inspect_err(|_| self.remove_fabric())
    }

    /// Links keep their port open until they go.
    pub(super) fn remove_fabric(&mut self) {
        if let Some(fabric) = std::mem::take(&mut self.rdma).fabric {
            let _ = fabric.descriptors(&mut |_, fd| {
                self.poller.remove(fd);
                Ok(())
            });
        }
    }

    /// The channel of `conn`, if it is a verbs link. Whatever is done with it may need a poll to follow.
    pub(super) fn channel(&mut self, conn: ConnId) -> Option<&dyn Channel> {
        let Link::Verbs(link) = &self.slots.get(conn.index())?.link else { return None };
        self.rdma.warm();
        Some(&*link.channel)
    }

    /// Feeds the engine one batch of completions, and says whether there was anything.
    pub(super) fn poll_fabric(&mut self, engine: &mut Engine) -> bool {
        let Rdma { fabric: Some(fabric), unblocked, .. } = &mut self.rdma else { return false };
        let mut moved = 1;
        let worked = fabric.poll(&mut |conn, event| match event {
            Event::Bytes(bytes) => {
                moved += bytes.len();
                engine.receive(conn, bytes);
            }
            Event::Fetched(id, storage) => engine.fetched(conn, id, storage),
            Event::Room => unblocked.push(conn),
            Event::Lost(cause) => engine.link_ended(conn, cause),
        });
        if worked {
            (self.moved, self.rdma.quiet_ticks) = (self.moved.wrapping_add(moved as u64), 0);
            let mut unblocked = std::mem::take(&mut self.rdma.unblocked);
            unblocked.drain(..).for_each(|conn| engine.transmit(self, conn));
            self.rdma.unblocked = unblocked;
        }
        worked
    }

    /// One of the port's descriptors is readable.
    pub(super) fn fabric_event(&mut self, descriptor: u64) {
        self.rdma.fabric.iter().for_each(|fabric| fabric.wake(descriptor));
        self.rdma.warm();
    }

    /// Before a link goes: what it still registers is the user's, and must be dropped outside the lock.
    pub(super) fn take_registered(&mut self, engine: &mut Engine, conn: ConnId) {
        let registered = self.channel(conn).map(Channel::deregister_all);
        engine.outbox.deferred.extend(registered.into_iter().flatten().map(Deferred::DropPayload));
    }

    pub(super) fn age_fabric(&mut self, engine: &mut Engine) {
        self.rdma.quiet_ticks = self.rdma.quiet_ticks.saturating_add(1);
        if self.rdma.quiet_ticks > COOLING_TICKS {
            self.cool_fabric(engine);
        }
    }

    /// Arms the port, unless it has work. A broken one is let go, so that a later connection can open it afresh.
    pub(super) fn cool_fabric(&mut self, engine: &mut Engine) {
        let Some(fabric) = self.rdma.fabric.as_ref().filter(|_| self.rdma.hot) else { return };
        fabric.arm();
        let is_broken = fabric.is_broken();
        self.rdma.hot = self.poll_fabric(engine);
        if is_broken && !self.rdma.hot {
            self.remove_fabric();
        }
    }
}
