//! Values under small keys, as in a `Slab`, but made and dropped where they lie.
//!
//! `Slab` moves a value on the way in and on the way out, and for a receive those moves cost more than its matching.

use std::ops::{Index, IndexMut};

#[derive(Debug)]
pub struct Table<T> {
    entries: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Table<T> {
        Table { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Table<T> {
    /// `make` runs when nothing can fail any more, so that its value is built in place.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> usize {
        let key = self.vacant.pop().unwrap_or_else(|| self.grow());
        self.entries[key].get_or_insert_with(make);
        key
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

    pub fn remove(&mut self, key: usize) -> T {
        self.vacant.push(key);
        self.entries[key].take().expect("the key is in use")
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.entries.iter().enumerate().filter_map(|(key, entry)| Some((key, entry.as_ref()?)))
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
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
