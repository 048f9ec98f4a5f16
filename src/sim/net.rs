//! Simulated links: pipes that take and deliver bytes in arbitrary pieces, fill up, and lose what a real one may.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::random::Random;
use crate::memory::{Payload, Storage};
use crate::proto::wire::{Remote, ZeroCopy};
use crate::proto::{ConnId, Links};

/// How a link behaves.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    pub capacity: usize,
    /// Takes less than it has room for.
    pub choppy: bool,
    /// Keeps what is written in a backlog until it is flushed.
    pub gathers: bool,
    /// A hang-up may lose what the other end has not read.
    pub resets: bool,
    pub zero_copy: ZeroCopy,
    /// Either end turns some registrations down.
    pub declines: bool,
}

impl Style {
    pub const PERFECT: Style = Style {
        capacity: usize::MAX,
        choppy: false,
        gathers: false,
        resets: false,
        zero_copy: ZeroCopy::None,
        declines: false,
    };

    pub fn any(random: &mut Random, least_capacity: usize) -> Style {
        Style {
            capacity: random.pick(&[20, 300, 5000, 70_000, 1 << 20]).max(least_capacity),
            choppy: random.one_in(2),
            gathers: random.one_in(2),
            resets: random.one_in(2),
            zero_copy: random.pick(&[ZeroCopy::None, ZeroCopy::Read, ZeroCopy::View]),
            declines: random.one_in(2),
        }
    }
}

/// One direction of a link.
#[derive(Debug)]
pub struct Pipe {
    pub style: Style,
    pub bytes: VecDeque<u8>,
    /// So many of the last bytes are still with the writer.
    pub backlog: usize,
    /// The writer has hung up.
    pub ended: bool,
    /// The writer's node and connection, once it is attached.
    pub writer: Option<(usize, ConnId)>,
    pub registered: BTreeMap<u64, Bytes>,
    /// Registrations that the writer has begun.
    pub registering: Vec<(u64, Payload)>,
    /// Reads that the other end has started.
    pub fetches: Vec<(u64, Remote, Storage)>,
}

impl Pipe {
    pub fn readable(&self) -> usize {
        self.bytes.len() - self.backlog
    }

    pub fn has_room(&self) -> bool {
        self.bytes.len() < self.style.capacity
    }

    /// The bytes at `remote`, which only a hang-up may have taken away.
    pub fn look_at(&self, remote: Remote) -> Option<Bytes> {
        let bytes = self.registered.get(&remote.address).cloned();
        assert!(bytes.is_some() || self.ended, "a registration ended before it was used");
        bytes
    }
}

/// One end of a link, by the numbers of its pipes.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub tx: usize,
    pub rx: usize,
}

#[derive(Clone, Copy, Debug)]
enum Slot {
    Live(Port),
    /// With the bytes that never left.
    Gone(usize),
}

#[derive(Debug)]
pub struct Net {
    pub pipes: Vec<Pipe>,
    /// By node and connection.
    slots: Vec<Vec<Slot>>,
    /// By node, like the next two.
    pub written_bytes: Vec<usize>,
    pub read_bytes: Vec<usize>,
    pub dials: Vec<usize>,
    random: Random,
}

impl Net {
    pub fn new(nodes: usize, seed: u64) -> Net {
        let [written_bytes, read_bytes, dials] = [(); 3].map(|()| vec![0; nodes]);
        Net {
            pipes: Vec::new(),
            slots: vec![Vec::new(); nodes],
            written_bytes,
            read_bytes,
            dials,
            random: Random(seed),
        }
    }

    pub fn reset_counts(&mut self) {
        [&mut self.written_bytes, &mut self.read_bytes, &mut self.dials].into_iter().for_each(|counts| counts.fill(0));
    }

    fn add_pipe(&mut self, style: Style) -> usize {
        let (bytes, registered, registering, fetches) = Default::default();
        self.pipes.push(Pipe {
            style,
            bytes,
            backlog: 0,
            ended: false,
            writer: None,
            registered,
            registering,
            fetches,
        });
        self.pipes.len() - 1
    }

    pub fn link(&mut self, style: Style) -> [Port; 2] {
        let (tx, rx) = (self.add_pipe(style), self.add_pipe(style));
        [Port { tx, rx }, Port { tx: rx, rx: tx }]
    }

    pub fn loopback(&mut self) -> Port {
        let pipe = self.add_pipe(Style { capacity: 64 << 10, ..Style::PERFECT });
        Port { tx: pipe, rx: pipe }
    }

    pub fn attach(&mut self, node: usize, conn: ConnId, port: Port) {
        let slots = &mut self.slots[node];
        slots.resize(slots.len().max(conn.index() + 1), Slot::Gone(0));
        assert!(matches!(slots[conn.index()], Slot::Gone(_)), "a connection's number was reused before its hang-up");
        slots[conn.index()] = Slot::Live(port);
        self.pipes[port.tx].writer = Some((node, conn));
    }

    pub fn port(&self, node: usize, conn: ConnId) -> Option<Port> {
        if let Some(&Slot::Live(port)) = self.slots[node].get(conn.index()) { Some(port) } else { None }
    }

    /// Every number that the node's connections have had.
    pub fn conns(&self, node: usize) -> impl ExactSizeIterator<Item = ConnId> + use<> {
        (0..self.slots[node].len()).map(ConnId::new)
    }

