//! Makes a group from a list of ranks, with no part taken by the others.

use crate::proto::GroupId;
use crate::{Group, Result};

/// Set in the first word of such a group's name, where a collective has its number.
const LISTED: u64 = 1 << 62;

/// A group that this rank has begun. If it is dropped, this rank counts as lost in that group.
#[derive(Debug)]
pub struct Forming<'a> {
    parent: &'a Group,
    /// `None` once it is open.
    id: Option<GroupId>,
}

impl<'a> Forming<'a> {
    /// All members must give the same `founder` and `serial`, a pair that names no other group made from `parent`.
    pub fn begin(parent: &'a Group, founder: u32, serial: u64) -> Result<Forming<'a>> {
        let name = [LISTED | u64::from(founder), serial];
        parent.handle.enter(|core| Ok(Forming { parent, id: Some(core.engine.begin_group(parent.id, name)) }))
    }

    /// Call this only when all members are known to have begun. `ranks` are the parent's, each at most once, and
    /// include this one.
    pub fn open(mut self, ranks: &[usize]) -> Result<Group> {
        let (parent, id) = (self.parent, self.id.take().expect("only this call takes it"));
        parent.handle.reactor.enter_and_settle(|core| {
            let member = parent.member.open_subgroup(&mut core.engine, id, ranks);
            core.runner.open(&core.engine, id, member);
        })?;
        Ok(Group::new(parent.worker().clone(), id))
    }
}

impl Drop for Forming<'_> {
    fn drop(&mut self) {
        self.id.into_iter().for_each(|id| self.parent.handle.reactor.notify(|core| core.engine.release_group(id)));
    }
}

/// The ranks of `group` that share this one's host, in rising order.
pub fn ranks_on_this_host(group: &Group) -> &[usize] {
    group.member.layout.host_of(group.rank())
}

#[test]
fn some_ranks_make_a_group_without_the_others() {
    let ranks = crate::block_on(crate::local_job(3)).unwrap();
    let begun = [2, 0].map(|rank| Forming::begin(&ranks[rank], 2, 1).unwrap());
    let groups = begun.map(|forming| forming.open(&[2, 0]).unwrap());
    assert_eq!(groups.each_ref().map(ranks_on_this_host), [[0, 1]; 2]);
    let gathers = groups.iter().map(|group| group.all_gather_flat(vec![group.rank()]));
    for (gathered, _) in crate::block_on(futures::future::try_join_all(gathers)).unwrap() {
        assert_eq!(gathered, [0, 1]);
    }
    crate::block_on(futures::future::try_join_all(groups.iter().map(Group::close))).unwrap();
}
