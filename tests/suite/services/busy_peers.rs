//! So many connections are busy at once that, on a quiet machine, they come and go among the multishot receives.

use futures::future::join_all;
use tagwire::{ErrorKind, Peer, Result, Worker};

use crate::harness::*;

const PEERS: usize = 40;

variant_tests!(short_and_long_messages_keep_their_order_and_a_death_reaches_every_peer:
    uring = Variant::URING,
    tls = Variant::TLS,
);

fn short_and_long_messages_keep_their_order_and_a_death_reaches_every_peer(variant: Variant) {
    let job = Job::new(2).variant(variant).each(|p| p.unset("TAGWIRE_IO")).env("TAGWIRE_SPIN", "always");
    job.env("TAGWIRE_PEER_TIMEOUT", "10h").rank(1, Process::is_killed).run(async |me| {
        let (worker, mut peers) = (Worker::new().unwrap(), Vec::new());
        if me.rank == 1 {
            let address = me.wait("address").await;
            for _ in 0..PEERS {
                peers.push(worker.connect(&address).await.unwrap());
            }
            join_all(peers.iter().enumerate().map(ask)).await;
            me.die();
        }
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        me.post("address", listener.local_addr());
        for _ in 0..PEERS {
            peers.push(listener.accept().await.unwrap());
        }
        for end in join_all(peers.iter().map(echo)).await {
            assert_fails(end, ErrorKind::PeerLost, &[]);
        }
    });
}

async fn ask((index, peer): (usize, &Peer)) {
    for round in 0..300 {
        let len = if (round + 3 * index) % 120 == 0 { 3000 * (index + 1) } else { 20 };
        peer.send(0, pattern(round, len)).await.unwrap();
        assert_pattern(&peer.recv(0).await.unwrap(), round, len);
    }
}

async fn echo(peer: &Peer) -> Result<()> {
    loop {
        peer.send(0, peer.recv(0).await?.into_payload()).await?;
    }
}
