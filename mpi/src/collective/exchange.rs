//! The collectives that only move data. It travels as bytes, since ranks may describe it by different datatypes.

use std::sync::Arc;

use tagwire::internals::{self, Exchange, Loans, SendMode};
use tagwire::{Bytes, Payload};

use super::blocks::Blocks;
use super::{Role, then};
use crate::edge::{Buffer, InPlace, Memory};
use crate::error::Result;
use crate::objects::comm::Comm;
use crate::objects::request::Form;
use crate::operation::{Operation, Purpose, truncated};

/// Which of tagwire's calls carries the blocks.
#[derive(Clone, Copy)]
enum Pattern {
    Gather(usize),
    Scatter(usize),
    AllGather,
    AllToAll,
    /// The blocks are copied first, since those that arrive overwrite them.
    AllToAllInPlace,
}

/// Blocks, each with the place in tagwire's group of the rank that it goes to or comes from.
type Placed = Vec<(usize, Buffer)>;

#[inline(always)]
fn run(form: Form, comm: Comm, pattern: Pattern, sends: Placed, rooms: Placed) -> Result<()> {
    let rooms = Arc::new(rooms);
    // Only the root's side of an intercommunicator knows that a call has a root among its ranks, and not even which.
    let is_rooted = matches!(pattern, Pattern::Gather(_) | Pattern::Scatter(_));
    let pattern = if is_rooted && comm.remote.is_some() { Pattern::AllToAll } else { pattern };
    form.run_collective(comm, move |comm| {
        let (group, mut loans, rooms, first) = (comm.group()?, Loans::default(), rooms.clone(), comm.peers().start);
        let mut payload = |buffer: &Buffer| match pattern {
            Pattern::AllToAllInPlace => buffer.packed().map(Payload::from),
            _ => buffer.payload(&mut loans),
        };
        let what = if let Pattern::Gather(_) | Pattern::AllGather = pattern {
            let part = sends.first().map_or(Ok(Payload::default()), |send| payload(&send.1))?;
            if let Pattern::Gather(root) = pattern { Exchange::Gather(root, part) } else { Exchange::AllGather(part) }
        } else {
            let mut parts: Vec<_> = (0..group.size()).map(|_| Payload::default()).collect();
            for (place, buffer) in &sends {
                parts[*place] = payload(buffer)?;
            }
            if let Pattern::Scatter(root) = pattern {
                Exchange::Scatter(root, parts)
            } else {
                Exchange::AllToAll(parts)
            }
        };
        let others = rooms.iter().filter(|(place, _)| *place != group.rank());
        let lent = others.filter_map(|(place, room)| Some((*place, room.lent_room(&mut loans)?))).collect();
        Ok(then(comm, internals::exchange(group, what, lent), loans, move |parts| {
            rooms.iter().try_for_each(|(place, room)| fill(room, place - first, &parts[*place]))
        }))
    })
}

fn fill(room: &Buffer, source: usize, part: &[u8]) -> Result<()> {
    room.unpack(part);
    if part.len() <= room.len() { Ok(()) } else { Err(truncated(source, part.len(), room.len())) }
}

/// Whether `blocks` say that this rank's own data is where it belongs already.
fn is_in_place(comm: &Comm, blocks: Blocks) -> bool {
    blocks.is_in_place() && comm.remote.is_none()
}

/// A block for each peer, but with `in_place` none for this rank.
#[inline(always)]
fn for_peers(comm: &Comm, blocks: Blocks, in_place: bool) -> Result<Placed> {
    let mut placed = blocks.for_places(comm.peers())?;
    placed.retain(|block| !in_place || block.0 != comm.rank);
    Ok(placed)
}

/// This rank's `own` block of a gather or scatter, and at the root those of `all` ranks.
fn rooted(comm: &Comm, role: Role, own: Blocks, all: Blocks) -> Result<(Placed, Placed)> {
    let in_place = role == Role::Root && is_in_place(comm, own);
    let all = if role == Role::Root { for_peers(comm, all, in_place)? } else { Vec::new() };
    Ok((own.for_places(role.partner(comm).filter(|_| !in_place))?, all))
}

