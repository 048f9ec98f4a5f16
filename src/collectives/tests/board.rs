//! A call on the board gives what its plan gives, to the bit.

use std::cell::Cell;

use super::network::{Random, TINY, members, run};
use super::system::Refusing;
use crate::collectives::board::{Board, Sight};
use crate::collectives::call::{Call, Member};
use crate::collectives::plan::Tuning;
use crate::collectives::{Kind, Op, Segments};
use crate::memory::{LAPS_BYTES, LoanMut, Segment};
use crate::shm::NamedSegments;

thread_local! {
    static READ_COUNT: Cell<usize> = const { Cell::new(0) };
}

/// Refuses no read, and counts those of each test's thread.
static COUNTING: Refusing = Refusing(|_| {
    READ_COUNT.set(READ_COUNT.get() + 1);
    false
});

fn boards(system: &'static dyn Segments, members: &[Member]) -> Vec<Board> {
    segment_and_boards(system, members, LAPS_BYTES[0]).1
}

fn segment_and_boards(system: &'static dyn Segments, members: &[Member], lap_bytes: usize) -> (Segment, Vec<Board>) {
    let len = Board::segment_bytes(&members[0], lap_bytes);
    let (segment, name, _keeps_name) = system.create(len).unwrap();
    let open = |member| Board::new(system, system.open(name, &[len]).unwrap(), member, |_| true);
    (segment, members.iter().map(open).collect())
}

fn on_board(members: &[Member], call_of: impl FnMut(&Member) -> Call) -> Vec<Call> {
    on_boards(&mut boards(&NamedSegments, members), members, call_of)
}

fn on_boards(boards: &mut [Board], members: &[Member], call_of: impl FnMut(&Member) -> Call) -> Vec<Call> {
    let mut calls: Vec<_> = members.iter().map(call_of).collect();
    while !end_round(boards, members, &mut calls) {}
    calls
}

/// All ranks post, and then all take what is there. Says whether their results are whole.
fn end_round(boards: &mut [Board], members: &[Member], calls: &mut [Call]) -> bool {
    for (rank, member) in members.iter().enumerate() {
        assert!(rank == 0 || boards[0].look() == Sight::Incomplete);
        boards[rank].post(&calls[rank], member);
    }
    let take = |((board, call), member): ((&mut Board, &mut Call), _)| match board.look() {
        Sight::Complete => call.conclude(board, member).map(|()| true).unwrap(),
        Sight::Pieces => board.take_pieces(call, member).unwrap(),
        sight => panic!("{sight:?}"),
    };
    let verdicts: Vec<_> = boards.iter_mut().zip(calls).zip(members).map(take).collect();
    assert_eq!(verdicts, vec![verdicts[0]; members.len()]);
    verdicts[0]
}

/// Compares what `result_of` makes of each rank's call, in groups of many sizes and with every root.
fn compare<T: PartialEq + std::fmt::Debug>(
    call_of: impl Fn(&Member, usize) -> Call,
    result_of: impl Fn(Call, &Member) -> T,
) {
    for (size, crowded) in (2..=19).chain([32]).flat_map(|size| [(size, false), (size, true)]) {
        let members = members(&vec![0; size], crowded, &Tuning::DEFAULT);
        for root in [0, size / 2, size - 1] {
            let results = |calls: Vec<Call>| {
                calls.into_iter().zip(&members).map(|(call, me)| result_of(call, me)).collect::<Vec<_>>()
            };
            let (planned, posted) =
                (run(&members, 1, |me| call_of(me, root)), on_board(&members, |me| call_of(me, root)));
            assert_eq!(results(posted), results(planned), "{size} ranks, root {root}");
        }
    }
}

/// Of mixed magnitudes, so that any other brackets would round otherwise.
fn floats(rank: usize, len: usize) -> Vec<f32> {
    let mut random = Random(rank as u64);
    (0..len).map(|_| (random.next() as i32) as f32 / (1 << random.below(8)) as f32).collect()
}

#[test]
fn long_sums_over_the_stage_have_the_same_bits() {
    const TUNING: Tuning = Tuning { share_bytes: 128, ring_block_bytes: 50, ..TINY };
    for (size, len) in [3, 4, 7, 32].into_iter().flat_map(|size| (64..900).step_by(13).map(move |len| (size, len))) {
        let members = members(&vec![0; size], false, &TUNING);
        let call_of = |me: &Member| me.reduction(Kind::AllReduce, 0, floats(me.rank, len), Op::Sum.into()).unwrap();
        let bits = |calls: Vec<Call>| Vec::from_iter(calls.into_iter().map(|call| call.into_vector::<u32>(1)));
        assert_eq!(bits(on_board(&members, call_of)), bits(run(&members, 1, call_of)), "{size} ranks, {len} elements");
    }
}

