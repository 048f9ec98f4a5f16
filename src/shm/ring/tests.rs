//! Both ends of a ring in one thread.

use std::sync::atomic::Ordering::Release;

use proptest::prelude::*;

use super::super::Segment;
use super::*;
use crate::memory::LAPS_BYTES;

/// One direction of a new segment, with its positions at `origin`.
fn ring_from(ring_bytes: usize, origin: u64) -> (Segment, Writer, Reader) {
    let (segment, _) = Segment::create(segment_bytes(ring_bytes)).unwrap();
    // SAFETY: the segment is returned with the halves.
    let [(mut writer, _), (_, mut reader)] = [0, 1].map(|side| unsafe { halves(segment.start(), ring_bytes, side) });
    (writer.start, writer.consumed, writer.zeroed, writer.limit) = (origin, origin, origin, origin);
    (reader.position, reader.handed_back) = (origin, origin);
    reader.publish_position();
    (segment, writer, reader)
}

proptest! {
    #![proptest_config(crate::proto::seeded(80))]

    #[test]
    fn bytes_arrive_in_order_while_positions_wrap(
        largest in prop::sample::select(vec![100usize, 3000, 100_000, 600_000]),
        ring_bytes in prop::sample::select(&LAPS_BYTES),
        shares_cache in any::<bool>(),
        steps in prop::collection::vec((any::<usize>(), 0..3u8, 0..4usize), 0..1500),
    ) {
        let source: Vec<u8> = (0..600_300).map(|at| (at % 251) as u8).collect();
        let (_segment, mut writer, mut reader) = ring_from(ring_bytes, 0u64.wrapping_sub(ring_bytes as u64));
        writer.share_cache(shares_cache);
        let (mut written, mut read) = (0, 0);
        let mut read_one = |reader: &mut Reader| {
            let len = reader.read(|bytes| assert!(bytes == &source[read % 251..][..bytes.len()])).unwrap();
            reader.hand_back();
            read += len;
            len
        };
        for (len, flush, reads) in steps {
            let bytes = &source[written % 251..][..len % largest];
            let (head, body) = bytes.split_at(bytes.len().min(32));
            let is_small = head.len() == 32 && writer.write_small(head, body);
            written += if is_small { bytes.len() } else { writer.write(head, body) };
            if flush > 0 {
                writer.flush();
            }
            (0..reads).for_each(|_| _ = read_one(&mut reader));
            if flush > 1 {
                writer.handle_answer();
            }
        }
        writer.flush();
        while read_one(&mut reader) > 0 {}
        prop_assert_eq!(read, written);
    }
}

#[test]
fn a_record_that_leaves_the_ring_is_refused() {
    for ring_bytes in LAPS_BYTES {
        let (_segment, writer, mut reader) = ring_from(ring_bytes, 0);
        writer.ring.word(0).store(ring_bytes as u64, Release);
        assert_eq!(reader.read(|_| panic!("nothing may be read")), None);
    }
}
