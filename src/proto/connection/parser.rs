//! Cuts a connection's incoming bytes into frames.

use crate::proto::ids::MessageId;
use crate::proto::wire::{Frame, HEADER_BYTES, Header, Version};

#[derive(Debug, Default)]
pub struct Parser {
    /// The start of a header, or of a control frame, whose rest has not arrived.
    partial: Vec<u8>,
    /// The next `body_left` bytes are this message's. If it no longer exists, they are skipped.
    body_of: MessageId,
    body_left: usize,
}

impl Parser {
    /// Whether the next byte starts a frame.
    #[inline]
    pub fn is_between_frames(&self) -> bool {
        self.partial.len() | self.body_left == 0
    }

    /// The message whose bytes come next, and how many of them.
    #[inline]
    pub fn body(&self) -> Option<(MessageId, usize)> {
        (self.body_left > 0).then_some((self.body_of, self.body_left))
    }

    pub fn expect_body(&mut self, message: MessageId, len: usize) {
        (self.body_of, self.body_left) = (message, len);
    }

    /// Counts `len` bytes of the body as taken, and says whose they are.
    pub fn advance_body(&mut self, len: usize) -> MessageId {
        self.body_left -= len;
        self.body_of
    }

    /// Takes a header and its control body off the front of `bytes`. If they are not all there, it keeps what is.
    pub fn next_frame(&mut self, bytes: &mut &[u8], version: Version) -> Result<Option<Frame>, String> {
        self.top_up(bytes, HEADER_BYTES);
        let Some(header) = self.partial.first_chunk().map(Header::decode) else { return Ok(None) };
        let len = HEADER_BYTES + header.control_len(version)?;
        self.top_up(bytes, len);
        if self.partial.len() < len {
            return Ok(None);
        }
        let frame = Frame::decode(header, &self.partial[HEADER_BYTES..], version);
        self.partial.clear();
        frame.map(Some)
    }

    fn top_up(&mut self, bytes: &mut &[u8], len: usize) {
        let (run, rest) = bytes.split_at(len.saturating_sub(self.partial.len()).min(bytes.len()));
        self.partial.extend_from_slice(run);
        *bytes = rest;
    }
}
