//! Which algorithm serves which call. The choice uses only what all ranks agree on.

use super::{Layout, Merge, Plan, ScheduleBuilder, builder::distances, parts, vectors};
use crate::collectives::signature::Kind;

/// The limits at which one algorithm gives way to the next. They are part of the wire protocol, since all ranks must
/// choose alike; only tests use other values, to reach every algorithm with short vectors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// Up to here a vector goes whole in each message, since rounds cost more than bytes.
    pub short_bytes: usize,
    /// Up to here a vector that is not short may still go whole, where that saves rounds. With a broadcast's announcement it
    /// must fit [`ANY_COLLECTIVE_BYTES`](crate::proto::wire::ANY_COLLECTIVE_BYTES).
    pub whole_bytes: usize,
    /// The least block that is worth a round of a ring or a chain.
    pub min_block_bytes: usize,
    /// The longest block of a ring. Each round waits for a neighbour: with two ranks, 4 MiB in blocks of 128 KiB took
    /// 1.1 times as long as in blocks of 512 KiB over shared memory, and 1.4 times over TCP.
    pub ring_block_bytes: usize,
    /// The most that a tree or chain moves in one message: what was just received is then still in cache when it is sent on.
    pub block_bytes: usize,
    /// Up to this many ranks exchange their parts directly, and larger groups with this many at a time.
    pub window: usize,
    /// Parts below this length travel in bundles. At most 1 KiB, from where on payloads need a wider alignment.
    pub bundled_bytes: usize,
    /// In a shuffle of up to this many ranks, every rank tells every other of its end. Larger ones use a relay.
    pub marker_ranks: usize,
    /// A group on one host takes up a board with the call of this number. One that is hardly used is spared the cost.
    pub first_board_call: u64,
    /// What a rank with a core of its own puts on a board's stage in one round. A power of two.
    pub share_bytes: usize,
    /// On a board, parts that are this long on average may be read from their rank's own memory.
    pub shortest_read_bytes: usize,
    /// A part that at least so many ranks want goes over the stage, until a trial finds reads faster. Ranks need not
    /// agree on this one.
    pub sharing_ranks: usize,
    /// A call on a board that touches so many bytes writes its results past the cache. Ranks need not agree on this either.
    pub cache_bytes: usize,
}

impl Tuning {
    pub const DEFAULT: Tuning = Tuning {
        short_bytes: 8 << 10,
        whole_bytes: 64 << 10,
        min_block_bytes: 16 << 10,
        ring_block_bytes: 2 << 20,
        block_bytes: 128 << 10,
        window: 16,
        bundled_bytes: 512,
        marker_ranks: 8,
        first_board_call: 8,
        share_bytes: 64 << 10,
        shortest_read_bytes: 16 << 10,
        sharing_ranks: 2,
        cache_bytes: crate::memory::CACHE_BYTES,
    };

    /// Whether a group of `size` ranks routes its small parts in bundles.
    pub fn bundles(&self, size: usize) -> bool {
        size > self.window
    }

    /// Whether a broadcast's vector goes with its announcement, whose tree pays no heed to hosts.
    pub fn announces(&self, bytes: usize, layout: &Layout) -> bool {
        bytes <= if layout.has_two_levels() { self.short_bytes } else { self.whole_bytes }
    }

    /// Whether recursive doubling is better than halving among `team` ranks. It saves half of the rounds, each of which is
    /// worth a short vector, and moves more bytes, though not among fewer than four ranks.
    fn favours_doubling(&self, bytes: usize, team: usize) -> bool {
        let rounds = team.ilog2() as usize;
        let moved_by_halving = 2 * (bytes - (bytes >> rounds));
        bytes <= self.whole_bytes && rounds * bytes <= moved_by_halving + rounds * self.short_bytes
    }
}

/// An algorithm and its root: all that a plan depends on, within one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    Dissemination,
    Star,
    Doubling,
    DoublingByHost,
    Halving,
    HalvingByHost,
    Ring,
    RingReduceScatter,
    RingReduce { root: u32 },
    TreeReduce { root: u32 },
    TreeReduceByHost { root: u32 },
    DoublingScan { exclusive: bool },
    ChainScan { exclusive: bool },
    Announce { root: u32 },
    TreeBroadcast { root: u32 },
    ChainBroadcast { root: u32 },
    Pairwise,
    BundledAllToAll,
    BundledAllGather,
    Gather { root: u32 },
    Scatter { root: u32 },
}

