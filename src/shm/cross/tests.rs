//! Both ends in one process, a step at a time.

use std::io::Read;

use super::*;

const LEN: usize = 2 << 20;

struct End {
    cross: Cross,
    socket: UnixStream,
}

impl End {
    fn step(&mut self) -> Step {
        self.cross.step(&mut Jobs::default(), || {})
    }
}

fn contents() -> Vec<u8> {
    (0..LEN).map(|at| (at % 251) as u8).collect()
}

/// A sender, and a receiver that has read the first of the message's four pieces.
fn under_way() -> (End, End) {
    let (segment, sockets) = (Arc::new(Segment::create(4096).unwrap().0), UnixStream::pair().unwrap());
    let end = |side, socket| End { cross: Cross::new(&segment, side, &socket, "".into()).unwrap(), socket };
    let (mut sender, mut receiver) = (end(0, sockets.0), end(1, sockets.1));
    let remote = sender.cross.register(7, contents().into()).unwrap();
    receiver.cross.fetch(7, remote, LEN, Storage::allocate(LEN).unwrap());
    assert_eq!(receiver.step().copied_bytes, LEN / 4);
    (sender, receiver)
}

fn finish(receiver: &mut End) -> Storage {
    (0..4).find_map(|_| receiver.step().fetched).expect("it has not ended").1
}

#[test]
fn sender_may_write_any_number_of_the_pieces() {
    for pieces in 0..=3 {
        let (mut sender, mut receiver) = under_way();
        assert_eq!((0..pieces).map(|_| sender.step().copied_bytes).sum::<usize>(), pieces * LEN / 4);
        assert!(finish(&mut receiver).as_slice() == contents());
        assert!(!sender.cross.has_work() && !receiver.cross.has_work());
    }
}

#[test]
fn reader_that_has_to_wait_takes_more_and_both_ends_cut_alike() {
    let (mut sender, mut receiver) = under_way();
    finish(&mut receiver);
    let message = &contents()[..256 << 10];
    let read_bytes = |offer| {
        let remote = sender.cross.register(offer, message.into()).unwrap();
        receiver.cross.fetch(offer, remote, message.len(), Storage::allocate(message.len()).unwrap());
        let (read, written) = (receiver.step().copied_bytes, sender.step().copied_bytes);
        assert!(read + written == message.len() && finish(&mut receiver).as_slice() == message);
        read
    };
    let shares: Vec<_> = (10..50).map(read_bytes).collect();
    assert_eq!((shares[0], shares[39]), (128 << 10, 136 << 10));
}

#[test]
fn sender_is_neither_woken_nor_let_in_while_the_receiver_reads_alone() {
    let (mut sender, mut receiver) = under_way();
    finish(&mut receiver);
    while receiver.cross.choice.wants_help() {
        receiver.cross.choice.handle_direct_copy(LEN, std::time::Duration::from_millis(1));
    }
    let remote = sender.cross.register(8, contents().into()).unwrap();
    receiver.cross.fetch(8, remote, LEN, Storage::allocate(LEN).unwrap());
    assert_eq!(receiver.cross.step(&mut Jobs::default(), || panic!("woken")).copied_bytes, LEN / 4);
    assert_eq!((sender.cross.has_work(), sender.step().copied_bytes), (false, 0));
    assert!(receiver.cross.has_work() && finish(&mut receiver).as_slice() == contents());
}

#[test]
fn nothing_is_delivered_that_was_read_after_its_sender_let_go() {
    let (mut sender, mut receiver) = under_way();
    let _still_allocated: Vec<_> = sender.cross.stop(&sender.socket).collect();
    assert!(finish(&mut receiver).as_slice().is_empty());
    assert!(!receiver.cross.ours().wants_offers());
}

#[test]
fn receiver_may_sleep_while_a_piece_is_written_and_declines_if_that_fails() {
    let (sender, mut receiver) = under_way();
    sender.cross.theirs().request.claim_last().unwrap();
    assert!((0..4).all(|_| receiver.step().fetched.is_none()) && !receiver.cross.has_work());
    sender.cross.theirs().request.report(false);
    assert!(receiver.cross.has_work() && finish(&mut receiver).as_slice().is_empty());
}

#[test]
fn buffer_that_is_being_written_outlives_its_link() {
    let (mut sender, mut receiver) = under_way();
    let (_, address, _) = sender.cross.theirs().request.claim_last().unwrap();
    assert_eq!(receiver.cross.stop(&receiver.socket).count(), 0);
    drop(receiver);
    assert_eq!(sender.socket.read(&mut [0]).unwrap(), 0, "the sender sees the end");
    // A buffer that had been freed would be the next to be handed out.
    assert_ne!(Storage::allocate(LEN).unwrap().as_slice().as_ptr().addr() as u64, address);
    assert_eq!(sender.step().copied_bytes, 0);
}
