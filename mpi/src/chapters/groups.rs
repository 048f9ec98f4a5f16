//! Groups, contexts, communicators and caching: the groups.

use super::length;
use crate::edge::{Array, In, InOut, Out};
use crate::error::Result;
use crate::objects::group::{Group, GroupHandle, Members};
use crate::objects::handle::Handle;
use crate::{abi, job};

fn rank_or_undefined(rank: Option<usize>) -> i32 {
    rank.map_or(abi::UNDEFINED, |rank| rank as i32)
}

pub fn group_size(group: Group, size: Out<i32>) -> Result<()> {
    size.set(group.len() as i32)
}

pub fn group_rank(group: Group, rank: Out<i32>) -> Result<()> {
    rank.set(rank_or_undefined(group.rank_of(job::get()?.world.rank)))
}

pub fn group_translate_ranks(group1: Group, n: i32, ranks1: In<i32>, group2: Group, ranks2: Array<i32>) -> Result<()> {
    let table = group2.ranks_of(&group1);
    let translate = |rank: i32| match rank {
        abi::PROC_NULL => Ok(rank),
        _ => group1.member(rank).map(|_| rank_or_undefined(table[rank as usize])),
    };
    ranks2.write(ranks1.read(length("n", n)?)?.into_iter().map(translate).collect::<Result<Vec<_>>>()?)
}

pub fn group_compare(group1: Group, group2: Group, result: Out<i32>) -> Result<()> {
    result.set(group1.compare(&group2))
}

/// The members of `group` for whose rank in `other` this holds.
fn those<'a>(
    group: &'a Members,
    other: &Members,
    keeps: fn(&Option<usize>) -> bool,
) -> impl Iterator<Item = usize> + use<'a> {
    group.iter().zip(other.ranks_of(group)).filter(move |it| keeps(&it.1)).map(|it| *it.0)
}

pub fn group_union(group1: Group, group2: Group, newgroup: Out<GroupHandle>) -> Result<()> {
    newgroup.set(Members::from_iter(group1.iter().copied().chain(those(&group2, &group1, Option::is_none))).publish()?)
}

pub fn group_intersection(group1: Group, group2: Group, newgroup: Out<GroupHandle>) -> Result<()> {
    newgroup.set(Members::from_iter(those(&group1, &group2, Option::is_some)).publish()?)
}

pub fn group_difference(group1: Group, group2: Group, newgroup: Out<GroupHandle>) -> Result<()> {
    newgroup.set(Members::from_iter(those(&group1, &group2, Option::is_none)).publish()?)
}

/// The members with these ranks, which must all differ.
fn listed(group: &Members, ranks: impl IntoIterator<Item = i32>) -> Result<Members> {
    let mut is_listed = vec![false; group.len()];
    let take = |rank| {
        let member = group.member(rank)?;
        ensure!(!std::mem::replace(&mut is_listed[rank as usize], true), ERR_RANK, "rank {rank} is listed twice");
        Ok(member)
    };
    ranks.into_iter().map(take).collect()
}

fn in_ranges(group: &Members, n: i32, ranges: Array<[i32; 3]>) -> Result<Members> {
    let ranges = ranges.read(length("n", n)?)?;
    for &[first, last, stride] in &ranges {
        let arrives = stride != 0 && (first == last || (first < last) == (stride > 0));
        ensure!(arrives, ERR_ARG, "steps of {stride} do not lead from {first} to {last}");
    }
    let ranks =
        |[first, last, stride]: [i64; 3]| (0..=(last - first) / stride).map(move |step| (first + step * stride) as i32);
    listed(group, ranges.into_iter().flat_map(|range| ranks(range.map(i64::from))))
}

pub fn group_incl(group: Group, n: i32, ranks: In<i32>, newgroup: Out<GroupHandle>) -> Result<()> {
    newgroup.set(listed(&group, ranks.read(length("n", n)?)?)?.publish()?)
}

pub fn group_excl(group: Group, n: i32, ranks: In<i32>, newgroup: Out<GroupHandle>) -> Result<()> {
    let excluded = listed(&group, ranks.read(length("n", n)?)?)?;
    group_difference(group, Group::Made(excluded.into()), newgroup)
}

pub fn group_range_incl(group: Group, n: i32, ranges: Array<[i32; 3]>, newgroup: Out<GroupHandle>) -> Result<()> {
    newgroup.set(in_ranges(&group, n, ranges)?.publish()?)
}

pub fn group_range_excl(group: Group, n: i32, ranges: Array<[i32; 3]>, newgroup: Out<GroupHandle>) -> Result<()> {
    let excluded = in_ranges(&group, n, ranges)?;
    group_difference(group, Group::Made(excluded.into()), newgroup)
}

pub fn group_free(group: InOut<GroupHandle>) -> Result<()> {
    // A constructor may have given out this handle, and the program cannot be expected to tell.
    group.set(if group.get().0 == abi::GROUP_EMPTY { Handle::NULL } else { group.get().free()? })
}
