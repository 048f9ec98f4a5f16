//! The predefined datatypes of 64-bit Linux, with the defaults of GNU Fortran.

use std::sync::{Arc, LazyLock};

use super::{Contents, Datatype, Shape, TypeHandle};
use crate::abi;
use crate::edge::CKernel;

/// What operators see in an element. Its size tells the rest.
#[derive(Clone, Copy)]
pub enum Kind {
    /// No operator applies.
    Opaque,
    Signed,
    Unsigned,
    Float,
    /// A float that Rust has no type for.
    WideFloat(CKernel),
    Complex(CKernel),
    Logical,
    Byte,
    /// A value and an index, of these datatypes.
    Pair(i32, i32, CKernel),
}

struct Row {
    handle: i32,
    name: &'static str,
    size: i64,
    kind: Kind,
}

macro_rules! rows {
    ($($kind:expr => $($name:ident $size:literal)+;)*) => {
        &[$($(Row { handle: abi::$name, name: stringify!($name), size: $size, kind: $kind },)+)*]
    };
}

const ROWS: &[Row] = rows! {
    Kind::Opaque => PACKED 1 WCHAR 4 LB 0 UB 0 MPIX_C_FLOAT16 2;
    Kind::Byte => BYTE 1;
    Kind::Signed => CHAR 1 CHARACTER 1 SIGNED_CHAR 1 SHORT 2 INT 4 LONG 8 LONG_LONG_INT 8 AINT 8 OFFSET 8 COUNT 8;
    Kind::Signed => INT8_T 1 INT16_T 2 INT32_T 4 INT64_T 8 INTEGER 4 INTEGER1 1 INTEGER2 2 INTEGER4 4 INTEGER8 8;
    Kind::Unsigned => UNSIGNED_CHAR 1 UNSIGNED_SHORT 2 UNSIGNED 4 UNSIGNED_LONG 8 UNSIGNED_LONG_LONG 8;
    Kind::Unsigned => UINT8_T 1 UINT16_T 2 UINT32_T 4 UINT64_T 8;
    Kind::Float => FLOAT 4 DOUBLE 8 REAL 4 DOUBLE_PRECISION 8 REAL4 4 REAL8 8;
    Kind::WideFloat(CKernel::LONG_DOUBLE) => LONG_DOUBLE 16;
    Kind::WideFloat(CKernel::REAL_16) => REAL16 16;
    Kind::Complex(CKernel::FLOAT_COMPLEX) => C_FLOAT_COMPLEX 8 CXX_FLOAT_COMPLEX 8 COMPLEX 8 COMPLEX8 8;
    Kind::Complex(CKernel::DOUBLE_COMPLEX) => C_DOUBLE_COMPLEX 16 CXX_DOUBLE_COMPLEX 16 DOUBLE_COMPLEX 16 COMPLEX16 16;
    Kind::Complex(CKernel::LONG_DOUBLE_COMPLEX) => C_LONG_DOUBLE_COMPLEX 32 CXX_LONG_DOUBLE_COMPLEX 32;
    Kind::Complex(CKernel::COMPLEX_32) => COMPLEX32 32;
    Kind::Logical => C_BOOL 1 CXX_BOOL 1 LOGICAL 4;
    Kind::Pair(abi::SHORT, abi::INT, CKernel::SHORT_INT) => SHORT_INT 6;
    Kind::Pair(abi::INT, abi::INT, CKernel::INT_INT) => _2INT 8;
    Kind::Pair(abi::INTEGER, abi::INTEGER, CKernel::INT_INT) => _2INTEGER 8;
    Kind::Pair(abi::LONG, abi::INT, CKernel::LONG_INT) => LONG_INT 12;
    Kind::Pair(abi::FLOAT, abi::INT, CKernel::FLOAT_INT) => FLOAT_INT 8;
    Kind::Pair(abi::DOUBLE, abi::INT, CKernel::DOUBLE_INT) => DOUBLE_INT 12;
    Kind::Pair(abi::LONG_DOUBLE, abi::INT, CKernel::LONG_DOUBLE_INT) => LONG_DOUBLE_INT 20;
    Kind::Pair(abi::REAL, abi::REAL, CKernel::FLOAT_FLOAT) => _2REAL 8;
    Kind::Pair(abi::DOUBLE_PRECISION, abi::DOUBLE_PRECISION, CKernel::DOUBLE_DOUBLE) => _2DOUBLE_PRECISION 16;
};

fn shape_of(handle: i32) -> Shape {
    let row = ROWS.iter().find(|row| row.handle == handle).expect("a pair is made of predefined datatypes");
    match row.kind {
        _ if handle == abi::LB => Shape::marker(Some(0), None),
        _ if handle == abi::UB => Shape::marker(None, Some(0)),
        Kind::Complex(_) => Shape::basic(handle, row.size, row.size / 2),
        Kind::Pair(value, index, _) => {
            let (mut pair, value, index) = (Shape::default(), shape_of(value), shape_of(index));
            let added = pair.add_block(0, 1, &value).and(pair.add_block(value.extent().max(index.extent()), 1, &index));
            added.expect("a pair is small");
            pair.padded().named(handle)
        }
        _ => Shape::basic(handle, row.size, row.size),
    }
}

static ALL: LazyLock<Vec<Option<(&'static Row, Datatype)>>> = LazyLock::new(|| {
    let mut all: Vec<_> = (0..abi::DATATYPE_SLOTS).map(|_| None).collect();
    let contents = Arc::new(Contents { combiner: abi::COMBINER_NAMED, ..Contents::default() });
    for row in ROWS {
        let mut datatype = Datatype::new(shape_of(row.handle), contents.clone());
        let prefix = if row.name.starts_with("MPIX_") { "" } else { "MPI_" };
        datatype.name = format!("{prefix}{}", row.name.trim_start_matches('_')).into();
        datatype.permanent = TypeHandle::new(row.handle).into();
        datatype.commit();
        all[abi::datatype_slot(row.handle)] = Some((row, datatype));
    }
    all
});

#[inline]
fn entry(handle: i32) -> Option<&'static (&'static Row, Datatype)> {
    ALL[abi::datatype_slot(handle)].as_ref().filter(|entry| entry.0.handle == handle)
}

#[inline]
pub fn find(handle: i32) -> Option<&'static Datatype> {
    entry(handle).map(|entry| &entry.1)
}

/// With the packed size of an element.
pub fn kind_of(handle: i32) -> Option<(Kind, usize)> {
    entry(handle).map(|(row, _)| (row.kind, row.size as usize))
}

/// The predefined pair of such a value and index.
pub fn pair_of(value: i32, index: i32) -> Option<i32> {
    ROWS.iter().find(|row| matches!(row.kind, Kind::Pair(v, i, _) if (v, i) == (value, index))).map(|row| row.handle)
}
