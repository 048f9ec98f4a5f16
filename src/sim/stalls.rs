//! A stalled node, such as a stopped process, keeps its links but does nothing. It must delay nobody else.

use std::time::Duration;

use super::Run;
use super::ledger::Sent;
use super::users::Operation;
use crate::proto::RecvTarget;

/// Longer than a close waits for the sake of other ranks, and far shorter than any timeout.
const PATIENCE: Duration = Duration::from_secs(10);

impl Run {
    /// Stalls the end's node, often with long messages on their way.
    pub fn begin_stall(&mut self, end: usize) {
        let node = self.ledger.ends[end].node;
        for _ in 0..self.cluster.random.below(5) {
            let to = self.some_fellow(end);
            self.send(end, to, 0, self.longest_bytes, false);
        }
        self.cluster.round();
        (self.cluster.stalled, self.ledger.has_had_stall) = (Some(node), true);
    }

    /// A lone any-source receive gets the message of a sender that runs, whatever the stalled one has left half done.
    fn check_any_source(&mut self, staying: &[usize]) {
        let first = self.ledger.asked.len();
        for &end in staying {
            let ledger = &self.ledger;
            // A send that was too long may have failed after its future was dropped.
            let can_come = |it: &&Sent| !it.void && !it.failed && it.len <= ledger.max_message_bytes;
            let unread = || ledger.sent.iter().filter(|it| it.to == end && it.receive.is_none()).filter(can_come);
            // A receive must take the message that a probe has reported, whole or not.
            let is_claimed = unread()
                .filter(|sent| self.cluster.stalled == Some(ledger.ends[sent.from].node))
                .any(|sent| ledger.asked.iter().any(|asked| asked.is_probe && asked.matches(sent)));
            if !ledger.ends[end].is_peer && !is_claimed && unread().any(|sent| staying.contains(&sent.from)) {
                self.receive(end, None, [0, 0], RecvTarget::Fresh);
            }
        }
        self.run_until_quiet(PATIENCE);
        let mut futures = staying.iter().flat_map(|&end| &self.pending[end]);
        let stuck = futures.find(|future| matches!(future.operation, Operation::Receive(_, id) if id >= first));
        assert!(stuck.is_none(), "{stuck:?} waits for the stalled node");
    }

    /// If a node is stalled: checks that all that does not need it gets done, and then lets it go on.
    pub fn end_stall(&mut self) {
        let Some(stalled) = self.cluster.stalled else { return };
        (0..self.cluster.nodes.len()).filter(|&node| node != stalled).for_each(|node| self.open_groups_of(node));
        // What has become of a rank that has ended may be known only to the stalled one.
        let is_active = |end: usize| self.cluster.is_active(self.ledger.ends[end].node);
        let is_free = |&end: &usize| self.ledger.ends[end].fellows.clone().all(is_active) && !self.ledger.is_split(end);
        let free: Vec<_> = self.held().into_iter().filter(is_free).collect();
        for &end in &free {
            while self.call_collective(end) {}
            self.complete_shuffles(end);
        }
        let staying: Vec<_> = self.held().into_iter().filter(|&end| self.ledger.ends[end].stays()).collect();
        self.run_until_quiet(PATIENCE);
        self.check_any_source(&staying);
        self.read_everything(&staying, |run| run.run_until_quiet(PATIENCE));

        let is_served = |end: usize| staying.contains(&end);
        let ledger = &self.ledger;
        ledger.check_delivery(|sent| self.cluster.is_active(ledger.ends[sent.from].node) && is_served(sent.to));
        for end in self.held() {
            for future in &self.pending[end] {
                let must_end = match future.operation {
                    Operation::Send(_, id) => is_served(ledger.sent[id].to) && !ledger.is_cut(end, ledger.sent[id].to),
                    Operation::Receive(..) => false,
                    _ => free.contains(&end),
                };
                assert!(!must_end, "{future:?} at {:?} waits for the stalled node {stalled}", ledger.ends[end]);
            }
        }
        self.cluster.stalled = None;
    }
}
