//! One echo service on each stack, with a task for each connection and one request in flight on it.

use std::net::SocketAddr;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use futures::{SinkExt, StreamExt};
use rustix::time::{ClockId, clock_gettime};
use tagwire::{IoDriver, Peer, TagFilter, Transport, Worker};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_uring::buf::BoundedBuf;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::process::{Server, with_busy_cores};
use crate::{Run, percentile};

const REQUEST_BYTES: usize = 64;
static PLAIN: [u8; REQUEST_BYTES] = [b'.'; REQUEST_BYTES];
/// Asks for the time of its arrival in place of an echo.
static TIMED: [u8; REQUEST_BYTES] = [b'?'; REQUEST_BYTES];
/// Far longer than any stack spins.
const PAUSE: Duration = Duration::from_millis(3);
const TURNS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Stack {
    Tokio,
    TokioUring,
    Shm,
    Tcp,
    /// TCP without io_uring.
    Epoll,
}

impl Stack {
    pub const ALL: [Stack; 5] = [Stack::Tokio, Stack::TokioUring, Stack::Shm, Stack::Tcp, Stack::Epoll];
    pub const OURS: [Stack; 2] = [Stack::Shm, Stack::Tcp];

    pub(crate) fn name(self) -> &'static str {
        ["tokio", "tokio-uring", "tagwire shm", "tagwire tcp", "  with epoll"][self as usize]
    }

    fn usable() -> Vec<Stack> {
        let uring = io_uring::IoUring::new(2).inspect_err(|cause| println!("tokio-uring is left out: {cause}"));
        Stack::ALL.into_iter().filter(|&stack| stack != Stack::TokioUring || uring.is_ok()).collect()
    }

    pub(crate) fn worker(self) -> Worker {
        let builder = Worker::builder().transports([if self == Stack::Shm { Transport::Shm } else { Transport::Tcp }]);
        if self == Stack::Epoll { builder.io(IoDriver::Epoll) } else { builder }.build().unwrap()
    }

    pub(crate) fn serve(self, threads: usize, announce: impl FnOnce(SocketAddr)) {
        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        match self {
            Stack::Tokio => runtime(threads).block_on(async {
                let listener = TcpListener::bind(any_port).await.unwrap();
                announce(listener.local_addr().unwrap());
                loop {
                    let mut frames = framed(listener.accept().await.unwrap().0);
                    tokio::spawn(async move {
                        while let Some(Ok(request)) = frames.next().await
                            && frames.send(answer(request.freeze())).await.is_ok()
                        {}
                    });
                }
            }),
            // Its runtime has one thread, so each further one listens on the same port.
            Stack::TokioUring => tokio_uring::start(async {
                let listener = tokio_uring::net::TcpListener::bind(any_port).unwrap();
                let address = listener.local_addr().unwrap();
                let another = move || {
                    tokio_uring::start(async {
                        serve_uring(tokio_uring::net::TcpListener::bind(address).unwrap()).await
                    })
                };
                (1..threads).for_each(|_| drop(thread::spawn(another)));
                announce(address);
                serve_uring(listener).await;
            }),
            Stack::Shm | Stack::Tcp | Stack::Epoll => runtime(threads).block_on(async {
                let listener = self.worker().listen(any_port).await.unwrap();
                announce(listener.local_addr());
                loop {
                    let peer = listener.accept().await.unwrap();
                    tokio::spawn(async move {
                        while let Ok(request) = peer.recv(TagFilter::ANY).await
                            && peer.send(request.tag(), answer(request.into_payload())).await.is_ok()
                        {
                        }
                    });
                }
            }),
        }
    }

    /// The samples of each of `clients`, which all start once all have connected.
    fn drive(self, threads: usize, clients: usize, load: Load) -> Vec<Vec<Duration>> {
        let server = Server::start(self, threads);
        let address = server.address;
        if self == Stack::TokioUring {
            let connected = Barrier::new(threads);
            let share = |index| {
                tokio_uring::start(async {
                    let mut own = Vec::new();
                    for _ in (index..clients).step_by(threads) {
                        own.push(UringFrames::new(tokio_uring::net::TcpStream::connect(address).await.unwrap()));
                    }
                    connected.wait();
                    let start = Instant::now();
                    finish(own.into_iter().map(|client| tokio_uring::spawn(load.run(client, start)))).await
                })
            };
            return thread::scope(|scope| {
                let shares: Vec<_> = (0..threads).map(|index| scope.spawn(move || share(index))).collect();
                shares.into_iter().flat_map(|share| share.join().unwrap()).collect()
            });
        }
        runtime(threads).block_on(async {
            let (mut sockets, mut peers) = (Vec::new(), Vec::new());
            let worker = (self != Stack::Tokio).then(|| self.worker());
            for _ in 0..clients {
                match &worker {
                    Some(worker) => peers.push(worker.connect(address).await.unwrap()),
                    None => sockets.push(framed(TcpStream::connect(address).await.unwrap())),
                }
            }
            let start = Instant::now();
            let sockets = sockets.into_iter().map(|client| tokio::spawn(load.run(client, start)));
            finish(sockets.chain(peers.into_iter().map(|client| tokio::spawn(load.run(client, start))))).await
        })
    }
}

