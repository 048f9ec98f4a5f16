//! The descriptors that the driver thread sleeps on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::drive::Woken;
use crate::transport::{Poller, Timer};

/// What the driver thread sleeps on. The poller is in it for one event at a time, so that traffic does not wake the
/// thread while somebody else is polling.
#[derive(Debug)]
pub struct Gate {
    epoll: OwnedFd,
    kick: OwnedFd,
    watchdog: Timer,
    poller: Arc<OwnedFd>,
}

impl Gate {
    const LINKS: u64 = 0;
    const WATCHDOG: u64 = 1;
    const KICK: u64 = 2;

    /// The gate starts open.
    pub fn new(poller: &Poller) -> io::Result<Gate> {
        let kick = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let gate = Gate {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            kick,
            watchdog: Timer::new()?,
            poller: poller.descriptor(),
        };
        let edge = EventFlags::IN | EventFlags::ET;
        epoll::add(&gate.epoll, &gate.poller, EventData::new_u64(Gate::LINKS), EventFlags::IN | EventFlags::ONESHOT)?;
        epoll::add(&gate.epoll, &gate.watchdog, EventData::new_u64(Gate::WATCHDOG), edge)?;
        epoll::add(&gate.epoll, &gate.kick, EventData::new_u64(Gate::KICK), edge)?;
        Ok(gate)
    }

    /// Lets the poller's next event, or one that is pending, wake the thread.
    pub fn open(&self) {
        // Changing an entry that exists allocates nothing, and so cannot fail.
        let _ = epoll::modify(
            &self.epoll,
            &self.poller,
            EventData::new_u64(Gate::LINKS),
            EventFlags::IN | EventFlags::ONESHOT,
        );
    }

    pub fn poller(&self) -> Arc<OwnedFd> {
        self.poller.clone()
    }

    pub fn has_link_event(&self) -> bool {
        has_event(&self.poller)
    }

    pub fn set_watchdog(&self, after: Duration) {
        self.watchdog.set(after);
    }

    pub fn kick(&self) {
        // Each write is an edge, and 64 bits of count never fill.
        let _ = rustix::io::write(&self.kick, &1u64.to_ne_bytes());
    }

    pub fn wait(&self) -> Woken {
        let mut events = [const { MaybeUninit::<Event>::uninit() }; 3];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, None) else { return Woken::default() };
        let has = |token| events.iter().any(|event| { event.data }.u64() == token);
        Woken { by_links: has(Gate::LINKS), by_watchdog: has(Gate::WATCHDOG), by_kick: has(Gate::KICK) }
    }
}

/// Whether the poller has an event that nobody has taken.
pub fn has_event(poller: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(poller, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}
