//! Rails of one process against each other, on a real device. These reach limits that no setting can.

use std::{
    io::Write,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    context::DeviceContext,
    rails::{ChannelId, Rails},
    survey,
};
use crate::{
    config::Config,
    memory::{Payload, Storage, pool::Pool},
    proto::{AccessToken, ConnId, OneSided, wire::Remote},
    verbs::{Choice, Event},
};

const MIB: usize = 1 << 20;

/// Rails with one port, and what they have reported by connection.
struct End {
    rails: Rails,
    bytes: Vec<Vec<u8>>,
    registered: Vec<Remote>,
    fetched: Vec<(u64, Storage)>,
    lost: Vec<usize>,
}

impl End {
    fn open(config: &Config) -> Result<End, String> {
        let (name, mut rails) = (survey::usable(config)?.remove(0).name, Rails::new().unwrap());
        let rail = rails.place_of(&name);
        rails.rails[rail].context = Some(DeviceContext::open(config, &name, 0, rails.rails[rail].counts.clone())?);
        let (bytes, registered, fetched, lost) = Default::default();
        Ok(End { rails, bytes, registered, fetched, lost })
    }

    fn step(&mut self) {
        self.rails.poll(&mut |conn, event| match event {
            Event::Bytes(bytes) => self.bytes[conn.index()].extend_from_slice(bytes),
            Event::Registered(_, outcome) => self.registered.push(outcome.unwrap()),
            Event::Fetched(id, storage) => self.fetched.push((id, storage)),
            Event::Room | Event::Accessed(..) => {}
            Event::Fallback(line) => panic!("{line}"),
            Event::Lost(_) => self.lost.push(conn.index()),
        });
    }
}

struct Bench {
    config: Arc<Config>,
    near: End,
    far: End,
}

impl Bench {
    /// `None`, having said so, on a machine with no device.
    fn new(shared_receive_queue: bool) -> Option<Bench> {
        let mut config = Config::default();
        config.rdma.shared_receive_queue = shared_receive_queue;
        let ends = End::open(&config).and_then(|near| Ok((near, End::open(&config)?)));
        if let Err(why) = &ends {
            assert!(std::env::var("TEST_REQUIRE_ALL").as_deref() != Ok("1"), "{why}");
            // libtest captures `eprintln!`, but not the handle.
            writeln!(std::io::stderr(), "LEFT OUT: a test of verbs needs an RDMA device ({why})").unwrap();
        }
        ends.ok().map(|(near, far)| Bench { config: Arc::new(config), near, far })
    }

    fn until(&mut self, mut is_done: impl FnMut(&mut Bench) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "no end in sight");
            self.near.step();
            self.far.step();
        }
    }

    fn connect(&mut self) -> [ChannelId; 2] {
        let [near, far] = [&mut self.near, &mut self.far].map(|end| end.rails.context(0));
        let [(near_key, near_address), (far_key, far_address)] =
            [&mut *near, &mut *far].map(|context| context.begin(&self.config, &Choice::default()).unwrap());
        near.route(near_key, &far_address, self.config.clone()).unwrap()().unwrap();
        far.route(far_key, &near_address, self.config.clone()).unwrap()().unwrap();
        for mut verdict in [near.prove(near_key), far.prove(far_key)] {
            self.until(|_| verdict.try_recv().map(Result::unwrap).is_ok());
        }
        [(&mut self.near, near_key), (&mut self.far, far_key)].map(|(end, key)| {
            let id = end.rails.add(0, key);
            end.rails.attach(id, ConnId::new(end.bytes.len()));
            end.bytes.push(Vec::new());
            id
        })
    }

    fn register(&mut self, near: ChannelId, id: u64, payload: impl Into<Payload>) -> Remote {
        self.near.rails.register(near, id, payload.into()).unwrap().unwrap_or_else(|| {
            self.until(|bench| !bench.near.registered.is_empty());
            self.near.registered.remove(0)
        })
    }

    fn fetch(&mut self, far: ChannelId, id: u64, at: Remote, len: usize) {
        self.far.rails.fetch(far, id, at, len, Storage::allocate(len).unwrap()).unwrap();
    }
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = (0..251).map(|at| (at + seed) as u8).collect::<Vec<_>>().repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[test]
fn verbs_streams_stay_whole_while_the_queues_grow() {
    // More pairs than the first completion queue has room for, and more bytes than there are send slots.
    for (is_shared, pairs, len) in [(true, 135, 20_000), (true, 20, 150_000), (false, 20, 150_000)] {
        let Some(mut bench) = Bench::new(is_shared) else { return };
        let mut streams: Vec<_> = (0..pairs).map(|seed| (bench.connect()[0], pattern(len, seed), 0)).collect();
        bench.until(|bench| {
            for (id, bytes, sent) in &mut streams {
                let (context, key) = bench.near.rails.stream(*id);
                *sent += context.write(key, &[], &bytes[*sent..]);
                context.advance(key);
            }
            streams.iter().zip(&bench.far.bytes).all(|((_, sent, _), received)| received.len() >= sent.len())
        });
        assert!(streams.iter().map(|(_, bytes, _)| bytes).eq(&bench.far.bytes));
        bench.until(|bench| {
            streams.iter().all(|(id, ..)| {
                let (context, key) = bench.near.rails.stream(*id);
                context.undelivered(key) == 0
            })
        });
    }
}

