//! The device context: a worker's RDMA port with all its connections. It opens and closes them, and posts their sends.

use std::{
    collections::VecDeque,
    fmt, io,
    net::IpAddr,
    sync::Weak,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::{
    buffers::Buffers,
    connection::{Connection, Stage, WindowRegion},
    credit::LEAST_WINDOW,
    registration_cache::RegistrationCache,
    route::{LocalEnd, PairAddress},
    survey,
};
use crate::{
    proto::ConnId,
    verbs::{
        Wishes,
        adapter::{Completion, Port, QueuePair, SLOT_BYTES},
    },
};

/// The longest single read. Ports may allow less.
const MOST_READ_BYTES: u32 = 1 << 30;
/// Some providers never say that a stopped pair has let go of the receive queue. This long is taken to be enough.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// Names a connection of a device context. It is the queue pair's number, as completions carry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub(super) u32);

/// A closed connection's queue pair. Destroying it at once could lose receive buffers that it has begun to fill.
pub(super) struct Retired {
    pub pair: QueuePair,
    window: u32,
    since: Instant,
    /// Once it is known to be drained: the [`DeviceContext::polled`] by which its last completion has been seen.
    pub horizon: Option<u64>,
}

pub struct DeviceContext {
    // Queue pairs go before the buffers that they use.
    pub(super) connections: HashMap<Key, Connection>,
    pub(super) retired: Vec<Retired>,
    pub(super) buffers: Buffers,
    pub(super) registrations: RegistrationCache,
    /// By context. All connections share one registration of each.
    pub(super) windows: HashMap<u64, Weak<WindowRegion>>,
    pub(super) port: Port,
    pub(super) is_port_stale: bool,
    pub(super) read_bytes: u32,
    /// Set when the device fails. It is final.
    pub(super) failure: Option<String>,

    /// Polled, and not yet handled.
    pub(super) completions: VecDeque<Completion>,
    /// Counts completions. It jumps ahead whenever the queue is found empty.
    /// See [`DeviceContext::horizon`].
    pub(super) polled: u64,
    /// Connections that may have something to post or to report.
    pub(super) stirred: VecDeque<Key>,
    /// Connections that wait for a send slot, in turn.
    pub(super) short_of_slots: VecDeque<Key>,
    /// Stopped connections, with the [`DeviceContext::polled`] by which all that they received has been seen.
    pub(super) failed: VecDeque<(Key, u64)>,
    pub(super) is_armed: bool,
    /// A connection has ended by a failure, which may have been the device's.
    has_lost_one: bool,
}

impl DeviceContext {
    pub fn open(wishes: &Wishes) -> Result<DeviceContext, String> {
        let (device, port) = survey::choose(wishes)?;
        let name = device.name.clone();
        let buffers =
            Buffers::new(device).map_err(|error| explain(format_args!("cannot make queues on {name}"), error))?;
        Ok(DeviceContext {
            connections: HashMap::default(),
            retired: Vec::new(),
            buffers,
            registrations: RegistrationCache::new(),
            windows: HashMap::default(),
            read_bytes: port.max_message_bytes.clamp(1, MOST_READ_BYTES),
            port,
            is_port_stale: false,
            failure: None,
            completions: VecDeque::new(),
            polled: 0,
            stirred: VecDeque::new(),
            short_of_slots: VecDeque::new(),
            failed: VecDeque::new(),
            is_armed: false,
            has_lost_one: false,
        })
    }

    /// As `TAGWIRE_DEVICES` would name the port.
    pub fn port_name(&self) -> String {
        format!("{}:{}", self.buffers.queues.domain().device.name, self.port.number)
    }

    pub fn begin(&mut self, reached_at: Option<IpAddr>) -> Result<(Key, PairAddress), String> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.destroy_retired();
        let name = self.port_name();
        let cannot = |error| explain(format_args!("cannot make a queue pair on {name}"), error);
        let device = &self.buffers.queues.domain().device;
        let limits = device.limits;
        if self.is_port_stale {
            self.port = device.port(self.port.number).map_err(cannot)?;
            self.is_port_stale = false;
        }
        if let Some(obstacle) = survey::obstacle(&limits, &self.port) {
            return Err(format!("{name}: {obstacle}"));
        }
        let pair = QueuePair::new(&self.buffers.queues, self.port.number).map_err(cannot)?;
        self.buffers.admit().map_err(cannot)?;
        let end = LocalEnd::new(&self.port, &limits, reached_at, pair.number(), getrandom::u32().unwrap_or(0));
        let (key, address) = (Key(pair.number()), end.address);
        self.connections.insert(key, Connection::new(pair, end));
        Ok((key, address))
    }

    /// Returns the step that points our queue pair at the peer's. It may block, so it runs without the device context.
    pub fn route(&mut self, key: Key, theirs: &PairAddress) -> Result<impl FnOnce() -> io::Result<()> + use<>, String> {
        let Some(Connection { stage: Stage::Connecting(end), pair, can_read, .. }) = self.connections.get_mut(&key)
        else {
            return Err("the queue pair is gone".into());
        };
        let path = end.path_to(theirs)?;
        *can_read = path.reads_out > 0;
        let control = pair.control.clone();
        Ok(move || control.connect(&path))
    }

    pub fn prove(&mut self, key: Key) -> oneshot::Receiver<Result<(), String>> {
        let (verdict, receiver) = oneshot::channel();
        if let Some(connection) = self.connections.get_mut(&key).filter(|connection| connection.failure.is_none()) {
            connection.stage = Stage::Proving { verdict, is_sent: false };
            self.advance(key);
        }
        receiver
    }

    pub fn attach(&mut self, key: Key, conn: ConnId) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        connection.stage = Stage::Attached(conn);
        connection.credits.widen(LEAST_WINDOW);
        if connection.failure.is_some() {
            self.failed.push_back((key, 0));
        }
        self.advance(key);
    }

    pub fn write(&mut self, key: Key, head: &[u8], body: &[u8]) -> usize {
        let Some(connection) = self.connections.get_mut(&key) else { return 0 };
        let slots = &mut self.buffers.send;
        let written = connection
            .write(head, slots)
            .and_then(|written| Ok(written + if written == head.len() { connection.write(body, slots)? } else { 0 }));
        match written {
            Ok(written) if written == head.len() + body.len() => written,
            Ok(written) => {
                connection.is_blocked = true;
                self.wait_for_slot(key);
                written
            }
            Err(error) => {
                self.fail(key, format_args!("cannot post a send: {error}"));
                0
            }
        }
    }

    /// Posts what [`DeviceContext::write`] has gathered, which always has room, and whatever else is due.
    pub fn advance(&mut self, key: Key) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        match connection.advance(&mut self.buffers.send, self.read_bytes) {
            Ok(()) if matches!(connection.stage, Stage::Proving { is_sent: false, .. }) => self.wait_for_slot(key),
            Ok(()) => {}
            Err(error) => self.fail(key, format_args!("cannot post a request: {error}")),
        }
    }

    pub(super) fn wait_for_slot(&mut self, key: Key) {
        if self.buffers.send.free.is_empty() && !self.short_of_slots.contains(&key) {
            self.short_of_slots.push_back(key);
        }
    }

    pub fn backlog(&self, key: Key) -> usize {
        self.connections.get(&key).map_or(0, Connection::backlog)
    }

    /// About how many written bytes the peer's adapter has not acknowledged: each request counts as a full slot. If
    /// there are any, it asks for a receipt.
    pub fn undelivered(&mut self, key: Key) -> usize {
        // Nothing is known to have arrived over a pair that is gone.
        let Some(connection) = self.connections.get_mut(&key) else { return 1 };
        let bytes = connection.pair.unfinished() * SLOT_BYTES + connection.backlog();
        if bytes > 0 {
            connection.wants_receipt = true;
            self.advance(key);
        }
        bytes
    }

    /// Whether the port is of no more use. Not every device announces its removal, and the kernel holds that up while
    /// the device is open; so a port is also given up once it has lost a connection and has none left.
    pub fn is_broken(&mut self) -> bool {
        if self.has_lost_one && self.connections.is_empty() {
            self.failure.get_or_insert_with(|| "the port was closed after its last connection failed".into());
        }
        self.failure.is_some()
    }

    pub fn fail(&mut self, key: Key, why: impl fmt::Display) {
        self.stop(key, format!("verbs on {}: {why}", self.port_name()));
    }

    /// What the connection had received is still reported, and then its loss.
    pub fn stop(&mut self, key: Key, why: String) {
        let horizon = self.horizon();
        let Some(connection) = self.connections.get_mut(&key).filter(|connection| connection.failure.is_none()) else {
            return;
        };
        connection.pair.stop(&mut self.buffers.send.free);
        self.has_lost_one |= !why.is_empty();
        connection.failure = Some(why);
        self.failed.push_back((key, horizon));
    }

    pub fn close(&mut self, key: Key) {
        self.destroy_retired();
        self.stop(key, String::new());
        self.failed.retain(|(failed, _)| *failed != key);
        let Some(mut connection) = self.connections.remove(&key) else { return };
        connection.drop_transfers(&mut self.buffers.send);
        let Connection { pair, credits, open, is_drained, .. } = connection;
        self.buffers.send.free.extend(open.map(|(slot, _)| slot));
        let horizon = is_drained.then(|| self.horizon());
        self.retired.push(Retired { pair, window: credits.window(), since: Instant::now(), horizon });
    }

    /// The value of `polled` by which every completion that is queued now has been taken. Waiting for an empty queue
    /// would not do, since a flood from other peers may never leave it so.
    pub(super) fn horizon(&self) -> u64 {
        self.polled + self.buffers.most_completions() as u64
    }

    pub(super) fn destroy_retired(&mut self) {
        let (horizon, polled) = (self.horizon(), self.polled);
        self.retired.retain_mut(|retired| {
            if retired.horizon.is_none() && retired.since.elapsed() > DRAIN_TIME {
                retired.horizon = Some(horizon);
            }
            let is_needed = retired.horizon.is_none_or(|horizon| polled < horizon);
            if !is_needed {
                self.buffers.dismiss(retired.window);
            }
            is_needed
        });
    }
}

pub(super) fn explain(doing: impl fmt::Display, error: io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => format!("{doing}: {error}; raise the limit on locked memory (ulimit -l)"),
        _ => crate::Error::io(doing, error).to_string(),
    }
}
