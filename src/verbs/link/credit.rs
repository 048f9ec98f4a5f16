//! Credits, which keep every sender from meeting an empty receive queue. No I/O.
//!
//! Each connection has a window of its port's receive buffers. A message with bytes costs one credit, and every
//! message carries back, in its 32-bit note, the credits owed to its receiver.
//!
//! A message that is only a note costs nothing, or two ends could wait for each other's credit. It is sent only when
//! more than half the window is owed. The peer cannot spend that before it has read the note, so a second can be
//! on its way only if the window has grown meanwhile, and [`RESERVE`] buffers beside the window hold both.

/// Buffers that a connection has beside its window.
pub const RESERVE: u32 = 2;
/// What an idle connection holds. With the reserve and two send buffers, it makes 64 KiB.
pub const LEAST_WINDOW: u32 = 4;
pub const LARGEST_WINDOW: u32 = 128;

const CREDITS: u32 = 0xffff;
/// The message's bytes are the stream's, and it cost a credit.
const STREAM: u32 = 1 << 16;
/// That credit was the sender's last.
const STARVED: u32 = 1 << 17;

/// The note of the message that proves a new connection. It uses the reserve.
pub const PROBE: u32 = 0;

#[derive(Debug, PartialEq, Eq)]
pub enum Arrival {
    Note,
    Stream { starved: bool },
}

/// One end's account. Both ends start without credit, so that nothing arrives before its reader is there.
pub struct Credits {
    /// Messages that we may send.
    held: u32,
    /// The peer's credits wherever they are: held by it, on their way, or owed.
    window: u32,
    owed: u32,
}

impl Credits {
    pub fn new() -> Credits {
        Credits { held: 0, window: 0, owed: 0 }
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    pub fn can_send(&self) -> bool {
        self.held > 0
    }

    /// Pays for a message with bytes, and returns its note.
    pub fn spend(&mut self) -> u32 {
        self.held -= 1;
        STREAM | if self.held == 0 { STARVED } else { 0 } | std::mem::take(&mut self.owed)
    }

    /// The note to send by itself, if one is due.
    pub fn take_due(&mut self) -> Option<u32> {
        (self.owed > self.window / 2).then(|| std::mem::take(&mut self.owed))
    }

    /// Accounts for a message. Its buffer must be posted again before anything is sent.
    pub fn arrive(&mut self, note: u32) -> Result<Arrival, &'static str> {
        self.held += note & CREDITS;
        if self.held > LARGEST_WINDOW || note & !(CREDITS | STREAM | STARVED) != 0 {
            return Err("it granted credit that it cannot have");
        }
        if note & STREAM == 0 {
            return Ok(Arrival::Note);
        }
        if self.owed == self.window {
            return Err("it sent without credit");
        }
        self.owed += 1;
        Ok(Arrival::Stream { starved: note & STARVED != 0 })
    }

    /// Adds buffers, which must be posted, to the window.
    pub fn widen(&mut self, buffers: u32) {
        self.window += buffers;
        self.owed += buffers;
    }

    /// Takes the buffer of the message that has just arrived out of the window.
    pub fn narrow(&mut self) {
        self.window -= 1;
        self.owed -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    struct End {
        credits: Credits,
        /// Notes of the messages that fill this end's buffers.
        inbox: VecDeque<u32>,
    }

    /// One step of `ends[0]`. `share` is the window that its device context would allow it just now.
    fn step([me, peer]: [&mut End; 2], action: u8, share: u32) {
        match action {
            0 if me.credits.can_send() => peer.inbox.push_back(me.credits.spend()),
            1 => peer.inbox.extend(me.credits.take_due()),
            2 => {
                let Some(note) = me.inbox.pop_front() else { return };
                let window = me.credits.window();
                match me.credits.arrive(note).unwrap() {
                    Arrival::Stream { .. } if window > share => me.credits.narrow(),
                    Arrival::Stream { starved: true } => me.credits.widen(window.min(share - window)),
                    _ => {}
                }
            }
            _ => {}
        }
        assert!(peer.inbox.len() as u32 <= peer.credits.window() + RESERVE, "a message found no buffer");
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_message_finds_a_buffer_and_no_sender_waits_for_ever(
            steps in prop::collection::vec((any::<bool>(), 0..3u8, 1..12usize, LEAST_WINDOW..40), 0..200),
        ) {
            let [mut a, mut b] = [(); 2].map(|()| End { credits: Credits::new(), inbox: [PROBE].into() });
            a.credits.widen(LEAST_WINDOW);
            b.credits.widen(LEAST_WINDOW);
            for (is_a, action, times, share) in steps {
                for _ in 0..times {
                    step(if is_a { [&mut a, &mut b] } else { [&mut b, &mut a] }, action, share);
                }
            }
            for action in [2, 1].repeat(100) {
                step([&mut a, &mut b], action, LEAST_WINDOW);
                step([&mut b, &mut a], action, LEAST_WINDOW);
            }
            prop_assert!(a.credits.can_send() && b.credits.can_send());
        }
    }

    #[test]
    fn peer_that_oversteps_its_credit_is_caught() {
        let mut credits = Credits::new();
        credits.widen(1);
        assert_eq!(credits.take_due(), Some(1));
        assert_eq!(credits.arrive(STREAM), Ok(Arrival::Stream { starved: false }));
        assert!(credits.arrive(STREAM).is_err());
        assert!(Credits::new().arrive(LARGEST_WINDOW + 1).is_err());
        assert!(Credits::new().arrive(1 << 31).is_err());
    }
}
