//! Algorithms that move parts whose lengths only their senders know.
//!
//! No rank can choose by length for the others, so larger groups do both: small parts travel in bundles, in
//! logarithmically many rounds, and the gaps in the bundles tell each receiver which large parts follow by themselves.
//! A part's slot is the distance from the rank that it came from up to the rank that it is for.

use super::{Contents, ScheduleBuilder, builder::distances};

/// Passes slot 0 from `root` to everybody, along the dissemination pattern.
pub(super) fn announce(builder: &mut ScheduleBuilder, root: usize) {
    let from_root = builder.behind(root);
    for distance in distances(builder.size) {
        if from_root < distance && from_root + distance < builder.size {
            builder.send(builder.ahead(distance), Contents::Copy(0));
        } else if (distance..2 * distance).contains(&from_root) {
            builder.receive(builder.behind(distance), Contents::Copy(0));
        }
        builder.round += 1;
    }
}

/// Exchanges parts directly between the pairs that `wanted(from, to)` picks, `window` distances at a time.
pub(super) fn pairwise(builder: &mut ScheduleBuilder, window: usize, wanted: impl Fn(usize, usize) -> bool) {
    let start = builder.round;
    for distance in 1..builder.size {
        builder.round = start + (distance - 1) / window;
        let (to, from) = (builder.ahead(distance), builder.behind(distance));
        if wanted(builder.rank, to) {
            builder.send(to, Contents::Part(distance as u32));
        }
        if wanted(from, builder.rank) {
            builder.receive(from, Contents::Part(distance as u32));
        }
    }
    builder.round += 1;
}

/// Bruck's all-to-all: a part makes one hop for each bit of its distance.
pub(super) fn bundled_all_to_all(builder: &mut ScheduleBuilder) {
    for distance in distances(builder.size) {
        let bundle = builder.bundle((1..builder.size).filter(|slot| slot & distance != 0));
        builder.send(builder.ahead(distance), bundle);
        builder.receive(builder.behind(distance), bundle);
        builder.round += 1;
    }
}

/// Bruck's all-gather, which doubles what each rank holds in each round. With a `root`, only the messages that lead
/// there, which form a binomial tree.
pub(super) fn bundled_gather(builder: &mut ScheduleBuilder, root: Option<usize>) {
    let size = builder.size;
    let to_root = root.map(|root| (root + size - builder.rank) % size);
    for distance in distances(size) {
        // How many parts the rank that lies `to_root` before the root passes on in this round.
        let count = |to_root: Option<usize>| match to_root {
            None => distance.min(size - distance),
            Some(to_root) if to_root % (2 * distance) == distance => distance.min(size.saturating_sub(to_root)),
            Some(_) => 0,
        };
        if let count @ 1.. = count(to_root) {
            let bundle = builder.bundle(0..count);
            builder.send(builder.ahead(distance), bundle);
        }
        if let count @ 1.. = count(to_root.map(|to_root| to_root + distance)) {
            let bundle = builder.bundle(distance..distance + count);
            builder.receive(builder.behind(distance), bundle);
        }
        builder.round += 1;
    }
}

/// A binomial tree along the dissemination pattern: each rank is handed the parts of all that it will serve.
pub(super) fn bundled_scatter(builder: &mut ScheduleBuilder, root: usize) {
    let (size, from_root) = (builder.size, builder.behind(root));
    for distance in distances(size) {
        let served_by = |child: usize| (child..size).step_by(2 * distance);
        if from_root < distance && from_root + distance < size {
            let bundle = builder.bundle(served_by(from_root + distance));
            builder.send(builder.ahead(distance), bundle);
        } else if (distance..2 * distance).contains(&from_root) {
            let bundle = builder.bundle(served_by(from_root));
            builder.receive(builder.behind(distance), bundle);
        }
        builder.round += 1;
    }
}

/// Passes the large parts of an all-gather round a ring, which needs no connections but those to the neighbours.
pub(super) fn ring_of_large_parts(builder: &mut ScheduleBuilder, order: &[usize]) {
    let (size, rank) = (builder.size, builder.rank);
    let me = order.iter().position(|&member| member == rank).unwrap_or_default();
    let behind = |places: usize| order[(me + size - places) % size];
    let part_of = |origin: usize| Contents::CopyIfLarge(((rank + size - origin) % size) as u32);
    for turn in 0..size - 1 {
        builder.send(behind(size - 1), part_of(behind(turn)));
        builder.receive(behind(1), part_of(behind(turn + 1)));
        builder.round += 1;
    }
}
