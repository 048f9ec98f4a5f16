//! Which transports this process can use, as far as can be told without another end.

use crate::{Error, ErrorKind, Result, Transport, config::Config, shm, verbs};

/// Why `transport` cannot be used, and what to do about it.
pub fn obstacle(config: &Config, transport: Transport) -> Option<String> {
    if let Some(exclusion) = config.exclusion(transport) {
        return Some(exclusion);
    }
    match transport {
        Transport::Tcp => None,
        Transport::Shm => shm::probe().err().map(|cause| {
            let remedy = match cause.raw_os_error() {
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => "; allow memfd_create in the seccomp profile",
                _ => "",
            };
            Error::io("cannot make a shared segment", cause).to_string() + remedy
        }),
        Transport::Verbs => verbs::open(&config.devices).err(),
    }
}

/// Fails, with every transport's obstacle, if the settings permit only transports that cannot be used.
pub fn require_any(config: &Config) -> Result<()> {
    let mut reasons = Vec::new();
    // TCP comes first, since finding it usable costs nothing.
    for transport in [Transport::Tcp, Transport::Shm, Transport::Verbs] {
        let Some(obstacle) = obstacle(config, transport) else { return Ok(()) };
        reasons.push(format!("{transport} ({obstacle})"));
    }
    Err(Error::new(ErrorKind::Unavailable, format!("no transport can be used: {}", reasons.join(", "))))
}
