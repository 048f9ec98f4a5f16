//! What two ends tell each other about their queue pairs, and the path that both work out from it. No I/O.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

use crate::{
    config::FULL_MEMBER,
    verbs::{
        Choice,
        adapter::{Gid, GidKind, Limits, LinkLayer, Path, Port},
    },
};

/// Queue pair and packet numbers have 24 bits.
const NUMBER_MASK: u32 = 0xff_ffff;
const CLASSES: usize = 4;

/// The two ends' GIDs must be of one class. The lowest that both have is used: routable ones come first.
fn class(gid: &Gid) -> usize {
    match gid.kind {
        GidKind::RoceV2 if gid.address.to_ipv4_mapped().is_some() => 0,
        GidKind::RoceV2 if !gid.address.is_unicast_link_local() => 1,
        GidKind::RoceV2 => 2,
        GidKind::Plain => 3,
    }
}

/// The port's best GID of each class. `reached_at` is an address at which the peer is known to reach this host.
pub fn best_gids(port: &Port, reached_at: Option<IpAddr>) -> [Option<Gid>; CLASSES] {
    let demerit = |gid: &&Gid| {
        let address = IpAddr::V6(gid.address).to_canonical();
        let is_self_assigned = matches!(address, IpAddr::V4(address) if address.is_link_local());
        (Some(address) != reached_at.map(|address| address.to_canonical()), is_self_assigned, gid.index)
    };
    std::array::from_fn(|wanted| port.gids.iter().filter(|gid| class(gid) == wanted).min_by_key(demerit).copied())
}

/// The index of the port's key for `partition`, as a full member if it is one; without a partition, of its first key.
pub fn pkey_index(port: &Port, partition: Option<u16>) -> Option<u16> {
    let Some(partition) = partition else { return Some(port.pkeys.first()?.0) };
    let fitting = port.pkeys.iter().filter(|(_, key)| key & !FULL_MEMBER == partition);
    fitting.max_by_key(|(_, key)| *key).map(|(index, _)| *index)
}

/// One end's queue pair and port, as it goes over the handshake's socket. Numbers are little-endian.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PairAddress {
    pair: [u8; 4],
    first_packet: [u8; 4],
    lid: [u8; 2],
    is_ethernet: u8,
    needs_global_route: u8,
    mtu: u8,
    reads_started: u8,
    reads_answered: u8,
    /// By class; zeros for none.
    gids: [[u8; 16]; CLASSES],
}

/// Our end of a connection that is being made.
pub struct LocalEnd {
    pub address: PairAddress,
    port: u8,
    gids: [Option<Gid>; CLASSES],
}

impl LocalEnd {
    /// `first_packet` should be random, so that packets of an earlier pair with the same number are refused.
    pub fn new(port: &Port, limits: &Limits, choice: &Choice, pair: u32, first_packet: u32) -> LocalEnd {
        let is_chosen = |gid: &Gid| choice.gid_class.is_none_or(|chosen| usize::from(chosen) == class(gid));
        let gids = best_gids(port, choice.reached_at).map(|gid| gid.filter(is_chosen));
        let address = PairAddress {
            pair: pair.to_le_bytes(),
            first_packet: first_packet.to_le_bytes(),
            lid: port.lid.to_le_bytes(),
            is_ethernet: (port.link_layer == LinkLayer::Ethernet).into(),
            needs_global_route: port.needs_global_route.into(),
            mtu: port.mtu,
            reads_started: limits.reads_started,
            reads_answered: limits.reads_answered,
            gids: gids.map(|gid| gid.map_or([0; 16], |gid| gid.address.octets())),
        };
        LocalEnd { address, port: port.number, gids }
    }

    pub fn path_to(&self, theirs: &PairAddress) -> Result<Path, &'static str> {
        let ours = &self.address;
        if ours.is_ethernet != theirs.is_ethernet {
            return Err("one end is on InfiniBand and the other on Ethernet; choose ports with TAGWIRE_DEVICES");
        }
        if !(1..=5).contains(&theirs.mtu) {
            return Err("the peer names an MTU that does not exist");
        }
        let shared = self.gids.iter().zip(theirs.gids).find_map(|(ours, theirs)| {
            Some(((*ours)?, Some(Ipv6Addr::from(theirs)).filter(|theirs| !theirs.is_unspecified())?))
        });
        let crosses_subnets = shared.is_some_and(|(ours, theirs)| ours.address.octets()[..8] != theirs.octets()[..8]);
        if crosses_subnets && ours.is_ethernet == 0 {
            // The way would lead through a router, whose LID only the subnet manager knows.
            return Err("the ports are in different InfiniBand subnets; choose ports with TAGWIRE_DEVICES");
        }
        let global = if ours.needs_global_route != 0 || theirs.needs_global_route != 0 || crosses_subnets {
            let (ours, theirs) = shared.ok_or("the two ports have no kind of GID in common; give both an address")?;
            Some((ours.index, theirs))
        } else {
            None
        };
        Ok(Path {
            port: self.port,
            mtu: ours.mtu.min(theirs.mtu),
            lid: u16::from_le_bytes(theirs.lid),
            global,
            pair: u32::from_le_bytes(theirs.pair) & NUMBER_MASK,
            first_packet_out: u32::from_le_bytes(ours.first_packet) & NUMBER_MASK,
            first_packet_in: u32::from_le_bytes(theirs.first_packet) & NUMBER_MASK,
            reads_out: ours.reads_started.min(theirs.reads_answered),
            reads_in: ours.reads_answered.min(theirs.reads_started),
        })
    }
}

