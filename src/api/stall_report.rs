//! Prints a worker's snapshot when it has waited for long with nothing moving (`TAGWIRE_STALL_REPORT`).

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use crate::reactor::{Driven, Reactor};
use crate::{Result, Snapshot};

/// How often the worker is looked at within the time that makes a stall.
const LOOKS: u32 = 4;

/// Runs on the set-up thread. Each stall is reported once.
pub(super) async fn watch(reactor: Arc<Reactor>, patience: Duration) -> Result<()> {
    let (mut bytes_before, mut spins_before, mut text_before, mut still_looks) = (0, 0, None, 0u32);
    loop {
        tokio::time::sleep(patience / LOOKS).await;
        let (bytes, spins, parked, rank) = {
            let mut core = reactor.lock()?;
            (
                core.meter().bytes().wrapping_sub(core.engine.heartbeat_bytes()),
                core.spins(),
                core.parked(),
                core.engine.job_rank(),
            )
        };
        let is_waiting = parked > 0 || spins != spins_before;
        // Collectives within one host may move no bytes, but each has its own number in the snapshot.
        let snapshot = (is_waiting && bytes == bytes_before).then(|| Snapshot::of(&reactor));
        let text = snapshot.filter(|it| !it.waiting.is_empty()).map(|it| it.to_string());
        still_looks = if text.is_some() && text == text_before { still_looks.saturating_add(1) } else { 0 };
        if let (Some(text), LOOKS) = (&text, still_looks) {
            let who = rank.map_or_else(|| format!("process {}", std::process::id()), |rank| format!("rank {rank}"));
            let heading = format!("tagwire: {who} has waited {patience:?} with nothing moving (TAGWIRE_STALL_REPORT)");
            let _ = io::stderr().write_all(format!("{heading}:\n  {}\n", text.replace('\n', "\n  ")).as_bytes());
        }
        (bytes_before, spins_before, text_before) = (bytes, spins, text);
    }
}
