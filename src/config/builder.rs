//! Settings given in code.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use super::{
    Config, IoDriver, Secret, Spin, Transport, TransportSet,
    settings::{self, Setting},
};
#[cfg(feature = "tls")]
use crate::{CertificateDer, PrivateKeyDer};
use crate::{Error, ErrorKind, Result, tls::Credentials};

/// The settings of a new worker.
///
/// What is set here overrides the environment variable that the method names. A bad value is reported when the worker
/// is built, as an [`ErrorKind::Config`] error.
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until it is built"]
pub struct Builder {
    /// Values by variable, as text, so that code and the environment pass the same checks.
    values: BTreeMap<&'static str, String>,
    secret: Option<Secret>,
    credentials: Credentials,
    driver_thread: bool,
    shared_views: bool,
}

impl Builder {
    /// The transports that may be used (`TAGWIRE_TRANSPORTS`). By default, all.
    pub fn transports(self, transports: impl IntoIterator<Item = Transport>) -> Builder {
        self.set(&settings::TRANSPORTS, TransportSet::from_iter(transports))
    }

    /// How TCP sockets are driven (`TAGWIRE_IO`). By default, io_uring where it is allowed and epoll elsewhere.
    pub fn io(self, driver: IoDriver) -> Builder {
        self.set(&settings::IO, driver)
    }

    /// Whether a worker that waits keeps its core busy (`TAGWIRE_SPIN`). By default, only where that pays.
    pub fn spin(self, spin: Spin) -> Builder {
        self.set(&settings::SPIN, spin)
    }

    /// The network interfaces on which a job's ranks reach each other (`TAGWIRE_INTERFACES`): names or subnets, as in
    /// `"eth1,10.1.0.0/16"`, or all but some, as in `"^docker0"`. By default, all are tried.
    pub fn interfaces(self, list: impl ToString) -> Builder {
        self.set(&settings::INTERFACES, list)
    }

    /// The TCP ports on which a job's ranks listen (`TAGWIRE_PORTS`), as in `7001..=7100`, for a firewall to admit.
    /// Allow one for each rank of a machine (two to rejoin), and two more. A [root](Builder::root) keeps the port that it
    /// names, and so does [`Worker::listen`](crate::Worker::listen). By default, any.
    pub fn ports(self, range: RangeInclusive<u16>) -> Builder {
        self.set(&settings::PORTS, format_args!("{}-{}", range.start(), range.end()))
    }

    /// The RDMA ports that may be used (`TAGWIRE_DEVICES`), as in `"mlx4_0:2"`. By default, the fastest and
    /// nearest active ones.
    pub fn devices(self, list: impl ToString) -> Builder {
        self.set(&settings::DEVICES, list)
    }

    /// How connections use an RDMA fabric (`TAGWIRE_RDMA`), as in `"traffic-class=106,gid-index=3"`. The other keys are
    /// `service-level`, `pkey`, `relaxed-ordering`, `rails` and `shared-receive-queue`.
    pub fn rdma(self, list: impl ToString) -> Builder {
        self.set(&settings::RDMA, list)
    }

    /// The largest message that is sent without asking the receiver first (`TAGWIRE_EAGER_LIMIT`); values above
    /// 256 KiB count as 256 KiB. The two ends of a connection may differ. By default, 128 KiB.
    pub fn eager_limit(self, bytes: usize) -> Builder {
        self.set(&settings::EAGER_LIMIT, bytes)
    }

    /// The memory that messages may take before anybody asks for them (`TAGWIRE_RECEIVE_BUDGET`), of which one sender
    /// gets at most a quarter. By default, 256 MiB.
    pub fn receive_budget(self, bytes: usize) -> Builder {
        self.set(&settings::RECEIVE_BUDGET, bytes)
    }

    /// The largest message (`TAGWIRE_MAX_MESSAGE_SIZE`). The smaller of the two ends' limits holds, and a larger
    /// message fails at the sender with [`ErrorKind::TooLarge`]. By default, 1 GiB for a peer and 64 GiB in a job.
    pub fn max_message_size(self, bytes: usize) -> Builder {
        self.set(&settings::MAX_MESSAGE_SIZE, bytes)
    }

