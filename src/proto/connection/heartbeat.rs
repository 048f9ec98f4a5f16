//! Tells whether the other end's process still answers, where the link cannot: behind a proxy, or when it is stopped.
//!
//! A connection that has been quiet for a whole tick gets a ping. Whatever arrives counts as the answer, so that a pong
//! may wait behind a long message.

/// The ticks in the time that the other end has for its answer. It is lost at most two more after it fell silent.
pub const TICKS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Beat {
    Heard,
    Ping,
    Wait,
    Lost,
}

#[derive(Debug, Default)]
pub struct Heartbeat {
    /// Bytes have come since the last tick. Whole eager messages need not set this.
    has_heard: bool,
    messages_before: u64,
    quiet_ticks: u32,
}

impl Heartbeat {
    #[inline]
    pub fn handle_bytes(&mut self) {
        self.has_heard = true;
    }

    /// `messages` counts all that have been received.
    pub fn handle_tick(&mut self, messages: u64) -> Beat {
        let has_heard =
            std::mem::take(&mut self.has_heard) | (std::mem::replace(&mut self.messages_before, messages) != messages);
        self.quiet_ticks = if has_heard { 0 } else { self.quiet_ticks + 1 };
        match self.quiet_ticks {
            0 => Beat::Heard,
            1 => Beat::Ping,
            2..=TICKS => Beat::Wait,
            _ => Beat::Lost,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Beat::{Heard, Lost, Ping, Wait};
    use super::*;

    #[test]
    fn silence_gets_one_ping_and_the_whole_time_to_answer_it() {
        let mut heartbeat = Heartbeat::default();
        assert_eq!(
            [1, 2, 2, 2, 2, 2].map(|messages| heartbeat.handle_tick(messages)),
            [Heard, Heard, Ping, Wait, Wait, Lost]
        );
    }

    #[test]
    fn any_bytes_count_as_the_answer() {
        let mut heartbeat = Heartbeat::default();
        assert_eq!([0; 3].map(|messages| heartbeat.handle_tick(messages)), [Ping, Wait, Wait]);
        heartbeat.handle_bytes();
        assert_eq!([0; 2].map(|messages| heartbeat.handle_tick(messages)), [Heard, Ping]);
    }
}
