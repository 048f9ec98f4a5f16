//! Doubly linked lists whose links lie inside the entries of a slot map, so that any entry leaves in constant time.

use slotmap::{Key, SlotMap};

/// An entry's place in one list. Null keys mark the ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Neighbours<K> {
    previous: K,
    next: K,
}

/// An entry that can be in one list of the kind `KIND` at a time.
pub trait Linked<K, const KIND: usize = 0> {
    fn neighbours(&self) -> &Neighbours<K>;
    fn neighbours_mut(&mut self) -> &mut Neighbours<K>;
}

/// Implements [`Linked`] through a field.
macro_rules! linked_through {
    ($entry:ty, $key:ty, $kind:expr, $field:ident) => {
        impl $crate::proto::list::Linked<$key, { $kind }> for $entry {
            #[inline]
            fn neighbours(&self) -> &$crate::proto::list::Neighbours<$key> {
                &self.$field
            }

            #[inline]
            fn neighbours_mut(&mut self) -> &mut $crate::proto::list::Neighbours<$key> {
                &mut self.$field
            }
        }
    };
}
pub(super) use linked_through;

#[derive(Clone, Copy, Debug, Default)]
pub struct List<K, const KIND: usize = 0> {
    first: K,
    last: K,
}

#[inline]
fn present<K: Key>(key: K) -> Option<K> {
    (!key.is_null()).then_some(key)
}

impl<K: Key, const KIND: usize> List<K, KIND> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.is_null()
    }

    #[inline]
    pub fn first(&self) -> Option<K> {
        present(self.first)
    }

    #[inline]
    pub fn last(&self) -> Option<K> {
        present(self.last)
    }

    #[inline]
    pub fn iter<'a, T: Linked<K, KIND>>(
        &self,
        entries: &'a SlotMap<K, T>,
    ) -> impl Iterator<Item = (K, &'a T)> + use<'a, K, T, KIND> {
        let mut next = self.first;
        std::iter::from_fn(move || {
            let (key, entry) = (next, entries.get(next)?);
            next = entry.neighbours().next;
            Some((key, entry))
        })
    }

    #[inline(always)]
    pub fn push_back<T: Linked<K, KIND>>(&mut self, entries: &mut SlotMap<K, T>, key: K) {
        self.link(entries, key, Neighbours { previous: self.last, next: K::null() });
    }

    pub fn insert_before<T: Linked<K, KIND>>(&mut self, entries: &mut SlotMap<K, T>, next: K, key: K) {
        self.link(entries, key, Neighbours { previous: entries[next].neighbours().previous, next });
    }

    #[inline(always)]
    fn link<T: Linked<K, KIND>>(&mut self, entries: &mut SlotMap<K, T>, key: K, place: Neighbours<K>) {
        *entries[key].neighbours_mut() = place;
        *self.pointer_after(entries, place.previous) = key;
        *self.pointer_before(entries, place.next) = key;
    }

    /// The entry must be in this list.
    #[inline]
    pub fn remove<T: Linked<K, KIND>>(&mut self, entries: &mut SlotMap<K, T>, key: K) {
        self.unlink(entries, *entries[key].neighbours());
    }

    /// Removes the first entry that is `wanted`.
    #[inline(always)]
    pub fn take_first<T: Linked<K, KIND>>(
        &mut self,
        entries: &mut SlotMap<K, T>,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<K> {
        let (key, entry) = self.iter(entries).find(|(_, entry)| wanted(entry))?;
        self.unlink(entries, *entry.neighbours());
        Some(key)
    }

    #[inline(always)]
    fn unlink<T: Linked<K, KIND>>(
        &mut self,
        entries: &mut SlotMap<K, T>,
        Neighbours { previous, next }: Neighbours<K>,
    ) {
        *self.pointer_after(entries, previous) = next;
        *self.pointer_before(entries, next) = previous;
    }

    #[inline]
    fn pointer_after<'a, T: Linked<K, KIND>>(&'a mut self, entries: &'a mut SlotMap<K, T>, key: K) -> &'a mut K {
        if key.is_null() { &mut self.first } else { &mut entries[key].neighbours_mut().next }
    }

    #[inline]
    fn pointer_before<'a, T: Linked<K, KIND>>(&'a mut self, entries: &'a mut SlotMap<K, T>, key: K) -> &'a mut K {
        if key.is_null() { &mut self.last } else { &mut entries[key].neighbours_mut().previous }
    }
}
