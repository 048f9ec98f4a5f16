//! A link whose other end scribbles over the segment.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use super::{HotLinks, Link};
use crate::fuzzing::Input;
use crate::transport::Transport;

/// Where the controls and the two rings start.
const PARTS: [usize; 3] = [0, 64 << 10, 1088 << 10];

/// Whatever is in the segment, reads and writes stay within it, and none panics.
pub fn ring(data: &[u8]) {
    static BODY: [u8; 40_000] = [0xff; 40_000];
    let (socket, _other_end) = UnixStream::pair().unwrap();
    let (mut link, memfd) = Link::create(socket, PARTS[2] - PARTS[1]).unwrap();
    let (memfd, mut input) = (File::from(memfd), Input(data));
    let incoming =
        link.segment.start().addr().get() + PARTS[2]..=link.segment.start().addr().get() + link.segment.len();
    while !input.0.is_empty() {
        match input.byte() % 8 {
            part @ 0..3 => {
                let at = PARTS[usize::from(part)] + 64 * input.len(16_383);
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
