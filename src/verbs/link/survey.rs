//! Finds the ports that can be used, and puts them in order.

use std::{cmp::Reverse, io, net::IpAddr, path::Path};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::route::best_gids;
use crate::{
    config::{Config, FULL_MEMBER, Rdma},
    verbs::{
        PortReport,
        adapter::{Device, Gid, GidKind, Limits, LinkLayer, Listed, Port},
        pairing::{MOST_PKEYS, MOST_PORTS, PortCard, list_pkeys},
    },
};

/// As `TAGWIRE_DEVICES` would name the port.
pub fn name(device: &Device, port: u8) -> String {
    format!("{}:{port}", device.name)
}

/// Short of descriptors, libibverbs prints warnings and gives up on its providers for the life of the process. So it is
/// not asked unless there are enough for a device, its events and its completion channel.
fn devices(wanted: impl Fn(&str) -> bool) -> Result<Vec<Listed>, String> {
    match (0..4).map(|_| std::fs::File::open("/")).collect::<io::Result<Vec<_>>>().map(drop) {
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            Err(crate::Error::io("cannot open an RDMA device", error).to_string())
        }
        _ => Device::list(wanted),
    }
}

fn cannot_open(name: &str, error: io::Error) -> String {
    format!("cannot open {name}: {error}; check access to /dev/infiniband")
}

/// The usable ports that the settings allow, of which there is at least one.
pub fn usable(config: &Config) -> Result<Vec<PortCard>, String> {
    let wishes = &config.devices;
    let devices = devices(|name| wishes.is_empty() || wishes.iter().any(|(wish, _)| wish.eq_ignore_ascii_case(name)))?;
    let names = devices.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    let (mut usable, mut obstacles) = (Vec::new(), Vec::new());
    for (wish, _) in wishes.iter().filter(|(wish, _)| devices.iter().all(|(name, _)| !name.eq_ignore_ascii_case(wish)))
    {
        let found = if names.is_empty() { "none" } else { &names };
        obstacles.push(format!("no device {wish:?} (found {found}); fix TAGWIRE_DEVICES"));
    }
    for (name, device) in devices {
        let Some(Ok(device)) = device.map(|it| it.map_err(|error| obstacles.push(cannot_open(&name, error)))) else {
            continue;
        };
        let wished = wishes.iter().filter(|(wish, _)| wish.eq_ignore_ascii_case(&name)).map(|(_, port)| *port);
        let numbers = wished.collect::<Option<std::collections::BTreeSet<u8>>>().filter(|numbers| !numbers.is_empty());
        for number in numbers.unwrap_or_else(|| (1..=device.limits.ports).collect()) {
            match usable_port(config, &device, number) {
                Ok(port) => usable.push(card(&device, &port)),
                Err(why) => obstacles.push(why),
            }
        }
    }
    match (usable.is_empty(), obstacles.is_empty()) {
        (false, _) => Ok(usable),
        (true, false) => Err(obstacles.join("; ")),
        _ => Err("no RDMA device was found; load the adapter's driver, and install its provider from rdma-core".into()),
    }
}

/// Opens the port that has this name on its card.
pub fn open(config: &Config, name: &str) -> Result<(Device, Port), String> {
    let gone = || format!("{name} is no longer there");
    let (wanted, number) = name.rsplit_once(':').ok_or_else(gone)?;
    let device = devices(|name| name == wanted)?.into_iter().find_map(|(_, device)| device).ok_or_else(gone)?;
    let device = device.map_err(|error| cannot_open(wanted, error))?;
    usable_port(config, &device, number.parse().map_err(|_| gone())?).map(|port| (device, port))
}

/// The port, with only the GIDs and partition keys that the settings allow.
pub fn usable_port(config: &Config, device: &Device, number: u8) -> Result<Port, String> {
    let port = match device.limits.ports {
        last if number > last => Err(format!("there is no such port (the last is {last}); fix TAGWIRE_DEVICES")),
        _ => device.port(number).map_err(|error| format!("it cannot be queried: {error}")),
    };
    port.and_then(|port| narrow(&config.rdma, &device.limits, port))
        .map_err(|why| format!("{}: {why}", name(device, number)))
}

