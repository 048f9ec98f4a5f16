//! Recorded bytes of wire version 1, which a `Peer` speaks to older builds. A build that changes any of them no longer
//! speaks that version: add a new one instead, and leave these as they are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::config::Secret;
use crate::proto::handshake::{Handshake, Role, Service};
use crate::proto::wire::{self, Envelope, Frame, Header, Lane, Leaving, Offer, Refusal, Remote, Version, ZeroCopy};
use crate::proto::{Agreement, Body, ConnId, Engine, Limits, Links, Outgoing, Owner, Route, SendTicket};
use crate::setup::codec::Wire;
use crate::{Error, ErrorKind, shm};

/// Hexadecimal digits, and between them `wN` for the number N as a little-endian word of eight bytes.
pub fn bytes(text: &str) -> Vec<u8> {
    let token = |token: &str| match token.strip_prefix('w') {
        Some(number) => number.parse::<u64>().unwrap().to_le_bytes().to_vec(),
        None => (0..token.len()).step_by(2).map(|at| u8::from_str_radix(&token[at..at + 2], 16).unwrap()).collect(),
    };
    text.split_whitespace().flat_map(token).collect()
}

/// Panics unless `frame` is written as `text`, and read back in `version`.
pub fn check_frame(frame: &Frame, text: &str, version: Version) {
    let (mut written, recorded) = (Vec::new(), bytes(text));
    frame.encode(&mut written);
    assert_eq!(written, recorded, "{frame:?}");
    assert_eq!(decode(&recorded, version).as_ref(), Ok(frame));
}

pub fn decode(bytes: &[u8], version: Version) -> Result<Frame, String> {
    let (header, body) = bytes.split_first_chunk().unwrap();
    let header = Header::decode(header);
    assert_eq!(header.control_len(version)?, body.len());
    Frame::decode(header, body, version)
}

#[test]
fn frames_are_as_recorded() {
    let envelope = Envelope { context: 32, tag: 7, aux: 9 };
    let terms = |sync, zero_copy| Offer { id: 5, sync, zero_copy, out_of_turn: false, at: None };
    let offer = |sync, zero_copy| Frame::Offer { envelope, len: 1 << 32, offer: terms(sync, zero_copy) };
    let halt = |rank| Frame::Halt { context: 32, call: 4, kind: ErrorKind::Mismatch, rank, text: "no".into() };
    let recorded = [
        (Frame::Eager { envelope, len: 258 }, "01 00 0000 02010000 w32 w7 w9"),
        (offer(false, ZeroCopy::None), "02 00 0000 10000000 w32 w7 w9 w5 w4294967296"),
        (offer(true, ZeroCopy::Read), "02 03 0000 10000000 w32 w7 w9 w5 w4294967296"),
        (offer(false, ZeroCopy::View), "02 04 0000 10000000 w32 w7 w9 w5 w4294967296"),
        (Frame::Pull { id: 5, registered: true, keep: false }, "03 01 0000 00000000 w5 w0 w0"),
        (Frame::Refuse { id: 5, why: Refusal::Discarded }, "04 00 0000 00000000 w5 w0 w0"),
        (Frame::Refuse { id: 5, why: Refusal::Closed }, "04 01 0000 00000000 w5 w0 w0"),
        (Frame::Refuse { id: 5, why: Refusal::Dropped }, "04 02 0000 00000000 w5 w0 w0"),
        (Frame::Data { id: 5, offset: 0, len: 1 << 20 }, "05 00 0000 00001000 w5 w0 w0"),
        (Frame::Registered { id: 5, remote: None }, "06 00 0000 00000000 w5 w0 w0"),
        (Frame::Registered { id: 5, remote: Some(Remote { address: 6, key: 7 }) }, "06 01 0000 00000000 w5 w6 w7"),
        (Frame::Done { id: 5 }, "07 00 0000 00000000 w5 w0 w0"),
        (Frame::Credit { lane: Lane::Collectives, bytes: 600, full: true }, "08 01 0000 00000000 w1 w600 w0"),
        (Frame::Ready, "09 00 0000 00000000 w0 w0 w0"),
        (Frame::Left { context: 32, how: Leaving::Dropped, calls: 4 }, "0a 01 0000 00000000 w32 w4 w0"),
        (Frame::Left { context: 0, how: Leaving::Closed, calls: 0 }, "0a 00 0000 00000000 w0 w0 w0"),
        (Frame::LeftAck { context: 32 }, "0b 00 0000 00000000 w32 w0 w0"),
        (Frame::Dropped { context: 32, job_rank: 3, calls: 4 }, "0c 00 0000 00000000 w32 w4 w3"),
        (halt(Some(3)), "0d 02 0000 02000000 w32 w4 w3 6e6f"),
        (halt(None), "0d 02 0000 02000000 w32 w4 ffffffffffffffff 6e6f"),
    ];
    for (frame, text) in recorded {
        check_frame(&frame, text, Version::V1);
        check_frame(&frame, text, Version::V2);
    }
}

