//! The line between `tagwire run` and its ranks' workers, under `--timeout` or `--respawn`.
//!
//! The launcher listens at a Unix socket beside the job's root, and the root's name says that it does. Over each
//! connection go lines of text:
//!
//! | from | line | meaning |
//! |---|---|---|
//! | the worker | its rank | comes first |
//! | the launcher | `ended RANK` | that rank has ended and is not restarted, so no join can succeed any more |
//! | the launcher | `report` | the worker answers with what it waits for, and hangs up |

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    sync::watch,
};

use super::address::{JobSpec, RootAddress};
use crate::{
    Error, ErrorKind, Snapshot,
    reactor::Reactor,
    setup::{address::Address, socket::Socket, thread::Task, users::require_same_user},
};

/// The ends of a root's name.
const WATCHED: &str = "-watched";
const RESTARTED: &str = "-restarted";

/// A rank may have ended after a join that is just ending here too.
const LAST_CHANCE: Duration = Duration::from_secs(2);

fn address_beside(root: &str) -> Option<Address> {
    let is_supervised = root.starts_with("run-") && (root.ends_with(WATCHED) || root.ends_with(RESTARTED));
    is_supervised.then(|| Address::Local(format!("{root}/launcher")))
}

pub(super) fn restarts_ranks(spec: &JobSpec) -> bool {
    matches!(&spec.root, RootAddress::Local(name) if name.starts_with("run-") && name.ends_with(RESTARTED))
}

/// A worker's end.
pub(super) struct Link {
    task: Task<()>,
    ended: watch::Receiver<Option<usize>>,
}

impl Link {
    /// `None` if there is no such launcher, or it is out of reach. A job of one has no `spec`.
    pub async fn open(reactor: &Arc<Reactor>, spec: Option<&JobSpec>) -> Option<Link> {
        let address = match spec.map(|spec| &spec.root) {
            Some(RootAddress::Local(name)) => address_beside(name)?,
            Some(_) => return None,
            None => address_beside(reactor.config().root.as_ref()?.strip_prefix('@')?)?,
        };
        let socket = Socket::connect(&address).await.ok()?.into_raw();
        require_same_user(&socket).ok()?;
        let mut stream = BufReader::new(tokio::net::UnixStream::from_std(OwnedFd::from(socket).into()).ok()?);
        stream.write_all(format!("{}\n", spec.map_or(0, |spec| spec.rank)).as_bytes()).await.ok()?;
        let (reactor, (tell, ended)) = (reactor.clone(), watch::channel(None));
        let task = Task::spawn(async move {
            let mut lines = stream.lines();
            while let Some(rank) = lines.next_line().await?.as_ref().and_then(|line| line.strip_prefix("ended ")) {
                tell.send_replace(rank.parse().ok());
            }
            let is_joining = reactor.lock()?.engine.job_rank().is_none();
            let report = if is_joining {
                "waits for the other ranks to join".into()
            } else {
                Snapshot::of(&reactor).to_string()
            };
            let mut stream = lines.into_inner();
            stream.write_all(report.as_bytes()).await?;
            // Dropping it would not do, since a forked child may have a copy.
            Ok(stream.shutdown().await?)
        });
        Some(Link { task, ended })
    }

    /// Waits until a join cannot succeed any more.
    pub async fn hopeless(&mut self) -> Error {
        let Ok(Some(rank)) = self.ended.wait_for(Option::is_some).await.map(|rank| *rank) else {
            return std::future::pending().await;
        };
        tokio::time::sleep(LAST_CHANCE).await;
        let text = format!("the job cannot form: rank {rank} has ended, and tagwire run does not restart it");
        Error::new(ErrorKind::PeerLost, text).with_rank(rank)
    }

    /// Leaves the line open for as long as the worker lives.
    pub fn keep(self) {
        tokio::spawn(self.task);
    }
}

/// The launcher's end.
#[derive(Debug)]
pub struct Supervisor {
    /// For the ranks' `TAGWIRE_ROOT`.
    pub root: String,
    lines: Arc<Mutex<Lines>>,
}

#[derive(Debug, Default)]
struct Lines {
    streams: Vec<UnixStream>,
    /// The first rank that has ended for good.
    ended: Option<u32>,
    /// How many streams were open when that was last looked at.
    open_before: usize,
}

impl Lines {
    /// Now and then, this also frees the descriptors of workers that are gone.
    fn add(&mut self, stream: UnixStream) {
        self.streams.push(stream);
        if self.streams.len() > 2 * self.open_before {
            self.streams.retain(|it| poll(&mut [PollFd::new(it, PollFlags::HUP)], Some(&Timespec::default())) == Ok(0));
            self.open_before = self.streams.len();
        }
    }
}

impl Supervisor {
    /// Listens, on a thread of its own. `root` is the name that the job would have had without a supervisor.
    pub fn start(root: &str, restarts_ranks: bool) -> io::Result<Supervisor> {
        let root = format!("{root}{}", if restarts_ranks { RESTARTED } else { WATCHED });
        let listener = address_beside(&root[1..]).ok_or(io::ErrorKind::InvalidInput)?.listen()?;
        listener.set_nonblocking(false)?;
        let lines = Arc::new(Mutex::new(Lines::default()));
        let accepted = lines.clone();
        std::thread::Builder::new().name("supervisor".into()).spawn(move || {
            while let Ok((socket, _)) = listener.accept() {
                if require_same_user(&socket).is_ok() {
                    let (mut lines, stream) = (lock(&accepted), UnixStream::from(OwnedFd::from(socket)));
                    lines.ended.into_iter().for_each(|rank| say(&stream, &format!("ended {rank}")));
                    lines.add(stream);
                }
            }
        })?;
        Ok(Supervisor { root, lines })
    }

    /// `rank` has ended, and is not restarted.
    pub fn announce_end(&self, rank: u32) {
        let mut lines = lock(&self.lines);
        if lines.ended.is_none() {
            lines.ended = Some(rank);
            lines.streams.iter().for_each(|stream| say(stream, &format!("ended {rank}")));
        }
    }

    /// By rank, what each of its workers waits for, as far as they answer within `patience`.
    pub fn reports(&self, patience: Duration) -> BTreeMap<u32, Vec<String>> {
        let (streams, deadline) = (std::mem::take(&mut lock(&self.lines).streams), Instant::now() + patience);
        streams.iter().for_each(|stream| say(stream, "report"));
        let read = |mut stream: UnixStream| {
            let (mut text, left) = (String::new(), deadline.saturating_duration_since(Instant::now()));
            stream.set_read_timeout(Some(left.max(Duration::from_millis(1)))).ok()?;
            stream.read_to_string(&mut text).ok()?;
            let (rank, report) = text.split_once('\n').filter(|(_, report)| !report.is_empty())?;
            Some((rank.parse::<u32>().ok()?, report.to_owned()))
        };
        let mut reports = BTreeMap::<_, Vec<_>>::new();
        streams.into_iter().filter_map(read).for_each(|(rank, report)| reports.entry(rank).or_default().push(report));
        reports
    }
}

/// It cannot block, since a stream carries two short lines at most. A worker that is gone needs neither.
fn say(mut stream: &UnixStream, line: &str) {
    let _ = stream.write_all(format!("{line}\n").as_bytes());
}

fn lock(lines: &Mutex<Lines>) -> MutexGuard<'_, Lines> {
    lines.lock().unwrap_or_else(PoisonError::into_inner)
}
