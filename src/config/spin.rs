//! Whether a worker that waits keeps its core.

use std::{fmt, str::FromStr};

use crate::{Error, ErrorKind};

/// What a worker does while it waits for traffic. Spinning spares a message the tens of microseconds of a wake-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Spin {
    /// It spins for a fraction of a millisecond, for as long as that pays, and then sleeps.
    #[default]
    Auto,
    /// It sleeps at once.
    Never,
    /// It never sleeps, and so takes a whole core, as MPI libraries do. The runtime's other tasks still get their turns.
    Always,
}

impl fmt::Display for Spin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Spin::Auto => "auto",
            Spin::Never => "never",
            Spin::Always => "always",
        })
    }
}

impl FromStr for Spin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Spin, Error> {
        let known = [Spin::Auto, Spin::Never, Spin::Always];
        let unknown = || Error::new(ErrorKind::Config, format!("{text:?} is none of auto, never and always"));
        known.into_iter().find(|spin| text.trim().eq_ignore_ascii_case(&spin.to_string())).ok_or_else(unknown)
    }
}
