//! Lets the driver task sleep on the links within its runtime's own epoll set.

use std::io;
use std::os::fd::OwnedFd;
use std::panic;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use futures::FutureExt;
use futures::future::{Either, select};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::drive::Listen;
use super::gate::has_event;

/// An epoll set between the poller and tokio's, which passes events on only while the task listens.
#[derive(Debug)]
pub struct Listener {
    valve: AsyncFd<OwnedFd>,
    poller: Arc<OwnedFd>,
    is_open: bool,
    has_other_threads: bool,
    rouse: Arc<Notify>,
}

impl Listener {
    /// For the current runtime.
    pub fn new(poller: Arc<OwnedFd>, rouse: Arc<Notify>) -> io::Result<Listener> {
        let valve = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&valve, &poller, EventData::new_u64(0), EventFlags::empty())?;
        // SAFETY: the descriptor is owned, and so stays open and the same for as long as it is registered.
        let register = || unsafe { AsyncFd::register_with_interest(valve, Interest::READABLE) };
        let valve = catch_quietly(register).ok_or(io::ErrorKind::Unsupported)??;
        let has_other_threads = Handle::current().metrics().num_workers() > 1;
        Ok(Listener { valve, poller, is_open: false, has_other_threads, rouse })
    }

    fn set_valve(&mut self, is_open: bool) {
        self.is_open = is_open;
        let events = if is_open { EventFlags::IN } else { EventFlags::empty() };
        // Changing an entry that exists allocates nothing, and so cannot fail.
        let _ = epoll::modify(&self.valve, &self.poller, EventData::new_u64(0), events);
    }
}

impl Listen for Listener {
    async fn listen(&mut self) -> bool {
        if let Some(Ok(mut stale)) = self.valve.readable().now_or_never() {
            stale.clear_ready();
        }
        if !self.is_open {
            self.set_valve(true);
        }
        // Tokio hears only of edges, and an event that is pending makes none, not even as the valve opens.
        if has_event(&self.poller) {
            return true;
        }
        !matches!(select(pin!(self.valve.readable()), pin!(self.rouse.notified())).await, Either::Left((Err(_), _)))
    }

    fn mute(&mut self) {
        if self.is_open {
            self.set_valve(false);
        }
    }

    fn beats_yield(&self) -> bool {
        self.has_other_threads
    }
}

/// Runs `attempt`, and returns `None` if it panics, or if a panic could not be caught. The program's panic hook is not
/// told. A panic is tokio's only way to say that a runtime has no I/O driver.
fn catch_quietly<T>(attempt: impl FnOnce() -> T + panic::UnwindSafe) -> Option<T> {
    type Hook = Box<dyn Fn(&panic::PanicHookInfo<'_>) + Send + Sync>;
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

    if !cfg!(panic = "unwind") || thread::panicking() {
        return None;
    }
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let (theirs, us) = (Arc::new(panic::take_hook()), thread::current().id());
    let for_other_threads = theirs.clone();
    let ours: Hook = Box::new(move |info| {
        if thread::current().id() != us {
            for_other_threads(info);
        }
    });
    let address = (&raw const *ours).addr();
    panic::set_hook(ours);
    let outcome = panic::catch_unwind(attempt).ok();
    // A hook that the program has set meanwhile stays. Ours is dropped otherwise, and with it the second reference.
    let has_ours_gone = Arc::strong_count(&theirs) == 1;
    let newer = Some(panic::take_hook()).filter(|hook| has_ours_gone || (&raw const **hook).addr() != address);
    newer.or_else(|| Arc::into_inner(theirs)).into_iter().for_each(panic::set_hook);
    outcome
}

#[tokio::test]
async fn an_event_from_before_ends_the_listening_whether_or_not_it_was_muted() {
    use std::time::Duration;

    let poller = crate::transport::Poller::new().unwrap();
    let mut listener = Listener::new(poller.descriptor(), Arc::default()).unwrap();
    for is_muted in [false, true, false, true] {
        poller.alarm().set(Duration::ZERO);
        if is_muted {
            listener.mute();
        }
        poller.alarm().set(Duration::from_nanos(1));
        // The runtime takes in whatever edge that has made.
        tokio::time::sleep(Duration::from_millis(2)).await;
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), listener.listen()).await, Ok(true));
    }
}

#[test]
fn listening_beats_a_yield_only_on_a_runtime_of_several_threads() {
    for (threads, beats_yield) in [(1, false), (2, true)] {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_io().build().unwrap();
        let (_inside, poller) = (runtime.enter(), crate::transport::Poller::new().unwrap());
        assert_eq!(Listener::new(poller.descriptor(), Arc::default()).unwrap().beats_yield(), beats_yield);
    }
}
