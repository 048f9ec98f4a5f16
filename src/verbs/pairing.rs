//! Which port of one end goes with which of the other. Both ends work that out alike, from the lists that they have
//! traded. No I/O.

use std::{cmp::Reverse, net::Ipv6Addr};

use crate::{config::FULL_MEMBER, setup::codec::wire};

/// The most ports of an end that are considered.
pub const MOST_PORTS: usize = 32;
/// The most pairings that are probed at once.
const MOST_AT_ONCE: usize = 8;
const MOST_PAIRINGS: usize = 64;

/// What an end tells of one of its ports. It lists them in its order of preference.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortCard {
    /// As in `mlx5_0:1`.
    pub name: String,
    pub megabits_per_second: u32,
    /// Whether it is on the process's own NUMA node, or there is no telling.
    pub is_near: bool,
    pub is_ethernet: bool,
    /// Its best GID of each class, behind the class. The most routable comes first.
    pub gids: Vec<(u8, Ipv6Addr)>,
    pub pkeys: Vec<u16>,
}
wire!(struct PortCard { name, megabits_per_second, is_near, is_ethernet, gids, pkeys });

/// One way in which the two ends might be connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pairing {
    /// The places in the dialer's list and in the acceptor's.
    pub ports: [usize; 2],
    /// `None` if they have none in common.
    pub gid_class: Option<u8>,
    /// A partition key without its membership bit.
    pub partition: u16,
    /// How many better classes of GID these two ports have in common.
    fallbacks: usize,
    /// By their addresses, neither port has a likelier partner.
    is_likely: bool,
    /// Like hosts are mostly cabled alike.
    have_one_name: bool,
    /// Pairings that are alike in this can share a message evenly.
    grade: (u32, [bool; 2]),
}

/// All pairings, the best first.
pub fn pairings(dialer: &[PortCard], acceptor: &[PortCard]) -> Result<Vec<Pairing>, String> {
    let [dialer, acceptor] = [dialer, acceptor].map(|ports| &ports[..ports.len().min(MOST_PORTS)]);
    let mut all = Vec::new();
    for ([i, j], is_likely) in couples(dialer, acceptor) {
        let (one, other) = (&dialer[i], &acceptor[j]);
        let Some(partition) = partition(&one.pkeys, &other.pkeys) else { continue };
        let classes: Vec<_> = common_gids(one, other).map(|(class, _)| Some(class)).collect();
        let grade = (one.megabits_per_second.min(other.megabits_per_second), [one.is_near, other.is_near]);
        let have_one_name = one.name == other.name;
        for (fallbacks, gid_class) in if classes.is_empty() { vec![None] } else { classes }.into_iter().enumerate() {
            all.push(Pairing { ports: [i, j], gid_class, partition, fallbacks, is_likely, have_one_name, grade });
        }
    }
    all.sort_by_key(|it| (!it.is_likely, Reverse(it.grade.0), it.fallbacks, it.ports[0] + it.ports[1], it.ports[0]));
    if all.is_empty() {
        let [ours, theirs] = [dialer, acceptor].map(|ports| list_pkeys(ports.iter().flat_map(|port| &port.pkeys)));
        return Err(format!(
            "the ports share no partition of which one is a full member (the keys are {ours} at one end, and {theirs} \
             at the other); see pkey in TAGWIRE_RDMA"
        ));
    }
    Ok(varied(&all, MOST_PAIRINGS))
}

pub fn list_pkeys<'a>(pkeys: impl Iterator<Item = &'a u16>) -> String {
    let keys: std::collections::BTreeSet<_> = pkeys.map(|key| format!("{key:#06x}")).collect();
    if keys.is_empty() { "none".into() } else { Vec::from_iter(keys).join(", ") }
}

/// The places, among `pairings`, of the best one and of as many equal ones on other ports as make up `rails`.
pub fn best(pairings: &[Pairing], rails: usize) -> Vec<usize> {
    let mut chosen: Vec<usize> = Vec::new();
    for (at, pairing) in pairings.iter().enumerate() {
        let goes_with = |other: &Pairing| {
            (pairing.grade, pairing.is_likely) == (other.grade, other.is_likely)
                && (0..2).all(|end| pairing.ports[end] != other.ports[end])
        };
        if chosen.len() < rails.max(1) && chosen.iter().all(|&other| goes_with(&pairings[other])) {
            chosen.push(at);
        }
    }
    chosen
}

/// What to try once the best has failed. It is among them, since its probe may merely have been lost.
pub fn second_try(pairings: &[Pairing]) -> Vec<Pairing> {
    varied(pairings, MOST_AT_ONCE)
}

/// Up to `most` of them, in their order: both further kinds of GID and further ports.
fn varied(pairings: &[Pairing], most: usize) -> Vec<Pairing> {
    let mut places: Vec<usize> = (0..pairings.len()).collect();
    places.sort_by_key(|&at| {
        let Pairing { ports: [i, j], fallbacks, is_likely, have_one_name, .. } = pairings[at];
        (at > 0, !is_likely && !have_one_name, fallbacks + if have_one_name { i.min(j) } else { i.max(j) }, i + j)
    });
    places.truncate(most);
    places.sort_unstable();
    places.into_iter().map(|at| pairings[at]).collect()
}

