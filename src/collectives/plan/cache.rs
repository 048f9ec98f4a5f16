//! The plans that a group used last, so that a repeated call builds and allocates nothing.

use super::{Plan, Recipe};
use crate::collectives::call::Member;

/// Enough for a loop of several collectives, or for a root that moves round a small group.
const CAPACITY: usize = 32;

#[derive(Default)]
pub(crate) struct Plans {
    plans: Vec<(Recipe, Plan)>,
    selected: usize,
    /// Plans are replaced in the order in which they were built.
    built: usize,
}

impl Plans {
    #[inline]
    pub fn select(&mut self, recipe: Recipe, member: &Member) {
        if self.plans.get(self.selected).is_none_or(|(selected, _)| *selected != recipe) {
            self.selected = self.find_or_build(recipe, member);
        }
    }

    #[inline]
    pub fn selected(&self) -> &Plan {
        &self.plans[self.selected].1
    }

    fn find_or_build(&mut self, recipe: Recipe, member: &Member) -> usize {
        self.plans.iter().position(|(known, _)| *known == recipe).unwrap_or_else(|| {
            let (index, entry) =
                (self.built % CAPACITY, (recipe, recipe.plan(member.rank, &member.layout, member.tuning)));
            self.built += 1;
            match self.plans.get_mut(index) {
                Some(oldest) => *oldest = entry,
                None => self.plans.push(entry),
            }
            index
        })
    }
}