#[test]
fn sums_of_floats_have_the_same_bits() {
    let operand = |rank: usize| floats(rank, 40);
    for kind in [Kind::AllReduce, Kind::ReduceScatter, Kind::Reduce, Kind::Scan, Kind::ExclusiveScan] {
        let call_of = |me: &Member, root| {
            me.reduction(kind, if kind == Kind::Reduce { root } else { 0 }, operand(me.rank), Op::Sum.into()).unwrap()
        };
        compare(call_of, |call, me| {
            let has_result = match kind {
                Kind::Reduce => me.rank == call.root(),
                _ => (kind, me.rank) != (Kind::ExclusiveScan, 0),
            };
            has_result.then(|| call.into_vector::<f32>(1).into_iter().map(f32::to_bits).collect::<Vec<_>>())
        });
    }
}

#[test]
fn parts_of_any_lengths_reach_the_same_ranks() {
    let part = |from: usize, to: usize| vec![(from * 32 + to) as u8; (from + 2 * to) % 5 * 9];
    let parts = |me: &Member| (0..me.size()).map(|to| part(me.rank, to)).collect::<Vec<_>>();
    compare(|me, _| me.all_gather(Kind::AllGather, part(me.rank, 1).into()), |call, me| call.into_parts(me.rank));
    compare(|me, _| me.all_to_all(parts(me)).unwrap(), |call, me| call.into_parts(me.rank));
    compare(|me, root| me.scatter(root, parts(me)).unwrap(), |call, me| call.into_part(me.rank, me.size()));
    compare(
        |me, root| me.gather(root, part(me.rank, root).into()).unwrap(),
        |call, me| (me.rank == call.root()).then(|| call.into_parts(me.rank)),
    );
    compare(
        |me, root| me.broadcast(root, vec![me.rank as u32; me.rank % 7]).unwrap(),
        |call, _| call.into_vector::<u32>(1),
    );
}

#[test]
fn long_broadcasts_and_all_gathers_go_over_the_stage() {
    let data = |rank: usize, len: usize| (0..len).map(|at| (at * 31 + rank) as u16).collect::<Vec<_>>();
    for (size, len) in [3, 4, 7, 32].into_iter().flat_map(|size| (9..140).map(move |len| (size, len))) {
        let members = members(&vec![0; size], false, &TINY);
        let calls =
            on_board(&members, |me| me.broadcast(2, data(me.rank, if me.rank == 2 { len } else { 50 })).unwrap());
        calls.into_iter().for_each(|call| assert_eq!(call.into_vector::<u16>(1), data(2, len)));

        let part = |rank: usize| bytemuck::cast_slice::<_, u8>(&data(rank, len * (rank % 3) / 2)).to_vec();
        for (rank, call) in
            on_board(&members, |me| me.all_gather(Kind::AllGather, part(me.rank).into())).into_iter().enumerate()
        {
            assert_eq!(call.into_parts(rank), Vec::from_iter((0..size).map(part)));
        }
    }
}

#[test]
fn long_all_to_alls_go_over_the_stage_beside_short_ones() {
    const TUNING: Tuning = Tuning { short_bytes: 160, share_bytes: 64, ..TINY };
    for (size, seed) in [3, 4, 7, 32].into_iter().flat_map(|size| (0..40).map(move |seed| (size, seed))) {
        let part = |from: usize, to: usize| {
            let longest = [0, 3, 40, 128][(from + seed) % 4];
            let len = Random((seed * 1024 + from * 32 + to) as u64).below(longest + 1);
            Vec::from_iter((0..len).map(|at| (at * 7 + from * 32 + to) as u8))
        };
        let call_of = |me: &Member| me.all_to_all((0..size).map(|to| part(me.rank, to)).collect()).unwrap();
        for (rank, call) in on_board(&members(&vec![0; size], false, &TUNING), call_of).into_iter().enumerate() {
            assert_eq!(call.into_parts(rank), Vec::from_iter((0..size).map(|from| part(from, rank))), "seed {seed}");
        }
    }
}

/// A share has sixteen cache lines.
const LINES: Tuning = Tuning { short_bytes: 40, share_bytes: 1024, ring_block_bytes: 4096, ..TINY };

