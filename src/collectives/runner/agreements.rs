//! The calls that the engine's agreements serve: `agree`, `shrink`, and the first step of `rejoin`.

use super::{CallId, Entry, Runner, State};
use crate::collectives::call::Call;
use crate::memory::Storage;
use crate::proto::{Decision, Engine, GroupId, Owner};
use crate::{Error, ErrorKind, Result};

/// What a rank calls an agreement for. The numbers are its votes, and part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Yes = 0b0010,
    No = 0b0011,
    Shrink = 0b0100,
    Rejoin = 0b1000,
}

/// Set in the first word of the name of a group that a shrink makes, where a collective has its number.
const SHRUNK: u64 = 1 << 63;

impl Runner {
    pub fn start_agreement(&mut self, engine: &mut Engine, id: GroupId, purpose: Purpose) -> Result<CallId> {
        engine.agree(id, purpose as u64)?;
        let (running, count) = &mut self.groups[id].agreements;
        let new_group = (purpose == Purpose::Shrink).then(|| engine.begin_group(id, [SHRUNK | *count, 0]));
        let call = Call { new_group, ..Call::placeholder() };
        let key = self.calls.insert(Entry { call, number: *count, state: State::Unfinished, owner: Owner::Future });
        running.push_back(key);
        *count += 1;
        Ok(key)
    }

    pub(super) fn end_agreement(&mut self, engine: &mut Engine, id: GroupId, decision: Result<Decision>) {
        let group = &mut self.groups[id];
        let key = group.agreements.0.pop_front().expect("each agreement has its call");
        let Entry { call, number, .. } = &mut self.calls[key];
        let decision = decision.and_then(|it| check_purpose(it, *number).map_err(|error| engine.in_group(id, error)));
        match (&decision, call.new_group) {
            (Ok(Decision { absent, .. }), Some(child)) => {
                let survives = |rank: &usize| absent.binary_search(rank).is_err();
                let survivors: Vec<_> = (0..group.member.size()).filter(survives).collect();
                let member = group.member.open_subgroup(engine, child, &survivors);
                self.open(engine, child, member);
            }
            (Ok(Decision { votes, absent }), None) => {
                call.vector = Some(Storage::from_vec([&[*votes as usize], &absent[..]].concat()));
            }
            (Err(_), _) => call.new_group.take().into_iter().for_each(|child| engine.release_group(child)),
        }
        self.publish(engine, key, decision.map(drop));
    }
}

fn check_purpose(decision: Decision, number: u64) -> Result<Decision> {
    let names = [(Purpose::Yes, "agree"), (Purpose::Shrink, "shrink"), (Purpose::Rejoin, "rejoin")];
    let called: Vec<_> = names.iter().filter(|it| decision.votes & it.0 as u64 != 0).map(|it| it.1).collect();
    if called.len() == 1 {
        return Ok(decision);
    }
    let text = format!(
        "the group's agreement number {} differs between ranks, which have called {}; all must call the same",
        number + 1,
        called.join(" and ")
    );
    Err(Error::new(ErrorKind::Mismatch, text))
}

impl Call {
    /// Of an agreement that makes no group: whether every vote was yes, and the ranks that are no survivors.
    pub fn into_verdict(self) -> (bool, Vec<usize>) {
        let mut absent: Vec<usize> = self.into_records();
        (absent.remove(0) != Purpose::No as usize, absent)
    }
}
