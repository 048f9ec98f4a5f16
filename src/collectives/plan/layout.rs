//! Which ranks share a host.

use std::{collections::HashMap, hash::Hash};

/// Where a group's ranks run. Every member must hold the same layout, or they would pick different algorithms.
#[derive(Debug)]
pub(crate) struct Layout {
    /// Each host's ranks in ascending order; the hosts in the order of their lowest ranks.
    pub(super) hosts: Vec<Vec<usize>>,
    /// All ranks, host after host: a ring in this order enters and leaves each host once.
    pub(super) by_host: Vec<usize>,
    /// Whether each host holds consecutive ranks, so that reducing host by host keeps the operands' order.
    pub(super) in_rank_order: bool,
    /// Whether ranks take turns on their cores, so that each round costs a context switch.
    crowded: bool,
}

impl Layout {
    /// From any name for each rank's host.
    pub fn new(host_of_each_rank: impl IntoIterator<Item = impl Hash + Eq>, crowded: bool) -> Layout {
        let mut numbers = HashMap::new();
        let mut hosts: Vec<Vec<usize>> = Vec::new();
        for (rank, host) in host_of_each_rank.into_iter().enumerate() {
            let number = *numbers.entry(host).or_insert(hosts.len());
            if number == hosts.len() {
                hosts.push(Vec::new());
            }
            hosts[number].push(rank);
        }
        let by_host = hosts.concat();
        Layout { in_rank_order: by_host.is_sorted(), hosts, by_host, crowded }
    }

    /// The layout of a group made of these ranks.
    pub fn select(&self, ranks: &[usize]) -> Layout {
        let mut host_of = vec![0; self.size()];
        for (host, members) in self.hosts.iter().enumerate() {
            members.iter().for_each(|&rank| host_of[rank] = host);
        }
        Layout::new(ranks.iter().map(|&rank| host_of[rank]), self.crowded)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.by_host.len()
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    #[inline]
    pub fn is_one_host(&self) -> bool {
        self.hosts.len() == 1
    }

    /// The ranks on the host of `rank`, itself included.
    pub fn host_of(&self, rank: usize) -> &[usize] {
        self.hosts.iter().find(|ranks| ranks.binary_search(&rank).is_ok()).expect("every rank has a host")
    }

    /// Whether there is anything to gain from working within each host first.
    #[inline]
    pub(super) fn has_two_levels(&self) -> bool {
        (2..self.size()).contains(&self.hosts.len())
    }

    /// One rank for each host: `root` for its own, the lowest for the others.
    pub(super) fn leaders(&self, root: usize) -> Vec<usize> {
        self.hosts.iter().map(|ranks| if ranks.contains(&root) { root } else { ranks[0] }).collect()
    }
}
