//! Recorded bytes of wire version 1. A build that changes any of them no longer speaks that version: add a new one
//! instead, and leave these as they are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::collectives::{Layout, Member, Runner};
use crate::config::Secret;
use crate::proto::handshake::{Handshake, Role, Service};
use crate::proto::wire::{self, Frame, Header, Label, Refusal, Remote, ZeroCopy};
use crate::proto::{Body, ConnId, Engine, Limits, Links, Outbound, Route};
use crate::setup::codec::Wire;
use crate::setup::directory::Directory;
use crate::{Error, ErrorKind, Op, collectives::Kind, shm};

/// Hexadecimal digits, and between them `wN` for the number N as a little-endian word of eight bytes.
pub fn bytes(text: &str) -> Vec<u8> {
    let token = |token: &str| match token.strip_prefix('w') {
        Some(number) => number.parse::<u64>().unwrap().to_le_bytes().to_vec(),
        None => (0..token.len()).step_by(2).map(|at| u8::from_str_radix(&token[at..at + 2], 16).unwrap()).collect(),
    };
    text.split_whitespace().flat_map(token).collect()
}

#[test]
fn frames_are_as_recorded() {
    let label = Label { context: 32, tag: 7, aux: 9 };
    let offer = |sync, zero_copy| Frame::Offer { label, id: 5, len: 1 << 32, sync, zero_copy };
    let broken = |rank| Frame::Broken { context: 32, call: 4, kind: ErrorKind::Mismatch, rank, text: "no".into() };
    let recorded = [
        (Frame::Eager { label, len: 258 }, "01 00 0000 02010000 w32 w7 w9"),
        (offer(false, ZeroCopy::None), "02 00 0000 10000000 w32 w7 w9 w5 w4294967296"),
        (offer(true, ZeroCopy::Read), "02 03 0000 10000000 w32 w7 w9 w5 w4294967296"),
        (offer(false, ZeroCopy::View), "02 04 0000 10000000 w32 w7 w9 w5 w4294967296"),
        (Frame::Pull { id: 5, registered: true }, "03 01 0000 00000000 w5 w0 w0"),
        (Frame::Refuse { id: 5, why: Refusal::Discarded }, "04 00 0000 00000000 w5 w0 w0"),
        (Frame::Refuse { id: 5, why: Refusal::Closed }, "04 01 0000 00000000 w5 w0 w0"),
        (Frame::Refuse { id: 5, why: Refusal::Dropped }, "04 02 0000 00000000 w5 w0 w0"),
        (Frame::Data { id: 5, len: 1 << 20 }, "05 00 0000 00001000 w5 w0 w0"),
        (Frame::Registered { id: 5, remote: None }, "06 00 0000 00000000 w5 w0 w0"),
        (Frame::Registered { id: 5, remote: Some(Remote { address: 6, key: 7 }) }, "06 01 0000 00000000 w5 w6 w7"),
        (Frame::Done { id: 5 }, "07 00 0000 00000000 w5 w0 w0"),
        (Frame::Credit { lane: 1, bytes: 600, full: true }, "08 01 0000 00000000 w1 w600 w0"),
        (Frame::Ready, "09 00 0000 00000000 w0 w0 w0"),
        (Frame::Left { context: 32, dropped: true, calls: 4 }, "0a 01 0000 00000000 w32 w4 w0"),
        (Frame::LeftAck { context: 32 }, "0b 00 0000 00000000 w32 w0 w0"),
        (Frame::Lost { context: 32, job_rank: 3, calls: 4 }, "0c 00 0000 00000000 w32 w4 w3"),
        (broken(Some(3)), "0d 02 0000 02000000 w32 w4 w3 6e6f"),
        (broken(None), "0d 02 0000 02000000 w32 w4 ffffffffffffffff 6e6f"),
    ];
    for (frame, text) in recorded {
        let (mut written, recorded) = (Vec::new(), bytes(text));
        frame.encode(&mut written);
        assert_eq!(written, recorded, "{frame:?}");
        let (header, body) = recorded.split_first_chunk().unwrap();
        assert_eq!(Frame::decode(Header::decode(header), body), Ok(frame));
    }
}

#[test]
fn limits_that_both_ends_assume_are_as_recorded() {
    let limits = [wire::WINDOW_BYTES, wire::OVERHEAD_BYTES, wire::MAX_EAGER_BYTES, wire::MAX_DATA_BYTES];
    assert_eq!(limits, [524_288, 512, 262_144, 1_048_576]);
    assert_eq!([wire::MAX_OFFERS, wire::MAX_CONTROL_BYTES], [2048, 1024]);
}

