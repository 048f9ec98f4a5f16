//! Copies the ranks' output to the launcher's, so that no line of one rank is cut by another's.

use std::{
    io::{self, PipeReader, Read, Write},
    os::fd::{BorrowedFd, OwnedFd},
    process::Child,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, eventfd, poll},
    io::Errno,
};

/// A longer line is passed on in pieces, which bounds memory.
const LONGEST_LINE_BYTES: usize = 4 << 20;
/// How long a process that a rank left behind, such as a `tee`, gets to finish writing.
const STRAGGLERS: Duration = Duration::from_millis(200);
/// Stands for the launcher where a rank is expected.
const LAUNCHER: u32 = u32::MAX;
const STDOUT: usize = 0;
const STDERR: usize = 1;

/// The ranks' pipes and the two streams that they feed.
pub struct Output {
    pipes: Vec<Pipe>,
    sinks: [Sink; 2],
}

struct Pipe {
    rank: u32,
    sink: usize,
    reader: PipeReader,
    /// What has been read of a line whose end has not come.
    partial: Vec<u8>,
}

struct Sink {
    fd: BorrowedFd<'static>,
    label: bool,
    /// The rank whose last piece did not end its line.
    open_line: Option<u32>,
    error: Option<Errno>,
}

enum Request {
    Say(String),
    Finish,
}

/// The thread that does the copying.
pub struct Copier {
    thread: JoinHandle<io::Result<()>>,
    requests: mpsc::Sender<Request>,
    doorbell: Arc<OwnedFd>,
    /// Disconnects when every pipe has ended.
    drained: mpsc::Receiver<()>,
}

impl Output {
    pub fn new(label: bool) -> Output {
        let sink = |fd| Sink { fd, label, open_line: None, error: None };
        Output { pipes: Vec::new(), sinks: [rustix::stdio::stdout(), rustix::stdio::stderr()].map(sink) }
    }

    /// Takes over the child's piped output.
    pub fn add(&mut self, rank: u32, child: &mut Child) {
        let ends = [(STDOUT, child.stdout.take().map(OwnedFd::from)), (STDERR, child.stderr.take().map(OwnedFd::from))];
        let pipe = |(sink, end): (_, Option<OwnedFd>)| Some(Pipe { rank, sink, reader: end?.into(), partial: vec![] });
        self.pipes.extend(ends.into_iter().filter_map(pipe));
    }

    pub fn start(self) -> io::Result<Copier> {
        let doorbell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let ((requests, inbox), (draining, drained)) = (mpsc::channel(), mpsc::channel());
        let bell = doorbell.clone();
        let thread = thread::Builder::new().name("output".into()).spawn(move || self.copy(&bell, &inbox, draining))?;
        Ok(Copier { thread, requests, doorbell, drained })
    }

    fn copy(mut self, bell: &OwnedFd, inbox: &mpsc::Receiver<Request>, draining: mpsc::Sender<()>) -> io::Result<()> {
        let mut draining = Some(draining);
        loop {
            let mut fds: Vec<_> = self.pipes.iter().map(|pipe| PollFd::new(&pipe.reader, PollFlags::IN)).collect();
            fds.push(PollFd::new(bell, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            let mut ready = fds.iter().map(|fd| !fd.revents().is_empty()).collect::<Vec<_>>().into_iter();
            self.pipes.retain_mut(|pipe| ready.next() == Some(false) || pipe.copy(&mut self.sinks[pipe.sink]));
            draining.take_if(|_| self.pipes.is_empty());
            if ready.next() == Some(false) {
                continue;
            }
            rustix::io::read(bell, &mut [0; 8])?;
            let requests: Vec<_> = inbox.try_iter().collect();
            // What a rank wrote before it ended comes before the news of its end.
            self.pipes.retain_mut(|pipe| !pipe.has_bytes() || pipe.copy(&mut self.sinks[pipe.sink]));
            for request in requests {
                match request {
                    Request::Say(text) => self.sinks[STDERR].put(LAUNCHER, format!("tagwire: {text}\n").as_bytes()),
                    Request::Finish => return self.finish(),
                }
            }
        }
    }

    fn finish(mut self) -> io::Result<()> {
        self.pipes.iter().for_each(|pipe| self.sinks[pipe.sink].put(pipe.rank, &pipe.partial));
        // A reader that has seen enough, such as `head`, is no failure.
        let error = self.sinks.iter().find_map(|sink| sink.error.filter(|&error| error != Errno::PIPE));
        error.map_or(Ok(()), |error| Err(error.into()))
    }
}

impl Pipe {
    fn has_bytes(&self) -> bool {
        rustix::io::ioctl_fionread(&self.reader).is_ok_and(|len| len > 0)
    }

    /// Passes on the whole lines that are ready, and says whether the pipe stays open. It closes with its sink, so that
    /// the rank meets the same broken pipe as it would have alone.
    fn copy(&mut self, sink: &mut Sink) -> bool {
        let ready = rustix::io::ioctl_fionread(&self.reader).unwrap_or(0);
        let old_len = self.partial.len();
        let open = (&self.reader).take(ready).read_to_end(&mut self.partial).is_ok_and(|len| len > 0);
        let whole = match self.partial[old_len..].iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => old_len + newline + 1,
            None if !open || self.partial.len() >= LONGEST_LINE_BYTES => self.partial.len(),
            None => 0,
        };
        sink.put(self.rank, self.partial.drain(..whole).as_slice());
        open && sink.error.is_none()
    }
}

impl Sink {
    fn put(&mut self, rank: u32, text: &[u8]) {
        if text.is_empty() || self.error.is_some() {
            return;
        }
        let mut out = Vec::with_capacity(text.len());
        if self.open_line.take_if(|open| *open != rank).is_some() {
            out.push(b'\n');
        }
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            if self.label && self.open_line.is_none() && rank != LAUNCHER {
                let _ = write!(out, "[{rank}] ");
            }
            out.extend_from_slice(line);
            self.open_line = (!line.ends_with(b"\n")).then_some(rank);
        }
        let mut rest = &out[..];
        while !rest.is_empty() && self.error.is_none() {
            match rustix::io::write(self.fd, rest) {
                Ok(len) => rest = &rest[len..],
                // Whoever started us may have left the stream non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&self.fd, PollFlags::OUT)], None),
                Err(error) => self.error = Some(error),
            }
        }
    }
}

impl Copier {
    /// Adds a line of the launcher's own to the standard error.
    pub fn say(&self, text: String) {
        self.request(Request::Say(text));
    }

    /// Waits briefly for the pipes that are still open although every rank has ended.
    pub fn allow_stragglers(&self) {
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