    /// How long a host may be silent before it counts as lost (`TAGWIRE_PEER_TIMEOUT`). By default, 30 s.
    pub fn peer_timeout(self, timeout: Duration) -> Builder {
        self.set_time(&settings::PEER_TIMEOUT, timeout)
    }

    /// How long `close` waits while nothing of what it must deliver moves (`TAGWIRE_CLOSE_TIMEOUT`). With
    /// [`Duration::MAX`] it never gives up. By default, the peer timeout.
    pub fn close_timeout(self, timeout: Duration) -> Builder {
        self.set_time(&settings::CLOSE_TIMEOUT, timeout)
    }

    /// How long to wait for all ranks of a job to turn up (`TAGWIRE_JOIN_TIMEOUT`). By default, 120 s.
    pub fn join_timeout(self, timeout: Duration) -> Builder {
        self.set_time(&settings::JOIN_TIMEOUT, timeout)
    }

    /// Has a worker that has waited this long with nothing moving print its [snapshot](crate::Worker::snapshot) to the
    /// standard error, once for each such stall (`TAGWIRE_STALL_REPORT`). By default, and with [`Duration::MAX`], off.
    pub fn stall_report(self, patience: Duration) -> Builder {
        self.set_time(&settings::STALL_REPORT, patience)
    }

    /// How long the other end of a quiet connection has to answer a ping (`TAGWIRE_HEARTBEAT`). Unlike the peer timeout,
    /// this also finds a process that is stopped, or lost behind a proxy. It takes less than twice this long. By default,
    /// and with [`Duration::MAX`], off.
    pub fn heartbeat(self, patience: Duration) -> Builder {
        self.set_time(&settings::HEARTBEAT, patience)
    }

    /// How many clients this worker's listeners hold at once, accepted or not (`TAGWIRE_MAX_CONNECTIONS`). Further ones
    /// fail at once with [`ErrorKind::Unavailable`]. By default, any number.
    pub fn max_connections(self, count: usize) -> Builder {
        self.set(&settings::MAX_CONNECTIONS, count)
    }

    /// The memory that the buffers of [`Worker::alloc`](crate::Worker::alloc) may take, those that other processes are
    /// viewing included (`TAGWIRE_POOL_LIMIT`). By default, any amount.
    pub fn pool_limit(self, bytes: usize) -> Builder {
        self.set(&settings::POOL_LIMIT, bytes)
    }

    /// Whether all traffic over sockets is encrypted with TLS 1.3 (`TAGWIRE_ENCRYPT`). The [secret](Builder::secret)
    /// stands in for certificates, and must be random. Both ends must ask. RDMA is then not used; shared memory still is.
    ///
    /// It needs the feature `tls`. By default, off, unless the worker has a certificate or roots.
    pub fn encrypt(self, on: bool) -> Builder {
        self.set(&settings::ENCRYPT, on)
    }

    /// The certificate that this worker shows, as a listener and as a client, followed by its issuers; and its key. This
    /// turns [encryption](Builder::encrypt) on.
    #[cfg(feature = "tls")]
    pub fn tls_identity(mut self, chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Builder {
        self.credentials.identity = Some((chain, key.into()));
        self
    }

    /// The authorities that the certificate of each peer must lead to. A server's must also bear the host name of the
    /// address that was dialled. A listener with roots admits no client without a certificate. This turns
    /// [encryption](Builder::encrypt) on.
    ///
    /// The ranks of a job use no certificates: they know each other by the secret alone.
    #[cfg(feature = "tls")]
    pub fn tls_trust(mut self, roots: Vec<CertificateDer<'static>>) -> Builder {
        self.credentials.roots = Some(roots);
        self
    }

    /// What both ends of every connection must prove that they hold (`TAGWIRE_SECRET`). Use 16 or more random bytes.
    /// Letter case counts; white space at either end does not.
    ///
    /// By default a listener admits anybody, and a job gets a fresh secret from its launcher or rank 0.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Builder {
        self.secret = Some(Secret::from_text(secret.as_ref()));
        self
    }

