//! A window as its worker sees it: serves the other ranks' requests, passes answers to the origin, and closes.
//!
//! ```text
//!        close             own accesses have ended            all ranks have come so far, or cannot
//! Open ---------> Draining ------------------------> Meeting ---------------------------------------> Closed
//! ```

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::access::{Access, Found, kind};
use super::map::{OwnPart, WindowMap};
use super::order::{Answer, Order};
use super::origin::Origin;
use crate::collectives::call::{Call, Member};
use crate::memory::{Payload, Storage, WindowMemory};
use crate::proto::{
    ContextId, Delivery, Endpoint, Engine, Filter, GroupId, Links, Outgoing, Owner, RecvId, RecvTarget,
};
use crate::proto::{Route, Unfinished, WaiterId, Wanted};
use crate::{Error, ErrorKind, Result};

enum Life {
    Open,
    Draining,
    Meeting,
    /// Its group is closing. With the result of the meeting.
    Closed(Result<()>),
}

/// What is kept for as long as the window can be used.
struct Memory {
    map: Arc<WindowMap>,
    own: Arc<WindowMemory>,
    _keeps_name: Option<OwnedFd>,
}

pub(crate) struct Service {
    group: GroupId,
    context: ContextId,
    /// Or why the window cannot be used any more.
    memory: Result<Memory>,
    origin: Origin,
    /// For the next request or answer. There is none while a long request is being carried out.
    receive: Option<RecvId>,
    life: Life,
    closers: Vec<WaiterId>,
}

impl Service {
    /// From the finished `call`. [`Service::listen`] follows once the `group` is open.
    pub(in crate::collectives) fn new(
        engine: &Engine,
        group: GroupId,
        own: OwnPart,
        call: &mut Call,
        me: &Member,
    ) -> Result<Service> {
        let ((map, own, keeps_name), context) = (WindowMap::new(own, call, me)?, engine.contexts_of(group).0);
        let memory = Ok(Memory { map: Arc::new(map), own, _keeps_name: keeps_name });
        let origin = Origin::new(group, context);
        Ok(Service { group, context, memory, origin, receive: None, life: Life::Open, closers: Vec::new() })
    }

    pub fn map(&self) -> Result<Arc<WindowMap>> {
        self.memory.as_ref().map(|memory| memory.map.clone()).map_err(Error::clone)
    }

    pub fn listen(&mut self, engine: &mut Engine) {
        let wanted = Wanted { filter: Filter::ANY, aux: 0, owner: Owner::Window(self.group, 0) };
        let from = Route { context: self.context, member: None };
        self.receive = self.memory.is_ok().then(|| engine.recv(from, wanted, RecvTarget::Fresh).ok()).flatten();
    }

