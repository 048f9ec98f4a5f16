//! Jobs on one machine that are described by `TAGWIRE_RANK`, `TAGWIRE_SIZE` and `TAGWIRE_ROOT`.

use std::{env, time::Duration};

use rustix::process::Signal;
use tagwire::{ErrorKind, Transport, Worker};
use tokio::time::sleep;

use super::{greet_all, live_a_whole_job, open_sockets, own_listeners};
use crate::harness::{Job, Process, assert_fails, have_root, reserve_port};

/// Ample time for another rank to get as far as it can. On a slow machine this can only miss a fault.
const A_WHILE: Duration = Duration::from_millis(150);

fn without_secret(process: Process) -> Process {
    process.unset("TAGWIRE_SECRET")
}

#[test]
fn ranks_start_in_any_order() {
    for last in [0, 2] {
        Job::new(3).run(async |me| {
            if me.rank == last {
                sleep(A_WHILE).await;
            }
            live_a_whole_job().await;
        });
    }
}

#[test]
fn job_on_one_machine_needs_no_secret_and_listens_on_loopback_only() {
    let everywhere = async |_| {
        // With a secret, rank 0 takes this address at its word while the ranks meet.
        let root = env::var("TAGWIRE_ROOT").unwrap().replace("127.0.0.1", "0.0.0.0");
        let world = Worker::builder().root(root).build().unwrap().join_job().await.unwrap();
        let listeners = own_listeners();
        assert!(listeners.len() == 1 && listeners[0].0.is_loopback(), "{listeners:?}");
        greet_all(&world).await;
        world.close().await.unwrap();
    };
    Job::new(3).each(without_secret).run(everywhere);
    Job::new(3).run(everywhere);
}

#[test]
fn another_user_gets_in_only_with_the_secret_and_then_over_tcp() {
    if !have_root() {
        return;
    }
    let two_users = || Job::new(2).rank(1, Process::unprivileged);
    two_users().each(without_secret).run(async |me| {
        let join = tagwire::init();
        match me.rank {
            0 => tokio::select! { joined = join => panic!("{joined:?}"), _ = me.wait("refused") => {} },
            _ => {
                me.post("refused", assert_fails(join.await, ErrorKind::Denied, &["different users", "TAGWIRE_SECRET"]))
            }
        }
    });
    two_users().env("TAGWIRE_TRANSPORTS", "shm,tcp").run(async |me| {
        let world = tagwire::init().await.unwrap();
        greet_all(&world).await;
        assert_eq!(world.transport(1 - me.rank), Some(Transport::Tcp));
        world.close().await.unwrap();
    });
}

#[test]
fn ranks_that_never_turn_up_are_listed_to_all_the_others() {
    for impatient in [0, 1] {
        let job = Job::new(2).env("TAGWIRE_SIZE", "6");
        job.rank(impatient, |process| process.env("TAGWIRE_JOIN_TIMEOUT", "700ms")).run(async |me| {
            me.meet().await;
            let words = ["ranks 2-5 never turned up", "TAGWIRE_JOIN_TIMEOUT"];
            assert_eq!(assert_fails(tagwire::init().await, ErrorKind::TimedOut, &words).rank(), Some(2));
        });
    }
}

#[test]
fn rank_0_that_never_turns_up_is_named_with_its_address() {
    Job::new(1).env("TAGWIRE_RANK", "1").env("TAGWIRE_SIZE", "2").env("TAGWIRE_JOIN_TIMEOUT", "100ms").run(
        async |_| {
            let words = ["rank 0 never turned up", &env::var("TAGWIRE_ROOT").unwrap()];
            assert_eq!(assert_fails(tagwire::init().await, ErrorKind::TimedOut, &words).rank(), Some(0));
        },
    );
}

#[test]
fn two_processes_with_one_rank_fail_the_job_and_say_so() {
    Job::new(3).rank(2, |process| process.env("TAGWIRE_RANK", "1")).run(async |me| {
        me.meet().await;
        assert_fails(tagwire::init().await, ErrorKind::Config, &["two processes claim rank 1"]);
    });
    Job::new(2).env("TAGWIRE_RANK", "0").run(async |me| {
        tokio::select! {
            joined = tagwire::init() => me.post("second", assert_fails(joined, ErrorKind::Config, &["are rank 0"])),
            _ = me.wait("second") => {}
        }
    });
}

#[test]
fn different_job_sizes_fail_the_job_and_are_both_named() {
    Job::new(2).rank(1, |process| process.env("TAGWIRE_SIZE", "5")).run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::Config, &["rank 1", "size of 5", "rank 0 with 2"]);
    });
}

