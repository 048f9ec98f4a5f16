//! What must hold when a run comes to rest, and the winding down that ends every run.

use std::time::Duration;

use super::Run;
use super::cluster::NEWS_PATIENCE;
use super::ledger::{Ledger, Standing};
use super::users::{Operation, Pending};
use crate::proto::RecvTarget;
use crate::proto::wire::WINDOW_BYTES;

impl Run {
    /// Runs the nodes and polls their futures until nothing has happened for `patience`, or no timer is left.
    pub fn run_until_quiet(&mut self, patience: Duration) {
        let mut quiet = Duration::ZERO;
        for _ in 0..10_000 {
            let busy = self.cluster.run_dry() > 0;
            let resolved = self.held().into_iter().fold(false, |any, end| self.poll(end) | any);
            if busy | resolved | self.let_leavers_go() | (self.cluster.run_dry() > 0) {
                quiet = Duration::ZERO;
            } else if quiet < patience
                // A close that waits looks again every second, so the steps have to grow.
                && let Some(step) = self.cluster.wait(quiet * 3, patience - quiet)
            {
                quiet += step;
            } else {
                return;
            }
        }
        panic!("the timers never let the nodes rest");
    }

    /// Lets all happen that needs no new call and no close timeout, and checks what must hold then.
    pub fn come_to_rest(&mut self) {
        self.end_stall();
        (0..self.cluster.nodes.len()).for_each(|node| self.open_groups_of(node));
        self.run_until_quiet(2 * NEWS_PATIENCE);
        for (index, node) in self.cluster.nodes.iter_mut().enumerate().filter(|(_, node)| node.running) {
            node.engine.audit(self.overdrafts[index]);
            assert!(!node.engine.neglects_an_offer(), "a send waits though the receiver's budget has room");
        }
        for (index, node) in self.cluster.nodes.iter().enumerate().filter(|(_, node)| node.running) {
            for conn in self.cluster.net.conns(index) {
                let Some(port) = self.cluster.net.port(index, conn) else { continue };
                let (other, other_conn) = self.cluster.net.pipes[port.rx].writer.expect("a hang-up is noticed");
                let ours = node.engine.credit(conn).expect("a live link has an open connection");
                let theirs = self.cluster.nodes[other].engine.credit(other_conn).expect("at both ends");
                assert_eq!([ours[0].0 + theirs[0].1, ours[1].0 + theirs[1].1], [WINDOW_BYTES; 2], "credit is lost");
            }
        }
    }

    /// Those who stay make their remaining calls and read all there is; then everybody closes.
    pub fn wind_down(&mut self) {
        self.cluster.dawdles = false;
        self.come_to_rest();
        let waiting = self.held().into_iter().flat_map(|end| &self.pending[end]).filter_map(|future| {
            if let Operation::Receive(_, receive) = future.operation { Some(receive) } else { None }
        });
        self.ledger.check_order(&waiting.collect::<Vec<_>>());
        let staying: Vec<_> = self.held().into_iter().filter(|&end| self.ledger.ends[end].stays()).collect();
        for &end in &staying {
            while self.call_collective(end) {}
        }
        self.held().into_iter().for_each(|end| self.complete_shuffles(end));
        self.read_everything(&staying, Run::come_to_rest);
        self.ledger.check_delivery(|_| true);
        self.ledger.check_order(&[]);
        for end in self.held() {
            let is_justified = |future: &&Pending| match future.operation {
                Operation::Receive(_, receive) => self.ledger.may_wait(receive),
                _ => false,
            };
            let stuck = self.pending[end].iter().find(|future| !is_justified(future));
            assert!(stuck.is_none(), "{stuck:?} never ends at {:?}", self.ledger.ends[end]);
        }
        staying.iter().for_each(|&end| self.check_losses_were_reported(end));

        staying.iter().for_each(|&end| self.close(end));
        self.come_to_rest();
        for end in self.held() {
            assert!(self.pending[end].is_empty(), "{:?} outlives the close", self.pending[end]);
            self.release(end);
        }
        self.come_to_rest();
        for node in self.cluster.nodes.iter().filter(|node| node.running) {
            node.audit_idle();
        }
        assert!(self.cluster.net.pipes.iter().all(|pipe| pipe.registered.is_empty()), "memory stays registered");
    }

    /// Posts a receive for every message that may still come, and for every loss that may be reported.
    pub fn read_everything(&mut self, staying: &[usize], rest: impl Fn(&mut Run)) {
        loop {
            let received = |ledger: &Ledger| ledger.sent.iter().filter(|sent| sent.receive.is_some()).count();
            let before = received(&self.ledger);
            for &end in staying {
                let unread = self.ledger.sent.iter().filter(|it| it.to == end && it.receive.is_none() && !it.void);
                let own = &self.ledger.ends[end];
                let losses = own.fellows.clone().filter(|&other| !self.ledger.can_send(other, end)).count();
                let (count, from) = (unread.count() + losses, own.is_peer.then(|| self.some_fellow(end)));
                (0..count).for_each(|_| self.receive(end, from, [0, 0], RecvTarget::Fresh));
            }
            rest(self);
            if received(&self.ledger) == before {
                return;
            }
        }
    }

    /// Every loss is reported to every remaining member, connected or not, unless the firewall stands between the two.
    fn check_losses_were_reported(&self, end: usize) {
        let (ends, own) = (&self.ledger.ends, &self.ledger.ends[end]);
        for lost in own.fellows.clone().filter(|&lost| !own.is_peer && !self.ledger.is_cut(lost, end)) {
            let victim = &ends[lost];
            let is_lost = !victim.stays() && victim.standing != Standing::Closed;
            if is_lost {
                assert!(own.reported.contains(&lost), "{own:?} never heard of the loss of {victim:?}");
            }
        }
    }
}
