//! MPICH's constants, without their prefix `MPI_`, and its layouts. No other module knows a value of either.

pub use constants::*;

#[allow(dead_code, reason = "mpi.h needs all of them")]
mod constants {
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

pub const IN_PLACE: usize = usize::MAX;
pub const BUFFER_AUTOMATIC: usize = usize::MAX - 1;
/// It is of MPI 4.1, and so not in the header that the other constants are tested against.
pub const COMM_TYPE_RESOURCE_GUIDED: i32 = 4;
pub const STATUS_IGNORE: usize = 1;
/// The one request that stands for every send which ended within its call.
pub const REQUEST_ENDED: i32 = 0x6c00_0001;
/// The handler that MPICH's C++ bindings set. They throw when a call returns an error.
pub const ERRORS_THROW: i32 = 0x5400_0002;

/// The top six bits of the handles of the objects that a program makes.
pub mod prefix {
    pub const COMM: u32 = 0x8400_0000;
    pub const GROUP: u32 = 0x8800_0000;
    pub const FILE: u32 = 0x9000_0000;
    pub const ERRHANDLER: u32 = 0x9400_0000;
    pub const OP: u32 = 0x9800_0000;
    pub const INFO: u32 = 0x9c00_0000;
    pub const KEYVAL: u32 = 0xa400_0000;
    pub const REQUEST: u32 = 0xac00_0000;
    pub const DATATYPE: u32 = 0xcc00_0000;
    pub const MESSAGE: u32 = 0xec00_0000;
}

/// `MPI_Status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Status {
    /// The low half of the length in bytes.
    low: u32,
    /// The high half, above one bit that says whether the operation was cancelled.
    high: u32,
    pub source: i32,
    pub tag: i32,
    pub error: i32,
}

impl Status {
    pub const EMPTY: Status = Status::new(ANY_SOURCE, ANY_TAG, 0);
    /// Of a receive from `MPI_PROC_NULL`.
    pub const NO_PROCESS: Status = Status::new(PROC_NULL, ANY_TAG, 0);
    pub const CANCELLED: Status = Status::EMPTY.with_cancelled(true);

    pub const fn new(source: i32, tag: i32, bytes: u64) -> Status {
        Status { low: 0, high: 0, source, tag, error: SUCCESS }.with_bytes(bytes)
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.high >> 1) << 32 | u64::from(self.low)
    }

    pub const fn with_bytes(self, bytes: u64) -> Status {
        Status { low: bytes as u32, high: ((bytes >> 32) as u32) << 1 | self.high & 1, ..self }
    }

    pub fn is_cancelled(&self) -> bool {
        self.high & 1 == 1
    }

    pub const fn with_cancelled(self, is_cancelled: bool) -> Status {
        Status { high: self.high & !1 | is_cancelled as u32, ..self }
    }
}

/// How many places [`datatype_slot`] has.
pub const DATATYPE_SLOTS: usize = 256;

/// A small number that no two predefined datatypes share.
#[inline]
pub fn datatype_slot(handle: i32) -> usize {
    (handle & 0x7f) as usize | usize::from(handle < 0) << 7
}

/// The ways in which MPICH's bindings store and ask for an attribute.
pub mod attribute_kind {
    pub const C_POINTER: i32 = 0;
}
