//! Algorithms on one vector: reductions, scans and the body of a broadcast.
//!
//! A `team` lists the ranks that take part. A rank outside it adds no step, but counts the rounds. All but the rings
//! combine neighbouring stretches of the team, in order, so they suit operators that do not commute.

use super::{Layout, Merge, ScheduleBuilder, Span, builder::distances};

fn position(team: &[usize], rank: usize) -> Option<usize> {
    team.iter().position(|&member| member == rank)
}

fn merge_from(theirs: usize, ours: usize) -> Merge {
    if theirs < ours { Merge::Before } else { Merge::After }
}

enum Edge {
    Parent(usize),
    Child(usize, Merge),
}

/// A rank's edge at one level of a binomial tree, in which each aligned stretch of the team is held by the root if
/// that is in it, and otherwise by its first member.
fn tree_edge(team: &[usize], rank: usize, root: usize, width: usize) -> Option<Edge> {
    let (me, root) = (position(team, rank)?, position(team, root)?);
    let holder =
        |member: usize, width: usize| if member / width == root / width { root } else { member / width * width };
    let sibling = holder(me ^ width, width);
    if holder(me, width) != me || sibling >= team.len() {
        None
    } else if holder(me, 2 * width) == me {
        Some(Edge::Child(team[sibling], merge_from(sibling, me)))
    } else {
        Some(Edge::Parent(team[sibling]))
    }
}

pub(super) fn tree_in(builder: &mut ScheduleBuilder, team: &[usize], root: usize) {
    for width in distances(team.len()) {
        match tree_edge(team, builder.rank, root, width) {
            Some(Edge::Parent(parent)) => builder.send_span(parent, Span::WHOLE),
            Some(Edge::Child(child, merge)) => builder.receive_span(child, Span::WHOLE, merge),
            None => {}
        }
        builder.round += 1;
    }
}

pub(super) fn tree_out(builder: &mut ScheduleBuilder, team: &[usize], root: usize) {
    for width in distances(team.len()).rev() {
        match tree_edge(team, builder.rank, root, width) {
            Some(Edge::Parent(parent)) => builder.receive_span(parent, Span::WHOLE, Merge::Replace),
            Some(Edge::Child(child, _)) => builder.send_span(child, Span::WHOLE),
            None => {}
        }
        builder.round += 1;
    }
}

/// Runs `tree` on all hosts side by side, each rooted at its leader.
pub(super) fn on_each_host(
    builder: &mut ScheduleBuilder,
    layout: &Layout,
    leaders: &[usize],
    tree: fn(&mut ScheduleBuilder, &[usize], usize),
) {
    let (start, mut end) = (builder.round, builder.round);
    for (team, &leader) in layout.hosts.iter().zip(leaders) {
        builder.round = start;
        tree(builder, team, leader);
        end = end.max(builder.round);
    }
    builder.round = end;
}

/// All-reduce through rank 0. Each rank needs the processor just once, which is what counts where ranks share cores.
pub(super) fn star(builder: &mut ScheduleBuilder) {
    let spokes = 1..builder.size;
    match builder.rank {
        0 => spokes.clone().for_each(|spoke| builder.receive_span(spoke, Span::WHOLE, Merge::After)),
        _ => builder.send_span(0, Span::WHOLE),
    }
    builder.round += 1;
    match builder.rank {
        0 => spokes.for_each(|spoke| builder.send_span(spoke, Span::WHOLE)),
        _ => builder.receive_span(0, Span::WHOLE, Merge::Replace),
    }
    builder.round += 1;
}

/// Runs an all-reduce that needs a power of two of members: the surplus hand their vectors to a neighbour first, and
/// get the result from it afterwards.
fn among_power_of_two(builder: &mut ScheduleBuilder, team: &[usize], all_reduce: fn(&mut ScheduleBuilder, &[usize])) {
    let surplus = team.len() - (1 << team.len().ilog2());
    if surplus == 0 {
        return all_reduce(builder, team);
    }
    let (paired, single) = team.split_at(2 * surplus);
    let pair = paired.chunks(2).find(|pair| pair.contains(&builder.rank)).unwrap_or_default();
    let start = builder.round;
    pair.first().inspect(|&&keeper| tree_in(builder, pair, keeper));
    builder.round = start + 1;

    all_reduce(builder, &paired.iter().step_by(2).chain(single).copied().collect::<Vec<_>>());

    let start = builder.round;
    pair.first().inspect(|&&keeper| tree_out(builder, pair, keeper));
    builder.round = start + 1;
}

