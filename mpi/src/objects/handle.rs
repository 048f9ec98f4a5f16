//! Handles, and the tables in which they are looked up.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use slab::Slab;
use tagwire::internals::Mutex;

use crate::error::{Error, Result};

/// Below its table's prefix, a handle has a few bits of a serial number, by which most stale ones are noticed, and then
/// its place in the table.
const PLACE_BITS: u32 = 21;
const SERIAL_BITS: u32 = 5;

/// The objects of one kind that the program has made.
pub struct Table<T> {
    prefix: u32,
    noun: &'static str,
    error_class: i32,
    /// Each with its handle; and how many there have been.
    entries: Mutex<(Slab<(i32, T)>, u32)>,
}

impl<T> Table<T> {
    pub const fn new(prefix: u32, noun: &'static str, error_class: i32) -> Table<T> {
        Table { prefix, noun, error_class, entries: Mutex::new((Slab::new(), 0)) }
    }

    #[inline(always)]
    pub fn insert(&self, value: T) -> Result<i32> {
        let (entries, serial) = &mut *self.entries.lock();
        let place = entries.vacant_key();
        ensure!(place < 1 << PLACE_BITS, ERR_OTHER, "there are {place} {}s, the most that there can be", self.noun);
        *serial = (*serial + 1) % (1 << SERIAL_BITS);
        let handle = (self.prefix | *serial << PLACE_BITS | place as u32).cast_signed();
        entries.insert((handle, value));
        Ok(handle)
    }

    /// `use_it` runs with the table locked, so it must not call the program or drop an object.
    #[inline(always)]
    pub fn with<R>(&self, handle: i32, use_it: impl FnOnce(&mut T) -> R) -> Result<R> {
        match self.entries.lock().0.get_mut(place_of(handle)) {
            Some((known, value)) if *known == handle => Ok(use_it(value)),
            _ => Err(self.invalid(handle)),
        }
    }

    #[inline(always)]
    pub fn remove(&self, handle: i32) -> Result<T> {
        let entries = &mut self.entries.lock().0;
        match entries.get(place_of(handle)) {
            Some((known, _)) if *known == handle => Ok(entries.remove(place_of(handle)).1),
            _ => Err(self.invalid(handle)),
        }
    }

    #[cold]
    fn invalid(&self, handle: i32) -> Error {
        let text = format!("{handle:#x} is no {} that this call can take: it is null, freed or predefined", self.noun);
        Error::new(self.error_class, text)
    }
}

fn place_of(handle: i32) -> usize {
    (handle & ((1 << PLACE_BITS) - 1)) as usize
}

/// Something that lives for as long as its handle does, or anything that uses it.
pub trait Object: Sized + Send + Sync + 'static {
    const NULL: i32;

    fn table() -> &'static Table<Arc<Self>>;

    fn predefined(_handle: i32) -> Result<Option<&'static Self>> {
        Ok(None)
    }
}

/// A handle that has not been checked.
#[repr(transparent)]
pub struct Handle<T>(pub i32, PhantomData<fn() -> T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Handle<T> {
    pub const fn new(raw: i32) -> Handle<T> {
        Handle(raw, PhantomData)
    }
}

impl<T: Object> Handle<T> {
    pub const NULL: Handle<T> = Handle::new(T::NULL);

    pub fn register(object: T) -> Result<Handle<T>> {
        T::table().insert(Arc::new(object)).map(Handle::new)
    }

    #[inline(always)]
    pub fn get(self) -> Result<Ref<T>> {
        match T::predefined(self.0)? {
            Some(object) => Ok(Ref::Predefined(object)),
            None => T::table().with(self.0, |object| Ref::Made(object.clone())),
        }
    }

    /// Returns the null handle, which is to take its place.
    pub fn free(self) -> Result<Handle<T>> {
        T::table().remove(self.0).map(|_| Handle::NULL)
    }
}

/// Keeps an object alive. For a predefined one that costs nothing.
pub enum Ref<T: 'static> {
    Predefined(&'static T),
    Made(Arc<T>),
}

impl<T> Clone for Ref<T> {
    #[inline]
    fn clone(&self) -> Self {
        match self {
            Ref::Predefined(object) => Ref::Predefined(object),
            Ref::Made(object) => Ref::Made(object.clone()),
        }
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        match self {
            Ref::Predefined(object) => object,
            Ref::Made(object) => object,
        }
    }
}
