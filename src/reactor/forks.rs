//! Keeps every worker locked across a `fork`, so that the child inherits none in mid-change, and then poisons the
//! child's copies.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use super::drive::Locked;
use super::system::System;
use super::{Core, Reactor};
use crate::memory::cache;

static WORKERS: Mutex<Vec<Weak<Reactor>>> = Mutex::new(Vec::new());

/// The fields are dropped in this order.
struct Held {
    _cache: cache::Guard,
    list: MutexGuard<'static, Vec<Weak<Reactor>>>,
    cores: Vec<Locked<'static, Core, System>>,
    workers: Vec<Arc<Reactor>>,
}

thread_local! {
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

fn list() -> MutexGuard<'static, Vec<Weak<Reactor>>> {
    WORKERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn register(reactor: &Arc<Reactor>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers take and release locks that no thread holds while it runs a user's code, and so while it forks.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) });
    let mut list = list();
    list.retain(|worker| worker.strong_count() > 0);
    list.push(Arc::downgrade(reactor));
}

extern "C" fn prepare() {
    let _ = HELD.try_with(|held| {
        let list = list();
        let workers: Vec<_> = list.iter().filter_map(Weak::upgrade).collect();
        // SAFETY: the references are kept beside the guards, and outlive them.
        let cores = workers.iter().map(|worker| unsafe { &*Arc::as_ptr(worker) }.lock_even_if_poisoned()).collect();
        held.replace(Some(Held { _cache: cache::lock(), list, cores, workers }));
    });
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut held)) = HELD.try_with(RefCell::take) else { return };
    for core in &mut held.cores {
        core.poison_for_fork();
        // SAFETY: a poisoned worker uses no link, and the reference that is leaked below keeps them from being dropped.
        unsafe { core.links.close_descriptors() };
    }
    held.list.clear();
    std::mem::forget(std::mem::take(&mut held.workers));
}
