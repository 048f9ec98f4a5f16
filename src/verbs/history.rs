//! What a worker remembers from one RDMA connection to the next.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

/// How long a way that has failed is not tried again.
const MEMORY: Duration = Duration::from_secs(60);

/// A way to another host.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Way {
    pub host: Option<IpAddr>,
    /// The names of our port and of theirs.
    pub ports: [String; 2],
    pub gid_class: Option<u8>,
}

#[derive(Debug, Default)]
pub struct History {
    /// How many ranks of this worker's job come before it on its host.
    pub local_rank: OnceLock<usize>,
    random_rank: OnceLock<usize>,
    failures: Mutex<HashMap<Way, (Instant, String)>>,
    /// Why a connection first stayed on TCP although both its ends have RDMA.
    pub fallback: OnceLock<String>,
}

impl History {
    /// A number that differs between the workers of a host, so that they take different ports.
    pub fn spread(&self) -> usize {
        let random = || self.random_rank.get_or_init(|| getrandom::u32().unwrap_or(0) as usize);
        *self.local_rank.get().unwrap_or_else(random)
    }

    fn failures(&self) -> MutexGuard<'_, HashMap<Way, (Instant, String)>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Why `way` has failed, if that was lately.
    pub fn failure(&self, way: &Way, now: Instant) -> Option<String> {
        self.failures().get(way).filter(|(when, _)| now - *when < MEMORY).map(|(_, why)| why.clone())
    }

    /// `failure` is `None` for a way that has worked.
    pub fn record(&self, way: Way, failure: Option<String>, now: Instant) {
        let mut failures = self.failures();
        match failure {
            Some(why) => {
                failures.retain(|_, (when, _)| now - *when < MEMORY);
                failures.insert(way, (now, why))
            }
            None => failures.remove(&way),
        };
    }
}

#[test]
fn failure_counts_for_its_host_alone_and_for_a_minute_or_until_a_success() {
    let way = |host: &str| Way { host: host.parse().ok(), ports: Default::default(), gid_class: None };
    let (history, start, failed) = (History::default(), Instant::now(), way("10.0.0.1"));
    history.record(failed.clone(), Some("silence".into()), start);
    assert_eq!(history.failure(&failed, start + MEMORY / 2).as_deref(), Some("silence"));
    assert_eq!([history.failure(&way("10.0.0.2"), start), history.failure(&failed, start + MEMORY)], [None, None]);
    history.record(failed.clone(), None, start);
    assert_eq!(history.failure(&failed, start), None);
}
