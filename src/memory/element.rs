//! What vectors are made of: records of any plain type, and the numbers that reductions take.

use std::any::TypeId;

use bytemuck::Pod;

/// The size of a record. A program with records of no size does not compile, since no length would count them.
#[inline(always)]
pub fn record_bytes<T: Pod>() -> usize {
    const { assert!(size_of::<T>() > 0 && size_of::<T>() <= u32::MAX as usize, "a record needs 1 byte to 4 GiB") };
    size_of::<T>()
}

/// A plain number: any integer or float type, and `half`'s `f16` and `bf16` with the feature `half`.
///
/// The trait is sealed, and implies `bytemuck::Pod`. Elements travel in the machine's own byte order.
pub trait Element: Copy + Default + PartialOrd + std::fmt::Debug + Send + Sync + Unpin + 'static + Sealed {}

/// Keeps [`Element`] closed, and tells the types apart at run time.
pub trait Sealed: Pod {
    #[doc(hidden)]
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($(#[$gate:meta])* $variant:ident = $code:literal: $type:ty,)*) => {
        /// An [`Element`] type as a value. The numbers are part of the wire format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ElementType {
            $($variant = $code,)*
            /// Any type that is no number.
            Record = 17,
        }

        impl ElementType {
            #[inline]
            pub fn of<T: Pod>() -> ElementType {
                $(
                    $(#[$gate])*
                    if TypeId::of::<T>() == TypeId::of::<$type>() {
                        return ElementType::$variant;
                    }
                )*
                ElementType::Record
            }
        }

        $(
            $(#[$gate])*
            impl Sealed for $type {
                const TYPE: ElementType = ElementType::$variant;
            }
            $(#[$gate])*
            impl Element for $type {}
        )*
    };
}

elements! {
    U8 = 1: u8,
    U16 = 2: u16,
    U32 = 3: u32,
    U64 = 4: u64,
    U128 = 5: u128,
    Usize = 6: usize,
    I8 = 7: i8,
    I16 = 8: i16,
    I32 = 9: i32,
    I64 = 10: i64,
    I128 = 11: i128,
    Isize = 12: isize,
    F32 = 13: f32,
    F64 = 14: f64,
    #[cfg(feature = "half")]
    F16 = 15: half::f16,
    #[cfg(feature = "half")]
    Bf16 = 16: half::bf16,
}
