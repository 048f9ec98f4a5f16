//! TLS 1.3, through rustls. Without the feature `tls`, its types have no values.

#[cfg(not(feature = "tls"))]
mod absent;
#[cfg(feature = "tls")]
mod credentials;
#[cfg(feature = "tls")]
mod session;

#[cfg(not(feature = "tls"))]
pub use absent::{Certificate, Credentials, Encryption, Session};
#[cfg(feature = "tls")]
pub use {
    credentials::{Certificate, Credentials, Encryption},
    session::Session,
};

/// What an end that encrypts does about certificates on one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Certificates {
    pub shows_one: bool,
    pub demands_one: bool,
}

/// A key that only the two ends of one session have.
pub type ExportedKey = [u8; 32];
