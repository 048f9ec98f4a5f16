//! PMI-1, the line protocol of MPICH's Hydra and of `srun --mpi=pmi2`.

use std::{
    fmt,
    io::{self, BufRead, BufReader, Read},
    os::{
        fd::{FromRawFd, RawFd},
        unix::net::UnixStream,
    },
};

use rustix::net::SendFlags;

use super::store::Store;
use crate::{Error, ErrorKind, Result};

const LONGEST_REPLY_BYTES: u64 = 4096;

pub(super) struct Pmi {
    stream: BufReader<UnixStream>,
    rank: usize,
    size: usize,
    /// The launcher's name for the job's store.
    space: String,
}

impl Pmi {
    pub fn open(fd: RawFd, rank: usize, size: usize) -> Result<Pmi> {
        let stream =
            duplicate_socket(fd).map_err(|error| failed(format_args!("PMI_FD={fd} is not usable: {error}")))?;
        let mut pmi = Pmi { stream: BufReader::new(stream), rank, size, space: String::new() };
        pmi.ask("init", " pmi_version=1 pmi_subversion=1", "cmd")?;
        pmi.space = pmi.ask("get_my_kvsname", "", "kvsname")?;
        Ok(pmi)
    }

    /// Sends a request, and returns the field `wanted` of the reply. Errors quote neither, as they may hold the secret.
    fn ask(&mut self, command: &str, arguments: &str, wanted: &str) -> Result<String> {
        let failed = |why: &dyn fmt::Display| failed(format_args!("the PMI request {command:?} failed: {why}"));
        // Slurm reads once for each request, so the line must leave in one piece.
        let request = format!("cmd={command}{arguments}\n");
        let sent = rustix::net::send(self.stream.get_ref(), request.as_bytes(), SendFlags::NOSIGNAL);
        sent.map_err(|error| failed(&error))?;
        let mut reply = String::new();
        (&mut self.stream).take(LONGEST_REPLY_BYTES).read_line(&mut reply).map_err(|error| failed(&error))?;
        let field = |name: &str| reply.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        match (field("rc").unwrap_or("0"), field(wanted)) {
            _ if reply.is_empty() => Err(failed(&"the launcher hung up")),
            _ if !reply.ends_with('\n') => Err(failed(&"the reply is cut short, or too long")),
            ("0", Some(value)) => Ok(value.to_owned()),
            ("0", None) => Err(failed(&format_args!("the reply has no {wanted:?}"))),
            (code, _) => Err(failed(&format_args!("the launcher answered with code {code}"))),
        }
    }
}

impl Store for Pmi {
    fn rank_and_size(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let arguments = format!(" kvsname={} key=tagwire-{key}-{} value={value}", self.space, self.rank);
        self.ask("put", &arguments, "cmd").map(drop)
    }

    fn fence(&mut self) -> Result<()> {
        self.ask("barrier_in", "", "cmd").map(drop)
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String> {
        self.ask("get", &format!(" kvsname={} key=tagwire-{key}-{rank}", self.space), "value")
    }

    fn finish(&mut self) -> Result<()> {
        self.ask("finalize", "", "cmd").map(drop)
    }
}

/// A copy of an inherited descriptor, which is not ours to close, and which a wrapper may have closed or replaced.
fn duplicate_socket(fd: RawFd) -> io::Result<UnixStream> {
    // SAFETY: `fcntl` takes any number, and leaves the original alone.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let stream = unsafe { UnixStream::from_raw_fd(copy) };
    // This fails for anything but a connected Unix socket.
    stream.peer_addr()?;
    Ok(stream)
}

fn failed(what: fmt::Arguments<'_>) -> Error {
    let advice = "start the program directly under the launcher, or set TAGWIRE_ROOT to host:port on rank 0's machine";
    Error::new(ErrorKind::Config, format!("{what}; {advice}"))
}
