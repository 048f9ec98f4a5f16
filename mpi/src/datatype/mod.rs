//! Datatypes. Every message travels packed, so a datatype only says where in memory the bytes lie.

pub mod arrays;
mod layout;
pub mod predefined;
mod shape;
mod signature;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

pub use shape::Shape;

use crate::abi;
use crate::error::Result;
use crate::objects::attribute::Attributes;
use crate::objects::handle::{Handle, Object, Ref, Table};

pub type Type = Ref<Datatype>;
pub type TypeHandle = Handle<Datatype>;

impl TypeHandle {
    pub const BYTE: TypeHandle = Handle::new(abi::BYTE);
}

/// The arguments of the call that made a datatype, sorted as `MPI_Type_get_contents` gives them.
#[derive(Default)]
pub struct Contents {
    pub combiner: i32,
    pub integers: Vec<i64>,
    pub addresses: Vec<i64>,
    pub large_counts: Vec<i64>,
    pub datatypes: Vec<Type>,
}

pub struct Datatype {
    pub shape: Shape,
    pub contents: Arc<Contents>,
    pub name: Mutex<String>,
    pub attributes: Attributes,
    /// The handle of one that cannot be freed.
    pub permanent: OnceLock<TypeHandle>,
    is_committed: AtomicBool,
}

impl Datatype {
    pub fn new(shape: Shape, contents: Arc<Contents>) -> Datatype {
        let (name, attributes, permanent, is_committed) = Default::default();
        Datatype { shape, contents, name, attributes, permanent, is_committed }
    }

    #[inline]
    pub fn is_committed(&self) -> bool {
        self.is_committed.load(Relaxed)
    }

    pub fn commit(&self) {
        self.is_committed.store(true, Relaxed);
    }

    /// A handle that a query may give out: the program frees it, unless the datatype is predefined.
    pub fn give_out(&self) -> Result<TypeHandle> {
        if let Some(&handle) = self.permanent.get() {
            return Ok(handle);
        }
        let copy = Datatype::new(self.shape.clone(), self.contents.clone());
        copy.is_committed.store(self.is_committed(), Relaxed);
        Handle::register(copy)
    }
}

impl Object for Datatype {
    const NULL: i32 = abi::DATATYPE_NULL;

    fn table() -> &'static Table<Arc<Datatype>> {
        static TABLE: Table<Arc<Datatype>> = Table::new(abi::prefix::DATATYPE, "datatype", abi::ERR_TYPE);
        &TABLE
    }

    #[inline]
    fn predefined(handle: i32) -> Result<Option<&'static Datatype>> {
        Ok(predefined::find(handle))
    }
}
