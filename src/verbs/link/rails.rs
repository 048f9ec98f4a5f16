//! All of a worker's ports, and the connections over them.

use std::{collections::VecDeque, io, sync::Arc};

use foldhash::HashMap;
use slotmap::SlotMap;

use super::{
    connection::{PairEvent, Purpose},
    context::{DeviceContext, Key},
    lasting::Lasting,
    messages::Read,
    pinned::{Pinned, Source, Terms},
    registrar::Registrar,
    windows::Operation,
};
use crate::{
    memory::{Storage, pool::Pool},
    proto::ConnId,
    transport::{Poller, Token},
    verbs::{
        Event, PortStats,
        adapter::{Access, Domain, Transfer, lockable_bytes},
        stats::Counts,
    },
};

slotmap::new_key_type! {
    /// Names a connection.
    pub struct ChannelId;
}

/// A port that has been used.
pub struct Rail {
    pub name: String,
    pub counts: Arc<Counts>,
    /// `None` once it has failed and has no queue pair left.
    pub context: Option<DeviceContext>,
    is_watched: bool,
}

/// A queue pair, and the place of its rail.
#[derive(Clone)]
pub struct Pair {
    pub rail: usize,
    pub key: Key,
    pub domain: Arc<Domain>,
}

/// This end of a connection.
pub struct End {
    /// The first carries the stream. A second only reads, and may fail without harm.
    pub pairs: Vec<Pair>,
    conn: Option<ConnId>,
    /// Set if the peer may keep the keys of the library's memory.
    pub pool: Option<Pool>,
    /// The messages that the peer may be reading, and those that this end is, by the ids of their offers.
    pub lent: HashMap<u64, Pinned<Source>>,
    pub reads: HashMap<u64, Read>,
}

impl End {
    /// For lasting memory that this connection's messages lie in.
    pub fn terms(&self) -> Terms {
        let access = if self.pool.is_some() { Access::Read } else { Access::None };
        (self.pairs.iter().map(|pair| pair.domain.clone()).collect(), access)
    }
}

/// What is handled once the ports have been polled. The numbers are the ids of offers.
pub enum News {
    /// On the rail at this place.
    Moved(usize, Purpose, Transfer),
    Lost(usize, String),
    SourceRegistered(u64, Pinned<Source>),
    SinkRegistered(u64, Read),
    SinkReleased(u64, Storage),
    Fallback(String),
}

pub struct Rails {
    // Queue pairs go before the buffers that they use.
    pub rails: Vec<Rail>,
    pub ends: SlotMap<ChannelId, End>,
    pub lasting: Lasting,
    pub registrar: Registrar<(ChannelId, News)>,
    pub news: VecDeque<(ChannelId, News)>,
    is_bell_watched: bool,
}

/// The registrar's bell has this number, and each rail's two descriptors follow.
const BELL: u64 = 0;

impl Rails {
    pub fn new() -> io::Result<Rails> {
        let (rails, ends, news) = Default::default();
        let lasting = Lasting::new(lockable_bytes() / 4);
        Ok(Rails { rails, ends, lasting, registrar: Registrar::new()?, news, is_bell_watched: false })
    }

    /// The place of the rail with this name, which is added if it is new.
    pub fn place_of(&mut self, name: &str) -> usize {
        self.rails.iter().position(|rail| rail.name == name).unwrap_or_else(|| {
            self.rails.push(Rail { name: name.into(), counts: Arc::default(), context: None, is_watched: false });
            self.rails.len() - 1
        })
    }

    pub fn context(&mut self, rail: usize) -> &mut DeviceContext {
        self.rails[rail].context.as_mut().expect("a port stays open while it has a queue pair")
    }

    /// The queue pair that carries the stream, behind its port.
    pub fn stream(&mut self, id: ChannelId) -> (&mut DeviceContext, Key) {
        let Pair { rail, key, .. } = self.ends[id].pairs[0];
        (self.context(rail), key)
    }

    /// Makes a connection of a new queue pair.
    pub fn add(&mut self, rail: usize, key: Key) -> ChannelId {
        let pairs = vec![Pair { rail, key, domain: self.context(rail).domain().clone() }];
        self.ends.insert(End { pairs, conn: None, pool: None, lent: HashMap::default(), reads: HashMap::default() })
    }

    /// `other` becomes part of `id`.
    pub fn merge(&mut self, id: ChannelId, other: ChannelId) {
        let pairs = self.ends.remove(other).map(|other| other.pairs);
        self.ends[id].pairs.extend(pairs.into_iter().flatten());
    }

    pub fn attach(&mut self, id: ChannelId, conn: ConnId) {
        self.ends[id].conn = Some(conn);
        for (at, pair) in self.ends[id].pairs.clone().into_iter().enumerate() {
            self.context(pair.rail).attach(pair.key, id, at == 0);
        }
    }

    pub fn close(&mut self, id: ChannelId) {
        let Some(End { pairs, lent, reads, .. }) = self.ends.remove(id) else { return };
        let cut_short: Vec<_> = pairs.iter().flat_map(|pair| self.context(pair.rail).close(pair.key)).collect();
        // A software device may still be writing to them.
        let gets = cut_short.iter().filter_map(|purpose| match purpose {
            Purpose::Access(_, operation) if let Operation::Get(sink) = &**operation => Some(sink),
            _ => None,
        });
        gets.chain(reads.values().map(|read| &read.sink)).for_each(|sink| self.lasting.evict(sink.address as usize));
        if !(lent.is_empty() && reads.is_empty() && cut_short.is_empty()) {
            self.registrar.discard((cut_short, lent, reads));
        }
        self.drop_evicted();
    }

