//! The driver thread: sleeps on the armed links, and takes over when the watchdog finds that nobody polls them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::attention::Attendant;
use super::{Locked, Reactor};

pub fn spawn(reactor: Arc<Reactor>) -> io::Result<()> {
    spawn_without_signals("tagwire-driver", move || run(&reactor))
}

fn run(reactor: &Reactor) {
    let (first_period, longest_period) = reactor.watchdog_periods();
    let (mut period, mut ticks_seen) = (first_period, 0);
    loop {
        let mut woken = reactor.gate.wait();
        if woken.by_watchdog && std::mem::replace(&mut ticks_seen, reactor.ticks.load(Relaxed)) != ticks_seen {
            period = (period * 2).min(longest_period);
            reactor.gate.watchdog.set(period);
            woken.by_watchdog = false;
        }
        if !(woken.by_links || woken.by_watchdog || woken.by_kick) {
            continue;
        }
        let mut core = reactor.lock();
        core.attention.gate_shut |= woken.by_links;
        if woken.by_watchdog {
            (core.attention.watchdog_runs, period) = (false, first_period);
        }
        let has_work = match core.attention.attendant {
            Attendant::Asleep => woken.by_links,
            Attendant::Thread => true,
            Attendant::Task | Attendant::Caller => woken.by_watchdog || woken.by_links || core.attention.retiring,
        };
        if has_work && core.attention.is_watched() && !woken.by_watchdog && !core.attention.retiring {
            // The attendant may be computing; but it may also be back in a moment, so it stays in charge.
            core.look_everywhere();
        } else if has_work {
            core = work(reactor, core);
            ticks_seen = reactor.ticks.load(Relaxed);
        }
        if core.attention.retiring && !core.engine.has_deadlines() {
            return core.links.remove_all();
        }
    }
}

/// Drives until the links are armed, or somebody else has taken over.
fn work<'a>(reactor: &'a Reactor, mut core: Locked<'a>) -> Locked<'a> {
    core.attention.attendant = Attendant::Thread;
    core.pace.wake_up();
    core.engine.outbox.woken = 0;
    core.poll_cold();
    while core.attention.attendant == Attendant::Thread {
        let moved = core.pass(true);
        // A task that is woken will do its own spinning, and may need this core for it.
        let woke = std::mem::take(&mut core.engine.outbox.woken) > 0;
        if (woke || core.is_tired() || core.attention.retiring) && reactor.rest(&mut core) {
            break;
        }
        if core.step(1) || core.is_crowded() {
            reactor.keep_time(&mut core, !moved);
        }
        if reactor.contenders.load(Relaxed) > 0 || core.has_deferred() {
            drop(core);
            reactor.make_way();
            core = reactor.lock();
        }
    }
    core
}

/// Starts a thread that takes none of the host program's signals.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: the sets are initialised by the calls that take them, and this thread's mask is put back as it was. The
    // new thread inherits the full one, so there is no moment at which it could take a signal.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(drop)
    }
}
