//! Deprecated and removed interfaces, which old programs still call.

use super::{caching, datatypes, environment, length};
use crate::datatype::{Type, TypeHandle};
use crate::edge::{
    Address, Aint, Array, CommHandlerFunction, CopyFunction, Counts, DeleteFunction, InOut, Out, OutText, SmallCount,
};
use crate::error::Result;
use crate::objects::comm::Comm;
use crate::objects::errhandler::ErrhandlerHandle;
use crate::objects::info::Info;

pub fn keyval_create(
    copy_fn: CopyFunction,
    delete_fn: DeleteFunction,
    keyval: Out<i32>,
    extra_state: Address,
) -> Result<()> {
    caching::comm_create_keyval(copy_fn, delete_fn, keyval, extra_state)
}

pub fn keyval_free(keyval: InOut<i32>) -> Result<()> {
    caching::comm_free_keyval(keyval)
}

pub fn attr_put(comm: Comm, keyval: i32, attribute_val: Address) -> Result<()> {
    caching::comm_set_attr(comm, keyval, attribute_val)
}

pub fn attr_get(comm: Comm, keyval: i32, attribute_val: Out<Address>, flag: Out<bool>) -> Result<()> {
    caching::comm_get_attr(comm, keyval, attribute_val, flag)
}

pub fn attr_delete(comm: Comm, keyval: i32) -> Result<()> {
    caching::comm_delete_attr(comm, keyval)
}

pub fn info_get(info: Info, key: String, valuelen: i32, value: OutText, flag: Out<bool>) -> Result<()> {
    length("valuelen", valuelen)?;
    let Some(found) = info.get(&key)? else { return flag.set(false) };
    value.set(&found, valuelen.saturating_add(1)).and(flag.set(true))
}

pub fn info_get_valuelen(info: Info, key: String, valuelen: Out<i32>, flag: Out<bool>) -> Result<()> {
    let Some(found) = info.get(&key)? else { return flag.set(false) };
    valuelen.set(found.len() as i32).and(flag.set(true))
}

pub fn errhandler_create(function: CommHandlerFunction, errhandler: Out<ErrhandlerHandle>) -> Result<()> {
    environment::comm_create_errhandler(function, errhandler)
}

pub fn errhandler_set(comm: Comm, errhandler: ErrhandlerHandle) -> Result<()> {
    environment::comm_set_errhandler(comm, errhandler)
}

pub fn errhandler_get(comm: Comm, errhandler: Out<ErrhandlerHandle>) -> Result<()> {
    environment::comm_get_errhandler(comm, errhandler)
}

pub fn address(location: Address, address: Out<Aint>) -> Result<()> {
    datatypes::get_address(location, address)
}

pub fn type_extent(datatype: Type, extent: Out<Aint>) -> Result<()> {
    extent.set(datatype.shape.extent())
}

pub fn type_lb(datatype: Type, displacement: Out<Aint>) -> Result<()> {
    displacement.set(datatype.shape.bounds().start)
}

pub fn type_ub(datatype: Type, displacement: Out<Aint>) -> Result<()> {
    displacement.set(datatype.shape.bounds().end)
}

pub fn type_hvector(
    count: SmallCount,
    blocklength: SmallCount,
    stride: Aint,
    oldtype: Type,
    newtype: Out<TypeHandle>,
) -> Result<()> {
    datatypes::type_create_hvector(count, blocklength, stride, oldtype, newtype, Counts::Small)
}

pub fn type_hindexed(
    count: SmallCount,
    blocklengths: Array<SmallCount>,
    displacements: Array<Aint>,
    oldtype: Type,
    newtype: Out<TypeHandle>,
) -> Result<()> {
    datatypes::type_create_hindexed(count, blocklengths, displacements, oldtype, newtype, Counts::Small)
}

pub fn type_struct(
    count: SmallCount,
    blocklengths: Array<SmallCount>,
    displacements: Array<Aint>,
    types: Array<TypeHandle>,
    newtype: Out<TypeHandle>,
) -> Result<()> {
    datatypes::type_create_struct(count, blocklengths, displacements, types, newtype, Counts::Small)
}
