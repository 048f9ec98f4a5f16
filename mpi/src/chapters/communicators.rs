//! Groups, contexts, communicators and caching: the communicators.

use tagwire::internals::{Loans, ranks_on_this_host};

use super::check_tag;
use crate::collective::then;
use crate::edge::{InOut, Out, StatusOut};
use crate::error::Result;
use crate::objects::comm::{Comm, CommHandle, Communicator};
use crate::objects::errhandler::{self, ErrhandlerHandle, Scope};
use crate::objects::group::{Group, GroupHandle};
use crate::objects::handle::Handle;
use crate::objects::info::{Hints, InfoHandle};
use crate::objects::request::{Form, RequestHandle};
use crate::{abi, job, progress};

pub fn comm_size(comm: Comm, size: Out<i32>) -> Result<()> {
    size.set(comm.size() as i32)
}

pub fn comm_rank(comm: Comm, rank: Out<i32>) -> Result<()> {
    rank.set(comm.rank as i32)
}

pub fn comm_group(comm: Comm, group: Out<GroupHandle>) -> Result<()> {
    group.set(comm.local.clone().publish()?)
}

pub fn comm_compare(comm1: Comm, comm2: Comm, result: Out<i32>) -> Result<()> {
    let remote = match (&comm1.remote, &comm2.remote) {
        (Some(one), Some(other)) => one.members.compare(&other.members),
        (None, None) => abi::IDENT,
        _ => abi::UNEQUAL,
    };
    result.set(match (comm1.local.compare(&comm2.local), remote) {
        _ if comm1.handle() == comm2.handle() => abi::IDENT,
        (abi::IDENT, abi::IDENT) => abi::CONGRUENT,
        (abi::UNEQUAL, _) | (_, abi::UNEQUAL) => abi::UNEQUAL,
        _ => abi::SIMILAR,
    })
}

fn duplicate(comm: Comm, newcomm: Out<CommHandle>, form: Form) -> Result<()> {
    // The other ranks need this call even if a callback fails here.
    let future = comm.group()?.duplicate();
    newcomm.set(Communicator::publish(Some(comm.alike()))?)?;
    let copy = newcomm.get().get()?;
    let copied = comm.attributes.copy(comm.handle(), &copy.attributes);
    let mut operation = then(&comm, future, Loans::default(), move |group| {
        copy.open(group);
        Ok(())
    });
    let result = match copied {
        Ok(()) => form.follow(operation),
        Err(error) => operation.wait().and(Err(error)),
    };
    result.inspect_err(|_| _ = comm_free(newcomm))
}

pub fn comm_dup(comm: Comm, newcomm: Out<CommHandle>) -> Result<()> {
    duplicate(comm, newcomm, Form::Blocking(StatusOut::IGNORE))
}

pub fn comm_dup_with_info(comm: Comm, info: InfoHandle, newcomm: Out<CommHandle>) -> Result<()> {
    info.check().and_then(|()| comm_dup(comm, newcomm))
}

pub fn comm_idup(comm: Comm, newcomm: Out<CommHandle>, request: Out<RequestHandle>) -> Result<()> {
    duplicate(comm, newcomm, Form::Immediate(request))
}

pub fn comm_idup_with_info(
    comm: Comm,
    info: InfoHandle,
    newcomm: Out<CommHandle>,
    request: Out<RequestHandle>,
) -> Result<()> {
    info.check().and_then(|()| comm_idup(comm, newcomm, request))
}

/// The ranks in `comm` of the members of `group`.
fn ranks_in(comm: &Comm, group: &Group) -> Result<Vec<usize>> {
    let ranks: Option<_> = comm.local.ranks_of(group).into_iter().collect();
    ranks.ok_or_else(|| error!(ERR_GROUP, "the group has a member that is not in the communicator"))
}

pub fn comm_create(comm: Comm, group: Group, newcomm: Out<CommHandle>) -> Result<()> {
    let ranks = ranks_in(&comm, &group)?;
    let place = ranks.iter().position(|&rank| rank == comm.rank);
    // Ranks of an intracommunicator may give different groups, which then have no member in common.
    let color = place.map(|_| if comm.remote.is_some() { 0 } else { ranks[0] as u32 });
    newcomm.set(Communicator::publish(comm.split(color, place.unwrap_or(0) as i32)?)?)
}

pub fn comm_create_group(comm: Comm, group: Group, tag: i32, newcomm: Out<CommHandle>) -> Result<()> {
    comm.require_intra()?;
    let (ranks, tag) = (ranks_in(&comm, &group)?, check_tag(tag)?);
    newcomm.set(Communicator::publish(ranks.contains(&comm.rank).then(|| comm.of_ranks(&ranks, tag)).transpose()?)?)
}

pub fn comm_split(comm: Comm, color: i32, key: i32, newcomm: Out<CommHandle>) -> Result<()> {
    ensure!(color >= 0 || color == abi::UNDEFINED, ERR_ARG, "the color is {color}, but must not be negative");
    newcomm.set(Communicator::publish(comm.split(color.try_into().ok(), key)?)?)
}

