//! Ranks that are restarted by hand. A job's further processes stand by, and play the restarted ones.

use tagwire::{ErrorKind, Group, Op, local_job};

use crate::harness::*;

const SIZE: usize = 3;

/// A job with one further process for each of `restarted`, which gives its rank in `variable`.
fn job(variable: &str, restarted: &[usize]) -> Job {
    let ranks = (0..SIZE).chain(restarted.iter().copied()).enumerate();
    let job = Job::new(SIZE + restarted.len()).env("TAGWIRE_SIZE", SIZE.to_string());
    ranks.fold(job, |job, (at, rank)| job.rank(at, |p| p.unset("TAGWIRE_RANK").env(variable, rank.to_string())))
}

async fn assert_whole(world: &Group, generation: u64) {
    assert_eq!((world.generation(), world.lost()), (generation, vec![]));
    assert_eq!(world.all_gather_flat(vec![world.rank()]).await.unwrap().0, [0, 1, 2]);
}

fn restart(job: Job, victim: usize, comes_first: bool) {
    job.rank(victim, Process::is_killed).run(async |me| {
        let world = if me.rank == SIZE {
            me.wait(if comes_first { "lost" } else { "rejoining" }).await;
            let join = tagwire::init();
            me.post("restarted", "");
            join.await.unwrap()
        } else {
            let old = tagwire::init().await.unwrap();
            me.meet_without(SIZE).await;
            if me.rank == victim {
                me.die();
            }
            assert_fails(old.recv(victim, 0).await, ErrorKind::PeerLost, &[]);
            me.post("lost", "");
            me.wait(if comes_first { "restarted" } else { "lost" }).await;
            let mut rejoin = Box::pin(old.rejoin());
            if !comes_first && me.rank == 1 {
                assert_stays_pending(&mut rejoin).await;
                me.post("rejoining", "");
            }
            rejoin.await.unwrap()
        };
        assert_eq!(world.rank(), if me.rank == SIZE { victim } else { me.rank });
        assert_whole(&world, 1).await;
        let again = world.rejoin().await.unwrap();
        assert_whole(&again, 2).await;
        tokio::try_join!(world.close(), again.close()).unwrap();
    });
}

fn restarted_root_gets_its_old_number(variant: Variant) {
    restart(job("TAGWIRE_RANK", &[0]).variant(variant), 0, false);
}
over_transports!(restarted_root_gets_its_old_number);

#[test]
fn restarted_pod_may_come_before_or_after_the_survivors() {
    for (victim, comes_first) in [(0, true), (2, true), (2, false)] {
        restart(job("JOB_COMPLETION_INDEX", &[victim]), victim, comes_first);
    }
}

#[test]
fn rejoin_outlasts_the_death_of_a_survivor_and_of_a_restarted_process() {
    let job = job("TAGWIRE_RANK", &[2, 2, 0]);
    [0, 2, 3].into_iter().fold(job, |job, at| job.rank(at, Process::is_killed)).run(async |me| {
        let world = match me.rank {
            0..SIZE => {
                let old = tagwire::init().await.unwrap();
                me.post(&format!("joined-{}", me.rank), "");
                if me.rank == 2 {
                    (0..2).for_each(|rank| _ = me.wait_blocking(&format!("joined-{rank}")));
                    me.die();
                }
                let mut rejoin = Box::pin(old.rejoin());
                if me.rank == 1 {
                    // The agreement is over, but this rank holds the others up until the first restart has died.
                    me.wait("restart died").await;
                    rejoin.await.unwrap()
                } else {
                    assert_stays_pending(&mut rejoin).await;
                    me.post("rejoining", "");
                    tokio::select! { joined = &mut rejoin => panic!("{joined:?}"), _ = me.wait("restart died") => {} }
                    assert_stays_pending(&mut rejoin).await;
                    me.post("root died", "");
                    me.die()
                }
            }
            3 => {
                me.wait("rejoining").await;
                let mut join = Box::pin(tagwire::init());
                assert_stays_pending(&mut join).await;
                me.post("restart died", "");
                me.die()
            }
            _ => {
                me.wait("root died").await;
                // Until its end the old process holds the root's address.
                let root = me.wait("pid-0").await;
                await_state(&root, "ZX");
                tagwire::init().await.unwrap()
            }
        };
        assert_whole(&world, 1).await;
        world.close().await.unwrap();
    });
}

#[test]
fn rejoin_without_a_restart_times_out_and_names_the_rank_and_shrink_still_works() {
    job("TAGWIRE_RANK", &[]).rank(2, Process::is_killed).run(async |me| {
        me.meet().await;
        let builder = tagwire::Worker::builder().join_timeout(std::time::Duration::from_secs(3));
        let world = builder.build().unwrap().join_job().await.unwrap();
        me.meet().await;
        if me.rank == 2 {
            me.die();
        }
        assert_fails(world.rejoin().await, ErrorKind::TimedOut, &["rank 2", "TAGWIRE_JOIN_TIMEOUT"]);
        let shrunk = world.shrink().await.unwrap();
        assert_fails(shrunk.rejoin().await, ErrorKind::InvalidInput, &["the job's own group"]);
        assert_eq!(shrunk.all_reduce(vec![1], Op::Sum).await.unwrap(), [2]);
        tokio::try_join!(world.close(), shrunk.close()).unwrap();
    });
}

#[tokio::test]
async fn job_that_no_restarted_process_could_find_says_so_at_once() {
    let alone = local_job(1).await.unwrap().remove(0).rejoin().await.unwrap();
    assert_eq!((alone.size(), alone.generation()), (1, 1));
    let world = local_job(2).await.unwrap().remove(0);
    assert_fails(world.rejoin().await, ErrorKind::Unavailable, &["rank 1", "shrink", "--respawn"]);
}
