//! A network that refuses or resets a connection makes no rank pass for closed, and cuts no other pair.

use std::{fs, os::fd::RawFd, process::Command, time::Duration};

use futures::future::join_all;
use tagwire::{ErrorKind, Group, Result, Source};

use crate::clusters::hosts::Hosts;
use crate::harness::*;

#[track_caller]
fn assert_works_or_blames<T>(result: Result<T>, rank: usize) -> bool {
    let Err(error) = result else { return true };
    assert_ne!(error.kind(), ErrorKind::Closed, "{error}");
    assert_eq!(error.rank(), Some(rank), "{error}");
    false
}

#[test]
fn rank_behind_a_firewall_that_rejects_is_never_taken_for_closed() {
    // Three apart, so that joining does not connect them.
    const CALLER: usize = 1;
    const SHIELDED: usize = 4;
    if in_parent(|| have_program("nft", "nftables")) == Some(false) {
        return;
    }
    for verdict in ["reject with tcp reset", "reject"] {
        let Some(hosts) = Hosts::new(8) else { return };
        hosts.job(8, 1).env("TAGWIRE_PEER_TIMEOUT", "2s").run(async |me| {
            if me.rank == SHIELDED {
                let rule = format!("ip saddr 10.9.0.{} tcp flags & (syn | ack) == syn {verdict}", CALLER + 1);
                let table = format!("table ip shield {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}");
                assert!(Command::new("nft").arg(table).status().unwrap().success());
            }
            let world = tagwire::init().await.unwrap();
            me.meet().await;
            match me.rank {
                CALLER => {
                    // With all others gone, a receive from any source has only the shielded rank to wait for.
                    let any = tokio::spawn(world.recv(Source::Any, 1));
                    assert_works_or_blames(
                        eventually("the send ends", world.send_sync(SHIELDED, 0, "")).await,
                        SHIELDED,
                    );
                    me.post("tried", "");
                    assert_works_or_blames(eventually("the receive ends", any).await.unwrap(), SHIELDED);
                    me.post("done", "");
                }
                SHIELDED => {
                    let _receive = world.recv(CALLER, 0);
                    me.wait("tried").await;
                    assert_works_or_blames(eventually("the answer ends", world.send(CALLER, 1, "")).await, CALLER);
                    me.wait("done").await;
                }
                _ => world.close().await.unwrap(),
            }
            me.meet().await;
        });
    }
}

/// Resets the newest of this process's TCP connections, as a router that has lost its state would.
fn reset_one_connection() {
    let is_connected = |descriptor: &RawFd| {
        let mut address = libc::sockaddr { sa_family: 0, sa_data: [0; 14] };
        let mut length = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the call writes at most `length` bytes to `address`.
        let found = unsafe { libc::getpeername(*descriptor, &mut address, &mut length) } == 0;
        found && [libc::AF_INET, libc::AF_INET6].contains(&address.sa_family.into())
    };
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let socket = descriptors.map(|name| name.to_str().unwrap().parse().unwrap()).filter(is_connected).max().unwrap();
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the call only reads `nowhere`. It aborts the connection, and leaves the descriptor open for its owner.
    assert_eq!(unsafe { libc::connect(socket, &nowhere, size_of_val(&nowhere) as libc::socklen_t) }, 0);
}

/// Exchanges a message with every other rank, and returns those with which that failed.
async fn unreachable_ranks(world: &Group, tag: u64) -> Vec<usize> {
    let exchange = async |rank| {
        let (sent, received) = tokio::join!(world.send(rank, tag, ""), world.recv(rank, tag));
        (!(assert_works_or_blames(sent, rank) & assert_works_or_blames(received, rank))).then_some(rank)
    };
    let exchanges = join_all((0..world.size()).filter(|&rank| rank != world.rank()).map(exchange));
    eventually("every exchange works or fails", exchanges).await.into_iter().flatten().collect()
}

#[test]
fn after_one_reset_every_pair_works_or_fails_at_both_ends() {
    const RESETS: usize = 5;
    for all_connected in [false, true] {
        Job::new(8).variant(Variant::EPOLL).run(async |me| {
            let world = tagwire::init().await.unwrap();
            if all_connected {
                assert!(unreachable_ranks(&world, 0).await.is_empty());
            }
            // Lets connections that only served to set others up go away.
            tokio::time::sleep(Duration::from_millis(200)).await;
            me.meet().await;
            if me.rank == RESETS {
                reset_one_connection();
            }
            me.meet().await;
            // While word of the reset spreads, the two ends of a pair may still differ.
            unreachable_ranks(&world, 1).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
            me.meet().await;
            let cut = unreachable_ranks(&world, 2).await;
            cut.iter().for_each(|rank| me.post(&format!("cut-{}-{rank}", me.rank), ""));
            me.meet().await;

            let pairs = (0..me.size).flat_map(|one| (0..me.size).map(move |other| (one, other)));
            let cut: Vec<_> = pairs.filter(|(one, other)| me.peek(&format!("cut-{one}-{other}")).is_some()).collect();
            assert!(cut.iter().all(|&(one, other)| cut.contains(&(other, one))), "cut at one end only: {cut:?}");
            let explains =
                |far| cut.iter().all(|&(one, other)| [one, other].iter().any(|end| [RESETS, far].contains(end)));
            assert!((0..me.size).any(explains), "ranks that kept all their connections are cut: {cut:?}");
        });
    }
}
