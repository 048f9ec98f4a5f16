//! The device context: one RDMA port with all its queue pairs. It opens and closes them, and posts their sends.

use std::{
    collections::VecDeque,
    fmt, io,
    os::fd::BorrowedFd,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::{
    buffers::Buffers,
    connection::{Connection, Purpose, Stage},
    credit::LEAST_WINDOW,
    rails::ChannelId,
    route::{LocalEnd, PairAddress, pkey_index},
    survey,
};
use crate::{
    config::Config,
    verbs::{
        Choice, Routing,
        adapter::{Completion, Domain, Port, QueuePair, Region, SLOT_BYTES, Transfer},
        stats::Counts,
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
    /// By context. All connections share one registration of each.
    pub(super) windows: HashMap<u64, Weak<Region>>,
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
    /// `name` is as on the port's card.
    pub fn open(config: &Config, name: &str, spread: usize, counts: Arc<Counts>) -> Result<DeviceContext, String> {
        let (device, port) = survey::open(config, name)?;
        let buffers = Domain::new(device, config.rdma.relaxed_ordering, counts)
            .and_then(|domain| Buffers::new(domain, config.rdma.shared_receive_queue, spread))
            .map_err(|error| explain(format_args!("cannot make queues on {name}"), error))?;
        Ok(DeviceContext {
            connections: HashMap::default(),
            retired: Vec::new(),
            buffers,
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

    pub fn domain(&self) -> &Arc<Domain> {
        self.buffers.queues.domain()
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.buffers.queues.descriptors()
    }

    fn port_name(&self) -> String {
        survey::name(&self.domain().device, self.port.number)
    }

    pub fn begin(&mut self, config: &Config, choice: &Choice) -> Result<(Key, PairAddress), String> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.destroy_retired();
        let (name, limits) = (self.port_name(), self.domain().device.limits);
        if self.is_port_stale {
            self.port = survey::usable_port(config, &self.domain().device, self.port.number)?;
            self.is_port_stale = false;
        }
        let pkey = pkey_index(&self.port, choice.partition).ok_or_else(|| format!("{name} has lost its partition"))?;
        let pair = self.buffers.admit(self.port.number, pkey);
        let pair = pair.map_err(|error| explain(format_args!("cannot make a queue pair on {name}"), error))?;
        // It may have come with a completion queue.
        self.is_armed = false;
        let end = LocalEnd::new(&self.port, &limits, choice, pair.number(), getrandom::u32().unwrap_or(0));
        let (key, address) = (Key(pair.number()), end.address);
        self.connections.insert(key, Connection::new(pair, end));
        Ok((key, address))
    }

    /// Returns the step that points our queue pair at the peer's. It may block, so it runs without the device context.
    pub fn route(&mut self, key: Key, theirs: &PairAddress, config: Arc<Config>) -> Result<Routing, String> {
        let Some(Connection { stage: Stage::Connecting(end), pair, can_read, .. }) = self.connections.get_mut(&key)
        else {
            return Err("the queue pair is gone".into());
        };
        let path = end.path_to(theirs)?;
        *can_read = path.reads_out > 0;
        let control = pair.control.clone();
        let no_path = |error| format!("the queue pair finds no path to the peer's port: {error}");
        Ok(Box::new(move || control.connect(&path, &config).map_err(no_path)))
    }

    pub fn can_read(&self, key: Key) -> bool {
        self.connections.get(&key).is_some_and(|connection| connection.can_read)
    }

    pub fn start_transfer(&mut self, key: Key, purpose: Purpose, transfer: Transfer) {
        Counts::add(&self.domain().counts.round_trips, 1);
        self.connections.get_mut(&key).expect("the pair is open").transfers.push_back((purpose, transfer));
        self.advance(key);
    }

    pub fn prove(&mut self, key: Key) -> oneshot::Receiver<Result<(), String>> {
        let (verdict, receiver) = oneshot::channel();
        if let Some(connection) = self.connections.get_mut(&key).filter(|connection| connection.failure.is_none()) {
            connection.stage = Stage::Proving { verdict, is_sent: false };
            self.advance(key);
        }
        receiver
    }

    /// Events are reported for `id`. The peer may send only to a pair that has a stream.
    pub fn attach(&mut self, key: Key, id: ChannelId, has_stream: bool) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        connection.stage = Stage::Attached(id);
        connection.credits.widen(if has_stream { LEAST_WINDOW } else { 0 });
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
        Counts::add(&self.buffers.queues.domain().counts.sent_bytes, *written.as_ref().unwrap_or(&0));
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

    pub(super) fn free_probe_slot(&mut self) {
        let is_probing = |it: &Connection| it.failure.is_none() && matches!(it.stage, Stage::Proving { .. });
        let send = &mut self.buffers.send;
        send.free.extend(send.probe.take_if(|_| !self.connections.values().any(is_probing)));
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

    /// Whether the port should be closed. Not every device announces its removal, and the kernel holds that up while the
    /// device is open; so it is enough that the port has lost a connection and has none left.
    pub fn is_spent(&self) -> bool {
        self.connections.is_empty() && (self.has_lost_one || self.failure.is_some())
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

    /// Returns what its unfinished transfers were for.
    pub fn close(&mut self, key: Key) -> Vec<Purpose> {
        self.destroy_retired();
        self.stop(key, String::new());
        self.failed.retain(|(failed, _)| *failed != key);
        let Some(connection) = self.connections.remove(&key) else { return Vec::new() };
        let Connection { pair, credits, open, is_drained, transfers, .. } = connection;
        let (purposes, slots): (Vec<_>, Vec<_>) = transfers.into_iter().map(|(it, how)| (it, how.into_slot())).unzip();
        self.buffers.send.free.extend(slots.into_iter().flatten().chain(open.map(|(slot, _)| slot)));
        let horizon = is_drained.then(|| self.horizon());
        self.retired.push(Retired { pair, window: credits.window(), since: Instant::now(), horizon });
        self.free_probe_slot();
        purposes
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
