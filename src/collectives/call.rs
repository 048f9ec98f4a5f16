//! One rank's call of a collective: its checked arguments on the way in, and its result on the way out.
//!
//! Both ends run outside the worker's lock.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;

use super::{
    Op, Reduction, kernels,
    parts::Parts,
    plan::{Algorithm, Layout, Span, Tuning},
    reduction::{BuiltIn, Reducer},
    signature::{Kind, Operator, Signature},
    window::OwnPart,
};
use crate::{
    Element, Error, ErrorKind, Result,
    memory::{LoanMut, Payload, Storage},
    proto::GroupId,
};

/// A rank's place in a group: all that preparing and planning its calls needs.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub rank: usize,
    pub layout: Arc<Layout>,
    pub tuning: &'static Tuning,
}

pub(crate) struct Call {
    pub(super) signature: Signature,
    pub(super) algorithm: Algorithm,
    /// While the call runs, the runner holds this.
    pub(super) vector: Option<Storage>,
    pub(super) reducer: Option<Reducer>,
    pub(super) element_bytes: u32,
    /// The vector is cut only at multiples of this.
    pub(super) record_bytes: u32,
    pub(super) parts: Option<Box<Parts>>,
    /// This rank's, in a split.
    pub(super) color: u64,
    /// What a split, a duplicate or a shrink makes; or what is to serve a window.
    pub(super) new_group: Option<GroupId>,
    /// This rank's part of the window that the call makes.
    pub(super) window: Option<Box<OwnPart>>,
}

/// A call that carries no data. It owns no memory, and so is cheap to pass on.
#[derive(Clone, Copy)]
pub(crate) struct Meeting(Signature, Algorithm);

impl From<Meeting> for Call {
    #[inline(always)]
    fn from(Meeting(signature, algorithm): Meeting) -> Call {
        Call { signature, algorithm, ..Call::placeholder() }
    }
}

