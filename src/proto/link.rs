//! The contract that links fulfil.

use std::sync::Arc;

use bytes::Bytes;

use super::ids::{ConnId, GroupId};
use super::wire::{Remote, ZeroCopy};
use crate::memory::{Payload, Storage, WindowMemory};

/// The links of all connections, as the engine sees them.
///
/// A link is an ordered, reliable stream of bytes with flow control of its own; it knows nothing of frames. Whoever
/// holds the links feeds what arrives to [`Engine::handle_bytes`](super::Engine::handle_bytes), flushes after writes, and calls
/// [`Engine::handle_room`](super::Engine::handle_room) when a full link has room.
///
/// The methods with defaults move large messages without a copy. A link owns whatever memory its hardware may touch,
/// so the engine hands buffers over and gets them back. Either end may decline; the message then travels as bytes.
pub trait Links {
    /// Copies a prefix of `head` followed by `body`, and returns its length: 0 if there is no room.
    fn write(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize;

    /// Whether the link would rather keep a body of `len` bytes until it is delivered than copy it.
    fn would_keep(&self, _conn: ConnId, _len: usize) -> bool {
        false
    }

    /// As [`Links::write`], for such a body.
    fn write_kept(&mut self, conn: ConnId, head: &[u8], body: &Bytes) -> usize {
        self.write(conn, head, body)
    }

    /// How many written bytes are not yet with the kernel, the ring or the adapter.
    fn backlog(&self, conn: ConnId) -> usize;

    /// About how many written bytes might be lost if this process ended now; 0 only if none would be.
    fn undelivered(&mut self, conn: ConnId) -> usize;

    /// How the other end could come by `payload` without a copy.
    fn zero_copy(&self, _conn: ConnId, _payload: &Payload) -> ZeroCopy {
        ZeroCopy::None
    }

    /// Whether `payload` lies in memory that stays registered, so that its address costs nothing and can go in the offer.
    fn is_registered(&self, _conn: ConnId, _payload: &Payload) -> bool {
        false
    }

    /// Whether any memory is as good as that.
    fn needs_no_registration(&self, _conn: ConnId) -> bool {
        false
    }

    /// A copy, in such memory, of bytes that a link may not keep; if it would rather have them read than write them.
    fn stage(&mut self, _conn: ConnId, _bytes: &[u8]) -> Option<Payload> {
        None
    }

    /// Makes `payload` reachable from the other end until [`Links::deregister`]. `None` means that this takes a while,
    /// and ends in [`Engine::handle_registered`](super::Engine::handle_registered); never so for a view, or for what
    /// [is registered](Links::is_registered).
    fn register(&mut self, _conn: ConnId, _id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        Err(payload)
    }

    /// Ends a registration. `taken` says whether the other end used it; if so, the link may drop the payload itself.
    fn deregister(&mut self, _conn: ConnId, _id: u64, _taken: bool) -> Option<Payload> {
        None
    }

    /// Starts to read `len` registered bytes into the empty `storage`, which comes back through
    /// [`Engine::handle_fetched`](super::Engine::handle_fetched). If it is the library's, another may come in its place.
    fn fetch(&mut self, _conn: ConnId, _id: u64, _at: Remote, _len: usize, storage: Storage) -> Result<(), Storage> {
        Err(storage)
    }

    /// The `len` registered bytes, where they are.
    fn view(&mut self, _conn: ConnId, _at: Remote, _len: usize) -> Option<Bytes> {
        None
    }

    /// Whether the link can read and write the other end's windows by itself.
    fn is_one_sided(&self, _conn: ConnId) -> bool {
        false
    }

    /// Lets the other end read and write `memory`, which the link keeps until [`Links::deregister_window`] or its end.
    fn register_window(&mut self, _conn: ConnId, _context: u64, _memory: &Arc<WindowMemory>) -> Option<Remote> {
        None
    }

    fn deregister_window(&mut self, _conn: ConnId, _context: u64) {}

    /// Starts an access to a window that the other end has registered. Accesses end in order, through
    /// [`Engine::handle_accessed`](super::Engine::handle_accessed), unless the link ends first.
    fn access(&mut self, _conn: ConnId, _token: AccessToken, _at: Remote, what: OneSided) -> Result<(), OneSided> {
        Err(what)
    }
}

/// What an adapter is to do in another process's memory.
#[derive(Debug)]
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-bundled")), allow(dead_code, reason = "only RDMA has it"))]
pub enum OneSided {
    /// So many bytes, at least one.
    Read(usize),
    /// One run of bytes, at least one.
    Write(Payload),
    /// It only ends after the accesses before it.
    Nothing,
}

/// What comes back from it.
#[derive(Debug)]
#[cfg_attr(not(any(feature = "verbs", feature = "verbs-bundled")), allow(dead_code, reason = "only RDMA has it"))]
pub enum Accessed {
    Read(Storage),
    Written(Payload),
    Nothing,
}

/// Says what an access was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessToken {
    /// The access with this number to the window that this group serves.
    Access(GroupId, u32),
    /// It follows all accesses to the window with this context on the wire, which the other end may then deregister.
    Last(u64),
}

/// Where the next bytes of a connection belong, so that a link can put them there itself.
#[derive(Debug)]
pub enum DirectTarget<'a> {
    /// Up to this many, behind what the storage holds.
    Append(&'a mut Storage, usize),
    /// From the start of the slice.
    Overwrite(&'a mut [u8]),
}

impl DirectTarget<'_> {
    /// How many bytes fit.
    pub fn len(&self) -> usize {
        match self {
            DirectTarget::Append(_, len) => *len,
            DirectTarget::Overwrite(bytes) => bytes.len(),
        }
    }
}
