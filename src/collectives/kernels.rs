//! The loops of the built-in reductions.
//!
//! Every operator gives the same bits for either order of its operands, so two ranks that swap their vectors end up
//! with equal ones. For floats that takes care: processors pass on the first operand's NaN, and call both zeros equal.

use super::Op;
use crate::memory::ElementType;

/// Combines `incoming` into `accumulator`, element by element. Both are equally long, and neither need be aligned.
pub(crate) type Kernel = fn(accumulator: &mut [u8], incoming: &[u8]);

#[inline(always)]
fn zip_with<const N: usize>(accumulator: &mut [u8], incoming: &[u8], op: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    for (ours, theirs) in accumulator.as_chunks_mut().0.iter_mut().zip(incoming.as_chunks().0) {
        *ours = op(*ours, *theirs);
    }
}

/// Runs the loop with the widest vectors that this processor has. Elsewhere than on x86-64, the baseline has them.
#[inline(always)]
fn vectorised<const N: usize>(accumulator: &mut [u8], incoming: &[u8], op: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    if accumulator.len() <= 2 * N {
        // Spares the commonest reductions, of a number or two, the set-up of the unrolled loop.
        return zip_with(accumulator, incoming, op);
    }
    #[cfg(target_arch = "x86_64")]
    if accumulator.len() >= 128 && std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn avx2<const N: usize>(accumulator: &mut [u8], incoming: &[u8], op: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
            zip_with(accumulator, incoming, op);
        }
        // SAFETY: the processor has AVX2, as was just checked, and the function needs nothing else.
        return unsafe { avx2(accumulator, incoming, op) };
    }
    zip_with(accumulator, incoming, op);
}

macro_rules! kernel {
    ($type:ty, $op:expr) => {
        Some(|accumulator, incoming| {
            vectorised(accumulator, incoming, |a, b| {
                let op: fn($type, $type) -> $type = $op;
                op(<$type>::from_ne_bytes(a), <$type>::from_ne_bytes(b)).to_ne_bytes()
            })
        })
    };
}

macro_rules! integer {
    ($type:ty, $op:expr) => {
        match $op {
            Op::Sum | Op::Average => kernel!($type, |a, b| a.wrapping_add(b)),
            Op::Product => kernel!($type, |a, b| a.wrapping_mul(b)),
            Op::Min => kernel!($type, |a, b| a.min(b)),
            Op::Max => kernel!($type, |a, b| a.max(b)),
            Op::BitAnd => kernel!($type, |a, b| a & b),
            Op::BitOr => kernel!($type, |a, b| a | b),
            Op::BitXor => kernel!($type, |a, b| a ^ b),
        }
    };
}

macro_rules! float {
    ($type:ty, $op:expr) => {{
        #[inline(always)]
        fn one_nan(value: $type) -> $type {
            if value.is_nan() { <$type>::NAN } else { value }
        }
        // Each pick yields its second operand on a tie, so for two zeros the picks differ, in the sign alone.
        #[inline(always)]
        fn least(a: $type, b: $type) -> $type {
            let pick = |a: $type, b: $type| if a < b { a } else { b }.to_bits();
            if a.is_nan() | b.is_nan() { <$type>::NAN } else { <$type>::from_bits(pick(a, b) | pick(b, a)) }
        }
        #[inline(always)]
        fn greatest(a: $type, b: $type) -> $type {
            let pick = |a: $type, b: $type| if a > b { a } else { b }.to_bits();
            if a.is_nan() | b.is_nan() { <$type>::NAN } else { <$type>::from_bits(pick(a, b) & pick(b, a)) }
        }
        match $op {
            Op::Sum | Op::Average => kernel!($type, |a, b| one_nan(a + b)),
            Op::Product => kernel!($type, |a, b| one_nan(a * b)),
            Op::Min => kernel!($type, least),
            Op::Max => kernel!($type, greatest),
            Op::BitAnd | Op::BitOr | Op::BitXor => None,
        }
    }};
}

#[cfg(feature = "half")]
macro_rules! narrow_float {
    ($type:ty, $op:expr) => {
        match $op {
            Op::Sum | Op::Average => Some(|ours, theirs| widened::<$type>(ours, theirs, Op::Sum)),
            Op::Product => Some(|ours, theirs| widened::<$type>(ours, theirs, Op::Product)),
            Op::Min => Some(|ours, theirs| widened::<$type>(ours, theirs, Op::Min)),
            Op::Max => Some(|ours, theirs| widened::<$type>(ours, theirs, Op::Max)),
            Op::BitAnd | Op::BitOr | Op::BitXor => None,
        }
    };
}

