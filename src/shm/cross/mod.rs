//! Copies a long message straight from its sender's memory to its receiver's, between ends that trust each other.
//!
//! The receiver reads it piece by piece from the front. A sender that has nothing else to do writes pieces from the
//! back, so that two cores copy at once, unless the receiver has found that it is faster alone. A sender that is busy or
//! asleep holds nobody up. Whatever fails, at any point, the receiver declines, and the whole message comes through the ring.
//!
//! Invariants:
//! - A sender clears its token before it frees a message that it has named, and every read ends with that token.
//! - A buffer that the other end may be writing is kept until that end has said it is done, or has hung up.

mod choice;
mod notices;
mod pieces;
mod process;

use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use self::choice::Choice;
pub use self::choice::LONG_RECORD_BYTES;
use self::notices::Notices;
use self::pieces::{Lean, Pieces, Slower};
pub(super) use self::process::{Process, Proof};
use crate::memory::{Payload, Segment, Storage};
use crate::proto::wire::Remote;
use crate::signals::spawn_without_signals;
use crate::transport::Jobs;

/// For a shorter message the system calls cost more than a second copy does.
const SHORTEST_BYTES: usize = 64 << 10;

/// Whether this process may read at all, and whether it may write. Yama may still forbid both between two processes.
pub fn probe() -> [io::Result<()>; 2] {
    let (word, mut target) = (1u64, 0u8);
    let proof = Proof { address: (&raw const word).expose_provenance() as u64, word };
    // SAFETY: `target` is there to be written.
    let written = unsafe { Process::own().write((&raw mut target).expose_provenance() as u64, &[1], proof) };
    [Process::own().read(0, &mut [], proof), written]
}

#[derive(Debug)]
struct Fetch {
    offer: u64,
    address: u64,
    len: usize,
    storage: Storage,
}

/// Of the first fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Unposted,
    Reading {
        since: Instant,
    },
    /// A piece could not be read.
    Failed,
}

/// What one step has done.
#[derive(Debug, Default)]
pub struct Step {
    pub copied_bytes: usize,
    /// The offer's id, and its storage, which is still empty if the fetch was declined.
    pub fetched: Option<(u64, Storage)>,
}

#[derive(Debug)]
pub struct Cross {
    segment: Arc<Segment>,
    side: usize,
    other: Process,
    /// Its name in logs.
    peer: Arc<str>,
    may_read: bool,
    may_write: bool,
    /// This end's messages that the other may read, by the id of the offer.
    named: HashMap<u64, Payload>,
    fetches: VecDeque<Fetch>,
    stage: Stage,
    choice: Choice,
    /// It changes only between fetches.
    lean: Lean,
}

impl Cross {
    pub fn new(segment: &Arc<Segment>, side: usize, socket: &UnixStream, peer: Arc<str>) -> Option<Cross> {
        let (other, ours) = (Process::behind(socket)?, Notices::of(segment, side));
        ours.set_token(getrandom::u64().ok()? | 1);
        ours.set_wants_offers(true);
        let (named, fetches, choice, lean) = Default::default();
        let segment = segment.clone();
        Some(Cross {
            segment,
            side,
            other,
            peer,
            may_read: true,
            may_write: true,
            named,
            fetches,
            stage: Stage::Unposted,
            choice,
            lean,
        })
    }

    fn ours(&self) -> &Notices {
        Notices::of(&self.segment, self.side)
    }

    fn theirs(&self) -> &Notices {
        Notices::of(&self.segment, 1 - self.side)
    }

    /// Whether the other end would read `payload`.
    pub fn suits(&self, payload: &Payload) -> bool {
        let (run, len) = payload.first_run();
        len >= SHORTEST_BYTES && run.len() == len && self.theirs().wants_offers()
    }

    pub fn register(&mut self, offer: u64, payload: Payload) -> Result<Remote, Payload> {
        let (run, len) = payload.first_run();
        // A short payload's bytes may move with it.
        if len < SHORTEST_BYTES || run.len() < len {
            return Err(payload);
        }
        let address = run.as_ptr().expose_provenance() as u64;
        self.named.insert(offer, payload);
        Ok(Remote { address, key: 0 })
    }

    pub fn deregister(&mut self, offer: u64) -> Option<Payload> {
        self.named.remove(&offer)
    }

    pub fn fetch(&mut self, offer: u64, at: Remote, len: usize, storage: Storage) {
        self.fetches.push_back(Fetch { offer, address: at.address, len, storage });
    }

    /// A record of at least [`LONG_RECORD_BYTES`] has been read from the ring.
    pub fn handle_record(&mut self, len: usize) {
        self.choice.handle_record(len, Instant::now);
        self.publish_wish();
    }

    fn publish_wish(&self) {
        self.ours().set_wants_offers(self.may_read && self.choice.wants_offers());
    }

    /// Whether [`Cross::step`] may find work without a frame coming first.
    pub fn is_in_use(&self) -> bool {
        !(self.fetches.is_empty() && self.named.is_empty())
    }

    /// Whether it would find some now.
    pub fn has_work(&self) -> bool {
        let request = &self.ours().request;
        let may_go_on = |fetch: &Fetch| {
            self.stage == Stage::Unposted
                || request.has_free_piece()
                || request.outcome(Pieces::of(fetch.len, self.lean)).is_some()
        };
        self.fetches.front().is_some_and(may_go_on) || (self.may_write && self.theirs().request.wants_help())
    }

