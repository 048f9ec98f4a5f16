//! New groups. A split is an all-gather of colours and keys, and a duplicate is a barrier; every member then derives
//! the same context from the parent's and the call's number, so they need agree on nothing more.

use super::{
    call::{Call, Member},
    execution::malformed,
    signature::Kind,
};
use crate::{
    Result,
    proto::{Endpoint, Engine, ScopeId},
};

impl Member {
    pub fn split(&self, color: u64, key: i64) -> Call {
        Call { color, ..self.all_gather(Kind::Split, (&[color.to_le(), (key as u64).to_le()]).into()) }
    }
}

impl Call {
    #[inline]
    pub(super) fn makes_group(&self) -> bool {
        self.signature.is(Kind::Split) || self.signature.is(Kind::Duplicate)
    }

    /// Opens the group that this finished call, the parent's `number`th, has made.
    #[cold]
    pub(super) fn open_group(
        &mut self,
        engine: &mut Engine,
        parent: ScopeId,
        number: u64,
        me: &Member,
    ) -> Result<(ScopeId, Member)> {
        let group = match self.parts.take() {
            None => (engine.open_scope(parent, [number, 0], None), me.clone()),
            Some(parts) => {
                let mut wishes = Vec::new();
                for (rank, part) in parts.into_received(me.rank).iter().enumerate() {
                    let wish: [u64; 2] = bytemuck::try_pod_read_unaligned(part).map_err(|_| malformed(rank))?;
                    wishes.push((u64::from_le(wish[0]), u64::from_le(wish[1]) as i64, rank));
                }
                let color = wishes[me.rank].0;
                wishes.retain(|wish| wish.0 == color);
                wishes.sort_unstable();
                let ranks: Vec<usize> = wishes.into_iter().map(|(_, _, rank)| rank).collect();
                let scope = engine.open_scope(parent, [number, color], Some(&ranks));
                (scope, Member::new(engine.place_in(scope).0, me.layout.select(&ranks)))
            }
        };
        self.new_group = Some(group.0);
        Ok(group)
    }

    /// This call has failed here, but may have finished elsewhere. So that the group's other members, whoever they are,
    /// do not wait for this rank, it opens the group with the whole parent and drops it.
    #[cold]
    pub(super) fn forgo_group(&self, engine: &mut Engine, parent: ScopeId, number: u64) {
        let scope = engine.open_scope(parent, [number, self.color], None);
        engine.release_handle(Endpoint::Scope(scope));
    }

    /// The group that a split or a duplicate has made, which the caller must release in the end.
    pub fn into_group(self) -> ScopeId {
        self.new_group.expect("a split that has finished has opened its group")
    }
}
