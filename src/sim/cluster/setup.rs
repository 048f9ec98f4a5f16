//! Connection set-up: dials that succeed, cross, wait for a stalled node, or are refused.

use super::{Cluster, Node};
use crate::proto::wire::Version;
use crate::proto::{Agreement, ConnId};
use crate::sim::net::{Port, Style};
use crate::{Error, ErrorKind};

/// A step of connection set-up that has yet to happen.
pub enum Setup {
    Dial {
        from: usize,
        to: usize,
    },
    /// The other end has attached the link already.
    Attach {
        node: usize,
        rank: usize,
        port: Port,
    },
}

impl Cluster {
    fn link(&mut self) -> [Port; 2] {
        let style = self.least_capacity.map_or(Style::PERFECT, |least| Style::any(&mut self.random, least));
        self.net.link(style)
    }

    fn plug_in(&mut self, node: usize, conn: ConnId, port: Port) {
        if self.random.one_in(2) {
            self.nodes[node].engine.wind_forward(conn, self.random.some_of(1 << 20) as u64, self.random.next() % 4);
        }
        self.net.attach(node, conn, port);
    }

    /// Connects two nodes as peers.
    pub fn connect(&mut self, nodes: [usize; 2]) -> [ConnId; 2] {
        let ports = self.link();
        [0, 1].map(|side| {
            self.catch_up(nodes[side]);
            let agreement = Agreement { version: Version::V2, max_message_bytes: self.max_message_bytes };
            let conn = self.nodes[nodes[side]].engine.add_peer(String::new(), agreement);
            self.plug_in(nodes[side], conn, ports[side]);
            conn
        })
    }

    /// Takes one of the steps, unless it needs the stalled node, and says whether it did.
    pub(super) fn set_up(&mut self, index: usize) -> bool {
        let nodes = match self.setups[index] {
            Setup::Dial { from, to } => [from, to],
            Setup::Attach { node, .. } => [node; 2],
        };
        if self.stalled.is_some_and(|stalled| nodes.contains(&stalled)) {
            return false;
        }
        match self.setups.swap_remove(index) {
            Setup::Dial { from, to } if !self.nodes[from].running || self.linked.contains(&(to, from)) => {}
            Setup::Dial { from, to }
                if !self.nodes[to].running || [Some([from, to]), Some([to, from])].contains(&self.firewall) =>
            {
                let error = Error::new(ErrorKind::PeerLost, format!("rank {to} was lost: it refuses connections"));
                self.nodes[from].engine.rank_refused(to, error.with_rank(to));
                self.tidy(from);
            }
            Setup::Dial { from, to } => {
                self.linked.insert((from, to));
                let [port, accepted] = self.link();
                self.attach(to, from, accepted);
                self.setups.push(Setup::Attach { node: from, rank: to, port });
            }
            Setup::Attach { node, rank, port } => self.attach(node, rank, port),
        }
        true
    }

    fn attach(&mut self, node: usize, rank: usize, port: Port) {
        self.catch_up(node);
        let Node { engine, running, .. } = &mut self.nodes[node];
        match running.then(|| engine.attach_rank(rank, self.max_message_bytes)).flatten() {
            Some(conn) => self.plug_in(node, conn, port),
            None => self.net.abandon(port),
        }
    }
}