#[test]
fn limits_that_both_ends_assume_are_as_recorded() {
    let limits = [wire::WINDOW_BYTES, wire::OVERHEAD_BYTES, wire::MAX_EAGER_BYTES, wire::MAX_DATA_BYTES];
    assert_eq!(limits, [524_288, 512, 262_144, 1_048_576]);
    assert_eq!([wire::MAX_OFFERS, wire::MAX_CONTROL_BYTES], [2048, 1024]);
}

#[test]
fn contexts_of_peers_are_as_recorded() {
    use wire::context::*;
    assert_eq!([PLAIN, REQUEST, REPLY, STREAM_OPEN, STREAM_DATA, STREAM_CREDIT], [0, 2, 4, 6, 8, 10]);
}

#[test]
fn the_handshake_with_a_build_that_speaks_only_this_version_is_as_recorded() {
    let secret = Secret::from_text(b"open sesame");
    let hello =
        |newest, nonce: u8| [bytes(&format!("7461677769726500 0100 {newest} 3100 w0 w0 01")), vec![nonce; 32]].concat();
    let dials = [
        "ec2db5b1b8c503180c158f4e74f943bb15643f1811593bd813dc624adb0b111f",
        "5e6a1fc7780126fe7fbf9d3402d5fc1c268f016b8bfca17ae3e985a890c631cf",
    ];
    let accepts = [
        "86981f2097a8c03f74c3a793b49ff6767fbb050265e2460f6cab347933935f65",
        "0c2c5c117c966c5d7a7be84f6ca336ce85953bd5c664862ede6457bac00e6684",
    ];
    for (role, nonces, [ours, theirs]) in [(Role::Dialer, [0x11, 0x22], dials), (Role::Acceptor, [0x22, 0x11], accepts)]
    {
        let end = Handshake::new(role, Service::LISTENER, Some(&secret), [nonces[0]; 32]);
        assert_eq!(end.hello(), hello("0200", nonces[0]));
        let proofs = end.meet(&hello("0100", nonces[1])).unwrap();
        assert_eq!((proofs.version, proofs.ours().to_vec()), (Version::V1, bytes(ours)));
        assert_eq!(proofs.check(&bytes(theirs).try_into().unwrap()), Ok(()));
    }
}

#[test]
fn set_up_values_are_as_recorded() {
    let error = Error::new(ErrorKind::Denied, "no").with_rank(3);
    assert_eq!(Err::<(), _>(error).encode(), bytes("00 07 02000000 6e6f 01 03000000"));
}

#[test]
fn the_shared_segment_is_laid_out_as_recorded() {
    let (socket, _other_end) = UnixStream::pair().unwrap();
    let (mut link, memfd) = shm::Link::create(socket, 1 << 20).unwrap();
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
#[derive(Default)]
pub struct Tape {
    pub written: Vec<u8>,
    /// A connection that is not recorded.
    pub left_out: Option<ConnId>,
}

impl Links for Tape {
    fn write(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        if self.left_out != Some(conn) {
            self.written.extend([head, body].concat());
        }
        head.len() + body.len()
    }

    fn backlog(&self, _: ConnId) -> usize {
        0
    }

    fn undelivered(&mut self, _: ConnId) -> usize {
        0
    }
}

/// One that sends up to 100 bytes eagerly.
pub fn engine() -> Engine {
    let (close_timeout, news_patience) = (Duration::ZERO, Duration::ZERO);
    Engine::new(Limits { eager_bytes: 100, budget_bytes: 0, close_timeout, news_patience, heartbeat: None })
}

/// What an engine writes for two long calls, one given up and one pulled, and for a byte stream that it accepts.
/// The calls' own bytes are left out.
pub fn conversation(version: Version) -> Vec<u8> {
    let (mut engine, mut tape) = (engine(), Tape::default());
    let conn = engine.add_peer(String::new(), Agreement { version, max_message_bytes: u64::MAX });
    let mut call = |engine: &mut Engine, aux| -> SendTicket {
        let body = Body::Owned(vec![0xeeu8; wire::MAX_DATA_BYTES + 1].into());
        let route = Route::peer(Some(conn), wire::context::REQUEST);
        let ticket = engine.send(&mut tape, route, &mut Outgoing { tag: 7, aux, sync: false, body }, Owner::Future);
        engine.transmit(&mut tape);
        ticket
    };
    let [given_up, _pulled] = [8, 9].map(|number| call(&mut engine, number));
    engine.cancel_request(conn, 8, Some(&given_up));
    engine.announce_accepted(conn, 3);
    engine.handle_bytes(conn, &bytes("03 00 0000 00000000 w1 w0 w0"));
    while engine.wants_transmit() {
        engine.transmit(&mut tape);
    }
    tape.written.into_iter().filter(|&byte| byte != 0xee).collect()
}

#[test]
fn nothing_of_a_later_version_is_sent() {
    let recorded = [
        "02 00 0000 10000000 w2 w7 w8 w0 w1048577",
        "02 00 0000 10000000 w2 w7 w9 w1 w1048577",
        "05 00 0000 00001000 w1 w0 w0",
        "05 00 0000 01000000 w1 w0 w0",
    ];
    assert_eq!(conversation(Version::V1), recorded.map(bytes).concat());
}
