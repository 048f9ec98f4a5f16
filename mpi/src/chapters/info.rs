//! The info object.

use std::sync::Mutex;

use super::length;
use crate::edge::{Arguments, InOut, Out, OutText};
use crate::error::Result;
use crate::objects::handle::Handle;
use crate::objects::info::{Hints, Info, InfoHandle, check_key};
use crate::{abi, lock};

pub fn info_create(info: Out<InfoHandle>) -> Result<()> {
    info.set(Handle::register(Hints::default())?)
}

pub fn info_create_env(_argc: i32, _argv: Arguments, info: Out<InfoHandle>) -> Result<()> {
    info.set(Handle::register(Hints::of_environment())?)
}

pub fn info_dup(info: Info, newinfo: Out<InfoHandle>) -> Result<()> {
    newinfo.set(Handle::register(Hints(Mutex::new(lock(&info.0).clone())))?)
}

pub fn info_free(info: InOut<InfoHandle>) -> Result<()> {
    info.set(info.get().free()?)
}

pub fn info_set(info: Info, key: String, value: String) -> Result<()> {
    check_key(&key)?;
    let (len, most) = (value.len(), abi::MAX_INFO_VAL as usize);
    ensure!(len <= most, ERR_INFO_VALUE, "the value has {len} characters, but may have only {most}");
    let mut entries = lock(&info.0);
    match entries.iter_mut().find(|entry| entry.0 == key) {
        Some(entry) => entry.1 = value,
        None => entries.push((key, value)),
    }
    Ok(())
}

pub fn info_delete(info: Info, key: String) -> Result<()> {
    ensure!(info.get(&key)?.is_some(), ERR_INFO_NOKEY, "the info object has no key {key:?}");
    lock(&info.0).retain(|entry| entry.0 != key);
    Ok(())
}

pub fn info_get_string(info: Info, key: String, buflen: InOut<i32>, value: OutText, flag: Out<bool>) -> Result<()> {
    let Some(found) = info.get(&key)? else { return flag.set(false) };
    if length("buflen", buflen.get())? > 0 {
        value.set(&found, buflen.get())?;
    }
    buflen.set(found.len() as i32 + 1).and(flag.set(true))
}

pub fn info_get_nkeys(info: Info, nkeys: Out<i32>) -> Result<()> {
    nkeys.set(lock(&info.0).len() as i32)
}

pub fn info_get_nthkey(info: Info, n: i32, key: OutText) -> Result<()> {
    let entries = lock(&info.0);
    let entry =
        entries.get(n as usize).ok_or_else(|| error!(ERR_ARG, "n is {n}, but there are {} keys", entries.len()))?;
    key.set(&entry.0, abi::MAX_INFO_KEY + 1).map(drop)
}