pub fn gather(form: Form, comm: Comm, root: i32, send: Blocks, receive: Blocks) -> Result<()> {
    let role = Role::of(&comm, root)?;
    let ((sends, rooms), pattern) = (rooted(&comm, role, send, receive)?, Pattern::Gather(role.root(&comm)));
    run(form, comm, pattern, sends, rooms)
}

pub fn scatter(form: Form, comm: Comm, root: i32, send: Blocks, receive: Blocks) -> Result<()> {
    let role = Role::of(&comm, root)?;
    let ((rooms, sends), pattern) = (rooted(&comm, role, receive, send)?, Pattern::Scatter(role.root(&comm)));
    run(form, comm, pattern, sends, rooms)
}

pub fn all_gather(form: Form, comm: Comm, send: Blocks, receive: Blocks) -> Result<()> {
    let in_place = is_in_place(&comm, send);
    let own = if in_place { receive.block(comm.rank)? } else { send.block(0)? };
    let rooms = for_peers(&comm, receive, in_place)?;
    run(form, comm, Pattern::AllGather, vec![(0, own)], rooms)
}

pub fn all_to_all(form: Form, comm: Comm, send: Blocks, receive: Blocks) -> Result<()> {
    let in_place = is_in_place(&comm, send);
    let rooms = for_peers(&comm, receive, in_place)?;
    let (pattern, sends) = match in_place {
        true => (Pattern::AllToAllInPlace, rooms.clone()),
        false => (Pattern::AllToAll, for_peers(&comm, send, false)?),
    };
    run(form, comm, pattern, sends, rooms)
}

pub fn broadcast(form: Form, comm: Comm, root: i32, data: Blocks) -> Result<()> {
    if comm.remote.is_some() {
        return scatter(form, comm, root, data, data);
    }
    let (root, buffer) = (Role::of(&comm, root)?.root(&comm), data.block(0)?);
    form.run_collective(comm, move |comm| {
        let (buffer, is_root) = (buffer.clone(), comm.rank == root);
        let call = InPlace::broadcast(comm.group()?, root, if is_root { buffer.outgoing()? } else { buffer.room()? });
        let finish = move |misfit: Option<Bytes>, memory: Memory| match misfit {
            Some(data) => fill(&buffer, root, &data).and_then(|()| {
                Err(error!(
                    ERR_NOT_SAME,
                    "the root has sent {} bytes, but this rank expects {}",
                    data.len(),
                    buffer.len()
                ))
            }),
            None if is_root => Ok(()),
            None => {
                buffer.take(&memory, buffer.len());
                Ok(())
            }
        };
        Ok(Operation::Collective(comm.clone(), Box::new((call, finish))))
    })
}

/// One receive and one send for each neighbour. Those of successive calls pair up by their order.
pub fn with_neighbours(form: Form, comm: Comm, send: Blocks, receive: Blocks) -> Result<()> {
    let topology = comm.topology.as_ref().ok_or_else(|| error!(ERR_TOPOLOGY, "the communicator has no topology"))?;
    let neighbours = topology.neighbours(comm.rank as i32)?;
    let (rooms, sends) = (receive.for_places(neighbours.sources)?, send.for_places(neighbours.destinations)?);
    form.run_collective(comm, move |comm| {
        let receives = rooms.iter().map(|&((rank, tag), ref room)| {
            Operation::receive(comm, comm.source(rank)?, Purpose::Neighbours.tag(tag).into(), room)
        });
        let sends = sends.iter().map(|&((rank, tag), ref block)| {
            Operation::send(comm, comm.peer(rank)?, Purpose::Neighbours.tag(tag), block.outgoing()?, SendMode::Standard)
        });
        Operation::all([Ok(Operation::EMPTY)].into_iter().chain(receives).chain(sends))
    })
}
