//! Operators, and what each does to packed elements.

use std::sync::Arc;

use tagwire::internals::BuiltIn;

use super::handle::{Handle, Object, Ref, Table};
use crate::abi;
use crate::datatype::predefined::{Kind, kind_of};
use crate::datatype::{Type, TypeHandle};
use crate::edge::{Buffer, CKernel, Combiner, Elements};
use crate::error::Result;
use crate::{lock, progress};

pub type Op = Ref<Operator>;
pub type OpHandle = Handle<Operator>;

#[derive(Clone, Copy)]
pub enum Operator {
    /// One that tagwire has too.
    Arithmetic(tagwire::Op),
    Logical(fn(bool, bool) -> bool),
    /// `MPI_MINLOC` or `MPI_MAXLOC`.
    Location(tagwire::Op),
    /// `MPI_REPLACE` or `MPI_NO_OP`.
    OneSided,
    User {
        combiner: Combiner,
        commutes: bool,
    },
}

impl Object for Operator {
    const NULL: i32 = abi::OP_NULL;

    fn table() -> &'static Table<Arc<Operator>> {
        static TABLE: Table<Arc<Operator>> = Table::new(abi::prefix::OP, "operator", abi::ERR_OP);
        &TABLE
    }

    fn predefined(handle: i32) -> Result<Option<&'static Operator>> {
        use tagwire::Op;
        Ok(Some(match handle {
            abi::SUM => &Operator::Arithmetic(Op::Sum),
            abi::PROD => &Operator::Arithmetic(Op::Product),
            abi::MIN => &Operator::Arithmetic(Op::Min),
            abi::MAX => &Operator::Arithmetic(Op::Max),
            abi::BAND => &Operator::Arithmetic(Op::BitAnd),
            abi::BOR => &Operator::Arithmetic(Op::BitOr),
            abi::BXOR => &Operator::Arithmetic(Op::BitXor),
            abi::LAND => &Operator::Logical(|a, b| a & b),
            abi::LOR => &Operator::Logical(|a, b| a | b),
            abi::LXOR => &Operator::Logical(|a, b| a ^ b),
            abi::MINLOC => &Operator::Location(Op::Min),
            abi::MAXLOC => &Operator::Location(Op::Max),
            abi::REPLACE | abi::NO_OP => &Operator::OneSided,
            _ => return Ok(None),
        }))
    }
}

/// An operator for one datatype.
#[derive(Clone)]
pub struct Reducer {
    pub method: Method,
    /// A vector may be cut at multiples of this.
    pub record_bytes: usize,
    pub commutes: bool,
}

#[derive(Clone)]
// With a shorter tag it is copied in pieces that straddle its fields, which stalls the processor.
#[repr(usize)]
pub enum Method {
    BuiltIn(BuiltIn),
    C(CKernel, tagwire::Op),
    Logical(fn(bool, bool) -> bool),
    User(Combiner, Type, TypeHandle),
}

#[inline(always)]
fn built_in(op: tagwire::Op, kind: Kind, size: usize) -> Option<BuiltIn> {
    use tagwire::Op::{BitAnd, BitOr, BitXor, Sum};
    match (kind, size, op) {
        (Kind::Signed, 1, _) => BuiltIn::new::<i8>(op),
        (Kind::Signed, 2, _) => BuiltIn::new::<i16>(op),
        (Kind::Signed, 4, _) => BuiltIn::new::<i32>(op),
        (Kind::Signed, 8, _) => BuiltIn::new::<i64>(op),
        (Kind::Unsigned, 1, _) | (Kind::Byte, _, BitAnd | BitOr | BitXor) => BuiltIn::new::<u8>(op),
        (Kind::Unsigned, 2, _) => BuiltIn::new::<u16>(op),
        (Kind::Unsigned, 4, _) => BuiltIn::new::<u32>(op),
        (Kind::Unsigned, 8, _) => BuiltIn::new::<u64>(op),
        (Kind::Float, 4, _) | (Kind::Complex(_), 8, Sum) => BuiltIn::new::<f32>(op),
        (Kind::Float, 8, _) | (Kind::Complex(_), 16, Sum) => BuiltIn::new::<f64>(op),
        _ => None,
    }
}

