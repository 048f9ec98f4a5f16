//! The pool, with its borrowers in the same process.

use bytes::Bytes;

use super::*;

const LEN: usize = 1 << 20;

/// The other end's view of `bytes`.
fn view(lender: &Lender, bytes: &[u8]) -> Bytes {
    let region = lender.region_of(bytes).unwrap();
    let (_, place) = lender.lend(&region, bytes).unwrap();
    Arc::new(Borrowed::open(region.descriptor()).unwrap()).view(place, bytes.len()).unwrap()
}

/// Lends a buffer full of `fill`, and returns where it was and the borrower's view.
fn lend(pool: &Pool, lender: &Lender, fill: u8) -> (*const u8, Bytes) {
    let mut buffer = pool.alloc(LEN).unwrap();
    buffer.fill(fill);
    (buffer.as_ptr(), view(lender, &buffer.freeze()))
}

#[test]
fn a_lent_block_is_reused_only_after_its_view_is_dropped() {
    let pool = Pool::default();
    let borrower = Lender::new(&pool);
    let (start, view) = lend(&pool, &borrower, 1);
    let others: Vec<_> = (0..5).map(|_| pool.alloc(LEN).unwrap()).collect();
    assert!(others.iter().all(|other| other.as_ptr() != start));
    drop(view);
    assert_eq!(pool.alloc(LEN).unwrap().as_ptr(), start);
}

#[test]
fn a_view_outlives_its_connection_and_the_pool_lets_go_of_the_region() {
    let pool = Pool::default();
    let borrower = Lender::new(&pool);
    let (_, view) = lend(&pool, &borrower, 7);
    pool.trim();
    assert!(pool.bytes() > 0);
    let lent_from = pool.shelves()[0].region.id();
    drop(borrower);
    pool.alloc(LEN).unwrap().fill(8);
    pool.trim();
    assert!(pool.shelves().iter().all(|shelf| shelf.region.id() != lent_from));
    assert!(view.iter().all(|&byte| byte == 7));
}

#[test]
fn an_idle_pool_keeps_little() {
    let pool = Pool::default();
    let buffers: Vec<_> = (0..200).map(|_| pool.alloc(LEN).unwrap()).collect();
    assert!(pool.shelves().len() < 10);
    pool.trim();
    assert!(pool.bytes() >= 200 * LEN);
    drop(buffers);
    pool.trim();
    assert!(pool.bytes() <= KEPT_BYTES);
}