impl Algorithm {
    /// The algorithm for a call on a vector of `bytes`. A broadcast starts with `Announce`, since only its root knows
    /// the length; [`Algorithm::broadcast_body`] follows.
    #[inline]
    pub fn choose(kind: Kind, root: u32, bytes: usize, commutes: bool, layout: &Layout, tuning: &Tuning) -> Algorithm {
        let size = layout.size();
        let short = bytes <= tuning.short_bytes;
        let long = !short && bytes >= size * tuning.min_block_bytes;
        let by_host = layout.has_two_levels() && (commutes || layout.in_rank_order);
        let star = layout.is_crowded() && layout.is_one_host() && (3..=2 * tuning.window).contains(&size);
        let doubles =
            || short || (!long && tuning.favours_doubling(bytes, if by_host { layout.hosts.len() } else { size }));
        match kind {
            Kind::Barrier | Kind::Shuffle | Kind::Duplicate | Kind::WindowClose if !star && !by_host => {
                Algorithm::Dissemination
            }
            Kind::ReduceScatter if commutes && !short => Algorithm::RingReduceScatter,
            Kind::Barrier
            | Kind::Shuffle
            | Kind::Duplicate
            | Kind::WindowClose
            | Kind::AllReduce
            | Kind::ReduceScatter => match () {
                _ if short && star => Algorithm::Star,
                _ if doubles() && by_host => Algorithm::DoublingByHost,
                _ if doubles() => Algorithm::Doubling,
                _ if long && commutes => Algorithm::Ring,
                _ if by_host => Algorithm::HalvingByHost,
                _ => Algorithm::Halving,
            },
            Kind::Reduce if long && commutes && size > 2 => Algorithm::RingReduce { root },
            Kind::Reduce if by_host => Algorithm::TreeReduceByHost { root },
            Kind::Reduce => Algorithm::TreeReduce { root },
            Kind::Scan | Kind::ExclusiveScan if long => Algorithm::ChainScan { exclusive: kind == Kind::ExclusiveScan },
            Kind::Scan | Kind::ExclusiveScan => Algorithm::DoublingScan { exclusive: kind == Kind::ExclusiveScan },
            Kind::Broadcast => Algorithm::Announce { root },
            Kind::Gather => Algorithm::Gather { root },
            Kind::Scatter => Algorithm::Scatter { root },
            Kind::AllToAll if tuning.bundles(size) => Algorithm::BundledAllToAll,
            Kind::AllGather | Kind::Split | Kind::Window if tuning.bundles(size) => Algorithm::BundledAllGather,
            Kind::AllToAll | Kind::AllGather | Kind::Split | Kind::Window => Algorithm::Pairwise,
        }
    }

    /// How a vector follows that was too long for its announcement.
    pub fn broadcast_body(root: u32, bytes: usize, layout: &Layout, tuning: &Tuning) -> Algorithm {
        // A chain pays only once there are enough segments to fill it.
        if bytes >= layout.size() * tuning.block_bytes {
            Algorithm::ChainBroadcast { root }
        } else {
            Algorithm::TreeBroadcast { root }
        }
    }

    /// The plan runs once for each segment of this many bytes, if it is pipelined at all.
    #[inline]
    pub fn segment_bytes(self, size: usize, tuning: &Tuning) -> Option<usize> {
        match self {
            Algorithm::Ring | Algorithm::RingReduce { .. } => Some(size * tuning.ring_block_bytes),
            Algorithm::TreeBroadcast { .. } | Algorithm::ChainBroadcast { .. } if size == 2 => None,
            Algorithm::TreeReduce { .. }
            | Algorithm::TreeReduceByHost { .. }
            | Algorithm::ChainScan { .. }
            | Algorithm::TreeBroadcast { .. }
            | Algorithm::ChainBroadcast { .. } => Some(tuning.block_bytes),
            _ => None,
        }
    }