/// Goes through `f32` a block at a time, since `half` converts slices with vector instructions, but not single values.
#[cfg(feature = "half")]
fn widened<T: bytemuck::Pod>(accumulator: &mut [u8], incoming: &[u8], op: Op)
where
    [T]: half::slice::HalfFloatSliceExt,
{
    use bytemuck::{cast_slice, cast_slice_mut};
    use half::slice::HalfFloatSliceExt;

    const BLOCK: usize = 256;
    let Some(wide_kernel) = kernel(ElementType::F32, op) else { return };
    let (mut narrow, mut wide) = ([T::zeroed(); BLOCK], [[0f32; BLOCK]; 2]);
    for (ours, theirs) in accumulator.chunks_mut(2 * BLOCK).zip(incoming.chunks(2 * BLOCK)) {
        let narrow = &mut narrow[..ours.len() / 2];
        let [left, right] = wide.each_mut().map(|block| &mut block[..narrow.len()]);
        for (bytes, block) in [(&*ours, &mut *left), (theirs, &mut *right)] {
            cast_slice_mut(narrow).copy_from_slice(bytes);
            narrow.convert_to_f32_slice(block);
        }
        wide_kernel(cast_slice_mut(left), cast_slice(right));
        narrow.convert_from_f32_slice(left);
        ours.copy_from_slice(cast_slice(narrow));
    }
}

/// Expands to a `match` that hands each element type to the macro for its family.
macro_rules! by_type {
    ($element:expr, $integer:ident, $float:ident, $narrow_float:ident, $argument:expr) => {
        match $element {
            ElementType::U8 => $integer!(u8, $argument),
            ElementType::U16 => $integer!(u16, $argument),
            ElementType::U32 => $integer!(u32, $argument),
            ElementType::U64 => $integer!(u64, $argument),
            ElementType::U128 => $integer!(u128, $argument),
            ElementType::Usize => $integer!(usize, $argument),
            ElementType::I8 => $integer!(i8, $argument),
            ElementType::I16 => $integer!(i16, $argument),
            ElementType::I32 => $integer!(i32, $argument),
            ElementType::I64 => $integer!(i64, $argument),
            ElementType::I128 => $integer!(i128, $argument),
            ElementType::Isize => $integer!(isize, $argument),
            ElementType::F32 => $float!(f32, $argument),
            ElementType::F64 => $float!(f64, $argument),
            ElementType::Record => unreachable!("only numbers are reduced"),
            #[cfg(feature = "half")]
            ElementType::F16 => $narrow_float!(half::f16, $argument),
            #[cfg(feature = "half")]
            ElementType::Bf16 => $narrow_float!(half::bf16, $argument),
            #[cfg(not(feature = "half"))]
            ElementType::F16 | ElementType::Bf16 => unreachable!("no element has this type without the feature `half`"),
        }
    };
}

/// The loop for `op` on `element`s, or `None` for a bitwise operator on floats. `Average` sums; see [`divide`].
#[inline]
pub(crate) fn kernel(element: ElementType, op: Op) -> Option<Kernel> {
    by_type!(element, integer, float, narrow_float, op)
}

/// Turns sums of `count` operands into their averages. Integers round toward zero.
pub(crate) fn divide(element: ElementType, sums: &mut [u8], count: usize) {
    macro_rules! each {
        ($type:ty, $quotient:expr) => {
            for sum in sums.as_chunks_mut().0 {
                let quotient: fn($type, usize) -> $type = $quotient;
                *sum = quotient(<$type>::from_ne_bytes(*sum), count).to_ne_bytes();
            }
        };
    }
    macro_rules! integer {
        ($type:ty, $unused:expr) => {
            // A count that the type cannot hold exceeds any sum, except that 128 goes into -128.
            each!($type, |sum, count| match <$type>::try_from(count) {
                Ok(count) => sum / count,
                Err(_) => (sum as i128 / count as i128) as $type,
            })
        };
    }
    macro_rules! float {
        ($type:ty, $unused:expr) => {
            each!($type, |sum, count| sum / count as $type)
        };
    }
    #[cfg(feature = "half")]
    macro_rules! narrow_float {
        ($type:ty, $unused:expr) => {
            each!($type, |sum, count| <$type>::from_f32(sum.to_f32() / count as f32))
        };
    }
    by_type!(element, integer, float, narrow_float, ())
}