impl Operator {
    /// A predefined operator also takes a derived datatype whose elements are all of one predefined datatype.
    #[inline(always)]
    pub fn reducer(&self, handle: TypeHandle, datatype: &Type) -> Result<Reducer> {
        use tagwire::Op::{Max, Min, Product, Sum};
        if let &Operator::User { combiner, commutes } = self {
            let (method, record_bytes) =
                (Method::User(combiner, datatype.clone(), handle), datatype.shape.size().max(1));
            return Ok(Reducer { method, record_bytes: record_bytes as usize, commutes });
        }
        let (kind, record_bytes) = datatype.shape.element().and_then(kind_of).unwrap_or((Kind::Opaque, 1));
        let method = match (*self, kind) {
            (Operator::Arithmetic(op), _) if let Some(it) = built_in(op, kind, record_bytes) => Method::BuiltIn(it),
            (Operator::Arithmetic(op @ (Sum | Product | Min | Max)), Kind::WideFloat(kernel))
            | (Operator::Arithmetic(op @ (Sum | Product)), Kind::Complex(kernel))
            | (Operator::Location(op), Kind::Pair(.., kernel)) => Method::C(kernel, op),
            (Operator::Logical(combine), Kind::Signed | Kind::Unsigned | Kind::Logical) => Method::Logical(combine),
            _ => {
                let name = Some(lock(&datatype.name).clone()).filter(|name| !name.is_empty());
                return Err(error!(
                    ERR_OP,
                    "no such reduction is defined on {}",
                    name.unwrap_or("this datatype".into())
                ));
            }
        };
        Ok(Reducer { method, record_bytes, commutes: true })
    }
}

impl Reducer {
    /// Replaces each of the packed elements in `first` by its combination with the same one in `then`.
    pub fn apply(&self, first: &mut [u8], then: &[u8]) -> Result<()> {
        match &self.method {
            _ if first.is_empty() => {}
            Method::BuiltIn(built_in) => built_in.apply(first, then),
            Method::C(kernel, op) => kernel.apply(*op, first, then),
            Method::Logical(combine) => {
                let is_true = |element: &[u8]| element.iter().any(|&byte| byte != 0);
                for (ours, theirs) in first.chunks_mut(self.record_bytes).zip(then.chunks(self.record_bytes)) {
                    let truth = combine(is_true(ours), is_true(theirs));
                    ours.fill(0);
                    ours[if cfg!(target_endian = "little") { 0 } else { self.record_bytes - 1 }] = truth.into();
                }
            }
            Method::User(_, datatype, _) => {
                let (input, output) = (Elements::unpack(first, datatype)?, Elements::unpack(then, datatype)?);
                let reducer = self.clone();
                let combine = move || reducer.apply_to_buffers(input.buffer(), output.buffer()).map(|()| output);
                progress::on_program_thread(combine)?.buffer().pack(first);
            }
        }
        Ok(())
    }

    /// As `MPI_Reduce_local`.
    pub fn apply_to_buffers(&self, input: &Buffer, output: &Buffer) -> Result<()> {
        let Method::User(combiner, datatype, handle) = &self.method else {
            let mut result = output.outgoing()?;
            self.apply(result.bytes_mut(), input.outgoing()?.bytes())?;
            output.take(&result, output.len());
            return Ok(());
        };
        // The program may have freed the datatype while a reduction was under way.
        let is_valid = handle.get().is_ok_and(|it| std::ptr::eq(&*it, &**datatype));
        let given = if is_valid { *handle } else { datatype.give_out()? };
        combiner.call(input.base(), output.base(), input.count(), datatype.shape.extent(), given.0);
        if is_valid { Ok(()) } else { given.free().map(drop) }
    }
}
