//! The thread on which a worker's connections are set up.

use std::{
    io,
    pin::Pin,
    sync::{Mutex, PoisonError, mpsc},
    task::{Context, Poll},
};

use tokio::{runtime, sync::oneshot, task};

use crate::{Error, ErrorKind, Result, fork::Origin, signals::spawn_without_signals};

/// Starts with the first task, and ends, with all its tasks and their sockets, when it is dropped.
#[derive(Default)]
pub(crate) struct SetupThread {
    running: Mutex<Option<Running>>,
    pub origin: Origin,
}

struct Running {
    runtime: runtime::Handle,
    /// Dropping this ends the thread.
    _stop: oneshot::Sender<()>,
}

impl SetupThread {
    /// Runs `work` on the thread. The result may be awaited on any executor.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Task<T> {
        Task(self.handle().map(|runtime| runtime.spawn(work)))
    }

    /// Runs `call` on this thread, as if it were that one: its tasks and sockets belong there.
    pub fn enter<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        let runtime = self.handle()?;
        let _entered = runtime.enter();
        Ok(call())
    }

    fn handle(&self) -> Result<runtime::Handle> {
        self.origin.check()?;
        self.runtime().map_err(|error| Error::io("cannot start the thread that makes connections", error))
    }

    fn runtime(&self) -> io::Result<runtime::Handle> {
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        match &*running {
            Some(running) => Ok(running.runtime.clone()),
            None => Ok(running.insert(Running::start()?).runtime.clone()),
        }
    }
}

impl Running {
    fn start() -> io::Result<Running> {
        let ((stop, stopped), (report, started)) = (oneshot::channel::<()>(), mpsc::channel());
        // The runtime is made over there, since tokio forbids dropping one within the caller's.
        spawn_without_signals("tagwire-setup", move || {
            let runtime = runtime::Builder::new_current_thread().enable_io().enable_time().build();
            match runtime {
                Ok(runtime) => {
                    let _ = report.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        Ok(Running { runtime: started.recv().map_err(io::Error::other)??, _stop: stop })
    }
}

/// A task on the set-up thread, which is cancelled when this is dropped.
#[derive(Debug)]
pub(crate) struct Task<T>(Result<task::JoinHandle<Result<T>>>);

impl<T: Send + 'static> Task<T> {
    /// Starts a task from another one.
    pub fn spawn(work: impl Future<Output = Result<T>> + Send + 'static) -> Task<T> {
        Task(Ok(tokio::spawn(work)))
    }

    /// Cancels the task, and waits until it has let go of what it holds.
    pub async fn cancel(self) {
        self.0.iter().for_each(task::JoinHandle::abort);
        let _ = self.await;
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let handle = self.0.as_mut().map_err(|error| error.clone())?;
        Pin::new(handle).poll(context).map(|ended| ended.unwrap_or_else(|why| Err(cut_short(why))))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.iter().for_each(task::JoinHandle::abort);
    }
}

/// Runs a call that blocks and cannot be cancelled on a thread of its own, which nothing ever waits for.
pub(crate) async fn off_thread<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (report, result) = oneshot::channel();
    spawn_without_signals("tagwire-wait", move || _ = report.send(call()))
        .map_err(|error| Error::io("cannot start a thread", error))?;
    result.await.map_err(cut_short)
}

fn cut_short(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("connection set-up was cut short: {why}"))
}
