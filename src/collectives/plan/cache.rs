//! The plans that a group used last, so that a repeated call builds and allocates nothing.

use super::{Algorithm, Plan};
use crate::collectives::call::Member;

/// Enough for a loop of several collectives, or for a root that moves round a small group.
const CAPACITY: usize = 32;

#[derive(Default)]
pub(crate) struct Plans {
    plans: Vec<(Algorithm, Plan)>,
    selected: usize,
    /// Plans are replaced in the order in which they were built.
    built: usize,
}

impl Plans {
    #[inline]
    pub fn select(&mut self, algorithm: Algorithm, member: &Member) {
        if self.plans.get(self.selected).is_none_or(|(selected, _)| *selected != algorithm) {
            self.selected = self.find_or_build(algorithm, member);
        }
    }

    #[inline]
    pub fn selected(&self) -> &Plan {
        &self.plans[self.selected].1
    }

    fn find_or_build(&mut self, algorithm: Algorithm, member: &Member) -> usize {
        self.plans.iter().position(|(known, _)| *known == algorithm).unwrap_or_else(|| {
            let (index, entry) =
                (self.built % CAPACITY, (algorithm, algorithm.plan(member.rank, &member.layout, member.tuning)));
            self.built += 1;
            match self.plans.get_mut(index) {
                Some(oldest) => *oldest = entry,
                None => self.plans.push(entry),
            }
            index
        })
    }
}
