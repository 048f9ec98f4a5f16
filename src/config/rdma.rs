//! `TAGWIRE_RDMA`: how connections are to use an RDMA fabric.

use std::fmt;

use super::{settings::switch, units::list};

/// The keys of a message's memory on all its ports travel in one 64-bit word.
pub const MOST_RAILS: u8 = 2;
/// Marks a partition key as that of a full member. Two limited members cannot talk to each other.
pub const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rdma {
    pub traffic_class: u8,
    pub service_level: u8,
    /// `None`: the most routable kind that gets through.
    pub gid_index: Option<u8>,
    /// `None`: one that both ends have.
    pub pkey: Option<u16>,
    pub relaxed_ordering: bool,
    /// The most ports that one connection uses.
    pub rails: u8,
    /// Where the device has one.
    pub shared_receive_queue: bool,
}

impl Default for Rdma {
    fn default() -> Rdma {
        Rdma {
            traffic_class: 0,
            service_level: 0,
            gid_index: None,
            pkey: None,
            relaxed_ordering: true,
            rails: MOST_RAILS,
            shared_receive_queue: true,
        }
    }
}

struct Key {
    name: &'static str,
    /// Completes "… takes ".
    takes: &'static str,
    read: fn(&mut Rdma, &str) -> Option<()>,
    show: fn(&Rdma) -> String,
}

const KEYS: [Key; 7] = [
    Key {
        name: "traffic-class",
        takes: "a number from 0 to 255 (4 times the DSCP, plus the ECN bits)",
        read: |rdma, text| number(text).map(|class| rdma.traffic_class = class),
        show: |rdma| rdma.traffic_class.to_string(),
    },
    Key {
        name: "service-level",
        takes: "a number from 0 to 15",
        read: |rdma, text| number(text).filter(|&level| level <= 15).map(|level| rdma.service_level = level),
        show: |rdma| rdma.service_level.to_string(),
    },
    Key {
        name: "gid-index",
        takes: "a number from 0 to 255, or auto",
        read: |rdma, text| unless_auto(text, number).map(|index| rdma.gid_index = index),
        show: |rdma| rdma.gid_index.map_or("auto".into(), |index| index.to_string()),
    },
    Key {
        name: "pkey",
        takes: "a partition key from 0x0001 to 0xffff other than 0x8000, or auto",
        read: |rdma, text| {
            unless_auto(text, |text| number(text).filter(|key| key & !FULL_MEMBER != 0)).map(|key| rdma.pkey = key)
        },
        show: |rdma| rdma.pkey.map_or("auto".into(), |key| format!("{key:#06x}")),
    },
    Key {
        name: "relaxed-ordering",
        takes: "on or off",
        read: |rdma, text| switch(text).ok().map(|is_on| rdma.relaxed_ordering = is_on),
        show: |rdma| on_or_off(rdma.relaxed_ordering),
    },
    Key {
        name: "rails",
        takes: "1 or 2",
        read: |rdma, text| number(text).filter(|rails| (1..=MOST_RAILS).contains(rails)).map(|it| rdma.rails = it),
        show: |rdma| rdma.rails.to_string(),
    },
    Key {
        name: "shared-receive-queue",
        takes: "on or off",
        read: |rdma, text| switch(text).ok().map(|is_on| rdma.shared_receive_queue = is_on),
        show: |rdma| on_or_off(rdma.shared_receive_queue),
    },
];

impl Rdma {
    pub(super) fn parse(text: &str) -> Result<Rdma, String> {
        let (false, items) = list(text)? else { return Err("nothing can be excluded with ^".into()) };
        let (mut rdma, mut given) = (Rdma::default(), Vec::new());
        for item in items {
            let (name, value) = item.split_once('=').unwrap_or((item, ""));
            let (spelling, value) = (name.trim().to_ascii_lowercase().replace('_', "-"), value.trim());
            let Some(key) = KEYS.iter().find(|key| key.name == spelling) else {
                return Err(format!(
                    "{:?} is no key; the keys are {}",
                    name.trim(),
                    KEYS.map(|key| key.name).join(", ")
                ));
            };
            let before = rdma;
            (key.read)(&mut rdma, value).ok_or_else(|| format!("{} takes {}, not {value:?}", key.name, key.takes))?;
            if given.contains(&key.name) && rdma != before {
                return Err(format!("{} is given two different values", key.name));
            }
            given.push(key.name);
        }
        Ok(rdma)
    }
}

impl fmt::Display for Rdma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&KEYS.map(|key| format!("{}={}", key.name, (key.show)(self))).join(","))
    }
}

/// Decimal, or hexadecimal behind `0x`.
fn number<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    hexadecimal.map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()?.try_into().ok()
}

fn unless_auto<T>(text: &str, read: impl FnOnce(&str) -> Option<T>) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case("auto") { Some(None) } else { read(text).map(Some) }
}

fn on_or_off(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_read_as_people_type_it_and_shown_so_that_it_reads_back() {
        let clean = "traffic-class=106,service-level=3,gid-index=3,pkey=0x8001,relaxed-ordering=off,rails=1,\
                     shared-receive-queue=off";
        let rdma = Rdma::parse(clean).unwrap();
        assert_eq!((rdma.traffic_class, rdma.service_level, rdma.rails), (106, 3, 1));
        assert_eq!((rdma.gid_index, rdma.pkey), (Some(3), Some(0x8001)));
        assert!(!rdma.relaxed_ordering && !rdma.shared_receive_queue);
        assert_eq!(rdma.to_string(), clean);
        let typed = "Rails = 1, TRAFFIC_CLASS=0x6A, service_level=3,gid-index=3, pkey=32769,relaxed-ordering=No, rails=1,\
                     shared-receive-queue=0,";
        assert_eq!(Rdma::parse(typed), Ok(rdma));
        assert_eq!(Rdma::parse(&Rdma::default().to_string()), Ok(Rdma::default()));
    }

    #[test]
    fn bad_value_names_its_key_and_what_that_takes() {
        for (text, words) in [
            ("traffic-class=256", "traffic-class takes a number from 0 to 255"),
            ("service-level=16", "service-level takes a number from 0 to 15"),
            ("gid-index", "gid-index takes a number"),
            ("gid-index=-1", "gid-index takes a number"),
            ("pkey=0x8000", "pkey takes a partition key"),
            ("pkey=ffff", "pkey takes a partition key from 0x0001"),
            ("relaxed-ordering=maybe", "relaxed-ordering takes on or off"),
            ("rails=0", "rails takes 1 or 2"),
            ("rails=1,rails=2", "rails is given two"),
            ("tclass=106", "\"tclass\" is no key; the keys are traffic-class, service-level"),
        ] {
            let error = Rdma::parse(text).unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
