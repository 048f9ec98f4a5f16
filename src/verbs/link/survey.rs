//! Finds the ports that can be used, and chooses among them.

use std::{cmp::Reverse, net::IpAddr};

use super::route::best_gids;
use crate::verbs::{
    PortReport, Wishes,
    adapter::{Device, GidKind, Limits, LinkLayer, Port},
};

/// The fastest usable port that the settings allow; of equals the first, so that like hosts choose alike.
pub fn choose(wishes: &Wishes) -> Result<(Device, Port), String> {
    let devices =
        Device::list(|name| wishes.is_empty() || wishes.iter().any(|(wish, _)| wish.eq_ignore_ascii_case(name)))?;
    let names = devices.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    let mut obstacles = Vec::new();
    for (wish, _) in wishes.iter().filter(|(wish, _)| devices.iter().all(|(name, _)| !name.eq_ignore_ascii_case(wish)))
    {
        let found = if names.is_empty() { "none" } else { &names };
        obstacles.push(format!("no device {wish:?} (found {found}); fix TAGWIRE_DEVICES"));
    }
    let mut usable = Vec::new();
    for (name, device) in devices {
        match device {
            None => {}
            Some(Err(error)) => obstacles.push(format!("cannot open {name}: {error}; check access to /dev/infiniband")),
            Some(Ok(device)) => usable.extend(best_port(&device, wishes, &mut obstacles).map(|port| (device, port))),
        }
    }
    let best = usable.into_iter().min_by_key(|(device, port)| (Reverse(port.megabits_per_second), device.name.clone()));
    best.ok_or_else(|| match obstacles.is_empty() {
        true => "no RDMA device was found; load the adapter's driver, and install its provider from rdma-core".into(),
        false => obstacles.join("; "),
    })
}

fn best_port(device: &Device, wishes: &Wishes, obstacles: &mut Vec<String>) -> Option<Port> {
    let (name, all) = (&device.name, 1..=device.limits.ports);
    let wished = wishes.iter().filter(|(wish, _)| wish.eq_ignore_ascii_case(name)).map(|(_, port)| *port);
    let numbers = wished.collect::<Option<Vec<u8>>>().filter(|numbers| !numbers.is_empty());
    let usable = |number| {
        if !all.contains(&number) {
            return Err(format!("there is no such port (the last is {}); fix TAGWIRE_DEVICES", all.end()));
        }
        let port = device.port(number).map_err(|error| format!("it cannot be queried: {error}"))?;
        obstacle(&device.limits, &port).map_or(Ok(port), Err)
    };
    let numbers = numbers.unwrap_or_else(|| all.clone().collect()).into_iter();
    let ports = numbers.filter_map(|n| usable(n).map_err(|why| obstacles.push(format!("{name}:{n}: {why}"))).ok());
    ports.min_by_key(|port| Reverse(port.megabits_per_second))
}

/// Why a port cannot carry our connections.
pub fn obstacle(limits: &Limits, port: &Port) -> Option<String> {
    Some(if !limits.has_infiniband_transport {
        "only InfiniBand and RoCE adapters are supported, not iWARP or EFA".into()
    } else if limits.receive_depth == 0 {
        "the device has no shared receive queue".into()
    } else if !port.is_active {
        format!("the port's state is {:?}; check the cable, and on InfiniBand the subnet manager", port.state)
    } else if port.needs_global_route && port.gids.is_empty() {
        "the port has no GID; give its network interface an address".into()
    } else {
        return None;
    })
}

/// Every port that can be queried.
pub fn survey(wishes: &Wishes) -> Vec<PortReport> {
    let chosen = choose(wishes).map(|(device, port)| (device.name.clone(), port.number));
    let devices = Device::list(|_| true).unwrap_or_default();
    let mut reports = Vec::new();
    for device in devices.into_iter().filter_map(|(_, device)| device?.ok()) {
        for port in (1..=device.limits.ports).filter_map(|number| device.port(number).ok()) {
            let is_chosen = chosen.as_ref().is_ok_and(|(name, number)| *name == device.name && *number == port.number);
            reports.push(report(&device, port, is_chosen));
        }
    }
    reports
}

fn report(device: &Device, port: Port, is_chosen: bool) -> PortReport {
    let is_ethernet = port.link_layer == LinkLayer::Ethernet;
    let gid = best_gids(&port, None).into_iter().flatten().next().map(|gid| {
        let kind = match gid.kind {
            GidKind::RoceV2 => ", RoCE v2",
            GidKind::Plain if is_ethernet => ", RoCE v1",
            GidKind::Plain => "",
        };
        format!("{} (index {}{kind})", IpAddr::V6(gid.address).to_canonical(), gid.index)
    });
    PortReport {
        device: device.name.clone(),
        port: port.number,
        obstacle: obstacle(&device.limits, &port),
        state: port.state,
        link_layer: if is_ethernet { "Ethernet" } else { "InfiniBand" },
        megabits_per_second: port.megabits_per_second,
        mtu_bytes: 128 << port.mtu.min(5),
        lid: (!is_ethernet).then_some(port.lid),
        gid,
        is_chosen,
    }
}
