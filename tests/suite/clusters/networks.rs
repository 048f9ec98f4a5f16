//! Jobs over several hosts, and in containers.

use std::{sync::Arc, time::Duration};

use tagwire::{Bytes, ErrorKind, Group, Source, Transport, Worker};
use tokio::time::sleep;

use super::{
    greet_all,
    hosts::{Hosts, set_names, silence},
    live_a_whole_job, own_listeners,
};
use crate::harness::{Job, MIB, Process, assert_fails, assert_pattern, have_root, pattern, until};

/// Asserts shared memory to the ranks of the same host, each of which has `each`, and TCP to all others.
async fn assert_best_transports(world: Group, each: usize) {
    greet_all(&world).await;
    for other in (0..world.size()).filter(|&other| other != world.rank()) {
        let best = if other / each == world.rank() / each { Transport::Shm } else { Transport::Tcp };
        assert_eq!(world.transport(other), Some(best), "to rank {other}");
    }
    world.close().await.unwrap();
}

#[test]
fn ranks_share_memory_within_a_host_and_use_tcp_between_hosts() {
    let Some(hosts) = Hosts::new(4) else { return };
    hosts.job(4, 2).run(async |_| assert_best_transports(tagwire::init().await.unwrap(), 2).await);
}

/// The kernel sends such a message from where it lies, unless its sender may lock no memory.
#[test]
fn long_message_to_another_host_arrives_unchanged_and_its_memory_is_freed() {
    /// Spoils its bytes when it is dropped, as reusing their memory would.
    struct Spoiling(Vec<u8>, Arc<()>);
    impl AsRef<[u8]> for Spoiling {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Spoiling {
        fn drop(&mut self) {
            self.0.fill(0);
            std::hint::black_box((&self.0, &self.1));
        }
    }

    let Some(hosts) = Hosts::new(3) else { return };
    let without_locking = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=0"];
    hosts.job(3, 1).rank(2, |process| process.prefix(without_locking)).run(async |me| {
        let (world, owners) = (tagwire::init().await.unwrap(), Arc::new(()));
        for seed in 0..3 {
            let payload = Bytes::from_owner(Spoiling(pattern(seed, 9 * MIB + 1), owners.clone()));
            let (sent, received) = tokio::join!(world.send((me.rank + 1) % 3, 0, payload), world.recv(Source::Any, 0));
            sent.unwrap();
            assert_pattern(&received.unwrap(), seed, 9 * MIB + 1);
        }
        until(|| Arc::strong_count(&owners) == 1).await;
        world.close().await.unwrap();
    });
}

#[test]
fn containers_share_memory_if_they_share_a_network() {
    if !have_root() || Hosts::unwired(0).is_none() {
        return;
    }
    let script = "mount -t tmpfs -o size=4k none /dev/shm && exec \"$@\"";
    let contained = |process: Process| {
        process.prefix("unshare --pid --mount-proc --ipc --uts --kill-child sh -c".split(' ').chain([script, "sh"]))
    };
    Job::new(3).each(contained).run(async |_| assert_best_transports(tagwire::init().await.unwrap(), 3).await);
}

#[test]
fn addresses_that_lead_nowhere_or_to_the_wrong_host_are_passed_over() {
    let Some(hosts) = Hosts::unwired(3) else { return };
    for host in 0..3 {
        // The same bridge on every host, and ahead of the real interface a network on which packets vanish.
        let dead_end = |name, address| format!("link add {name} up type bridge\naddress add {address} dev {name}");
        hosts.ip(host, &dead_end("docker0", "172.17.0.1/16".to_owned()));
        hosts.ip(host, &dead_end("same0", "10.7.0.1/24".to_owned()));
        hosts.ip(host, "link add ib0 up type veth peer ib1\nlink set ib1 up");
        hosts.ip(host, &format!("address add 10.8.0.{}/24 dev ib0", host + 1));
    }
    hosts.wire("eth0", |host| format!("10.9.0.{}/24", host + 1));
    hosts.job(3, 2).run(async |_| assert_best_transports(tagwire::init().await.unwrap(), 2).await);
}

#[test]
fn hosts_with_only_ipv6_need_no_settings() {
    let Some(hosts) = Hosts::unwired(2) else { return };
    hosts.wire("eth0", |host| format!("fd00:9::{}/64", host + 1));
    (0..2).for_each(|host| hosts.ip(host, "address delete 127.0.0.1/8 dev lo"));
    for (count, root) in [(2, "[fd00:9::1]:7000"), (1, "localhost:7000")] {
        let job = hosts.job(count, 2).env("TAGWIRE_ROOT", root);
        job.run(async |_| assert_best_transports(tagwire::init().await.unwrap(), 2).await);
    }
}

#[test]
fn root_is_found_although_its_name_resolves_badly() {
    let Some(hosts) = Hosts::new(2) else { return };
    // To loopback on its own machine, as Debian has it; elsewhere first to an address that nobody has.
    let hosts = hosts.with_names("127.0.1.1 head").with_names("10.9.0.99 head\n10.9.0.1 head");
    hosts.job(2, 2).env("TAGWIRE_ROOT", "head:7000").env("RESOLV_MULTI", "on").run(async |_| live_a_whole_job().await);
}

#[test]
fn kubernetes_indexed_job_waits_for_rank_0s_name() {
    let Some(hosts) = Hosts::new(3) else { return };
    let hosts = hosts.with_names("").with_names("").with_names("");
    let job = (0..3).fold(hosts.job(3, 1).env("TAGWIRE_ROOT", "train-0.train:7000"), |job, index| {
        job.rank(index, |pod| pod.unset("TAGWIRE_RANK").env("JOB_COMPLETION_INDEX", index.to_string()))
    });
    job.run(async |me| {
        let join = Worker::new().unwrap().join_job();
        sleep(Duration::from_millis(200)).await;
        set_names("10.9.0.1 train-0.train");
        let world = join.await.unwrap();
        assert_eq!((world.rank(), world.size()), (me.rank, 3));
        assert_best_transports(world, 1).await;
    });
}

#[test]
fn interfaces_setting_decides_where_ranks_listen_and_connect() {
    let Some(hosts) = Hosts::new(2) else { return };
    hosts.wire("eth1", |host| format!("10.1.0.{}/24", host + 1));
    for choice in ["eth1", "10.1.0.0/16", "^eth0"] {
        hosts.job(2, 1).env("TAGWIRE_INTERFACES", choice).run(async |me| {
            let world = tagwire::init().await.unwrap();
            let listening: Vec<_> = own_listeners().iter().map(|(ip, _)| ip.to_string()).collect();
            assert_eq!(listening, [format!("10.1.0.{}", me.rank + 1)]);
            assert_best_transports(world, 1).await;
        });
    }
    hosts.job(2, 1).rank(1, |process| process.env("TAGWIRE_INTERFACES", "lo")).run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::Config, &["TAGWIRE_INTERFACES=lo", "eth1 10.1.0.2"]);
    });
}

