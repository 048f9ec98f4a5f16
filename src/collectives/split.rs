//! New groups. A split is an all-gather of colours and keys, and a duplicate is a barrier; every member derives the same
//! context from the parent's, the call's number and the colour, so they need agree on nothing more.

use super::{
    call::{Call, Member},
    execution::malformed,
    signature::Kind,
};
use crate::{
    Result,
    proto::{Engine, GroupId},
};

impl Member {
    pub fn split(&self, color: u64, key: i64) -> Call {
        Call { color, ..self.all_gather(Kind::Split, (&[color.to_le(), (key as u64).to_le()]).into()) }
    }

    /// Opens the `group` that was begun, with these `ranks` of this one, and returns this rank's place in it.
    pub fn open_subgroup(&self, engine: &mut Engine, group: GroupId, ranks: &[usize]) -> Member {
        engine.open_group(group, Some(ranks));
        Member { rank: engine.place_in(group).0, layout: self.layout.select(ranks).into(), tuning: self.tuning }
    }
}

impl Call {
    #[inline]
    pub(super) fn makes_group(&self) -> bool {
        self.signature.is(Kind::Split) || self.signature.is(Kind::Duplicate) || self.signature.is(Kind::Window)
    }

    /// Opens the `group` that this finished call has made, and returns this rank's place in it.
    #[cold]
    pub(super) fn open_group(&mut self, engine: &mut Engine, group: GroupId, me: &Member) -> Result<Member> {
        let Some(parts) = self.parts.take_if(|_| self.signature.is(Kind::Split)) else {
            engine.open_group(group, None);
            return Ok(me.clone());
        };
        let mut wishes = Vec::new();
        for (rank, part) in parts.into_received(me.rank).iter().enumerate() {
            let wish: [u64; 2] = bytemuck::try_pod_read_unaligned(part).map_err(|_| malformed(rank))?;
            wishes.push((u64::from_le(wish[0]), u64::from_le(wish[1]) as i64, rank));
        }
        wishes.retain(|wish| wish.0 == self.color);
        wishes.sort_unstable();
        let ranks: Vec<usize> = wishes.into_iter().map(|(_, _, rank)| rank).collect();
        Ok(me.open_subgroup(engine, group, &ranks))
    }

    /// The group that a split or a duplicate has made, which the caller must release in the end.
    pub fn into_group(self) -> GroupId {
        self.new_group.expect("a split that has finished has opened its group")
    }
}
