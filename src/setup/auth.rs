//! Authenticates a connection: runs `proto::handshake` over a socket.

use std::{io, time::Duration};

use super::{Fault, random, socket::Socket};
use crate::{
    config::{Config, Secret},
    proto::handshake::{Handshake, NO_PROOF, Proofs, Role, Service},
    tls::Encryption,
};

/// A dialer sends its hello at once, and tries again if it is hung up on, so this can be short.
const HELLO_WITHIN: Duration = Duration::from_secs(2);

/// The service and secret that both ends must share, and how long the other host may be silent during the handshake.
#[derive(Clone, Debug)]
pub(crate) struct Authenticator {
    pub service: Service,
    pub secret: Option<Secret>,
    pub peer_timeout: Duration,
    pub encryption: Option<Encryption>,
    /// What a dialer expects the acceptor's certificate to name, if it demands one.
    pub host: String,
    /// How long a dialer waits for the other host's first answer, if not the peer timeout.
    pub silence: Option<Duration>,
}

impl Authenticator {
    /// For a connection between the ranks of a job.
    pub fn of_job(config: &Config, service: Service, secret: Option<Secret>) -> Authenticator {
        let encryption = config.encryption.as_ref().map(Encryption::without_certificates);
        Authenticator {
            service,
            secret,
            peer_timeout: config.peer_timeout,
            encryption,
            host: String::new(),
            silence: None,
        }
    }

    pub async fn as_dialer(&self, socket: &Socket) -> Result<(), Fault> {
        let handshake = self.start(Role::Dialer, socket)?;
        socket.write_all(handshake.hello()).await?;
        let proofs = self.secure(Role::Dialer, socket, handshake.meet(&read_hello(socket).await?)?).await?;
        socket.write_all(&proofs.ours()).await?;
        let mut theirs = NO_PROOF;
        socket.read_exact(&mut theirs).await?;
        Ok(proofs.check(&theirs)?)
    }

    pub async fn as_acceptor(&self, socket: &Socket) -> Result<(), Fault> {
        let handshake = self.start(Role::Acceptor, socket)?;
        let hello = tokio::time::timeout(HELLO_WITHIN, read_hello(socket)).await.map_err(io::Error::from)??;
        // Our hello goes out even if we then refuse, so that the dialer can work out why.
        socket.write_all(handshake.hello()).await?;
        let proofs = self.secure(Role::Acceptor, socket, handshake.meet(&hello)?).await?;
        let mut theirs = NO_PROOF;
        socket.read_exact(&mut theirs).await?;
        let verdict = proofs.check(&theirs);
        socket.write_all(&if verdict.is_ok() { proofs.ours() } else { NO_PROOF }).await?;
        Ok(verdict?)
    }

    fn start(&self, role: Role, socket: &Socket) -> Result<Handshake, Fault> {
        socket.watch_for_silence(self.peer_timeout)?;
        let handshake = Handshake::new(role, self.service, self.secret.as_ref(), random()?);
        Ok(match &self.encryption {
            Some(encryption) => handshake.encrypted(encryption.certificates()),
            None => handshake,
        })
    }

    /// Puts into effect what the hellos have settled.
    async fn secure(&self, role: Role, socket: &Socket, mut proofs: Proofs) -> Result<Proofs, Fault> {
        socket.set_wire_version(proofs.version);
        if let Some(encryption) = &self.encryption {
            let session = if role == Role::Dialer { encryption.dial(&self.host) } else { encryption.accept() }?;
            proofs.bind_to(&socket.encrypt(session).await?);
        }
        Ok(proofs)
    }
}

async fn read_hello(socket: &Socket) -> Result<Vec<u8>, Fault> {
    let mut hello = Vec::new();
    loop {
        let (have, wanted) = (hello.len(), Handshake::bytes_wanted(&hello)?);
        if wanted == 0 {
            return Ok(hello);
        }
        hello.resize(have + wanted, 0);
        let len = socket.read(&mut hello[have..]).await?;
        hello.truncate(have + len);
    }
}
