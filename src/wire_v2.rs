//! Recorded bytes of what wire version 2 adds to `wire_v1`, and of all that only the ranks of a job exchange. A build
//! that changes any of them no longer speaks this version: add a new one instead, and leave these as they are.

use crate::Op;
use crate::collectives::{Kind, Layout, Member, Runner};
use crate::config::Secret;
use crate::proto::handshake::{Handshake, Role, Service};
use crate::proto::wire::{self, Ballot, Envelope, Frame, Leaving, Offer, Remote, Version, ZeroCopy};
use crate::proto::{Body, Endpoint, Engine, GroupId, Outgoing, Owner, Route};
use crate::setup::codec::Wire;
use crate::setup::directory::Directory;
use crate::wire_v1::{Tape, bytes, check_frame, conversation, decode, engine};

#[test]
fn new_frames_and_flags_are_as_recorded_and_refused_in_version_1() {
    let envelope = Envelope { context: 2, tag: 7, aux: 9 };
    let offer = Offer { id: 5, sync: false, zero_copy: ZeroCopy::Read, out_of_turn: true, at: None };
    let lent =
        Offer { zero_copy: ZeroCopy::View, out_of_turn: false, at: Some(Remote { address: 3, key: 4 }), ..offer };
    let agree = Frame::Agree { context: 32, ballot: Ballot::Decision, number: 4, votes: 2, absent: vec![13] };
    let recorded = [
        (Frame::Offer { envelope, len: 6, offer }, "02 0a 0000 10000000 w2 w7 w9 w5 w6"),
        (Frame::Pull { id: 5, registered: false, keep: true }, "03 02 0000 00000000 w5 w0 w0"),
        (Frame::Left { context: 32, how: Leaving::GaveUp, calls: 4 }, "0a 02 0000 00000000 w32 w4 w0"),
        (Frame::Withdraw { id: 5 }, "0e 00 0000 00000000 w5 w0 w0"),
        (Frame::InTurn { id: 5 }, "0f 00 0000 00000000 w5 w0 w0"),
        (Frame::Cancel { call: 9 }, "10 00 0000 00000000 w9 w0 w0"),
        (Frame::Accepted { tag: 3 }, "11 00 0000 00000000 w3 w0 w0"),
        (Frame::Query { context: 32 }, "12 00 0000 00000000 w32 w0 w0"),
        (Frame::Failure { job_rank: 3 }, "13 00 0000 00000000 w3 w0 w0"),
        (Frame::Records { first: 128, words: vec![13, 1] }, "14 00 0000 10000000 w128 w0 w0 w13 w1"),
        (Frame::Handover { stage: 2, serial: 6, seeks_keeper: true }, "15 01 0000 00000000 w6 w2 w0"),
        (Frame::HandoverAck { serial: 6, kept: true }, "16 01 0000 00000000 w6 w0 w0"),
        (Frame::Note { context: 34, words: [4, 1], body: b"hi".into() }, "17 00 0000 02000000 w34 w4 w1 6869"),
        (Frame::Revoke { context: 32, job_rank: 3, serial: 1 }, "18 00 0000 00000000 w32 w1 w3"),
        (agree, "19 01 0000 01000000 w32 w4 w2 0d"),
        (Frame::Unmap { context: 9 }, "1a 00 0000 00000000 w9 w0 w0"),
        (Frame::Offer { envelope, len: 6, offer: lent }, "02 04 0000 20000000 w2 w7 w9 w5 w6 w3 w4"),
        (Frame::Decline { call: 9 }, "1b 00 0000 00000000 w9 w0 w0"),
        (Frame::Ping, "1c 00 0000 00000000 w0 w0 w0"),
        (Frame::Pong, "1d 00 0000 00000000 w0 w0 w0"),
    ];
    for (frame, text) in recorded {
        check_frame(&frame, text, Version::V2);
        assert!(decode(&bytes(text), Version::V1).is_err(), "{frame:?}");
    }
}

#[test]
fn limits_that_both_ends_assume_are_as_recorded() {
    assert_eq!([wire::CHANNEL_OFFERS, wire::MAX_CALL_OFFERS], [4, 10_240]);
}

#[test]
fn the_handshake_of_ranks_is_as_recorded() {
    let secret = Secret::from_text(b"open sesame");
    let end = |role, nonce| Handshake::new(role, Service::named(b"job"), Some(&secret), [nonce; 32]);
    let (dialer, acceptor) = (end(Role::Dialer, 0x11), end(Role::Acceptor, 0x22));
    let hello = format!("7461677769726500 0200 0200 3100 1d5858f1be1b750d0c76267797117bf5 01 {}", "11".repeat(32));
    assert_eq!(dialer.hello(), bytes(&hello));
    let proofs = [dialer.meet(acceptor.hello()), acceptor.meet(dialer.hello())].map(|it| it.unwrap().ours().to_vec());
    assert_eq!(proofs[0], bytes("121e7d5f8a5365247a870652a8eb96c63dfed83de0d9d209d2ff553f0184f290"));
    assert_eq!(proofs[1], bytes("8d44d196c6f5b4086d2f1c6d72ec3e7659c4e6c5ef90745dfaced91e93cd3fcc"));
}

