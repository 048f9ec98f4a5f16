//! Random traffic between real processes: for a while with every byte checked, and until one of them is killed.
//!
//! `TEST_SOAK_SECONDS` and `TEST_KILLS` lengthen the two tests; `--nocapture` shows what the soak did.

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::try_join_all};
use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};
use rustix::process::{Signal, getpid, kill_process};
use tagwire::{ErrorKind, Group, Op, Payload, Result, Source, TagFilter};

use crate::harness::{Job, Variant, in_parent, patience};

const LONGEST_BYTES: usize = 3 << 20;
const MESSAGES_PER_ROUND: usize = 12;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} takes a whole number")))
}

/// Choices that every rank can repeat.
struct Dice(TestRng);

impl Dice {
    fn new(name: [u64; 4]) -> Dice {
        Dice(TestRng::from_seed(RngAlgorithm::ChaCha, bytemuck::cast_slice(&name)))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    fn len(&mut self) -> usize {
        let limit = if self.below(40) == 0 { LONGEST_BYTES } else { 1 << self.below(19) };
        self.below(limit)
    }
}

/// One rank's share of the traffic. A message is a stretch of `noise`, so its receiver knows every byte.
struct Traffic {
    world: Group,
    noise: Bytes,
    seed: u64,
    round: u64,
    /// Receives may name their source; they then do not hear of another rank's death.
    names_sources: bool,
    received_bytes: usize,
}

struct Planned {
    to: usize,
    tag: u64,
    contents: Bytes,
}

impl Traffic {
    fn new(world: &Group, seed: u64, names_sources: bool) -> Traffic {
        let mut noise = vec![0; LONGEST_BYTES + 65_536];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        Traffic { world: world.clone(), noise: noise.into(), seed, round: 0, names_sources, received_bytes: 0 }
    }

    fn plan(&self, sender: usize) -> Vec<Planned> {
        let mut dice = Dice::new([self.seed, self.round, sender as u64, 0]);
        let message = |_| {
            let (to, tag, start) =
                (dice.below(self.world.size()), self.round << 8 | dice.below(3) as u64, dice.below(65_536));
            Planned { to, tag, contents: self.noise.slice(start..start + dice.len()) }
        };
        (0..MESSAGES_PER_ROUND).map(message).collect()
    }

    async fn play_round(&mut self) -> Result<()> {
        self.round += 1;
        let mut dice = Dice::new([self.seed, self.round, self.world.rank() as u64, 1]);
        let mut sends = Vec::new();
        for Planned { to, tag, contents } in self.plan(self.world.rank()) {
            let payload: Payload = match dice.below(4) {
                0 => {
                    let mut buffer = self.world.worker().alloc(contents.len())?;
                    buffer.copy_from_slice(&contents);
                    buffer.into()
                }
                _ => contents.clone().into(),
            };
            let send = self.world.send(to, tag, payload);
            match dice.below(6) {
                0 => drop(send),
                1 => sends.extend(send.cancel().then(|| self.world.send(to, tag, contents))),
                _ => sends.push(send),
            }
        }
        self.receive_all(&mut dice).await?;
        try_join_all(sends).await?;
        self.collective().await
    }

    async fn receive_all(&mut self, dice: &mut Dice) -> Result<()> {
        let (me, world) = (self.world.rank(), &self.world);
        let for_me = |from| self.plan(from).into_iter().filter(|it| it.to == me).map(move |it| (from, it));
        let mut expected: Vec<_> = (0..world.size()).flat_map(for_me).collect();
        while !expected.is_empty() {
            let (from, Planned { tag, .. }) = expected[dice.below(expected.len())];
            let source = if self.names_sources && dice.below(2) == 0 { Source::Rank(from) } else { Source::Any };
            let (tag, mask) = (tag, if dice.below(2) == 0 { !0 } else { !0xff });
            let filter = TagFilter::masked(tag, mask);
            let (source, got_tag, contents) = match dice.below(4) {
                0 => {
                    let message = world.recv_into(source, filter, Vec::<u8>::with_capacity(dice.below(5000))).await?;
                    (message.source(), message.tag(), message.into_payload().into())
                }
                // Polled once, and dropped with whatever it has got by then.
                1 => match world.recv(source, filter).now_or_never().transpose()? {
                    Some(message) => (message.source(), message.tag(), message.into_payload()),
                    None => continue,
                },
                _ => world.recv(source, filter).await.map(|it| (it.source(), it.tag(), it.into_payload()))?,
            };
            let oldest = expected.iter().position(|(from, it)| *from == source && (it.tag ^ tag) & mask == 0);
            let (_, planned) = expected.remove(oldest.expect("a message came that was not sent, or came twice"));
            assert!(planned.tag == got_tag && planned.contents == contents, "a message is wrong or out of order");
            self.received_bytes += contents.len();
        }
        Ok(())
    }

