//! A frame of 6 MB to subscribers that sleep until it comes, beside iceoryx2 with its events. Its subscribers
//! either block their thread, or wait on tokio as tagwire's do.
//!
//! A frame starts with the time at which it was published. Each subscriber prints how late each frame was, once it has
//! had all. A frame's latency is that of the last subscriber to get it. Filling the frame is not timed.

use std::time::Duration;

use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::{event, publish_subscribe};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};
use tagwire::{Publisher, WhenBehind, Worker};
use tokio::io::{Interest, unix::AsyncFd};

use crate::child::Child;
use crate::{block_on, heading, median, row};

const FRAME_BYTES: usize = 6_000_000;
const FRAMES: usize = 200;
const FRAME_TIME: Duration = Duration::from_millis(4);
const SUBSCRIBERS: usize = 8;
const DEPTH: usize = 4;

pub fn compare() -> bool {
    heading("iceoryx2");
    let met = [(1, "blocking"), (SUBSCRIBERS, "blocking"), (SUBSCRIBERS, "on tokio")].map(|(count, manner)| {
        let title = format!("6 MB to the last of {count}, theirs {manner}, µs");
        row(&title, 0.0..=1.2, || with_iceoryx2(count, manner), || block_on(with_tagwire(count)))
    });
    block_on(memory_is_level()) && met == [true; 3]
}

/// Nanoseconds on a clock that all processes share.
fn now() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_nanos() as u64
}

fn fill(frame: &mut [u8]) {
    frame.fill(7);
    frame[..8].copy_from_slice(&now().to_le_bytes());
}

fn lateness(frame: &[u8]) -> String {
    let late = now() - u64::from_le_bytes(*frame.first_chunk().unwrap());
    assert_eq!(frame[FRAME_BYTES - 1], 7);
    late.to_string()
}

/// The median over the frames, in µs.
fn latency(subscribers: &mut [Child]) -> f64 {
    let mut latest = [0.0; FRAMES];
    for subscriber in subscribers {
        for (latest, late) in latest.iter_mut().zip(subscriber.read_line().split(' ')) {
            *latest = f64::max(*latest, late.parse::<f64>().unwrap() / 1000.0);
        }
    }
    median(&mut latest)
}

pub fn subscribe(stack: &str, place: &str) {
    let mut late = Vec::new();
    if stack == "tagwire" {
        block_on(async {
            let peer = worker().connect(place).await.unwrap();
            while late.len() < FRAMES {
                late.push(lateness(&peer.recv(0).await.unwrap()));
            }
        });
    } else {
        let (_node, frames, events) = iceoryx2_services(place);
        let (subscriber, listener) =
            (frames.subscriber_builder().create().unwrap(), events.listener_builder().create().unwrap());
        println!("ready");
        let take = || std::iter::from_fn(|| subscriber.receive().unwrap()).map(|frame| lateness(&frame));
        while stack == "blocking" && late.len() < FRAMES {
            listener.blocking_wait(|_| ()).unwrap();
            late.extend(take());
        }
        block_on(async {
            // SAFETY: the listener outlives the registration, and keeps its descriptor.
            let events = unsafe {
                AsyncFd::register_with_interest(listener.file_descriptor().native_handle(), Interest::READABLE)
            }
            .unwrap();
            while late.len() < FRAMES {
                events.readable().await.unwrap().clear_ready();
                listener.try_wait(|_| ()).unwrap();
                late.extend(take());
            }
        });
    }
    println!("{}", late.join(" "));
}

fn worker() -> Worker {
    Worker::builder().shared_views(true).build().unwrap()
}

async fn start_tagwire(count: usize, when_behind: WhenBehind) -> (Worker, Publisher, Vec<Child>) {
    let (worker, publisher, mut subscribers) = (worker(), Publisher::new(0, DEPTH, when_behind), Vec::new());
    let listener = worker.listen("127.0.0.1:0").await.unwrap();
    for _ in 0..count {
        subscribers.push(Child::start(&["frames", "tagwire", &listener.local_addr().to_string()]));
        publisher.subscribe(listener.accept().await.unwrap());
    }
    (worker, publisher, subscribers)
}

async fn publish(worker: &Worker, publisher: &Publisher, frames: usize) {
    for _ in 0..frames {
        let mut frame = worker.alloc(FRAME_BYTES).unwrap();
        fill(&mut frame);
        publisher.publish(frame.freeze()).await;
        tokio::time::sleep(FRAME_TIME).await;
    }
}

async fn with_tagwire(count: usize) -> f64 {
    let (worker, publisher, mut subscribers) = start_tagwire(count, WhenBehind::Wait).await;
    publish(&worker, &publisher, FRAMES).await;
    latency(&mut subscribers)
}

async fn memory_is_level() -> bool {
    let (worker, publisher, subscribers) = start_tagwire(SUBSCRIBERS, WhenBehind::Skip).await;
    let mut sizes = Vec::new();
    for frames in [20, 20, FRAMES - 41] {
        publish(&worker, &publisher, frames).await;
        sizes.push(worker.stats().pool_bytes >> 20);
        subscribers[0].signal(Signal::STOP);
    }
    let is_level = sizes[1] == sizes[2];
    println!(
        "the pool in MiB: before one of {SUBSCRIBERS} is stopped, soon after, and at the end: {sizes:?}   goal: level{}",
        if is_level { "" } else { "   MISSED" }
    );
    is_level
}

type Services =
    (Node<ipc::Service>, publish_subscribe::PortFactory<ipc::Service, [u8], ()>, event::PortFactory<ipc::Service>);

fn iceoryx2_services(name: &str) -> Services {
    set_log_level(LogLevel::Error);
    let (node, name) = (NodeBuilder::new().create::<ipc::Service>().unwrap(), name.try_into().unwrap());
    let frames = node.service_builder(&name).publish_subscribe::<[u8]>().max_subscribers(SUBSCRIBERS);
    let frames = frames.subscriber_max_buffer_size(DEPTH).enable_safe_overflow(false).open_or_create().unwrap();
    let events = node.service_builder(&name).event().open_or_create().unwrap();
    (node, frames, events)
}

fn with_iceoryx2(count: usize, manner: &str) -> f64 {
    let name = format!("tagwire-rivals-{}", now());
    let (_node, frames, events) = iceoryx2_services(&name);
    let mut subscribers: Vec<_> = (0..count).map(|_| Child::start(&["frames", manner, &name])).collect();
    subscribers.iter_mut().for_each(|subscriber| assert_eq!(subscriber.read_line(), "ready"));
    let publisher = frames.publisher_builder().initial_max_slice_len(FRAME_BYTES).create().unwrap();
    let notifier = events.notifier_builder().create().unwrap();
    for _ in 0..FRAMES {
        let mut frame = publisher.loan_slice(FRAME_BYTES).unwrap();
        fill(&mut frame);
        assert_eq!(frame.send().unwrap(), count);
        notifier.notify().unwrap();
        std::thread::sleep(FRAME_TIME);
    }
    latency(&mut subscribers)
}