    pub fn hang_up(&mut self, node: usize, conn: ConnId) {
        if let Some(port) = self.port(node, conn) {
            self.slots[node][conn.index()] = Slot::Gone(self.pipes[port.tx].backlog);
            self.abandon(port);
        }
    }

    pub fn abandon(&mut self, port: Port) {
        let pipe = &mut self.pipes[port.tx];
        let kept = if pipe.style.resets { self.random.below(pipe.readable() + 1) } else { pipe.readable() };
        pipe.bytes.truncate(kept);
        (pipe.backlog, pipe.ended, pipe.writer) = (0, true, None);
        pipe.registered.clear();
        pipe.registering.clear();
        self.pipes[port.rx].fetches.clear();
    }

    /// The links of one node.
    pub fn of(&mut self, node: usize) -> NodeLinks<'_> {
        NodeLinks { net: self, node }
    }
}

pub struct NodeLinks<'a> {
    net: &'a mut Net,
    node: usize,
}

impl NodeLinks<'_> {
    fn port(&self, conn: ConnId) -> Port {
        self.net.port(self.node, conn).expect("the engine uses only links that it has")
    }

    fn declines(&mut self, pipe: usize) -> bool {
        self.net.pipes[pipe].style.declines && self.net.random.one_in(3)
    }

    fn register_now(&mut self, pipe: usize, id: u64, payload: Payload) -> Result<Remote, Payload> {
        if self.declines(pipe) {
            return Err(payload);
        }
        assert!(self.net.pipes[pipe].registered.insert(id, payload.into_bytes()).is_none(), "registered twice");
        Ok(Remote { address: id, key: 0 })
    }

    /// Ends one of the registrations that were begun, and tells how.
    pub fn finish_registration(&mut self, conn: ConnId) -> Option<(u64, Result<Remote, Payload>)> {
        let tx = self.net.port(self.node, conn)?.tx;
        let (id, payload) = self.net.pipes[tx].registering.pop()?;
        Some((id, self.register_now(tx, id, payload)))
    }
}

impl Links for NodeLinks<'_> {
    fn write(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> usize {
        let tx = self.port(conn).tx;
        let Net { pipes, random, written_bytes, .. } = self.net;
        let pipe = &mut pipes[tx];
        let mut count = (head.len() + body.len()).min(pipe.style.capacity - pipe.bytes.len());
        if pipe.style.choppy && random.one_in(3) {
            count = random.some_of(count);
        }
        pipe.bytes.extend(&head[..count.min(head.len())]);
        pipe.bytes.extend(&body[..count.saturating_sub(head.len())]);
        pipe.backlog += if pipe.style.gathers { count } else { 0 };
        written_bytes[self.node] += count;
        count
    }

    fn backlog(&self, conn: ConnId) -> usize {
        match self.net.slots[self.node].get(conn.index()) {
            Some(Slot::Live(port)) => self.net.pipes[port.tx].backlog,
            Some(Slot::Gone(lost)) => *lost,
            None => 0,
        }
    }

    fn undelivered(&mut self, conn: ConnId) -> usize {
        let pipe = &self.net.pipes[self.port(conn).tx];
        if pipe.style.resets { pipe.bytes.len() } else { pipe.backlog }
    }

    fn zero_copy(&self, conn: ConnId, _: &Payload) -> ZeroCopy {
        self.net.pipes[self.port(conn).tx].style.zero_copy
    }

    /// The length decides, since the answer must not change between two calls.
    fn is_registered(&self, _: ConnId, payload: &Payload) -> bool {
        !payload.len().is_multiple_of(3)
    }

    fn stage(&mut self, conn: ConnId, bytes: &[u8]) -> Option<Payload> {
        (self.net.pipes[self.port(conn).tx].style.zero_copy == ZeroCopy::Read && !bytes.len().is_multiple_of(5))
            .then(|| bytes.into())
    }

    fn register(&mut self, conn: ConnId, id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        let tx = self.port(conn).tx;
        let may_take_a_while = self.zero_copy(conn, &payload) == ZeroCopy::Read && !self.is_registered(conn, &payload);
        if may_take_a_while && payload.len().is_multiple_of(2) {
            self.net.pipes[tx].registering.push((id, payload));
            return Ok(None);
        }
        self.register_now(tx, id, payload).map(Some)
    }

    fn deregister(&mut self, conn: ConnId, id: u64, _: bool) -> Option<Payload> {
        let tx = self.port(conn).tx;
        Some(self.net.pipes[tx].registered.remove(&id).expect("only what was registered is deregistered").into())
    }

    fn fetch(&mut self, conn: ConnId, id: u64, at: Remote, len: usize, mut storage: Storage) -> Result<(), Storage> {
        assert!(storage.as_slice().is_empty() && storage.spare().len() >= len, "a read needs empty room");
        let rx = self.port(conn).rx;
        if self.declines(rx) {
            return Err(storage);
        }
        self.net.pipes[rx].fetches.push((id, at, storage));
        Ok(())
    }

    fn view(&mut self, conn: ConnId, at: Remote, _: usize) -> Option<Bytes> {
        let rx = self.port(conn).rx;
        if self.declines(rx) { None } else { self.net.pipes[rx].look_at(at) }
    }
}
