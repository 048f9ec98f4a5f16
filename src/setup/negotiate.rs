//! From an authenticated connection to a link on the best transport that works.
//!
//! The dialer sends a `ConnectRequest` and the acceptor an `Answer`, each with its `Offer`. Then both go through the
//! transports in the same order and try those that both offered; each try ends with both knowing how it went.

use std::time::Duration;

use super::{Fault, codec::wire, rdma, shared_memory, socket::Socket, users};
use crate::{
    Error, ErrorKind, Transport,
    config::Config,
    proto::handshake::Role,
    reactor::{Identity, Link, Reactor, Terms},
    tcp, verbs,
};

/// Listed among an end's transports if its socket is a Unix one.
const UNIX: &str = "unix";

/// How a try at one transport ended: with a link, or with the reason why not.
pub(super) type Tried = Result<Link, String>;

pub(super) struct Negotiated {
    pub link: Link,
    pub terms: Terms,
    pub identity: Identity,
}

#[derive(Clone)]
struct Offer {
    max_message_size: u64,
    views: bool,
    /// Each transport by name, with the reason and remedy if this end cannot use it.
    transports: Vec<(String, Option<String>)>,
}
wire!(struct Offer { max_message_size, views, transports });

pub(super) struct ConnectRequest {
    /// The dialer's, in a job.
    pub rank: Option<u32>,
    offer: Offer,
}
wire!(struct ConnectRequest { rank, offer });

enum Answer {
    Granted(Offer),
    /// The acceptor is itself making this pair's connection.
    Crossed,
    Declined(Error),
}
wire!(enum Answer { 0 => Granted(offer), 1 => Crossed, 2 => Declined(error) });

/// The dialer's side. `None` means that the two dials crossed, and the other is to win.
pub(super) async fn request(socket: Socket, reactor: &Reactor, rank: Option<u32>) -> Result<Option<Negotiated>, Fault> {
    let request = ConnectRequest { rank, offer: Offer::new(reactor, &socket, rank.is_some()) };
    socket.send(&request).await?;
    match socket.recv().await? {
        Answer::Granted(theirs) => choose(socket, reactor, Role::Dialer, &request.offer, &theirs).await.map(Some),
        Answer::Crossed => Ok(None),
        Answer::Declined(error) => Err(error.into()),
    }
}

/// The acceptor's side.
impl ConnectRequest {
    pub async fn grant(self, socket: Socket, reactor: &Reactor, in_job: bool) -> Result<Negotiated, Fault> {
        let ours = Offer::new(reactor, &socket, in_job);
        socket.send(&Answer::Granted(ours.clone())).await?;
        choose(socket, reactor, Role::Acceptor, &ours, &self.offer).await
    }

    pub async fn crossed(self, socket: Socket) -> Result<(), Fault> {
        Ok(socket.send(&Answer::Crossed).await?)
    }

    pub async fn decline(self, socket: Socket, error: Error) -> Result<(), Fault> {
        socket.send(&Answer::Declined(error.clone())).await?;
        Err(error.into())
    }
}

impl Offer {
    fn new(reactor: &Reactor, socket: &Socket, in_job: bool) -> Offer {
        let config = reactor.config();
        let transports = Transport::BY_PREFERENCE.map(|each| (each.to_string(), obstacle(config, socket, each)));
        Offer {
            max_message_size: config.message_size_limit(in_job),
            views: in_job || config.shared_views,
            transports: transports.into_iter().chain(socket.is_local().then(|| (UNIX.to_owned(), None))).collect(),
        }
    }

    fn has_unix_socket(&self) -> bool {
        self.transports.iter().any(|(name, _)| name == UNIX)
    }

    fn obstacle(&self, transport: Transport) -> Option<&str> {
        let entry = self.transports.iter().find(|(name, _)| *name == transport.to_string());
        entry.map_or(Some("it is not known there; upgrade tagwire"), |(_, obstacle)| obstacle.as_deref())
    }
}