    /// Acts on the messages that have come. Returns a request that is too long for that; [`Service::answer`] must follow.
    pub fn serve(&mut self, engine: &mut Engine, links: &mut impl Links) -> Option<Order> {
        while let Some(receive) = self.receive.take_if(|receive| engine.is_received(*receive)) {
            match engine.collect_recv(receive) {
                Ok(message) => match self.take_message(engine, links, message) {
                    Some(order) if order.is_long() => return Some(order),
                    Some(order) => self.send_answer(engine, links, order.run()),
                    None => {}
                },
                // Nothing more will come. Any other error is a report of one rank's death.
                Err(error) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::Revoked) => return None,
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    // The message that there is no memory for would hold up all that follow it.
                    engine.revoke(self.group);
                    self.end(engine, links, error);
                }
                Err(_) => {}
            }
            self.listen(engine);
        }
        None
    }

    /// Returns the message if it is a request.
    fn take_message(&mut self, engine: &mut Engine, links: &mut impl Links, message: Delivery) -> Option<Order> {
        let (own, from, number) = (&self.memory.as_ref().ok()?.own, message.source, message.aux as u32);
        match message.tag {
            kind::ANSWER => self.origin.handle_result(engine, links, number, Ok(Some(message.contents.into_storage()))),
            kind::REFUSAL => {
                let text = format!(
                    "rank {from} cannot answer a get: it has no memory for so many bytes, or they exceed \
                     TAGWIRE_MAX_MESSAGE_SIZE"
                );
                self.origin.handle_result(
                    engine,
                    links,
                    number,
                    Err(Error::new(ErrorKind::TooLarge, text).with_rank(from)),
                );
            }
            kind::REGISTER => {
                // A rank that has left would never say that it is done.
                let conn =
                    engine.existing_conn(self.group, from).filter(|_| engine.departure(self.group, from).is_none());
                let remote = conn.and_then(|conn| links.register_window(conn, engine.wire_context(self.group), own));
                let body = remote.map_or_else(Payload::default, |at| [at.address, at.key].into());
                let _ = self.origin.send(engine, links, from, Outgoing::new(kind::REGISTERED, 0, body), Owner::Nobody);
            }
            kind::REGISTERED => {
                let place = bytemuck::try_pod_read_unaligned(message.contents.into_storage().as_slice());
                place.into_iter().for_each(|place| self.origin.handle_registered(from, place));
            }
            _ => return Some(Order::new(own, message)),
        }
        None
    }

    fn send_answer(&mut self, engine: &mut Engine, links: &mut impl Links, Answer { to, message }: Answer) {
        let refusal = Answer::refusal(to, message.aux).message;
        if self.origin.send(engine, links, to, message, Owner::Nobody).is_err() {
            let _ = self.origin.send(engine, links, to, refusal, Owner::Nobody);
        }
    }

    /// A long request has been carried out.
    pub fn answer(&mut self, engine: &mut Engine, links: &mut impl Links, answer: Answer) {
        if self.memory.is_ok() {
            self.send_answer(engine, links, answer);
            self.listen(engine);
        }
    }

    /// Starts an access that has been checked, and returns its number.
    pub fn start(&mut self, engine: &mut Engine, links: &mut impl Links, rank: usize, access: Access) -> Result<u32> {
        let obstacle = match (&self.life, &self.memory) {
            (Life::Open, Ok(_)) => engine.departure(self.group, rank),
            (Life::Open, Err(error)) => Some(error.clone()),
            _ => Some(Error::new(ErrorKind::Closed, "this rank has closed the window")),
        };
        let Some(error) = obstacle else { return Ok(self.origin.start(engine, links, rank, access)) };
        access.drop_later(engine);
        Err(error)
    }

    pub fn has_ended(&self, number: u32) -> bool {
        self.origin.has_ended(number)
    }

    pub fn park(&mut self, number: u32, waiter: WaiterId) {
        self.origin.park(number, waiter);
    }

    pub fn collect(&mut self, number: u32) -> Result<Found> {
        self.origin.collect(number)
    }

    pub fn abandon(&mut self, number: u32) {
        self.origin.abandon(number);
    }

    pub fn handle_accessed(
        &mut self,
        engine: &mut Engine,
        links: &mut impl Links,
        number: u32,
        bytes: Result<Option<Storage>>,
    ) {
        self.origin.handle_result(engine, links, number, bytes);
    }

    pub fn handle_departure(&mut self, engine: &mut Engine, links: &mut impl Links, rank: usize) {
        if let Ok(memory) = &self.memory
            && let Some(error) = engine.departure(self.group, rank)
        {
            memory.map.shut(Some(rank));
            self.origin.give_up(engine, links, Some(rank), &error);
        }
    }

    /// All accesses fail from now on, and the memory is freed once no handle has it.
    pub fn end(&mut self, engine: &mut Engine, links: &mut impl Links, error: Error) {
        let Ok(memory) = &self.memory else { return };
        memory.map.shut(None);
        self.receive.take().into_iter().for_each(|receive| engine.cancel_recv(receive));
        self.origin.give_up(engine, links, None, &error);
        self.memory = Err(error);
    }

    pub fn close(&mut self) {
        if let Life::Open = self.life {
            self.memory.iter().for_each(|memory| memory.map.shut(None));
            self.life = Life::Draining;
        }
    }

    /// Says, once, that the barrier of the close is to be called. [`Service::handle_closed`] must follow.
    pub fn take_barrier(&mut self) -> bool {
        let is_due = matches!(self.life, Life::Draining) && self.origin.is_idle();
        is_due.then(|| self.life = Life::Meeting).is_some()
    }

    pub fn handle_closed(&mut self, engine: &mut Engine, result: Result<()>) {
        self.life = Life::Closed(result);
        engine.close_group(self.group);
        engine.output_mut().woken.append(&mut self.closers);
    }

    pub fn close_result(&self, engine: &mut Engine) -> Option<Result<()>> {
        let Life::Closed(meeting) = &self.life else { return None };
        engine.close_result(Endpoint::Group(self.group)).map(|delivery| meeting.clone().and(delivery))
    }

    pub fn park_close(&mut self, engine: &mut Engine, waiter: WaiterId) {
        match self.life {
            Life::Closed(_) => engine.park_close(Endpoint::Group(self.group), waiter),
            _ => self.closers.push(waiter),
        }
    }

    pub fn unfinished(&self, engine: &Engine) -> impl Iterator<Item = Unfinished> {
        self.origin.awaited().map(|rank| engine.awaited(self.group, rank, 0, [0; 2], "waits for the answer"))
    }
}
