//! The program's functions that the library calls.

use super::{Address, Argument};
use crate::abi::{self, Status};
use crate::error::{Error, Result};

/// Declares a pointer to a function, which may be null.
macro_rules! functions {
    ($($name:ident: fn($($parameters:tt)*) $(-> $result:ty)?;)*) => {$(
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(Option<unsafe extern "C" fn($($parameters)*) $(-> $result)?>);

        impl Argument<*mut u8> for $name {
            unsafe fn from_c(raw: *mut u8, _: &'static str) -> Result<Self> {
                // SAFETY: the caller promises such a function or null.
                Ok(unsafe { std::mem::transmute::<*mut u8, $name>(raw) })
            }
        }
    )*};
}

functions! {
    UserFunction: fn(Address, Address, *mut i32, *mut i32);
    LargeUserFunction: fn(Address, Address, *mut i64, *mut i32);
    StatefulUserFunction: fn(Address, Address, i64, i32, Address);
    HandlerFunction: fn(Address, *mut i32, ...);
    StatefulHandlerFunction: fn(usize, i32, Address);
    CopyFunction: fn(i32, i32, Address, Address, *mut Address, *mut i32) -> i32;
    DeleteFunction: fn(i32, i32, Address, Address) -> i32;
    CopyProxy: fn(CopyFunction, i32, i32, Address, i32, Address, *mut Address, *mut i32) -> i32;
    DeleteProxy: fn(DeleteFunction, i32, i32, i32, Address, Address) -> i32;
    // Fortran's take one more pointer, for their error code, which C's do not look at.
    QueryFunction: fn(Address, *mut Status, *mut i32) -> i32;
    FreeFunction: fn(Address, *mut i32) -> i32;
    CancelFunction: fn(Address, Address, *mut i32) -> i32;
}

pub type CommHandlerFunction = HandlerFunction;
pub type FileHandlerFunction = HandlerFunction;

/// A program's reduction.
#[derive(Clone, Copy)]
pub enum Combiner {
    Small(UserFunction),
    Large(LargeUserFunction),
    Stateful(StatefulUserFunction, Address),
}

impl Combiner {
    pub fn is_null(self) -> bool {
        match self {
            Combiner::Small(function) => function.0.is_none(),
            Combiner::Large(function) => function.0.is_none(),
            Combiner::Stateful(function, _) => function.0.is_none(),
        }
    }

    /// Combines `count` elements of `datatype`, which lie `extent` apart, at `first` into those at `second`.
    pub fn call(self, first: Address, second: Address, count: i64, extent: i64, datatype: i32) {
        for done in (0..count).step_by(i32::MAX as usize) {
            let (first, second) = (first.offset(done * extent), second.offset(done * extent));
            let len = (count - done).min(i32::MAX.into());
            // SAFETY: these are the arguments that the standard promises the function.
            unsafe {
                match self {
                    Combiner::Small(UserFunction(Some(it))) => it(first, second, &mut (len as i32), &mut { datatype }),
                    Combiner::Large(LargeUserFunction(Some(it))) => it(first, second, &mut { len }, &mut { datatype }),
                    Combiner::Stateful(StatefulUserFunction(Some(it)), state) => {
                        it(first, second, len, datatype, state)
                    }
                    _ => unreachable!("no operator is made of a null pointer"),
                }
            }
        }
    }
}

/// A program's error handler.
#[derive(Clone, Copy)]
pub enum Handler {
    Plain(HandlerFunction),
    Stateful(StatefulHandlerFunction, Address),
}

impl Handler {
    /// The addresses of its function and its state.
    pub fn identity(self) -> [usize; 2] {
        match self {
            Handler::Plain(function) => [function.0.map_or(0, |it| it as usize), 0],
            Handler::Stateful(function, state) => [function.0.map_or(0, |it| it as usize), state.0],
        }
    }

