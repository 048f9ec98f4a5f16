//! One transfer through the ring of the parent module.

use std::collections::BTreeSet;

use loom::sync::Arc;

use super::real;
use super::sizes::RING_BYTES;
use crate::memory::{new_segment, note_read};
use crate::ring::Doorbell;

/// Writes `bursts` of messages with these lengths, flushing after each burst. Returns how often, in the various runs,
/// the records started over at the ring's front.
pub fn transfer(preemptions: usize, bursts: &'static [&'static [usize]]) -> BTreeSet<usize> {
    let all_restarts = std::sync::Arc::new(std::sync::Mutex::new(BTreeSet::new()));
    let restarts = all_restarts.clone();
    crate::check(preemptions, move || {
        let segment = new_segment(real::segment_bytes(RING_BYTES));
        // SAFETY: the segment has that size, and lasts until the next run of the model.
        let [(mut writer, _), (_, mut reader)] = [0, 1].map(|side| unsafe { real::halves(segment, RING_BYTES, side) });
        let stream: Vec<u8> = (0..bursts.concat().iter().sum()).map(|at: usize| (at % 251) as u8).collect();
        let bells = Arc::new([Doorbell::default(), Doorbell::default()]);

        let (source, writer_bells) = (stream.clone(), bells.clone());
        let writing = loom::thread::spawn(move || {
            let ([own, readers], mut rest) = (&*writer_bells, &source[..]);
            for burst in bursts {
                for &len in *burst {
                    let mut message = rest.split_off(..len).unwrap();
                    if message.split_at_checked(32).is_some_and(|(head, body)| writer.write_small(head, body)) {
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
        let mut places = Vec::new();
        while arrived.len() < stream.len() {
            let take = |bytes: &[u8]| {
                note_read(bytes);
                places.push(bytes.as_ptr());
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
        restarts.lock().unwrap().insert(places.windows(2).filter(|pair| pair[1] <= pair[0]).count());
    });
    all_restarts.lock().unwrap().clone()
}
