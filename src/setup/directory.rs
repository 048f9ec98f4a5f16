//! Where each rank of a job listens. Ranks of one host share its addresses, which leaves eight bytes for each rank.

use std::{collections::HashMap, net::IpAddr};

use super::{codec::wire, network::Place};
use crate::collectives::Layout;

/// Where one rank listens.
pub(crate) struct RankAddress {
    pub place: Place,
    pub addresses: Vec<IpAddr>,
    pub port: u16,
}
wire!(struct RankAddress { place, addresses, port });

#[derive(Debug, Default)]
pub(crate) struct Directory {
    hosts: Vec<Vec<IpAddr>>,
    /// For each rank, an index into `hosts` and a port.
    ranks: Vec<(u32, u16)>,
    /// Whether rank 0's host has more ranks than cores. Rank 0 decides, so that all choose the same algorithms.
    crowded: bool,
}
wire!(struct Directory { hosts, ranks, crowded });

impl Directory {
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn layout(&self) -> Layout {
        Layout::new(self.ranks.iter().map(|&(host, _)| host), self.crowded)
    }

    /// How many ranks come before `rank` on its host.
    pub fn local_rank(&self, rank: usize) -> usize {
        let own = self.ranks.get(rank).map(|&(host, _)| host);
        self.ranks.iter().take(rank).filter(|&&(host, _)| Some(host) == own).count()
    }

    /// At least so many ranks take turns on some core of this host, which is that of `rank`. All of its cores count, since
    /// the ones that this rank may use say nothing about the others'.
    pub fn ranks_per_core(&self, rank: usize) -> u32 {
        // SAFETY: the call takes no pointer.
        let online = usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(usize::MAX);
        self.ranks.get(rank).map_or(1, |&(host, _)| self.ranks_on(host).div_ceil(online) as u32)
    }

    fn ranks_on(&self, host: u32) -> usize {
        self.ranks.iter().filter(|rank| rank.0 == host).count()
    }

    /// The number of the rank's host, that host's addresses, and the rank's port.
    pub fn look_up(&self, rank: usize) -> Option<(u32, &[IpAddr], u16)> {
        let &(host, port) = self.ranks.get(rank)?;
        Some((host, self.hosts.get(host as usize)?, port))
    }
}

impl FromIterator<RankAddress> for Directory {
    fn from_iter<I: IntoIterator<Item = RankAddress>>(ranks: I) -> Directory {
        let (mut directory, mut known) = (Directory::default(), HashMap::new());
        for RankAddress { place, addresses, port } in ranks {
            let host = known.entry((place, addresses)).or_insert_with_key(|(_, addresses)| {
                directory.hosts.push(addresses.clone());
                directory.hosts.len() as u32 - 1
            });
            directory.ranks.push((*host, port));
        }
        directory.crowded = directory.ranks_on(0) > cores();
        directory
    }
}

/// The cores that this host's ranks share. A rank that may use only one was most likely pinned to its own.
fn cores() -> usize {
    let pinned = rustix::thread::sched_getaffinity(None).is_ok_and(|cores| cores.count() == 1);
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    if pinned { usize::MAX } else { usable }
}
