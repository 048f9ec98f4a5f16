//! The device context as the reactor and the set-up thread share it.

use std::{
    fmt, io,
    net::IpAddr,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::oneshot;

use super::context::{DeviceContext, Key};
use crate::{
    memory::{Payload, Storage, WindowMemory},
    proto::{AccessToken, ConnId, OneSided, wire::Remote},
    verbs::{Channel, Event, Fabric, Wishes},
};

/// Opens the best port that `wishes` allow, or says why there is none.
pub fn open(wishes: &Wishes) -> Result<Arc<dyn Fabric>, String> {
    check_spare_descriptors()?;
    Ok(Arc::new(Shared(Mutex::new(DeviceContext::open(wishes)?))))
}

/// Short of descriptors, libibverbs prints warnings and gives up on its providers for the life of the process. So it is
/// not asked unless there are enough for a device, its events and its completion channel.
fn check_spare_descriptors() -> Result<(), String> {
    match (0..4).map(|_| std::fs::File::open("/")).collect::<io::Result<Vec<_>>>() {
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            Err(crate::Error::io("cannot open an RDMA device", error).to_string())
        }
        _ => Ok(()),
    }
}

/// The lock is taken under the reactor's, never the other way round. It lets a connection that is given up half-way
/// be closed from anywhere.
struct Shared(Mutex<DeviceContext>);

impl Shared {
    fn context(&self) -> MutexGuard<'_, DeviceContext> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DeviceContext")
    }
}

impl Fabric for Shared {
    fn begin(self: Arc<Self>, reached_at: Option<IpAddr>) -> Result<(Box<dyn Channel>, Vec<u8>), String> {
        let (key, address) = self.context().begin(reached_at)?;
        Ok((Box::new(Handle { shared: self, key }), bytemuck::bytes_of(&address).to_vec()))
    }

    fn poll(&self, report: &mut dyn FnMut(ConnId, Event<'_>)) -> bool {
        self.context().poll(report)
    }

    fn descriptors(&self, visit: &mut dyn FnMut(u64, BorrowedFd<'_>) -> io::Result<()>) -> io::Result<()> {
        (0..).zip(self.context().buffers.queues.descriptors()).try_for_each(|(number, fd)| visit(number, fd))
    }

    fn arm(&self) {
        self.context().arm();
    }

    fn wake(&self, descriptor: u64) {
        if descriptor == 0 { self.context().take_notice() } else { self.context().take_device_events() }
    }

    fn trim(&self) {
        self.context().registrations.trim();
    }

    fn is_broken(&self) -> bool {
        self.context().is_broken()
    }
}

#[derive(Debug)]
struct Handle {
    shared: Arc<Shared>,
    key: Key,
}

impl Channel for Handle {
    fn connect(&self, address: &[u8]) -> Result<(), String> {
        let address =
            bytemuck::try_from_bytes(address).map_err(|_| "the peer describes its queue pair in an unknown way")?;
        let connect = self.shared.context().route(self.key, address)?;
        connect().map_err(|error| format!("the queue pair finds no path to the peer's port: {error}"))
    }

    fn prove(&self) -> oneshot::Receiver<Result<(), String>> {
        self.shared.context().prove(self.key)
    }

    fn attach(&self, conn: ConnId) {
        self.shared.context().attach(self.key, conn);
    }

    fn write(&self, head: &[u8], body: &[u8]) -> usize {
        self.shared.context().write(self.key, head, body)
    }

    fn flush(&self) {
        self.shared.context().advance(self.key);
    }

    fn backlog(&self) -> usize {
        self.shared.context().backlog(self.key)
    }

    fn undelivered(&self) -> usize {
        self.shared.context().undelivered(self.key)
    }

    fn register(&self, id: u64, payload: Payload, is_trusted: bool) -> Result<Remote, Payload> {
        self.shared.context().register(self.key, id, payload, is_trusted)
    }

    fn deregister(&self, id: u64) -> Option<Payload> {
        self.shared.context().deregister(self.key, id)
    }

    fn fetch(&self, id: u64, at: Remote, len: usize, storage: Storage) -> Result<(), Storage> {
        self.shared.context().fetch(self.key, id, at, len, storage)
    }

    fn register_window(&self, context: u64, memory: &Arc<WindowMemory>) -> Option<Remote> {
        self.shared.context().register_window(self.key, context, memory)
    }

    fn deregister_window(&self, context: u64) {
        self.shared.context().deregister_window(self.key, context);
    }

    fn access(&self, token: AccessToken, at: Remote, what: OneSided) -> Result<(), OneSided> {
        self.shared.context().access(self.key, token, at, what)
    }

    fn deregister_all(&self) -> Vec<Payload> {
        self.shared.context().deregister_all(self.key)
    }

    fn stop(&self, why: &str) {
        self.shared.context().stop(self.key, why.to_owned());
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.context().close(self.key);
    }
}
