//! The functions of `kernels.c`.

use tagwire::Op;

/// What a function is to do.
#[repr(C)]
enum Arithmetic {
    Sum,
    Product,
    Min,
    Max,
}

/// The arithmetic of one type of element.
#[derive(Clone, Copy)]
pub struct CKernel(unsafe extern "C" fn(Arithmetic, *mut u8, *const u8, usize));

macro_rules! kernels {
    ($($name:ident = $symbol:ident)*) => {
        unsafe extern "C" {
            $(fn $symbol(op: Arithmetic, ours: *mut u8, theirs: *const u8, bytes: usize);)*
        }

        impl CKernel {
            $(pub const $name: CKernel = CKernel($symbol);)*
        }
    };
}

kernels! {
    LONG_DOUBLE = tagwire_long_double
    REAL_16 = tagwire_real_16
    FLOAT_COMPLEX = tagwire_float_complex
    DOUBLE_COMPLEX = tagwire_double_complex
    LONG_DOUBLE_COMPLEX = tagwire_long_double_complex
    COMPLEX_32 = tagwire_complex_32
    SHORT_INT = tagwire_short_int
    INT_INT = tagwire_int_int
    LONG_INT = tagwire_long_int
    FLOAT_INT = tagwire_float_int
    DOUBLE_INT = tagwire_double_int
    LONG_DOUBLE_INT = tagwire_long_double_int
    FLOAT_FLOAT = tagwire_float_float
    DOUBLE_DOUBLE = tagwire_double_double
}

impl CKernel {
    /// Combines `theirs` into `ours` by a sum, product, minimum or maximum.
    pub fn apply(self, op: Op, ours: &mut [u8], theirs: &[u8]) {
        let arithmetic = match op {
            Op::Sum => Arithmetic::Sum,
            Op::Product => Arithmetic::Product,
            Op::Min => Arithmetic::Min,
            _ => Arithmetic::Max,
        };
        // SAFETY: the function touches no more than so many bytes of either.
        unsafe { self.0(arithmetic, ours.as_mut_ptr(), theirs.as_ptr(), ours.len().min(theirs.len())) }
    }
}
