//! Another end that tries to make the engine grow, at more length than a fuzzer's inputs have, or stops halfway.

use super::frames::Victim;
use crate::memory::Storage;
use crate::proto::wire::{Frame, Label, MAX_EAGER_BYTES, MAX_OFFERS, OVERHEAD_BYTES, WINDOW_BYTES, ZeroCopy};
use crate::proto::{Request, Sink, Wanted};

const LABEL: Label = Label { context: 0, tag: 0, aux: 0 };

/// Repeats `attack` on a link with no room, and returns after how many times the connection ended.
fn endurance(mut victim: Victim, most: u64, attack: impl Fn(&mut Victim, u64)) -> Option<u64> {
    (0..most).find(|&round| {
        attack(&mut victim, round);
        victim.engine.transmit(&mut victim.link, victim.conn);
        victim.engine.outbox.requests.contains(&Request::HangUp(victim.conn))
    })
}

fn offer(id: u64, len: u64, zero_copy: ZeroCopy) -> Frame {
    Frame::Offer { label: LABEL, id, len, sync: false, zero_copy }
}

#[test]
fn a_sender_that_ignores_its_credit_is_cut_off_at_the_window() {
    let attack = |victim: &mut Victim, _| victim.hear(&Frame::Eager { label: LABEL, len: 0 });
    assert_eq!(endurance(Victim::new(true, 0), 10_000, attack), Some((WINDOW_BYTES / OVERHEAD_BYTES) as u64));
}

#[test]
fn endless_offers_are_cut_off() {
    let attack = |victim: &mut Victim, id| victim.hear(&offer(id, 1, ZeroCopy::None));
    assert_eq!(endurance(Victim::new(true, 0), 10_000, attack), Some(MAX_OFFERS as u64));
}

#[test]
fn credit_that_is_never_read_does_not_pile_up_for_ever() {
    let mut message = Vec::new();
    Frame::Eager { label: LABEL, len: MAX_EAGER_BYTES }.encode(&mut message);
    message.resize(message.len() + MAX_EAGER_BYTES, 0);
    let attack = |victim: &mut Victim, _| {
        let wanted = Wanted { from: victim.route, tag: 0, mask: 0 };
        let receive = victim.engine.recv(wanted, Sink::Fresh).unwrap();
        victim.engine.receive(victim.conn, &message);
        drop(victim.engine.collect_recv(receive));
    };
    let mut victim = Victim::new(true, 0);
    victim.engine.pile_up_control(victim.conn, 100);
    assert!(endurance(victim, 1000, attack).is_some());
}

#[test]
fn notices_about_made_up_groups_are_cut_off() {
    let attack =
        |victim: &mut Victim, round| victim.hear(&Frame::Lost { context: 64 + 2 * round, job_rank: 2, calls: 0 });
    assert!(endurance(Victim::new(false, 0), 100_000, attack).is_some());
}

#[test]
fn offers_of_views_that_fall_back_to_copies_keep_to_the_cap_on_arriving_messages() {
    let mut victim = Victim::new(true, 1 << 20);
    for id in 0..8 {
        let sink = if id % 2 == 0 { Sink::Fresh } else { Sink::Buffer(Storage::from_vec(Vec::<u8>::new())) };
        victim.engine.recv(Wanted { from: victim.route, tag: 0, mask: 0 }, sink).unwrap();
        victim.hear(&offer(id, 1 << 20, ZeroCopy::View));
    }
    (0..2).for_each(|id| victim.hear(&Frame::Registered { id, remote: None }));
    // One fits the cap, and one is admitted whatever its size.
    assert_eq!(victim.engine.pulled_messages(), 2);
}

#[test]
fn what_a_dead_sender_leaves_behind_has_no_gap() {
    let mut victim = Victim::new(true, 0);
    victim.hear(&Frame::Eager { label: LABEL, len: 0 });
    victim.hear(&offer(0, 1, ZeroCopy::None));
    victim.hear(&Frame::Eager { label: LABEL, len: 0 });
    victim.engine.link_ended(victim.conn, "it died");
    let outcomes = [(); 2].map(|()| {
        let receive = victim.engine.recv(Wanted { from: victim.route, tag: 0, mask: 0 }, Sink::Fresh).unwrap();
        victim.engine.collect_recv(receive).map(drop).map_err(|error| error.kind())
    });
    assert_eq!(outcomes, [Ok(()), Err(crate::ErrorKind::PeerLost)]);
}
