//! Links that lead nowhere.

use bytes::Bytes;

use crate::memory::{Payload, Storage};
use crate::proto::wire::{Envelope, Frame, Header, MAX_DATA_BYTES, Remote, Version, ZeroCopy};
use crate::proto::{ConnId, Links};

pub const MAX_MESSAGE_BYTES: usize = 2 * MAX_DATA_BYTES;
pub static ZEROS: [u8; MAX_MESSAGE_BYTES] = [0; MAX_MESSAGE_BYTES];

/// A read that the engine has started.
#[derive(Debug)]
pub struct Fetch {
    pub conn: ConnId,
    pub id: u64,
    pub len: usize,
    pub storage: Storage,
}

/// Links that throw away what they have room for.
#[derive(Debug, Default)]
pub struct Drain {
    pub room_bytes: usize,
    /// They offer and take part in transfers without a copy.
    pub registers: bool,
    pub fetching: Vec<Fetch>,
    /// The envelope and length of the last eager message. A collective takes only an answer with the same.
    pub last_eager: Option<(Envelope, usize)>,
    /// Control frames that were written, for the other ends to answer.
    pub unanswered: Vec<(ConnId, Frame)>,
    /// A rank's connection to itself, which always has room and always copies, and what was written to it.
    pub loopback: Option<(ConnId, Vec<u8>)>,
    registered: Vec<(ConnId, u64, Payload)>,
}

impl Drain {
    pub fn hang_up(&mut self, conn: ConnId) {
        self.unanswered.retain(|frame| frame.0 != conn);
        self.fetching.retain(|fetch| fetch.conn != conn);
        self.registered.retain(|registered| registered.0 != conn);
    }
}

/// Takes the first frame off `bytes`, if they start with a whole one that carries no message bytes.
fn take_control_frame(bytes: &mut &[u8]) -> Option<Frame> {
    let (header, rest) = bytes.split_first_chunk()?;
    let header = Header::decode(header);
    let (body, rest) = rest.split_at_checked(header.control_len(Version::V2).ok()?)?;
    *bytes = rest;
    Frame::decode(header, body, Version::V2).ok()
}

impl Links for Drain {
    fn write(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        if let Some((_, written)) = self.loopback.as_mut().filter(|own| own.0 == conn) {
            [head, body].into_iter().for_each(|bytes| written.extend_from_slice(bytes));
            return head.len() + body.len();
        }
        self.last_eager = head.first_chunk().and_then(|head| Header::decode(head).as_eager()).or(self.last_eager);
        let count = self.room_bytes.min(head.len() + body.len());
        self.room_bytes -= count;
        if head.is_empty() {
            let mut written = &body[..count];
            self.unanswered.extend(std::iter::from_fn(|| Some((conn, take_control_frame(&mut written)?))));
        }
        count
    }

    fn backlog(&self, _: ConnId) -> usize {
        0
    }

    fn undelivered(&mut self, _: ConnId) -> usize {
        usize::from(self.room_bytes == 0)
    }

    fn zero_copy(&self, conn: ConnId, _: &Payload) -> ZeroCopy {
        let is_own = self.loopback.as_ref().is_some_and(|own| own.0 == conn);
        if self.registers && !is_own { ZeroCopy::Read } else { ZeroCopy::None }
    }

    fn register(&mut self, conn: ConnId, id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        if !self.registers {
            return Err(payload);
        }
        self.registered.push((conn, id, payload));
        Ok(Some(Remote { address: id, key: 0 }))
    }

    fn deregister(&mut self, conn: ConnId, id: u64, _: bool) -> Option<Payload> {
        self.registered.extract_if(.., |it| (it.0, it.1) == (conn, id)).next().map(|registered| registered.2)
    }

    fn fetch(&mut self, conn: ConnId, id: u64, _: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        if !self.registers {
            return Err(storage);
        }
        self.fetching.push(Fetch { conn, id, len, storage });
        Ok(())
    }

    fn view(&mut self, _: ConnId, _: Remote, len: usize) -> Option<Bytes> {
        self.registers.then(|| Bytes::from_static(&ZEROS[..len]))
    }
}