    pub fn plan(self, rank: usize, layout: &Layout, tuning: &Tuning) -> Plan {
        let size = layout.size();
        let everyone: Vec<usize> = (0..size).collect();
        let mut builder = ScheduleBuilder::new(rank, size);
        let d = &mut builder;
        match self {
            Algorithm::Dissemination => {}
            Algorithm::Star => vectors::star(d),
            Algorithm::Doubling => vectors::doubling(d, &everyone),
            Algorithm::DoublingByHost => among_leaders(d, layout, vectors::doubling),
            Algorithm::Halving => vectors::halving(d, &everyone),
            Algorithm::HalvingByHost => among_leaders(d, layout, vectors::halving),
            Algorithm::Ring => {
                vectors::ring_reduce_scatter(d, &layout.by_host);
                vectors::ring_all_gather(d, &layout.by_host);
            }
            Algorithm::RingReduceScatter => vectors::ring_reduce_scatter(d, &layout.by_host),
            Algorithm::RingReduce { root } => {
                vectors::ring_reduce_scatter(d, &layout.by_host);
                vectors::gather_blocks(d, root as usize);
            }
            Algorithm::TreeReduce { root } => vectors::tree_in(d, &everyone, root as usize),
            Algorithm::TreeReduceByHost { root } => {
                let leaders = layout.leaders(root as usize);
                vectors::on_each_host(d, layout, &leaders, vectors::tree_in);
                vectors::tree_in(d, &leaders, root as usize);
            }
            Algorithm::DoublingScan { .. } => {
                distances(size).for_each(|distance| vectors::shift(d, distance, Merge::Before))
            }
            Algorithm::ChainScan { .. } => vectors::chain(d, &everyone, Merge::Before),
            Algorithm::Announce { root } => parts::announce(d, root as usize),
            Algorithm::TreeBroadcast { root } => {
                let leaders = layout.leaders(root as usize);
                vectors::tree_out(d, &leaders, root as usize);
                vectors::on_each_host(d, layout, &leaders, vectors::tree_out);
            }
            Algorithm::ChainBroadcast { root } => {
                let mut order = layout.by_host.clone();
                order.rotate_left(layout.by_host.iter().position(|&rank| rank == root as usize).unwrap_or_default());
                vectors::chain(d, &order, Merge::Replace);
            }
            Algorithm::Pairwise => parts::pairwise(d, tuning.window, |_, _| true),
            Algorithm::BundledAllToAll => {
                parts::bundled_all_to_all(d);
                parts::pairwise(d, tuning.window, |_, _| true);
            }
            Algorithm::BundledAllGather => {
                parts::bundled_gather(d, None);
                parts::ring_of_large_parts(d, &layout.by_host);
            }
            Algorithm::Gather { root } => {
                if tuning.bundles(size) {
                    parts::bundled_gather(d, Some(root as usize));
                }
                parts::pairwise(d, tuning.window, |_, to| to == root as usize);
            }
            Algorithm::Scatter { root } => {
                if tuning.bundles(size) {
                    parts::bundled_scatter(d, root as usize);
                }
                parts::pairwise(d, tuning.window, |from, _| from == root as usize);
            }
        }
        if let Algorithm::DoublingScan { exclusive: true } | Algorithm::ChainScan { exclusive: true } = self {
            vectors::shift(d, 1, Merge::Replace);
        }
        match self {
            Algorithm::Dissemination
            | Algorithm::TreeReduce { .. }
            | Algorithm::TreeReduceByHost { .. }
            | Algorithm::DoublingScan { .. }
            | Algorithm::ChainScan { .. }
            | Algorithm::Announce { .. }
            | Algorithm::Gather { .. }
            | Algorithm::Scatter { .. } => builder.check_everyone(),
            Algorithm::TreeBroadcast { .. } | Algorithm::ChainBroadcast { .. } => builder.already_checked(),
            _ => builder.check_neighbours(),
        }
    }
}

/// An all-reduce in which only one rank of each host uses the network.
fn among_leaders(builder: &mut ScheduleBuilder, layout: &Layout, all_reduce: fn(&mut ScheduleBuilder, &[usize])) {
    let leaders = layout.leaders(0);
    vectors::on_each_host(builder, layout, &leaders, vectors::tree_in);
    all_reduce(builder, &leaders);
    vectors::on_each_host(builder, layout, &leaders, vectors::tree_out);
}
