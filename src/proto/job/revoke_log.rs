//! The revoke notices that a rank has seen, in bounded memory.
//!
//! Each rank numbers its own notices, and every rank passes notices on in the order in which it learnt of them. So one
//! number for each rank tells a new notice from a known one.

use std::collections::{BTreeMap, VecDeque};

use crate::proto::wire::Frame;

/// A new neighbour is told of so many. It has the older ones from the neighbours that it had before.
const KEPT: usize = 1024;

#[derive(Debug, Default)]
pub struct RevokeLog {
    /// By the rank that revoked.
    latest_serials: BTreeMap<u32, u64>,
    recent: VecDeque<Frame>,
    count: usize,
}

impl RevokeLog {
    /// How many notices there have been.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn next_serial(&self, job_rank: u32) -> u64 {
        self.latest_serials.get(&job_rank).map_or(1, |latest| latest.saturating_add(1))
    }

    /// Says whether the notice is new.
    pub fn add(&mut self, context: u64, job_rank: u32, serial: u64) -> bool {
        let latest = self.latest_serials.entry(job_rank).or_default();
        if serial <= *latest {
            return false;
        }
        (*latest, self.count) = (serial, self.count + 1);
        if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(Frame::Revoke { context, job_rank, serial });
        true
    }

    /// For a neighbour that was told of the first `told`.
    pub fn frames_after(&self, told: usize) -> impl Iterator<Item = &Frame> {
        self.recent.range(self.recent.len().saturating_sub(self.count - told)..)
    }
}

#[test]
fn a_notice_is_new_once_and_only_the_latest_are_kept() {
    let mut log = RevokeLog::default();
    assert!((1..=5000).all(|serial| log.add(32, 7, serial)));
    assert!(!log.add(32, 7, 1) && !log.add(32, 7, 5000));
    assert_eq!((log.frames_after(0).count(), log.next_serial(7), log.next_serial(8)), (KEPT, 5001, 1));
    assert!(log.frames_after(4999).eq([&Frame::Revoke { context: 32, job_rank: 7, serial: 5000 }]));
}