/// Makes one call of one of the four kinds that use the stage, with about `len` bytes for each rank, and checks it.
fn staged_call(boards: &mut [Board], members: &[Member], kind: usize, len: usize) {
    let size = members.len();
    let part =
        |from: usize, to: usize| Vec::from_iter((0..len + from).map(|at| (at * 6 + from * 32 + to * 2) as u8 | 1));
    let call_of = |me: &Member| match kind {
        0 => me.broadcast(len % size, part(me.rank, 0)).unwrap(),
        1 => me.all_gather(Kind::AllGather, part(me.rank, 0).into()),
        2 => me.all_to_all((0..size).map(|to| part(me.rank, to)).collect()).unwrap(),
        _ => me.reduction(Kind::AllReduce, 0, part(0, me.rank).repeat(size), Op::Max.into()).unwrap(),
    };
    let greater = |a: Vec<u8>, b: Vec<u8>| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect();
    for (rank, call) in on_boards(boards, members, call_of).into_iter().enumerate() {
        match kind {
            0 => assert_eq!(call.into_vector::<u8>(1), part(len % size, 0)),
            1 => assert_eq!(call.into_parts(rank), Vec::from_iter((0..size).map(|from| part(from, 0)))),
            2 => assert_eq!(call.into_parts(rank), Vec::from_iter((0..size).map(|from| part(from, rank)))),
            _ => assert_eq!(
                call.into_vector::<u8>(1),
                (0..size).map(|to| part(0, to)).reduce(greater).unwrap().repeat(size)
            ),
        }
    }
}

#[test]
fn pieces_of_any_length_are_found_on_every_lap_of_the_stage() {
    for (size, crowded) in [(2, false), (3, false), (5, false), (2, true), (5, true), (9, true)] {
        let (members, mut random) = (members(&vec![0; size], crowded, &LINES), Random(size as u64));
        let mut boards = boards(&NamedSegments, &members);
        for _ in 0..600 / size {
            let longest = [100, 400, 2500, 20_000 / size][random.below(4)];
            staged_call(&mut boards, &members, random.below(4), 60 + random.below(longest));
        }
    }
}

const SMALL_CACHE: Tuning = Tuning { cache_bytes: 16 << 10, ..LINES };

#[test]
fn results_on_either_side_of_the_cache_s_size_are_whole() {
    // The longest parts that the cache keeps: of a broadcast, an all-gather and an all-to-all.
    for (size, crowded, edges) in
        [(2, false, [8192, 4096, 4096]), (5, false, [8192, 1638, 1024]), (5, true, [3276, 655, 409])]
    {
        let members = members(&vec![0; size], crowded, &SMALL_CACHE);
        let mut boards = boards(&NamedSegments, &members);
        for (kind, len) in (0..3).flat_map(|kind| (400..9000).step_by(311).map(move |len| (kind, len))) {
            staged_call(&mut boards, &members, kind, len);
            let receiver = &boards[(len + 1) % size];
            assert_eq!(receiver.outruns_cache, len > edges[kind], "{size} ranks, kind {kind}, {len} bytes");
        }
    }
}

#[test]
fn one_long_part_among_empty_ones_stays_in_the_cache() {
    let members = members(&[0; 5], true, &SMALL_CACHE);
    let mut boards = boards(&NamedSegments, &members);
    for (len, outruns_cache) in [(4 * 409, false), (4 * 409 + 1, true)] {
        let parts =
            |me: &Member| Vec::from_iter((0..5).map(|to| vec![7u8; if to == (me.rank + 1) % 5 { len } else { 0 }]));
        on_boards(&mut boards, &members, |me| me.all_to_all(parts(me)).unwrap());
        assert!(boards.iter().all(|board| board.outruns_cache == outruns_cache), "{len} bytes");
    }
}

#[test]
fn ranks_that_share_cores_take_fewer_rounds() {
    for (size, crowded, rounds) in [(4, false, 8), (4, true, 2), (8, true, 4), (16, true, 8)] {
        let members = members(&vec![0; size], crowded, &LINES);
        let mut boards = boards(&NamedSegments, &members);
        let mut calls = Vec::from_iter(members.iter().map(|me| me.all_gather(Kind::AllGather, vec![1u8; 8192].into())));
        let taken = (1..100).find(|_| end_round(&mut boards, &members, &mut calls));
        assert_eq!(taken, Some(rounds), "{size} ranks");
    }
}

#[test]
fn short_pieces_go_through_most_of_the_stage_on_either_length_of_it() {
    let members = members(&[0; 2], false, &LINES);
    for (kind, lap_bytes) in (0..4).flat_map(|kind| LAPS_BYTES.map(|lap_bytes| (kind, lap_bytes))) {
        let (segment, mut boards) = segment_and_boards(&NamedSegments, &members, lap_bytes);
        let len = segment.len();
        (0..600).for_each(|_| staged_call(&mut boards, &members, kind, 120));
        // SAFETY: it is mapped, and no call is under way.
        let used =
            unsafe { std::slice::from_raw_parts(segment.start().as_ptr(), len) }.iter().filter(|&&byte| byte != 0);
        assert!(used.count() > len * 3 / 4, "kind {kind}");
    }
}

