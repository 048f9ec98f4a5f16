//! A link whose other end scribbles over the segment.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use super::{HotLinks, Link};
use crate::fuzzing::Input;
use crate::memory::LAPS_BYTES;
use crate::transport::Transport;

/// Whatever is in the segment, reads and writes stay within it, and none panics.
pub fn ring(data: &[u8]) {
    static BODY: [u8; 40_000] = [0xff; 40_000];
    let (socket, _other_end) = UnixStream::pair().unwrap();
    let mut input = Input(data);
    let ring_bytes = LAPS_BYTES[usize::from(input.byte()) % LAPS_BYTES.len()];
    let (mut link, memfd) = Link::create(socket, ring_bytes).unwrap();
    let (memfd, len) = (File::from(memfd), link.segment.len());
    // Where the controls and the two rings start.
    let parts = [0, len - 2 * ring_bytes, len - ring_bytes];
    let incoming = link.segment.start().addr().get() + parts[2]..=link.segment.start().addr().get() + len;
    while !input.0.is_empty() {
        match input.byte() % 8 {
            part @ 0..3 => {
                // Mostly near either end, where the reader starts and where it wraps around.
                let (from_end, last) = (input.byte() & 1 == 1, ring_bytes / 64 - 1);
                let line = input.len(last);
                let at = parts[usize::from(part)] + 64 * if from_end { last - line } else { line };
                memfd.write_all_at(input.take(8), at as u64).unwrap();
            }
            3 | 4 => {
                let within = |at: *const u8| incoming.contains(&at.addr());
                let _ = link.read_record(|bytes| assert!(within(bytes.as_ptr()) && within(bytes.as_ptr_range().end)));
            }
            5 => {
                let (head, body) = (&BODY[..input.len(32)], &BODY[..input.len(BODY.len())]);
                assert!(link.write_prefix(head, body, &HotLinks(input.len(7))) <= head.len() + body.len());
            }
            6 => link.publish(),
            _ => _ = (link.ask_for_doorbell(input.byte() & 1 == 1), link.shrink()),
        }
    }
}
