//! Cuts a connection's incoming bytes into frames, checks each, and hands it on.

use super::message::{Message, Place, Stage};
use super::wire::{FIRST_GROUP_CONTEXT, Frame, HEADER_BYTES, Header, Label, MAX_EAGER_BYTES, OVERHEAD_BYTES};
use super::wire::{WINDOW_BYTES, lane_of};
use super::{ConnId, DirectTarget, Engine};
use crate::{Error, ErrorKind};

/// More unwritten control frames than honest traffic can cause: the other end provokes answers and reads none.
pub(super) const CONTROL_BACKLOG_BYTES: usize = 16 << 20;

/// Why a connection cannot go on.
#[derive(Debug)]
pub enum Fault {
    /// Completes "it sent ".
    Sent(String),
    NoMemory(usize),
}

impl From<String> for Fault {
    fn from(what: String) -> Fault {
        Fault::Sent(what)
    }
}

impl Engine {
    /// Takes the next bytes that arrived on `conn`.
    #[inline(always)]
    pub fn receive(&mut self, conn: ConnId, bytes: &[u8]) {
        let rest = self.express_receive(conn, bytes);
        if !rest.is_empty() {
            self.receive_any(conn, rest);
        }
    }

    #[inline(never)]
    fn receive_any(&mut self, conn: ConnId, bytes: &[u8]) {
        if self.conns[conn].is_open()
            && let Err(fault) = self.parse(conn, bytes)
        {
            self.end_for(conn, fault);
        }
    }

    #[cold]
    pub(super) fn end_for(&mut self, conn: ConnId, fault: Fault) {
        let title = self.conns[conn].title();
        let error = match fault {
            Fault::Sent(what) => Error::new(ErrorKind::Protocol, format!("{title} broke the protocol: it sent {what}")),
            Fault::NoMemory(len) => {
                let cause = std::io::Error::from_raw_os_error(libc::ENOMEM);
                Error::io(format_args!("cannot keep a message of {len} bytes from {title}"), cause)
            }
        };
        self.end(conn, error);
    }

    #[inline]
    fn parse(&mut self, conn: ConnId, mut bytes: &[u8]) -> Result<(), Fault> {
        while !bytes.is_empty() {
            let rx = &mut self.conns[conn].rx;
            if rx.body_left > 0 {
                let (key, (run, rest)) = (rx.body_of, bytes.split_at(rx.body_left.min(bytes.len())));
                self.messages[key as usize].fill(&mut self.arena, run);
                self.handle_direct(conn, run.len());
                bytes = rest;
            } else if rx.partial.is_empty()
                && let Some((header, rest)) = bytes.split_first_chunk()
                && let header = Header::decode(header)
                && let Some(label) = header.eager_label()
            {
                bytes = self.on_eager(conn, label, header.len as usize, rest)?;
            } else {
                bytes = self.gather_frame(conn, bytes)?;
            }
            if !bytes.is_empty() {
                bytes = self.express_receive(conn, bytes);
            }
        }
        Ok(())
    }

