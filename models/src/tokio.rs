//! As much of tokio as the drivers use: a runtime of one thread, which runs its tasks only when it is asked to.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::drive::{Executor, Listen};
use crate::kernel::Machine;

type Task = Pin<Box<dyn Future<Output = ()>>>;

#[derive(Clone)]
pub struct Runtime {
    tasks: Rc<RefCell<VecDeque<Task>>>,
    has_io: bool,
}

loom::thread_local! {
    static CURRENT: RefCell<Option<Runtime>> = RefCell::new(None);
}

impl Runtime {
    /// Gives this thread a runtime.
    pub fn start(has_io: bool) {
        CURRENT.with(|current| current.replace(Some(Runtime { tasks: Rc::default(), has_io })));
    }

    /// Ends this thread's runtime, if it has one, and drops its tasks.
    pub fn stop() {
        drop(CURRENT.with(|current| current.take()));
    }

    pub fn current() -> Option<Runtime> {
        CURRENT.with(|current| current.borrow().clone())
    }

    /// Polls one task, if there is any. A task that listens sleeps within its poll, so all are always ready.
    pub fn run_one(&self) -> bool {
        let Some(mut task) = self.tasks.borrow_mut().pop_front() else { return false };
        if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.tasks.borrow_mut().push_back(task);
        }
        true
    }
}

impl Listen for Machine {
    async fn listen(&mut self) -> bool {
        std::future::poll_fn(|_| if self.park() { Poll::Ready(true) } else { Poll::Pending }).await
    }

    fn mute(&mut self) {}

    fn beats_yield(&self) -> bool {
        true
    }
}

/// Its budget never runs out.
impl Executor for Machine {
    type Runtime = Runtime;
    type RuntimeId = usize;
    type Charge = ();
    type Listener = Machine;

    fn current_runtime() -> Option<Runtime> {
        Runtime::current()
    }

    fn runtime_id(runtime: &Runtime) -> usize {
        Rc::as_ptr(&runtime.tasks).addr()
    }

    fn spawn(runtime: &Runtime, task: impl Future<Output = ()> + Send + 'static) {
        runtime.tasks.borrow_mut().push_back(Box::pin(task));
    }

    fn listener(&self) -> Option<Machine> {
        Runtime::current().filter(|runtime| runtime.has_io).map(|_| self.clone())
    }

    fn rouse_listener(&self) {
        self.rouse();
    }

    fn yield_now() -> impl Future<Output = ()> + Send {
        let mut yielded = false;
        std::future::poll_fn(
            move |_| if std::mem::replace(&mut yielded, true) { Poll::Ready(()) } else { Poll::Pending },
        )
    }

    fn poll_budget(_: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn spend((): ()) {}

    fn exhaust_budget() -> bool {
        false
    }

    fn reschedule(cx: &mut Context<'_>) {
        cx.waker().wake_by_ref();
    }
}
