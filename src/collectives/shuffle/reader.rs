//! The receiving half of a shuffle: counts each sender's messages, and knows when the stream has ended.

use std::collections::{BTreeMap, BTreeSet};

use crate::proto::{ContextId, Delivery, Engine, Filter, GroupId, Owner, RecvId, RecvTarget, Route, WaiterId, Wanted};
use crate::{Error, ErrorKind, Result};

/// What the lowest two bits of a message's `aux` word say.
pub const DATA: u64 = 0;
/// The other bits count the messages before it.
pub const END: u64 = 1;
pub const ABORT: u64 = 2;

#[derive(Debug)]
pub struct Reader {
    context: ContextId,
    tag: u64,
    receive: Option<RecvId>,
    /// How many messages each rank has sent so far; `None` once it has finished.
    counts: BTreeMap<usize, Option<u64>>,
    /// The ranks whose end is missing, once it is known which ranks to expect one from.
    missing: Option<BTreeSet<usize>>,
    /// Those among them that have departed.
    departed: Vec<usize>,
}

impl Reader {
    pub fn open(engine: &mut Engine, context: ContextId, tag: u64) -> Reader {
        engine.open_channel(Route { context, member: None }, tag);
        Reader { context, tag, receive: None, counts: BTreeMap::new(), missing: None, departed: Vec::new() }
    }

    /// Discards what is left.
    pub fn close(self, engine: &mut Engine) {
        self.receive.into_iter().for_each(|receive| engine.cancel_recv(receive));
        engine.close_channel(Route { context: self.context, member: None }, self.tag);
    }

    /// The stream ends with the ends of `ranks`. Returns those that have not come.
    pub fn expect(&mut self, engine: &Engine, group: GroupId, ranks: impl Iterator<Item = usize>) -> &BTreeSet<usize> {
        let missing = self.missing.insert(ranks.filter(|rank| self.counts.get(rank) != Some(&None)).collect());
        self.departed =
            missing.iter().copied().filter(|&rank| engine.shuffle_departure(group, rank).is_some()).collect();
        missing
    }

    /// The ranks whose end has not been read, as far as it is known which to expect one from.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        self.missing.iter().flatten().copied()
    }

    /// Says whether that matters.
    pub fn on_departure(&mut self, rank: usize) -> bool {
        let is_missing = self.missing.as_ref().is_some_and(|missing| missing.contains(&rank));
        is_missing.then(|| self.departed.push(rank)).is_some()
    }

    pub fn park(&self, engine: &mut Engine, waiter: WaiterId) {
        self.receive.into_iter().for_each(|receive| engine.park_recv(receive, waiter));
    }

    /// The next message, the end of the stream, or its failure; `None` if the reader has to wait.
    pub fn next(&mut self, engine: &mut Engine, group: GroupId) -> Option<Result<Option<Delivery>>> {
        self.try_next(engine, group).transpose()
    }

    fn try_next(&mut self, engine: &mut Engine, group: GroupId) -> Result<Option<Option<Delivery>>> {
        loop {
            if let Some(receive) = self.receive.take_if(|receive| engine.is_received(*receive)) {
                match self.count(engine.collect_recv(receive)?)? {
                    Some(message) => return Ok(Some(Some(message))),
                    None => continue,
                }
            }
            self.judge_departed(engine, group)?;
            if self.missing.as_ref().is_some_and(BTreeSet::is_empty) {
                return Ok(Some(None));
            }
            if self.receive.is_some() {
                return Ok(None);
            }
            let wanted = Wanted { filter: Filter::exact(self.tag), aux: 0, owner: Owner::Future };
            self.receive =
                Some(engine.recv(Route { context: self.context, member: None }, wanted, RecvTarget::Fresh)?);
        }
    }

    /// Returns the message if it is data.
    fn count(&mut self, message: Delivery) -> Result<Option<Delivery>> {
        let source = message.source;
        match (message.aux % 4, self.counts.entry(source).or_insert(Some(0))) {
            (DATA, Some(count)) => {
                *count += 1;
                return Ok(Some(message));
            }
            // A rank that is asked says again that it has finished.
            (END, None) => {}
            (END, count) if *count == Some(message.aux / 4) => self.mark_finished(source),
            (END, _) => return Err(incomplete(source, "finished, but not all of its messages could be delivered")),
            _ => {
                let why = "did not finish: it dropped its sender, or a send failed that it had not awaited";
                return Err(incomplete(source, why));
            }
        }
        Ok(None)
    }

    fn mark_finished(&mut self, rank: usize) {
        self.counts.insert(rank, None);
        self.missing.as_mut().map(|missing| missing.remove(&rank));
    }

    /// Of a rank that has departed, nothing more will come once its last message has been taken.
    fn judge_departed(&mut self, engine: &mut Engine, group: GroupId) -> Result<()> {
        while let Some(&rank) = self.departed.last()
            && !engine.has_unexpected(Route { context: self.context, member: Some(rank) }, self.tag)
        {
            self.departed.pop();
            match (self.counts.get(&rank), engine.shuffle_departure(group, rank)) {
                (Some(None), _) => {}
                (_, Some(error)) if error.kind() != ErrorKind::Closed => return Err(error),
                // It could leave in good order only after finishing, and has sent nothing here.
                (None, _) => self.mark_finished(rank),
                (Some(Some(_)), _) => return Err(incomplete(rank, "has left, and the end of its messages is missing")),
            }
        }
        Ok(())
    }
}

#[cold]
fn incomplete(source: usize, why: &str) -> Error {
    Error::new(ErrorKind::PeerLost, format!("the shuffle is incomplete: rank {source} {why}")).with_rank(source)
}
