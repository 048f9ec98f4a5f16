//! Values under small keys, as in a `Slab`, but made and dropped where they lie.
//!
//! `Slab` moves a value on the way in and on the way out, and for a receive those moves cost more than its matching.

use std::ops::{Index, IndexMut};

#[derive(Debug)]
pub struct Table<T> {
    entries: Vec<Option<T>>,
    vacant: Vec<usize>,
}

/// An empty place. Filling it cannot fail, so the value is built right there.
#[derive(Debug)]
pub struct Vacancy<'a, T>(&'a mut Option<T>);

impl<T> Vacancy<'_, T> {
    #[inline(always)]
    pub fn fill(self, value: T) {
        std::mem::forget(self.0.replace(value));
    }
}

impl<T> Default for Table<T> {
    fn default() -> Table<T> {
        Table { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Table<T> {
    /// A key, and the place that must now be filled.
    #[inline(always)]
    pub fn vacancy(&mut self) -> (usize, Vacancy<'_, T>) {
        let key = self.vacant.pop().unwrap_or_else(|| self.grow());
        (key, Vacancy(&mut self.entries[key]))
    }

    #[cold]
    fn grow(&mut self) -> usize {
        self.entries.push(None);
        self.entries.len() - 1
    }

    /// Drops a value.
    #[inline(always)]
    pub fn free(&mut self, key: usize) {
        debug_assert!(self.entries[key].is_some());
        self.entries[key] = None;
        self.vacant.push(key);
    }

    /// Frees the place of a value that owns nothing any more, without looking at it.
    #[inline(always)]
    pub fn forget(&mut self, key: usize) {
        std::mem::forget(self.entries[key].take());
        self.vacant.push(key);
    }

    #[inline(always)]
    pub fn remove(&mut self, key: usize) -> T {
        self.vacant.push(key);
        self.entries[key].take().expect("the key is in use")
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.entries.iter().enumerate().filter_map(|(key, entry)| Some((key, entry.as_ref()?)))
    }

    /// Frees the memory behind the last value.
    pub fn shrink_to_fit(&mut self) {
        let used = self.entries.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.entries.truncate(used);
        self.entries.shrink_to_fit();
        self.vacant.retain(|&key| key < used);
        self.vacant.shrink_to_fit();
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: usize) -> &T {
        self.entries[key].as_ref().expect("the key is in use")
    }
}

impl<T> IndexMut<usize> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut T {
        self.entries[key].as_mut().expect("the key is in use")
    }
}