    /// `word` is the same handle as C passes it in a register. Returns the code, which the handler may have changed.
    pub fn call<H>(self, mut handle: H, word: usize, mut code: i32) -> i32 {
        // SAFETY: a handler is set only on objects of the kind that it was made for.
        unsafe {
            match self {
                Handler::Plain(HandlerFunction(Some(it))) => it(Address::of(&raw mut handle), &mut code),
                Handler::Stateful(StatefulHandlerFunction(Some(it)), state) => it(word, code, state),
                _ => unreachable!("no handler is made of a null pointer"),
            }
        }
        code
    }
}

/// What to call when an object with an attribute is duplicated, or loses the attribute.
#[derive(Clone, Copy)]
pub struct KeyvalCallbacks {
    pub copy: CopyFunction,
    pub delete: DeleteFunction,
    pub state: Address,
    /// The functions of MPICH's bindings through which those of another language must be called.
    pub proxies: Option<(CopyProxy, DeleteProxy)>,
}

impl KeyvalCallbacks {
    /// The duplicate's value, if it is to have one. `kind` is only passed on to the proxy.
    pub fn copy(&self, object: i32, keyval: i32, kind: i32, value: Address) -> Result<Option<Address>> {
        let (mut copy, mut flag) = (Address(0), 0);
        // SAFETY: these are the arguments that the standard, or MPICH, promises the function.
        let code = unsafe {
            match (self.copy.0, self.proxies.and_then(|it| it.0.0)) {
                (None, _) => abi::SUCCESS,
                (Some(_), Some(proxy)) => {
                    proxy(self.copy, object, keyval, self.state, kind, value, &mut copy, &mut flag)
                }
                (Some(function), None) => function(object, keyval, self.state, value, &mut copy, &mut flag),
            }
        };
        Error::check(code).map(|()| (flag != 0).then_some(copy))
    }

    pub fn delete(&self, object: i32, keyval: i32, kind: i32, value: Address) -> Result<()> {
        // SAFETY: as above.
        Error::check(unsafe {
            match (self.delete.0, self.proxies.and_then(|it| it.1.0)) {
                (None, _) => abi::SUCCESS,
                (Some(_), Some(proxy)) => proxy(self.delete, object, keyval, kind, value, self.state),
                (Some(function), None) => function(object, keyval, value, self.state),
            }
        })
    }
}

/// The two pointers that `MPII_Keyval_set_proxy` is given.
pub fn proxies(copy: Address, delete: Address) -> Result<(CopyProxy, DeleteProxy)> {
    // SAFETY: MPICH's bindings give functions of these types.
    unsafe { Ok((Argument::from_c(copy.pointer(), "copy")?, Argument::from_c(delete.pointer(), "delete")?)) }
}

/// How a callback takes its numbers and gives its error code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    C,
    /// By pointers.
    Fortran,
}

/// Those of a generalized request.
#[derive(Clone, Copy)]
pub struct RequestCallbacks {
    pub query: QueryFunction,
    pub free: FreeFunction,
    pub cancel: CancelFunction,
    pub state: Address,
    pub language: Language,
}

impl RequestCallbacks {
    fn outcome(&self, call: impl FnOnce(*mut i32) -> Option<i32>) -> Result<()> {
        let mut written = abi::SUCCESS;
        let returned = call(&mut written).filter(|_| self.language == Language::C);
        Error::check(returned.unwrap_or(written))
    }

    pub fn query(&self) -> Result<Status> {
        let mut status = Status::EMPTY;
        // SAFETY: these are the arguments that the standard promises the function.
        let outcome = self.outcome(|code| self.query.0.map(|it| unsafe { it(self.state, &mut status, code) }));
        outcome.map(|()| status).map_err(|error| error.with_status(status))
    }

    pub fn free(&self) -> Result<()> {
        // SAFETY: as above.
        self.outcome(|code| self.free.0.map(|it| unsafe { it(self.state, code) }))
    }

    pub fn cancel(&self, is_complete: bool) -> Result<()> {
        let flag = i32::from(is_complete);
        let flag = if self.language == Language::C { Address(flag as usize) } else { Address::of(&flag) };
        // SAFETY: as above. An `int` is passed in the same register as a pointer.
        self.outcome(|code| self.cancel.0.map(|it| unsafe { it(self.state, flag, code) }))
    }
}