    /// This process's rank in a job started by hand (`TAGWIRE_RANK`).
    pub fn rank(self, rank: usize) -> Builder {
        self.set(&settings::RANK, rank)
    }

    /// The number of ranks in a job started by hand (`TAGWIRE_SIZE`).
    pub fn size(self, size: usize) -> Builder {
        self.set(&settings::SIZE, size)
    }

    /// Where rank 0 waits for the other ranks (`TAGWIRE_ROOT`): `host:port`, or `@name` for a job on one machine.
    pub fn root(self, address: impl ToString) -> Builder {
        self.set(&settings::ROOT, address)
    }

    /// Whether the worker's own thread does all its background work, even where there is a tokio runtime that could.
    /// Transfers then advance while the caller computes. By default, off.
    pub fn driver_thread(mut self, on: bool) -> Builder {
        self.driver_thread = on;
        self
    }

    /// Whether buffers from the worker's pool reach a peer without a copy. This lets the peer read the whole pool, so
    /// it takes effect only where both ends ask for it. By default, off; within a job it is always on.
    pub fn shared_views(mut self, on: bool) -> Builder {
        self.shared_views = on;
        self
    }

    fn set(mut self, setting: &Setting, value: impl ToString) -> Builder {
        self.values.insert(setting.variable, value.to_string());
        self
    }

    fn set_time(self, setting: &Setting, time: Duration) -> Builder {
        self.set(setting, format_args!("{}ms", time.as_millis().min(u64::MAX.into())))
    }

    /// Fills in from the process's environment whatever code has not set.
    pub(crate) fn resolve(self) -> Result<Config> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let mut builder = self;
        // A secret need not be UTF-8, and a lossy conversion would throw away most of a binary one.
        let secret = std::env::var_os(settings::SECRET.variable).map(std::ffi::OsString::into_encoded_bytes);
        if let Some(secret) = secret.filter(|secret| builder.secret.is_none() && !secret.trim_ascii().is_empty()) {
            builder = builder.secret(secret);
        }
        let config = builder.resolve_with(std::env::vars_os().map(|(name, value)| (text(name), text(value))))?;
        for warning in &config.warnings {
            tracing::warn!("{warning}");
        }
        Ok(config)
    }

    /// Fills in from `environment`, a list of names and values, whatever code has not set.
    pub(crate) fn resolve_with(self, environment: impl IntoIterator<Item = (String, String)>) -> Result<Config> {
        let environment = BTreeMap::from_iter(environment);
        let mut config =
            Config { driver_thread: self.driver_thread, shared_views: self.shared_views, ..Config::default() };
        config.warnings = environment.keys().filter_map(|name| settings::warning_for(name)).collect();
        for setting in settings::ALL {
            if let Some(text) = self.values.get(setting.variable) {
                let method = setting.variable.trim_start_matches("TAGWIRE_").to_ascii_lowercase();
                setting.apply(&mut config, &format!("Builder::{method} ({})", setting.variable), text)?;
                config.from_code.push(setting.variable);
            } else if let Some(text) = environment.get(setting.variable) {
                setting.apply(&mut config, setting.variable, text)?;
            }
        }
        config.encryption = self.credentials.into_encryption(config.encrypt)?;
        if self.secret.is_none()
            && environment.get(settings::SECRET.variable).is_some_and(|text| text.trim_ascii().is_empty())
        {
            config.warnings.push("TAGWIRE_SECRET is set but empty, and counts as unset".to_owned());
        }
        if self.secret.is_some() {
            config.secret = self.secret;
            config.chosen.push(settings::SECRET.variable);
        }
        // Blank text means "unset", but these two in code are mistakes that must not fall back to something laxer.
        if self.values.get(settings::TRANSPORTS.variable).is_some_and(String::is_empty) {
            let text = "Builder::transports was given no transport; name at least one";
            return Err(Error::new(ErrorKind::Config, text));
        }
        if config.secret == Some(Secret::from_text(b"")) {
            let text = "Builder::secret was given an empty secret; use 16 or more random bytes";
            return Err(Error::new(ErrorKind::Config, text));
        }
        Ok(config)
    }
}
