//! How late a timer fires on a thread that also plays ping-pong as fast as it can.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use crate::echo::Stack;
use crate::process::Server;
use crate::{Run, percentile};

const PERIOD: Duration = Duration::from_millis(1);

/// The median and the 99th percentile, in microseconds.
async fn lateness(time: Duration) -> [f64; 2] {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while start.elapsed() < time {
        let deadline = Instant::now() + PERIOD;
        sleep_until(deadline).await;
        samples.push(deadline.elapsed());
    }
    [50, 99].map(|percent| percentile(&mut samples, percent))
}

pub(crate) fn measure(run: &mut Run) {
    let time = run.time(Duration::from_secs(2));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    println!("lateness of a {PERIOD:?} timer\nbeside                    median µs     p99 µs  round trips");
    let [p50, p99] = runtime().block_on(lateness(time));
    println!("{:24}{p50:11.0}{p99:11.0}", "nothing");
    for (stack, len) in Stack::OURS.into_iter().flat_map(|stack| [(stack, 8), (stack, 4 << 20)]) {
        let server = Server::start(stack, run.threads);
        let ([p50, p99], rounds) = runtime().block_on(async {
            let peer = stack.worker().connect(server.address).await.unwrap();
            let (timer, message, mut rounds) = (tokio::spawn(lateness(time)), Bytes::from(vec![1; len]), 0);
            while !timer.is_finished() {
                peer.send(0, message.clone()).await.unwrap();
                assert_eq!(peer.recv(0).await.unwrap().len(), len);
                rounds += 1;
            }
            (timer.await.unwrap(), rounds)
        });
        let goal = run.goal("at most 2000", p99 <= 2000.0);
        println!("{:24}{p50:11.0}{p99:11.0}{rounds:13}   {goal}", format!("{}, {len} B", stack.name()));
    }
}
