//! Algorithms on one vector: reductions, scans and the body of a broadcast.
//!
//! A `team` lists the ranks that take part. A rank outside it adds no step, but counts the rounds. All but the rings
//! combine neighbouring stretches of the team, in order, so they suit operators that do not commute.

use super::{Draft, Layout, Merge, Span, draft::distances};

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

pub(super) fn tree_in(draft: &mut Draft, team: &[usize], root: usize) {
    for width in distances(team.len()) {
        match tree_edge(team, draft.rank, root, width) {
            Some(Edge::Parent(parent)) => draft.send_span(parent, Span::WHOLE),
            Some(Edge::Child(child, merge)) => draft.receive_span(child, Span::WHOLE, merge),
            None => {}
        }
        draft.round += 1;
    }
}

pub(super) fn tree_out(draft: &mut Draft, team: &[usize], root: usize) {
    for width in distances(team.len()).rev() {
        match tree_edge(team, draft.rank, root, width) {
            Some(Edge::Parent(parent)) => draft.receive_span(parent, Span::WHOLE, Merge::Replace),
            Some(Edge::Child(child, _)) => draft.send_span(child, Span::WHOLE),
            None => {}
        }
        draft.round += 1;
    }
}

/// Runs `tree` on all hosts side by side, each rooted at its leader.
pub(super) fn on_each_host(
    draft: &mut Draft,
    layout: &Layout,
    leaders: &[usize],
    tree: fn(&mut Draft, &[usize], usize),
) {
    let (start, mut end) = (draft.round, draft.round);
    for (team, &leader) in layout.hosts.iter().zip(leaders) {
        draft.round = start;
        tree(draft, team, leader);
        end = end.max(draft.round);
    }
    draft.round = end;
}

/// All-reduce through rank 0. Each rank needs the processor just once, which is what counts where ranks share cores.
pub(super) fn star(draft: &mut Draft) {
    let spokes = 1..draft.size;
    match draft.rank {
        0 => spokes.clone().for_each(|spoke| draft.receive_span(spoke, Span::WHOLE, Merge::After)),
        _ => draft.send_span(0, Span::WHOLE),
    }
    draft.round += 1;
    match draft.rank {
        0 => spokes.for_each(|spoke| draft.send_span(spoke, Span::WHOLE)),
        _ => draft.receive_span(0, Span::WHOLE, Merge::Replace),
    }
    draft.round += 1;
}

/// Runs an all-reduce that needs a power of two of members: the surplus hand their vectors to a neighbour first, and
/// get the result from it afterwards.
fn among_power_of_two(draft: &mut Draft, team: &[usize], all_reduce: fn(&mut Draft, &[usize])) {
    let surplus = team.len() - (1 << team.len().ilog2());
    if surplus == 0 {
        return all_reduce(draft, team);
    }
    let (paired, single) = team.split_at(2 * surplus);
    let pair = paired.chunks(2).find(|pair| pair.contains(&draft.rank)).unwrap_or_default();
    let start = draft.round;
    pair.first().inspect(|&&keeper| tree_in(draft, pair, keeper));
    draft.round = start + 1;

    all_reduce(draft, &paired.iter().step_by(2).chain(single).copied().collect::<Vec<_>>());

    let start = draft.round;
    pair.first().inspect(|&&keeper| tree_out(draft, pair, keeper));
    draft.round = start + 1;
}

/// All-reduce by recursive doubling: the fewest rounds, each with the whole vector.
pub(super) fn doubling(draft: &mut Draft, team: &[usize]) {
    among_power_of_two(draft, team, |draft, team| {
        let me = position(team, draft.rank);
        for distance in distances(team.len()) {
            if let Some(me) = me {
                let partner = me ^ distance;
                draft.send_span(team[partner], Span::WHOLE);
                draft.receive_span(team[partner], Span::WHOLE, merge_from(partner, me));
            }
            draft.round += 1;
        }
    });
}

/// All-reduce as a reduce-scatter by recursive halving, then an all-gather that retraces it.
pub(super) fn halving(draft: &mut Draft, team: &[usize]) {
    among_power_of_two(draft, team, |draft, team| {
        let (start, rounds) = (draft.round, 2 * distances(team.len()).len());
        if let Some(me) = position(team, draft.rank) {
            let mut held = 0..team.len();
            for (level, distance) in distances(team.len()).enumerate() {
                let (partner, middle) = (me ^ distance, held.start + held.len() / 2);
                let (low, high) = (held.start..middle, middle..held.end);
                let given;
                (held, given) = if me < partner { (low, high) } else { (high, low) };
                let (kept, given) = (Span::blocks(held.clone(), team.len()), Span::blocks(given, team.len()));

                draft.round = start + level;
                draft.send_span(team[partner], given);
                draft.receive_span(team[partner], kept, merge_from(partner, me));
                draft.round = start + rounds - 1 - level;
                draft.send_span(team[partner], kept);
                draft.receive_span(team[partner], given, Merge::Replace);
            }
        }
        draft.round = start + rounds;
    });
}

/// Passes blocks round a ring of all ranks, starting with the block of the rank `lag` places behind.
fn ring(draft: &mut Draft, order: &[usize], lag: usize, merge: Merge) {
    let (size, me) = (order.len(), position(order, draft.rank).unwrap_or_default());
    let behind = |places: usize| order[(me + 2 * size - places) % size];
    for turn in lag..lag + size - 1 {
        draft.send_span(behind(size - 1), Span::block(behind(turn), size));
        draft.receive_span(behind(1), Span::block(behind(turn + 1), size), merge);
        draft.round += 1;
    }
}

/// Leaves each rank with the block of its own number reduced.
pub(super) fn ring_reduce_scatter(draft: &mut Draft, order: &[usize]) {
    ring(draft, order, 1, Merge::Before);
}

pub(super) fn ring_all_gather(draft: &mut Draft, order: &[usize]) {
    ring(draft, order, 0, Merge::Replace);
}

/// Brings each rank's own block to `root`.
pub(super) fn gather_blocks(draft: &mut Draft, root: usize) {
    for rank in (0..draft.size).filter(|&rank| rank != root) {
        let block = Span::block(rank, draft.size);
        if draft.rank == root {
            draft.receive_span(rank, block, Merge::Replace);
        } else if draft.rank == rank {
            draft.send_span(root, block);
        }
        draft.round += 1;
    }
}

/// Hands the vector down the team. Run segment by segment, this is a pipeline that keeps every link busy.
pub(super) fn chain(draft: &mut Draft, team: &[usize], merge: Merge) {
    for link in team.windows(2) {
        if draft.rank == link[0] {
            draft.send_span(link[1], Span::WHOLE);
        } else if draft.rank == link[1] {
            draft.receive_span(link[0], Span::WHOLE, merge);
        }
        draft.round += 1;
    }
}

/// Sends the vector `distance` ranks up, without wrapping round. With doubling distances, that is an inclusive scan.
pub(super) fn shift(draft: &mut Draft, distance: usize, merge: Merge) {
    if draft.rank + distance < draft.size {
        draft.send_span(draft.rank + distance, Span::WHOLE);
    }
    if draft.rank >= distance {
        draft.receive_span(draft.rank - distance, Span::WHOLE, merge);
    }
    draft.round += 1;
}
