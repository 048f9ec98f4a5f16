//! Bursts: standard sends to one rank, started with no wait or test between them.
//!
//! A send leaves at once as a rule, since the program may go on to compute. In a long burst that costs a system call for
//! each short message, so those are gathered until the program waits. Threads share the counts, which are only a guess.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::job;

/// A burst's sends are gathered from this one on; and from the first, if the burst before it was this long.
const LONG: usize = 8;

static DESTINATION: AtomicUsize = AtomicUsize::new(0);
static LEN: AtomicUsize = AtomicUsize::new(0);
static FOLLOWS_LONG: AtomicBool = AtomicBool::new(false);
static HAS_GATHERED: AtomicBool = AtomicBool::new(false);

/// Says whether to gather this send.
#[inline(always)]
pub fn count_send(to: usize) -> bool {
    if DESTINATION.load(Relaxed) != to {
        end();
        DESTINATION.store(to, Relaxed);
    }
    let len = LEN.load(Relaxed).saturating_add(1);
    LEN.store(len, Relaxed);
    len >= LONG || FOLLOWS_LONG.load(Relaxed)
}

/// Such a send has started.
#[inline(always)]
pub fn note_gathered() {
    HAS_GATHERED.store(true, Release);
}

/// Sends what was gathered.
#[inline(always)]
pub fn end() {
    if LEN.load(Relaxed) > 0 || HAS_GATHERED.load(Relaxed) {
        end_begun();
    }
}

fn end_begun() {
    FOLLOWS_LONG.store(LEN.swap(0, Relaxed) >= LONG, Relaxed);
    if HAS_GATHERED.load(Relaxed)
        && HAS_GATHERED.swap(false, Acquire)
        && let Ok(group) = job::get().and_then(|job| job.world.group())
    {
        tagwire::internals::flush(group);
    }
}

#[test]
fn only_long_bursts_to_one_rank_are_gathered() {
    let gathered = |ranks: &[usize]| {
        let count = ranks.iter().filter(|&&to| count_send(to)).count();
        end();
        count
    };
    let neighbours: Vec<_> = (0..26).collect();
    let bursts = [&neighbours[..], &[1; 7], &[1; 10], &[1; 10], &[1], &[1]];
    assert_eq!(bursts.map(gathered), [0, 0, 3, 10, 1, 0]);
}
