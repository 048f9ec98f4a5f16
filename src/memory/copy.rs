//! Copies for which `memcpy` is not the quickest: of a few bytes, and to memory that is in no cache. Also the hints that
//! go before a copy.

use std::mem::MaybeUninit;

/// Both slices have the same length.
#[inline(always)]
pub fn copy(to: &mut [MaybeUninit<u8>], from: &[u8]) {
    if (8..=16).contains(&from.len()) {
        both_ends::<8>(to, from);
    } else if (17..=32).contains(&from.len()) {
        both_ends::<16>(to, from);
    } else if !from.is_empty() {
        to.write_copy_of_slice(from);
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

/// About what a program can count on of the last cache. What it writes beyond that is better [streamed](stream).
pub const CACHE_BYTES: usize = 16 << 20;

/// Copies past the cache.
///
/// # Safety
/// `to` is valid for writing `from.len()` bytes, apart from `from`.
#[cfg(target_arch = "x86_64")]
pub unsafe fn stream(from: &[u8], to: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    let (head, rest) = from.split_at(to.align_offset(64).min(from.len()));
    let (lines, tail) = rest.as_chunks::<64>();
    // SAFETY: the three parts cover `from` exactly, and the lines' targets are aligned. The fence orders the streaming
    // stores before whatever publishes them.
    unsafe {
        let mut at = to.add(head.len()).cast::<__m128i>();
        for line in lines {
            for quarter in 0..4 {
                _mm_stream_si128(at.add(quarter), _mm_loadu_si128(line.as_ptr().cast::<__m128i>().add(quarter)));
            }
            at = at.add(4);
        }
        to.copy_from_nonoverlapping(head.as_ptr(), head.len());
        at.cast::<u8>().copy_from_nonoverlapping(tail.as_ptr(), tail.len());
        _mm_sfence();
    }
}

/// Copies past the cache.
///
/// # Safety
/// `to` is valid for writing `from.len()` bytes, apart from `from`.
#[cfg(not(target_arch = "x86_64"))]
pub unsafe fn stream(from: &[u8], to: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
}

/// So many cache lines are asked for ahead of their use, at most. A core cannot wait for many more at once.
pub const EARLY_LINES: usize = 20;
pub const EARLY_BYTES: usize = EARLY_LINES * 64;

/// A hint that `bytes`, whose first cache line has just been read, are about to be read in full.
#[inline(always)]
pub fn prefetch_rest(bytes: &[u8]) {
    let into_line = bytes.as_ptr().addr() % 64;
    for line in 1..(into_line + bytes.len()).div_ceil(64).min(EARLY_LINES) {
        let _address = bytes.as_ptr().wrapping_add(line * 64 - into_line);
        // SAFETY: a prefetch touches no memory and never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
        }
    }
}

/// A hint that `address` is about to be written.
#[inline(always)]
pub fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch touches no memory and never faults; processors without this one ignore it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    let _ = address;
}

#[cfg(test)]
mod tests {
    #[test]
    fn streaming_copies_exactly_its_bytes_at_any_alignment() {
        let from: Vec<u8> = (1..=255).cycle().take(400).collect();
        for (offset, len) in (0..70).flat_map(|offset| [0, 1, 63, 64, 65, 400].map(|len| (offset, len))) {
            let mut to = vec![0; 500];
            // SAFETY: the vector is long enough.
            unsafe { super::stream(&from[..len], to.as_mut_ptr().add(offset)) };
            assert_eq!(to, [&vec![0; offset], &from[..len], &vec![0; 500 - offset - len]].concat());
        }
    }
}
