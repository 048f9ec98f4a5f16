//! Memory that an operation uses but does not own.
//!
//! A plain loan stays in the engine, which ends its use on request. A link may be unable to, since another process or
//! an adapter does the copying. So a link gets only loans from a [`Lender`], which waits until they are dropped.

use std::convert::Infallible;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use futures::channel::oneshot;

use super::Payload;

/// Nothing is ever sent: dropping the last clone is the signal.
type Token = Arc<oneshot::Sender<Infallible>>;

/// Bytes that a send may read.
#[derive(Debug)]
pub struct Loan(NonNull<[u8]>);

/// Bytes that a receive may overwrite.
#[derive(Debug)]
pub struct LoanMut(NonNull<[u8]>, Option<Token>);

// SAFETY: the two stand for `&[u8]` and `&mut [u8]`, which may move between threads.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Send for LoanMut {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for LoanMut {}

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
        LoanMut(bytes, None)
    }

    /// Whether it comes from a [`Lender`].
    pub fn is_awaited(&self) -> bool {
        self.1.is_some()
    }

    /// The same loan, of only the first `len` bytes; `None` if it has fewer.
    #[inline]
    pub fn shortened(self, len: usize) -> Option<LoanMut> {
        (len <= self.0.len()).then(|| LoanMut(NonNull::slice_from_raw_parts(self.0.cast(), len), self.1))
    }

    /// The first `len` bytes, with no reference to the rest, which a link may be writing.
    pub(super) fn start(&self, len: usize) -> &[u8] {
        assert!(len <= self.0.len());
        // SAFETY: promised to `new`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), len) }
    }
}

/// Makes loans that may be given to a link, and knows when all have been dropped.
#[derive(Debug)]
pub struct Lender(Token, oneshot::Receiver<Infallible>);

impl Default for Lender {
    fn default() -> Lender {
        let (token, returned) = oneshot::channel();
        Lender(Arc::new(token), returned)
    }
}

impl Lender {
    /// # Safety
    /// As for [`Loan::new`], until [`Lender::all_returned`] has resolved.
    pub unsafe fn lend(&self, bytes: NonNull<[u8]>) -> Payload {
        struct Awaited {
            loan: Loan,
            _token: Token,
        }
        impl AsRef<[u8]> for Awaited {
            fn as_ref(&self) -> &[u8] {
                &self.loan
            }
        }
        Bytes::from_owner(Awaited { loan: Loan(bytes), _token: self.0.clone() }).into()
    }

    /// # Safety
    /// As for [`LoanMut::new`], until [`Lender::all_returned`] has resolved.
    pub unsafe fn lend_mut(&self, bytes: NonNull<[u8]>) -> LoanMut {
        LoanMut(bytes, Some(self.0.clone()))
    }

    pub async fn all_returned(self) {
        drop(self.0);
        let Err(oneshot::Canceled) = self.1.await;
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
