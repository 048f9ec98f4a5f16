//! Copies the ranks' output to the launcher's. `lines` decides when.

use std::{
    io::{self, IsTerminal},
    os::fd::{BorrowedFd, OwnedFd},
    process::Command,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    io::Errno,
    pty::{self, OpenptFlags},
    termios::{self, OptionalActions, OutputModes},
};

use super::lines::{LastLine, Owner, Pending, Writer};

/// How long a process that a rank left behind, such as a `tee`, gets to finish writing.
const STRAGGLERS: Duration = Duration::from_millis(200);
/// A machine has only a few thousand pseudo-terminals for all its users, so further ranks write to pipes.
const MOST_RANKS_WITH_TERMINALS: u32 = 64;
/// The most that is read from one stream before the others get a turn. No pipe holds more.
const TURN_BYTES: usize = 1 << 20;
const STDOUT: usize = 0;
const STDERR: usize = 1;

/// The ranks' streams, and the launcher's two that they feed.
pub struct Output {
    streams: Vec<Stream>,
    sinks: Sinks,
    ranks: u32,
}

/// The standard output or error of one rank's process.
pub struct Stream {
    rank: u32,
    sink: usize,
    /// A pipe or pseudo-terminal. `None` once it has ended.
    reader: Option<OwnedFd>,
    pending: Pending,
}

struct Sinks {
    fds: [BorrowedFd<'static>; 2],
    errors: [Option<Errno>; 2],
    last_lines: [LastLine; 2],
    /// For each sink, an index into `last_lines`. They share one if they are the same file or terminal.
    line_of: [usize; 2],
    label: bool,
}

enum Request {
    /// A line of the launcher's own, and the rank whose output must come before it.
    Say(String, Option<u32>),
    Add(Vec<Stream>),
    RanksEnded,
    Finish,
}

/// The thread that does the copying.
pub struct Copier {
    thread: JoinHandle<io::Result<()>>,
    requests: mpsc::Sender<Request>,
    doorbell: Arc<OwnedFd>,
    /// Disconnects when every pipe has ended.
    drained: mpsc::Receiver<()>,
    ranks: u32,
    label: bool,
}

impl Output {
    pub fn new(ranks: u32, label: bool) -> Output {
        let fds = [rustix::stdio::stdout(), rustix::stdio::stderr()];
        let [out, error] = fds.map(|fd| rustix::fs::fstat(fd).map(|file| (file.st_dev, file.st_ino)));
        let line_of = [0, usize::from(out != error)];
        let sinks = Sinks { fds, errors: [None; 2], last_lines: Default::default(), line_of, label };
        Output { streams: Vec::new(), sinks, ranks }
    }

    pub fn start(self) -> io::Result<Copier> {
        let doorbell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let ((requests, inbox), (draining, drained)) = (mpsc::channel(), mpsc::channel());
        let (bell, ranks, label) = (doorbell.clone(), self.ranks, self.sinks.label);
        let thread = thread::Builder::new().name("output".into()).spawn(move || self.copy(&bell, &inbox, draining))?;
        Ok(Copier { thread, requests, doorbell, drained, ranks, label })
    }

    fn copy(mut self, bell: &OwnedFd, inbox: &mpsc::Receiver<Request>, draining: mpsc::Sender<()>) -> io::Result<()> {
        let (mut draining, mut have_ranks_ended, mut buffer) = (Some(draining), false, vec![0; 64 << 10]);
        loop {
            let wait = self.pass_on_what_is_due().map(|due| due.saturating_duration_since(Instant::now()));
            draining.take_if(|_| have_ranks_ended && self.streams.iter().all(|stream| stream.reader.is_none()));

            let readers = self.streams.iter().filter_map(|stream| stream.reader.as_ref());
            let mut fds: Vec<_> = [bell].into_iter().chain(readers).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            let wait = wait.and_then(|wait| Timespec::try_from(wait).ok());
            rustix::io::retry_on_intr(|| poll(&mut fds, wait.as_ref()))?;
            let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

            let mut requests = Vec::new();
            if ready[0] {
                rustix::io::read(bell, &mut [0; 8])?;
                requests.extend(inbox.try_iter());
            }
            // What a rank wrote before it ended must come before the report of its end, so a request reads them all.
            let open = self.streams.iter_mut().filter(|stream| stream.reader.is_some());
            open.zip(&ready[1..])
                .filter(|(_, is_ready)| **is_ready || ready[0])
                .for_each(|(it, _)| it.read(&mut buffer));
            for request in requests {
                self.pass_on_what_is_due();
                match request {
                    Request::Say(text, after) => {
                        self.pass_on_all_of(|rank| Some(rank) == after);
                        self.sinks.put(STDERR, Writer::Launcher, format!("tagwire: {text}\n").as_bytes());
                    }
                    Request::Add(mut streams) => {
                        streams.iter_mut().for_each(|stream| stream.read(&mut buffer));
                        self.streams.append(&mut streams);
                    }
                    Request::RanksEnded => have_ranks_ended = true,
                    Request::Finish => return self.finish(),
                }
            }
        }
    }

