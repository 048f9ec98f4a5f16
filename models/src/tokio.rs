//! As much of tokio as the drivers use: a runtime of one thread, which runs its tasks only when it is asked to.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::drive::Executor;
use crate::kernel::Machine;

type Task = Pin<Box<dyn Future<Output = ()>>>;

#[derive(Clone, Default)]
pub struct Runtime(Rc<RefCell<VecDeque<Task>>>);

loom::thread_local! {
    static CURRENT: RefCell<Option<Runtime>> = RefCell::new(None);
}

impl Runtime {
    /// Gives this thread a runtime.
    pub fn start() {
        CURRENT.with(|current| current.replace(Some(Runtime::default())));
    }

    /// Ends this thread's runtime, if it has one, and drops its tasks.
    pub fn stop() {
        drop(CURRENT.with(|current| current.take()));
    }

    pub fn current() -> Option<Runtime> {
        CURRENT.with(|current| current.borrow().clone())
    }

    /// Polls one task, if there is any. Tasks here only ever yield, so all are always ready.
    pub fn run_one(&self) -> bool {
        let Some(mut task) = self.0.borrow_mut().pop_front() else { return false };
        if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.0.borrow_mut().push_back(task);
        }
        true
    }
}

/// Its budget never runs out.
impl Executor for Machine {
    type Runtime = Runtime;
    type RuntimeId = usize;
    type Charge = ();

    fn current_runtime() -> Option<Runtime> {
        Runtime::current()
    }

    fn runtime_id(runtime: &Runtime) -> usize {
        Rc::as_ptr(&runtime.0).addr()
    }

    fn spawn(runtime: &Runtime, task: impl Future<Output = ()> + Send + 'static) {
        runtime.0.borrow_mut().push_back(Box::pin(task));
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
