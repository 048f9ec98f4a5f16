//! Memory that an operation uses but does not own.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

/// Bytes that a send may read.
#[derive(Debug)]
pub struct Loan(NonNull<[u8]>);

/// Bytes that a receive may overwrite.
#[derive(Debug)]
pub struct LoanMut(NonNull<[u8]>);

// SAFETY: the two stand for `&[u8]` and `&mut [u8]`, which may move between threads.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Send for LoanMut {}

impl Loan {
    /// # Safety
    /// `bytes` are initialised, and stay allocated and unchanged until the last use of the loan.
    #[inline]
    pub unsafe fn new(bytes: NonNull<[u8]>) -> Loan {
        Loan(bytes)
    }
}

impl LoanMut {
    /// # Safety
    /// `bytes` are initialised, stay allocated until the last use of the loan, and nothing else uses them meanwhile.
    #[inline]
    pub unsafe fn new(bytes: NonNull<[u8]>) -> LoanMut {
        LoanMut(bytes)
    }
}

impl Deref for Loan {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: promised to `new`.
        unsafe { self.0.as_ref() }
    }
}

impl Deref for LoanMut {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: promised to `new`.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for LoanMut {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: promised to `new`.
        unsafe { self.0.as_mut() }
    }
}
