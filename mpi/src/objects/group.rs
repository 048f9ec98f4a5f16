//! Groups: ordered sets of processes.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use super::handle::{Handle, Object, Ref, Table};
use crate::abi;
use crate::error::Result;

pub type Group = Ref<Members>;
pub type GroupHandle = Handle<Members>;

/// Each member's rank in `MPI_COMM_WORLD`. Clones share the list.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Members(Arc<[usize]>);

impl Members {
    /// The rank here of each of `others`.
    pub fn ranks_of(&self, others: &[usize]) -> Vec<Option<usize>> {
        let ranks: HashMap<usize, usize> = self.iter().copied().zip(0..).collect();
        others.iter().map(|other| ranks.get(other).copied()).collect()
    }

    pub fn member(&self, rank: i32) -> Result<usize> {
        let member = self.get(rank as usize).copied();
        member.ok_or_else(|| error!(ERR_RANK, "the rank is {rank}, but the group has {} members", self.len()))
    }

    pub fn rank_of(&self, process: usize) -> Option<usize> {
        self.iter().position(|&member| member == process)
    }

    /// `MPI_IDENT`, `MPI_SIMILAR` or `MPI_UNEQUAL`.
    pub fn compare(&self, other: &Members) -> i32 {
        if self == other {
            abi::IDENT
        } else if self.len() == other.len() && !self.ranks_of(other).contains(&None) {
            abi::SIMILAR
        } else {
            abi::UNEQUAL
        }
    }

    pub fn publish(self) -> Result<GroupHandle> {
        if self.is_empty() { Ok(Handle::new(abi::GROUP_EMPTY)) } else { Handle::register(self) }
    }
}

impl Deref for Members {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl FromIterator<usize> for Members {
    fn from_iter<I: IntoIterator<Item = usize>>(members: I) -> Members {
        Members(members.into_iter().collect())
    }
}

impl Object for Members {
    const NULL: i32 = abi::GROUP_NULL;

    fn table() -> &'static Table<Arc<Members>> {
        static TABLE: Table<Arc<Members>> = Table::new(abi::prefix::GROUP, "group", abi::ERR_GROUP);
        &TABLE
    }

    fn predefined(handle: i32) -> Result<Option<&'static Members>> {
        static EMPTY: LazyLock<Members> = LazyLock::new(Members::default);
        Ok((handle == abi::GROUP_EMPTY).then_some(&EMPTY))
    }
}