impl Member {
    pub fn new(rank: usize, layout: Layout) -> Member {
        Member { rank, layout: Arc::new(layout), tuning: &Tuning::DEFAULT }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// The rank that lies `distance` before this one, in a circle.
    #[inline]
    pub(super) fn behind(&self, distance: usize) -> usize {
        if distance <= self.rank { self.rank - distance } else { self.rank + self.size() - distance }
    }

    /// How far ahead `rank` lies, in a circle.
    #[inline]
    pub(super) fn distance_to(&self, rank: usize) -> usize {
        if rank >= self.rank { rank - self.rank } else { rank + self.size() - self.rank }
    }

    #[inline(always)]
    pub fn barrier(&self) -> Meeting {
        Meeting(
            Signature::new(Kind::Barrier, 0),
            Algorithm::choose(Kind::Barrier, 0, 0, true, &self.layout, self.tuning),
        )
    }

    /// Any call that carries no data.
    pub fn meeting(&self, kind: Kind) -> Call {
        self.call(kind, 0, 0, true)
    }

    /// Any of the calls that combine vectors. Those without a root give 0.
    #[inline]
    pub fn reduction<T: Element>(&self, kind: Kind, root: usize, data: Vec<T>, how: Reduction<T>) -> Result<Call> {
        self.check_root(kind, root)?;
        let operator = how.operator();
        let reducer = how.into_reducer(data.len()).map_err(|why| self.invalid(kind, why))?;
        let (commutes, record_len) = match operator {
            Operator::BuiltIn(_) => (true, 1),
            Operator::Function { commutes, record_len } => (commutes, record_len),
        };
        let call = self.call(kind, root, size_of_val(&data[..]), commutes);
        Ok(Call {
            signature: call.signature.of_elements(T::TYPE).reducing(data.len(), operator),
            vector: Some(Storage::from_vec(data)),
            reducer: Some(reducer),
            element_bytes: size_of::<T>() as u32,
            record_bytes: (record_len * size_of::<T>()) as u32,
            ..call
        })
    }

    /// As [`Member::reduction`] with a built-in operator, on a vector of whole elements that is only lent.
    #[inline(always)]
    pub fn lent_reduction(&self, kind: Kind, root: usize, vector: Storage, how: BuiltIn) -> Result<Call> {
        self.check_root(kind, root)?;
        let bytes = vector.as_slice().len();
        let (call, len) = (self.call(kind, root, bytes, true), bytes / how.element_bytes as usize);
        Ok(Call {
            signature: call.signature.of_elements(how.element).reducing(len, Operator::BuiltIn(how.op)),
            vector: Some(vector),
            reducer: Some(Reducer::Kernel(how.kernel)),
            element_bytes: how.element_bytes,
            record_bytes: how.element_bytes,
            ..call
        })
    }

    /// As [`Member::broadcast`], of bytes that are only lent.
    pub fn lent_broadcast(&self, root: usize, vector: Storage) -> Result<Call> {
        Ok(Call { vector: Some(vector), ..self.broadcast::<u8>(root, Vec::new())? })
    }

    #[inline]
    pub fn broadcast<T: Pod>(&self, root: usize, data: Vec<T>) -> Result<Call> {
        self.check_root(Kind::Broadcast, root)?;
        let call = self.call(Kind::Broadcast, root, 0, true);
        Ok(Call {
            signature: call.signature.moving::<T>(),
            vector: Some(Storage::from_vec(data)),
            element_bytes: size_of::<T>() as u32,
            ..call
        })
    }

    /// An all-gather, under its own name or as the first half of a split.
    #[inline(always)]
    pub fn all_gather(&self, kind: Kind, part: Payload) -> Call {
        self.moving(kind, 0, Parts::for_all(part, self.size(), self.tuning))
    }

    pub fn gather(&self, root: usize, part: Payload) -> Result<Call> {
        self.check_root(Kind::Gather, root)?;
        let distance = self.distance_to(root);
        Ok(self.moving(Kind::Gather, root, Parts::for_one(part, distance, self.size(), self.tuning)))
    }

    pub fn scatter<P: Into<Payload>>(&self, root: usize, mut parts: Vec<P>) -> Result<Call> {
        self.check_root(Kind::Scatter, root)?;
        if self.rank == root {
            self.check_count(Kind::Scatter, parts.len())?;
        } else {
            parts.clear();
        }
        let parts = Parts::for_each(parts, self);
        Ok(self.moving(Kind::Scatter, root, parts))
    }

    #[inline(always)]
    pub fn all_to_all<P: Into<Payload>>(&self, parts: Vec<P>) -> Result<Call> {
        self.check_count(Kind::AllToAll, parts.len())?;
        let parts = Parts::for_each(parts, self);
        Ok(self.moving(Kind::AllToAll, 0, parts))
    }

    #[inline]
    fn call(&self, kind: Kind, root: usize, bytes: usize, commutes: bool) -> Call {
        Call {
            signature: Signature::new(kind, root),
            algorithm: Algorithm::choose(kind, root as u32, bytes, commutes, &self.layout, self.tuning),
            ..Call::placeholder()
        }
    }

    /// Lets the part that rank `from` has for this one arrive in `room`, if it fits and comes by itself.
    pub fn add_room(&self, call: &mut Call, from: usize, room: LoanMut) {
        let slot = (self.rank + self.size() - from) % self.size();
        call.parts.as_mut().expect("the call moves parts").add_room(slot, room);
    }

    #[inline(always)]
    fn moving(&self, kind: Kind, root: usize, parts: Box<Parts>) -> Call {
        Call { parts: Some(parts), ..self.call(kind, root, 0, true) }
    }

    #[inline]
    fn check_root(&self, kind: Kind, root: usize) -> Result<()> {
        match self.size() {
            size if root < size => Ok(()),
            size => Err(self.invalid(kind, format!("the root is {root}, but the ranks are 0 to {}", size - 1))),
        }
    }

    #[inline]
    fn check_count(&self, kind: Kind, count: usize) -> Result<()> {
        match self.size() {
            size if count == size => Ok(()),
            size => {
                Err(self.invalid(kind, format!("{count} parts were given, but each of the {size} ranks needs one")))
            }
        }
    }

    #[cold]
    pub(super) fn invalid(&self, kind: Kind, why: String) -> Error {
        Error::new(ErrorKind::InvalidInput, format!("{} on rank {}: {why}", kind.name(), self.rank))
            .with_rank(self.rank)
    }
}

impl Call {
    /// A call that is never run.
    #[inline]
    pub(super) fn placeholder() -> Call {
        Call {
            signature: Signature([0; 2]),
            algorithm: Algorithm::Dissemination,
            vector: None,
            reducer: None,
            element_bytes: 1,
            record_bytes: 1,
            parts: None,
            color: 0,
            new_group: None,
            window: None,
        }
    }
}

/// The results of a call that has run to its end.
impl Call {
    /// Leaves a call that owns no memory.
    #[inline(always)]
    pub fn take(&mut self) -> Call {
        std::mem::replace(self, Call::placeholder())
    }