#[test]
fn ranks_with_different_settings_agree_pair_by_pair() {
    let job = Job::new(3).rank(1, |process| process.env("TAGWIRE_MAX_MESSAGE_SIZE", "1k").env("TAGWIRE_IO", "epoll"));
    job.rank(2, |process| process.env("TAGWIRE_TRANSPORTS", "tcp").env("TAGWIRE_EAGER_LIMIT", "0")).run(async |me| {
        let world = tagwire::init().await.unwrap();
        greet_all(&world).await;
        if me.rank == 0 {
            assert_eq!([1, 2].map(|rank| world.transport(rank)), [Some(Transport::Shm), Some(Transport::Tcp)]);
            assert_fails(world.send(1, 0, vec![0u8; 1025]).await, ErrorKind::TooLarge, &[]);
        }
        me.meet().await;
        world.close().await.unwrap();
    });
}

#[test]
fn pair_with_no_transport_in_common_fails_every_rank_with_the_reasons() {
    let only = |transport| move |process: Process| process.env("TAGWIRE_TRANSPORTS", transport);
    Job::new(3).rank(1, only("shm")).rank(2, only("tcp")).run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::Unavailable, &["add shm", "add tcp", "verbs ("]);
    });
}

#[test]
fn rank_that_dies_or_gives_up_while_waiting_fails_the_others_at_once() {
    for (victim, dies) in [(0, true), (1, true), (0, false), (1, false)] {
        let job = Job::new(3).env("TAGWIRE_SIZE", "4");
        job.rank(victim, |process| if dies { process.is_killed() } else { process }).run(async |me| {
            let before = open_sockets();
            let join = Worker::new().unwrap().join_job();
            // Rank 0 has a connection for each rank that has arrived, and a listener.
            while me.rank == 0 && open_sockets() < before + 3 {
                sleep(Duration::from_millis(2)).await;
            }
            me.meet().await;
            if me.rank != victim {
                let error = assert_fails(join.await, ErrorKind::PeerLost, &["while the job was starting"]);
                return assert_eq!(error.rank(), Some(victim));
            }
            sleep(A_WHILE).await;
            if dies {
                me.die();
            }
        });
    }
}

#[test]
fn rank_that_is_stopped_at_first_contact_is_waited_for() {
    // Of six ranks, only those three apart have no connection from the start.
    Job::new(6).env("TAGWIRE_PEER_TIMEOUT", "1s").run(async |me| {
        let world = tagwire::init().await.unwrap();
        me.meet().await;
        if me.rank == 0 {
            assert_eq!(world.transport(3), None);
            me.stop(3);
            let send = world.send(3, 0, "wake up");
            sleep(Duration::from_millis(1500)).await;
            me.signal(3, Signal::CONT);
            send.await.unwrap();
        } else if me.rank == 3 {
            assert_eq!(world.recv(tagwire::Source::Any, 0).await.unwrap().into_payload(), "wake up");
        }
        me.meet().await;
        world.close().await.unwrap();
    });
}

#[test]
fn rank_that_computes_still_answers_a_first_contact() {
    Job::new(6).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank == 0 {
            me.post("sent", world.send(3, 0, "hello").await.is_ok());
        } else if me.rank == 3 {
            assert_eq!(me.wait_blocking("sent"), "true");
            world.recv(0, 0).await.unwrap();
        }
        me.meet().await;
        world.close().await.unwrap();
    });
}

#[test]
fn each_worker_joins_once_and_gets_a_group_of_its_own() {
    Job::new(3).run(async |_| {
        let mut worlds = Vec::new();
        for _ in 0..4 {
            worlds.push(tagwire::init().await.unwrap());
        }
        assert_fails(worlds[0].worker().join_job().await, ErrorKind::InvalidInput, &["already"]);
        for world in worlds {
            greet_all(&world).await;
            world.close().await.unwrap();
        }
    });
}

#[test]
fn root_or_interface_that_this_machine_lacks_is_named() {
    Job::new(1).env("TAGWIRE_SIZE", "2").run(async |_| {
        let join = async |builder: tagwire::Builder| builder.build().unwrap().join_job().await;
        // Rank 0 only tries to bind this address; nothing is sent to it.
        let foreign = format!("203.0.113.1:{}", reserve_port().1.port());
        assert_fails(join(Worker::builder().root(&foreign)).await, ErrorKind::Config, &[&foreign, "TAGWIRE_ROOT"]);
        let words = ["TAGWIRE_INTERFACES=nothing9", "lo 127.0.0.1"];
        assert_fails(join(Worker::builder().interfaces("nothing9")).await, ErrorKind::Config, &words);
    });
}