    /// Copies one piece at most. `wake` is called when the other end has something new to see.
    pub fn step(&mut self, jobs: &mut Jobs, wake: impl Fn()) -> Step {
        match self.read_piece(jobs, &wake) {
            Step { copied_bytes: 0, fetched: None } => {
                Step { copied_bytes: self.write_piece(jobs, &wake), fetched: None }
            }
            step => step,
        }
    }

    fn read_piece(&mut self, jobs: &mut Jobs, wake: impl Fn()) -> Step {
        let Some(fetch) = self.fetches.front_mut() else { return Step::default() };
        let (request, pieces) = (&Notices::of(&self.segment, self.side).request, Pieces::of(fetch.len, self.lean));
        if self.stage == Stage::Unposted {
            let since = Instant::now();
            if !(self.may_read && self.choice.accepts(fetch.len, since)) {
                return Step { copied_bytes: 0, fetched: self.take_first() };
            }
            let address = fetch.storage.spare()[..fetch.len].as_mut_ptr().expose_provenance() as u64;
            request.post(fetch.offer, address, pieces, self.choice.wants_help());
            self.stage = Stage::Reading { since };
            if self.choice.wants_help() {
                wake();
            }
        }
        // A sender that has a message of ours to read will hardly help.
        let expects_help = self.choice.wants_help() && self.named.is_empty();
        let bytes = pieces.bytes(request.claim_first(if expects_help { 1 } else { pieces.per_step() }));
        if !bytes.is_empty() {
            let (from, proof) =
                (fetch.address.wrapping_add(bytes.start as u64), Notices::of(&self.segment, 1 - self.side).proof());
            if let Err(cause) = self.other.read(from, &mut fetch.storage.spare()[bytes.clone()], proof) {
                jobs.log_fallback(&self.peer, cause, "cannot read its memory, so the ring is used");
                request.claim_all();
                (self.stage, self.may_read) = (Stage::Failed, false);
            }
        }
        let outcome = if request.has_free_piece() { None } else { request.outcome(pieces) };
        if let (Some(true), Stage::Reading { since }) = (outcome, self.stage) {
            // SAFETY: this end or the other has written every piece.
            unsafe { fetch.storage.advance(fetch.len) };
            self.choice.handle_direct_copy(fetch.len, since.elapsed());
            if request.was_helped() {
                self.lean.handle_copy(if bytes.is_empty() { Slower::Helper } else { Slower::Reader });
            }
        }
        Step { copied_bytes: bytes.len(), fetched: outcome.and_then(|_| self.take_first()) }
    }

    fn take_first(&mut self) -> Option<(u64, Storage)> {
        self.stage = Stage::Unposted;
        self.publish_wish();
        self.fetches.pop_front().map(|fetch| (fetch.offer, fetch.storage))
    }

    /// Returns how many bytes it wrote.
    fn write_piece(&mut self, jobs: &mut Jobs, wake: impl Fn()) -> usize {
        let theirs = Notices::of(&self.segment, 1 - self.side);
        let Some((offer, address, index)) = self.may_write.then(|| theirs.request.claim_last()).flatten() else {
            return 0;
        };
        let all = self.named.get(&offer).map_or(&[][..], |payload| payload.run_at(0));
        let bytes = Pieces::of(all.len(), theirs.request.lean()).bytes(index..index + 1);
        let written = match bytes.is_empty() {
            true => Err(io::Error::other("it asked for a piece that no message has")),
            // SAFETY: the other end keeps a buffer of the message's length there until the piece is reported.
            false => unsafe {
                self.other.write(address.wrapping_add(bytes.start as u64), &all[bytes.clone()], theirs.proof())
            },
        };
        theirs.request.report(written.is_ok());
        wake();
        if let Err(cause) = written {
            jobs.log_fallback(&self.peer, cause, "cannot write its memory, so it reads alone");
            self.may_write = false;
        }
        bytes.len()
    }

    /// Ends all copies, and returns the payloads that were registered.
    pub fn stop(&mut self, socket: &UnixStream) -> impl Iterator<Item = Payload> {
        self.ours().set_token(0);
        self.ours().request.claim_all();
        if self.stage != Stage::Unposted
            && let Some(fetch) = self.fetches.pop_front()
            && self.ours().request.outcome(Pieces::of(fetch.len, self.lean)).is_none()
        {
            keep_until_hang_up(fetch.storage, socket);
        }
        self.stage = Stage::Unposted;
        self.named.drain().map(|(_, payload)| payload)
    }
}

/// The other end is writing to `buffer`, and may be stopped. Without a descriptor or a thread, the buffer is leaked.
#[cold]
fn keep_until_hang_up(buffer: Storage, socket: &UnixStream) {
    let buffer = ManuallyDrop::new(buffer);
    let Ok(mut socket) = socket.try_clone() else { return };
    let _ = socket.shutdown(Shutdown::Write);
    let _ = spawn_without_signals("tagwire-linger", move || {
        let ended = socket.set_nonblocking(false).and_then(|()| io::copy(&mut socket, &mut io::sink()));
        if ended.err().is_none_or(|error| error.kind() == io::ErrorKind::ConnectionReset) {
            drop(ManuallyDrop::into_inner(buffer));
        }
    });
}

#[cfg(test)]
mod tests;
