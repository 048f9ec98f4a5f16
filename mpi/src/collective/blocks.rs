//! The three ways in which a call cuts a buffer into one block for each rank.

use crate::datatype::TypeHandle;
use crate::edge::{Address, Buffer, In};
use crate::error::Result;

/// None of it is checked before it turns out to matter on this rank.
#[derive(Clone, Copy)]
pub enum Blocks {
    /// Adjoining blocks of one count.
    Regular(Address, i64, TypeHandle),
    /// The same one for every rank.
    Repeated(Address, i64, TypeHandle),
    /// With counts, and displacements in extents.
    Varying(Address, In<i64>, In<i64>, TypeHandle),
    /// With counts, displacements in bytes, and datatypes.
    Typed(Address, In<i64>, In<i64>, In<TypeHandle>),
}

impl Blocks {
    pub fn is_in_place(self) -> bool {
        let (Blocks::Regular(base, ..)
        | Blocks::Repeated(base, ..)
        | Blocks::Varying(base, ..)
        | Blocks::Typed(base, ..)) = self;
        base.is_in_place()
    }

    #[inline(always)]
    pub fn block(self, index: usize) -> Result<Buffer> {
        let (base, count, datatype) = match self {
            Blocks::Regular(base, count, datatype) | Blocks::Repeated(base, count, datatype) => (base, count, datatype),
            Blocks::Varying(base, counts, _, datatype) => (base, counts.at(index)?.get(), datatype),
            Blocks::Typed(base, counts, _, datatypes) => match counts.at(index)?.get() {
                // Programs leave the datatypes of empty blocks unset.
                0 => (base, 0, TypeHandle::BYTE),
                count => (base, count, datatypes.at(index)?.get()),
            },
        };
        let datatype = datatype.get()?;
        let offset = match self {
            Blocks::Regular(..) => datatype.shape.extents(count.saturating_mul(index as i64))?,
            Blocks::Repeated(..) => 0,
            Blocks::Varying(_, _, displacements, _) => datatype.shape.extents(displacements.at(index)?.get())?,
            Blocks::Typed(_, _, displacements, _) => displacements.at(index)?.get(),
        };
        Buffer::new(if base.is_in_place() { base } else { base.offset(offset) }, count, datatype)
    }

    /// One block for each of `places`, together with that.
    #[inline(always)]
    pub fn for_places<P>(self, places: impl IntoIterator<Item = P>) -> Result<Vec<(P, Buffer)>> {
        let places = places.into_iter();
        let mut placed = Vec::with_capacity(places.size_hint().0);
        for (index, place) in places.enumerate() {
            placed.push((place, self.block(index)?));
        }
        Ok(placed)
    }
}