    /// The same, for a call that owns nothing but its parts.
    #[inline(always)]
    pub fn take_parts(&mut self) -> Option<Box<Parts>> {
        self.parts.take()
    }

    #[inline]
    pub fn into_records<T: Pod>(self) -> Vec<T> {
        self.vector.map_or_else(Vec::new, Storage::into_vec)
    }

    /// What a broadcast into lent memory has received elsewhere, because the root's length was another.
    pub fn into_misfit(self) -> Option<Bytes> {
        self.vector?.into_loan().err().map(Storage::into_bytes)
    }

    /// The vector, into which `operands` ranks' vectors have gone.
    #[inline]
    pub fn into_vector<T: Element>(self, operands: usize) -> Vec<T> {
        let is_average = self.signature.is_reduction_by(Op::Average);
        let mut vector = self.into_records();
        if is_average {
            kernels::divide(T::TYPE, bytemuck::cast_slice_mut(&mut vector), operands);
        }
        vector
    }

    /// The block that a reduce-scatter leaves with `rank`.
    pub fn into_block<T: Element>(mut self, rank: usize, size: usize) -> Vec<T> {
        if let Some(storage) = self.vector.take() {
            let mut vector: Vec<T> = storage.into_vec();
            let block = Span::block(rank, size).within(0..vector.len(), self.record_bytes as usize / size_of::<T>());
            vector.truncate(block.end);
            vector.drain(..block.start);
            self.vector = Some(Storage::from_vec(vector));
        }
        self.into_vector(size)
    }

    /// What each rank sent to `rank`, in rank order.
    pub fn into_parts(self, rank: usize) -> Vec<Bytes> {
        self.parts.map_or_else(Vec::new, |parts| parts.into_received(rank))
    }

    /// What a scatter's root sent to `rank`.
    pub fn into_part(self, rank: usize, size: usize) -> Bytes {
        let slot = (rank + size - self.signature.root()) % size;
        self.parts.map_or_else(Bytes::new, |mut parts| parts.take_slot(slot))
    }

    pub fn root(&self) -> usize {
        self.signature.root()
    }
}

/// Empties a broadcast's vector and makes room for the root's `len` bytes; `false` without memory. Lent memory stays the
/// vector if it has just that length.
#[inline]
pub(super) fn make_room(vector: &mut Storage, len: usize) -> bool {
    if vector.as_raw().is_none() && vector.as_slice().len() == len {
        let held = std::mem::replace(vector, Storage::from_vec(Vec::<u8>::new()));
        match held.into_loan() {
            Ok(loan) => {
                *vector = Storage::over(loan);
                return true;
            }
            Err(owned) => *vector = owned,
        }
    }
    vector.prepare(len)
}
