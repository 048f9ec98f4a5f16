//! A set of connections that is quick to walk through, to add to and to remove from.

use crate::proto::ConnId;

const ABSENT: u32 = u32::MAX;

#[derive(Debug, Default)]
pub struct ConnSet {
    members: Vec<ConnId>,
    /// By connection: its index in `members`, or `ABSENT`.
    places: Vec<u32>,
}

impl ConnSet {
    #[inline]
    pub fn as_slice(&self) -> &[ConnId] {
        &self.members
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    #[inline]
    pub fn contains(&self, conn: ConnId) -> bool {
        self.places.get(conn.index()).is_some_and(|&place| place != ABSENT)
    }

    /// Adds `conn` at the end, unless it is a member.
    #[inline]
    pub fn insert(&mut self, conn: ConnId) {
        if !self.contains(conn) {
            self.push(conn);
        }
    }

    fn push(&mut self, conn: ConnId) {
        if self.places.len() <= conn.index() {
            self.places.resize(conn.index() + 1, ABSENT);
        }
        self.places[conn.index()] = self.members.len() as u32;
        self.members.push(conn);
    }

    #[inline]
    pub fn pop(&mut self) -> Option<ConnId> {
        self.members.pop().inspect(|conn| self.places[conn.index()] = ABSENT)
    }

    /// The last member takes the place of `conn`.
    pub fn remove(&mut self, conn: ConnId) {
        if self.contains(conn) {
            let place = std::mem::replace(&mut self.places[conn.index()], ABSENT);
            self.members.swap_remove(place as usize);
            if let Some(moved) = self.members.get(place as usize) {
                self.places[moved.index()] = place;
            }
        }
    }

    /// Moves the first `count` members to the end.
    pub fn rotate(&mut self, count: usize) {
        self.members.rotate_left(count);
        for (place, conn) in self.members.iter().enumerate() {
            self.places[conn.index()] = place as u32;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::proto::seeded(64))]

        #[test]
        fn it_holds_what_an_ordinary_set_would(steps in prop::collection::vec((0..5u8, 0..12usize), 0..200)) {
            let (mut set, mut expected) = (ConnSet::default(), BTreeSet::new());
            for (step, index) in steps {
                match step {
                    0 | 1 => _ = (set.insert(ConnId::new(index)), expected.insert(index)),
                    2 => _ = (set.remove(ConnId::new(index)), expected.remove(&index)),
                    3 => _ = set.pop().map(|conn| expected.remove(&conn.index())),
                    _ => set.rotate(index.min(set.len())),
                }
                prop_assert_eq!(set.len(), expected.len());
                prop_assert!(set.as_slice().iter().all(|conn| expected.contains(&conn.index())));
                prop_assert!((0..12).all(|index| set.contains(ConnId::new(index)) == expected.contains(&index)));
            }
        }
    }
}