async fn finish<T>(tasks: impl Iterator<Item = tokio::task::JoinHandle<T>>) -> Vec<T> {
    join_all(tasks).await.into_iter().map(Result::unwrap).collect()
}

pub(crate) fn runtime(threads: usize) -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build().unwrap()
}

/// A clock that all processes share.
fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

fn answer(request: Bytes) -> Bytes {
    if request.first() != TIMED.first() {
        return request;
    }
    (now().as_nanos() as u64).to_le_bytes().repeat(REQUEST_BYTES / 8).into()
}

trait Client {
    async fn ask(&mut self, request: Bytes) -> Bytes;
}

impl Client for Peer {
    async fn ask(&mut self, request: Bytes) -> Bytes {
        self.send(0, request).await.unwrap();
        self.recv(0).await.unwrap().into_payload()
    }
}

fn framed(socket: TcpStream) -> Framed<TcpStream, LengthDelimitedCodec> {
    socket.set_nodelay(true).unwrap();
    Framed::new(socket, LengthDelimitedCodec::new())
}

impl Client for Framed<TcpStream, LengthDelimitedCodec> {
    async fn ask(&mut self, request: Bytes) -> Bytes {
        self.send(request).await.unwrap();
        self.next().await.unwrap().unwrap().freeze()
    }
}

/// The same frames on tokio-uring, for which there is no codec. One frame is in flight, so one buffer does.
struct UringFrames(tokio_uring::net::TcpStream, Vec<u8>);

impl UringFrames {
    fn new(socket: tokio_uring::net::TcpStream) -> UringFrames {
        socket.set_nodelay(true).unwrap();
        UringFrames(socket, Vec::with_capacity(4 + REQUEST_BYTES))
    }

    async fn read(&mut self) -> Option<Bytes> {
        let mut frame = std::mem::take(&mut self.1);
        frame.clear();
        while frame.first_chunk().is_none_or(|len| frame.len() < 4 + u32::from_be_bytes(*len) as usize) {
            let filled = frame.len();
            let (read, slice) = self.0.read(frame.slice(filled..)).await;
            read.ok().filter(|&count| count > 0)?;
            frame = slice.into_inner();
        }
        self.1 = frame;
        Some(Bytes::copy_from_slice(&self.1[4..]))
    }

    async fn write(&mut self, body: Bytes) -> std::io::Result<()> {
        self.1.clear();
        self.1.extend((body.len() as u32).to_be_bytes());
        self.1.extend_from_slice(&body);
        let written;
        (written, self.1) = self.0.write_all(std::mem::take(&mut self.1)).await;
        written
    }
}

impl Client for UringFrames {
    async fn ask(&mut self, request: Bytes) -> Bytes {
        self.write(request).await.unwrap();
        self.read().await.unwrap()
    }
}

async fn serve_uring(listener: tokio_uring::net::TcpListener) {
    loop {
        let mut frames = UringFrames::new(listener.accept().await.unwrap().0);
        tokio_uring::spawn(async move {
            while let Some(request) = frames.read().await
                && frames.write(answer(request)).await.is_ok()
            {}
        });
    }
}

#[derive(Clone, Copy)]
enum Load {
    /// Round trips without a break, for this long after a warm-up.
    FlatOut(Duration),
    /// One-way times of requests that each follow a pause, for this long.
    Paused(Duration),
}

impl Load {
    async fn run(self, mut client: impl Client, start: Instant) -> Vec<Duration> {
        let mut samples = Vec::new();
        match self {
            Load::FlatOut(time) => {
                let (warm, mut sent) = (start + time / 4, Instant::now());
                while sent < warm + time {
                    assert_eq!(client.ask(Bytes::from_static(&PLAIN)).await, PLAIN[..]);
                    let answered = Instant::now();
                    samples.extend((answered >= warm).then(|| answered - sent));
                    sent = answered;
                }
                // Closing would delay the others' last requests.
                tokio::time::sleep(time / 4).await;
            }
            Load::Paused(time) => {
                while start.elapsed() < time {
                    tokio::time::sleep(PAUSE).await;
                    let sent = now();
                    let arrived = client.ask(Bytes::from_static(&TIMED)).await;
                    samples.push(Duration::from_nanos(u64::from_le_bytes(*arrived.first_chunk().unwrap())) - sent);
                }
            }
        }
        samples
    }
}

