//! The table of settings: each one's variable, help, default, parser and printer.

use std::{ops::RangeInclusive, time::Duration};

use super::{
    Config, Interfaces, MAX_JOB_SIZE, Rdma, Secret, TransportSet,
    units::{format_size, format_time, list, parse_size, parse_time},
};
use crate::{Error, ErrorKind, Result};

pub(super) struct Setting {
    pub variable: &'static str,
    help: &'static str,
    /// Completes "it takes ...".
    takes: &'static str,
    /// Stores a trimmed, non-empty value, or says what is wrong with it.
    read: fn(&mut Config, &str) -> Result<(), String>,
    /// The value in force, which for a default may be a description.
    show: fn(&Config) -> String,
}

const A_SIZE: &str = "a size such as 65536, 64k, 64KiB or 1.5 GB";
const A_TIME: &str = "a time such as 30, 30s, 500ms or 2m";
const A_TIME_OR_OFF: &str = "a time such as 30, 30s, 500ms or 2m, or off";

/// Longer timeouts mean "never", and are cut to this so that no deadline overflows.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(super) const TRANSPORTS: Setting = Setting {
    variable: "TAGWIRE_TRANSPORTS",
    help: "the transports that may be used",
    takes: "a list such as shm,tcp, or all but some, such as ^verbs",
    read: |config, text| TransportSet::parse(text).map(|set| config.transports = set),
    show: |config| config.transports.to_string(),
};

pub(super) const IO: Setting = Setting {
    variable: "TAGWIRE_IO",
    help: "how TCP sockets are driven",
    takes: "uring or epoll",
    read: |config, text| text.parse().map(|io| config.io = Some(io)).map_err(|_| "there is no such driver".into()),
    show: |config| or(config.io, "uring where it is allowed"),
};

pub(super) const SPIN: Setting = Setting {
    variable: "TAGWIRE_SPIN",
    help: "whether a worker that waits keeps its core busy",
    takes: "auto, never or always",
    read: |config, text| text.parse().map(|spin| config.spin = spin).map_err(|_| "there is no such policy".into()),
    show: |config| config.spin.to_string(),
};

pub(super) const INTERFACES: Setting = Setting {
    variable: "TAGWIRE_INTERFACES",
    help: "the network interfaces on which a job's ranks reach each other",
    takes: "names or subnets such as eth1 or 10.1.0.0/16, or all but some, such as ^docker0",
    read: |config, text| Interfaces::parse(text).map(|interfaces| config.interfaces = interfaces),
    show: |config| or(Some(&config.interfaces).filter(|interfaces| interfaces.is_set()), "chosen by trying"),
};

pub(super) const PORTS: Setting = Setting {
    variable: "TAGWIRE_PORTS",
    help: "the TCP ports on which a job's ranks listen",
    takes: "a range such as 7001-7100, or one port",
    read: |config, text| ports(text).map(|ports| config.ports = Some(ports)),
    show: |config| or(config.ports.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end())), "any"),
};

pub(super) const DEVICES: Setting = Setting {
    variable: "TAGWIRE_DEVICES",
    help: "the RDMA ports that may be used",
    takes: "a list of RDMA devices, each with or without a port, such as mlx4_0:2",
    read: |config, text| devices(text).map(|devices| config.devices = devices),
    show: |config| {
        let show = |(name, port): &(String, Option<u8>)| port.map_or(name.clone(), |port| format!("{name}:{port}"));
        let names = config.devices.iter().map(show).collect::<Vec<_>>().join(",");
        or(Some(names).filter(|names| !names.is_empty()), "the fastest and nearest active ports")
    },
};

pub(super) const RDMA: Setting = Setting {
    variable: "TAGWIRE_RDMA",
    help: "how connections use an RDMA fabric",
    takes: "a list such as traffic-class=106,gid-index=3",
    read: |config, text| Rdma::parse(text).map(|rdma| config.rdma = rdma),
    show: |config| config.rdma.to_string(),
};

pub(super) const EAGER_LIMIT: Setting = Setting {
    variable: "TAGWIRE_EAGER_LIMIT",
    help: "the largest message that is sent without asking the receiver first",
    takes: A_SIZE,
    read: |config, text| memory_size(text).map(|size| config.eager_limit = Some(size)),
    show: |config| format_size(config.eager_limit() as u64),
};

pub(super) const RECEIVE_BUDGET: Setting = Setting {
    variable: "TAGWIRE_RECEIVE_BUDGET",
    help: "the memory that messages may take before anybody asks for them",
    takes: A_SIZE,
    read: |config, text| memory_size(text).map(|size| config.receive_budget = size),
    show: |config| format_size(config.receive_budget as u64),
};

pub(super) const MAX_MESSAGE_SIZE: Setting = Setting {
    variable: "TAGWIRE_MAX_MESSAGE_SIZE",
    help: "the largest message; a larger one fails at the sender",
    takes: A_SIZE,
    read: |config, text| parse_size(text).map(|size| config.max_message_size = Some(size)),
    show: |config| {
        let [peer, job] = [false, true].map(|in_job| format_size(config.message_size_limit(in_job)));
        if peer == job { peer } else { format!("{peer} for a Peer, {job} in a job") }
    },
};