    pub fn drop_evicted(&mut self) {
        if !self.lasting.evicted.is_empty() {
            self.registrar.discard(std::mem::take(&mut self.lasting.evicted));
        }
    }

    /// Handles one batch of each port's completions, and says whether there was anything to do.
    pub fn poll(&mut self, report: &mut dyn FnMut(ConnId, Event<'_>)) -> bool {
        let Rails { rails, ends, news, .. } = self;
        let mut has_worked = false;
        for (rail, context) in rails.iter_mut().enumerate().filter_map(|(at, it)| Some((at, it.context.as_mut()?))) {
            has_worked |= context.poll(&mut |id, event| match (event, ends[id].conn) {
                (PairEvent::Bytes(bytes), Some(conn)) => report(conn, Event::Bytes(bytes)),
                (PairEvent::Room, Some(conn)) => report(conn, Event::Room),
                (PairEvent::Moved(purpose, transfer), _) => news.push_back((id, News::Moved(rail, purpose, transfer))),
                (PairEvent::Lost(why), _) => news.push_back((id, News::Lost(rail, why.to_owned()))),
                (_, None) => unreachable!("only attached pairs report"),
            });
        }
        while let Some((id, news)) = self.news.pop_front().or_else(|| self.registrar.take()) {
            has_worked = true;
            match self.ends.get(id).and_then(|end| end.conn) {
                Some(conn) => self.handle(id, news, &mut |event| report(conn, event)),
                None => self.registrar.discard(news),
            }
        }
        has_worked
    }

    fn handle(&mut self, id: ChannelId, news: News, report: &mut dyn FnMut(Event<'_>)) {
        let event = match news {
            News::Moved(_, Purpose::Part(offer, part), transfer) => {
                drop(transfer);
                self.finish_part(id, offer, part.len()).map(|storage| Event::Fetched(offer, storage))
            }
            News::Moved(rail, Purpose::Access(token, operation), transfer) => {
                Some(Event::Accessed(token, self.finish_access(rail, *operation, transfer)))
            }
            News::Lost(rail, why) if rail == self.ends[id].pairs[0].rail => return report(Event::Lost(&why)),
            News::Lost(_, why) => {
                self.drop_second_pair(id);
                Some(Event::Fallback(format!("{why}; the connection goes on over its other port")))
            }
            News::SourceRegistered(offer, source) => Some(Event::Registered(offer, self.lend(id, offer, source))),
            News::SinkRegistered(offer, read) => self.read(id, offer, read).err().map(|it| Event::Fetched(offer, it)),
            News::SinkReleased(offer, storage) => Some(Event::Fetched(offer, storage)),
            News::Fallback(line) => Some(Event::Fallback(line)),
        };
        event.into_iter().for_each(report);
    }

    pub fn contexts(&mut self) -> impl Iterator<Item = &mut DeviceContext> {
        self.rails.iter_mut().filter_map(|rail| rail.context.as_mut())
    }

    pub fn watch(&mut self, poller: &Poller) -> io::Result<()> {
        if !self.is_bell_watched {
            poller.add(self.registrar.bell(), Token::Port(BELL), false)?;
            self.is_bell_watched = true;
        }
        for (rail, first) in self.rails.iter_mut().zip((BELL + 1..).step_by(2)).filter(|(rail, _)| !rail.is_watched) {
            let Some(context) = &rail.context else { continue };
            let mut numbered = context.descriptors().into_iter().zip(first..);
            let added = numbered.try_for_each(|(fd, number)| poller.add(fd, Token::Port(number), false));
            added.inspect_err(|_| context.descriptors().into_iter().for_each(|fd| poller.remove(fd)))?;
            rail.is_watched = true;
        }
        Ok(())
    }

    pub fn unwatch(&mut self, poller: &Poller) {
        poller.remove(self.registrar.bell());
        self.contexts().for_each(|context| context.descriptors().into_iter().for_each(|fd| poller.remove(fd)));
    }

    pub fn wake(&mut self, descriptor: u64) {
        let Some(number) = descriptor.checked_sub(BELL + 1) else { return self.registrar.silence_bell() };
        match &mut self.rails[number as usize / 2].context {
            Some(context) if number % 2 == 0 => context.take_notice(),
            Some(context) => context.take_device_events(),
            None => {}
        }
    }

    pub fn close_broken(&mut self, poller: &Poller) {
        for rail in &mut self.rails {
            if let Some(context) = rail.context.take_if(|context| context.is_spent()) {
                context.descriptors().into_iter().for_each(|fd| poller.remove(fd));
                rail.is_watched = false;
                self.lasting.leave(context.domain());
            }
        }
        self.drop_evicted();
    }

    pub fn stats(&self) -> Vec<PortStats> {
        let mut all: Vec<_> = self.rails.iter().map(|rail| rail.counts.read(rail.name.clone())).collect();
        all.sort_by(|one, other| one.name.cmp(&other.name));
        all
    }
}
