//! Which network interfaces a job may use.

use std::{fmt, net::IpAddr};

/// A list of interface names and subnets to use, or to avoid. The default admits everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Interfaces {
    excluding: bool,
    patterns: Vec<Pattern>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Name(String),
    Subnet { base: IpAddr, prefix_bits: u32 },
}

impl Interfaces {
    pub(super) fn parse(text: &str) -> Result<Interfaces, String> {
        let (excluding, items) = super::units::list(text)?;
        Ok(Interfaces { excluding, patterns: items.into_iter().map(Pattern::parse).collect::<Result<_, _>>()? })
    }

    /// Whether the user has made a choice.
    pub fn is_set(&self) -> bool {
        !self.patterns.is_empty()
    }

    /// Whether `address`, which belongs to the interface `name`, may be used.
    pub fn admits(&self, name: &str, address: IpAddr) -> bool {
        !self.is_set() || self.patterns.iter().any(|pattern| pattern.matches(name, address)) != self.excluding
    }
}

impl Pattern {
    fn parse(item: &str) -> Result<Pattern, String> {
        let (address, prefix) = item.split_once('/').map_or((item, None), |(address, bits)| (address, Some(bits)));
        let Ok(base) = address.trim().parse::<IpAddr>() else {
            let like_address = prefix.is_some() || item.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit());
            return if like_address || item.contains(char::is_whitespace) {
                Err(format!("{item:?} is neither an interface's name nor a subnet"))
            } else {
                Ok(Pattern::Name(item.to_owned()))
            };
        };
        let width = if base.is_ipv4() { 32 } else { 128 };
        match prefix.map_or(Ok(width), |bits| bits.trim().parse()) {
            Ok(prefix_bits) if prefix_bits <= width => Ok(Pattern::Subnet { base, prefix_bits }),
            _ => Err(format!("the prefix length of {item:?} must be from 0 to {width}")),
        }
    }

    fn matches(&self, name: &str, address: IpAddr) -> bool {
        match *self {
            Pattern::Name(ref wanted) => wanted.eq_ignore_ascii_case(name),
            Pattern::Subnet { base, prefix_bits } => match (base, address) {
                (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix_bits,
                (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix_bits,
                _ => false,
            },
        }
    }
}

impl fmt::Display for Interfaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, pattern) in self.patterns.iter().enumerate() {
            f.write_str(match (index, self.excluding) {
                (0, true) => "^",
                (0, false) => "",
                _ => ",",
            })?;
            match pattern {
                Pattern::Name(name) => f.write_str(name)?,
                Pattern::Subnet { base, prefix_bits } => write!(f, "{base}/{prefix_bits}")?,
            }
        }
        Ok(())
    }
}
