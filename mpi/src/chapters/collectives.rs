//! Collective communication.

use tagwire::internals::Loans;

use super::count_of;
use crate::collective::blocks::Blocks::{Regular, Repeated, Typed, Varying};
use crate::collective::reduction::{Kind, Output, Reduction};
use crate::collective::{Role, exchange, then};
use crate::datatype::{TypeHandle, predefined};
use crate::edge::{
    Address, Buffer, Combiner, ConstAddress, Count, Displacement, In, InOut, LargeUserFunction, Out, UserFunction,
};
use crate::error::Result;
use crate::objects::comm::Comm;
use crate::objects::handle::Handle;
use crate::objects::op::{Op, OpHandle, Operator};
use crate::objects::request::{CollectiveForm, Form};

#[inline(always)]
pub fn barrier(comm: Comm, form: CollectiveForm) -> Result<()> {
    form.run_collective(comm, |comm| Ok(then(comm, comm.group()?.barrier(), Loans::default(), Ok)))
}

pub fn bcast(
    buffer: Address,
    count: Count,
    datatype: TypeHandle,
    root: i32,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::broadcast(form, comm, root, Repeated(buffer, count, datatype))
}

pub fn gather(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcount: Count,
    recvtype: TypeHandle,
    root: i32,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::gather(form, comm, root, Repeated(sendbuf, sendcount, sendtype), Regular(recvbuf, recvcount, recvtype))
}

pub fn gatherv(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcounts: In<Count>,
    displs: In<Displacement>,
    recvtype: TypeHandle,
    root: i32,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::gather(
        form,
        comm,
        root,
        Repeated(sendbuf, sendcount, sendtype),
        Varying(recvbuf, recvcounts, displs, recvtype),
    )
}

pub fn scatter(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcount: Count,
    recvtype: TypeHandle,
    root: i32,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::scatter(form, comm, root, Regular(sendbuf, sendcount, sendtype), Repeated(recvbuf, recvcount, recvtype))
}

pub fn scatterv(
    sendbuf: ConstAddress,
    sendcounts: In<Count>,
    displs: In<Displacement>,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcount: Count,
    recvtype: TypeHandle,
    root: i32,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::scatter(
        form,
        comm,
        root,
        Varying(sendbuf, sendcounts, displs, sendtype),
        Repeated(recvbuf, recvcount, recvtype),
    )
}

pub fn allgather(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcount: Count,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::all_gather(form, comm, Repeated(sendbuf, sendcount, sendtype), Regular(recvbuf, recvcount, recvtype))
}

pub fn allgatherv(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcounts: In<Count>,
    displs: In<Displacement>,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::all_gather(
        form,
        comm,
        Repeated(sendbuf, sendcount, sendtype),
        Varying(recvbuf, recvcounts, displs, recvtype),
    )
}

pub fn alltoall(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcount: Count,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    exchange::all_to_all(form, comm, Regular(sendbuf, sendcount, sendtype), Regular(recvbuf, recvcount, recvtype))
}

pub fn alltoallv(
    sendbuf: ConstAddress,
    sendcounts: In<Count>,
    sdispls: In<Displacement>,
    sendtype: TypeHandle,
    recvbuf: Address,
    recvcounts: In<Count>,
    rdispls: In<Displacement>,
    recvtype: TypeHandle,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    let send = Varying(sendbuf, sendcounts, sdispls, sendtype);
    exchange::all_to_all(form, comm, send, Varying(recvbuf, recvcounts, rdispls, recvtype))
}

pub fn alltoallw(
    sendbuf: ConstAddress,
    sendcounts: In<Count>,
    sdispls: In<Displacement>,
    sendtypes: In<TypeHandle>,
    recvbuf: Address,
    recvcounts: In<Count>,
    rdispls: In<Displacement>,
    recvtypes: In<TypeHandle>,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    let send = Typed(sendbuf, sendcounts, sdispls, sendtypes);
    exchange::all_to_all(form, comm, send, Typed(recvbuf, recvcounts, rdispls, recvtypes))
}

/// A reduction of `count` elements, of whose result this rank gets the `share`, if it gets any.
#[inline(always)]
fn run_reduction(
    kind: Kind,
    [sendbuf, recvbuf]: [Address; 2],
    count: i64,
    share: std::ops::Range<i64>,
    handle: TypeHandle,
    op: Op,
    comm: Comm,
    form: Form,
) -> Result<()> {
    let datatype = handle.get()?;
    let (gives, gets) = match kind {
        Kind::ToRoot(role) => (role.partner(&comm).is_some(), role == Role::Root),
        Kind::ExclusiveScan => (true, comm.rank > 0),
        Kind::ToAll | Kind::Scatter | Kind::Scan => (true, true),
    };
    let in_place = sendbuf.is_in_place() && comm.remote.is_none() && !matches!(kind, Kind::ToRoot(Role::Member(_)));
    let (mut input, mut output) = (None, None);
    if gives {
        input = Some(Buffer::new(if in_place { recvbuf } else { sendbuf }, count, datatype.clone())?);
    }
    if gets {
        let start = (share.start as usize).saturating_mul(datatype.shape.size() as usize);
        output = Some(Output { buffer: Buffer::new(recvbuf, share.end - share.start, datatype.clone())?, start });
    }
    let reduction = Reduction { kind, reducer: op.reducer(handle, &datatype)?, input, output };
    match form {
        Form::Persistent(_) => form.run_collective(comm, move |comm| reduction.start(comm)),
        // Moving it into a closure copies it, which a short reduction feels.
        _ => form.follow(reduction.start(&comm)?),
    }
}

