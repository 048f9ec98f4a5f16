//! How set-up messages are written: fields in order, little-endian, with lists and text behind their length.
//!
//! A reader ignores what follows the fields that it knows, so a later version may add some at a message's end.

use std::net::IpAddr;

use crate::{Error, ErrorKind, Result};

pub(crate) trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Reads a value off the front of `input`.
    fn take(input: &mut &[u8]) -> Option<Self>;

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.put(&mut out);
        out
    }

    fn decode(mut input: &[u8]) -> Result<Self> {
        Self::take(&mut input).ok_or_else(malformed)
    }
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::Protocol, "the other end sent a malformed set-up message")
}

/// Implements [`Wire`] for a struct from its fields, or for an enum from its variants and their numbers.
macro_rules! wire {
    (struct $name:ident { $($field:ident),+ $(,)? }) => {
        impl $crate::setup::codec::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::setup::codec::Wire::put(&self.$field, out);)+
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Some($name { $($field: $crate::setup::codec::Wire::take(input)?),+ })
            }
        }
    };
    (enum $name:ident { $($number:literal => $variant:ident $(($value:ident))?),+ $(,)? }) => {
        impl $crate::setup::codec::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $($name::$variant $(($value))? => {
                        out.push($number);
                        $($crate::setup::codec::Wire::put($value, out);)?
                    })+
                }
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                match input.split_off_first()? {
                    $($number => {
                        $(let $value = $crate::setup::codec::Wire::take(input)?;)?
                        Some($name::$variant $(($value))?)
                    })+
                    _ => None,
                }
            }
        }
    };
}
pub(crate) use wire;

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl Wire for $number {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Wire::take(input).map(Self::from_le_bytes)
            }
        }
    )+};
}
numbers!(u8, u16, u32, u64);

wire!(enum IpAddr { 4 => V4(address), 6 => V6(address) });
wire!(enum ErrorKind {
    0 => Closed, 1 => PeerLost, 2 => Mismatch, 3 => TooLarge, 4 => InvalidInput, 5 => Config, 6 => Unavailable,
    7 => Denied, 8 => Protocol, 9 => TimedOut, 10 => Io, 11 => Revoked, 12 => Failed,
});

/// Implements [`Wire`] for a type through another that has it.
macro_rules! through {
    ($type:ty as $other:ty: $to:expr, $from:expr) => {
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let convert: fn(&$type) -> $other = $to;
                convert(self).put(out);
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                <$other>::take(input).map($from)
            }
        }
    };
}
through!(() as [u8; 0]: |()| [], drop);
through!(bool as u8: |&flag| flag.into(), |byte| byte != 0);
through!(std::net::Ipv4Addr as [u8; 4]: |address| address.octets(), Self::from);
through!(std::net::Ipv6Addr as [u8; 16]: |address| address.octets(), Self::from);
// Text from the other end ends up in errors and logs, where control characters could forge lines.
through!(String as Vec<u8>:
    |text| text.clone().into(),
    |bytes| String::from_utf8_lossy(&bytes).replace(char::is_control, " ")
);
through!(Error as (ErrorKind, (String, Option<u32>)):
    |error| (error.kind(), (error.to_string(), error.rank().map(|rank| rank as u32))),
    |(kind, (text, rank))| {
        let error = Error::new(kind, text);
        rank.map(|rank| error.with_rank(rank as usize)).unwrap_or(error)
    }
);

impl<const N: usize> Wire for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        input.split_off(..N)?.try_into().ok()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some((A::take(input)?, B::take(input)?))
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        if bool::take(input)? { T::take(input).map(Some) } else { Some(None) }
    }
}

impl<T: Wire, E: Wire> Wire for Result<T, E> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_ok().put(out);
        match self {
            Ok(value) => value.put(out),
            Err(error) => error.put(out),
        }
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        if bool::take(input)? { T::take(input).map(Ok) } else { E::take(input).map(Err) }
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        // The list grows only as items are read, so an announced length allocates nothing.
        (0..u32::take(input)?).map(|_| T::take(input)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    type Sample = (Vec<(IpAddr, Option<u64>)>, Result<String, bool>);

    #[test]
    fn error_keeps_its_kind_and_rank_but_no_control_characters() {
        let error = Error::decode(&Error::new(ErrorKind::PeerLost, "a\nb").with_rank(7).encode()).unwrap();
        assert_eq!((error.kind(), error.rank(), &*error.to_string()), (ErrorKind::PeerLost, Some(7), "a b"));
    }

    #[test]
    fn huge_announced_length_is_malformed() {
        assert_eq!(Vec::<u64>::decode(&[0xff; 20]).unwrap_err().kind(), ErrorKind::Protocol);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn value_reads_back_despite_later_fields_but_not_when_cut(sample: Sample, later: u64, cut: prop::sample::Index) {
            let bytes = sample.encode();
            prop_assert!(Sample::decode(&bytes[..cut.index(bytes.len())]).is_err());
            prop_assert_eq!(Sample::decode(&[bytes, later.encode()].concat()).unwrap(), sample);
        }
    }
}
