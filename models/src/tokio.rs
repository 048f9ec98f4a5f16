//! As much of tokio as the reactor uses: a runtime of one thread, which runs its tasks only when it is asked to.

pub mod runtime {
    use std::cell::RefCell;
    use std::collections::VecDeque;
    use std::pin::Pin;
    use std::rc::Rc;
    use std::task::{Context, Waker};

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Id(usize);

    type Task = Pin<Box<dyn Future<Output = ()>>>;

    #[derive(Clone, Default)]
    pub struct Handle(Rc<RefCell<VecDeque<Task>>>);

    loom::thread_local! {
        static CURRENT: RefCell<Option<Handle>> = RefCell::new(None);
    }

    impl Handle {
        /// Gives this thread a runtime.
        pub fn start() {
            CURRENT.with(|current| current.replace(Some(Handle::default())));
        }

        /// Ends this thread's runtime, if it has one, and drops its tasks.
        pub fn stop() {
            drop(CURRENT.with(|current| current.take()));
        }

        pub fn try_current() -> Result<Handle, ()> {
            CURRENT.with(|current| current.borrow().clone().ok_or(()))
        }

        pub fn id(&self) -> Id {
            Id(Rc::as_ptr(&self.0).addr())
        }

        pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
            self.0.borrow_mut().push_back(Box::pin(task));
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
}

pub mod task {
    use std::task::Poll;

    pub fn yield_now() -> impl Future<Output = ()> {
        let mut yielded = false;
        std::future::poll_fn(
            move |_| if std::mem::replace(&mut yielded, true) { Poll::Ready(()) } else { Poll::Pending },
        )
    }

    /// A budget that never runs out.
    pub mod coop {
        use std::task::{Context, Poll};

        pub struct Charge;

        impl Charge {
            pub fn made_progress(&self) {}
        }

        pub fn has_budget_remaining() -> bool {
            true
        }

        pub fn poll_proceed(_: &mut Context<'_>) -> Poll<Charge> {
            Poll::Ready(Charge)
        }
    }
}
