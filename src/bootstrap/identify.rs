//! Which rank this process is: the launcher's word, checked against the process's ancestors.

use std::time::Duration;

use rustix::process::Pid;

use super::{
    address::JobSpec,
    ancestors::{self, Ancestor},
    launcher::{self, Environment, Launch, Origin},
    orphan,
    rank_mark::RankMark,
};
use crate::{Error, ErrorKind, Result, config::Config};

/// How long a program that a rank has started waits for the other ranks to start theirs.
const CHILD_JOIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Identified {
    pub launch: Launch,
    pub grounds: Grounds,
    pub join_timeout: Duration,
    pub launcher: Option<orphan::Launcher>,
}

/// Why this process takes itself for one of several ranks.
#[derive(Default)]
pub(super) struct Grounds {
    origin: Origin,
    /// The rank from which it has only inherited its variables.
    parent: Option<Pid>,
}

pub(super) fn identify(config: &Config) -> Result<Identified> {
    let ancestors = ancestors::read();
    let variables = |name: &str| std::env::var(name).ok();
    let (mut launch, origin) = launcher::detect(config, Environment { variables: &variables, ancestors: &ancestors })?;
    let parents = inherited_rank(&launch, &origin, &ancestors);
    let grounds = Grounds { origin, parent: parents.first().map(|parent| parent.pid) };
    let mut join_timeout = config.join_timeout;
    match (&mut launch, grounds.parent) {
        (_, None) | (Launch::Alone, _) => {}
        // If every rank has started such a program, these form a job of their own.
        (Launch::Direct(spec), Some(_)) => {
            spec.label += &format!(" generation {}", parents.len());
            join_timeout = join_timeout.min(CHILD_JOIN_TIMEOUT);
        }
        (Launch::Through(_), Some(_)) => {
            return Err(grounds.explain(Error::new(ErrorKind::Config, "the launcher talks only to the rank itself")));
        }
    }
    Ok(Identified { launch, grounds, join_timeout, launcher: orphan::Launcher::find(&ancestors) })
}

/// The ancestors that have joined, or are joining, as the very rank that this process's variables give it. This also
/// marks the process, so that its own descendants find it.
fn inherited_rank<'a>(launch: &Launch, origin: &Origin, ancestors: &'a [Ancestor]) -> Vec<&'a Ancestor> {
    let mark = RankMark::new(&match launch {
        Launch::Alone => return Vec::new(),
        Launch::Direct(JobSpec { rank, size, root, label, .. }) => format!("{rank} {size} {root} {label}"),
        Launch::Through(service) => format!("{service:?} {}", origin.evidence),
    });
    let holders = ancestors.iter().take(origin.ancestors).filter(|ancestor| mark.is_on(ancestor)).collect();
    mark.put_on();
    holders
}

impl Grounds {
    /// Adds them to the error, where they may be what is wrong.
    pub fn explain(&self, error: Error) -> Error {
        let Origin { evidence, caveat, .. } = &self.origin;
        let (kind, text) = match (self.parent, error.kind()) {
            (Some(parent), ErrorKind::TimedOut | ErrorKind::Config) => {
                let why = match error.kind() {
                    ErrorKind::TimedOut => "the other ranks have started no such program".to_owned(),
                    _ => error.to_string(),
                };
                let text = format!(
                    "this process has only inherited its rank, {evidence}, from process {}, and {why}; \
                 to run it alone, give it TAGWIRE_RANK=0 TAGWIRE_SIZE=1",
                    parent.as_raw_pid()
                );
                (ErrorKind::Config, text)
            }
            (None, kind @ (ErrorKind::TimedOut | ErrorKind::Config)) if !error.to_string().contains(evidence) => {
                let caveat = caveat.map(|caveat| format!("; {caveat}")).unwrap_or_default();
                (kind, format!("{error}; this process has its rank from {evidence}{caveat}"))
            }
            _ => return error,
        };
        let explained = Error::new(kind, text);
        error.rank().map(|rank| explained.with_rank(rank)).unwrap_or(explained)
    }
}
