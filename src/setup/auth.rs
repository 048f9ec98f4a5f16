//! Authenticates a connection: runs `proto::handshake` over a socket.

use std::{io, time::Duration};

use super::{Fault, random, socket::Socket};
use crate::{
    config::Secret,
    proto::handshake::{Handshake, NO_PROOF, Role, Service},
};

/// A dialer sends its hello at once, and tries again if it is hung up on, so this can be short.
const HELLO_WITHIN: Duration = Duration::from_secs(2);

/// The service and secret that both ends must share, and how long the other host may be silent during the handshake.
#[derive(Clone, Debug)]
pub(crate) struct Authenticator {
    pub service: Service,
    pub secret: Option<Secret>,
    pub peer_timeout: Duration,
}

impl Authenticator {
    pub async fn as_dialer(&self, socket: &Socket) -> Result<(), Fault> {
        let handshake = self.start(Role::Dialer, socket)?;
        socket.write_all(handshake.hello()).await?;
        let proofs = handshake.meet(&read_hello(socket).await?)?;
        socket.set_wire_version(proofs.version);
        socket.write_all(&proofs.ours).await?;
        let mut theirs = NO_PROOF;
        socket.read_exact(&mut theirs).await?;
        Ok(proofs.check(&theirs)?)
    }

    pub async fn as_acceptor(&self, socket: &Socket) -> Result<(), Fault> {
        let handshake = self.start(Role::Acceptor, socket)?;
        let hello = tokio::time::timeout(HELLO_WITHIN, read_hello(socket)).await.map_err(io::Error::from)??;
        // Our hello goes out even if we then refuse, so that the dialer can work out why.
        socket.write_all(handshake.hello()).await?;
        let proofs = handshake.meet(&hello)?;
        socket.set_wire_version(proofs.version);
        let mut theirs = NO_PROOF;
        socket.read_exact(&mut theirs).await?;
        let verdict = proofs.check(&theirs);
        socket.write_all(if verdict.is_ok() { &proofs.ours } else { &NO_PROOF }).await?;
        Ok(verdict?)
    }

    fn start(&self, role: Role, socket: &Socket) -> Result<Handshake, Fault> {
        socket.watch_for_silence(self.peer_timeout)?;
        Ok(Handshake::new(role, self.service, self.secret.as_ref(), random()?))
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
