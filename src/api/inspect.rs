//! Statistics, and the snapshot of what waits on what.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::collectives::Signature;
use crate::proto::wire::{Lane, context};
use crate::proto::{Engine, Unfinished};
use crate::reactor::{Driven, Reactor};
use crate::{Group, Peer, PeerStats, PortStats, WaitKind, Worker};

/// A worker's figures since it was made.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// The sums over all its connections, past ones included.
    pub total: PeerStats,
    /// The connections that are open now. A job's rank has one to itself.
    pub connections: usize,
    /// How often it has stopped polling, to sleep until there is traffic.
    pub sleeps: u64,
    /// The shared memory that [`Worker::alloc`] has mapped now. Only what was written to is resident.
    pub pool_bytes: usize,
    /// The clients that wait for [`Listener::accept`](crate::Listener::accept) now.
    pub unaccepted: usize,
    /// How often a client has had to wait to connect, because 128 others were waiting for that.
    pub accept_queue_full: u64,
    /// The connections that its listeners have turned away: for their secret, certificate or version, or for want of room.
    pub refused_connections: u64,
    /// The RDMA ports that it has opened, by name.
    pub rdma_ports: Vec<PortStats>,
}

/// What a worker was waiting for at one moment. It displays as one line for each entry, and folds equal ones.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// Sends, then receives, unread messages and closes.
    pub waiting: Vec<Waiting>,
}

/// One entry of a [`Snapshot`]. It displays as a sentence for people, whose wording may change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Waiting {
    /// What waits. Calls, byte streams and collectives show as the sends and receives that they are made of.
    pub kind: WaitKind,
    /// The other end's [`Peer::id`], or its rank in the whole job; `None` if it is no single one.
    pub other: Option<usize>,
    /// The tag of a plain message, unless several would do.
    pub tag: Option<u64>,
    text: String,
}

impl Worker {
    /// The figures of all this worker's connections together.
    pub fn stats(&self) -> Stats {
        let mut core = self.reactor().lock_even_if_poisoned();
        let (total, connections) = core.engine.stats();
        let clients = self.reactor().clients();
        Stats {
            total,
            connections,
            sleeps: core.sleeps(),
            pool_bytes: core.pool.bytes(),
            unaccepted: clients.unaccepted(),
            accept_queue_full: clients.full_queues(),
            refused_connections: clients.refused(),
            rdma_ports: core.links.fabric().map(|fabric| fabric.stats()).unwrap_or_default(),
        }
    }

    /// The operations that have not ended, and the messages that no receive has matched. To find a deadlock, print
    /// this in each process after a timeout. It may be called from any thread.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(self.reactor())
    }
}

impl Snapshot {
    pub(crate) fn of(reactor: &Arc<Reactor>) -> Snapshot {
        let mut waiting = Vec::new();
        // It relies on no runtime, since the set-up thread takes snapshots too.
        reactor.notify(|core| {
            core.look_everywhere();
            let mut all = core.engine.unfinished();
            let first_unread = all.partition_point(|entry| matches!(entry.kind, WaitKind::Send | WaitKind::Receive));
            all.splice(first_unread..first_unread, core.runner.unfinished(&core.engine));
            waiting.extend(all.iter().map(|entry| Waiting::new(&core.engine, entry)));
        });
        Snapshot { waiting }
    }
}

impl Peer {
    /// The figures of this connection.
    pub fn stats(&self) -> PeerStats {
        self.handle.reactor.lock_even_if_poisoned().engine.conn_stats(self.conn)
    }
}

impl Group {
    /// The figures of the connection to `rank`, which all of the worker's groups share; zeros while there is none.
    pub fn stats(&self, rank: usize) -> PeerStats {
        let engine = &self.handle.reactor.lock_even_if_poisoned().engine;
        engine.existing_conn(self.id, rank).map(|conn| engine.conn_stats(conn)).unwrap_or_default()
    }
}

impl Waiting {
    fn new(engine: &Engine, entry: &Unfinished) -> Waiting {
        let Unfinished { kind, envelope, mask, other, len, state } = *entry;
        let other = &other.map(|other| engine.describe(other, envelope.context));
        let (group, is_window) = engine.describe_group(envelope.context).unzip();
        let tags = |noun: &str| match mask {
            0 => format!("any {noun}"),
            u64::MAX => format!("{noun} {}", envelope.tag),
            _ => format!("{noun} {:#x} under the mask {mask:#x}", envelope.tag),
        };
        let stream = || format!("byte stream {}", envelope.tag >> 1);
        let mut is_plain = false;
        let subject = match envelope.context {
            _ if kind == WaitKind::Close || (kind, mask) == (WaitKind::Send, 0) => None,
            context if group.is_some() && context % context::PER_GROUP == context::AGREEMENTS => {
                Some("an agreement".to_owned())
            }
            context if Lane::of(context) == Lane::Collectives => {
                Some(Signature([envelope.tag, envelope.aux]).to_string())
            }
            _ if is_window == Some(true) => Some("an access".to_owned()),
            context if context::is_shuffles(context) => {
                Some(format!("shuffle (collective number {})", (envelope.tag >> 1) + 1))
            }
            context if context::is_requests(context) => Some(format!("a request with {}", tags("method"))),
            context if context::is_replies(context) => Some(format!("the reply to call {}", envelope.tag)),
            context::STREAM_OPEN => Some("a new byte stream".to_owned()),
            context::STREAM_DATA => Some(stream()),
            context::STREAM_CREDIT => Some(format!("credit for {}", stream())),
            context::SILENT => Some("the connection's end".to_owned()),
            _ => {
                is_plain = true;
                Some(tags("tag"))
            }
        };
        let whom = match (other, &group, kind) {
            (Some((_, title)), ..) => title,
            (None, _, WaitKind::Close) => "the group",
            (None, Some(_), _) => "any rank",
            (None, None, _) => "any peer",
        };
        let verb = match kind {
            WaitKind::Send => "send to",
            WaitKind::Receive => "receive from",
            WaitKind::Unread => "message from",
            WaitKind::Close => "close of",
        };
        let details =
            [subject, len.map(|len| format!("{len} bytes")), group.as_ref().map(|group| format!("in {group}"))];
        let details: String = details.iter().flatten().flat_map(|detail| [", ", detail]).collect();
        Waiting {
            kind,
            other: other.as_ref().map(|&(name, _)| name),
            tag: (is_plain && mask == u64::MAX).then_some(envelope.tag),
            text: format!("{verb} {whom}{details}: {state}"),
        }
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.waiting.is_empty() {
            return f.write_str("nothing waits");
        }
        let mut counts = HashMap::<&str, usize>::new();
        self.waiting.iter().for_each(|waiting| *counts.entry(&waiting.text).or_default() += 1);
        let line = |waiting: &Waiting| match counts.remove(&*waiting.text)? {
            1 => Some(waiting.to_string()),
            count => Some(format!("{waiting} ({count} times)")),
        };
        f.write_str(&self.waiting.iter().filter_map(line).collect::<Vec<_>>().join("\n"))
    }
}