#[cfg(test)]
pub mod tests {
    use GidKind::{Plain, RoceV2};

    use super::*;

    pub fn port(lid: u16, mtu: u8, gids: &[(GidKind, &str)]) -> Port {
        let gid = |(index, &(kind, text)): (u8, &(GidKind, &str))| Gid { index, kind, address: text.parse().unwrap() };
        Port {
            number: 1,
            state: "active".into(),
            is_active: true,
            link_layer: if lid == 0 { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            megabits_per_second: 100_000,
            mtu,
            lid,
            needs_global_route: lid == 0,
            max_message_bytes: 1 << 30,
            gids: (0..).zip(gids).map(gid).collect(),
            pkeys: vec![(0, 0x7fff), (1, 0x0001), (3, 0x8001)],
        }
    }

    fn path(from: &Port, to: &Port) -> Result<Path, &'static str> {
        let end = |port| LocalEnd::new(port, &Limits::default(), &Choice::default(), 1, 2);
        end(from).path_to(&end(to).address)
    }

    fn global(index: u8, address: &str) -> Option<(u8, Ipv6Addr)> {
        Some((index, address.parse().unwrap()))
    }

    #[test]
    fn infiniband_goes_by_lid_at_the_smaller_mtu() {
        let path = path(&port(7, 5, &[(Plain, "fe80::7")]), &port(9, 4, &[(Plain, "fe80::9")])).unwrap();
        assert_eq!((path.lid, path.mtu, path.global), (9, 4, None));
    }

    #[test]
    fn infiniband_stays_within_a_subnet_and_adds_the_gid_where_either_port_demands_it() {
        let near = port(7, 5, &[(Plain, "fe80::7")]);
        assert!(path(&near, &port(9, 5, &[(Plain, "fec0::9")])).unwrap_err().contains("subnets"));
        let demanding = Port { needs_global_route: true, ..port(9, 5, &[(Plain, "fe80::9")]) };
        assert_eq!(path(&near, &demanding).unwrap().global, global(0, "fe80::9"));
        assert_eq!(path(&demanding, &near).unwrap().global, global(0, "fe80::7"));
    }

    #[test]
    fn roce_takes_the_most_routable_kind_of_gid_that_both_ends_have() {
        let full =
            port(0, 3, &[(Plain, "fe80::1"), (RoceV2, "fe80::1"), (RoceV2, "fd00::1"), (RoceV2, "::ffff:10.0.0.1")]);
        assert_eq!(path(&full, &full).unwrap().global, global(3, "::ffff:10.0.0.1"));
        let ipv6_only = port(0, 3, &[(RoceV2, "fe80::2"), (RoceV2, "fd00::2")]);
        assert_eq!(path(&full, &ipv6_only).unwrap().global, global(2, "fd00::2"));
        assert_eq!(path(&ipv6_only, &full).unwrap().global, global(1, "fd00::1"));
        let version_1 = port(0, 3, &[(Plain, "fe80::3")]);
        assert_eq!(path(&full, &version_1).unwrap().global, global(0, "fe80::3"));
        assert!(path(&ipv6_only, &version_1).unwrap_err().contains("no kind of GID in common"));
    }

    #[test]
    fn address_that_the_handshake_used_is_preferred_and_a_self_assigned_one_avoided() {
        let port = port(0, 3, &["::ffff:169.254.0.1", "::ffff:10.0.0.1", "::ffff:10.1.0.1"].map(|text| (RoceV2, text)));
        assert_eq!(best_gids(&port, None)[0].unwrap().index, 1);
        assert_eq!(best_gids(&port, "10.1.0.1".parse().ok())[0].unwrap().index, 2);
    }

    #[test]
    fn chosen_kind_of_gid_is_the_only_one_offered() {
        let port = port(0, 3, &[(RoceV2, "fe80::1"), (RoceV2, "::ffff:10.0.0.1")]);
        let end = LocalEnd::new(&port, &Limits::default(), &Choice { gid_class: Some(2), ..Choice::default() }, 1, 2);
        assert_eq!(end.path_to(&end.address).unwrap().global, global(0, "fe80::1"));
    }

    #[test]
    fn partition_is_joined_as_a_full_member_where_the_port_is_one() {
        let indices = [None, Some(1), Some(0x7fff), Some(2)].map(|partition| pkey_index(&port(7, 5, &[]), partition));
        assert_eq!(indices, [Some(0), Some(3), Some(0), None]);
    }

    #[test]
    fn different_link_layers_are_refused_with_the_remedy() {
        let refusal = path(&port(7, 5, &[(Plain, "fe80::7")]), &port(0, 5, &[(Plain, "fe80::9")])).unwrap_err();
        assert!(refusal.contains("TAGWIRE_DEVICES"));
    }

    #[test]
    fn no_end_starts_more_reads_than_the_other_answers() {
        let port = port(7, 5, &[(Plain, "fe80::7")]);
        let end = |reads_started, reads_answered| {
            LocalEnd::new(
                &port,
                &Limits { reads_started, reads_answered, ..Limits::default() },
                &Choice::default(),
                1,
                2,
            )
        };
        let path = end(16, 16).path_to(&end(8, 4).address).unwrap();
        assert_eq!((path.reads_out, path.reads_in), (4, 8));
    }
}