#[test]
fn a_part_that_comes_over_the_stage_into_its_room_is_given_as_an_empty_one() {
    const TUNING: Tuning = Tuning { short_bytes: 32, share_bytes: 64, ..TINY };
    // Rank 0's own parts are short enough for bundles, and so lie in the slots at which the others' arrive.
    let (members, mut room) = (members(&[0; 7], false, &TUNING), [0u8; 100]);
    let calls = on_board(&members, |me| {
        let mut call = me.all_to_all(vec![vec![me.rank as u8; if me.rank == 0 { 5 } else { 100 }]; 7]).unwrap();
        if me.rank == 0 {
            // SAFETY: the room is left alone until the call has been dropped.
            me.add_room(&mut call, 3, unsafe { LoanMut::new((&mut room[..]).into()) });
        }
        call
    });
    let parts = calls.into_iter().next().unwrap().into_parts(0);
    assert_eq!(Vec::from_iter(parts.iter().map(|part| part.len())), [5, 100, 100, 0, 100, 100, 100]);
    assert_eq!(room, [3; 100]);
}

/// Parts are read in pieces of 256 bytes between two ranks, of 160 among three, and of 16 among 32.
const READS: Tuning = Tuning { short_bytes: 600, share_bytes: 16, shortest_read_bytes: 150, ..TINY };

fn long_part(seed: usize, from: usize, to: usize, longest: usize) -> Vec<u8> {
    let len = Random((seed * 1024 + from * 32 + to) as u64).below(longest + 1);
    Vec::from_iter((0..len).map(|at| (at * 7 + from * 32 + to + seed) as u8))
}