/// Leaves the port what the settings allow, or says why it cannot carry our connections.
fn narrow(rdma: &Rdma, limits: &Limits, mut port: Port) -> Result<Port, String> {
    if !limits.has_infiniband_transport {
        return Err("only InfiniBand and RoCE adapters are supported, not iWARP or EFA".into());
    } else if !port.is_active {
        let state = port.state;
        return Err(format!("the port's state is {state:?}; check the cable, and on InfiniBand the subnet manager"));
    } else if port.needs_global_route && port.gids.is_empty() {
        return Err("the port has no GID; give its network interface an address".into());
    }
    if let Some(index) = rdma.gid_index {
        let all = port.gids.iter().map(|gid| describe(gid, port.link_layer)).collect::<Vec<_>>().join(", ");
        port.gids.retain(|gid| gid.index == index);
        if port.gids.is_empty() {
            return Err(format!("gid-index in TAGWIRE_RDMA is {index}, but takes an index of the port's GIDs: {all}"));
        }
    }
    let all = list_pkeys(port.pkeys.iter().map(|(_, key)| key));
    port.pkeys.retain(|(_, key)| rdma.pkey.is_none_or(|wanted| (key ^ wanted) & !FULL_MEMBER == 0));
    match rdma.pkey {
        _ if !port.pkeys.is_empty() => Ok(port),
        Some(key) => {
            Err(format!("pkey in TAGWIRE_RDMA is {key:#06x}, but takes one of the port's partition keys: {all}"))
        }
        None => Err("the port is in no partition; check the subnet manager".into()),
    }
}

fn card(device: &Device, port: &Port) -> PortCard {
    let gids = (0..).zip(best_gids(port, None)).filter_map(|(class, gid)| Some((class, gid?.address)));
    let cores = sched_getaffinity(None).unwrap_or_default();
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| cores.is_set(core));
    PortCard {
        name: name(device, port.number),
        megabits_per_second: port.megabits_per_second,
        is_near: is_near(Path::new("/sys/devices/system/node"), device.numa_node, cores),
        is_ethernet: port.link_layer == LinkLayer::Ethernet,
        gids: gids.collect(),
        pkeys: port.pkeys.iter().map(|&(_, key)| key).take(MOST_PKEYS).collect(),
    }
}

/// Whether one of `cores` is on the adapter's node, by the kernel's folder of `nodes`.
fn is_near(nodes: &Path, node: Option<u32>, mut cores: impl Iterator<Item = usize>) -> bool {
    node.is_none_or(|node| cores.any(|core| nodes.join(format!("node{node}/cpu{core}")).exists()))
}

fn merit(port: &PortCard) -> (u32, bool) {
    (port.megabits_per_second, port.is_near)
}

/// The fastest first, and of those the nearest. Equal ones are in the order of their names, rotated by `spread`.
pub fn by_preference(mut ports: Vec<PortCard>, spread: usize) -> Vec<PortCard> {
    ports.sort_by_key(|port| (Reverse(merit(port)), port.name.clone()));
    for equals in ports.chunk_by_mut(|one, other| merit(one) == merit(other)) {
        equals.rotate_left(spread % equals.len());
    }
    ports.truncate(MOST_PORTS);
    ports
}

/// What is wrong, if there would be a usable port but for the GID or the partition that `TAGWIRE_RDMA` names.
pub fn lacking_setting(config: &Config) -> Option<String> {
    if config.rdma.gid_index.is_none() && config.rdma.pkey.is_none() {
        return None;
    }
    let mut without = config.clone();
    (without.rdma.gid_index, without.rdma.pkey) = (None, None);
    usable(config).err().filter(|_| usable(&without).is_ok())
}

/// Every port that can be queried.
pub fn survey(config: &Config) -> Vec<PortReport> {
    let usable = by_preference(usable(config).unwrap_or_default(), 0);
    let is_chosen = |name: String| usable.iter().any(|port| port.name == name && merit(port) == merit(&usable[0]));
    let mut reports = Vec::new();
    for device in devices(|_| true).unwrap_or_default().into_iter().filter_map(|(_, device)| device?.ok()) {
        for port in (1..=device.limits.ports).filter_map(|number| device.port(number).ok()) {
            reports.push(report(&config.rdma, &device, is_chosen(name(&device, port.number)), port));
        }
    }
    reports
}

