//! What connections cost while they are idle, and after they have gone.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, stream};
use tagwire::Peer;
use tokio::time::sleep;

use crate::Run;
use crate::echo::{Stack, runtime};
use crate::process::{Server, Usage};

/// Long enough for a worker to give back what it no longer needs.
const SETTLING: Duration = Duration::from_secs(1);
const SIDES: [&str; 2] = ["client", "server"];
const CHURN_AT_ONCE: usize = 16;
/// A slow machine makes fewer connections, rather than taking longer.
const LONGEST_CHURN: Duration = Duration::from_secs(100);

fn usage(server: &Server) -> [Usage; 2] {
    [std::process::id(), server.id()].map(Usage::of)
}

async fn echo(peer: &Peer, message: &Bytes) {
    peer.send(0, message.clone()).await.unwrap();
    assert!(peer.recv(0).await.unwrap().into_payload() == message, "the echo differs");
}

/// Round trips a second.
async fn rate(peer: &Peer, time: Duration) -> f64 {
    let peer = peer.clone();
    let flat_out = async move {
        let (message, start, mut rounds) = (Bytes::from_static(&[0; 64]), Instant::now(), 0);
        while start.elapsed() < time {
            echo(&peer, &message).await;
            rounds += 1;
        }
        f64::from(rounds) / start.elapsed().as_secs_f64()
    };
    tokio::spawn(flat_out).await.unwrap()
}

pub(crate) fn idle(run: &mut Run) {
    let count = if run.short { 100 } else { 1000 };
    println!("{count} idle connections, each of which has carried 1 MiB both ways");
    for stack in Stack::OURS {
        let (crowded, lonely) = (Server::start(stack, run.threads), Server::start(stack, run.threads));
        runtime(run.threads).block_on(async {
            let (worker, message) = (stack.worker(), Bytes::from(vec![1; 1 << 20]));
            let busy = worker.connect(crowded.address).await.unwrap();
            let alone = stack.worker().connect(lonely.address).await.unwrap();
            let before = usage(&crowded);
            let mut waiting = Vec::new();
            for _ in 0..count {
                let peer = worker.connect(crowded.address).await.unwrap();
                echo(&peer, &message).await;
                waiting.push(tokio::spawn(peer.recv(0)));
            }
            sleep(SETTLING).await;
            let (settled, time) = (usage(&crowded), run.time(Duration::from_secs(2)));
            sleep(time).await;
            for (side, after) in usage(&crowded).iter().enumerate() {
                let name = format!("{}, {}", stack.name(), SIDES[side]);
                let percent = after.cpu.saturating_sub(settled[side].cpu).div_duration_f64(time) * 100.0;
                println!("{name}: {percent:8.2} % of a core         {}", run.goal("under 1", percent < 1.0));
                let each = (after.resident_kib - before[side].resident_kib) / f64::from(count);
                println!("{name}: {each:8.2} KiB resident each   {}", run.goal("under 64", each < 64.0));
            }
            // In turns, since the machine's speed drifts.
            let (mut losses, time) = (Vec::new(), run.time(Duration::from_millis(100)));
            for _ in 0..9 {
                losses.push(100.0 - 100.0 * rate(&busy, time).await / rate(&alone, time).await);
            }
            let loss = *losses.select_nth_unstable_by(4, f64::total_cmp).1;
            println!("{}: a busy one is {loss:.1} % slower     {}", stack.name(), run.goal("under 20", loss < 20.0));
            assert!(waiting.iter().all(|receive| !receive.is_finished()), "an idle connection ended");
        });
    }
}

pub(crate) fn churn(run: &mut Run) {
    let wanted = if run.short { 1000 } else { 100_000 };
    println!("growth over connections that come and go, after {} to warm up", wanted / 50);
    for stack in Stack::OURS {
        let server = Server::start(stack, run.threads);
        runtime(run.threads).block_on(async {
            let worker = stack.worker();
            let visit = async |number: usize| {
                let peer = worker.connect(server.address).await.unwrap();
                echo(&peer, &Bytes::from_static(b"hello")).await;
                // The others are only dropped.
                if number.is_multiple_of(2) {
                    peer.close().await.unwrap();
                }
            };
            let visits = async |count| {
                let numbers = stream::iter(0..count).take_until(sleep(LONGEST_CHURN));
                let made = numbers.map(visit).buffer_unordered(CHURN_AT_ONCE).count().await;
                sleep(SETTLING).await;
                made
            };
            visits(wanted / 50).await;
            let (before, start) = (usage(&server), Instant::now());
            let (made, time) = (visits(wanted).await, start.elapsed() - SETTLING);
            println!(
                "{}: {made} connections in {time:.1?}   {}",
                stack.name(),
                run.goal(&wanted.to_string(), made == wanted)
            );
            for (side, after) in usage(&server).iter().enumerate() {
                let kib = after.resident_kib - before[side].resident_kib;
                let descriptors = after.descriptors as isize - before[side].descriptors as isize;
                // The allocator keeps some pages; a leak of 11 bytes for each connection would show.
                let goal = run.goal("under 1024 KiB, and no descriptor", kib < 1024.0 && descriptors <= 0);
                println!("{}, {}: {kib:+6.0} KiB, {descriptors:+} descriptors   {goal}", stack.name(), SIDES[side]);
            }
        });
    }
}
