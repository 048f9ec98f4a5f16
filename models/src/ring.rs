//! The shared-memory ring, between a writer and a reader that sleep whenever they cannot go on.

use loom::sync::{Arc, Condvar, Mutex};

use crate::memory::{new_segment, note_read};

#[expect(dead_code, reason = "no model shrinks the ring")]
mod real {
    include!(concat!(env!("OUT_DIR"), "/ring.rs"));
}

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

/// Writes `bursts` of messages with these lengths, flushing after each burst.
fn transfer(preemptions: usize, bursts: &'static [&'static [usize]]) {
    crate::check(preemptions, move || {
        let segment = new_segment(real::SEGMENT_BYTES);
        // SAFETY: the segment has that size, and lasts until the next run of the model.
        let ((mut writer, _), (_, mut reader)) = unsafe { (real::halves(segment, 0), real::halves(segment, 1)) };
        let stream: Vec<u8> = (0..bursts.concat().iter().sum()).map(|at: usize| (at % 251) as u8).collect();
        let bells = Arc::new([Doorbell::default(), Doorbell::default()]);

        let (source, writer_bells) = (stream.clone(), bells.clone());
        let writing = loom::thread::spawn(move || {
            let ([own, readers], mut rest) = (&*writer_bells, &source[..]);
            for burst in bursts {
                for &len in *burst {
                    let mut message = rest.split_off(..len).unwrap();
                    if message.split_first_chunk().is_some_and(|(head, body)| writer.write_small(head, body)) {
                        continue;
                    }
                    while !message.is_empty() {
                        let taken = writer.write(&[], message);
                        message = &message[taken..];
                        if taken == 0 {
                            readers.ring_if(writer.flush());
                            if writer.arm() {
                                own.wait();
                            }
                            writer.disarm();
                        }
                    }
                }
                readers.ring_if(writer.flush());
            }
        });

        let ([writers, own], mut arrived) = (&*bells, Vec::new());
        while arrived.len() < stream.len() {
            let take = |bytes: &[u8]| {
                note_read(bytes);
                arrived.extend_from_slice(bytes);
            };
            if reader.read(take).expect("the ring is never corrupt") > 0 {
                writers.ring_if(reader.hand_back());
                continue;
            }
            let (idle, wake_writer) = reader.arm();
            writers.ring_if(wake_writer);
            if idle {
                own.wait();
            }
            reader.disarm();
        }
        writing.join().unwrap();
        assert_eq!(arrived, stream);
        assert_eq!(reader.read(|_| ()), Some(0), "old bytes were taken for a record");
    });
}

#[test]
fn a_sleeping_reader_is_woken_for_every_record() {
    transfer(3, &[&[8], &[8]]);
}

#[test]
fn gathered_writes_arrive_by_the_flush() {
    transfer(3, &[&[40, 4, 36]]);
}

#[test]
fn a_writer_that_sleeps_on_a_full_ring_is_woken_and_overwrites_nothing_unread() {
    transfer(2, &[&[260]]);
}

#[test]
fn bytes_of_an_earlier_lap_are_never_taken_for_a_record() {
    transfer(2, &[&[100], &[100], &[8]]);
}
