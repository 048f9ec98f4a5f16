//! The types that C's arguments become. `build/parameters.rs` says how each is declared in C.

use std::ffi::{CStr, OsStr};
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::abi::{self, Status};
use crate::error::Result;
use crate::objects::file::{File, FileHandle};
use crate::objects::handle::{Handle, Object, Ref};

/// An `int`, and an `MPI_Count` in the large-count form.
pub type Count = i64;
/// An `int`, and an `MPI_Aint` in the large-count form.
pub type Displacement = i64;
/// An `MPI_Aint`, and an `MPI_Count` in the large-count form.
pub type Extent = i64;
/// Always an `int`.
pub type SmallCount = i64;
/// Always an `MPI_Count`.
pub type LargeCount = i64;
pub type Aint = i64;
pub type Offset = i64;
pub type ConstAddress = Address;
pub type Arguments = Address;
pub type ArgumentsPointer = Address;
pub type FortranStatus = Status;
pub type F08Status = Status;
pub type InOut<T> = Out<T>;
pub type In<T> = Array<T>;

/// Tells a function which of its forms was called. It has no parameter in C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counts {
    Small,
    Large,
}

/// A pointer that is only passed on, or made a [`Buffer`](super::Buffer).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub usize);

impl Address {
    pub fn is_in_place(self) -> bool {
        self.0 == abi::IN_PLACE
    }

    pub fn of<T>(pointer: *const T) -> Address {
        Address(pointer.expose_provenance())
    }

    pub fn offset(self, bytes: i64) -> Address {
        Address(self.0.wrapping_add_signed(bytes as isize))
    }

    pub(super) fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// What an argument that is passed as `C` becomes.
pub trait Argument<C>: Sized {
    /// # Safety
    /// `raw` is what the standard requires of the parameter `name`, or null.
    unsafe fn from_c(raw: C, name: &'static str) -> Result<Self>;
}

macro_rules! plain_arguments {
    ($($c:ty => $rust:ty: $convert:expr;)*) => {$(
        impl Argument<$c> for $rust {
            #[inline]
            unsafe fn from_c(raw: $c, _: &'static str) -> Result<Self> {
                let convert: fn($c) -> Result<Self> = $convert;
                convert(raw)
            }
        }
    )*};
}

plain_arguments! {
    i32 => i32: Ok;
    i64 => i64: Ok;
    i32 => i64: |raw| Ok(raw.into());
    i32 => bool: |raw| Ok(raw != 0);
    *mut u8 => Address: |raw| Ok(Address::of(raw));
    usize => FileHandle: |raw| Ok(FileHandle(raw));
    usize => File: |raw| FileHandle(raw).get();
}

impl<T> Argument<i32> for Handle<T> {
    unsafe fn from_c(raw: i32, _: &'static str) -> Result<Self> {
        Ok(Handle::new(raw))
    }
}

impl<T: Object> Argument<i32> for Ref<T> {
    #[inline(always)]
    unsafe fn from_c(raw: i32, _: &'static str) -> Result<Self> {
        Handle::new(raw).get()
    }
}

/// # Safety
/// `raw` is null or a C string that outlives `'a`.
unsafe fn c_string<'a>(raw: *mut u8, name: &str) -> Result<&'a CStr> {
    ensure!(!raw.is_null(), ERR_ARG, "{name} is a null pointer");
    // SAFETY: promised by the caller.
    Ok(unsafe { CStr::from_ptr(raw.cast()) })
}

impl Argument<*mut u8> for String {
    unsafe fn from_c(raw: *mut u8, name: &'static str) -> Result<Self> {
        // SAFETY: promised by the caller.
        Ok(unsafe { c_string(raw, name) }?.to_string_lossy().into())
    }
}

impl Argument<*mut u8> for PathBuf {
    unsafe fn from_c(raw: *mut u8, name: &'static str) -> Result<Self> {
        // SAFETY: promised by the caller.
        Ok(OsStr::from_bytes(unsafe { c_string(raw, name) }?.to_bytes()).into())
    }
}

/// What a pointer may point to. `is_int` says that C has declared it an `int`; all else has its own layout there.
pub trait Value: Copy {
    /// # Safety
    /// `start` is an array of more than `index` elements.
    unsafe fn read(start: *mut u8, index: usize, _is_int: bool) -> Self {
        // SAFETY: promised by the caller.
        unsafe { start.cast::<Self>().add(index).read_unaligned() }
    }

    /// # Safety
    /// As for [`Value::read`].
    unsafe fn write(self, start: *mut u8, index: usize, _is_int: bool) {
        // SAFETY: promised by the caller.
        unsafe { start.cast::<Self>().add(index).write_unaligned(self) }
    }
}

impl Value for u8 {}
impl Value for i32 {}
impl Value for isize {}
impl Value for [i32; 3] {}
impl Value for Address {}
impl Value for Status {}
impl Value for FileHandle {}
impl<T> Value for Handle<T> {}

/// One that does not fit its `int` becomes `MPI_UNDEFINED`.
impl Value for i64 {
    unsafe fn read(start: *mut u8, index: usize, is_int: bool) -> i64 {
        // SAFETY: promised by the caller.
        unsafe { if is_int { i32::read(start, index, true).into() } else { isize::read(start, index, false) as i64 } }
    }

    unsafe fn write(self, start: *mut u8, index: usize, is_int: bool) {
        let narrow = i32::try_from(self).unwrap_or(abi::UNDEFINED);
        // SAFETY: promised by the caller.
        unsafe { if is_int { narrow.write(start, index, true) } else { (self as isize).write(start, index, false) } }
    }
}

impl Value for bool {
    unsafe fn read(start: *mut u8, index: usize, _: bool) -> bool {
        // SAFETY: promised by the caller.
        unsafe { i32::read(start, index, true) != 0 }
    }

