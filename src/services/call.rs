//! A call is a posted receive for its reply, and then the send of its request. A reply that finds no receive is thrown
//! away, so a call that was given up leaves nothing behind.

use crate::proto::wire::{Outcome, Version, context};
use crate::proto::{ConnId, Delivery, Engine, Filter, Links, Outgoing, Owner, RecvId, RecvTarget, Route};
use crate::proto::{SendTicket, WaiterId, Wanted};
use crate::{Error, ErrorKind, Payload, Result};

/// A call that has started.
#[derive(Debug)]
pub struct PendingCall {
    conn: ConnId,
    number: u64,
    method: u64,
    /// `None` once it has been sent.
    request: Option<SendTicket>,
    reply: RecvId,
}

impl PendingCall {
    /// `to` has the routes of requests and of replies. The tag of `request` is the method. Its `aux` word is the call's
    /// number, which no other call on the connection may have.
    #[inline]
    pub fn start(
        engine: &mut Engine,
        links: &mut impl Links,
        [to, from]: [Route; 2],
        request: &mut Outgoing,
    ) -> Result<PendingCall> {
        let (number, method) = (request.aux, request.tag);
        let wanted = Wanted { filter: Filter::exact(number), aux: 0, owner: Owner::Future };
        let reply = engine.recv(from, wanted, RecvTarget::Fresh).map_err(|error| error.before_running())?;
        let conn = engine.source_conn(reply).expect("the receive names its source");
        let request = Some(match engine.send(links, to, request, Owner::Future) {
            SendTicket::Failed(error) => SendTicket::Failed(error.before_running()),
            ticket => ticket,
        });
        Ok(PendingCall { conn, number, method, request, reply })
    }

    /// The routes of a peer's requests and replies.
    #[inline]
    pub fn routes_to(conn: ConnId) -> [Route; 2] {
        [context::REQUEST, context::REPLY].map(|context| Route::peer(Some(conn), context))
    }

    pub fn conn(&self) -> ConnId {
        self.conn
    }

    /// Whether [`PendingCall::collect`] may be called.
    #[inline]
    pub fn has_ended(&mut self, engine: &mut Engine, links: &impl Links) -> bool {
        // A request that is only in the link's backlog ends with the reply, or with the connection.
        if let Some(ticket @ SendTicket::Pending(_)) = &mut self.request
            && engine.is_sent(links, ticket)
        {
            self.request = engine.collect_send(ticket).err().map(SendTicket::Failed);
        }
        matches!(self.request, Some(SendTicket::Failed(_))) || engine.is_received(self.reply)
    }

    /// Has `waiter` woken when the call has got further.
    pub fn park(&mut self, engine: &mut Engine, waiter: WaiterId) {
        if let Some(ticket @ SendTicket::Pending(_)) = &mut self.request {
            engine.park_send(ticket, waiter);
        }
        engine.park_recv(self.reply, waiter);
    }

    /// The reply of a call that has ended, which spends it.
    #[inline]
    pub fn collect(&self, engine: &mut Engine) -> Result<Delivery> {
        if let Some(SendTicket::Failed(error)) = &self.request {
            return Err(self.collect_unsent(engine, error));
        }
        self.request.iter().for_each(|ticket| engine.abandon_send(ticket));
        let reply = engine.collect_recv(self.reply)?;
        if reply.aux == Outcome::Answered as u64 { Ok(reply) } else { Err(self.failure(engine, reply)) }
    }

    /// The request has failed with `error`. The other end may have said since that it did not take it.
    #[cold]
    fn collect_unsent(&self, engine: &mut Engine, error: &Error) -> Error {
        if !engine.is_received(self.reply) {
            engine.cancel_recv(self.reply);
            return error.clone();
        }
        match engine.collect_recv(self.reply) {
            Ok(reply) if reply.aux == Outcome::Declined as u64 => self.failure(engine, reply),
            Err(ending) if !ending.may_have_run() => ending,
            _ => error.clone(),
        }
    }

    #[cold]
    fn failure(&self, engine: &Engine, reply: Delivery) -> Error {
        let (is_rank, is) = (engine.is_rank(self.conn), |outcome: Outcome| reply.aux as u32 == outcome as u32);
        let callee = if is_rank { format!("rank {}", reply.source) } else { engine.title_of(self.conn) };
        let text = |what: &str| format!("a call of method {} failed: {callee} {what}", self.method);
        let error = if is(Outcome::Failed) {
            let (code, said) = ((reply.aux >> 32) as u32, reply.contents.into_storage());
            // It ends up in logs, where control characters could forge lines.
            let said = String::from_utf8_lossy(said.as_slice()).replace(char::is_control, " ");
            Error::failed(code, text(&format!("answered with error {code}: {said}")))
        } else if is(Outcome::Declined) {
            Error::new(ErrorKind::Closed, text("is closing, and has not taken it")).before_running()
        } else if is(Outcome::Dropped) {
            Error::new(ErrorKind::Unavailable, text("dropped the request without answering it"))
        } else if is(Outcome::TooLarge) {
            let what = "has a reply that is too large; raise TAGWIRE_MAX_MESSAGE_SIZE at both ends";
            Error::new(ErrorKind::TooLarge, text(what))
        } else {
            Error::new(ErrorKind::Protocol, text("sent a reply of an unknown kind"))
        };
        if is_rank { error.with_rank(reply.source) } else { error }
    }

    /// Gives the call up, which spends it.
    pub fn cancel(&self, engine: &mut Engine) {
        match (engine.is_received(self.reply), &self.request) {
            (true, request) => request.iter().for_each(|ticket| _ = engine.cancel_send(ticket)),
            (false, request) => engine.cancel_request(self.conn, self.number, request.as_ref()),
        }
        engine.cancel_recv(self.reply);
    }
}

/// A call that a stream has taken, as its callee knows it.
#[derive(Clone, Copy, Debug)]
pub struct TakenCall {
    pub conn: ConnId,
    pub number: u64,
    /// The route of the reply.
    pub caller: Route,
}

impl TakenCall {
    /// A reply whose lower half of `aux` is `outcome`.
    #[inline]
    pub fn reply(&self, outcome: Outcome, code: u32, payload: Payload) -> Outgoing {
        Outgoing::new(self.number, u64::from(code) << 32 | outcome as u64, payload)
    }

    /// Sends `reply`, unless the call has had an answer. A caller is told of a reply that is too large.
    pub fn answer(&self, engine: &mut Engine, links: &mut impl Links, reply: &mut Outgoing) -> SendTicket {
        if !engine.claim_answer(self.conn, self.number) {
            return SendTicket::Failed(Error::new(
                ErrorKind::Closed,
                "the call has had its answer: its service has failed",
            ));
        }
        let mut send =
            |engine: &mut Engine, reply: &mut Outgoing| engine.send(links, self.caller, reply, Owner::Future);
        if reply.aux as u32 == Outcome::Failed as u32 && engine.agreement(self.conn).version < Version::V2 {
            return send(engine, &mut self.reply(Outcome::Dropped, 0, Payload::default()));
        }
        let ticket = send(engine, reply);
        if matches!(&ticket, SendTicket::Failed(error) if error.kind() == ErrorKind::TooLarge) {
            let notice = send(engine, &mut self.reply(Outcome::TooLarge, 0, Payload::default()));
            engine.abandon_send(&notice);
        }
        ticket
    }
}
