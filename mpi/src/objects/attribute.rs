//! Values that a program caches on communicators and datatypes.

use std::sync::{Arc, Mutex};

use super::handle::{Handle, Object, Ref, Table};
use crate::abi::{self, attribute_kind::C_POINTER};
use crate::edge::{Address, KeyvalCallbacks};
use crate::error::Result;
use crate::lock;

/// What a key is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Communicator,
    Datatype,
}

pub struct Keyval {
    pub owner: Owner,
    pub callbacks: Mutex<KeyvalCallbacks>,
}

impl Object for Keyval {
    const NULL: i32 = abi::KEYVAL_INVALID;

    fn table() -> &'static Table<Arc<Keyval>> {
        static TABLE: Table<Arc<Keyval>> = Table::new(abi::prefix::KEYVAL, "attribute key", abi::ERR_KEYVAL);
        &TABLE
    }
}

impl Keyval {
    pub fn find(key: i32, owner: Owner) -> Result<Ref<Keyval>> {
        let keyval = Handle::<Keyval>::new(key).get()?;
        ensure!(keyval.owner == owner, ERR_KEYVAL, "the key was made for a {:?}, not a {owner:?}", keyval.owner);
        Ok(keyval)
    }
}

#[derive(Clone)]
struct Attribute {
    key: i32,
    keyval: Ref<Keyval>,
    /// C sees what Fortran has stored through a pointer, so it must not move.
    value: Arc<Address>,
    /// One of `abi::attribute_kind`: how it was stored.
    kind: i32,
}

impl Attribute {
    fn callbacks(&self) -> KeyvalCallbacks {
        *lock(&self.keyval.callbacks)
    }
}

/// One object's, oldest first. Callbacks may use them, and so run with the list unlocked. `object` is always the
/// handle.
#[derive(Default)]
pub struct Attributes(Mutex<Vec<Attribute>>);

impl Attributes {
    /// The key may have been freed since.
    fn find(&self, key: i32, owner: Owner) -> Result<Option<Attribute>> {
        let found = lock(&self.0).iter().find(|it| it.key == key).cloned();
        if found.is_none() {
            Keyval::find(key, owner)?;
        }
        Ok(found)
    }

    pub fn get(&self, key: i32, owner: Owner, kind: i32) -> Result<Option<Address>> {
        let seen =
            |it: Attribute| if kind == C_POINTER && it.kind != kind { Address::of(&*it.value) } else { *it.value };
        Ok(self.find(key, owner)?.map(seen))
    }

    pub fn set(&self, object: i32, key: i32, owner: Owner, value: Address, kind: i32) -> Result<()> {
        let keyval = Keyval::find(key, owner)?;
        self.delete(object, key, owner)?;
        lock(&self.0).push(Attribute { key, keyval, value: value.into(), kind });
        Ok(())
    }

    pub fn delete(&self, object: i32, key: i32, owner: Owner) -> Result<()> {
        self.find(key, owner)?.map_or(Ok(()), |attribute| self.remove(object, &attribute))
    }

    /// If the callback fails, the attribute stays.
    fn remove(&self, object: i32, attribute: &Attribute) -> Result<()> {
        attribute.callbacks().delete(object, attribute.key, attribute.kind, *attribute.value)?;
        lock(&self.0).retain(|it| it.key != attribute.key);
        Ok(())
    }

    /// Newest first, as the standard requires for `MPI_COMM_SELF`.
    pub fn delete_all(&self, object: i32) -> Result<()> {
        let newest = || lock(&self.0).last().cloned();
        std::iter::from_fn(newest).try_for_each(|attribute| self.remove(object, &attribute))
    }

    /// Gives the duplicate those that their callbacks say it should have.
    pub fn copy(&self, object: i32, duplicate: &Attributes) -> Result<()> {
        let all = lock(&self.0).clone();
        for attribute in all {
            if let Some(value) = attribute.callbacks().copy(object, attribute.key, attribute.kind, *attribute.value)? {
                lock(&duplicate.0).push(Attribute { value: value.into(), ..attribute });
            }
        }
        Ok(())
    }
}
