//! Connections outside a job: a listener's, and those made to one.

use std::{net::SocketAddr, sync::Arc};

use tokio::{sync::mpsc, time::timeout};

use super::{
    Fault,
    accept::{self, PendingConnection},
    auth::Authenticator,
    dial::{self, Backoff},
    negotiate::{self, ConnectRequest, Negotiated},
    socket::{Address, Socket},
    thread::Task,
};
use crate::{
    Error, ErrorKind, Result,
    proto::{ConnId, Endpoint, handshake::Service},
    reactor::Reactor,
};

/// How many peers may be connected and not yet accepted. Further dialers wait.
const MOST_UNACCEPTED: usize = 128;

/// A connection in the reactor that no handle owns yet. Dropping it closes the connection.
pub(crate) struct Unclaimed(Option<(Arc<Reactor>, ConnId)>);

impl Unclaimed {
    fn new(reactor: &Arc<Reactor>, connection: Negotiated, label: String) -> Result<Unclaimed> {
        Ok(Unclaimed(Some((reactor.clone(), reactor.add_peer(connection.link, connection.terms, label)?))))
    }

    pub fn claim(mut self) -> ConnId {
        self.0.take().expect("only this method and `drop` empty it").1
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some((reactor, id)) = self.0.take() {
            reactor.notify(|core| core.release(Endpoint::Peer(id)));
        }
    }
}

/// A listening socket with its accept loop.
pub(crate) struct Listening {
    pub address: SocketAddr,
    pub arrivals: tokio::sync::Mutex<mpsc::Receiver<Unclaimed>>,
    socket: Arc<[Socket; 1]>,
    _accept_loop: Task<()>,
}

impl Drop for Listening {
    fn drop(&mut self) {
        // The set-up thread closes the socket a moment later; this frees the port now.
        let _ = self.socket[0].raw().shutdown(std::net::Shutdown::Both);
    }
}

fn authenticator(reactor: &Reactor) -> Authenticator {
    let config = reactor.config();
    Authenticator { service: Service::LISTENER, secret: config.secret.clone(), peer_timeout: config.peer_timeout }
}

pub(crate) async fn listen(reactor: Arc<Reactor>, text: String) -> Result<Listening> {
    let (host, port) = dial::split(&text)?;
    let mut bound = Err(std::io::ErrorKind::AddrNotAvailable.into());
    for address in dial::resolve(host, port).await? {
        bound = Address::Tcp(address).listen().and_then(Socket::new);
        // Moving on from a port that is taken would leave two services behind one name.
        if !bound.as_ref().is_err_and(|error| error.kind() != std::io::ErrorKind::AddrInUse) {
            break;
        }
    }
    let failed = |error| Error::io(format_args!("cannot listen on {text}"), error);
    let socket = Arc::new([bound.map_err(failed)?]);
    let address = super::network::local_address(socket[0].raw()).map_err(failed)?;
    let (queue, arrivals) = mpsc::channel(MOST_UNACCEPTED);
    let listeners = socket.clone();
    let accept_loop = Task::spawn(async move {
        accept::serve(&*listeners, |pending| admit(reactor.clone(), queue.clone(), pending)).await;
        Ok(())
    });
    Ok(Listening { address, arrivals: arrivals.into(), socket, _accept_loop: accept_loop })
}

async fn admit(reactor: Arc<Reactor>, queue: mpsc::Sender<Unclaimed>, pending: PendingConnection) -> Result<(), Fault> {
    let PendingConnection { socket, shortage } = pending;
    authenticator(&reactor).as_acceptor(&socket).await?;
    let request: ConnectRequest = socket.recv().await?;
    if let Some(error) = shortage {
        return request.decline(socket, error).await;
    }
    let Ok(place) = queue.reserve().await else { return Ok(()) };
    let label = socket.peer_name();
    place.send(Unclaimed::new(&reactor, request.grant(socket, &reactor, false).await?, label)?);
    Ok(())
}

pub(crate) async fn connect(reactor: Arc<Reactor>, text: String) -> Result<Unclaimed> {
    let patience = reactor.config().peer_timeout;
    let Ok(connection) = timeout(patience, establish(&reactor, &text)).await else {
        let text = format!("cannot connect to {text}: no answer within {patience:?} (TAGWIRE_PEER_TIMEOUT)");
        return Err(Error::new(ErrorKind::TimedOut, text));
    };
    Unclaimed::new(&reactor, connection?, text)
}

async fn establish(reactor: &Reactor, text: &str) -> Result<Negotiated> {
    let failed = |fault: Fault| fault.into_error(format_args!("cannot connect to {text}"));
    let (host, port) = dial::split(text)?;
    let addresses: Vec<_> = dial::resolve(host, port).await?.into_iter().map(Address::Tcp).collect();
    let (authenticator, mut backoff) = (authenticator(reactor), Backoff::default());
    loop {
        let (socket, _) = dial::race(addresses.clone(), &authenticator, None).await.map_err(|mut faults| {
            // Report the most telling fault: a refusal says more than silence.
            faults.0.sort_by_key(|(_, fault)| (matches!(fault, Fault::Io(_)), fault.is_absence()));
            failed(faults.0.swap_remove(0).1)
        })?;
        match negotiate::request(socket, reactor, None).await {
            Ok(Some(connection)) => return Ok(connection),
            Ok(None) => return Err(failed(super::codec::malformed().into())),
            // The listener has too many peers that it has not accepted.
            Err(fault) if fault.is_hang_up() => backoff.wait().await,
            Err(fault) => return Err(failed(fault)),
        }
    }
}
