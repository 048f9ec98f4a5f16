//! Groups, contexts, communicators and caching: attributes and names.

use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::abi::{self, attribute_kind::C_POINTER};
use crate::datatype::{Type, TypeHandle};
use crate::edge::{Address, CopyFunction, DeleteFunction, InOut, KeyvalCallbacks, Out, OutText};
use crate::error::{self, Result};
use crate::objects::attribute::{Keyval, Owner};
use crate::objects::comm::Comm;
use crate::objects::handle::Handle;
use crate::{job, lock};

fn create_keyval(owner: Owner, copy: CopyFunction, delete: DeleteFunction, state: Address) -> Result<i32> {
    let callbacks = Mutex::new(KeyvalCallbacks { copy, delete, state, proxies: None });
    Ok(Handle::register(Keyval { owner, callbacks })?.0)
}

fn free_keyval(owner: Owner, keyval: InOut<i32>) -> Result<()> {
    Keyval::find(keyval.get(), owner)?;
    keyval.set(Handle::<Keyval>::new(keyval.get()).free()?.0)
}

fn give(found: Option<Address>, value: Out<Address>, flag: Out<bool>) -> Result<()> {
    flag.set(found.is_some()).and(found.map_or(Ok(()), |found| value.set(found)))
}

pub fn comm_create_keyval(
    copy_fn: CopyFunction,
    delete_fn: DeleteFunction,
    keyval: Out<i32>,
    extra_state: Address,
) -> Result<()> {
    keyval.set(create_keyval(Owner::Communicator, copy_fn, delete_fn, extra_state)?)
}

pub fn comm_free_keyval(keyval: InOut<i32>) -> Result<()> {
    free_keyval(Owner::Communicator, keyval)
}

pub fn comm_set_attr(comm: Comm, keyval: i32, attribute_val: Address) -> Result<()> {
    mpii_comm_set_attr(comm, keyval, attribute_val, C_POINTER)
}

/// For MPICH's bindings, which say how their language keeps an attribute.
pub fn mpii_comm_set_attr(comm: Comm, keyval: i32, attribute_val: Address, kind: i32) -> Result<()> {
    comm.attributes.set(comm.handle(), keyval, Owner::Communicator, attribute_val, kind)
}

pub fn comm_get_attr(comm: Comm, keyval: i32, attribute_val: Out<Address>, flag: Out<bool>) -> Result<()> {
    mpii_comm_get_attr(comm, keyval, attribute_val, flag, C_POINTER)
}

pub fn mpii_comm_get_attr(
    comm: Comm,
    keyval: i32,
    attribute_val: Out<Address>,
    flag: Out<bool>,
    kind: i32,
) -> Result<()> {
    const KEYS: [i32; 7] =
        [abi::TAG_UB, abi::HOST, abi::IO, abi::WTIME_IS_GLOBAL, abi::UNIVERSE_SIZE, abi::LASTUSEDCODE, abi::APPNUM];
    /// C is given pointers to these.
    static VALUES: [AtomicI32; KEYS.len()] = [const { AtomicI32::new(0) }; _];
    // In Fortran, each predefined key is one more than in C.
    let Some(place) = KEYS.iter().position(|&key| keyval == key || keyval == key + 1) else {
        return give(comm.attributes.get(keyval, Owner::Communicator, kind)?, attribute_val, flag);
    };
    let value =
        [i32::MAX, abi::PROC_NULL, abi::ANY_SOURCE, 0, job::get()?.world.size() as i32, error::last_class(), 0][place];
    VALUES[place].store(value, Relaxed);
    let is_for_c = kind == C_POINTER && keyval == KEYS[place];
    give(Some(if is_for_c { Address::of(&VALUES[place]) } else { Address(value as usize) }), attribute_val, flag)
}

pub fn comm_delete_attr(comm: Comm, keyval: i32) -> Result<()> {
    comm.attributes.delete(comm.handle(), keyval, Owner::Communicator)
}

pub fn type_create_keyval(
    copy_fn: CopyFunction,
    delete_fn: DeleteFunction,
    keyval: Out<i32>,
    extra_state: Address,
) -> Result<()> {
    keyval.set(create_keyval(Owner::Datatype, copy_fn, delete_fn, extra_state)?)
}

pub fn type_free_keyval(keyval: InOut<i32>) -> Result<()> {
    free_keyval(Owner::Datatype, keyval)
}

pub fn type_set_attr(datatype: TypeHandle, keyval: i32, attribute_val: Address) -> Result<()> {
    mpii_type_set_attr(datatype, keyval, attribute_val, C_POINTER)
}

pub fn mpii_type_set_attr(datatype: TypeHandle, keyval: i32, attribute_val: Address, kind: i32) -> Result<()> {
    datatype.get()?.attributes.set(datatype.0, keyval, Owner::Datatype, attribute_val, kind)
}

pub fn type_get_attr(datatype: Type, keyval: i32, attribute_val: Out<Address>, flag: Out<bool>) -> Result<()> {
    mpii_type_get_attr(datatype, keyval, attribute_val, flag, C_POINTER)
}

pub fn mpii_type_get_attr(
    datatype: Type,
    keyval: i32,
    attribute_val: Out<Address>,
    flag: Out<bool>,
    kind: i32,
) -> Result<()> {
    give(datatype.attributes.get(keyval, Owner::Datatype, kind)?, attribute_val, flag)
}

pub fn type_delete_attr(datatype: TypeHandle, keyval: i32) -> Result<()> {
    datatype.get()?.attributes.delete(datatype.0, keyval, Owner::Datatype)
}

pub fn comm_set_name(comm: Comm, comm_name: String) -> Result<()> {
    comm.group()?.set_name(&comm_name);
    *lock(&comm.name) = comm_name;
    Ok(())
}

pub fn comm_get_name(comm: Comm, comm_name: OutText, resultlen: Out<i32>) -> Result<()> {
    resultlen.set(comm_name.set(lock(&comm.name).trim_end(), abi::MAX_OBJECT_NAME)?)
}

pub fn type_set_name(datatype: Type, type_name: String) -> Result<()> {
    *lock(&datatype.name) = type_name;
    Ok(())
}

pub fn type_get_name(datatype: Type, type_name: OutText, resultlen: Out<i32>) -> Result<()> {
    resultlen.set(type_name.set(lock(&datatype.name).trim_end(), abi::MAX_OBJECT_NAME)?)
}
