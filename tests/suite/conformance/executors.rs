//! The library works on any executor, and needs nothing from it.

use std::{
    thread,
    time::{Duration, Instant},
};

use futures::{executor::block_on, future::try_join_all};
use tagwire::{Error, Group, Listener, Message, Peer, RecvFuture, RecvIntoFuture, SendFuture, Worker};
use tokio::runtime::{Builder, Runtime};

use crate::harness::*;

over_transports!(
    works_in_tasks_of_the_current_thread_runtime,
    works_in_tasks_of_the_multi_thread_runtime,
    works_inside_tokio_uring,
    works_on_the_futures_executor_in_several_threads,
    works_on_a_runtime_without_io_or_time_driver,
    works_after_its_first_runtime_is_dropped_or_left_idle,
    driver_thread_works_while_the_caller_computes,
    hot_exchange_leaves_room_for_timers_and_other_tasks,
    no_wake_up_is_lost_around_the_spin_time,
);

/// These hold if the suite compiles.
const _: () = {
    const fn handle<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    const fn future<T: Future + Send + Unpin + 'static>() {}
    const fn shareable<T: Send + Sync + 'static>() {}
    handle::<Worker>();
    handle::<Peer>();
    handle::<Group>();
    handle::<Error>();
    shareable::<Listener>();
    shareable::<Message>();
    future::<SendFuture>();
    future::<RecvFuture>();
    future::<RecvIntoFuture<Vec<f32>>>();
};

/// Round trips on one tag, some with a pause that outlasts the other side's spinning.
async fn converse(end: End, rank: usize, tag: u64) {
    for (turn, size) in [8, 0, 300 * KIB, 100, 1200 * KIB, 8].into_iter().enumerate() {
        if turn % 3 == rank {
            thread::sleep(Duration::from_millis(2));
        }
        end.send(tag, pattern(turn + rank, size)).await.unwrap();
        assert_pattern(&end.recv(tag).await.unwrap(), turn + 1 - rank, size);
    }
}

/// A group and a pair of peers on one worker, made without the help of any runtime.
async fn connect(rank: usize) -> [End; 2] {
    let world = tagwire::init().await.unwrap();
    let worker = world.worker().clone();
    let peer = if rank == 0 {
        let listener = worker.listen("127.0.0.1:0").await.unwrap();
        world.send(1, 0, listener.local_addr().to_string()).await.unwrap();
        listener.accept().await.unwrap()
    } else {
        let address = String::from_utf8(world.recv(0, 0).await.unwrap().to_vec()).unwrap();
        worker.connect(address).await.unwrap()
    };
    [End::Group(world), End::Peer(peer, worker)]
}

async fn close(ends: [End; 2]) {
    for end in ends {
        end.close().await.unwrap();
    }
}

async fn converse_in_tasks(ends: &[End; 2], rank: usize) {
    try_join_all((0..4).map(|tag| tokio::spawn(converse(ends[tag % 2].clone(), rank, tag as u64)))).await.unwrap();
}

async fn whole_life_in_tasks(rank: usize) {
    let life = tokio::spawn(async move {
        let ends = connect(rank).await;
        converse_in_tasks(&ends, rank).await;
        close(ends).await;
    });
    life.await.unwrap();
}

fn bare_runtime() -> Runtime {
    Builder::new_current_thread().build().unwrap()
}

fn works_in_tasks_of_the_current_thread_runtime(variant: Variant) {
    Job::new(2).variant(variant).run(async |me| whole_life_in_tasks(me.rank).await);
}

fn works_in_tasks_of_the_multi_thread_runtime(variant: Variant) {
    Job::new(2).variant(variant).run_blocking(|me| {
        let runtime = Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
        runtime.block_on(whole_life_in_tasks(me.rank));
    });
}

fn works_inside_tokio_uring(variant: Variant) {
    if Variant::URING.is_available() {
        Job::new(2).variant(variant).run_blocking(|me| tokio_uring::start(whole_life_in_tasks(me.rank)));
    }
}

fn works_on_a_runtime_without_io_or_time_driver(variant: Variant) {
    Job::new(2).variant(variant).run_blocking(|me| bare_runtime().block_on(whole_life_in_tasks(me.rank)));
}