    async fn collective(&self) -> Result<()> {
        let (world, mut dice) = (&self.world, Dice::new([self.seed, self.round, 0, 2]));
        let (me, size, len) = (world.rank(), world.size(), dice.len() / 16);
        let part = |from: usize, to: usize| self.noise.slice(from * size + to..from * size + to + len);
        match dice.below(6) {
            0 => {
                let sums = world.all_reduce(vec![me as u64 + 1; len / 8], Op::Sum).await?;
                assert!(sums == vec![(size * (size + 1) / 2) as u64; len / 8]);
            }
            1 => {
                let root = dice.below(size);
                assert!(world.broadcast(root, part(me, 0).to_vec()).await? == part(root, 0));
            }
            2 => {
                let parts = world.all_to_all((0..size).map(|to| part(me, to)).collect()).await?;
                assert!(parts.into_iter().eq((0..size).map(|from| part(from, me))));
            }
            3 => {
                let half = world.split(me as u64 % 2, 0).await?;
                let parts = half.all_gather(part(me, 0)).await?;
                assert!(parts.into_iter().eq((me % 2..size).step_by(2).map(|from| part(from, 0))));
                half.close().await?;
            }
            4 => {
                let (sender, mut receiver) = world.shuffle();
                (0..size).for_each(|to| drop(sender.send(to, part(me, to))));
                let (finished, mut count) = (sender.finish(), 0);
                while let Some(message) = receiver.next().await.transpose()? {
                    assert!(message[..] == part(message.source(), me));
                    count += 1;
                }
                assert_eq!(count, size);
                finished.await?;
            }
            _ => world.barrier().await?,
        }
        Ok(())
    }
}

fn resident_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap()
}

#[test]
fn random_traffic_arrives_intact_in_flat_memory() {
    let length = Duration::from_secs(setting("TEST_SOAK_SECONDS", 3));
    let report = in_parent(|| tempfile::NamedTempFile::new().unwrap());
    // Ranks 0 and 1 talk TCP to all, the others share memory, and two are short of room.
    let job = Job::new(8)
        .rank(0, |process| process.env("TAGWIRE_TRANSPORTS", "tcp"))
        .rank(1, |process| process.variant(Variant::EPOLL).env("TAGWIRE_RECEIVE_BUDGET", "0"))
        .rank(2, |process| process.env("TAGWIRE_RECEIVE_BUDGET", "1m").env("TAGWIRE_EAGER_LIMIT", "1k"))
        .env("TEST_REPORT", report.as_ref().map(|file| file.path().to_owned()).unwrap_or_default())
        .patience_times(1.0 + length.div_duration_f64(patience()));
    job.run(async |_| {
        let world = tagwire::init().await.unwrap();
        let (mut traffic, start, mut resident) = (Traffic::new(&world, 0, true), Instant::now(), Vec::new());
        while world.all_reduce(vec![u8::from(start.elapsed() < length)], Op::Min).await.unwrap() == [1] {
            for _ in 0..4 {
                traffic.play_round().await.unwrap();
            }
            resident.push(resident_kib());
        }
        // The first quarter fills rings, pools and caches.
        let mean = |quarter: usize| {
            let samples = &resident[resident.len() * quarter / 4..(resident.len() * (quarter + 1)).div_ceil(4)];
            samples.iter().sum::<u64>() / samples.len() as u64
        };
        let (early, late, mib) = (mean(1), mean(3), traffic.received_bytes >> 20);
        let line =
            format!("{} rounds, {mib} MiB received, resident {early} KiB early and {late} KiB late\n", traffic.round);
        assert!(length.as_secs() < 60 || late <= early + early / 4, "{line}");
        if let Some(lines) = world.gather(0, line).await.unwrap() {
            fs::write(env::var_os("TEST_REPORT").unwrap(), lines.concat()).unwrap();
        }
        world.close().await.unwrap();
    });
    report.into_iter().for_each(|file| print!("{}", fs::read_to_string(file).unwrap()));
}

#[test]
fn a_kill_at_a_random_moment_hangs_nobody() {
    for seed in 0..setting("TEST_KILLS", 6) {
        let mut dice = Dice::new([seed, 0, 0, 3]);
        let (victim, delay) = (dice.below(4), Duration::from_micros(dice.below(150_000) as u64));
        let variant = [Variant::SHM, Variant::URING, Variant::EPOLL][seed as usize % 3];
        Job::new(4).variant(variant).rank(victim, |process| process.is_killed()).run(async |me| {
            let world = tagwire::init().await.unwrap();
            let mut traffic = Traffic::new(&world, seed, false);
            me.meet().await;
            if me.rank == victim {
                thread::spawn(move || {
                    thread::sleep(delay);
                    kill_process(getpid(), Signal::KILL).unwrap();
                });
            }
            let error = loop {
                if let Err(error) = traffic.play_round().await {
                    break error;
                }
            };
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            let error = world.recv(victim, u64::MAX).await.unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(victim)), "{error}");
            assert_eq!(world.barrier().await.unwrap_err().kind(), ErrorKind::PeerLost);

            let living = || (0..4).filter(|&rank| rank != victim);
            try_join_all(living().map(|to| world.send(to, u64::MAX, "still here"))).await.unwrap();
            try_join_all(living().map(|from| world.recv(from, u64::MAX))).await.unwrap();
            // It reports the dropped sends that the victim never got, if there were any.
            let closed = world.close().await;
            assert!(closed.as_ref().err().is_none_or(|error| error.rank() == Some(victim)), "{closed:?}");
        });
    }
}
