//! Another end that tries to make the engine grow, at more length than a fuzzer's inputs have, or stops halfway.

use super::victim::{OtherEnds, Victim};
use crate::ErrorKind;
use crate::memory::Storage;
use crate::proto::wire::{Envelope, Frame, Leaving, Offer, Version, ZeroCopy, context};
use crate::proto::wire::{HEADER_BYTES, MAX_CALL_OFFERS, MAX_EAGER_BYTES, MAX_OFFERS, OVERHEAD_BYTES, WINDOW_BYTES};
use crate::proto::{Filter, Owner, RecvId, RecvTarget, Wanted};

const PEER: OtherEnds = OtherEnds::Peers(Version::V2);

/// Repeats `attack` on a link with no room, and returns after how many times the connection ended.
fn endurance(mut victim: Victim, most: u64, attack: impl Fn(&mut Victim, u64)) -> Option<u64> {
    (0..most).find(|&round| {
        attack(&mut victim, round);
        victim.transmit();
        victim.is_cut_off()
    })
}

/// That of a plain message.
fn envelope(victim: &Victim) -> Envelope {
    Envelope { context: victim.world.map_or(context::PLAIN, |_| context::WORLD), tag: 0, aux: 0 }
}

fn eager(victim: &Victim, len: usize) -> Frame {
    Frame::Eager { envelope: envelope(victim), len }
}

fn offer(envelope: Envelope, id: u64, len: u64, zero_copy: ZeroCopy) -> Frame {
    Frame::Offer { envelope, len, offer: Offer { id, sync: false, zero_copy, out_of_turn: false, at: None } }
}

fn receive(victim: &mut Victim, target: RecvTarget) -> RecvId {
    let wanted = Wanted { filter: Filter::ANY, aux: 0, owner: Owner::Future };
    victim.engine.recv(victim.route(0), wanted, target).unwrap()
}

#[test]
fn a_sender_that_ignores_its_credit_is_cut_off_at_the_window() {
    let attack = |victim: &mut Victim, _| victim.hear(&eager(victim, 0));
    for ends in OtherEnds::ALL {
        let window = (WINDOW_BYTES / OVERHEAD_BYTES) as u64;
        assert_eq!(endurance(Victim::new(ends, 0), 10_000, attack), Some(window), "{ends:?}");
    }
}

#[test]
fn endless_offers_are_cut_off() {
    let attack = |victim: &mut Victim, id| victim.hear(&offer(envelope(victim), id, 1, ZeroCopy::None));
    for ends in OtherEnds::ALL {
        assert_eq!(endurance(Victim::new(ends, 0), 10_000, attack), Some(MAX_OFFERS as u64), "{ends:?}");
    }
}

#[test]
fn offers_for_made_up_methods_and_streams_are_cut_off() {
    for (context, most) in [(context::REQUEST, MAX_CALL_OFFERS), (context::STREAM_DATA, MAX_OFFERS)] {
        let attack = |victim: &mut Victim, id| {
            victim.hear(&offer(Envelope { context, tag: id, aux: id }, id, 1, ZeroCopy::None))
        };
        assert_eq!(endurance(Victim::new(PEER, 0), 20_000, attack), Some(most as u64), "context {context}");
    }
}

#[test]
fn credit_that_is_never_read_does_not_pile_up_for_ever() {
    let mut victim = Victim::new(OtherEnds::Ranks, 0);
    // Each query is answered with this frame of 1 KiB, until the unread answers are just below their limit of 16 MiB.
    let (context, text) = (context::WORLD, "x".repeat(1024 - HEADER_BYTES));
    victim.hear(&Frame::Halt { context, call: 0, kind: ErrorKind::Io, rank: None, text });
    (0..(16 << 10) - 2).for_each(|_| victim.hear(&Frame::Query { context }));

    let mut message = Vec::new();
    eager(&victim, MAX_EAGER_BYTES).encode(&mut message);
    message.resize(message.len() + MAX_EAGER_BYTES, 0);
    let attack = |victim: &mut Victim, _| {
        let receive = receive(victim, RecvTarget::Fresh);
        victim.engine.handle_bytes(victim.conn, &message);
        drop(victim.engine.collect_recv(receive));
    };
    assert!(matches!(endurance(victim, 1000, attack), Some(1..)));
}

fn made_up_group(number: u64) -> u64 {
    64 + context::PER_GROUP * number
}

#[test]
fn drop_notices_about_made_up_groups_are_cut_off() {
    let attack = |victim: &mut Victim, round| {
        victim.hear(&Frame::Dropped { context: made_up_group(round), job_rank: 2, calls: 0 });
    };
    assert_eq!(endurance(Victim::new(OtherEnds::Ranks, 0), 100_000, attack), Some(16));
}

#[test]
fn other_frames_about_made_up_groups_leave_nothing_behind() {
    let mut victim = Victim::new(OtherEnds::Ranks, 1 << 20);
    victim.link.room_bytes = usize::MAX;
    let before = victim.engine.census();
    for context in (0..2000).map(made_up_group) {
        let envelope = Envelope { context, tag: 0, aux: 0 };
        let frames = [
            Frame::Eager { envelope, len: 0 },
            offer(envelope, 0, 1, ZeroCopy::None),
            Frame::Left { context, how: Leaving::Dropped, calls: 0 },
            Frame::Halt { context, call: 0, kind: ErrorKind::Io, rank: None, text: String::new() },
            Frame::Query { context },
            Frame::Note { context: context + context::SHUFFLES, words: [0; 2], body: Vec::new() },
        ];
        frames.iter().for_each(|frame| victim.hear(frame));
        victim.transmit();
    }
    assert!(!victim.is_cut_off());
    assert_eq!(victim.engine.census(), before);
}

#[test]
fn offers_of_views_that_fall_back_to_copies_keep_to_the_cap_on_arriving_messages() {
    for ends in OtherEnds::ALL {
        let mut victim = Victim::new(ends, 1 << 20);
        for id in 0..8 {
            let buffer = RecvTarget::Buffer(Storage::from_vec(Vec::<u8>::new()));
            receive(&mut victim, if id % 2 == 0 { RecvTarget::Fresh } else { buffer });
            victim.hear(&offer(envelope(&victim), id, 1 << 20, ZeroCopy::View));
        }
        (0..2).for_each(|id| victim.hear(&Frame::Registered { id, remote: None }));
        // One fits the cap, and one is admitted whatever its size.
        assert_eq!(victim.engine.pulled_messages(), 2, "{ends:?}");
    }
}

#[test]
fn what_a_dead_sender_leaves_behind_has_no_gap() {
    for ends in OtherEnds::ALL {
        let mut victim = Victim::new(ends, 0);
        victim.hear(&Frame::Ready);
        victim.hear(&eager(&victim, 0));
        victim.hear(&offer(envelope(&victim), 0, 1, ZeroCopy::None));
        victim.hear(&eager(&victim, 0));
        victim.engine.handle_link_end(victim.conn, "it died");
        let outcomes = [(); 2].map(|()| {
            let receive = receive(&mut victim, RecvTarget::Fresh);
            victim.engine.collect_recv(receive).map(drop).map_err(|error| error.kind())
        });
        assert_eq!(outcomes, [Ok(()), Err(ErrorKind::PeerLost)], "{ends:?}");
    }
}
