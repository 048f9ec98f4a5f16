//! Whether a spinner should give its core to other threads.
//!
//! Where ranks outnumber cores, the one that is waited for may need this very core, and yielding is the quickest way
//! to an answer. Beside a program that only computes, each yield loses a whole time slice. Neither the number of cores
//! nor the affinity tells the two apart, so the spinner tries, and sees how long it was away.

use std::time::{Duration, Instant};

/// A spinner offers its core after this long without traffic, and again as often.
const OFFER_EVERY: Duration = Duration::from_micros(15);
/// An offer that took this long may have been taken.
const TAKEN: Duration = Duration::from_micros(2);
/// Whoever keeps the core this long is not waiting for us.
const HOGGED: Duration = Duration::from_millis(1);
/// The machine counts as crowded until this many offers in a row were not taken.
const CROWDED_OFFERS: u8 = 4;

#[derive(Debug)]
pub struct Sharing {
    stretch: u32,
    /// The idle time at which to make the next offer.
    next_offer: Duration,
    crowded: u8,
    offers: u8,
    switches: libc::c_long,
    /// No offer is made before this.
    pause_end: Instant,
    /// Pauses in a row that were soon followed by another hog.
    strikes: u32,
}

impl Sharing {
    pub fn new(now: Instant, stretch: u32) -> Sharing {
        Sharing {
            stretch,
            next_offer: OFFER_EVERY * stretch,
            crowded: 0,
            offers: 0,
            switches: 0,
            pause_end: now,
            strikes: 0,
        }
    }

    /// Whether to offer the core after every empty pass.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded > 0
    }

    /// There was traffic.
    pub fn restart(&mut self) {
        self.next_offer = OFFER_EVERY * self.stretch;
    }

    pub fn is_due(&self, idle: Duration) -> bool {
        self.is_crowded() || idle >= self.next_offer
    }

    /// Lets another thread have the core, and returns how much that counts as spinning.
    pub fn offer_core(&mut self, idle: Duration) -> Duration {
        self.next_offer = idle + OFFER_EVERY * self.stretch;
        let before = Instant::now();
        if before < self.pause_end {
            // Others want the core and cannot be yielded to, so the spinner sleeps. If it spun on, it would pass for a
            // hog with the other ranks, and their pauses would keep each other going.
            return HOGGED * self.stretch;
        }
        std::thread::yield_now();
        let away = before.elapsed();
        // Under a tracer or an emulator every system call is slow, so a crowd is believed only on the kernel's word.
        self.offers = self.offers.wrapping_add(1);
        let trusted = self.is_crowded() && !self.offers.is_multiple_of(16);
        self.crowded = match away >= TAKEN {
            true if trusted || self.was_switched_out() => CROWDED_OFFERS,
            true => 0,
            false => self.crowded.saturating_sub(1),
        };
        if self.is_crowded() && away >= HOGGED {
            self.strikes = if before - self.pause_end < 4 * away { (self.strikes + 1).min(7) } else { 0 };
            let pause = (away * self.strikes.pow(2)).min(Duration::from_millis(200));
            self.pause_end = before + away + pause;
            self.crowded *= u8::from(pause.is_zero());
        }
        away.min(TAKEN)
    }

    fn was_switched_out(&mut self) -> bool {
        // SAFETY: all zeros is a valid `rusage`, and the call writes only to it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        std::mem::replace(&mut self.switches, usage.ru_nivcsw) != usage.ru_nivcsw
    }
}