#[test]
fn verbs_read_beyond_the_transfer_limit_and_the_send_queue_arrives_whole() {
    let Some(mut bench) = Bench::new(true) else { return };
    let [near, far] = bench.connect();
    bench.far.rails.context(0).read_bytes = 10_000;
    let messages = [(pattern(3 * MIB + 1, 0), 3 * MIB + 1), (pattern(MIB, 1), 10_000), (pattern(MIB, 2), 1)];
    for (id, (message, len)) in (0..).zip(&messages) {
        let at = bench.register(near, id, message.clone());
        bench.fetch(far, id, at, *len);
    }
    bench.until(|bench| bench.far.fetched.len() == messages.len());
    for (id, storage) in &bench.far.fetched {
        let (message, len) = &messages[*id as usize];
        assert!(storage.as_slice() == &message[..*len]);
    }
}

#[test]
fn verbs_key_opens_one_transfer_and_ends_with_it() {
    let Some(mut bench) = Bench::new(true) else { return };
    for (token, is_deregistered) in [true, false].into_iter().enumerate() {
        let [near, far] = bench.connect();
        bench.near.rails.ends[near].pool = Some(Pool::default());
        let at = bench.register(near, 0, pattern(MIB, 0));
        let len = if is_deregistered { bench.near.rails.deregister(near, 0, true).unwrap().len() } else { MIB + 1 };
        bench.fetch(far, 0, at, len);
        bench.until(|bench| bench.far.lost.len() > token);
        assert_eq!(bench.far.lost[token], token);
        assert!(bench.far.fetched.is_empty());
    }
}

#[test]
fn verbs_pool_block_is_registered_once_for_a_trusted_peer_and_for_each_transfer_otherwise() {
    let Some(mut bench) = Bench::new(true) else { return };
    let (pool, [near, far]) = (Pool::default(), bench.connect());
    let mut send = |len, seed, is_trusted: bool| {
        let mut buffer = pool.alloc(len).unwrap();
        buffer.copy_from_slice(&pattern(len, seed));
        bench.near.rails.ends[near].pool = is_trusted.then(|| pool.clone());
        let at = bench.register(near, 0, buffer);
        bench.fetch(far, 0, at, len);
        bench.until(|bench| !bench.far.fetched.is_empty());
        assert!(bench.far.fetched.remove(0).1.as_slice() == pattern(len, seed));
        bench.near.rails.deregister(near, 0, true).unwrap();
        at
    };
    let (short, long) = (send(MIB + 1, 0, true), send(MIB + 5000, 1, true));
    assert_eq!(short, long);
    assert_ne!(send(MIB + 1, 3, false).key, long.key);

    let frozen = pool.alloc(MIB + 1).unwrap().freeze();
    let region = Arc::downgrade(&crate::memory::pool::PoolBlock::around(&pool, &frozen).unwrap().region);
    drop((frozen, pool));
    assert!(region.upgrade().is_some());
    bench.near.rails.lasting.trim(Instant::now());
    bench.near.rails.lasting.evicted.clear();
    assert!(region.upgrade().is_none());
}

#[test]
fn verbs_block_that_an_untrusted_peer_has_filled_cannot_be_read() {
    let Some(mut bench) = Bench::new(true) else { return };
    let [near, far] = bench.connect();
    let at = bench.register(near, 0, pattern(MIB, 0));
    bench.fetch(far, 0, at, MIB);
    bench.until(|bench| !bench.far.fetched.is_empty());
    let block = bench.far.rails.lasting.find(bench.far.fetched[0].1.as_slice()).unwrap();
    let own = Remote { address: block.regions[0].address(), key: block.regions[0].remote_key().into() };
    bench.near.rails.fetch(near, 1, own, 8, Storage::allocate(8).unwrap()).unwrap();
    bench.until(|bench| !bench.near.lost.is_empty());
    assert!(bench.near.fetched.is_empty());
}

#[test]
fn verbs_block_of_a_read_that_is_cut_short_is_not_used_again() {
    let Some(mut bench) = Bench::new(true) else { return };
    for is_get in [false, true] {
        let [near, far] = bench.connect();
        let at = bench.register(near, 0, pattern(MIB, 0));
        // The read takes the block that this lease leaves free.
        let block = bench.far.rails.lasting.lease(MIB).unwrap().as_ref().as_ptr().addr();
        // SAFETY: an empty slice may have any address but null.
        let block = unsafe { std::slice::from_raw_parts(std::ptr::without_provenance(block), 0) };
        if is_get {
            assert!(bench.far.rails.access(far, AccessToken::Last(0), at, OneSided::Read(MIB)).is_ok());
        } else {
            bench.fetch(far, 0, at, MIB);
        }
        assert!(bench.far.rails.lasting.find(block).is_some());
        bench.far.rails.close(far);
        assert!(bench.far.rails.lasting.find(block).is_none(), "a get: {is_get}");
    }
}

#[test]
fn verbs_closed_connections_leave_their_buffers_to_the_next() {
    for is_shared in [true, false] {
        let Some(mut bench) = Bench::new(is_shared) else { return };
        let mut needs = Vec::new();
        for _ in 0..2 {
            let [near, far] = bench.connect();
            needs.push(bench.near.rails.context(0).buffers.most_completions());
            bench.near.rails.close(near);
            bench.far.rails.close(far);
            bench.until(|bench| {
                let context = bench.near.rails.context(0);
                context.destroy_retired();
                context.retired.is_empty()
            });
        }
        assert_eq!(needs[0], needs[1]);
    }
}
