//! Device contexts of one process against each other, on a real device. These reach limits that no setting can.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use super::context::{DeviceContext, Key};
use crate::{
    memory::{Storage, pool::Pool},
    proto::ConnId,
    verbs::Event,
};

/// A context, and what it has reported by connection.
struct End {
    context: DeviceContext,
    bytes: Vec<Vec<u8>>,
    fetched: Vec<(u64, Storage)>,
    lost: Vec<usize>,
}

impl End {
    fn step(&mut self) {
        self.context.poll(&mut |conn, event| match event {
            Event::Bytes(bytes) => self.bytes[conn.index()].extend_from_slice(bytes),
            Event::Fetched(id, storage) => self.fetched.push((id, storage)),
            Event::Room | Event::Accessed(..) => {}
            Event::Lost(_) => self.lost.push(conn.index()),
        });
    }
}

struct Bench {
    near: End,
    far: End,
}

impl Bench {
    /// `None`, having said so, on a machine with no device.
    fn new() -> Option<Bench> {
        let end = || {
            DeviceContext::open(&[]).map(|context| End {
                context,
                bytes: Vec::new(),
                fetched: Vec::new(),
                lost: Vec::new(),
            })
        };
        let bench = end().and_then(|near| Ok(Bench { near, far: end()? }));
        if let Err(why) = &bench {
            assert!(std::env::var("TEST_REQUIRE_ALL").as_deref() != Ok("1"), "{why}");
            // libtest captures `eprintln!`, but not the handle.
            writeln!(std::io::stderr(), "LEFT OUT: a test of verbs needs an RDMA device ({why})").unwrap();
        }
        bench.ok()
    }

    fn until(&mut self, mut is_done: impl FnMut(&mut Bench) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "no end in sight");
            self.near.step();
            self.far.step();
        }
    }

    fn connect(&mut self) -> (Key, Key) {
        let ((near, near_address), (far, far_address)) =
            (self.near.context.begin(None).unwrap(), self.far.context.begin(None).unwrap());
        self.near.context.route(near, &far_address).unwrap()().unwrap();
        self.far.context.route(far, &near_address).unwrap()().unwrap();
        for mut verdict in [self.near.context.prove(near), self.far.context.prove(far)] {
            self.until(|_| verdict.try_recv().map(Result::unwrap).is_ok());
        }
        for (end, key) in [(&mut self.near, near), (&mut self.far, far)] {
            end.context.attach(key, ConnId::new(end.bytes.len()));
            end.bytes.push(Vec::new());
        }
        (near, far)
    }
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + seed) as u8).collect()
}

#[test]
fn verbs_streams_stay_whole_while_the_shared_queues_grow() {
    let Some(mut bench) = Bench::new() else { return };
    // More pairs than the first completion queue is sized for, and more bytes than there are send slots.
    let mut streams: Vec<_> = (0..40).map(|seed| (bench.connect().0, pattern(150_000, seed), 0)).collect();
    bench.until(|bench| {
        for (key, bytes, sent) in &mut streams {
            *sent += bench.near.context.write(*key, &[], &bytes[*sent..]);
            bench.near.context.advance(*key);
        }
        streams.iter().zip(&bench.far.bytes).all(|((_, sent, _), received)| received.len() >= sent.len())
    });
    assert!(streams.iter().map(|(_, bytes, _)| bytes).eq(&bench.far.bytes));
    bench.until(|bench| streams.iter().all(|(key, ..)| bench.near.context.undelivered(*key) == 0));
}

#[test]
fn verbs_read_beyond_the_transfer_limit_and_the_send_queue_arrives_whole() {
    let Some(mut bench) = Bench::new() else { return };
    let (near, far) = bench.connect();
    bench.far.context.read_bytes = 1000;
    let messages = [pattern(300_001, 0), pattern(1000, 1), pattern(1, 2)];
    for (id, message) in (0..).zip(&messages) {
        let at = bench.near.context.register(near, id, message.clone().into(), false).unwrap();
        bench.far.context.fetch(far, id, at, message.len(), Storage::allocate(message.len()).unwrap()).unwrap();
    }
    bench.until(|bench| bench.far.fetched.len() == messages.len());
    for (id, storage) in &bench.far.fetched {
        assert!(storage.as_slice() == messages[*id as usize]);
    }
}

#[test]
fn verbs_key_opens_one_transfer_and_ends_with_it() {
    let Some(mut bench) = Bench::new() else { return };
    for (token, is_deregistered) in [true, false].into_iter().enumerate() {
        let (near, far) = bench.connect();
        let at = bench.near.context.register(near, 0, pattern(5000, 0).into(), true).unwrap();
        let len = if is_deregistered { bench.near.context.deregister(near, 0).unwrap().len() } else { 5001 };
        bench.far.context.fetch(far, 0, at, len, Storage::allocate(len).unwrap()).unwrap();
        bench.until(|bench| bench.far.lost.len() > token);
        assert_eq!(bench.far.lost[token], token);
        assert!(bench.far.fetched.is_empty());
    }
}

#[test]
fn verbs_pool_block_is_registered_once_for_a_trusted_peer_and_for_each_transfer_otherwise() {
    let Some(mut bench) = Bench::new() else { return };
    let (pool, (near, far)) = (Pool::default(), bench.connect());
    let mut send = |len, seed, is_trusted| {
        let mut buffer = pool.alloc(len).unwrap();
        buffer.copy_from_slice(&pattern(len, seed));
        let at = bench.near.context.register(near, 0, buffer.into(), is_trusted).unwrap();
        bench.far.context.fetch(far, 0, at, len, Storage::allocate(len).unwrap()).unwrap();
        bench.until(|bench| !bench.far.fetched.is_empty());
        assert!(bench.far.fetched.remove(0).1.as_slice() == pattern(len, seed));
        bench.near.context.deregister(near, 0).unwrap();
        at
    };
    let (short, long) = (send(60_000, 0, true), send(65_000, 1, true));
    assert_eq!(short.address, long.address);
    assert_eq!(send(60_000, 2, true), long);
    assert_ne!(send(60_000, 3, false).key, long.key);

    let region = std::sync::Arc::downgrade(crate::Payload::from(pool.alloc(60_000).unwrap()).lease().unwrap().region());
    drop(pool);
    assert!(region.upgrade().is_some());
    bench.near.context.registrations.trim();
    assert!(region.upgrade().is_none());
}

#[test]
fn verbs_closed_connections_leave_their_buffers_to_the_next() {
    let Some(mut bench) = Bench::new() else { return };
    let mut needs = Vec::new();
    for _ in 0..2 {
        let (near, far) = bench.connect();
        needs.push(bench.near.context.buffers.most_completions());
        bench.near.context.close(near);
        bench.far.context.close(far);
        bench.until(|bench| {
            bench.near.context.destroy_retired();
            bench.near.context.retired.is_empty()
        });
    }
    assert_eq!(needs[0], needs[1]);
}
