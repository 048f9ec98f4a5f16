//! A call is a posted receive for its reply, and then the send of its request. A reply that finds no receive is thrown
//! away, so a call that was given up leaves nothing behind.

use crate::proto::wire::context;
use crate::proto::{ConnId, Delivery, Engine, Filter, Links, Outgoing, Owner, RecvId, RecvTarget, Route};
use crate::proto::{SendTicket, WaiterId, Wanted};
use crate::{Error, ErrorKind, Result};

/// What a reply's `aux` word says.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    Answered = 0,
    Dropped = 1,
    TooLarge = 2,
}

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
        let reply = engine.recv(from, wanted, RecvTarget::Fresh)?;
        let conn = engine.source_conn(reply).expect("the receive names its source");
        let request = Some(engine.send(links, to, request, Owner::Future));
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
            engine.cancel_recv(self.reply);
            return Err(error.clone());
        }
        self.request.iter().for_each(|ticket| engine.abandon_send(ticket));
        let reply = engine.collect_recv(self.reply)?;
        if reply.aux == Outcome::Answered as u64 {
            Ok(reply)
        } else {
            Err(failure(self.method, &reply, engine.is_rank(self.conn)))
        }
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

#[cold]
fn failure(method: u64, reply: &Delivery, is_rank: bool) -> Error {
    let (kind, what) = match reply.aux {
        aux if aux == Outcome::Dropped as u64 => (ErrorKind::Unavailable, "dropped the request without answering it"),
        aux if aux == Outcome::TooLarge as u64 => {
            (ErrorKind::TooLarge, "has a reply that is too large; raise TAGWIRE_MAX_MESSAGE_SIZE at both ends")
        }
        _ => (ErrorKind::Protocol, "sent a reply of an unknown kind"),
    };
    let callee = if is_rank { "rank" } else { "peer" };
    let error = Error::new(kind, format!("a call of method {method} failed: {callee} {} {what}", reply.source));
    if is_rank { error.with_rank(reply.source) } else { error }
}
