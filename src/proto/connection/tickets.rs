//! What the holder of a send's ticket can do with it.

use super::send::{Body, Send, SendState, SendTicket};
use super::sender::{self, Shared};
use super::{Connection, Connections};
use crate::proto::ids::{ConnId, SendId, WaiterId};
use crate::proto::link::Links;
use crate::proto::output::{FailureReport, Notice, Owner};
use crate::proto::stats::{Other, Unfinished, WaitKind};
use crate::proto::wire::{Envelope, Frame, Lane, Version};
use crate::{Error, Result};

impl Connections {
    /// Whether the send has ended. `error_in` is asked whether one that is still in the link has failed.
    #[inline]
    pub fn is_sent(
        &mut self,
        links: &impl Links,
        ticket: &mut SendTicket,
        error_in: impl FnOnce(ConnId, &Connection, u64) -> Option<Error>,
    ) -> bool {
        match *ticket {
            SendTicket::Written { conn, mark, .. } if self[conn].sender.has_left(links, mark) => true,
            SendTicket::Written { conn, context, .. } => {
                error_in(conn, &self[conn], context).map(|error| *ticket = SendTicket::Failed(error)).is_some()
            }
            SendTicket::Pending(id) => self.shared.sends[id].is_done(),
            SendTicket::Failed(_) => true,
        }
    }

    /// Has `waiter` woken when the send, which has not ended, does.
    pub fn park_send(&mut self, ticket: &mut SendTicket, waiter: WaiterId) {
        match *ticket {
            SendTicket::Written { conn, context, mark } => {
                let (envelope, state) = (Envelope { context, tag: 0, aux: 0 }, SendState::Draining { mark });
                let (sender, Shared { sends, .. }) = self.sender(conn);
                let id = sends.insert(Send::new(conn, envelope, Body::default(), state, Owner::Parked(waiter)));
                sender.await_draining(sends, id, mark);
                *ticket = SendTicket::Pending(id);
            }
            SendTicket::Pending(id) => self.shared.sends[id].owner = Owner::Parked(waiter),
            SendTicket::Failed(_) => {}
        }
    }

    /// The result of a send that has ended. The ticket is spent.
    #[inline]
    pub fn collect_send(&mut self, ticket: &SendTicket) -> Result<()> {
        match *ticket {
            SendTicket::Written { .. } => Ok(()),
            SendTicket::Failed(ref error) => Err(error.clone()),
            SendTicket::Pending(id) => self.take_result(id),
        }
    }

    fn take_result(&mut self, id: SendId) -> Result<()> {
        if let Some(error) = self.shared.sends[id].overtaken_by.take() {
            self.abandon_send(&SendTicket::Pending(id));
            return Err(error);
        }
        let Some(Send { state: SendState::Done(result), envelope, .. }) = self.shared.sends.remove(id) else {
            unreachable!("only ended sends are collected")
        };
        result.inspect_err(|error| {
            let (context, error, report) = (envelope.context, error.clone(), FailureReport::Made);
            self.shared.out.notices.push_front(Notice::SendFailed { context, error, report });
        })
    }

    /// Lets the send run to its end without a future.
    pub fn abandon_send(&mut self, ticket: &SendTicket) {
        let SendTicket::Pending(id) = *ticket else { return };
        let send = &mut self.shared.sends[id];
        send.owner = Owner::Nobody;
        if let SendState::Done(result) = &send.state {
            let result = result.clone();
            sender::report(&mut self.shared, id, result);
        }
    }

    /// Has a send whose bytes are in one run go on from a copy of them. Without memory for a long one it goes on as it
    /// was, which its lender waits for.
    pub fn copy_body(&mut self, ticket: &SendTicket) {
        let SendTicket::Pending(id) = *ticket else { return };
        let body = &mut self.shared.sends[id].body;
        let copy = match body {
            Body::Lent(short) => Some(short[..].into()),
            Body::Owned(payload) => payload.copy_in_one_run(),
        };
        copy.into_iter().for_each(|copy| *body = Body::Owned(copy));
    }

    pub fn mark_borrowed(&mut self, ticket: &SendTicket) {
        if let SendTicket::Pending(id) = *ticket {
            self.shared.sends[id].is_borrowed = true;
        }
    }

    /// Withdraws the send if nothing of it has left, and says whether it will never arrive. Otherwise it is abandoned.
    pub fn cancel_send(&mut self, ticket: &SendTicket) -> bool {
        self.abandon_send(ticket);
        let SendTicket::Pending(id) = *ticket else { return matches!(ticket, SendTicket::Failed(_)) };
        let Some(conn) = self.shared.sends.get(id).filter(|send| send.is_queued()).map(|send| send.conn) else {
            return false;
        };
        let (sender, shared) = self.sender(conn);
        sender.withdraw(shared, id, Ok(()))
    }

    /// Gives up the call with this number; `request` is its send, unless that was collected. The payloads of such calls
    /// are kept up to `most_bytes`, in case the other end has room for them.
    pub fn cancel_call(&mut self, conn: ConnId, call: u64, request: Option<&SendTicket>, most_bytes: usize) {
        if request.is_some_and(|ticket| self.cancel_send(ticket)) || self[conn].agreement.version < Version::V2 {
            return;
        }
        self.post(conn, &Frame::Cancel { call });
        if let Some(&SendTicket::Pending(id)) = request
            && self.shared.sends.contains_key(id)
        {
            let (sender, shared) = self.sender(conn);
            sender.keep_cancelled(shared, id, most_bytes);
        }
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Unfinished> {
        self.shared.sends.values().filter_map(|send| {
            let (conn, lane) = (self.get(send.conn)?, Lane::of(send.envelope.context));
            let is_offered = matches!(send.state, SendState::Offered) || send.offered_at.is_some();
            let state = match send.state {
                SendState::Done(_) => return None,
                SendState::Queued if !conn.is_open() => "waits for the connection",
                SendState::Queued if conn.sender.waits_for_credit(lane) => "waits for credit",
                SendState::Queued => "waits for its turn",
                _ if is_offered && (send.sync || send.kept) => "waits for a receive",
                _ if is_offered => "waits for a receive, or for room in the receiver's budget",
                SendState::Draining { .. } => "waits for room in the link",
                _ => "is under way",
            };
            // Of a send that the link has taken, the engine may have forgotten which message it was.
            let known = !matches!(send.state, SendState::Draining { .. });
            let (mask, len) = (if known { u64::MAX } else { 0 }, known.then_some(send.len));
            Some(Unfinished {
                kind: WaitKind::Send,
                envelope: send.envelope,
                mask,
                other: Some(Other::Connection(send.conn)),
                len,
                state,
            })
        })
    }
}
