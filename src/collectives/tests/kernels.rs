use proptest::prelude::*;

use super::seeded;
use crate::{
    Element,
    collectives::{
        Op,
        kernels::{divide, kernel},
    },
};

/// The kernel's result with `theirs` at an odd address, having checked that swapping the operands changes no bit.
fn combined<T: Element>(op: Op, ours: &[T], theirs: &[T]) -> Vec<T> {
    let apply = |ours: &[T], theirs: &[T]| {
        let (mut result, askew) = (ours.to_vec(), [&[0u8], bytemuck::cast_slice(theirs)].concat());
        kernel(T::TYPE, op).unwrap()(bytemuck::cast_slice_mut(&mut result), &askew[1..]);
        result
    };
    let (result, swapped) = (apply(ours, theirs), apply(theirs, ours));
    assert_eq!(bytemuck::cast_slice::<T, u8>(&result), bytemuck::cast_slice::<T, u8>(&swapped), "{op:?}");
    result
}

macro_rules! integers {
    ($($name:ident: $type:ty),*) => {
        proptest! {
            #![proptest_config(seeded(16))]
            $(
                #[test]
                fn $name(pairs in prop::collection::vec(any::<($type, $type)>(), 0..200)) {
                    let (ours, theirs): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
                    let references: [(Op, fn($type, $type) -> $type); 7] = [
                        (Op::Sum, <$type>::wrapping_add),
                        (Op::Product, <$type>::wrapping_mul),
                        (Op::Min, Ord::min),
                        (Op::Max, Ord::max),
                        (Op::BitAnd, |a, b| a & b),
                        (Op::BitOr, |a, b| a | b),
                        (Op::BitXor, |a, b| a ^ b),
                    ];
                    for (op, reference) in references {
                        let expected: Vec<_> = pairs.iter().map(|&(a, b)| reference(a, b)).collect();
                        prop_assert_eq!(combined(op, &ours, &theirs), expected);
                    }
                }
            )*
        }
    };
}

mod integer_operators_wrap {
    use super::*;

    integers!(on_u8: u8, on_u16: u16, on_u32: u32, on_u64: u64, on_u128: u128, on_usize: usize);
    integers!(on_i8: i8, on_i16: i16, on_i32: i32, on_i64: i64, on_i128: i128, on_isize: isize);
}

macro_rules! floats {
    ($($(#[$gate:meta])* $name:ident: $type:ty = $from:expr),*) => {$(
        #[test]
        $(#[$gate])*
        fn $name() {
            let nan = <$type>::NAN;
            let mut values = [0.0, -0.0, 1.5, -2.25, 3.0, 0.001, f32::INFINITY, f32::NEG_INFINITY].map($from).to_vec();
            values.extend([nan, -nan, <$type>::from_bits(nan.to_bits() | 1)]);
            let pairs = || values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).cycle().take(600);
            let (ours, theirs): (Vec<_>, Vec<_>) = pairs().unzip();
            let references: [(Op, fn($type, $type) -> $type); 4] = [
                (Op::Sum, |a, b| a + b),
                (Op::Product, |a, b| a * b),
                (Op::Min, |a, b| std::cmp::min_by(a, b, <$type>::total_cmp)),
                (Op::Max, |a, b| std::cmp::max_by(a, b, <$type>::total_cmp)),
            ];
            for (op, reference) in references {
                for (result, (a, b)) in combined(op, &ours, &theirs).into_iter().zip(pairs()) {
                    match reference(a, b) {
                        expected if expected.is_nan() || a.is_nan() || b.is_nan() => assert!(result.is_nan()),
                        expected => assert_eq!(result.to_bits(), expected.to_bits(), "{op:?} of {a} and {b}"),
                    }
                }
            }
            assert_eq!(averages(vec![($from)(4.5)], 3), [($from)(1.5)]);
        }
    )*};
}

mod floats_pass_nan_on_and_order_their_zeros {
    use super::*;

    floats!(on_f32: f32 = std::convert::identity::<f32>, on_f64: f64 = f64::from);
    floats!(#[cfg(feature = "half")] on_f16: half::f16 = half::f16::from_f32);
    floats!(#[cfg(feature = "half")] on_bf16: half::bf16 = half::bf16::from_f32);
}

fn averages<T: Element>(mut sums: Vec<T>, count: usize) -> Vec<T> {
    divide(T::TYPE, bytemuck::cast_slice_mut(&mut sums), count);
    sums
}

#[test]
fn integer_averages_round_toward_zero_even_with_more_ranks_than_the_type_can_count() {
    assert_eq!(averages(vec![7i32, -7], 2), [3, -3]);
    assert_eq!(averages(vec![u128::MAX], 3), [u128::MAX / 3]);
    assert_eq!(averages(vec![-128i8, 127], 128), [-1, 0]);
    assert_eq!(averages(vec![255u8], 256), [0]);
}