#[test]
fn a_hello_that_asks_for_encryption_is_as_recorded() {
    let certificates = crate::tls::Certificates { shows_one: false, demands_one: true };
    let end = Handshake::new(Role::Dialer, Service::LISTENER, None, [0x11; 32]).encrypted(certificates);
    assert_eq!(end.hello(), bytes(&format!("7461677769726500 0100 0200 3200 w0 w0 00 {} 05", "11".repeat(32))));
}

#[test]
fn the_directory_of_ranks_is_as_recorded() {
    let directory = Directory::decode(&bytes("01000000 01000000 04 0a000001 01000000 00000000 581b 00")).unwrap();
    assert_eq!(directory.look_up(0), Some((0, &[[10, 0, 0, 1].into()][..], 7000)));
}

#[test]
fn calls_and_streams_of_peers_are_as_recorded() {
    let recorded = [
        "02 00 0000 10000000 w2 w7 w8 w0 w1048577",
        "02 00 0000 10000000 w2 w7 w9 w1 w1048577",
        "10 00 0000 00000000 w8 w0 w0",
        "0e 00 0000 00000000 w0 w0 w0",
        "11 00 0000 00000000 w3 w0 w0",
        "05 00 0000 00f80f00 w1 w0 w0",
        "05 00 0000 01080000 w1 w1046528 w0",
    ];
    assert_eq!(conversation(Version::V2), recorded.map(bytes).concat());
}

/// Panics unless rank 0 of two writes `recorded` to rank 1 when it does `action`. What it sends to itself is left out.
fn check_rank(recorded: &[&str], action: impl FnOnce(&mut Engine, &mut Runner, &mut Tape, GroupId)) {
    let (mut engine, mut runner, mut tape) = (engine(), Runner::default(), Tape::default());
    let (world, own) = engine.start_job(0, 2, 100).unwrap();
    tape.left_out = Some(own);
    runner.open(&engine, world, Member::new(0, Layout::new([0, 0], false)));
    engine.attach_rank(1, 100).unwrap();
    engine.transmit(&mut tape);
    assert_eq!(std::mem::take(&mut tape.written), bytes("09 00 0000 00000000 w0 w0 w0"));

    action(&mut engine, &mut runner, &mut tape, world);
    while engine.wants_transmit() {
        engine.transmit(&mut tape);
    }
    assert_eq!(tape.written, bytes(&recorded.join(" ")));
}

#[test]
fn contexts_of_groups_are_as_recorded() {
    check_rank(&["01 00 0000 02000000 681c82b020cd18d0 w7 w0 6869"], |engine, _, tape, world| {
        let group = engine.begin_group(world, [3, 4]);
        engine.open_group(group, None);
        let to = Route { context: engine.contexts_of(group).0, member: Some(1) };
        engine.send(
            tape,
            to,
            &mut Outgoing { tag: 7, aux: 0, sync: false, body: Body::Owned("hi".into()) },
            Owner::Future,
        );
    });
}

#[test]
fn signatures_of_collectives_are_as_recorded() {
    let all_reduce = "01 00 0000 04000000 w33 c430000000000000 0100000000100000 05000000";
    check_rank(&[all_reduce], |engine, runner, tape, world| {
        let call = runner.member(world).reduction(Kind::AllReduce, 0, vec![5u32], Op::Max.into()).unwrap();
        runner.start(engine, tape, world, call).unwrap();
    });
}

#[test]
fn shuffles_are_as_recorded() {
    let recorded =
        ["01 00 0000 00000000 w33 w14 w0", "01 00 0000 02000000 w38 w0 w0 6869", "01 00 0000 00000000 w38 w0 w5"];
    check_rank(&recorded, |engine, runner, tape, world| {
        let id = runner.start_shuffle(engine, tape, world).unwrap();
        runner.shuffles(world).send(engine, tape, id, 1, &mut Outgoing::new(0, 0, "hi".into()));
        runner.shuffles(world).finish(engine, tape, id);
    });
}

#[test]
fn leaving_the_job_is_as_recorded() {
    let recorded = ["0a 00 0000 00000000 w32 w0 w0", "14 00 0000 08000000 w0 w0 w0 w3", "15 00 0000 00000000 w2 w2 w0"];
    check_rank(&recorded, |engine, _, tape, world| engine.close(tape, Endpoint::Group(world)));
}

#[test]
fn rings_have_one_of_two_lengths() {
    use std::os::unix::{fs::FileExt, net::UnixStream};

    use crate::shm::{HotLinks, Link};

    for (ring_bytes, second_ring) in [(1 << 20, Some(1_114_112)), (2 << 20, Some(2_162_688)), (4 << 20, None)] {
        let (near, far) = UnixStream::pair().unwrap();
        let (_dialer, memfd) = Link::create(near, ring_bytes).unwrap();
        let (segment, acceptor) = (std::fs::File::from(memfd.try_clone().unwrap()), Link::open(far, memfd));
        assert_eq!(acceptor.is_ok(), second_ring.is_some());
        let (Ok(mut acceptor), Some(at)) = (acceptor, second_ring) else { continue };
        acceptor.write_prefix(b"a", b"bc", &HotLinks(1));
        let mut record = [0; 11];
        acceptor.publish();
        segment.read_exact_at(&mut record, at).unwrap();
        assert_eq!(record[..], bytes("w3 616263"));
    }
}
