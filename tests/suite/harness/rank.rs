//! What a rank's body knows of itself, and how ranks keep in step without the library under test.
//!
//! Ranks leave each other notes, as files: those cross users and network namespaces, and outlive their writer.

use std::{
    cell::Cell,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal};

const LOOK_EVERY: Duration = Duration::from_millis(2);

/// One process of a [`Job`](super::Job).
pub struct Rank {
    pub rank: usize,
    pub size: usize,
    /// Shared by the job's ranks, and removed after it.
    pub folder: PathBuf,
    meetings: Cell<usize>,
    pub(super) pairs_connected: Cell<usize>,
}

impl Rank {
    pub(super) fn new(rank: usize, size: usize, folder: PathBuf) -> Rank {
        Rank { rank, size, folder, meetings: Cell::new(0), pairs_connected: Cell::new(0) }
    }

    pub(super) fn has_note(folder: &Path, name: &str) -> bool {
        folder.join(name).exists()
    }

    /// Leaves a note for all ranks.
    pub fn post(&self, name: &str, text: impl Display) {
        let draft = self.folder.join(format!("draft-{}", self.rank));
        fs::write(&draft, text.to_string()).unwrap();
        fs::rename(draft, self.folder.join(name)).unwrap();
    }

    /// The note, if it has been posted.
    pub fn peek(&self, name: &str) -> Option<String> {
        // Opening takes a descriptor, which a rank under a tight limit should need only for a moment.
        Rank::has_note(&self.folder, name).then(|| fs::read_to_string(self.folder.join(name)).unwrap())
    }

    /// Waits for a note while the runtime runs.
    pub async fn wait(&self, name: &str) -> String {
        loop {
            match self.peek(name) {
                Some(text) => return text,
                None => tokio::time::sleep(LOOK_EVERY).await,
            }
        }
    }

    /// Waits for a note and keeps the thread, as a rank that computes does.
    pub fn wait_blocking(&self, name: &str) -> String {
        loop {
            match self.peek(name) {
                Some(text) => return text,
                None => thread::sleep(LOOK_EVERY),
            }
        }
    }

    /// Waits until every rank has called this as often as this one.
    pub async fn meet(&self) {
        self.meet_without(self.size).await;
    }

    /// As [`Rank::meet`], but does not wait for the rank `absent`.
    pub async fn meet_without(&self, absent: usize) {
        let meeting = self.meetings.replace(self.meetings.get() + 1);
        self.post(&format!("meeting-{meeting}-{}", self.rank), "");
        for rank in (0..self.size).filter(|&rank| rank != absent) {
            self.wait(&format!("meeting-{meeting}-{rank}")).await;
        }
    }

    /// Sends a signal to a rank of this job, which must still be running.
    pub fn signal(&self, rank: usize, signal: Signal) {
        rustix::process::kill_process(self.pid(rank), signal).unwrap();
    }

    /// Stops another rank, and returns once it stands still.
    pub fn stop(&self, rank: usize) {
        self.signal(rank, Signal::STOP);
        super::await_state(&self.pid(rank).as_raw_nonzero().to_string(), "T");
    }

    pub fn resume(&self, rank: usize) {
        self.signal(rank, Signal::CONT);
    }

    fn pid(&self, rank: usize) -> Pid {
        Pid::from_raw(self.wait_blocking(&format!("pid-{rank}")).parse().unwrap()).unwrap()
    }

    /// Ends this rank by `SIGKILL`.
    pub fn die(&self) -> ! {
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        unreachable!("SIGKILL cannot be survived");
    }
}