fn describe(gid: &Gid, link_layer: LinkLayer) -> String {
    let kind = match gid.kind {
        GidKind::RoceV2 => ", RoCE v2",
        GidKind::Plain if link_layer == LinkLayer::Ethernet => ", RoCE v1",
        GidKind::Plain => "",
    };
    format!("{} (index {}{kind})", IpAddr::V6(gid.address).to_canonical(), gid.index)
}

fn report(rdma: &Rdma, device: &Device, is_chosen: bool, port: Port) -> PortReport {
    let (port, obstacle) =
        narrow(rdma, &device.limits, port.clone()).map_or_else(|why| (port, Some(why)), |it| (it, None));
    let is_ethernet = port.link_layer == LinkLayer::Ethernet;
    PortReport {
        device: device.name.clone(),
        port: port.number,
        link_layer: if is_ethernet { "Ethernet" } else { "InfiniBand" },
        megabits_per_second: port.megabits_per_second,
        mtu_bytes: 128 << port.mtu.min(5),
        lid: (!is_ethernet).then_some(port.lid),
        gid: best_gids(&port, None).iter().flatten().next().map(|gid| describe(gid, port.link_layer)),
        pkey: port.pkeys.iter().map(|&(_, key)| key).min_by_key(|key| key & FULL_MEMBER == 0),
        traffic_class: rdma.traffic_class,
        service_level: rdma.service_level,
        numa_node: device.numa_node,
        state: port.state,
        obstacle,
        is_chosen,
    }
}

#[cfg(test)]
mod tests {
    use super::{super::route::tests::port, *};

    #[test]
    fn ports_go_by_speed_then_nearness_and_equal_ones_are_spread() {
        let card = |(name, megabits_per_second, is_near): (&str, u32, bool)| {
            let (gids, pkeys) = Default::default();
            PortCard { name: name.into(), megabits_per_second, is_near, is_ethernet: false, gids, pkeys }
        };
        let ports = [("slow", 25, true), ("far", 200, false), ("b", 200, true), ("a", 200, true)].map(card);
        let names = |spread| by_preference(ports.to_vec(), spread).into_iter().map(|it| it.name).collect::<Vec<_>>();
        assert_eq!([names(0), names(1)], [["a", "b", "far", "slow"], ["b", "a", "far", "slow"]]);
        assert_eq!(names(2), names(0));
    }

    #[test]
    fn adapter_is_near_if_the_process_may_run_on_its_node() {
        let nodes = tempfile::tempdir().unwrap();
        ["node0/cpu0", "node1/cpu8"].iter().for_each(|core| std::fs::create_dir_all(nodes.path().join(core)).unwrap());
        let near = |node, cores: &[usize]| is_near(nodes.path(), node, cores.iter().copied());
        assert!(near(Some(1), &[8]) && near(Some(1), &[0, 8]) && near(None, &[0]) && !near(Some(1), &[0]));
    }

    #[test]
    fn settings_narrow_a_port_or_list_what_it_has() {
        let limits = Limits { has_infiniband_transport: true, ..Limits::default() };
        let port = port(0, 3, &[(GidKind::Plain, "fe80::1"), (GidKind::RoceV2, "::ffff:10.0.0.1")]);
        let with = |gid_index, pkey| narrow(&Rdma { gid_index, pkey, ..Rdma::default() }, &limits, port.clone());
        let narrowed = with(Some(0), Some(0x8001)).unwrap();
        assert_eq!((narrowed.gids, narrowed.pkeys), (port.gids[..1].to_vec(), vec![(1, 1), (3, 0x8001)]));
        assert!(with(Some(3), None).unwrap_err().ends_with("fe80::1 (index 0, RoCE v1), 10.0.0.1 (index 1, RoCE v2)"));
        assert!(with(None, Some(2)).unwrap_err().ends_with("partition keys: 0x0001, 0x7fff, 0x8001"));
    }
}