#[test]
fn most_descriptors_are_left_to_others() {
    const LIMIT: u64 = 64;
    // The limit holds for a whole process, so the test runs itself again in one of its own.
    if rustix::process::getrlimit(rustix::process::Resource::Nofile).current != Some(LIMIT) {
        let script = format!("ulimit -n {LIMIT} && exec \"$0\" most_descriptors_are_left_to_others");
        let run = std::process::Command::new("sh").args(["-c", &script]).arg(std::env::current_exe().unwrap()).output();
        let report = String::from_utf8(run.unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let pools = [Pool::default(), Pool::default()];
    let sizes = (12..22).flat_map(|power| [4, 5, 6, 7].map(|quarters| quarters << (power - 2)));
    let buffers: Vec<_> = sizes.flat_map(|len| pools.each_ref().map(|pool| pool.alloc(len).unwrap())).collect();
    assert_eq!(Region::count(), LIMIT / DESCRIPTOR_SHARE);
    drop(buffers);
    assert!(pools[0].lease(8 * LEN).is_some(), "unused regions make way for a new size");
}

#[test]
fn a_view_that_leaves_its_region_is_refused() {
    let lease = Pool::default().lease(LEN).unwrap();
    let borrowed = Arc::new(Borrowed::open(lease.region().descriptor()).unwrap());
    for (flag, offset, len) in [(0, 0, usize::MAX), (0, usize::MAX, 2), (0, 2 * LEN, 1), (MAX_LOANS, 0, 1)] {
        assert!(borrowed.view(Place { flag, offset }, len).is_none());
    }
}

#[test]
fn buffers_have_the_length_asked_for_or_are_refused() {
    let pool = Pool::default();
    for len in [0, 1, 4095, 4096, 4097, 1_000_001] {
        let buffer = pool.alloc(len).unwrap();
        assert_eq!((buffer.len(), buffer.as_ptr().addr() % 64), (len, 0));
    }
    for len in [usize::MAX, usize::MAX / 2, usize::MAX / 4] {
        assert_eq!(pool.alloc(len).unwrap_err().kind(), ErrorKind::TooLarge);
    }
}

#[test]
fn a_block_comes_back_only_from_the_last_of_its_borrowers() {
    let pool = Pool::default();
    let (lenders, frozen) = ([(); 3].map(|()| Lender::new(&pool)), pool.alloc(2 * LEN).unwrap().freeze());
    let (start, mut views) = (frozen.as_ptr(), Vec::from_iter(lenders.iter().map(|lender| view(lender, &frozen[7..]))));
    drop(frozen);
    while let Some(view) = views.pop() {
        assert!([(); 4].map(|()| pool.alloc(2 * LEN).unwrap()).iter().all(|other| other.as_ptr() != start));
        drop(view);
    }
    assert_eq!(pool.alloc(2 * LEN).unwrap().as_ptr(), start);
}

#[test]
fn only_frozen_buffers_of_the_same_pool_are_lent() {
    let (pool, other) = (Pool::default(), Pool::default());
    let (lender, buffer) = (Lender::new(&pool), pool.alloc(LEN).unwrap());
    assert!(lender.region_of(&buffer).is_none() && lender.region_of(&other.alloc(LEN).unwrap().freeze()).is_none());
    let start = buffer.as_ptr();
    assert!(lender.region_of(&buffer.freeze()).is_some());
    let again = pool.alloc(LEN).unwrap();
    assert!(again.as_ptr() == start && lender.region_of(&again).is_none());
}

#[test]
fn a_frozen_buffer_can_be_lent_without_end_but_not_to_more_at_once_than_there_are_flags() {
    let pool = Pool::default();
    let (lender, frozen) = (Lender::new(&pool), pool.alloc(LEN).unwrap().freeze());
    let region = lender.region_of(&frozen).unwrap();
    let loans: Vec<_> = std::iter::from_fn(|| lender.lend(&region, &frozen)).collect();
    assert_eq!(loans.len(), MAX_LOANS);
    region.recall(loans[9].0);
    assert_eq!(lender.lend(&region, &frozen).unwrap().1.flag, loans[9].1.flag);
    region.recall(loans[9].0);
    assert!(lender.lend(&region, &frozen).is_none(), "a loan that is over has ended its successor");
}

#[test]
fn what_lost_borrowers_hold_is_retired_while_others_go_on() {
    let pool = Pool::default();
    let staying = Lender::new(&pool);
    let mut latest = lend(&pool, &staying, 0).1;
    for round in 1..100 {
        let lost = Lender::new(&pool);
        let held = lend(&pool, &lost, round).1;
        drop(lost);
        assert!(latest.iter().all(|&byte| byte == round - 1));
        latest = lend(&pool, &staying, round).1;
        assert!(held.iter().all(|&byte| byte == round) && pool.bytes() <= 6 * LEN, "{}", pool.bytes());
    }
}

#[test]
fn a_limit_holds_for_all_sizes_together_and_unused_regions_make_way() {
    let pool = Pool::new(Some(8 * LEN));
    for len in [LEN, 1000, 8192, 3 * LEN, 8 * LEN] {
        let all: Vec<_> = std::iter::from_fn(|| pool.alloc(len).ok()).collect();
        assert!((5 * LEN..=8 * LEN).contains(&(all.len() * len)), "{len}: {}", all.len());
        let error = pool.alloc(len).unwrap_err();
        assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains("TAGWIRE_POOL_LIMIT"), "{error}");
    }
    let _small = pool.alloc(SMALLEST_BYTES).unwrap();
    assert!(pool.lease(6 * LEN).is_some(), "one small buffer has taken the room of a large one");
}

#[test]
fn long_lived_buffers_and_borrowers_that_come_and_go_waste_little() {
    for limit in [None, Some(LEN)] {
        let (pool, mut kept) = (Pool::new(limit), Vec::new());
        for _ in 0..100 {
            kept.push(pool.alloc(SMALLEST_BYTES).unwrap().freeze());
            let lender = Lender::new(&pool);
            let view = view(&lender, kept.last().unwrap());
            drop(lender);
            pool.lease(SMALLEST_BYTES).unwrap();
            drop(view);
        }
        assert!(pool.bytes() <= 2 * REGION_BYTES.0, "{}", pool.bytes());
    }
}

#[test]
fn one_buffer_of_each_of_many_sizes_leaves_most_of_the_limit() {
    let pool = Pool::new(Some(16 * LEN));
    let _small: Vec<_> = (1..=16).map(|pages| pool.lease(pages * SMALLEST_BYTES).unwrap()).collect();
    assert!(pool.lease(14 * LEN).is_some());
}

#[test]
fn a_block_is_warmed_only_between_its_return_and_its_reuse_and_keeps_its_bytes() {
    let pool = Pool::default();
    let (borrower, steps) = (Lender::new(&pool), |most| (0..most).take_while(|_| pool.warm()).count());
    let (start, view) = lend(&pool, &borrower, 5);
    assert_eq!(steps(1000), 0);
    drop(view);
    assert_eq!((steps(1000), steps(1000)), (64, 0));
    let buffer = pool.alloc(LEN).unwrap();
    assert!(buffer.as_ptr() == start && buffer.iter().all(|&byte| byte == 5));
    drop(buffer);

    drop(lend(&pool, &borrower, 6));
    assert_eq!(steps(3), 3);
    let _reused = pool.alloc(LEN).unwrap();
    assert_eq!(steps(1000), 0);
}
