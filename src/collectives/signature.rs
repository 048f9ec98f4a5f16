//! What ranks must agree on in a collective call, and its form in each message's header.

use bytemuck::Pod;

use super::Op;
use crate::{Error, ErrorKind, memory::ElementType};

macro_rules! kinds {
    ($($variant:ident = $code:literal: $name:literal,)*) => {
        /// Which collective was called. The numbers are part of the wire format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind {
            $($variant = $code,)*
        }

        fn kind_name(code: u64) -> &'static str {
            match code {
                $($code => $name,)*
                _ => "an unknown collective",
            }
        }
    };
}

kinds! {
    Barrier = 1: "barrier",
    Broadcast = 2: "broadcast",
    Reduce = 3: "reduce",
    AllReduce = 4: "all_reduce",
    ReduceScatter = 5: "reduce_scatter",
    Scan = 6: "scan",
    ExclusiveScan = 7: "exclusive_scan",
    Gather = 8: "gather",
    Scatter = 9: "scatter",
    AllGather = 10: "all_gather",
    AllToAll = 11: "all_to_all",
    Split = 12: "split",
    Duplicate = 13: "duplicate",
    Shuffle = 14: "shuffle",
    Window = 15: "window",
    WindowClose = 16: "close of a window",
}

impl Kind {
    pub fn name(self) -> &'static str {
        kind_name(self as u64)
    }
}

/// A reduction's operator, as far as ranks can compare it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operator {
    BuiltIn(Op),
    Function { commutes: bool, record_len: usize },
}

/// The widest record that a signature can describe.
pub(crate) const MAX_RECORD_LEN: usize = (1 << RECORD_LEN.bits) - 1;

#[derive(Clone, Copy)]
struct Field {
    word: usize,
    shift: u32,
    bits: u32,
}

const KIND: Field = Field { word: 0, shift: 0, bits: 6 };
const ELEMENT: Field = Field { word: 0, shift: 6, bits: 6 };
const OPERATOR: Field = Field { word: 0, shift: 12, bits: 4 };
const ROOT: Field = Field { word: 0, shift: 16, bits: 24 };
/// Wraps. No rank gets more than one call ahead of another.
const CALL: Field = Field { word: 0, shift: 40, bits: 24 };
const LEN: Field = Field { word: 1, shift: 0, bits: 44 };
const RECORD_LEN: Field = Field { word: 1, shift: 44, bits: 20 };

const ELEMENT_NAMES: [&str; 18] = [
    "none", "u8", "u16", "u32", "u64", "u128", "usize", "i8", "i16", "i32", "i64", "i128", "isize", "f32", "f64",
    "f16", "bf16", "a record",
];
const OPERATOR_NAMES: [&str; 10] = [
    "Sum",
    "Product",
    "Min",
    "Max",
    "Average",
    "BitAnd",
    "BitOr",
    "BitXor",
    "an ordered function",
    "a commutative function",
];

/// A call's arguments, packed into the two words that every message of the call carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature(pub [u64; 2]);

impl std::fmt::Display for Signature {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (collective number {})", kind_name(self.get(KIND)), self.get(CALL) + 1)
    }
}

impl Signature {
    #[inline]
    pub fn new(kind: Kind, root: usize) -> Signature {
        Signature([0; 2]).with(KIND, kind as u64).with(ROOT, root as u64)
    }

    #[inline]
    pub fn of_elements(self, element: ElementType) -> Signature {
        self.with(ELEMENT, element as u64)
    }

    /// For a call that only moves its elements, which may be records.
    #[inline]
    pub fn moving<T: Pod>(self) -> Signature {
        match ElementType::of::<T>() {
            ElementType::Record => self.of_elements(ElementType::Record).with(LEN, size_of::<T>() as u64),
            number => self.of_elements(number),
        }
    }

    #[inline]
    pub fn reducing(self, len: usize, operator: Operator) -> Signature {
        let (code, record_len) = match operator {
            Operator::BuiltIn(op) => (op as u64, 1),
            Operator::Function { commutes, record_len } => (8 + u64::from(commutes), record_len),
        };
        self.with(LEN, len as u64).with(OPERATOR, code).with(RECORD_LEN, record_len as u64)
    }

    #[inline]
    pub fn numbered(self, call: u64) -> Signature {
        self.with(CALL, call)
    }

    #[inline]
    pub fn is(self, kind: Kind) -> bool {
        self.get(KIND) == kind as u64
    }

    pub fn root(self) -> usize {
        self.get(ROOT) as usize
    }

    #[inline]
    pub fn is_reduction_by(self, op: Op) -> bool {
        self.get(RECORD_LEN) != 0 && self.get(OPERATOR) == op as u64
    }

    #[inline]
    fn with(mut self, field: Field, value: u64) -> Signature {
        self.0[field.word] |= (value & ((1 << field.bits) - 1)) << field.shift;
        self
    }

    #[inline]
    fn get(self, field: Field) -> u64 {
        self.0[field.word] >> field.shift & ((1 << field.bits) - 1)
    }

    /// Says how rank `peer`'s signature differs from this one, which is that of `rank`'s call number `call`.
    #[cold]
    pub fn mismatch(self, call: u64, rank: usize, theirs: Signature, peer: usize) -> Error {
        type Show = fn(u64) -> String;
        fn named(names: &[&str], code: u64) -> String {
            names.get(code as usize).unwrap_or(&"unknown").to_string()
        }
        let are_records = [self, theirs].map(|it| it.get(ELEMENT) == ElementType::Record as u64);
        let fields: [(Field, &str, Show); 7] = [
            (CALL, "call number", |number| (number + 1).to_string()),
            (KIND, "kind", |code| kind_name(code).to_string()),
            (ELEMENT, "element type", |code| named(&ELEMENT_NAMES, code)),
            (OPERATOR, "operator", |code| named(&OPERATOR_NAMES, code)),
            (RECORD_LEN, "record length", |len| len.to_string()),
            (LEN, if are_records[0] { "size of a record" } else { "length" }, |len| len.to_string()),
            (ROOT, "root", |root| root.to_string()),
        ];
        // Calls of different kinds differ in much else, which would only distract.
        let relevant = match self.get(KIND) == theirs.get(KIND) {
            false => &fields[..2],
            true if are_records[0] != are_records[1] => &fields[..3],
            true => &fields[..],
        };
        let differences: Vec<String> = relevant
            .iter()
            .filter(|(field, ..)| self.get(*field) != theirs.get(*field))
            .map(|&(field, what, show)| {
                let (ours, theirs) = (show(self.get(field)), show(theirs.get(field)));
                format!("the {what} is {ours} on rank {rank} but {theirs} on rank {peer}")
            })
            .collect();
        let text = format!(
            "the group's collective number {} ({}) differs between ranks: {}; every rank must call the same \
             collectives in the same order",
            call + 1,
            kind_name(self.get(KIND)),
            differences.join(", and "),
        );
        Error::new(ErrorKind::Mismatch, text).with_rank(peer)
    }
}
