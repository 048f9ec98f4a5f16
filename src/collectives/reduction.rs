//! How two ranks' vectors become one: the built-in operators, and the user's own functions.

use std::{fmt, marker::PhantomData, sync::Arc};

use super::{
    kernels::{self, Kernel},
    plan::Merge,
    signature::{MAX_RECORD_LEN, Operator},
};
use crate::{Element, memory::ElementType};

/// A built-in way to combine elements. Every rank gets the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Integers wrap.
    Sum = 0,
    /// Integers wrap.
    Product = 1,
    /// NaN if any operand is NaN; -0 counts as less than +0.
    Min = 2,
    /// NaN if any operand is NaN; +0 counts as greater than -0.
    Max = 3,
    /// The sum, divided by the number of ranks that went into it. Integers wrap first, then round toward zero.
    Average = 4,
    /// Integers only.
    BitAnd = 5,
    /// Integers only.
    BitOr = 6,
    /// Integers only.
    BitXor = 7,
}

/// What a reduction does: an [`Op`], or a function of your own.
///
/// A function sees the vector as records of `record_len` elements each. It is given two equally long slices of whole
/// records, and must replace each record of the first by its combination with the same record of the second. It must be
/// associative, and give the same result on every rank.
///
/// It runs on whichever thread drives the worker, which may be the worker's own, but never under the worker's lock.
/// If it panics, the collective fails on all ranks.
///
/// ```no_run
/// # async fn example(world: tagwire::Group, score: f64) -> tagwire::Result<()> {
/// // The best score, and the lowest rank that has it.
/// let best = tagwire::Reduction::ordered(2, |best: &mut [f64], next: &[f64]| {
///     for (best, next) in best.chunks_mut(2).zip(next.chunks(2)) {
///         if next[0] > best[0] {
///             best.copy_from_slice(next);
///         }
///     }
/// });
/// let winner = world.all_reduce(vec![score, world.rank() as f64], best).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Reduction<T> {
    operator: Operator,
    function: Option<Function>,
    element: PhantomData<fn(T) -> T>,
}

/// A user's function, with its element type erased.
pub(crate) type Function = Arc<dyn Fn(&mut [u8], &[u8], Merge) + Send + Sync>;

impl<T: Element> Reduction<T> {
    /// A function whose first operand always stands for lower ranks than its second, as a product of matrices needs.
    pub fn ordered(record_len: usize, function: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Reduction<T> {
        Reduction::with_function(Operator::Function { commutes: false, record_len }, function)
    }

    /// A function whose operands may come in any order, which allows faster algorithms for long vectors.
    pub fn commutative(record_len: usize, function: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Reduction<T> {
        Reduction::with_function(Operator::Function { commutes: true, record_len }, function)
    }

    fn with_function(operator: Operator, function: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Reduction<T> {
        let erased = move |ours: &mut [u8], theirs: &[u8], merge: Merge| {
            let ours: &mut [T] = bytemuck::cast_slice_mut(ours);
            let copy = || theirs.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect::<Vec<T>>();
            match (merge, bytemuck::try_cast_slice(theirs)) {
                (Merge::After, Ok(theirs)) => function(ours, theirs),
                (Merge::After, Err(_)) => function(ours, &copy()),
                _ => {
                    let mut first = copy();
                    function(&mut first, ours);
                    ours.copy_from_slice(&first);
                }
            }
        };
        Reduction { operator, function: Some(Arc::new(erased)), element: PhantomData }
    }

    #[inline]
    pub(crate) fn operator(&self) -> Operator {
        self.operator
    }

    /// The reducer for a vector of `len` elements, or why there can be none.
    #[inline]
    pub(crate) fn into_reducer(self, len: usize) -> Result<Reducer, String> {
        match (self.operator, self.function) {
            (Operator::BuiltIn(op), _) => match kernels::kernel(T::TYPE, op) {
                Some(kernel) => Ok(Reducer::Kernel(kernel)),
                None => Err(format!("{op:?} needs integers, not {}", std::any::type_name::<T>())),
            },
            (Operator::Function { record_len: record_len @ 1..=MAX_RECORD_LEN, .. }, Some(function)) => {
                match len % record_len {
                    0 => Ok(Reducer::Function(function)),
                    _ => Err(format!("{len} elements are no whole number of records of {record_len}")),
                }
            }
            (Operator::Function { record_len, .. }, _) => {
                Err(format!("a record has 1 to {MAX_RECORD_LEN} elements, not {record_len}"))
            }
        }
    }
}

impl<T> From<Op> for Reduction<T> {
    #[inline]
    fn from(op: Op) -> Reduction<T> {
        Reduction { operator: Operator::BuiltIn(op), function: None, element: PhantomData }
    }
}

impl<T> fmt::Debug for Reduction<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reduction").field(&self.operator).finish()
    }
}

/// An [`Op`] on one type of element, for callers that learn the type only at run time.
#[derive(Clone, Copy, Debug)]
pub struct BuiltIn {
    pub(super) op: Op,
    pub(super) element: ElementType,
    pub(super) element_bytes: u32,
    pub(super) kernel: Kernel,
}

impl BuiltIn {
    /// `None` if the operator does not apply to `T`, or is [`Op::Average`], which needs a last step of its own.
    pub fn new<T: Element>(op: Op) -> Option<BuiltIn> {
        let kernel = kernels::kernel(T::TYPE, op).filter(|_| op != Op::Average)?;
        Some(BuiltIn { op, element: T::TYPE, element_bytes: size_of::<T>() as u32, kernel })
    }

    /// Combines `incoming` into `accumulator`, element by element. Neither need be aligned.
    pub fn apply(&self, accumulator: &mut [u8], incoming: &[u8]) {
        (self.kernel)(accumulator, incoming);
    }
}

pub(crate) enum Reducer {
    /// Runs on the bytes where they arrive.
    Kernel(Kernel),
    /// Runs on a copy, outside the worker's lock.
    Function(Function),
}
