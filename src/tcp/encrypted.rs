//! What a link keeps besides when it has a TLS session.

use std::io::{self, IoSlice, Write};

use socket2::Socket;

use super::driver::FLAGS;
use crate::tls::Session;

#[derive(Debug)]
pub struct Encrypted {
    pub session: Session,
    /// Short writes, which share a record.
    pub clear_text: Vec<u8>,
    /// What the records that wait for the socket held. Half a record is of no use to the other end, so all of it counts
    /// until the socket has taken the last.
    encrypted_bytes: usize,
}

impl Encrypted {
    pub fn new(session: Session) -> Encrypted {
        Encrypted { session, clear_text: Vec::new(), encrypted_bytes: 0 }
    }

    pub fn encrypt(&mut self, head: &[u8], body: &[u8], records: &mut impl Write) -> Result<(), String> {
        self.encrypted_bytes += self.clear_text.len() + head.len() + body.len();
        let result = self.session.encrypt(&[&self.clear_text, head, body], records);
        self.clear_text.clear();
        result
    }

    pub fn handle_all_sent(&mut self) {
        self.encrypted_bytes = 0;
    }

    #[inline]
    pub fn backlog(&self) -> usize {
        self.clear_text.len() + self.encrypted_bytes
    }
}

/// Gives records to the socket without a copy, as far as it takes them, and adds the rest to those that wait.
pub struct SendOrKeep<'a> {
    pub socket: &'a Socket,
    pub waiting: &'a mut Vec<u8>,
}

impl Write for SendOrKeep<'_> {
    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        // An error shows again when the rest is flushed.
        let send = || self.socket.send_vectored_with_flags(records, FLAGS).unwrap_or(0);
        let mut sent = if self.waiting.is_empty() { send() } else { 0 };
        for record in records {
            self.waiting.extend_from_slice(&record[sent.min(record.len())..]);
            sent = sent.saturating_sub(record.len());
        }
        Ok(records.iter().map(|record| record.len()).sum())
    }

    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(record)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
