//! The descriptors that a worker waits on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// The token of the alarm. A link's is its connection's index.
pub const ALARM: u64 = u64::MAX;
/// The first token of the RDMA port's descriptors.
pub const RDMA: u64 = 1 << 63;

/// A timer that is readable from when it expires until it is set or cleared.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    fn new() -> io::Result<Timer> {
        Ok(Timer(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?))
    }

    /// Zero clears it.
    pub fn set(&self, after: Duration) {
        let it_value = Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos() as _ };
        // Only bad arguments make this fail.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &Itimerspec { it_interval: ZERO, it_value });
    }
}

/// One level-triggered epoll set for the links that are not polled directly, and for the alarm.
#[derive(Debug)]
pub struct Poller {
    epoll: OwnedFd,
    pub alarm: Timer,
}

impl Poller {
    pub fn new() -> io::Result<Poller> {
        let poller = Poller { epoll: epoll::create(CreateFlags::CLOEXEC)?, alarm: Timer::new()? };
        poller.add(poller.alarm.0.as_fd(), ALARM, false)?;
        Ok(poller)
    }

    fn interest(writable: bool) -> EventFlags {
        if writable { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
    }

    pub fn add(&self, fd: BorrowedFd<'_>, token: u64, writable: bool) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token), Poller::interest(writable))?)
    }

    pub fn modify(&self, fd: BorrowedFd<'_>, token: u64, writable: bool) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(token), Poller::interest(writable))?)
    }

    /// Closing a descriptor is not enough: a forked child may hold a copy.
    pub fn remove(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// What is ready now, as far as it fits.
    pub fn poll<'a>(&self, events: &'a mut [MaybeUninit<Event>]) -> &'a [Event] {
        epoll::wait(&self.epoll, events, Some(&ZERO)).map_or(&[], |(ready, _)| ready)
    }
}

/// What woke the driver thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Woken {
    pub by_links: bool,
    pub by_watchdog: bool,
    pub by_kick: bool,
}

/// What the driver thread sleeps on. The poller is in it for one event at a time, so that traffic does not wake the
/// thread while somebody else is polling.
#[derive(Debug)]
pub struct Gate {
    epoll: OwnedFd,
    kick: OwnedFd,
    pub watchdog: Timer,
}

impl Gate {
    const LINKS: u64 = 0;
    const WATCHDOG: u64 = 1;
    const KICK: u64 = 2;

    /// The gate starts open.
    pub fn new(poller: &Poller) -> io::Result<Gate> {
        let kick = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let gate = Gate { epoll: epoll::create(CreateFlags::CLOEXEC)?, kick, watchdog: Timer::new()? };
        let edge = EventFlags::IN | EventFlags::ET;
        epoll::add(&gate.epoll, &poller.epoll, EventData::new_u64(Gate::LINKS), EventFlags::IN | EventFlags::ONESHOT)?;
        epoll::add(&gate.epoll, &gate.watchdog.0, EventData::new_u64(Gate::WATCHDOG), edge)?;
        epoll::add(&gate.epoll, &gate.kick, EventData::new_u64(Gate::KICK), edge)?;
        Ok(gate)
    }

    /// Lets the poller's next event, or one that is pending, wake the thread.
    pub fn open(&self, poller: &Poller) {
        // Changing an entry that exists allocates nothing, and so cannot fail.
        let _ = epoll::modify(
            &self.epoll,
            &poller.epoll,
            EventData::new_u64(Gate::LINKS),
            EventFlags::IN | EventFlags::ONESHOT,
        );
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
