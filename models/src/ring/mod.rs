//! The shared-memory ring, between a writer and a reader that sleep whenever they cannot go on.

#![expect(clippy::duplicate_mod, reason = "the ring is built in two sizes")]

use loom::sync::{Condvar, Mutex};

mod tiny;
mod with_short_laps;

#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring_if(&self, wanted: bool) {
        if wanted {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }
    }

    fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

#[test]
fn a_sleeping_reader_is_woken_for_every_record() {
    tiny::transfer(3, &[&[8], &[8]]);
}

#[test]
fn gathered_writes_arrive_by_the_flush() {
    tiny::transfer(3, &[&[40, 4, 36]]);
}

#[test]
fn a_writer_that_sleeps_on_a_full_ring_is_woken_and_overwrites_nothing_unread() {
    tiny::transfer(2, &[&[260]]);
}

#[test]
fn bytes_of_an_earlier_lap_are_never_taken_for_a_record() {
    tiny::transfer(2, &[&[100], &[100], &[8]]);
}

#[test]
fn a_short_lap_starts_over_only_behind_the_reader() {
    // The fifth record ends the short lap. If the ring starts over there, the next two lie where the first did.
    let restarts = with_short_laps::transfer(2, &[&[100], &[100], &[100], &[8], &[8], &[8], &[8]]);
    assert!(restarts.contains(&0), "no run had a reader that lagged too far");
    assert!(restarts.contains(&1), "no run started over early");
}
