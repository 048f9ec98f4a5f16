//! The calls of a user who does anything that the public types allow.

use bytes::Bytes;

use super::link::{MAX_MESSAGE_BYTES, ZEROS};
use super::victim::Victim;
use crate::Op;
use crate::collectives::{Kind, ShuffleId};
use crate::memory::Storage;
use crate::proto::wire::context;
use crate::proto::{Body, ConnId, Endpoint, Filter, GroupId, Outgoing, Owner, RecvId, RecvTarget, Route};
use crate::proto::{SendTicket, Wanted};

/// The name of the one group that a user makes, and the context on the wire that follows from it.
const CHILD_NAME: [u64; 2] = [3, 4];
pub const CHILD_CONTEXT: u64 = 0xd018_cd20_b082_1c68;

#[derive(Debug, Default)]
enum Child {
    #[default]
    Unmade,
    Forming(GroupId),
    Open(GroupId),
    Released,
}

/// What the user holds.
#[derive(Debug, Default)]
pub struct User {
    receives: Vec<RecvId>,
    /// With the connection and the number of each that is a call.
    sends: Vec<(SendTicket, Option<(ConnId, u64)>)>,
    calls_made: u64,
    /// The route and tag of each byte stream that is read.
    streams: Vec<(Route, u64)>,
    shuffle: Option<ShuffleId>,
    child: Child,
    has_closed_world: bool,
    /// What cancelled receives may have given back, beyond the budget.
    pub overdraft_bytes: usize,
}

fn zeros(len: usize) -> Bytes {
    Bytes::from_static(&ZEROS[..len])
}

impl Victim {
    pub fn endpoint(&self) -> Endpoint {
        self.world.map_or(Endpoint::Peer(self.conn), Endpoint::Group)
    }

    /// To or from the other end of the current connection. Choice 0 is for plain messages.
    pub fn route(&self, choice: u8) -> Route {
        let Some(world) = self.world else {
            use context::*;
            let contexts = [PLAIN, PLAIN, PLAIN, REQUEST, REQUEST, REPLY, STREAM_OPEN, STREAM_DATA];
            return Route::peer(Some(self.conn), contexts[usize::from(choice) % contexts.len()]);
        };
        let group = match self.user.child {
            Child::Open(child) if choice % 2 == 1 => child,
            _ => world,
        };
        Route { context: self.engine.contexts_of(group).0, member: Some(self.engine.name_of(self.conn)) }
    }

    pub fn send(&mut self, to: Route, choice: u8, len: usize) {
        let call = (to == Route::peer(Some(self.conn), context::REQUEST)).then_some((self.conn, self.user.calls_made));
        self.user.calls_made += u64::from(call.is_some());
        let (tag, aux, body) = (u64::from(choice / 64), call.map_or(0, |it| it.1), Body::Owned(zeros(len).into()));
        let mut message = Outgoing { tag, aux, sync: choice & 1 == 1, body };
        self.user.sends.push((self.engine.send(&mut self.link, to, &mut message, Owner::Future), call));
    }

    /// Collects a send if it has ended, and cancels it otherwise.
    pub fn end_send(&mut self, pick: usize) {
        let Some(index) = pick.checked_rem(self.user.sends.len()) else { return };
        let (mut ticket, call) = self.user.sends.swap_remove(index);
        let is_sent = self.engine.is_sent(&self.link, &mut ticket);
        if is_sent {
            drop(self.engine.collect_send(&ticket));
        }
        match call {
            Some((conn, number)) => self.engine.cancel_request(conn, number, Some(&ticket).filter(|_| !is_sent)),
            None if is_sent => {}
            None => _ = self.engine.cancel_send(&ticket),
        }
    }

    pub fn post_receive(&mut self, mut from: Route, choice: u8) {
        let target = match choice % 4 {
            0 => RecvTarget::Probe(0),
            1 => RecvTarget::Buffer(Storage::from_vec(Vec::<u32>::with_capacity(16))),
            _ => RecvTarget::Fresh,
        };
        let has_any_source = [context::PLAIN, context::REQUEST].map(|it| Route::peer(Some(self.conn), it));
        if choice & 4 != 0 && (self.world.is_some() || has_any_source.contains(&from)) {
            from.member = None;
        }
        let filter = if choice & 8 == 0 { Filter::ANY } else { Filter::exact(u64::from(choice / 64)) };
        self.user.receives.extend(self.engine.recv(from, Wanted { filter, aux: 0, owner: Owner::Future }, target));
    }

    pub fn end_receive(&mut self, pick: usize, collects: bool) {
        let Some(index) = pick.checked_rem(self.user.receives.len()) else { return };
        let receive = self.user.receives.swap_remove(index);
        if collects && self.engine.is_received(receive) {
            drop(self.engine.collect_recv(receive));
        } else {
            self.engine.cancel_recv(receive);
            self.user.overdraft_bytes += 2 * MAX_MESSAGE_BYTES;
        }
    }

