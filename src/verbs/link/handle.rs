//! The rails as the reactor and the set-up thread share them.

use std::{
    any::Any,
    fmt, io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    context::DeviceContext,
    rails::{ChannelId, Rails},
    survey,
};
use crate::{
    config::Config,
    memory::{Payload, Storage, WindowMemory, pool::Pool},
    proto::{AccessToken, ConnId, OneSided, wire::Remote},
    transport::Poller,
    verbs::{Channel, Choice, Event, Fabric, PortStats, Routing, pairing::PortCard},
};

/// Asking the devices for their ports takes milliseconds, so the answer is kept for this long.
const SURVEY_LIFE: Duration = Duration::from_secs(5);

/// The ports that the settings allow, or why there is none.
pub fn open(config: &Config) -> Result<Arc<dyn Fabric>, String> {
    let ports = Mutex::new((Instant::now(), survey::usable(config)?));
    let rails = Rails::new().map_err(|error| crate::Error::io("cannot open an RDMA device", error).to_string())?;
    Ok(Arc::new(Shared { rails: Mutex::new(rails), ports, config: Arc::new(config.clone()) }))
}

/// Why no port can be opened, if so.
pub fn obstacle(config: &Config) -> Option<String> {
    let why_not = |port: &PortCard| DeviceContext::open(config, &port.name, 0, Arc::default()).err();
    match survey::usable(config) {
        Ok(ports) => ports.iter().map(why_not).collect::<Option<Vec<_>>>().map(|reasons| reasons.join("; ")),
        Err(why) => Some(why),
    }
}

struct Shared {
    /// Taken under the reactor's lock, never the other way round. It lets a connection that is given up half-way be
    /// closed from anywhere.
    rails: Mutex<Rails>,
    /// With the time of the survey. Only the set-up thread uses it.
    ports: Mutex<(Instant, Vec<PortCard>)>,
    config: Arc<Config>,
}

impl Shared {
    fn rails(&self) -> MutexGuard<'_, Rails> {
        self.rails.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rails")
    }
}

impl Fabric for Shared {
    fn ports(&self, spread: usize) -> Result<Vec<PortCard>, String> {
        let mut ports = self.ports.lock().unwrap_or_else(PoisonError::into_inner);
        if ports.0.elapsed() > SURVEY_LIFE {
            *ports = (Instant::now(), survey::usable(&self.config)?);
        }
        Ok(survey::by_preference(ports.1.clone(), spread))
    }

    fn begin(self: Arc<Self>, choice: &Choice) -> Result<(Box<dyn Channel>, Vec<u8>), String> {
        let mut rails = self.rails();
        let rail = rails.place_of(&choice.port);
        if rails.rails[rail].context.is_none() {
            // This takes long, and no other thread does it.
            let counts = rails.rails[rail].counts.clone();
            drop(rails);
            let context = DeviceContext::open(&self.config, &choice.port, choice.spread, counts)?;
            rails = self.rails();
            rails.rails[rail].context = Some(context);
        }
        let (key, address) = rails.context(rail).begin(&self.config, choice)?;
        let id = rails.add(rail, key);
        drop(rails);
        Ok((Box::new(Handle { shared: self, id }), bytemuck::bytes_of(&address).to_vec()))
    }

    fn watch(&self, poller: &Poller) -> io::Result<()> {
        self.rails().watch(poller)
    }

    fn unwatch(&self, poller: &Poller) {
        self.rails().unwatch(poller);
    }

    fn poll(&self, report: &mut dyn FnMut(ConnId, Event<'_>)) -> bool {
        self.rails().poll(report)
    }

    fn arm(&self) {
        self.rails().contexts().for_each(DeviceContext::arm);
    }

    fn wake(&self, descriptor: u64) {
        self.rails().wake(descriptor);
    }

    fn close_broken(&self, poller: &Poller) {
        self.rails().close_broken(poller);
    }

    fn is_oversized(&self) -> bool {
        self.rails().lasting.is_oversized()
    }

    fn trim(&self) {
        let mut rails = self.rails();
        rails.lasting.trim(Instant::now());
        rails.drop_evicted();
    }

    fn stats(&self) -> Vec<PortStats> {
        self.rails().stats()
    }
}

#[derive(Debug)]
struct Handle {
    shared: Arc<Shared>,
    id: ChannelId,
}

/// Calls a method of the port that carries the connection's stream, with that queue pair's key first.
macro_rules! on_stream {
    ($handle:ident.$method:ident($($argument:expr),*)) => {{
        let mut rails = $handle.shared.rails();
        let (context, key) = rails.stream($handle.id);
        context.$method(key, $($argument),*)
    }};
}

impl Channel for Handle {
    fn route(&self, address: &[u8]) -> Result<Routing, String> {
        let address =
            bytemuck::try_from_bytes(address).map_err(|_| "the peer describes its queue pair in an unknown way")?;
        on_stream!(self.route(address, self.shared.config.clone()))
    }

    fn prove(&self) -> oneshot::Receiver<Result<(), String>> {
        on_stream!(self.prove())
    }

    fn add_rail(&self, other: Box<dyn Channel>) {
        let other = (other as Box<dyn Any>).downcast::<Handle>().expect("there is one kind of channel");
        self.shared.rails().merge(self.id, other.id);
    }

    fn trust(&self, pool: &Pool) {
        self.shared.rails().ends[self.id].pool = Some(pool.clone());
    }

    fn attach(&self, conn: ConnId) {
        self.shared.rails().attach(self.id, conn);
    }

    fn write(&self, head: &[u8], body: &[u8]) -> usize {
        on_stream!(self.write(head, body))
    }

    fn flush(&self) {
        on_stream!(self.advance())
    }

    fn backlog(&self) -> usize {
        on_stream!(self.backlog())
    }

    fn undelivered(&self) -> usize {
        on_stream!(self.undelivered())
    }

    fn is_worth_reading(&self, payload: &Payload) -> bool {
        self.shared.rails().is_worth_reading(self.id, payload)
    }

    fn is_registered(&self, payload: &Payload) -> bool {
        self.shared.rails().is_registered(self.id, payload)
    }

    fn stage(&self, bytes: &[u8]) -> Option<Payload> {
        self.shared.rails().stage(self.id, bytes)
    }

    fn register(&self, id: u64, payload: Payload) -> Result<Option<Remote>, Payload> {
        self.shared.rails().register(self.id, id, payload)
    }

    fn deregister(&self, id: u64, taken: bool) -> Option<Payload> {
        self.shared.rails().deregister(self.id, id, taken)
    }

    fn fetch(&self, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        self.shared.rails().fetch(self.id, id, at, len, storage)
    }

    fn register_window(&self, context: u64, memory: &Arc<WindowMemory>) -> Option<Remote> {
        self.shared.rails().register_window(self.id, context, memory)
    }

    fn deregister_window(&self, context: u64) {
        self.shared.rails().deregister_window(self.id, context);
    }

    fn access(&self, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided> {
        self.shared.rails().access(self.id, token, at, what)
    }

    fn stop(&self, why: &str) {
        on_stream!(self.stop(why.to_owned()))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.rails().close(self.id);
    }
}
