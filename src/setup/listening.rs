//! A listener's socket, its accept loop, and the peers that wait to be accepted.

use std::{
    io,
    net::{Ipv4Addr, Shutdown, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::sync::{Mutex, mpsc};

use super::{
    Fault,
    accept::{self, PendingConnection},
    auth::Authenticator,
    negotiate::ConnectRequest,
    peers::{self, Unclaimed},
    socket::Socket,
    thread::Task,
};
use crate::{
    Error, ErrorKind, Result,
    proto::{ConnId, handshake::Role},
    reactor::{Driven, Reactor, Tally},
};

/// How many peers may be connected and not yet accepted. Further dialers wait.
const MOST_UNACCEPTED: usize = 128;

/// A peer that waits to be accepted.
struct Arrival {
    /// `None` once it has been.
    connection: Option<Unclaimed>,
    peer: String,
    _unaccepted: Tally,
}

impl Arrival {
    fn accept(mut self) -> ConnId {
        self.connection.take().expect("only this method empties it").claim()
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        if self.connection.is_some() {
            tracing::info!(peer = self.peer, "closing a connection that was never accepted");
        }
    }
}

pub(crate) struct Listening {
    pub address: SocketAddr,
    arrivals: Mutex<mpsc::Receiver<Arrival>>,
    /// Unless it was the caller's, whose copies in other processes may go on listening.
    own_socket: Option<Arc<[Socket; 1]>>,
    accept_loop: Option<Task<()>>,
}

impl Listening {
    pub async fn at(reactor: Arc<Reactor>, text: String) -> Result<Listening> {
        let authenticator = peers::authenticator(&reactor, Role::Acceptor, "")?;
        let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in peers::resolve(&text).await?.1 {
            bound = address.listen().and_then(Socket::new);
            // Moving on from a port that is taken would leave two services behind one name.
            if !bound.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
                break;
            }
        }
        let start = |socket| Listening::start(reactor, authenticator, socket, true);
        bound.and_then(start).map_err(|error| Error::io(format_args!("cannot listen on {text}"), error))
    }

    /// It must run within the set-up thread's runtime.
    pub fn on(reactor: Arc<Reactor>, socket: socket2::Socket) -> Result<Listening> {
        let authenticator = peers::authenticator(&reactor, Role::Acceptor, "")?;
        let failed = |error| Error::io("cannot listen on the given socket", error);
        if !socket.is_listener().map_err(failed)? {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the given socket does not listen; call `listen` on it first",
            ));
        }
        let socket = socket.set_nonblocking(true).and_then(|()| Socket::new(socket));
        socket.and_then(|socket| Listening::start(reactor, authenticator, socket, false)).map_err(failed)
    }

    fn start(
        reactor: Arc<Reactor>,
        authenticator: Authenticator,
        socket: Socket,
        is_own: bool,
    ) -> io::Result<Listening> {
        let address = socket.raw().local_addr()?.as_socket().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        let ((queue, arrivals), socket) = (mpsc::channel(MOST_UNACCEPTED), Arc::new([socket]));
        let own_socket = is_own.then(|| socket.clone());
        let acceptor = Arc::new(Acceptor { reactor, authenticator, queue, has_warned: AtomicBool::new(false) });
        let accept_loop = Task::spawn(async move {
            accept::serve(&*socket, |pending| acceptor.clone().admit(pending)).await;
            Ok(())
        });
        Ok(Listening { address, arrivals: arrivals.into(), own_socket, accept_loop: Some(accept_loop) })
    }

    /// The next peer's connection, with a handle to release; `None` once there will be no more. Cancel-safe.
    pub async fn accept(&self) -> Option<ConnId> {
        self.arrivals.lock().await.recv().await.map(Arrival::accept)
    }

    /// Takes no further connection. Those that were made can still be accepted.
    pub fn stop(&mut self) {
        self.accept_loop = None;
        // The set-up thread closes the socket a moment later; this frees the port now.
        self.own_socket.take().iter().for_each(|socket| _ = socket[0].raw().shutdown(Shutdown::Both));
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.stop();
    }
}

/// What the tasks that set connections up share.
struct Acceptor {
    reactor: Arc<Reactor>,
    authenticator: Authenticator,
    queue: mpsc::Sender<Arrival>,
    /// Of a full queue, which has not been empty since.
    has_warned: AtomicBool,
}

impl Acceptor {
    async fn admit(self: Arc<Self>, PendingConnection { socket, shortage }: PendingConnection) -> Result<(), Fault> {
        let (clients, peer) = (self.reactor.clients(), socket.peer_name());
        let refused = |fault: &Fault| {
            if !matches!(fault, Fault::Io(_)) {
                clients.count_refusal();
            }
        };
        self.authenticator.as_acceptor(&socket).await.inspect_err(refused)?;
        let request: ConnectRequest = socket.recv().await.inspect_err(refused)?;
        let slot = match shortage.map_or_else(|| self.take_slot(), Err) {
            Ok(slot) => slot,
            Err(error) => {
                clients.count_refusal();
                return request.decline(socket, error).await;
            }
        };
        self.watch_queue(&peer);
        let unaccepted = clients.count_unaccepted();
        let Ok(place) = self.queue.reserve().await else { return Ok(()) };
        let negotiated = request.grant(socket, &self.reactor, false).await.inspect_err(refused)?;
        let connection = Some(Unclaimed::new(&self.reactor, negotiated, peer.clone(), Some(slot))?);
        place.send(Arrival { connection, peer, _unaccepted: unaccepted });
        Ok(())
    }

    fn take_slot(&self) -> Result<Tally> {
        let most = self.reactor.config().max_connections.unwrap_or(usize::MAX);
        let slot = self.reactor.clients().take_slot(most).or_else(|| {
            // A client may have left just before this one came.
            self.reactor.notify(|core| core.look_everywhere());
            self.reactor.clients().take_slot(most)
        });
        let text = || format!("the listening end has the {most} clients that its TAGWIRE_MAX_CONNECTIONS allows");
        slot.ok_or_else(|| Error::new(ErrorKind::Unavailable, text()))
    }

    fn watch_queue(&self, peer: &str) {
        match self.queue.capacity() {
            0 => {
                self.reactor.clients().count_full_queue();
                if !self.has_warned.swap(true, Relaxed) {
                    tracing::warn!(
                        peer,
                        "{MOST_UNACCEPTED} peers wait for Listener::accept, so further ones cannot connect"
                    );
                }
            }
            MOST_UNACCEPTED => self.has_warned.store(false, Relaxed),
            _ => {}
        }
    }
}
