//! Ranks that call one another.

use futures::{StreamExt, future::try_join_all};
use tagwire::{ErrorKind, TagFilter};

use crate::harness::*;

fn every_rank_calls_every_rank_and_itself(variant: Variant) {
    Job::new(3).variant(variant).run_world(async |me, world| {
        let (rank, mut requests) = (me.rank, world.requests(TagFilter::ANY));
        let server = tokio::spawn(async move {
            for _ in 0..6 {
                let request = requests.next().await.unwrap().unwrap();
                let (source, len) = (request.source(), request.method() as usize);
                assert_pattern(request.payload(), source, len);
                request.reply(pattern(10 * source + rank, len)).await.unwrap();
            }
        });
        for len in [8, MIB] {
            let replies = try_join_all((0..3).map(|to| world.call(to, len as u64, pattern(rank, len)))).await.unwrap();
            replies.iter().enumerate().for_each(|(to, reply)| assert_pattern(reply, 10 * rank + to, len));
        }
        assert_fails(world.call(3, 0, "").await, ErrorKind::InvalidInput, &["rank 3"]);
        server.await.unwrap();
    });
}
over_transports!(every_rank_calls_every_rank_and_itself);

#[test]
fn departures_fail_their_calls_but_do_not_end_the_requests() {
    Job::new(3).rank(1, Process::is_killed).run(async |me| {
        let world = tagwire::init().await.unwrap();
        let mut requests = world.requests(0);
        if me.rank > 0 {
            let request = requests.next().await.unwrap().unwrap();
            if me.rank == 1 {
                me.die();
            }
            drop(request);
            return world.close().await.unwrap();
        }
        assert_eq!(assert_fails(world.call(1, 0, "").await, ErrorKind::PeerLost, &[]).rank(), Some(1));
        assert_fails(world.call(2, 0, "").await, ErrorKind::Unavailable, &[]);
        assert_fails(world.call(2, 1, "").await, ErrorKind::Closed, &["rank 2"]);
        assert_stays_pending(&mut requests.next()).await;
        let call = world.call(0, 0, "");
        requests.next().await.unwrap().unwrap().reply("still here").await.unwrap();
        assert_eq!(call.await.unwrap(), "still here");
        world.close().await.unwrap();
    });
}
