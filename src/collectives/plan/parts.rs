//! Algorithms that move parts whose lengths only their senders know.
//!
//! No rank can choose by length for the others, so larger groups do both: small parts travel in bundles, in
//! logarithmically many rounds, and the gaps in the bundles tell each receiver which large parts follow by themselves.
//! A part's slot is the distance from the rank that it came from up to the rank that it is for.

use super::{Cargo, Draft, draft::distances};

/// Passes slot 0 from `root` to everybody, along the dissemination pattern.
pub(super) fn announce(draft: &mut Draft, root: usize) {
    let from_root = draft.behind(root);
    for distance in distances(draft.size) {
        if from_root < distance && from_root + distance < draft.size {
            draft.send(draft.ahead(distance), Cargo::Copy(0));
        } else if (distance..2 * distance).contains(&from_root) {
            draft.receive(draft.behind(distance), Cargo::Copy(0));
        }
        draft.round += 1;
    }
}

/// Exchanges parts directly between the pairs that `wanted(from, to)` picks, `window` distances at a time.
pub(super) fn pairwise(draft: &mut Draft, window: usize, wanted: impl Fn(usize, usize) -> bool) {
    let start = draft.round;
    for distance in 1..draft.size {
        draft.round = start + (distance - 1) / window;
        let (to, from) = (draft.ahead(distance), draft.behind(distance));
        if wanted(draft.rank, to) {
            draft.send(to, Cargo::Part(distance as u32));
        }
        if wanted(from, draft.rank) {
            draft.receive(from, Cargo::Part(distance as u32));
        }
    }
    draft.round += 1;
}

/// Bruck's all-to-all: a part makes one hop for each bit of its distance.
pub(super) fn bundled_all_to_all(draft: &mut Draft) {
    for distance in distances(draft.size) {
        let bundle = draft.bundle((1..draft.size).filter(|slot| slot & distance != 0));
        draft.send(draft.ahead(distance), bundle);
        draft.receive(draft.behind(distance), bundle);
        draft.round += 1;
    }
}

/// Bruck's all-gather, which doubles what each rank holds in each round. With a `root`, only the messages that lead
/// there, which form a binomial tree.
pub(super) fn bundled_gather(draft: &mut Draft, root: Option<usize>) {
    let size = draft.size;
    let to_root = root.map(|root| (root + size - draft.rank) % size);
    for distance in distances(size) {
        // How many parts the rank that lies `to_root` before the root passes on in this round.
        let count = |to_root: Option<usize>| match to_root {
            None => distance.min(size - distance),
            Some(to_root) if to_root % (2 * distance) == distance => distance.min(size.saturating_sub(to_root)),
            Some(_) => 0,
        };
        if let count @ 1.. = count(to_root) {
            let bundle = draft.bundle(0..count);
            draft.send(draft.ahead(distance), bundle);
        }
        if let count @ 1.. = count(to_root.map(|to_root| to_root + distance)) {
            let bundle = draft.bundle(distance..distance + count);
            draft.receive(draft.behind(distance), bundle);
        }
        draft.round += 1;
    }
}

/// A binomial tree along the dissemination pattern: each rank is handed the parts of all that it will serve.
pub(super) fn bundled_scatter(draft: &mut Draft, root: usize) {
    let (size, from_root) = (draft.size, draft.behind(root));
    for distance in distances(size) {
        let served_by = |child: usize| (child..size).step_by(2 * distance);
        if from_root < distance && from_root + distance < size {
            let bundle = draft.bundle(served_by(from_root + distance));
            draft.send(draft.ahead(distance), bundle);
        } else if (distance..2 * distance).contains(&from_root) {
            let bundle = draft.bundle(served_by(from_root));
            draft.receive(draft.behind(distance), bundle);
        }
        draft.round += 1;
    }
}

/// Passes the large parts of an all-gather round a ring, which needs no connections but those to the neighbours.
pub(super) fn ring_of_large_parts(draft: &mut Draft, order: &[usize]) {
    let (size, rank) = (draft.size, draft.rank);
    let me = order.iter().position(|&member| member == rank).unwrap_or_default();
    let behind = |places: usize| order[(me + size - places) % size];
    let part_of = |origin: usize| Cargo::CopyIfLarge(((rank + size - origin) % size) as u32);
    for turn in 0..size - 1 {
        draft.send(behind(size - 1), part_of(behind(turn)));
        draft.receive(behind(1), part_of(behind(turn + 1)));
        draft.round += 1;
    }
}
