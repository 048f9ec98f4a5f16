//! Copies bytes without a call where there are only a few.

use std::mem::MaybeUninit;

/// Both slices have the same length.
#[inline(always)]
pub fn copy(to: &mut [MaybeUninit<u8>], from: &[u8]) {
    match from.len() {
        0 => {}
        8..=16 => both_ends::<8>(to, from),
        17..=32 => both_ends::<16>(to, from),
        _ => _ = to.write_copy_of_slice(from),
    }
}

/// Copies the first and the last `N` bytes, which may overlap.
#[inline(always)]
fn both_ends<const N: usize>(to: &mut [MaybeUninit<u8>], from: &[u8]) {
    let last = from.len() - N;
    let (Some(&head), Some(&tail)) = (from.first_chunk::<N>(), from.last_chunk::<N>()) else {
        unreachable!("too short")
    };
    to[..N].write_copy_of_slice(&head);
    to[last..][..N].write_copy_of_slice(&tail);
}
