//! Pings the connections that are quiet, and ends those that do not answer (`TAGWIRE_HEARTBEAT`).

use super::Engine;
use crate::proto::connection::heartbeat::{Beat, TICKS};
use crate::proto::ids::ConnId;
use crate::proto::timers::Timer;
use crate::proto::wire::{Frame, HEADER_BYTES, Version};

impl Engine {
    pub(super) fn start_heartbeats(&mut self) {
        if let Some(patience) = self.limits.heartbeat {
            self.conns.out().timers.set_unless_running(Timer::Heartbeat, patience / TICKS);
        }
    }

    /// The timer is set anew from now, so time in which this process was stopped counts against nobody.
    pub(super) fn tick_heartbeats(&mut self) {
        let Some(patience) = self.limits.heartbeat else { return };
        let open = self.conns.iter().filter(|(_, conn)| conn.is_open() && conn.agreement().version >= Version::V2);
        let others = open.filter(|(_, conn)| conn.rank().is_none() || conn.rank() != self.job_rank());
        for id in others.map(|(id, _)| id).collect::<Vec<_>>() {
            self.start_heartbeats();
            let conn = &mut self.conns[id];
            match conn.heartbeat.handle_tick(conn.received.messages) {
                // The sender of a long message hears nothing else, and its ping may be far behind.
                Beat::Heard if conn.parser.body().is_some() => self.post_beat(id, &Frame::Pong),
                Beat::Heard | Beat::Wait => {}
                Beat::Ping => self.post_beat(id, &Frame::Ping),
                Beat::Lost => {
                    self.handle_link_end(id, &format!("it answered no ping for {patience:?} (TAGWIRE_HEARTBEAT)"));
                }
            }
        }
    }

    /// `frame` is a ping or a pong.
    pub(super) fn on_beat(&mut self, conn: ConnId, frame: &Frame) {
        self.beats += 1;
        if *frame == Frame::Ping {
            self.post_beat(conn, &Frame::Pong);
        }
    }

    fn post_beat(&mut self, conn: ConnId, frame: &Frame) {
        self.beats += 1;
        self.conns.post(conn, frame);
    }

    /// What pings and pongs have come to, in both directions.
    pub fn heartbeat_bytes(&self) -> u64 {
        self.beats * HEADER_BYTES as u64
    }
}
