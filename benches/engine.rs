//! The engine's hot paths, with no second process or core: a group of one sends to itself.
//!
//!     cargo bench --bench engine

#![allow(missing_docs, reason = "criterion_group! makes a public function")]

use bytes::Bytes;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tagwire::{Group, Source, TagFilter};
use tokio::runtime::Runtime;

fn alone() -> (Runtime, Group) {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let world = runtime.block_on(tagwire::init()).unwrap();
    (runtime, world)
}

/// One message into a waiting receive: eager, and by rendezvous.
fn transfer(criterion: &mut Criterion) {
    let (runtime, world) = alone();
    let mut group = criterion.benchmark_group("transfer");
    for size in [8, 1 << 10, 1 << 20] {
        let (payload, mut buffer) = (Bytes::from(vec![1; size]), vec![0u8; size]);
        group.throughput(Throughput::Bytes(size as u64)).bench_function(BenchmarkId::from_parameter(size), |bencher| {
            bencher.iter(|| {
                runtime.block_on(async {
                    let receive = world.recv_into(0, 0, std::mem::take(&mut buffer));
                    world.send(0, 0, payload.clone()).await.unwrap();
                    buffer = receive.await.unwrap().into_payload();
                })
            })
        });
    }
}

/// Many tags, matched in the worst order, with either side waiting.
fn matching(criterion: &mut Criterion) {
    let (runtime, world) = alone();
    let mut group = criterion.benchmark_group("matching");
    for depth in [100, 10_000] {
        let send_all = async || {
            for tag in (0..depth).rev() {
                world.send(0, tag, "").await.unwrap();
            }
        };
        group.throughput(Throughput::Elements(depth));
        group.bench_function(BenchmarkId::new("posted", depth), |bencher| {
            bencher.iter(|| {
                runtime.block_on(async {
                    let receives: Vec<_> = (0..depth).map(|tag| world.recv(0, tag)).collect();
                    send_all().await;
                    for receive in receives {
                        receive.await.unwrap();
                    }
                })
            })
        });
        let exact: fn(u64) -> TagFilter = TagFilter::from;
        for (name, filter) in [("unexpected", exact), ("any tag", |_| TagFilter::ANY)] {
            group.bench_function(BenchmarkId::new(name, depth), |bencher| {
                bencher.iter(|| {
                    runtime.block_on(async {
                        send_all().await;
                        for tag in 0..depth {
                            world.recv(Source::Any, filter(tag)).await.unwrap();
                        }
                    })
                })
            });
        }
    }
}

criterion_group!(benches, transfer, matching);
criterion_main!(benches);
