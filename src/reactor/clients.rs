//! What a worker knows of its peers beyond the engine: who each is, and how many its listeners hold or have refused.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::{Link, Terms};
use crate::tls::Certificate;

/// What set-up has learnt of the other end.
#[derive(Debug, Default)]
pub struct Identity {
    pub address: Option<SocketAddr>,
    pub user: Option<u32>,
    #[cfg_attr(not(feature = "tls"), allow(dead_code, reason = "there are none without TLS"))]
    pub certificates: Vec<Certificate>,
}

/// A connection that is ready to become a peer.
#[derive(Debug)]
pub struct NewPeer {
    pub link: Link,
    pub terms: Terms,
    /// Its name in errors and logs.
    pub label: String,
    pub identity: Identity,
    /// For a listener's client: its part of [`Clients::take_slot`], kept until the connection ends.
    pub slot: Option<Tally>,
}

/// Adds one to a count for as long as it lives.
#[derive(Debug)]
pub struct Tally(Arc<AtomicUsize>);

impl Drop for Tally {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// The counts of all of a worker's listeners.
#[derive(Debug, Default)]
pub struct Clients {
    held: Arc<AtomicUsize>,
    unaccepted: Arc<AtomicUsize>,
    refused: AtomicU64,
    full_queues: AtomicU64,
}

impl Clients {
    /// Counts a new client, unless there are `most` already.
    pub fn take_slot(&self, most: usize) -> Option<Tally> {
        let tally = Tally(self.held.clone());
        (self.held.fetch_add(1, Relaxed) < most).then_some(tally)
    }

    pub fn count_unaccepted(&self) -> Tally {
        self.unaccepted.fetch_add(1, Relaxed);
        Tally(self.unaccepted.clone())
    }

    pub fn count_refusal(&self) {
        self.refused.fetch_add(1, Relaxed);
    }

    pub fn count_full_queue(&self) {
        self.full_queues.fetch_add(1, Relaxed);
    }

    pub fn unaccepted(&self) -> usize {
        self.unaccepted.load(Relaxed)
    }

    pub fn refused(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    pub fn full_queues(&self) -> u64 {
        self.full_queues.load(Relaxed)
    }
}