    /// Collects a header and its control body, which may come in pieces. Returns the bytes that are left.
    #[inline(never)]
    fn gather_frame<'a>(&mut self, conn: ConnId, mut bytes: &'a [u8]) -> Result<&'a [u8], Fault> {
        let partial = &mut self.conns[conn].rx.partial;
        let mut top_up = |partial: &mut Vec<u8>, len: usize| {
            let (run, rest) = bytes.split_at(len.saturating_sub(partial.len()).min(bytes.len()));
            partial.extend_from_slice(run);
            bytes = rest;
            partial.len() >= len
        };
        top_up(partial, HEADER_BYTES);
        let Some(header) = partial.first_chunk().map(Header::decode) else { return Ok(&[]) };
        if !top_up(partial, HEADER_BYTES + header.control_len()?) {
            return Ok(&[]);
        }
        let frame = Frame::decode(header, &partial[HEADER_BYTES..])?;
        partial.clear();
        self.on_frame(conn, frame)?;
        Ok(bytes)
    }

    fn on_frame(&mut self, conn: ConnId, frame: Frame) -> Result<(), Fault> {
        match frame {
            Frame::Eager { label, len } => self.on_eager(conn, label, len, &[]).map(drop),
            Frame::Offer { label, id, len, sync, zero_copy } => {
                self.check_envelope(conn, &label, len)?;
                self.on_offer(conn, label, len, super::message::Offer { id, sync, zero_copy })
            }
            Frame::Pull { id, registered } => self.on_pull(conn, id, registered),
            Frame::Refuse { id, why } => self.on_refuse(conn, id, why),
            Frame::Data { id, len } => self.on_data(conn, id, len),
            Frame::Registered { id, remote } => self.on_exposed(conn, id, remote),
            Frame::Done { id } => self.on_done(conn, id),
            Frame::Credit { lane, bytes, full } => {
                let lane = &mut self.conns[conn].tx.lanes[lane];
                if bytes > (WINDOW_BYTES - lane.credit_bytes) as u64 {
                    return Err(format!("{bytes} bytes of credit that were never taken").into());
                }
                (lane.credit_bytes, lane.full) = (lane.credit_bytes + bytes as usize, full);
                if !lane.queue.is_empty() {
                    self.mark_dirty(conn);
                }
                Ok(())
            }
            Frame::Ready => {
                self.conns[conn].heard = true;
                Ok(())
            }
            Frame::LeftAck { context } => {
                self.check_notice(conn, context)?;
                self.on_left_ack(conn, context);
                Ok(())
            }
            Frame::Left { context, .. } | Frame::Lost { context, .. } | Frame::Broken { context, .. } => {
                self.check_notice(conn, context)?;
                self.on_notice(conn, context, frame)
            }
        }
    }

    fn check_notice(&self, conn: ConnId, context: u64) -> Result<(), Fault> {
        let valid = match self.conns[conn].peer {
            Some(_) => context == 0,
            None => context >= FIRST_GROUP_CONTEXT && lane_of(context) == 0,
        };
        if valid { Ok(()) } else { Err(format!("a notice about the foreign context {context}").into()) }
    }

    /// Keeps peers out of groups, and messages within the agreed size.
    #[inline(always)]
    fn check_envelope(&self, conn: ConnId, label: &Label, len: u64) -> Result<(), Fault> {
        let conn = &self.conns[conn];
        let valid = match &conn.peer {
            Some(peer) => label.context < FIRST_GROUP_CONTEXT && lane_of(label.context) == 0 && !peer.left,
            None => label.context >= FIRST_GROUP_CONTEXT,
        };
        match (valid, len <= conn.max_message_bytes) {
            (true, true) => Ok(()),
            (false, _) => Err(format!("a message in the closed or foreign context {}", label.context).into()),
            (_, false) => Err(format!("a message of {len} bytes, where {} may", conn.max_message_bytes).into()),
        }
    }

    /// An eager header has come, with `rest` behind it. Returns the bytes that are left.
    #[inline(always)]
    fn on_eager<'a>(&mut self, conn: ConnId, label: Label, len: usize, rest: &'a [u8]) -> Result<&'a [u8], Fault> {
        self.check_envelope(conn, &label, len as u64)?;
        let (lane, cost) = (lane_of(label.context), len + OVERHEAD_BYTES);
        let window = &self.conns[conn].rx.lanes[lane];
        if len > MAX_EAGER_BYTES || window.held_bytes + window.owed_bytes + cost > WINDOW_BYTES {
            return Err(format!("an eager message of {len} bytes without the credit for it").into());
        }
        self.conns[conn].stats.received.count(len);
        let order = self.next_order();
        if let Some((body, rest)) = rest.split_at_checked(len)
            && self.deliver_whole(conn, label, order, body)
        {
            self.owe(conn, lane, cost);
            return Ok(rest);
        }
        let key = self.messages.insert(Message::new(conn, label, order, len, Stage::Copying)) as u32;
        self.keep_eager(key)?;
        self.expect_body(conn, key, len);
        Ok(rest)
    }

    /// The next `len` bytes belong to message `key`.
    pub(super) fn expect_body(&mut self, conn: ConnId, key: u32, len: usize) {
        let rx = &mut self.conns[conn].rx;
        (rx.body_of, rx.body_left) = (key, len);
        self.handle_direct(conn, 0);
    }

    /// Where the next bytes of `conn` belong, if at least `worthwhile` of them can go there as they are.
    pub fn direct_target(&mut self, conn: ConnId, worthwhile: usize) -> Option<DirectTarget<'_>> {
        let conn = &self.conns[conn];
        if conn.rx.body_left < worthwhile.max(1) || !conn.is_open() {
            return None;
        }
        let message = &mut self.messages[conn.rx.body_of as usize];
        match &mut message.place {
            Place::Own(storage) => Some(DirectTarget::Append(storage, conn.rx.body_left)),
            Place::Range(range, None) => {
                let bytes = &mut self.arena[range.buffer].as_mut_slice()[range.offset + message.arrived..];
                Some(DirectTarget::Overwrite(&mut bytes[..conn.rx.body_left]))
            }
            _ => None,
        }
    }

    /// `count` bytes were put where [`Engine::direct_target`] said.
    pub fn handle_direct(&mut self, conn: ConnId, count: usize) {
        let rx = &mut self.conns[conn].rx;
        rx.body_left -= count;
        let (key, message) = (rx.body_of, &mut self.messages[rx.body_of as usize]);
        message.arrived += count;
        if message.arrived == message.len {
            self.complete(key);
        }
    }
}