/// What keeps this end from even trying `transport`.
fn obstacle(config: &Config, socket: &Socket, transport: Transport) -> Option<String> {
    if let Some(exclusion) = config.exclusion(transport) {
        return Some(exclusion);
    }
    match transport {
        Transport::Shm | Transport::Tcp => None,
        Transport::Verbs if socket.is_local() => Some("the address is that of a Unix socket".to_owned()),
        Transport::Verbs => verbs::NOT_BUILT.map(String::from),
    }
}

async fn choose(
    socket: Socket,
    reactor: &Reactor,
    role: Role,
    ours: &Offer,
    theirs: &Offer,
) -> Result<Negotiated, Fault> {
    let max_message_size = ours.max_message_size.min(theirs.max_message_size);
    let terms = Terms { version: socket.wire_version(), max_message_size, views: ours.views && theirs.views };
    let user = socket.is_local().then(|| users::user_behind(socket.raw())).flatten();
    let mut identity = Identity { address: socket.remote_address(), user, certificates: socket.certificates() };
    let allow_tcp = [ours, theirs].iter().all(|offer| offer.obstacle(Transport::Tcp).is_none());
    let mut reasons = Vec::new();
    for transport in Transport::BY_PREFERENCE {
        let tried = match (ours.obstacle(transport), theirs.obstacle(transport), transport) {
            (Some(here), Some(there), _) if here == there => Err(format!("at both ends, {here}")),
            (Some(here), Some(there), _) => Err(format!("at this end, {here}; at the other, {there}")),
            (Some(here), None, _) => Err(format!("at this end, {here}")),
            (None, Some(there), _) => Err(format!("at the other end, {there}")),
            (None, None, Transport::Shm) if ours.has_unix_socket() != theirs.has_unix_socket() => {
                Err("a proxy joins a Unix socket at one end to TCP at the other; allow tcp as well".to_owned())
            }
            (None, None, Transport::Shm) => shared_memory::try_it(&socket, role).await?,
            (None, None, Transport::Verbs) => match rdma::try_it(&socket, reactor, role, allow_tcp).await? {
                Ok(channel) => {
                    return Ok(Negotiated {
                        link: Link::Verbs(verbs::Link::new(channel, socket.into_raw())),
                        terms,
                        identity,
                    });
                }
                Err(reason) => Err(reason),
            },
            (None, None, Transport::Tcp) => {
                return Ok(Negotiated { link: stay_on_socket(socket, reactor)?, terms, identity });
            }
        };
        match tried {
            Ok(link) => {
                if role == Role::Dialer {
                    // The dialer reads last, so a reset loses nothing. Without it, every connection of a large job
                    // would hold a port for a minute in TIME_WAIT.
                    let _ = socket.raw().set_linger(Some(Duration::ZERO));
                }
                // Memory is shared only within one user.
                identity.user = Some(rustix::process::geteuid().as_raw());
                return Ok(Negotiated { link, terms, identity });
            }
            Err(reason) => {
                tracing::debug!(%transport, reason, peer = socket.peer_name(), "passing over a transport");
                reasons.push(format!("{transport} ({reason})"));
            }
        }
    }
    Err(Error::new(ErrorKind::Unavailable, format!("no transport can be used: {}", reasons.join(", "))).into())
}

fn stay_on_socket(socket: Socket, reactor: &Reactor) -> Result<Link, Fault> {
    if !socket.is_local() {
        // This timeout would take a peer that has merely stopped reading for dead.
        socket.raw().set_tcp_user_timeout(None)?;
    }
    let (socket, session) = socket.into_parts();
    Ok(Link::Tcp(tcp::Link::new(socket, session, reactor.config().peer_timeout)?))
}

#[test]
fn a_request_is_as_recorded_for_wire_version_1() {
    use super::codec::Wire;

    let offer = Offer { max_message_size: 9, views: true, transports: vec![("tcp".into(), None)] };
    let recorded = "w9 01 01000000 03000000 746370 00";
    assert_eq!(Answer::Granted(offer.clone()).encode(), crate::wire_v1::bytes(&format!("00 {recorded}")));
    assert_eq!(
        ConnectRequest { rank: Some(3), offer }.encode(),
        crate::wire_v1::bytes(&format!("01 03000000 {recorded}"))
    );
}