    /// A call that only a peer, or only a group, has.
    pub fn special_call(&mut self, choice: u8, len: usize) {
        let Some(world) = self.world else {
            return if choice.is_multiple_of(4) { self.close_streams() } else { self.open_stream(choice % 2 == 1) };
        };
        match choice % 8 {
            0 | 1 => self.start_collective(world, choice / 8, len),
            2 => self.advance_child(world, choice / 8),
            _ => self.use_shuffle(world, choice / 8, len),
        }
    }

    fn open_stream(&mut self, is_accepted: bool) {
        let tag = self.engine.open_next_channel(self.conn, context::STREAM_DATA, is_accepted);
        self.user.streams.push((Route::peer(Some(self.conn), context::STREAM_DATA), tag));
        if is_accepted {
            self.engine.announce_accepted(self.conn, tag);
        }
    }

    fn end_receives(&mut self) {
        (0..self.user.receives.len()).for_each(|_| self.end_receive(0, true));
    }

    fn close_streams(&mut self) {
        self.end_receives();
        self.user.streams.drain(..).for_each(|(route, tag)| self.engine.close_channel(route, tag));
    }

    fn start_collective(&mut self, world: GroupId, choice: u8, len: usize) {
        let member = self.runner.member(world);
        let call = match choice % 4 {
            0 => Ok(member.meeting(Kind::Barrier)),
            1 => member.reduction(Kind::AllReduce, 0, vec![0u32; len / 64], Op::Max.into()),
            2 => member.broadcast(usize::from(choice / 4 % 4), vec![0u8; len / 16]),
            _ => Ok(member.all_gather(Kind::AllGather, zeros(len).into())),
        };
        if let Ok(call) = call.and_then(|call| self.runner.start(&mut self.engine, &mut self.link, world, call)) {
            self.runner.abandon(&mut self.engine, call);
        }
    }

    /// Takes the user's second group one step through its life.
    fn advance_child(&mut self, world: GroupId, choice: u8) {
        match (&self.user.child, choice % 4) {
            (Child::Unmade, _) if !self.user.has_closed_world => {
                self.user.child = Child::Forming(self.engine.begin_group(world, CHILD_NAME));
            }
            (&Child::Forming(child), 1..) => {
                self.engine.open_group(child, (choice % 4 == 1).then_some(&[0, 2, 1]));
                self.user.child = Child::Open(child);
            }
            (&Child::Open(child), 1..) => self.engine.close(&mut self.link, Endpoint::Group(child)),
            _ => self.release_child(),
        }
    }

    fn release_child(&mut self) {
        if let Child::Forming(child) | Child::Open(child) = self.user.child {
            self.end_receives();
            self.engine.release_group(child);
            self.user.child = Child::Released;
        }
    }

    fn use_shuffle(&mut self, world: GroupId, choice: u8, len: usize) {
        let Victim { engine, runner, link, user, .. } = self;
        let Some(id) = user.shuffle else {
            user.shuffle = runner.start_shuffle(engine, link, world).ok();
            return;
        };
        let shuffles = runner.shuffles(world);
        let tickets = match choice % 8 {
            0 | 1 => {
                let mut message = Outgoing::new(0, 0, zeros(len).into());
                vec![shuffles.send(engine, link, id, usize::from(choice / 8), &mut message)]
            }
            2 | 3 => shuffles.finish(engine, link, id),
            4 => return self.release_shuffle(),
            _ => {
                if let Some(Ok(None) | Err(_)) = shuffles.next(engine, id) {
                    shuffles.stop_reading(engine, id);
                }
                user.overdraft_bytes += 2 * MAX_MESSAGE_BYTES;
                return;
            }
        };
        tickets.iter().for_each(|ticket| engine.abandon_send(ticket));
    }

    fn release_shuffle(&mut self) {
        if let Some(id) = self.user.shuffle.take() {
            let shuffles = self.runner.shuffles(id.group);
            shuffles.abort(&mut self.engine, &mut self.link, id);
            shuffles.stop_reading(&mut self.engine, id);
            shuffles.release(&mut self.engine, id);
        }
    }

    pub fn close(&mut self) {
        if let Some(world) = self.world {
            self.runner.shuffles(world).prepare_close(&mut self.engine, &mut self.link);
            self.user.has_closed_world = true;
        }
        let endpoint = self.endpoint();
        self.engine.close(&mut self.link, endpoint);
    }

    /// Drops every future, stream and shuffle, and the second group.
    pub fn end_operations(&mut self) {
        self.close_streams();
        self.user.sends.drain(..).for_each(|(ticket, _)| self.engine.abandon_send(&ticket));
        self.release_shuffle();
        self.release_child();
    }
}
