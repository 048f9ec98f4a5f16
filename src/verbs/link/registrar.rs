//! A thread for making and ending long registrations, which would hold up all of a worker's connections.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
};

use rustix::event::{EventfdFlags, eventfd};

use crate::{panics::contain_panic, signals::spawn_without_signals};

type Chore = Box<dyn FnOnce() + Send>;

/// A payload's destructor may panic, which must not end the other chores.
fn run(chore: Chore) {
    contain_panic(chore);
}

/// The thread starts with the first chore, and ends once this is dropped and none is left.
pub struct Registrar<T: Send + 'static> {
    chores: Option<mpsc::Sender<Chore>>,
    results: (mpsc::Sender<T>, mpsc::Receiver<T>),
    /// Readable after a result.
    bell: Arc<OwnedFd>,
}

impl<T: Send + 'static> Registrar<T> {
    pub fn new() -> io::Result<Registrar<T>> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Registrar { chores: None, results: mpsc::channel(), bell })
    }

    /// The result comes through [`Registrar::take`].
    pub fn run(&mut self, chore: impl FnOnce() -> T + Send + 'static) {
        let (results, bell) = (self.results.0.clone(), self.bell.clone());
        self.start(Box::new(move || {
            let _ = results.send(chore());
            let _ = rustix::io::write(&*bell, &1u64.to_ne_bytes());
        }));
    }

    /// Drops `value` on the thread.
    pub fn discard(&mut self, value: impl Send + 'static) {
        self.start(Box::new(move || drop(value)));
    }

    /// If there can be no thread, it is done here.
    fn start(&mut self, chore: Chore) {
        let chores = self.chores.take().unwrap_or_else(|| {
            let (chores, queue) = mpsc::channel::<Chore>();
            let _ = spawn_without_signals("tagwire-rdma", move || queue.into_iter().for_each(run));
            chores
        });
        match chores.send(chore) {
            Ok(()) => self.chores = Some(chores),
            Err(mpsc::SendError(chore)) => run(chore),
        }
    }

    pub fn take(&self) -> Option<T> {
        self.results.1.try_recv().ok()
    }

    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub fn silence_bell(&self) {
        let _ = rustix::io::read(&*self.bell, &mut [0; 8]);
    }
}

/// Results may hold users' payloads, which must not be dropped under the worker's lock.
impl<T: Send + 'static> Drop for Registrar<T> {
    fn drop(&mut self) {
        if self.chores.is_some() {
            let results = std::mem::replace(&mut self.results, mpsc::channel());
            self.discard(results);
        }
    }
}

#[test]
fn values_are_dropped_on_the_thread_even_after_a_panic_and_results_that_nobody_took_too() {
    struct Witness(mpsc::Sender<Option<String>>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.send(std::thread::current().name().map(String::from)).unwrap();
            panic!("as a user's destructor may");
        }
    }
    let ((report, threads), mut registrar) = (mpsc::channel(), Registrar::new().unwrap());
    let [first, second, result] = [report.clone(), report.clone(), report].map(Witness);
    registrar.discard(first);
    registrar.run(move || result);
    registrar.discard(second);
    let mut seen: Vec<_> = threads.iter().take(2).collect();
    drop(registrar);
    seen.extend(threads);
    assert_eq!(seen, vec![Some("tagwire-rdma".to_owned()); 3]);
}
