//! The exported data, and the one exported callback. MPICH's Fortran bindings bind all of them when they are loaded.

use std::sync::atomic::{AtomicI32, AtomicUsize};

use super::Address;
use crate::abi;

/// Only their addresses matter.
pub static UNWEIGHTED: AtomicI32 = AtomicI32::new(0);
pub static WEIGHTS_EMPTY: AtomicI32 = AtomicI32::new(0);

type StatusWords = [AtomicI32; abi::F_STATUS_SIZE as usize];

/// Those that are atomic are written by the bindings, and so must not lie in read-only memory.
macro_rules! export {
    ($($($name:ident),+: $type:ty = $value:expr;)*) => {
        $($(
            #[unsafe(no_mangle)]
            #[allow(non_upper_case_globals)]
            static $name: $type = $value;
        )+)*
    };
}

export! {
    MPI_UNWEIGHTED: &AtomicI32 = &UNWEIGHTED;
    MPI_WEIGHTS_EMPTY: &AtomicI32 = &WEIGHTS_EMPTY;
    MPI_T_PVAR_ALL_HANDLES: usize = usize::MAX;
    MPI_F_STATUS_IGNORE, MPI_F_STATUSES_IGNORE, MPIR_C_MPI_UNWEIGHTED, MPIR_C_MPI_WEIGHTS_EMPTY: AtomicUsize = AtomicUsize::new(0);
    MPIR_F08_MPI_IN_PLACE, MPIR_F08_MPI_BOTTOM, MPIR_fortran_false: AtomicI32 = AtomicI32::new(0);
    MPIR_fortran_true: AtomicI32 = AtomicI32::new(1);
    MPIR_F08_MPI_STATUS_IGNORE_OBJ, MPIR_F08_MPI_STATUSES_IGNORE_OBJ: StatusWords = [const { AtomicI32::new(0) }; _];
    MPI_F08_STATUS_IGNORE: &StatusWords = &MPIR_F08_MPI_STATUS_IGNORE_OBJ;
    MPI_F08_STATUSES_IGNORE: &StatusWords = &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
}

/// `MPI_COMM_DUP_FN` and its kin.
#[unsafe(no_mangle)]
extern "C" fn MPIR_Dup_fn(_: i32, _: i32, _: Address, value: Address, copy: &mut Address, flag: &mut i32) -> i32 {
    (*copy, *flag) = (value, 1);
    abi::SUCCESS
}