#[test]
fn parts_are_read_where_they_lie_beside_short_and_staged_ones_and_through_a_trial() {
    // A rank has long parts in a third of the rounds. Fourteen are enough for a trial, which is slow in a large group.
    for (size, third) in [(2, 14), (3, 14), (7, 14), (32, 8)] {
        let members = members(&vec![0; size], false, &READS);
        let mut boards = boards(&COUNTING, &members);
        for seed in 0..3 * third {
            let part = |from: usize, to: usize| match (from + seed / third) % 3 {
                0 => [vec![9; 601], long_part(seed, from, to, 500)].concat(),
                kind => long_part(seed, from, to, [3, 128][kind - 1]),
            };
            let before = READ_COUNT.get();
            let to_each = |me: &Member| me.all_to_all((0..size).map(|to| part(me.rank, to)).collect()).unwrap();
            for (rank, call) in on_boards(&mut boards, &members, to_each).into_iter().enumerate() {
                assert_eq!(
                    call.into_parts(rank),
                    Vec::from_iter((0..size).map(|from| part(from, rank))),
                    "seed {seed}"
                );
            }
            assert!(seed > 0 || READ_COUNT.get() > before);
            let to_all = |me: &Member| me.all_gather(Kind::AllGather, part(me.rank, 0).into());
            for (rank, call) in on_boards(&mut boards, &members, to_all).into_iter().enumerate() {
                assert_eq!(call.into_parts(rank), Vec::from_iter((0..size).map(|from| part(from, 0))), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_part_that_several_ranks_want_starts_on_the_stage() {
    const TUNING: Tuning = Tuning { sharing_ranks: Tuning::DEFAULT.sharing_ranks, ..READS };
    let to_all: fn(&Member) -> Call = |me| me.all_gather(Kind::AllGather, vec![1u8; 700].into());
    let to_each: fn(&Member) -> Call = |me| me.all_to_all(vec![vec![1u8; 700]; me.size()]).unwrap();
    for (size, call_of, is_read) in [(2, to_all, true), (3, to_all, false), (3, to_each, true)] {
        let members = members(&vec![0; size], false, &TUNING);
        on_boards(&mut boards(&COUNTING, &members), &members, call_of);
        assert_eq!(READ_COUNT.take() > 0, is_read, "{size} ranks");
    }
}

#[test]
fn an_all_to_all_that_outruns_the_cache_starts_on_the_stage() {
    // Each of four ranks gives three parts and gets three.
    const TUNING: Tuning = Tuning { cache_bytes: 4 * 6 * 700, ..READS };
    for (crowded, len, is_read) in [(true, 700, true), (true, 701, false), (false, 1400, true), (false, 1401, false)] {
        let members = members(&[0; 4], crowded, &TUNING);
        on_boards(&mut boards(&COUNTING, &members), &members, |me| me.all_to_all(vec![vec![1u8; len]; 4]).unwrap());
        assert_eq!(READ_COUNT.take() > 0, is_read, "{len} bytes");
    }
}

#[test]
fn ranks_follow_the_way_of_rank_0_unless_its_parts_are_short() {
    const STARTS_STAGED: Tuning = Tuning { sharing_ranks: 1, ..READS };
    for (leaders_len, is_followed) in [(700, true), (100, false)] {
        let mut members = members(&[0; 3], false, &READS);
        members[0].tuning = &STARTS_STAGED;
        let mut boards = boards(&COUNTING, &members);
        let reads = [(); 2].map(|()| {
            let len = |me: &Member| if me.rank == 0 { leaders_len } else { 700 };
            on_boards(&mut boards, &members, |me| me.all_gather(Kind::AllGather, vec![1u8; len(me)].into()));
            READ_COUNT.take() > 0
        });
        assert_eq!(reads, [true, !is_followed]);
    }
}

#[test]
fn where_all_post_addresses_each_reads_at_its_own_pace_unless_one_is_refused() {
    // Of rank 1's part, only the last piece has 41 bytes.
    static REFUSING_LATE: Refusing = Refusing(|len| len == 41);
    let members = members(&[0; 3], false, &READS);
    let part = |rank: usize| Vec::from_iter((0..[700, 841, 650][rank]).map(|at| (at + rank) as u8));
    for (system, expected_laps) in [(&NamedSegments as &dyn Segments, 2..3), (&REFUSING_LATE, 3..100)] {
        let mut boards = boards(system, &members);
        let mut calls = Vec::from_iter(members.iter().map(|me| me.all_gather(Kind::AllGather, part(me.rank).into())));
        (0..3).for_each(|rank| boards[rank].post(&calls[rank], &members[rank]));
        // In a lap, each rank in turn goes as far as it can.
        let (mut is_whole, mut laps) = ([false; 3], 0);
        while is_whole.contains(&false) && laps < 100 {
            laps += 1;
            for (rank, (board, call)) in boards.iter_mut().zip(&mut calls).enumerate() {
                while !is_whole[rank] && board.look() == Sight::Pieces {
                    is_whole[rank] = board.take_pieces(call, &members[rank]).unwrap();
                    if !is_whole[rank] {
                        board.go_on(call, &members[rank]);
                    }
                }
            }
        }
        assert!(expected_laps.contains(&laps), "{laps}");
        assert!(calls.into_iter().enumerate().all(|(rank, call)| call.into_parts(rank) == [0, 1, 2].map(part)));
    }
}

#[test]
fn a_read_that_is_refused_halfway_begins_the_call_anew_with_the_same_rooms() {
    let (members, mut room) = (members(&[0; 3], false, &READS), [0u8; 700]);
    let part = |rank: usize| Vec::from_iter((0..[20, 700, 601][rank]).map(|at| (at + rank) as u8));
    // The fourth piece of rank 2's part.
    let calls = on_boards(&mut boards(&Refusing(|len| len == 601 - 480), &members), &members, |me| {
        let mut call = me.all_gather(Kind::AllGather, part(me.rank).into());
        if me.rank == 0 {
            // SAFETY: the room is left alone until the call has been dropped.
            me.add_room(&mut call, 1, unsafe { LoanMut::new((&mut room[..]).into()) });
        }
        call
    });
    let results = Vec::from_iter(calls.into_iter().enumerate().map(|(rank, call)| call.into_parts(rank)));
    assert_eq!(results, [[part(0), vec![], part(2)], [0, 1, 2].map(part), [0, 1, 2].map(part)]);
    assert_eq!(room[..], part(1));
}

#[test]
fn nothing_is_taken_from_a_call_that_has_been_dropped() {
    let members = members(&[0; 2], false, &READS);
    // The part outlives its call, so only the proof can tell.
    let (mut boards, part) = (boards(&NamedSegments, &members), bytes::Bytes::from(vec![1; 700]));
    let [mut kept, dropped] = [0, 1].map(|rank| members[rank].all_gather(Kind::AllGather, part.clone().into()));
    boards[0].post(&kept, &members[0]);
    boards[1].post(&dropped, &members[1]);
    drop(dropped);
    assert!(boards[0].look() == Sight::Pieces && !boards[0].take_pieces(&mut kept, &members[0]).unwrap());
    assert!(kept.parts.unwrap().arriving(1, 700).unwrap().as_slice().is_empty());
}