/// Every two ports, and whether they are likely to be on one network. The closest addresses find each other first.
fn couples(dialer: &[PortCard], acceptor: &[PortCard]) -> Vec<([usize; 2], bool)> {
    let rated = |i| (0..acceptor.len()).map(move |j| (closeness(&dialer[i], &acceptor[j]), [i, j]));
    let mut all: Vec<_> = (0..dialer.len()).flat_map(rated).collect();
    all.sort_by_key(|&(closeness, _)| Reverse(closeness));
    let mut couples: Vec<([usize; 2], bool)> = Vec::new();
    let mut is_taken = [[false; MOST_PORTS]; 2];
    for equals in all.chunk_by(|one, other| one.0 == other.0) {
        let was_taken = is_taken;
        for &(closeness, [i, j]) in equals {
            let is_likely = closeness.is_some() && !was_taken[0][i] && !was_taken[1][j];
            is_taken[0][i] |= is_likely;
            is_taken[1][j] |= is_likely;
            couples.push(([i, j], is_likely));
        }
    }
    couples
}

/// How many leading bits the two ports' addresses share, up to the length of a usual subnet's prefix.
fn closeness(one: &PortCard, other: &PortCard) -> Option<u32> {
    let (_, [ours, theirs]) = common_gids(one, other).next().filter(|_| one.is_ethernet == other.is_ethernet)?;
    let prefix = if ours.to_ipv4_mapped().is_some() { 96 + 24 } else { 64 };
    Some((ours.to_bits() ^ theirs.to_bits()).leading_zeros().min(prefix))
}

fn common_gids<'a>(one: &'a PortCard, other: &'a PortCard) -> impl Iterator<Item = (u8, [Ipv6Addr; 2])> + 'a {
    // There are four classes, whatever a list claims.
    let with_theirs = |&(class, ours)| Some((class, [ours, other.gids.iter().find(|(it, _)| *it == class)?.1]));
    one.gids.iter().take(4).filter_map(with_theirs)
}

/// The first of which both are full members, or else one is.
fn partition(ours: &[u16], theirs: &[u16]) -> Option<u16> {
    let full_members = |key: u16| [ours, theirs].iter().filter(|keys| keys.contains(&(key | FULL_MEMBER))).count();
    let keys = ours.iter().take(MOST_PKEYS).map(|key| key & !FULL_MEMBER);
    let common = keys.filter(|&key| theirs.iter().take(MOST_PKEYS).any(|it| it & !FULL_MEMBER == key));
    common.filter(|&key| full_members(key) > 0).min_by_key(|&key| Reverse(full_members(key)))
}

/// The most partition keys of a port that are considered.
pub const MOST_PKEYS: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    fn port(name: &str, address: &str) -> PortCard {
        let gids = vec![(0, format!("::ffff:{address}").parse().unwrap()), (2, "fe80::1".parse().unwrap())];
        let (name, pkeys) = (name.to_owned(), vec![0xffff]);
        PortCard { name, megabits_per_second: 100_000, is_near: true, is_ethernet: true, gids, pkeys }
    }

    fn chosen(dialer: &[PortCard], acceptor: &[PortCard], rails: usize) -> Vec<[usize; 2]> {
        let all = pairings(dialer, acceptor).unwrap();
        best(&all, rails).into_iter().map(|at| all[at].ports).collect()
    }

    #[test]
    fn on_one_network_each_end_has_its_own_preference() {
        let ends = [[port("a", "10.0.0.1"), port("b", "10.0.0.2")], [port("b", "10.0.0.4"), port("a", "10.0.0.3")]];
        assert_eq!(chosen(&ends[0], &ends[1], 2), [[0, 0], [1, 1]]);
        assert_eq!(chosen(&ends[0], &ends[1], 1), [[0, 0]]);
    }

    #[test]
    fn separate_networks_are_told_apart_by_their_addresses_and_the_dialer_chooses() {
        let ends = [[port("b", "10.2.0.1"), port("a", "10.1.0.1")], [port("a", "10.1.7.1"), port("b", "10.2.7.1")]];
        assert_eq!(chosen(&ends[0], &ends[1], 2), [[0, 1], [1, 0]]);
        assert_eq!(chosen(&ends[0], &ends[1][..1], 2), [[1, 0]]);
        let scattered =
            [[port("a", "10.0.0.1"), port("b", "10.0.1.1")], [port("a", "10.0.0.2"), port("b", "10.0.5.2")]];
        assert_eq!(chosen(&scattered[0], &scattered[1], 2), [[0, 0], [1, 1]]);
    }

    #[test]
    fn slower_or_farther_port_shares_no_message() {
        let (first, second) = (port("a", "10.0.0.1"), port("b", "10.0.0.2"));
        let equal = [first.clone(), second.clone()];
        for lesser in
            [PortCard { megabits_per_second: 25_000, ..second.clone() }, PortCard { is_near: false, ..second }]
        {
            assert_eq!(chosen(&[first.clone(), lesser], &equal, 2), [[0, 0]]);
        }
    }

    #[test]
    fn second_try_has_the_next_gid_the_next_ports_and_the_ports_of_one_name() {
        let end = |first| (first..first + 8).map(|n| port(&format!("p{}", n % 8), "10.0.0.1")).collect::<Vec<_>>();
        let all = pairings(&end(0), &end(3)).unwrap();
        let tried: Vec<_> = second_try(&all).iter().map(|it| (it.ports, it.gid_class.unwrap())).collect();
        assert_eq!((tried.len(), tried[0]), (8, ([0, 0], 0)));
        for wanted in [([0, 0], 2), ([1, 1], 0), ([0, 5], 0)] {
            assert!(tried.contains(&wanted), "{wanted:?} is not among {tried:?}");
        }
    }

    #[test]
    fn partition_is_one_of_full_members_where_there_is_one() {
        assert_eq!(partition(&[0x7fff, 0x8001], &[0xffff, 0x8001]), Some(1));
        assert_eq!(partition(&[0x7fff, 0x8002], &[0x8001, 0xffff]), Some(0x7fff));
        let limited = [PortCard { pkeys: vec![0x7fff], ..port("a", "10.0.0.1") }];
        assert!(pairings(&limited, &limited).unwrap_err().contains("the keys are 0x7fff at one end"));
    }
}
