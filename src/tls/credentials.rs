//! From a worker's certificates, or its lack of any, to rustls's configuration.
//!
//! A dialer without roots accepts any server at first. The session is then anonymous, and the proofs of the secret that
//! follow are what rules out a relay: they cover the session's exported key, which differs on each side of one.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ClientConfig, ClientConnection, Resumption};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::{ServerConfig, ServerConnection, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::{Certificates, Session};
use crate::{Error, ErrorKind, Result};

pub type Certificate = CertificateDer<'static>;

/// As given to the builder.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub identity: Option<(Vec<Certificate>, Arc<PrivateKeyDer<'static>>)>,
    pub roots: Option<Vec<Certificate>>,
}

impl Credentials {
    /// `None` if neither the setting nor a certificate asks for encryption.
    pub fn into_encryption(self, is_asked_for: bool) -> Result<Option<Encryption>> {
        if !is_asked_for && self.identity.is_none() && self.roots.is_none() {
            return Ok(None);
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let identity = self.identity.map(|(chain, key)| CertifiedKey::from_der(chain, key.clone_key(), &provider));
        let identity =
            identity.transpose().map_err(|why| unusable("the certificate and key of Builder::tls_identity", why))?;
        let roots = self.roots.map(root_store).transpose()?;
        let throwaway = Arc::new(throwaway_identity(&provider)?);
        let configure = |identity, roots| {
            Configs::new(&provider, identity, &throwaway, roots).map(Arc::new).map_err(|why| unusable("TLS", why))
        };
        Ok(Some(Encryption { own: configure(identity.map(Arc::new), roots)?, anonymous: configure(None, None)? }))
    }
}

fn unusable(what: &str, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Config, format!("cannot use {what}: {why}"))
}

fn root_store(roots: Vec<Certificate>) -> Result<Arc<RootCertStore>> {
    let mut store = RootCertStore::empty();
    for (index, root) in roots.into_iter().enumerate() {
        store
            .add(root)
            .map_err(|why| unusable(&format!("root {index} of Builder::tls_trust, which must be DER"), why))?;
    }
    if store.is_empty() {
        Err(unusable("Builder::tls_trust", "it was given no certificate"))
    } else {
        Ok(Arc::new(store))
    }
}

/// TLS has a server sign its handshake, even if nobody looks. The "certificate" is the bare public key.
fn throwaway_identity(provider: &CryptoProvider) -> Result<CertifiedKey> {
    let document = aws_lc_rs::signature::Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1());
    let document = document.map_err(|_| Error::new(ErrorKind::Io, "cannot get random bytes for a key"))?;
    let key = provider.key_provider.load_private_key(PrivatePkcs8KeyDer::from(document.as_ref().to_vec()).into());
    let key = key.map_err(|why| unusable("TLS", why))?;
    Ok(CertifiedKey::new(key.public_key().iter().map(|public| public.to_vec().into()).collect(), key))
}

#[derive(Debug)]
struct Configs {
    dialer: Arc<ClientConfig>,
    acceptor: Arc<ServerConfig>,
    certificates: Certificates,
}

impl Configs {
    fn new(
        provider: &Arc<CryptoProvider>,
        identity: Option<Arc<CertifiedKey>>,
        throwaway: &Arc<CertifiedKey>,
        roots: Option<Arc<RootCertStore>>,
    ) -> Result<Configs, Box<dyn std::error::Error>> {
        let certificates = Certificates { shows_one: identity.is_some(), demands_one: roots.is_some() };
        let dialer = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13])?;
        let acceptor = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13])?;
        let (dialer, acceptor) = match roots {
            Some(roots) => {
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
                (dialer.with_root_certificates(roots), acceptor.with_client_cert_verifier(verifier))
            }
            None => {
                let verifier = Arc::new(AnyServer(provider.signature_verification_algorithms.supported_schemes()));
                (dialer.dangerous().with_custom_certificate_verifier(verifier), acceptor.with_no_client_auth())
            }
        };
        let shown = |identity: &Arc<CertifiedKey>| Arc::new(SingleCertAndKey::from(identity.clone()));
        let mut acceptor = acceptor.with_cert_resolver(shown(identity.as_ref().unwrap_or(throwaway)));
        let mut dialer = match &identity {
            Some(identity) => dialer.with_client_cert_resolver(shown(identity)),
            None => dialer.with_no_client_auth(),
        };
        // No session is resumed, so each has its certificates checked. There is one identity, so no name need be sent.
        (dialer.resumption, dialer.enable_sni, acceptor.send_tls13_tickets) = (Resumption::disabled(), false, 0);
        Ok(Configs { dialer: dialer.into(), acceptor: acceptor.into(), certificates })
    }
}

/// Starts a worker's sessions.
#[derive(Clone, Debug)]
pub struct Encryption {
    own: Arc<Configs>,
    anonymous: Arc<Configs>,
}

impl Encryption {
    /// For the ranks of a job, which know each other by their secret and have no names.
    pub fn without_certificates(&self) -> Encryption {
        Encryption { own: self.anonymous.clone(), ..self.clone() }
    }

    pub fn certificates(&self) -> Certificates {
        self.own.certificates
    }

    /// `host` is what the server's certificate must name, if one is demanded.
    pub fn dial(&self, host: &str) -> Result<Session> {
        let is_verified = self.certificates().demands_one;
        let name = ServerName::try_from(if is_verified { host } else { "localhost" }.to_owned());
        let name =
            name.map_err(|_| Error::new(ErrorKind::InvalidInput, format!("no certificate can name {host:?}")))?;
        let connection = ClientConnection::new(self.own.dialer.clone(), name).map_err(|why| unusable("TLS", why))?;
        Ok(Session::new(connection.into(), is_verified))
    }

    pub fn accept(&self) -> Result<Session> {
        let connection = ServerConnection::new(self.own.acceptor.clone()).map_err(|why| unusable("TLS", why))?;
        Ok(Session::new(connection.into(), self.certificates().demands_one))
    }
}

/// Leaves it to the secret to tell who the server is. It has the signature schemes to ask for.
#[derive(Debug)]
struct AnyServer(Vec<SignatureScheme>);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}