fn works_on_the_futures_executor_in_several_threads(variant: Variant) {
    Job::new(2).variant(variant).run_blocking(|me| {
        let (rank, ends) = (me.rank, block_on(connect(me.rank)));
        thread::scope(|scope| {
            for (tag, end) in (0..4).zip(ends.iter().cycle()) {
                scope.spawn(move || block_on(converse(end.clone(), rank, tag)));
            }
        });
        block_on(close(ends));
    });
}

fn works_after_its_first_runtime_is_dropped_or_left_idle(variant: Variant) {
    Job::new(2).variant(variant).run_blocking(|me| {
        let first = Runtime::new().unwrap();
        let ends = first.block_on(connect(me.rank));
        first.block_on(converse_in_tasks(&ends, me.rank));
        // Each runtime is left with operations under way, whose hand-over it can no longer take.
        let start = |tag| (ends[0].send(tag, pattern(0, 2 * MIB)), ends[0].recv(tag));
        let (send, receive) = first.block_on(async { start(10) });
        drop(first);
        block_on(send).unwrap();
        assert_pattern(&block_on(receive).unwrap(), 0, 2 * MIB);

        let idle = bare_runtime();
        idle.block_on(converse_in_tasks(&ends, me.rank));
        let (send, receive) = idle.block_on(async { start(11) });
        assert_pattern(&block_on(receive).unwrap(), 0, 2 * MIB);
        block_on(send).unwrap();
        block_on(converse(ends[1].clone(), me.rank, 0));
        bare_runtime().block_on(close(ends));
    });
}

fn driver_thread_works_while_the_caller_computes(variant: Variant) {
    Job::new(2).variant(variant).run(async |me| {
        let world = Worker::builder().driver_thread(true).build().unwrap().join_job().await.unwrap();
        if me.rank == 0 {
            let (send, receive) = (world.send(1, 0, pattern(0, 4 * MIB)), world.recv(1, 0));
            me.wait_blocking("done");
            send.await.unwrap();
            assert_pattern(&receive.await.unwrap(), 1, 4 * MIB);
        } else {
            assert_pattern(&world.recv(0, 0).await.unwrap(), 0, 4 * MIB);
            world.send_sync(0, 0, pattern(1, 4 * MIB)).await.unwrap();
            me.post("done", "");
        }
        world.close().await.unwrap();
    });
}

fn hot_exchange_leaves_room_for_timers_and_other_tasks(variant: Variant) {
    Job::new(2).variant(variant).run_world(async |me, world| {
        if me.rank == 0 {
            // Only the timer ends the exchange.
            let timer = tokio::spawn(tokio::time::sleep(Duration::from_millis(20)));
            while !timer.is_finished() {
                world.send(1, 0, "more").await.unwrap();
                world.recv(1, 0).await.unwrap();
            }
            world.send(1, 0, "").await.unwrap();
        } else {
            while !world.recv(0, 0).await.unwrap().is_empty() {
                world.send(0, 0, "").await.unwrap();
            }
        }
    });
}

fn no_wake_up_is_lost_around_the_spin_time(variant: Variant) {
    async fn exchange(world: &Group) {
        let (other, mut random) = (1 - world.rank(), Random::new(world.rank()));
        // A receive that stays parked, as a service's would, while another future does the spinning.
        let parked = world.recv(other, 1);
        for turn in 0..400 {
            if turn % 2 == world.rank() {
                let until = Instant::now() + Duration::from_nanos(4 * random.magnitude(19) as u64);
                while Instant::now() < until {}
                world.send(other, 0, vec![turn as u32]).await.unwrap();
            } else {
                assert_eq!(world.recv_into(other, 0, Vec::<u32>::new()).await.unwrap()[0], turn as u32);
            }
        }
        world.send(other, 1, "").await.unwrap();
        parked.await.unwrap();
    }
    Job::new(2).variant(variant).run_blocking(|_| {
        let world = block_on(tagwire::init()).unwrap();
        bare_runtime().block_on(exchange(&world));
        block_on(exchange(&world));
        block_on(world.close()).unwrap();
    });
}