/// Requests a second, the median, the 99th percentile, and the least served client's part of a fair share.
fn figures(clients: Vec<Vec<Duration>>, time: Duration) -> [f64; 4] {
    let (fewest, mut all) = (clients.iter().map(Vec::len).min().unwrap(), clients.concat());
    let fairness = (fewest * clients.len()) as f64 / all.len() as f64;
    [all.len() as f64 / time.as_secs_f64(), percentile(&mut all, 50), percentile(&mut all, 99), fairness]
}

pub(crate) fn compare(run: &mut Run) {
    let (time, stacks) = (run.time(Duration::from_millis(600)), Stack::usable());
    println!("echo of {REQUEST_BYTES} bytes; threads on each side: {}; medians of {TURNS} turns", run.threads);
    println!("clients  stack         requests/s  median µs     p99 µs  least served");
    for clients in [1, 100, 1000] {
        let turn = |_| -> Vec<_> {
            stacks.iter().map(|stack| figures(stack.drive(run.threads, clients, Load::FlatOut(time)), time)).collect()
        };
        let turns: Vec<_> = (0..TURNS).map(turn).collect();
        let median = |stack: usize, figure: usize| {
            let mut values: Vec<f64> = turns.iter().map(|turn| turn[stack][figure]).collect();
            *values.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1
        };
        for (index, stack) in stacks.iter().enumerate() {
            let [rate, p50, p99, fairness] = [0, 1, 2, 3].map(|figure| median(index, figure));
            let mut rivals =
                (0..stacks.len()).filter(|&rival| matches!(stacks[rival], Stack::Tokio | Stack::TokioUring));
            let ahead = rivals.all(|rival| rate > median(rival, 0) && p99 < median(rival, 2));
            let goal = match (stack, clients) {
                (Stack::Shm, 1) => run.goal("ahead, and 10 times tokio's rate", ahead && rate >= 10.0 * median(0, 0)),
                (Stack::Shm | Stack::Tcp, _) => run.goal("ahead in rate and p99", ahead),
                (Stack::Epoll, _) => {
                    let ratio = median(index - 1, 0) / rate;
                    run.goal(&format!("io_uring, at {ratio:.2} of this rate, has 0.95"), ratio >= 0.95)
                }
                _ => String::new(),
            };
            println!("{clients:7}  {:12}{rate:12.0}{p50:11.1}{p99:11.1}{fairness:14.2}   {goal}", stack.name());
        }
    }
}

/// Prints each stack's median and 99th percentile with one client, and holds our `figure` against tokio's.
fn one_client(run: &mut Run, load: Load, (goal, most): (&str, f64), figure: fn(&mut [Duration]) -> f64) {
    let stacks = [Stack::Tokio, Stack::Shm, Stack::Tcp];
    let mut samples = stacks.map(|_| Vec::new());
    for _ in 0..TURNS {
        (0..stacks.len()).for_each(|at| samples[at].extend(stacks[at].drive(run.threads, 1, load).concat()));
    }
    println!("stack           mean µs  median µs     p99 µs");
    let theirs = figure(&mut samples[0]);
    for (stack, samples) in stacks.into_iter().zip(&mut samples) {
        let verdict =
            if stack == Stack::Tokio { String::new() } else { run.goal(goal, figure(samples) <= most * theirs) };
        let (p50, p99) = (percentile(samples, 50), percentile(samples, 99));
        println!("{:12}{:11.1}{p50:11.1}{p99:11.1}   {verdict}", stack.name(), mean(samples));
    }
}

fn mean(samples: &mut [Duration]) -> f64 {
    samples.iter().sum::<Duration>().as_secs_f64() * 1e6 / samples.len() as f64
}

pub(crate) fn wake(run: &mut Run) {
    println!("one way to a server that has been idle for {PAUSE:?}");
    let load = Load::Paused(run.time(Duration::from_secs(1)));
    one_client(run, load, ("a median within 5% of tokio's", 1.05), |samples| percentile(samples, 50));
}

pub(crate) fn beside_busy_loops(run: &mut Run) {
    println!("round trips of one client, with a busy loop on each core");
    let load = Load::FlatOut(run.time(Duration::from_secs(1)));
    with_busy_cores(|| one_client(run, load, ("a mean no longer than tokio's", 1.0), mean));
}