#[test]
fn the_handshake_is_as_recorded() {
    let secret = Secret::from_text(b"open sesame");
    let end = |role, nonce| Handshake::new(role, Service::named(b"job"), Some(&secret), [nonce; 32]);
    let (dialer, acceptor) = (end(Role::Dialer, 0x11), end(Role::Acceptor, 0x22));
    let hello = format!("7461677769726500 0100 0100 3100 1d5858f1be1b750d0c76267797117bf5 01 {}", "11".repeat(32));
    assert_eq!(dialer.hello(), bytes(&hello));
    let proofs = [dialer.meet(acceptor.hello()), acceptor.meet(dialer.hello())].map(|it| it.unwrap().ours.to_vec());
    assert_eq!(proofs[0], bytes("5d0edeb2b6474c331d5040c3573a4818ae2497b62281a55b6fbdac95ee91fc41"));
    assert_eq!(proofs[1], bytes("730b34e79e88d0f906a0cf8ca38749ce142dfbb1eb0641c3901abac6f00c562b"));
}

#[test]
fn set_up_values_are_as_recorded() {
    let error = Error::new(ErrorKind::Denied, "no").with_rank(3);
    assert_eq!(Err::<(), _>(error).encode(), bytes("00 07 02000000 6e6f 01 03000000"));
    let directory = Directory::decode(&bytes("01000000 01000000 04 0a000001 01000000 00000000 581b 00")).unwrap();
    assert_eq!(directory.look_up(0), Some((0, &[[10, 0, 0, 1].into()][..], 7000)));
}

#[test]
fn the_shared_segment_is_laid_out_as_recorded() {
    let (socket, _other_end) = UnixStream::pair().unwrap();
    let (mut link, memfd) = shm::Link::create(socket).unwrap();
    let segment = File::from(memfd);
    let expect = |at: u64, text: &str| {
        let mut found = bytes(text);
        segment.read_exact_at(&mut found, at).unwrap();
        assert_eq!(found, bytes(text), "at {at}");
    };
    assert_eq!(segment.metadata().unwrap().len(), 2_162_688);
    for body in [&b"bc"[..], &[0xee; 60]] {
        link.write_prefix(b"a", body, &shm::HotLinks(1));
        link.publish();
    }
    expect(65_536, "w3 616263");
    expect(65_536 + 64, "w61 61ee");
    expect(65_536 + 192, "w0");

    // The second record says that the next is at the start of the ring.
    segment.write_all_at(&bytes("w2 6869"), 1_114_112).unwrap();
    segment.write_all_at(&bytes("0100000001000000 21"), 1_114_112 + 64).unwrap();
    assert_eq!(link.read_record(|record| assert_eq!(record, b"hi")), Ok(2));
    segment.write_all_at(&bytes("w0"), 1_114_112).unwrap();
    assert_eq!(link.read_record(|record| assert_eq!(record, b"!")), Ok(1));
    link.ask_for_doorbell(true);
    expect(256, "w1");
    expect(384, "w1048576");
    expect(384 + 128, "w1");
}

/// A link that records.
struct Tape(Vec<u8>);

impl Links for Tape {
    fn write(&mut self, _: ConnId, head: &[u8], body: &[u8]) -> usize {
        self.0.extend([head, body].concat());
        head.len() + body.len()
    }

    fn backlog(&self, _: ConnId) -> usize {
        0
    }

    fn undelivered(&mut self, _: ConnId) -> usize {
        0
    }
}

#[test]
fn contexts_of_groups_and_signatures_of_collectives_are_as_recorded() {
    let mut engine = Engine::new(Limits { eager_bytes: 100, budget_bytes: 0, close_timeout: Duration::ZERO });
    let (mut runner, mut tape) = (Runner::default(), Tape(Vec::new()));
    let (world, _) = engine.start_job(0, 2, 100).unwrap();
    let conn = engine.attach_rank(1, 100).unwrap();
    engine.transmit(&mut tape, conn);

    let scope = engine.open_scope(world, [3, 4], None);
    let mut message = Outbound { tag: 7, aux: 0, sync: false, body: Body::Owned("hi".into()) };
    engine.send(&mut tape, Route::Member { scope, rank: 1 }, &mut message);

    let me = Member::new(0, Layout::new([0, 0], false));
    let call = me.reduction(Kind::AllReduce, 0, vec![5u32], Op::Max.into()).unwrap();
    runner.open(world, me);
    runner.start(&mut engine, &mut tape, world, call).unwrap();

    let ready = "09 00 0000 00000000 w0 w0 w0";
    let in_group = "01 00 0000 02000000 1a87202c483306b4 w7 w0 6869";
    let all_reduce = "01 00 0000 04000000 w33 c430000000000000 0100000000100000 05000000";
    assert_eq!(tape.0, [ready, in_group, all_reduce].map(bytes).concat());
}