pub(super) const PEER_TIMEOUT: Setting = Setting {
    variable: "TAGWIRE_PEER_TIMEOUT",
    help: "how long a host may be silent before it counts as lost",
    takes: A_TIME,
    read: |config, text| timeout(text).map(|time| config.peer_timeout = time),
    show: |config| format_time(config.peer_timeout),
};

pub(super) const CLOSE_TIMEOUT: Setting = Setting {
    variable: "TAGWIRE_CLOSE_TIMEOUT",
    help: "how long close waits while nothing moves",
    takes: "a time such as 30, 30s, 500ms or 2m, or never",
    read: |config, text| {
        let time = if text.eq_ignore_ascii_case("never") { LONGEST_TIMEOUT } else { timeout(text)? };
        config.close_timeout = Some(if time < LONGEST_TIMEOUT { time } else { Duration::MAX });
        Ok(())
    },
    show: |config| match config.close_timeout() {
        Duration::MAX => "never".to_owned(),
        time => format_time(time),
    },
};

pub(super) const JOIN_TIMEOUT: Setting = Setting {
    variable: "TAGWIRE_JOIN_TIMEOUT",
    help: "how long to wait for all ranks of a job to turn up",
    takes: A_TIME,
    read: |config, text| timeout(text).map(|time| config.join_timeout = time),
    show: |config| format_time(config.join_timeout),
};

pub(super) const STALL_REPORT: Setting = Setting {
    variable: "TAGWIRE_STALL_REPORT",
    help: "how long a worker waits with nothing moving before it prints what for",
    takes: A_TIME_OR_OFF,
    read: |config, text| period(text).map(|time| config.stall_report = time),
    show: |config| or(config.stall_report.map(format_time), "off"),
};

pub(super) const HEARTBEAT: Setting = Setting {
    variable: "TAGWIRE_HEARTBEAT",
    help: "how long the other end of a connection has to answer a ping",
    takes: A_TIME_OR_OFF,
    read: |config, text| period(text).map(|time| config.heartbeat = time),
    show: |config| or(config.heartbeat.map(format_time), "off"),
};

pub(super) const MAX_CONNECTIONS: Setting = Setting {
    variable: "TAGWIRE_MAX_CONNECTIONS",
    help: "how many clients a worker's listeners hold at once",
    takes: "a whole number from 1 up, or none",
    read: |config, text| unless_off(text, |text| count(text, 1, usize::MAX)).map(|most| config.max_connections = most),
    show: |config| or(config.max_connections, "none"),
};

pub(super) const POOL_LIMIT: Setting = Setting {
    variable: "TAGWIRE_POOL_LIMIT",
    help: "the memory that the buffers of Worker::alloc may take",
    takes: "a size such as 65536, 64k, 64KiB or 1.5 GB, or none",
    read: |config, text| unless_off(text, memory_size).map(|size| config.pool_limit = size),
    show: |config| or(config.pool_limit.map(|size| format_size(size as u64)), "none"),
};

pub(super) const ENCRYPT: Setting = Setting {
    variable: "TAGWIRE_ENCRYPT",
    help: "whether traffic over sockets is encrypted",
    takes: "on or off",
    read: |config, text| switch(text).map(|on| config.encrypt = on),
    show: |config| if config.encryption.is_some() { "on" } else { "off" }.to_owned(),
};

pub(super) const SECRET: Setting = Setting {
    variable: "TAGWIRE_SECRET",
    help: "what both ends of a connection must prove that they hold",
    takes: "any text",
    read: |config, text| {
        config.secret = Some(Secret::from_text(text.as_bytes()));
        Ok(())
    },
    show: |config| or(config.secret.as_ref().map(|_| "set (not shown)"), "made afresh for each job"),
};

pub(super) const RANK: Setting = Setting {
    variable: "TAGWIRE_RANK",
    help: "this process's rank in a job started by hand",
    takes: "a whole number from 0 to one less than TAGWIRE_SIZE",
    read: |config, text| count(text, 0, MAX_JOB_SIZE - 1).map(|rank| config.rank = Some(rank)),
    show: |config| or(config.rank, "from the launcher"),
};

pub(super) const SIZE: Setting = Setting {
    variable: "TAGWIRE_SIZE",
    help: "the number of ranks in a job started by hand",
    takes: "the number of ranks",
    read: |config, text| count(text, 1, MAX_JOB_SIZE).map(|size| config.size = Some(size)),
    show: |config| or(config.size, "from the launcher"),
};

pub(super) const ROOT: Setting = Setting {
    variable: "TAGWIRE_ROOT",
    help: "where rank 0 waits for the other ranks",
    takes: "host:port, such as node0:7000 or [fd00::1]:7000, or @name for a job on one machine",
    read: |config, text| root(text).map(|()| config.root = Some(text.to_owned())),
    show: |config| or(config.root.as_ref(), "from the launcher"),
};

