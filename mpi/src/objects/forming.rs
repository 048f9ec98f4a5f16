//! The ways to make a communicator with other members than its parent's.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tagwire::internals::Forming;

use super::comm::{Communicator, Remote};
use super::group::Members;
use crate::error::Result;
use crate::job::{self, Channel};
use crate::operation::Purpose;
use crate::progress::block_on;

/// With the rank that draws it, it names a new group. `MPI_COMM_SELF` has 0.
fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    SERIAL.fetch_add(1, Relaxed)
}

impl Communicator {
    /// As `MPI_Comm_split`. A rank with no colour gets no communicator.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Communicator>> {
        let (group, wish) = (self.group()?, [color.map_or(-1, i64::from), key.into()]);
        let is_second_side = self.own_side().start > 0;
        let (wishes, made) =
            (group.all_gather_flat(vec![wish]), group.split(wish[0] as u64, wish[1] + ((is_second_side as i64) << 32)));
        let (wishes, channel) = (block_on(wishes)?.0, Channel::from(block_on(made)?));
        let chosen = |members: &Members, places: Range<usize>| {
            let mut chosen: Vec<_> =
                wishes[places].iter().zip(members.iter()).filter(|it| it.0[0] == wish[0]).collect();
            chosen.sort_by_key(|it| it.0[1]);
            chosen.into_iter().map(|it| *it.1).collect::<Members>()
        };
        let local = chosen(&self.local, self.own_side());
        let first = if is_second_side { 0 } else { local.len() };
        let remote =
            self.remote.as_ref().map(|remote| Remote { members: chosen(&remote.members, self.peers()), first });
        let exists = color.is_some() && remote.as_ref().is_none_or(|remote| !remote.members.is_empty());
        Ok(exists.then(|| self.derive(channel, local, remote)))
    }

    /// As `MPI_Comm_create_group`. `ranks` are this communicator's, and include this one.
    pub fn of_ranks(&self, ranks: &[usize], tag: u32) -> Result<Communicator> {
        let (group, founder, tag) = (self.group()?, ranks[0], Purpose::Forming.tag(tag));
        let others = || ranks[1..].iter().copied();
        // The founder gives out the name, hears that each has begun the group, and then says that all have.
        let forming = if self.rank == founder {
            let serial = next_serial();
            let forming = Forming::begin(group, founder as u32, serial)?;
            others().try_for_each(|rank| block_on(group.send(rank, tag, [serial])))?;
            others().try_for_each(|rank| block_on(group.recv(rank, tag)).map(drop))?;
            others().try_for_each(|rank| block_on(group.send(rank, tag, "")))?;
            forming
        } else {
            let mut serial = [0u64];
            block_on(group.recv_slice(founder, tag, &mut serial))?;
            let forming = Forming::begin(group, founder as u32, serial[0])?;
            block_on(group.send(founder, tag, ""))?;
            block_on(group.recv(founder, tag))?;
            forming
        };
        Ok(self.derive(forming.open(ranks)?.into(), ranks.iter().map(|&rank| self.local[rank]).collect(), None))
    }

    /// As `MPI_Intercomm_create`. The `leader` has a `bridge`: a communicator, and the other leader's place in its
    /// group.
    pub fn join(&self, leader: usize, bridge: Option<(&Communicator, usize)>, tag: u32) -> Result<Communicator> {
        let (group, tag) = (self.group()?, Purpose::Leaders.tag(tag));
        // Gives all of this side what the other leader has said, followed by what this one has.
        let swap = |words: Vec<usize>| -> Result<Vec<usize>> {
            let mut heard = Vec::new();
            if let Some((bridge, other)) = bridge {
                let sent = bridge.group()?.send(other, tag, &words);
                heard = block_on(bridge.group()?.recv_into(other, tag, heard))?.into_payload();
                block_on(sent)?;
                heard.extend(words.first());
            }
            Ok(block_on(group.broadcast(leader, heard))?)
        };
        let heard = swap([&[next_serial() as usize, self.local[leader]], &self.local[..]].concat())?;
        let [their_serial, their_leader, ref theirs @ .., our_serial] = heard[..] else {
            return Err(error!(ERR_OTHER, "the remote leader is not making an intercommunicator with this tag"));
        };
        let remote: Members = theirs.iter().copied().collect();
        ensure!(
            remote.ranks_of(&self.local).iter().all(Option::is_none),
            ERR_COMM,
            "the two groups have a rank in common"
        );
        let (founder, serial) = (self.local[leader], our_serial).min((their_leader, their_serial));
        let forming = Forming::begin(job::get()?.world.group()?, founder as u32, serial as u64)?;
        block_on(group.barrier())?;
        swap(Vec::new())?;
        let (ranks, first) = match founder == their_leader {
            true => ([theirs, &self.local].concat(), 0),
            false => ([&self.local, theirs].concat(), self.size()),
        };
        Ok(self.derive(forming.open(&ranks)?.into(), self.local.clone(), Some(Remote { members: remote, first })))
    }

    /// As `MPI_Intercomm_merge`.
    pub fn merge(&self, is_high: bool) -> Result<Communicator> {
        let remote = self.require_inter()?;
        let channel = Channel::from(block_on(self.group()?.split(0, is_high.into()))?);
        let sides =
            if channel.rank() == self.rank { [&self.local, &remote.members] } else { [&remote.members, &self.local] };
        Ok(self.derive(channel, sides.iter().flat_map(|side| side.iter().copied()).collect(), None))
    }
}
