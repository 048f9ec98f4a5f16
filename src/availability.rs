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
        Transport::Verbs => verbs::obstacle(config),
    }
}

/// Why a receiver cannot read long messages straight from their sender's memory, or can only under some conditions; and why
/// the sender cannot help by writing.
pub fn direct_copy_obstacles() -> [Option<String>; 2] {
    let [read, write] = shm::probe_direct_copies().map(std::io::Result::err);
    let refusal = |call, cause| format!("{call} is refused: {cause}; allow it in the seccomp profile");
    if let Some(cause) = read {
        return [(); 2].map(|()| Some(refusal("process_vm_readv", &cause)));
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let yama = yama_obstacle(scope.trim());
    [yama.clone(), write.as_ref().map(|cause| refusal("process_vm_writev", cause)).or(yama)]
}

fn yama_obstacle(scope: &str) -> Option<String> {
    let exception = match scope {
        "1" => ", except among the ranks of `tagwire run`, or with CAP_SYS_PTRACE",
        "2" => ", except with CAP_SYS_PTRACE",
        "3" => "",
        _ => return None,
    };
    Some(format!("kernel.yama.ptrace_scope is {scope}, which forbids it{exception}"))
}

/// Fails, with every transport's obstacle, if the settings permit only transports that cannot be used; and if they ask
/// the RDMA ports for what none has.
pub fn require_any(config: &Config) -> Result<()> {
    if let Some(why) = config.exclusion(Transport::Verbs).is_none().then(|| verbs::lacking_setting(config)).flatten() {
        return Err(Error::new(ErrorKind::Config, why));
    }
    let mut reasons = Vec::new();
    // TCP comes first, since finding it usable costs nothing.
    for transport in [Transport::Tcp, Transport::Shm, Transport::Verbs] {
        let Some(obstacle) = obstacle(config, transport) else { return Ok(()) };
        reasons.push(format!("{transport} ({obstacle})"));
    }
    Err(Error::new(ErrorKind::Unavailable, format!("no transport can be used: {}", reasons.join(", "))))
}

#[test]
fn yama_is_named_with_its_exceptions() {
    assert_eq!(yama_obstacle("0"), None);
    assert!(yama_obstacle("1").unwrap().contains("tagwire run"));
    assert!(!yama_obstacle("3").unwrap().contains("except"));
}
