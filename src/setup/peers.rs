//! Connections outside a job: their addresses, and the dialing end. `listening` has the other.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    Fault,
    address::Address,
    auth::Authenticator,
    dial::{self, Backoff},
    negotiate::{self, Negotiated},
};
use crate::{
    Error, ErrorKind, Result,
    proto::{
        ConnId, Endpoint,
        handshake::{Role, Service},
    },
    reactor::{NewPeer, Reactor, Tally},
};

/// A connection in the reactor that no handle owns yet. Dropping it closes the connection.
pub(crate) struct Unclaimed(Option<(Arc<Reactor>, ConnId)>);

impl Unclaimed {
    pub(super) fn new(
        reactor: &Arc<Reactor>,
        connection: Negotiated,
        label: String,
        slot: Option<Tally>,
    ) -> Result<Unclaimed> {
        let Negotiated { link, terms, identity } = connection;
        Ok(Unclaimed(Some((reactor.clone(), reactor.add_peer(NewPeer { link, terms, label, identity, slot })?))))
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

/// The host that `text` names, and its addresses, of which there is at least one.
pub(super) async fn resolve(text: &str) -> Result<(&str, Vec<Address>)> {
    // `unix:7000` is a port of the host named "unix".
    if let Some(path) = text.trim().strip_prefix("unix:").filter(|path| path.parse::<u16>().is_err()) {
        if path.is_empty() || path.contains('\0') {
            let text = format!("{text:?} is not an address; write unix:PATH, as in unix:/run/service.sock");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        return Ok(("localhost", vec![Address::Path(path.into())]));
    }
    let (host, port) = dial::split(text)?;
    Ok((host, dial::resolve(host, port).await?.into_iter().map(Address::Tcp).collect()))
}

/// Fails if this end would encrypt without knowing, or being known to, the other.
pub(super) fn authenticator(reactor: &Reactor, role: Role, host: &str) -> Result<Authenticator> {
    let config = reactor.config();
    let (secret, encryption) = (config.secret.clone(), config.encryption.clone());
    let lacking = encryption.as_ref().filter(|_| secret.is_none()).and_then(|encryption| match role {
        Role::Dialer => {
            (!encryption.certificates().demands_one).then_some("roots to check the server by (Builder::tls_trust)")
        }
        Role::Acceptor => (!encryption.certificates().shows_one).then_some("a certificate (Builder::tls_identity)"),
    });
    if let Some(lacking) = lacking {
        let text = format!("encryption (TAGWIRE_ENCRYPT) needs a random TAGWIRE_SECRET at both ends, or {lacking}");
        return Err(Error::new(ErrorKind::Config, text));
    }
    Ok(Authenticator {
        service: Service::LISTENER,
        secret,
        peer_timeout: config.peer_timeout,
        encryption,
        host: host.into(),
        silence: None,
    })
}

/// With `silence`, a host has only that long for its first answer.
pub(crate) async fn connect(reactor: Arc<Reactor>, text: String, silence: Option<Duration>) -> Result<Unclaimed> {
    let patience = reactor.config().peer_timeout;
    let Ok(connection) = timeout(patience, establish(&reactor, &text, silence)).await else {
        let text = format!("cannot connect to {text}: no answer within {patience:?} (TAGWIRE_PEER_TIMEOUT)");
        return Err(Error::new(ErrorKind::TimedOut, text));
    };
    Unclaimed::new(&reactor, connection?, text, None)
}

async fn establish(reactor: &Reactor, text: &str, silence: Option<Duration>) -> Result<Negotiated> {
    let failed = |fault: Fault| fault.into_error(format_args!("cannot connect to {text}"));
    let (host, addresses) = resolve(text).await?;
    let (authenticator, mut backoff) =
        (Authenticator { silence, ..authenticator(reactor, Role::Dialer, host)? }, Backoff::default());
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