pub fn reduce(
    sendbuf: ConstAddress,
    recvbuf: Address,
    count: Count,
    datatype: TypeHandle,
    op: OpHandle,
    root: i32,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    let role = Role::of(&comm, root)?;
    // None of a bystander's other arguments count.
    let (datatype, op) =
        if role == Role::Bystander { (TypeHandle::BYTE, Handle::new(crate::abi::BOR)) } else { (datatype, op) };
    run_reduction(Kind::ToRoot(role), [sendbuf, recvbuf], count, 0..count, datatype, op.get()?, comm, form)
}

#[inline(always)]
pub fn allreduce(
    sendbuf: ConstAddress,
    recvbuf: Address,
    count: Count,
    datatype: TypeHandle,
    op: Op,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    run_reduction(Kind::ToAll, [sendbuf, recvbuf], count, 0..count, datatype, op, comm, form)
}

pub fn reduce_scatter_block(
    sendbuf: ConstAddress,
    recvbuf: Address,
    recvcount: Count,
    datatype: TypeHandle,
    op: Op,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    let [start, end, count] =
        [comm.rank, comm.rank + 1, comm.size()].map(|blocks| recvcount.saturating_mul(blocks as i64));
    run_reduction(Kind::Scatter, [sendbuf, recvbuf], count, start..end, datatype, op, comm, form)
}

pub fn reduce_scatter(
    sendbuf: ConstAddress,
    recvbuf: Address,
    recvcounts: In<Count>,
    datatype: TypeHandle,
    op: Op,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    let counts = recvcounts.read(comm.size())?;
    counts.iter().try_for_each(|&count| count_of(count).map(drop))?;
    let sum = |blocks: usize| counts[..blocks].iter().copied().fold(0, i64::saturating_add);
    // Unequal shares are cut from the whole result.
    let kind = if counts.iter().all(|&count| count == counts[0]) { Kind::Scatter } else { Kind::ToAll };
    run_reduction(
        kind,
        [sendbuf, recvbuf],
        sum(comm.size()),
        sum(comm.rank)..sum(comm.rank + 1),
        datatype,
        op,
        comm,
        form,
    )
}

pub fn scan(
    sendbuf: ConstAddress,
    recvbuf: Address,
    count: Count,
    datatype: TypeHandle,
    op: Op,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    comm.require_intra()?;
    run_reduction(Kind::Scan, [sendbuf, recvbuf], count, 0..count, datatype, op, comm, form)
}

pub fn exscan(
    sendbuf: ConstAddress,
    recvbuf: Address,
    count: Count,
    datatype: TypeHandle,
    op: Op,
    comm: Comm,
    form: CollectiveForm,
) -> Result<()> {
    comm.require_intra()?;
    run_reduction(Kind::ExclusiveScan, [sendbuf, recvbuf], count, 0..count, datatype, op, comm, form)
}

pub fn reduce_local(inbuf: ConstAddress, inoutbuf: Address, count: Count, datatype: TypeHandle, op: Op) -> Result<()> {
    let [input, output] = [inbuf, inoutbuf].map(|base| Buffer::new(base, count, datatype.get()?));
    ensure!(inbuf != inoutbuf || count == 0, ERR_BUFFER, "the two buffers are the same");
    op.reducer(datatype, &datatype.get()?)?.apply_to_buffers(&input?, &output?)
}

pub fn type_get_value_index(value_type: TypeHandle, index_type: TypeHandle, pair_type: Out<TypeHandle>) -> Result<()> {
    value_type.get().and(index_type.get())?;
    pair_type.set(predefined::pair_of(value_type.0, index_type.0).map_or(Handle::NULL, Handle::new))
}

pub(super) fn create_operator(combiner: Combiner, commutes: bool, op: Out<OpHandle>) -> Result<()> {
    ensure!(!combiner.is_null(), ERR_ARG, "the function is a null pointer");
    op.set(Handle::register(Operator::User { combiner, commutes })?)
}

pub fn op_create(user_fn: UserFunction, commute: bool, op: Out<OpHandle>) -> Result<()> {
    create_operator(Combiner::Small(user_fn), commute, op)
}

pub fn op_create_c(user_fn: LargeUserFunction, commute: bool, op: Out<OpHandle>) -> Result<()> {
    create_operator(Combiner::Large(user_fn), commute, op)
}

pub fn op_free(op: InOut<OpHandle>) -> Result<()> {
    op.set(op.get().free()?)
}

pub fn op_commutative(op: Op, commute: Out<bool>) -> Result<()> {
    commute.set(!matches!(*op, Operator::OneSided | Operator::User { commutes: false, .. }))
}
