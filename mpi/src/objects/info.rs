//! Info objects.

use std::sync::{Arc, LazyLock, Mutex};

use super::handle::{Handle, Object, Ref, Table};
use crate::error::Result;
use crate::{abi, job, lock};

pub type Info = Ref<Hints>;
pub type InfoHandle = Handle<Hints>;

/// Keys and their values, in the order in which they were first set.
#[derive(Default)]
pub struct Hints(pub Mutex<Vec<(String, String)>>);

impl Hints {
    /// How this process was started.
    pub fn of_environment() -> Hints {
        let mut arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
        let (command, rest) = (arguments.next(), arguments.collect::<Vec<_>>().join(" "));
        let size = job::joined().map(|job| job.world.size().to_string());
        let entries = [("command", command), ("argv", Some(rest)), ("maxprocs", size)];
        let fits = |value: &String| (1..=abi::MAX_INFO_VAL as usize).contains(&value.len());
        Hints(Mutex::new(
            entries.into_iter().filter_map(|(key, value)| Some((key.into(), value.filter(fits)?))).collect(),
        ))
    }

    pub fn get(&self, key: &str) -> Result<Option<String>> {
        check_key(key)?;
        Ok(lock(&self.0).iter().find(|entry| entry.0 == key).map(|entry| entry.1.clone()))
    }
}

pub fn check_key(key: &str) -> Result<()> {
    let (len, most) = (key.len(), abi::MAX_INFO_KEY as usize);
    ensure!((1..=most).contains(&len), ERR_INFO_KEY, "the key has {len} characters, but must have 1 to {most}");
    Ok(())
}

impl InfoHandle {
    /// Of an argument that may be `MPI_INFO_NULL`.
    pub fn hint(self, key: &str) -> Result<Option<String>> {
        if self.0 == abi::INFO_NULL { Ok(None) } else { self.get()?.get(key) }
    }

    /// For such an argument whose hints are all ignored.
    pub fn check(self) -> Result<()> {
        if self.0 == abi::INFO_NULL { Ok(()) } else { self.get().map(drop) }
    }
}

impl Object for Hints {
    const NULL: i32 = abi::INFO_NULL;

    fn table() -> &'static Table<Arc<Hints>> {
        static TABLE: Table<Arc<Hints>> = Table::new(abi::prefix::INFO, "info object", abi::ERR_INFO);
        &TABLE
    }

    fn predefined(handle: i32) -> Result<Option<&'static Hints>> {
        static ENVIRONMENT: LazyLock<Hints> = LazyLock::new(Hints::of_environment);
        Ok((handle == abi::INFO_ENV).then(|| &*ENVIRONMENT))
    }
}
