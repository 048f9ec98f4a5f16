//! Byte streams.

use std::io;
use std::pin::pin;

use futures::future::join_all;
use tagwire::{ByteStream, ErrorKind};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use super::until_nothing_is_left;
use crate::harness::{Job, KIB, MIB, Random, Variant, assert_fails, assert_pattern, assert_stays_pending, pattern};
use crate::harness::{over_transports, over_variants};

over_variants!(many_streams_opened_by_both_ends_carry_their_own_bytes, a_dropped_stream_leaves_nothing_at_either_end);
over_transports!(an_unread_stream_holds_up_its_writer_and_nothing_else);

async fn read_all(stream: &mut (impl AsyncReadExt + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.unwrap();
    bytes
}

fn many_streams_opened_by_both_ends_carry_their_own_bytes(variant: Variant) {
    async fn send_and_check(stream: ByteStream, seed: usize, len: usize) {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let writing = tokio::spawn(async move {
            let (bytes, mut random) = (pattern(seed, len), Random::new(seed));
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                writer.write_all(rest.split_off(..rest.len().min(random.magnitude(18))).unwrap()).await.unwrap();
            }
            writer.shutdown().await.unwrap();
        });
        assert_pattern(&read_all(&mut reader).await, seed, len);
        writing.await.unwrap();
    }
    Job::new(2).variant(variant).run_peers(async |me, peer| {
        let own =
            (0..6).map(|index| send_and_check(peer.open_stream().unwrap(), 10 * me.rank + index, index * 200_001));
        let echoes = (0..6).map(async |_| {
            let (mut reader, mut writer) = tokio::io::split(peer.accept_stream().await.unwrap());
            tokio::io::copy(&mut reader, &mut writer).await.unwrap();
        });
        tokio::join!(join_all(own), join_all(echoes));
        until_nothing_is_left(peer.worker()).await;
        me.meet().await;
    });
}

fn an_unread_stream_holds_up_its_writer_and_nothing_else(variant: Variant) {
    Job::new(2).variant(variant).run_peers(async |me, peer| {
        if me.rank == 0 {
            let (mut slow, mut fast, bytes) =
                (peer.open_stream().unwrap(), peer.open_stream().unwrap(), pattern(1, MIB));
            let mut writing = pin!(slow.write_all(&bytes));
            assert_stays_pending(&mut writing).await;
            fast.write_all(&pattern(2, 2 * MIB)).await.unwrap();
            fast.shutdown().await.unwrap();
            writing.await.unwrap();
        } else {
            let (mut slow, mut fast) = (peer.accept_stream().await.unwrap(), peer.accept_stream().await.unwrap());
            assert_pattern(&read_all(&mut fast).await, 2, 2 * MIB);
            assert!((200 * KIB..300 * KIB).contains(&peer.stats().budget_bytes), "{:?}", peer.stats());
            assert_pattern(&read_all(&mut slow).await, 1, MIB);
        }
        peer.close().await.unwrap();
    });
}

#[test]
fn shutdown_ends_one_direction_only() {
    Job::new(2).env("TAGWIRE_MAX_MESSAGE_SIZE", "4").run_peers(async |me, peer| {
        if me.rank == 0 {
            let mut stream = peer.open_stream().unwrap();
            stream.write_all(b"a question").await.unwrap();
            stream.shutdown().await.unwrap();
            assert_eq!(stream.write(b"more").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
            assert_eq!(stream.lines().next_line().await.unwrap().unwrap(), "an answer");
        } else {
            let abandoned = peer.accept_stream();
            super::until(|| peer.stats().received.messages > 1).await;
            drop(abandoned);
            let mut stream = peer.accept_stream().await.unwrap();
            assert_eq!(read_all(&mut stream).await, b"a question");
            assert_eq!(read_all(&mut stream).await, b"");
            stream.write_all(b"an answer\n").await.unwrap();
        }
        peer.close().await.unwrap();
    });
}

fn a_dropped_stream_leaves_nothing_at_either_end(variant: Variant) {
    Job::new(2).variant(variant).run_peers(async |me, peer| {
        for _ in 0..5 {
            if me.rank == 0 {
                let mut stream = peer.open_stream().unwrap();
                assert_eq!(stream.write_all(&pattern(0, 2 * MIB)).await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
                assert_eq!(read_all(&mut stream).await, b"enough");
            } else {
                let mut stream = peer.accept_stream().await.unwrap();
                stream.read_exact(&mut [0; 100]).await.unwrap();
                stream.write_all(b"enough").await.unwrap();
            }
        }
        // This comes behind all that was sent for the streams.
        tokio::try_join!(peer.send(0, ""), peer.recv(0)).unwrap();
        until_nothing_is_left(peer.worker()).await;
        me.meet().await;
    });
}

#[test]
fn a_stream_cut_short_by_a_death_gives_its_bytes_and_then_an_error() {
    Job::new(2).rank(1, |rank| rank.is_killed()).run_peers(async |me, peer| {
        if me.rank == 1 {
            let mut stream = peer.open_stream().unwrap();
            stream.write_all(b"last words").await.unwrap();
            stream.flush().await.unwrap();
            me.wait("accepted").await;
            me.die();
        }
        let (mut stream, mut bytes) = (peer.accept_stream().await.unwrap(), Vec::new());
        me.post("accepted", "");
        assert_eq!(stream.read_to_end(&mut bytes).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        assert_eq!(bytes, b"last words");
        assert_eq!(stream.write(b"hello?").await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        assert_fails(peer.open_stream(), ErrorKind::PeerLost, &[]);
        assert_fails(peer.accept_stream().await, ErrorKind::PeerLost, &[]);
    });
}
