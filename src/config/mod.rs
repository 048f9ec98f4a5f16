//! Settings: what they are, how their text is read, and which source wins.
//!
//! Code overrides the environment, which overrides the defaults. A variable that code overrides is not even parsed.
//! Only [`Builder::resolve`] reads the process's environment; everything else takes its input as an argument.

mod builder;
mod interfaces;
mod rdma;
mod settings;
mod spin;
mod transport;
mod units;

#[cfg(test)]
mod tests;

use std::{fmt, ops::RangeInclusive, time::Duration};

pub use builder::Builder;
pub(crate) use interfaces::Interfaces;
pub(crate) use rdma::{FULL_MEMBER, Rdma};
pub use settings::SettingInForce;
pub use spin::Spin;
pub(crate) use transport::TransportSet;
pub use transport::{IoDriver, Transport};
pub use units::{format_size, parse_size, parse_time};

use crate::proto::wire::{MAX_EAGER_BYTES, MAX_JOB_SIZE};
use crate::tls::Encryption;

/// Larger messages wait until the receiver asks for them. Beyond here, that is a small part of their time.
const DEFAULT_EAGER_BYTES: usize = 128 << 10;

/// A worker's settings, all checked. The default is what an empty environment gives.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub transports: TransportSet,
    /// `None`: io_uring where it is allowed.
    pub io: Option<IoDriver>,
    pub spin: Spin,
    pub interfaces: Interfaces,
    /// The TCP ports on which a job's ranks may listen. `None`: any.
    pub ports: Option<RangeInclusive<u16>>,
    /// RDMA device names as written (compare them without regard to case), each with a port if one was given.
    pub devices: Vec<(String, Option<u8>)>,
    pub rdma: Rdma,
    /// `None`: see [`Config::eager_limit`].
    eager_limit: Option<usize>,
    pub receive_budget: usize,
    /// `None`: see [`Config::message_size_limit`].
    pub max_message_size: Option<u64>,
    pub peer_timeout: Duration,
    /// `None`: see [`Config::close_timeout`].
    close_timeout: Option<Duration>,
    pub join_timeout: Duration,
    /// `None`: off.
    pub stall_report: Option<Duration>,
    /// `None`: off.
    pub heartbeat: Option<Duration>,
    pub max_connections: Option<usize>,
    pub pool_limit: Option<usize>,
    pub secret: Option<Secret>,
    /// `TAGWIRE_ENCRYPT`. Certificates ask for encryption too, so the next field is what counts.
    encrypt: bool,
    /// `None` for clear text.
    pub encryption: Option<Encryption>,
    pub rank: Option<usize>,
    pub size: Option<usize>,
    /// `host:port`, or `@name` for an abstract Unix socket.
    pub root: Option<String>,
    pub driver_thread: bool,
    pub shared_views: bool,
    /// One line for each `TAGWIRE_` variable that is likely to be a mistake.
    pub warnings: Vec<String>,
    /// The variables whose setting came from code or the environment.
    chosen: Vec<&'static str>,
    /// Those of them whose setting came from code.
    from_code: Vec<&'static str>,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            transports: TransportSet::ALL,
            spin: Spin::Auto,
            io: None,
            interfaces: Interfaces::default(),
            ports: None,
            devices: Vec::new(),
            rdma: Rdma::default(),
            eager_limit: None,
            receive_budget: 256 << 20,
            max_message_size: None,
            peer_timeout: Duration::from_secs(30),
            close_timeout: None,
            join_timeout: Duration::from_secs(120),
            stall_report: None,
            heartbeat: None,
            max_connections: None,
            pool_limit: None,
            secret: None,
            encrypt: false,
            encryption: None,
            rank: None,
            size: None,
            root: None,
            driver_thread: false,
            shared_views: false,
            warnings: Vec::new(),
            chosen: Vec::new(),
            from_code: Vec::new(),
        }
    }
}

impl Config {
    /// The reason and remedy, if the settings rule `transport` out.
    pub fn exclusion(&self, transport: Transport) -> Option<String> {
        let allowed = self.transports;
        if transport == Transport::Verbs && self.encryption.is_some() {
            return Some("RDMA cannot be encrypted, and TAGWIRE_ENCRYPT or a certificate asks for that".to_owned());
        }
        (!allowed.contains(transport)).then(|| format!("TAGWIRE_TRANSPORTS is {allowed}; add {transport} to it"))
    }

    /// Whether a `Builder` method gave this setting. Unlike a variable, it cannot have been inherited.
    pub fn is_set_in_code(&self, variable: &str) -> bool {
        self.from_code.contains(&variable)
    }

    /// The largest message that is sent without asking the receiver first.
    pub fn eager_limit(&self) -> usize {
        self.eager_limit.unwrap_or(DEFAULT_EAGER_BYTES).min(MAX_EAGER_BYTES)
    }

    /// How long a close waits while nothing moves. `Duration::MAX` means for ever.
    pub fn close_timeout(&self) -> Duration {
        self.close_timeout.unwrap_or(self.peer_timeout)
    }

    /// This end's limit on a message. A job's members trust each other more than a service trusts its clients.
    pub fn message_size_limit(&self, in_job: bool) -> u64 {
        self.max_message_size.unwrap_or(if in_job { 64 << 30 } else { 1 << 30 })
    }
}

/// A key derived from a secret's text. The text itself is not kept.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret([u8; 32]);

impl Secret {
    /// Space around `text` is ignored, since files and Kubernetes secrets often end in a newline.
    pub fn from_text(text: &[u8]) -> Secret {
        Secret(blake3::derive_key("tagwire 1 secret", text.trim_ascii()))
    }

    pub fn from_key(key: [u8; 32]) -> Secret {
        Secret(key)
    }

    pub fn key(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(hidden)")
    }
}