#[test]
fn job_across_hosts_needs_a_secret_and_the_error_shows_how_to_make_one() {
    let Some(hosts) = Hosts::new(2) else { return };
    let job = hosts.job(2, 1).each(|process| process.unset("TAGWIRE_SECRET"));
    job.rank(0, |process| process.env("TAGWIRE_JOIN_TIMEOUT", "100ms")).run(async |me| {
        let kind = [ErrorKind::TimedOut, ErrorKind::Config][me.rank];
        assert_fails(tagwire::init().await, kind, &["export TAGWIRE_SECRET=$("]);
    });
}

#[test]
fn hosts_that_may_only_share_memory_say_why_they_cannot() {
    let Some(hosts) = Hosts::new(2) else { return };
    hosts.job(2, 1).env("TAGWIRE_TRANSPORTS", "shm").run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::Unavailable, &["different machines", "add tcp"]);
    });
}

#[test]
fn host_that_falls_silent_is_lost_after_the_peer_timeout() {
    let Some(hosts) = Hosts::new(6) else { return };
    hosts.job(6, 1).env("TAGWIRE_PEER_TIMEOUT", "2s").run(async |me| {
        let world = tagwire::init().await.unwrap();
        me.meet().await;
        let start = std::time::Instant::now();
        if me.rank == 3 {
            silence(3);
        }
        me.meet().await;
        let result = match me.rank {
            // With no connection yet, with data in flight, and idle.
            0 => world.send(3, 0, "first contact").await,
            1 => world.send(3, 0, vec![0u8; 32 * MIB]).await,
            2 => world.recv(3, 0).await.map(drop),
            3 => return me.meet().await,
            _ => world.recv(Source::Any, 0).await.map(drop),
        };
        assert_eq!(assert_fails(result, ErrorKind::PeerLost, &[]).rank(), Some(3));
        assert!(start.elapsed() >= Duration::from_secs(1), "lost after only {:?}", start.elapsed());
        me.meet().await;
    });
}

#[test]
fn stopped_rank_on_another_host_is_not_dead_although_our_socket_is_full() {
    let Some(hosts) = Hosts::new(2) else { return };
    hosts.job(2, 1).env("TAGWIRE_PEER_TIMEOUT", "1s").run(async |me| {
        let world = tagwire::init().await.unwrap();
        me.meet().await;
        if me.rank == 0 {
            me.stop(1);
            let sends: Vec<_> = (0..2000).map(|_| world.send(1, 0, pattern(0, 8000))).collect();
            sleep(Duration::from_millis(2500)).await;
            me.resume(1);
            futures::future::try_join_all(sends).await.unwrap();
        } else {
            for _ in 0..2000 {
                assert_pattern(&world.recv(0, 0).await.unwrap(), 0, 8000);
            }
        }
        world.close().await.unwrap();
    });
}
