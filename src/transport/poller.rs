//! The descriptors that a worker waits on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

use crate::proto::ConnId;

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// Whose event it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Link(ConnId),
    /// One of the RDMA port's descriptors, by its number.
    Port(u64),
    Alarm,
}

impl Token {
    const FIRST_PORT: u64 = 1 << 63;
    const ALARM: u64 = u64::MAX;
}

impl From<Token> for EventData {
    fn from(token: Token) -> EventData {
        EventData::new_u64(match token {
            Token::Link(conn) => conn.index() as u64,
            Token::Port(number) => Token::FIRST_PORT + number,
            Token::Alarm => Token::ALARM,
        })
    }
}

impl From<EventData> for Token {
    #[inline]
    fn from(data: EventData) -> Token {
        match data.u64() {
            Token::ALARM => Token::Alarm,
            number @ Token::FIRST_PORT.. => Token::Port(number - Token::FIRST_PORT),
            index => Token::Link(ConnId::new(index as usize)),
        }
    }
}

/// A timer that is readable from when it expires until it is set or cleared.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Timer> {
        Ok(Timer(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?))
    }

    /// Zero clears it.
    pub fn set(&self, after: Duration) {
        let it_value = Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos() as _ };
        // Only bad arguments make this fail.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &Itimerspec { it_interval: ZERO, it_value });
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One level-triggered epoll set for the links that are not polled directly, and for the alarm.
#[derive(Debug)]
pub struct Poller {
    epoll: Arc<OwnedFd>,
    alarm: Timer,
}

impl Poller {
    pub fn new() -> io::Result<Poller> {
        let poller = Poller { epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?), alarm: Timer::new()? };
        poller.add(poller.alarm.0.as_fd(), Token::Alarm, false)?;
        Ok(poller)
    }

    /// Readable while the set has an event.
    pub fn descriptor(&self) -> Arc<OwnedFd> {
        self.epoll.clone()
    }

    pub fn alarm(&self) -> &Timer {
        &self.alarm
    }

    fn interest(writable: bool) -> EventFlags {
        if writable { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
    }

    pub fn add(&self, fd: BorrowedFd<'_>, token: Token, writable: bool) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, token.into(), Poller::interest(writable))?)
    }

    pub fn modify(&self, fd: BorrowedFd<'_>, token: Token, writable: bool) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, token.into(), Poller::interest(writable))?)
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