/// The only part of the hardware that is known is the host.
pub fn comm_split_type(
    comm: Comm,
    split_type: i32,
    key: i32,
    info: InfoHandle,
    newcomm: Out<CommHandle>,
) -> Result<()> {
    let by_host = match split_type {
        abi::COMM_TYPE_SHARED => true,
        abi::COMM_TYPE_HW_GUIDED | abi::COMM_TYPE_RESOURCE_GUIDED => {
            info.hint("mpi_hw_resource_type")?.is_some_and(|it| it == "mpi_shared_memory")
        }
        abi::COMM_TYPE_HW_UNGUIDED => ranks_on_this_host(comm.group()?).len() < comm.group()?.size(),
        abi::UNDEFINED => false,
        _ => return Err(error!(ERR_ARG, "{split_type} is no type of split")),
    };
    let color = if by_host { ranks_on_this_host(comm.group()?)[0] as i32 } else { abi::UNDEFINED };
    comm_split(comm, color, key, newcomm)
}

/// Its group is closed when the last operation on it has ended.
pub fn comm_free(comm: InOut<CommHandle>) -> Result<()> {
    let freed = comm.get().get()?;
    let free = || {
        ensure!(matches!(freed, Comm::Made(_)), ERR_COMM, "a predefined communicator cannot be freed");
        freed.attributes.delete_all(freed.handle())?;
        freed.send_buffer.detach()?;
        comm.set(comm.get().free()?)
    };
    free().map_err(|error| error.reported_by(Some(freed.reporter())))
}

pub fn comm_disconnect(comm: InOut<CommHandle>) -> Result<()> {
    if let Comm::Made(made) = comm.get().get()? {
        progress::block_on(made.group()?.barrier())?;
    }
    comm_free(comm)
}

/// No process is ever spawned.
pub fn comm_get_parent(parent: Out<CommHandle>) -> Result<()> {
    parent.set(Handle::NULL)
}

pub fn comm_set_info(_comm: Comm, info: InfoHandle) -> Result<()> {
    info.check()
}

/// It gives the hints that are in use, and none is.
pub fn comm_get_info(_comm: Comm, info_used: Out<InfoHandle>) -> Result<()> {
    info_used.set(Handle::register(Hints::default())?)
}

pub fn comm_test_inter(comm: Comm, flag: Out<bool>) -> Result<()> {
    flag.set(comm.remote.is_some())
}

pub fn comm_remote_size(comm: Comm, size: Out<i32>) -> Result<()> {
    size.set(comm.require_inter()?.members.len() as i32)
}

pub fn comm_remote_group(comm: Comm, group: Out<GroupHandle>) -> Result<()> {
    group.set(comm.require_inter()?.members.clone().publish()?)
}

pub fn intercomm_create(
    local_comm: Comm,
    local_leader: i32,
    peer_comm: CommHandle,
    remote_leader: i32,
    tag: i32,
    newintercomm: Out<CommHandle>,
) -> Result<()> {
    local_comm.require_intra()?;
    let place =
        |comm: &Comm, rank| comm.peer(rank)?.ok_or_else(|| error!(ERR_RANK, "a leader cannot be MPI_PROC_NULL"));
    let leader = place(&local_comm, local_leader)?;
    let made = if leader == local_comm.rank {
        let bridge = peer_comm.get()?;
        local_comm.join(leader, Some((&bridge, place(&bridge, remote_leader)?)), check_tag(tag)?)
    } else {
        local_comm.join(leader, None, 0)
    };
    newintercomm.set(Communicator::publish(Some(made?))?)
}

pub fn intercomm_merge(intercomm: Comm, high: bool, newintracomm: Out<CommHandle>) -> Result<()> {
    newintracomm.set(Communicator::publish(Some(intercomm.merge(high)?))?)
}

/// A tag for a program's name of a new communicator. Only calls that threads make at the same time need different ones.
fn tag_of(stringtag: &str) -> u32 {
    stringtag.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)) | 1 << 31
}

/// Without sessions, every group is a part of `MPI_COMM_WORLD`.
fn from_group(group: &Group, stringtag: &str, info: InfoHandle, errhandler: ErrhandlerHandle) -> Result<Communicator> {
    let world = &job::get()?.world;
    info.check().and(errhandler::find(errhandler.0))?;
    ensure!(group.contains(&world.rank), ERR_GROUP, "this process is not in the group");
    let comm = world.of_ranks(group, tag_of(stringtag))?;
    comm.errhandler.set(errhandler, Scope::Communicator).map(|()| comm)
}

pub fn comm_create_from_group(
    group: Group,
    stringtag: String,
    info: InfoHandle,
    errhandler: ErrhandlerHandle,
    newcomm: Out<CommHandle>,
) -> Result<()> {
    let made = (!group.is_empty()).then(|| from_group(&group, &stringtag, info, errhandler));
    newcomm.set(Communicator::publish(made.transpose()?)?)
}

pub fn intercomm_create_from_groups(
    local_group: Group,
    local_leader: i32,
    remote_group: Group,
    remote_leader: i32,
    stringtag: String,
    info: InfoHandle,
    errhandler: ErrhandlerHandle,
    newintercomm: Out<CommHandle>,
) -> Result<()> {
    if local_group.is_empty() || remote_group.is_empty() {
        return newintercomm.set(Handle::NULL);
    }
    let (world, leader, other) =
        (&job::get()?.world, local_group.member(local_leader)?, remote_group.member(remote_leader)?);
    let local = from_group(&local_group, &stringtag, info, errhandler)?;
    let made =
        local.join(local_leader as usize, (leader == world.rank).then_some((world, other)), tag_of(&stringtag))?;
    newintercomm.set(Communicator::publish(Some(made))?)
}