    /// Returns when to call it again.
    fn pass_on_what_is_due(&mut self) -> Option<Instant> {
        let now = Instant::now();
        for index in 0..self.streams.len() {
            let owner = self.owner_for(&self.streams[index]);
            let Stream { rank, sink, reader, pending } = &mut self.streams[index];
            self.sinks.put(*sink, Writer::Rank(*rank), &pending.take_due(owner, reader.is_none(), now));
        }
        // A stream closes with its sink, so that the rank meets the same broken pipe as it would have alone.
        let is_needed = |stream: &Stream| stream.reader.is_some() || !stream.pending.is_empty();
        self.streams.retain(|stream| is_needed(stream) && self.sinks.errors[stream.sink].is_none());
        self.streams.iter().filter_map(|it| it.pending.due(self.owner_for(it), it.reader.is_none())).min()
    }

    /// Whose unfinished line `stream` would write to. That of a rank that has ended is nobody's.
    fn owner_for(&self, stream: &Stream) -> Owner {
        let may_go_on = |rank| self.streams.iter().any(|other| other.rank == rank);
        match self.sinks.last_lines[self.sinks.line_of[stream.sink]].writer {
            _ if self.ranks == 1 => Owner::ThisRank,
            Some(Writer::Rank(rank)) if rank == stream.rank => Owner::ThisRank,
            Some(Writer::Rank(rank)) if !stream.pending.is_empty() && may_go_on(rank) => Owner::AnotherRank,
            _ => Owner::Nobody,
        }
    }

    fn pass_on_all_of(&mut self, is_wanted: impl Fn(u32) -> bool) {
        for stream in self.streams.iter_mut().filter(|stream| is_wanted(stream.rank)) {
            self.sinks.put(stream.sink, Writer::Rank(stream.rank), &stream.pending.take_all());
        }
    }

    fn finish(mut self) -> io::Result<()> {
        self.pass_on_all_of(|_| true);
        // A reader that has seen enough, such as `head`, is no failure.
        let error = self.sinks.errors.into_iter().flatten().find(|&error| error != Errno::PIPE);
        error.map_or(Ok(()), |error| Err(error.into()))
    }
}

/// The reading and writing ends of a new pseudo-terminal that has the size of `model`, and leaves bytes unchanged.
fn pseudo_terminal_like(model: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = pty::openpt(flags)?;
    pty::unlockpt(&reader)?;
    let writer = pty::ioctl_tiocgptpeer(&reader, flags)?;
    let mut modes = termios::tcgetattr(&writer)?;
    modes.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&writer, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&writer, termios::tcgetwinsize(model)?)?;
    Ok((reader, writer))
}

impl Stream {
    /// Takes what is ready, without waiting.
    fn read(&mut self, buffer: &mut [u8]) {
        let mut total = 0;
        while let Some(reader) = self.reader.as_ref().filter(|_| total < TURN_BYTES) {
            match rustix::io::read(reader, &mut *buffer) {
                Ok(len @ 1..) => {
                    self.pending.push(&buffer[..len], Instant::now());
                    total += len;
                }
                Err(Errno::AGAIN | Errno::INTR) => return,
                // A pseudo-terminal ends with an error.
                Ok(0) | Err(_) => self.reader = None,
            }
        }
    }
}

impl Sinks {
    fn put(&mut self, sink: usize, writer: Writer, text: &[u8]) {
        let (fd, error) = (self.fds[sink], &mut self.errors[sink]);
        let out = self.last_lines[self.line_of[sink]].continue_with(writer, text, self.label);
        let mut rest = &out[..];
        while !rest.is_empty() && error.is_none() {
            match rustix::io::write(fd, rest) {
                Ok(len) => rest = &rest[len..],
                // Whoever started us may have left the stream non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None),
                Err(cause) => *error = Some(cause),
            }
        }
    }
}

impl Copier {
    /// Gives a rank's process its standard output and error. Where the launcher's is a terminal, so is the rank's:
    /// programs buffer their prompts and hide their progress bars otherwise.
    pub fn connect(&self, rank: u32, command: &mut Command) -> io::Result<Vec<Stream>> {
        let mut streams = Vec::new();
        for (sink, fd) in [(STDOUT, rustix::stdio::stdout()), (STDERR, rustix::stdio::stderr())] {
            let wants_terminal = fd.is_terminal() && rank < MOST_RANKS_WITH_TERMINALS;
            if wants_terminal && self.ranks == 1 && !self.label {
                continue;
            }
            let (reader, writer) = match wants_terminal.then(|| pseudo_terminal_like(fd)) {
                Some(Ok(ends)) => ends,
                _ => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
            };
            rustix::io::ioctl_fionbio(&reader, true)?;
            streams.push(Stream { rank, sink, reader: Some(reader), pending: Pending::default() });
            _ = if sink == STDOUT { command.stdout(writer) } else { command.stderr(writer) };
        }
        Ok(streams)
    }

    /// Starts to copy from the streams.
    pub fn add(&self, streams: Vec<Stream>) {
        self.request(Request::Add(streams));
    }

    /// Adds a line of the launcher's own to the standard error, after all that the rank `after` has written.
    pub fn say(&self, text: String, after: Option<u32>) {
        self.request(Request::Say(text, after));
    }

    /// Waits briefly for the pipes that are still open although every rank has ended.
    pub fn allow_stragglers(&self) {
        self.request(Request::RanksEnded);
        let _ = self.drained.recv_timeout(STRAGGLERS);
    }

    /// Passes on what is in the pipes now, and ends the thread.
    pub fn finish(self) -> io::Result<()> {
        self.request(Request::Finish);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn request(&self, request: Request) {
        // If the thread has ended, `finish` reports why.
        let _ = self.requests.send(request);
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }
}