pub(super) const ALL: [&Setting; 22] = [
    &TRANSPORTS,
    &IO,
    &SPIN,
    &INTERFACES,
    &PORTS,
    &DEVICES,
    &RDMA,
    &EAGER_LIMIT,
    &RECEIVE_BUDGET,
    &MAX_MESSAGE_SIZE,
    &PEER_TIMEOUT,
    &CLOSE_TIMEOUT,
    &JOIN_TIMEOUT,
    &STALL_REPORT,
    &HEARTBEAT,
    &MAX_CONNECTIONS,
    &POOL_LIMIT,
    &ENCRYPT,
    &SECRET,
    &RANK,
    &SIZE,
    &ROOT,
];

impl Setting {
    /// Stores `text`, unless it is blank. `source` is what an error calls the setting.
    pub fn apply(&self, config: &mut Config, source: &str, text: &str) -> Result<()> {
        let text = text.trim_ascii();
        if !text.is_empty() {
            (self.read)(config, text).map_err(|why| {
                Error::new(ErrorKind::Config, format!("{source} cannot be {text:?}: {why}; it takes {}", self.takes))
            })?;
            config.chosen.push(self.variable);
        }
        Ok(())
    }
}

/// One line of the settings that `tagwire info` shows.
#[derive(Clone, Debug)]
pub struct SettingInForce {
    /// The environment variable.
    pub variable: &'static str,
    /// The value; never the secret's.
    pub value: String,
    /// Whether neither code nor the environment set it.
    pub is_default: bool,
    /// What the setting means.
    pub help: &'static str,
}

impl Config {
    /// Every setting with its value.
    pub fn describe(&self) -> Vec<SettingInForce> {
        let describe = |setting: &Setting| SettingInForce {
            variable: setting.variable,
            value: (setting.show)(self),
            is_default: !self.chosen.contains(&setting.variable),
            help: setting.help,
        };
        ALL.map(describe).into()
    }
}

/// The warning for a variable that looks like one of ours and is not.
pub(super) fn warning_for(name: &str) -> Option<String> {
    let upper = name.to_ascii_uppercase();
    if !upper.starts_with("TAGWIRE_") || ALL.iter().any(|setting| setting.variable == name) {
        return None;
    }
    let nearest = ALL.iter().min_by_key(|setting| strsim::damerau_levenshtein(setting.variable, &upper))?;
    Some(format!("{name} is not a setting and has no effect; the nearest is {}", nearest.variable))
}

fn or(value: Option<impl ToString>, default: &str) -> String {
    value.map_or_else(|| default.to_owned(), |value| value.to_string())
}

fn is_one_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn unless_off<T>(text: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    (!is_one_of(text, &["off", "never", "none"])).then(|| read(text)).transpose()
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    let is_on = is_one_of(text, &["on", "true", "yes", "1"]);
    if is_on || is_one_of(text, &["off", "false", "no", "0"]) {
        Ok(is_on)
    } else {
        Err("it is neither on nor off".into())
    }
}

fn memory_size(text: &str) -> Result<usize, String> {
    parse_size(text).map(|size| usize::try_from(size).unwrap_or(usize::MAX))
}

fn timeout(text: &str) -> Result<Duration, String> {
    let time = parse_time(text)?;
    if time.is_zero() { Err("it must be at least 1 ms".into()) } else { Ok(time.min(LONGEST_TIMEOUT)) }
}

/// `None` for one that is off, or too long ever to end.
fn period(text: &str) -> Result<Option<Duration>, String> {
    Ok(unless_off(text, timeout)?.filter(|&time| time < LONGEST_TIMEOUT))
}

fn count(text: &str, least: usize, most: usize) -> Result<usize, String> {
    let number = text.parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("it is not a whole number from {least} to {most}"))
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let port = |text: &str| match text.trim().parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!("{:?} is not a port from 1 to 65535", text.trim())),
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = port(first)?..=port(last)?;
    if range.is_empty() { Err("the first port is above the last".into()) } else { Ok(range) }
}

fn devices(text: &str) -> Result<Vec<(String, Option<u8>)>, String> {
    let (false, items) = list(text)? else { return Err("devices cannot be excluded with ^".into()) };
    let device = |item: &str| match item.split_once(':').map(|(name, port)| (name.trim(), port.trim().parse())) {
        None => Ok((item.to_owned(), None)),
        Some((name, Ok(port @ 1..))) if !name.is_empty() => Ok((name.to_owned(), Some(port))),
        Some(_) => Err(format!("{item:?} is not a name followed by a port from 1 to 255")),
    };
    items.into_iter().map(device).collect()
}

fn root(text: &str) -> Result<(), String> {
    if let Some(name) = text.strip_prefix('@') {
        return if (1..=80).contains(&name.len()) { Ok(()) } else { Err("a name has 1 to 80 characters".into()) };
    }
    match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        None => Err("it has no port".into()),
        Some((host, _)) if host.is_empty() || host.contains(char::is_whitespace) => Err("it names no host".into()),
        Some((_, Ok(1..))) => Ok(()),
        Some(_) => Err("the port is not a number from 1 to 65535".into()),
    }
}