    unsafe fn write(self, start: *mut u8, index: usize, _: bool) {
        // SAFETY: promised by the caller.
        unsafe { i32::from(self).write(start, index, true) }
    }
}

/// An array whose length other arguments give. It may be null if none of it is used.
#[derive(Clone, Copy)]
pub struct Array<T> {
    start: *mut u8,
    is_int: bool,
    name: &'static str,
    element: PhantomData<T>,
}

impl<C, T> Argument<*mut C> for Array<T> {
    #[inline]
    unsafe fn from_c(raw: *mut C, name: &'static str) -> Result<Self> {
        Ok(Array { start: raw.cast(), is_int: size_of::<C>() == size_of::<i32>(), name, element: PhantomData })
    }
}

impl<T: Value> Array<T> {
    pub fn address(&self) -> Address {
        Address::of(self.start)
    }

    #[inline]
    pub fn at(&self, index: usize) -> Result<Out<T>> {
        ensure!(!self.start.is_null(), ERR_ARG, "{} is a null pointer", self.name);
        Ok(Out { array: *self, index })
    }

    pub fn read(&self, len: usize) -> Result<Vec<T>> {
        (0..len).map(|index| Ok(self.at(index)?.get())).collect()
    }

    pub fn write(&self, values: impl IntoIterator<Item = T>) -> Result<()> {
        values.into_iter().enumerate().try_for_each(|(index, value)| self.at(index)?.set(value))
    }
}

/// A pointer to one value. It is not null.
#[derive(Clone, Copy)]
pub struct Out<T> {
    array: Array<T>,
    index: usize,
}

impl<C, T: Value> Argument<*mut C> for Out<T> {
    #[inline]
    unsafe fn from_c(raw: *mut C, name: &'static str) -> Result<Self> {
        // SAFETY: promised by the caller.
        unsafe { Array::from_c(raw, name) }?.at(0)
    }
}

impl<T: Value> Out<T> {
    #[inline]
    pub fn get(&self) -> T {
        // SAFETY: promised to `from_c`.
        unsafe { T::read(self.array.start, self.index, self.array.is_int) }
    }

    pub fn update(&self, change: impl FnOnce(&mut T)) -> Result<()> {
        let mut value = self.get();
        change(&mut value);
        self.set(value)
    }

    /// It cannot fail, but is the last step of most functions.
    #[inline]
    pub fn set(&self, value: T) -> Result<()> {
        // SAFETY: promised to `from_c`.
        unsafe { value.write(self.array.start, self.index, self.array.is_int) };
        Ok(())
    }
}

/// Room for a C string.
pub struct OutText(Array<u8>);

impl Argument<*mut u8> for OutText {
    unsafe fn from_c(raw: *mut u8, name: &'static str) -> Result<Self> {
        // SAFETY: promised by the caller.
        unsafe { Array::from_c(raw, name) }.map(OutText)
    }
}

impl OutText {
    /// Writes as much of `text` as fits `room` bytes together with the final zero, and returns how much that is.
    pub fn set(&self, text: &str, room: i32) -> Result<i32> {
        let len = text.len().min(room.max(1) as usize - 1);
        self.0.write(text.bytes().take(len).chain([0])).map(|()| len as i32)
    }
}

/// An array of statuses, or `MPI_STATUSES_IGNORE`.
pub struct Statuses(Option<Array<Status>>);

impl Argument<*mut u8> for Statuses {
    #[inline]
    unsafe fn from_c(raw: *mut u8, name: &'static str) -> Result<Self> {
        // SAFETY: promised by the caller.
        unsafe { Array::from_c(raw, name) }.map(|array| Statuses((raw.addr() != abi::STATUS_IGNORE).then_some(array)))
    }
}

impl Statuses {
    #[inline]
    pub fn at(&self, index: usize) -> Result<StatusOut> {
        self.0.map(|array| array.at(index)).transpose().map(StatusOut)
    }
}

/// A pointer to a status, or `MPI_STATUS_IGNORE`.
pub struct StatusOut(Option<Out<Status>>);

impl Argument<*mut u8> for StatusOut {
    #[inline]
    unsafe fn from_c(raw: *mut u8, name: &'static str) -> Result<Self> {
        // SAFETY: promised by the caller.
        unsafe { Statuses::from_c(raw, name) }?.at(0)
    }
}

impl StatusOut {
    pub const IGNORE: StatusOut = StatusOut(None);

    /// Tells of an operation that has ended, and passes its error on. The field `MPI_ERROR` stays as it is.
    #[inline]
    pub fn report(&self, result: Result<Status>) -> Result<()> {
        if let Some(out) = &self.0 {
            let mut status = result.as_ref().map_or_else(|error| error.status(), |status| *status);
            status.error = out.get().error;
            out.set(status)?;
        }
        result.map(drop)
    }

    /// The same for a request. A null or inactive one has no result, and gives the empty status, which has no error.
    #[inline]
    pub fn report_request(&self, result: Option<Result<Status>>) -> Result<()> {
        result.map_or_else(|| self.0.map_or(Ok(()), |out| out.set(Status::EMPTY)), |result| self.report(result))
    }

    pub fn set_error(&self, code: i32) -> Result<()> {
        self.0.map_or(Ok(()), |out| out.update(|status| status.error = code))
    }
}
