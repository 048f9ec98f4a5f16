//! Long messages that go straight from one rank's memory to another's, and their way back to the ring.

use libc::{ENOSYS, EPERM, SYS_process_vm_readv, SYS_process_vm_writev};
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior};
use tagwire::{Bytes, ErrorKind, Group, internals};

use crate::harness::{Job, KIB, MIB, Process, Variant, assert_fails, assert_pattern, left_out, pattern};

const LENGTHS: [usize; 5] = [200 * KIB, 256 * KIB + 1, MIB, 3 * MIB - 7, 9 * MIB];

/// Each rank in turn sends every length, and then both at once. Returns how many reached this rank without the ring.
pub async fn exchange(world: &Group) -> u64 {
    let (rank, other) = (world.rank(), 1 - world.rank());
    let mut buffer = vec![0u8; 100];
    for (seed, len) in LENGTHS.into_iter().enumerate() {
        for senders in [&[0][..], &[1], &[0, 1]] {
            let send = senders.contains(&rank).then(|| world.send(other, 0, pattern(2 * seed + rank, len)));
            if senders.contains(&other) {
                buffer.fill(0);
                buffer = world.recv_into(other, 0, buffer).await.unwrap().into_payload();
                assert_pattern(&buffer, 2 * seed + other, len);
            }
            futures::future::try_join_all(send).await.unwrap();
        }
    }
    world.stats(other).received.zero_copy
}

/// Whether two processes that are not started by `tagwire run` may copy directly.
fn is_permitted() -> bool {
    let problem = internals::survey().unwrap().copies.into_iter().find(|copy| copy.name == "direct").unwrap().problem;
    problem.map(|problem| left_out(&format!("direct copies, but {problem}"))).is_none()
}

fn job() -> Job {
    Job::new(2).variant(Variant::SHM)
}

#[test]
fn long_messages_between_ranks_skip_the_ring() {
    if is_permitted() {
        job().run_world(async |_, world| assert!(exchange(world).await >= LENGTHS.len() as u64));
    }
}

#[test]
fn rank_that_may_not_read_gets_them_through_the_ring() {
    for (errno, sender_may_write) in [(EPERM, false), (ENOSYS, false), (EPERM, true)] {
        let sender =
            |process: Process| if sender_may_write { process } else { process.refuse(SYS_process_vm_writev, errno) };
        let job = job().rank(0, sender).rank(1, |process| process.refuse(SYS_process_vm_readv, errno));
        job.run_world(async |me, world| {
            // A sender may write a whole message while its receiver is off the core, before that has tried to read.
            let (direct, most) = (exchange(world).await, if sender_may_write { LENGTHS.len() as u64 } else { 0 });
            assert!(me.rank == 0 || direct <= most, "{direct}");
        });
    }
}

#[test]
#[cfg(feature = "cli")]
fn log_says_once_why_messages_and_once_why_collectives_are_not_read() {
    let job = job().rank(0, |process| process.refuse(SYS_process_vm_writev, EPERM));
    job.rank(1, |process| process.refuse(SYS_process_vm_readv, ENOSYS)).run_world(async |me, world| {
        let log = me.folder.join(format!("log {}", me.rank));
        let file = std::fs::File::create(&log).unwrap();
        tracing_subscriber::fmt().with_writer(file).with_max_level(tracing::Level::DEBUG).init();
        exchange(world).await;
        for _ in 0..30 {
            world.all_gather(pattern(me.rank, MIB)).await.unwrap();
        }
        if me.rank == 1 {
            let cause = std::io::Error::from_raw_os_error(ENOSYS).to_string();
            let lines = |words: &str| {
                let log = std::fs::read_to_string(&log).unwrap();
                log.lines().filter(|line| line.contains(words) && line.contains(&cause)).count()
            };
            crate::harness::until(|| lines("") >= 2).await;
            assert_eq!([lines("so the ring is used"), lines("long parts are copied")], [1, 1]);
        }
    });
}

#[test]
fn sender_that_may_not_write_leaves_the_copying_to_the_receiver() {
    if is_permitted() {
        let job = job().each(|process| process.refuse(SYS_process_vm_writev, EPERM));
        job.run_world(async |_, world| assert!(exchange(world).await > 0));
    }
}

/// The kernel's check is the one that Yama adds to, and it fails in the same way.
#[test]
fn refusal_that_begins_in_the_middle_of_a_job_loses_nothing() {
    job().each(Process::unprivileged).run_world(async |me, world| {
        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        me.meet().await;
        let before = exchange(world).await;
        me.meet().await;
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        me.meet().await;
        assert_eq!(exchange(world).await, before);
    });
}

#[test]
fn rank_killed_in_the_middle_of_a_copy_is_lost_and_no_message_is_torn() {
    const LEN: usize = 32 * MIB;
    for victim in [0, 1] {
        job().rank(victim, Process::is_killed).run(async |me| {
            let world = tagwire::init().await.unwrap();
            let contents = [0, 1].map(|seed| Bytes::from(pattern(seed, LEN)));
            // All are under way at once, so the kill, which follows the second's end, meets a copy.
            let error = if me.rank == 0 {
                let sends: Vec<_> = (0..1000).map(|at| world.send(1, 0, contents[at % 2].clone())).collect();
                let mut result = Ok(());
                for (at, send) in sends.into_iter().enumerate() {
                    result = result.and(send.await);
                    if (at, victim) == (1, 1) {
                        me.signal(victim, Signal::KILL);
                    }
                }
                result
            } else {
                let mut receives = [0, 1].map(|_| world.recv_into(0, 0, vec![0u8; LEN]));
                let mut at = 0;
                loop {
                    let Ok(message) = (&mut receives[at % 2]).await else { break world.recv(0, 0).await.map(drop) };
                    if (at, victim) == (1, 0) {
                        me.signal(victim, Signal::KILL);
                    }
                    let mut buffer = message.into_payload();
                    assert!(buffer == contents[at % 2], "message {at} is torn");
                    buffer.fill(0);
                    receives[at % 2] = world.recv_into(0, 0, buffer);
                    at += 1;
                }
            };
            assert_eq!(assert_fails(error, ErrorKind::PeerLost, &[]).rank(), Some(victim));
        });
    }
}