/// All-reduce by recursive doubling: the fewest rounds, each with the whole vector.
pub(super) fn doubling(builder: &mut ScheduleBuilder, team: &[usize]) {
    among_power_of_two(builder, team, |builder, team| {
        let me = position(team, builder.rank);
        for distance in distances(team.len()) {
            if let Some(me) = me {
                let partner = me ^ distance;
                builder.send_span(team[partner], Span::WHOLE);
                builder.receive_span(team[partner], Span::WHOLE, merge_from(partner, me));
            }
            builder.round += 1;
        }
    });
}

/// All-reduce as a reduce-scatter by recursive halving, then an all-gather that retraces it.
pub(super) fn halving(builder: &mut ScheduleBuilder, team: &[usize]) {
    among_power_of_two(builder, team, |builder, team| {
        let (start, rounds) = (builder.round, 2 * distances(team.len()).len());
        if let Some(me) = position(team, builder.rank) {
            let mut held = 0..team.len();
            for (level, distance) in distances(team.len()).enumerate() {
                let (partner, middle) = (me ^ distance, held.start + held.len() / 2);
                let (low, high) = (held.start..middle, middle..held.end);
                let given;
                (held, given) = if me < partner { (low, high) } else { (high, low) };
                let (kept, given) = (Span::blocks(held.clone(), team.len()), Span::blocks(given, team.len()));

                builder.round = start + level;
                builder.send_span(team[partner], given);
                builder.receive_span(team[partner], kept, merge_from(partner, me));
                builder.round = start + rounds - 1 - level;
                builder.send_span(team[partner], kept);
                builder.receive_span(team[partner], given, Merge::Replace);
            }
        }
        builder.round = start + rounds;
    });
}

/// Passes blocks round a ring of all ranks, starting with the block of the rank `lag` places behind.
fn ring(builder: &mut ScheduleBuilder, order: &[usize], lag: usize, merge: Merge) {
    let (size, me) = (order.len(), position(order, builder.rank).unwrap_or_default());
    let behind = |places: usize| order[(me + 2 * size - places) % size];
    for turn in lag..lag + size - 1 {
        builder.send_span(behind(size - 1), Span::block(behind(turn), size));
        builder.receive_span(behind(1), Span::block(behind(turn + 1), size), merge);
        builder.round += 1;
    }
}

/// Leaves each rank with the block of its own number reduced.
pub(super) fn ring_reduce_scatter(builder: &mut ScheduleBuilder, order: &[usize]) {
    ring(builder, order, 1, Merge::Before);
}

pub(super) fn ring_all_gather(builder: &mut ScheduleBuilder, order: &[usize]) {
    ring(builder, order, 0, Merge::Replace);
}

/// Brings each rank's own block to `root`.
pub(super) fn gather_blocks(builder: &mut ScheduleBuilder, root: usize) {
    for rank in (0..builder.size).filter(|&rank| rank != root) {
        let block = Span::block(rank, builder.size);
        if builder.rank == root {
            builder.receive_span(rank, block, Merge::Replace);
        } else if builder.rank == rank {
            builder.send_span(root, block);
        }
        builder.round += 1;
    }
}

/// Hands the vector down the team. Run segment by segment, this is a pipeline that keeps every link busy.
pub(super) fn chain(builder: &mut ScheduleBuilder, team: &[usize], merge: Merge) {
    for link in team.windows(2) {
        if builder.rank == link[0] {
            builder.send_span(link[1], Span::WHOLE);
        } else if builder.rank == link[1] {
            builder.receive_span(link[0], Span::WHOLE, merge);
        }
        builder.round += 1;
    }
}

/// Sends the vector `distance` ranks up, without wrapping round. With doubling distances, that is an inclusive scan.
pub(super) fn shift(builder: &mut ScheduleBuilder, distance: usize, merge: Merge) {
    if builder.rank + distance < builder.size {
        builder.send_span(builder.rank + distance, Span::WHOLE);
    }
    if builder.rank >= distance {
        builder.receive_span(builder.rank - distance, Span::WHOLE, merge);
    }
    builder.round += 1;
}
