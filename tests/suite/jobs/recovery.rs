//! `revoke`, `agree` and `shrink` between real processes. The simulator tries the orders of events.

use futures::{StreamExt, TryStreamExt};
use tagwire::{ErrorKind, Op, Source};

use crate::harness::*;

fn revoke_fails_all_that_waits_and_follows_but_no_other_group(variant: Variant) {
    Job::new(3).variant(variant).run_world(async |me, world| {
        let group = world.duplicate().await.unwrap();
        group.set_name("solvers");
        let (next, (sender, receiver)) = ((me.rank + 1) % 3, group.shuffle());
        let (receive, send, call) =
            (group.recv(Source::Any, 1), group.send_sync(next, 2, pattern(0, MIB)), group.call(next, 0, ""));
        let barrier = (me.rank > 0).then(|| group.barrier());
        let mut requests = group.requests(1);
        me.meet().await;
        if me.rank == 0 {
            group.revoke();
        }
        let revoked = |result| _ = assert_fails::<()>(result, ErrorKind::Revoked, &["rank 0", "solvers"]);
        revoked(receive.await.map(drop));
        revoked(send.await);
        revoked(call.await.map(drop));
        revoked(requests.next().await.unwrap().map(drop));
        revoked(receiver.try_collect::<Vec<_>>().await.map(drop));
        revoked(barrier.unwrap_or_else(|| group.barrier()).await);
        revoked(sender.send(next, "").await);
        revoked(group.send(me.rank, 0, "").await);
        revoked(group.split(0, 0).await.map(drop));

        assert_eq!(world.all_reduce(vec![1], Op::Sum).await.unwrap(), [3]);
        assert!(
            group.lost().is_empty() && group.agree(true).await.unwrap() && !group.agree(me.rank != 1).await.unwrap()
        );
        let again = group.shrink().await.unwrap();
        assert_eq!(again.all_reduce(vec![1], Op::Sum).await.unwrap(), [3]);
        tokio::try_join!(group.close(), again.close()).unwrap();
    });
}

fn survivors_shrink_twice_though_the_root_dies(variant: Variant) {
    Job::new(5).variant(variant).rank(0, Process::is_killed).rank(3, Process::is_killed).run(async |me| {
        let (mut world, mut members) = (tagwire::init().await.unwrap(), vec![0, 1, 2, 3, 4]);
        for victim in [0, 3] {
            me.meet_without(0).await;
            if me.rank == victim {
                me.die();
            }
            // The ranks have come differently far.
            let _unfinished: Vec<_> = (0..me.rank).map(|_| world.barrier()).collect();
            let shrunk = world.shrink().await.unwrap();
            assert_eq!(world.lost(), [members.iter().position(|&it| it == victim).unwrap()]);
            members.retain(|&it| it != victim);
            assert_eq!(shrunk.all_gather_flat(vec![me.rank]).await.unwrap().0, members);
            std::mem::replace(&mut world, shrunk).close().await.unwrap();
        }
        assert_eq!(world.generation(), 0);
        world.close().await.unwrap();
    });
}
over_transports!(
    revoke_fails_all_that_waits_and_follows_but_no_other_group,
    survivors_shrink_twice_though_the_root_dies
);

#[test]
fn rank_that_closes_without_calling_is_no_survivor_and_not_lost() {
    Job::new(3).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank > 0 {
            let shrunk = world.shrink().await.unwrap();
            assert_eq!((shrunk.rank(), shrunk.size(), world.lost()), (me.rank - 1, 2, vec![]));
            shrunk.close().await.unwrap();
        }
        world.close().await.unwrap();
    });
}

#[test]
fn different_agreements_are_named_on_every_rank() {
    Job::new(3).run_world(async |me, world| {
        let result = if me.rank == 2 { world.shrink().await.map(drop) } else { world.agree(true).await.map(drop) };
        assert_fails(result, ErrorKind::Mismatch, &["agree and shrink"]);
        assert!(world.agree(true).await.unwrap());
    });
}
