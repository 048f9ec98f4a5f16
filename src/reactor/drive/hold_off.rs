//! How long to leave a ring alone after a message has gone the other way.
//!
//! The writer of a ring takes the next cache lines in advance. A reader that looks too early takes one back, and the
//! answer then costs two trips between the cores in place of one. So the first look waits until the answer is due, as
//! learnt from earlier ones. All times here are in the processor's pauses, of which an empty pass has one.

/// The estimate is kept in such parts of a pause, so that it moves slowly.
const PARTS: u32 = 8;
/// A look that is too early adds this many parts, and any other takes one away. So a third of them are too early:
/// aiming for fewer would cost irregular answers more than it saves.
const RISE: u32 = 2;
/// For an answer that takes longer than this, one trip more hardly counts.
const MOST_PAUSES: u64 = 24;
/// An answer may take a pause more for so many of its bytes, since it has more lines to lose.
const BYTES_PER_PAUSE: u64 = 32;
/// A longer answer gains nothing.
const LONGEST_BYTES: u64 = 1280;
const LINE_BYTES: u64 = 64;

#[derive(Debug, Default)]
pub struct HoldOff {
    parts: u32,
    /// A message has gone out on a ring, and no future has waited since.
    expects_answer: bool,
    /// The lines of the last answer, after its first.
    further_lines: u64,
}

impl HoldOff {
    #[inline(always)]
    pub fn handle_send(&mut self) {
        self.expects_answer = true;
    }

    /// A future begins to spin. If it waits for an answer, how long to pause first.
    #[inline(always)]
    pub fn take_pauses(&mut self) -> Option<u32> {
        std::mem::take(&mut self.expects_answer).then_some(self.parts / PARTS)
    }

    /// After those pauses and so many empty passes, an answer of `bytes` has come.
    #[inline(always)]
    pub fn handle_answer(&mut self, empty_passes: u64, bytes: u64) {
        let most_pauses = MOST_PAUSES + bytes.min(LONGEST_BYTES) / BYTES_PER_PAUSE;
        let was_early = empty_passes > 0 && u64::from(self.parts / PARTS) + empty_passes <= most_pauses;
        // Among answers of several lengths, the short ones must not wait as long as the others take.
        let is_like_last = std::mem::replace(&mut self.further_lines, bytes / LINE_BYTES) == bytes / LINE_BYTES;
        let is_worth_waiting = bytes < LINE_BYTES || (is_like_last && bytes <= LONGEST_BYTES);
        let parts = if was_early && is_worth_waiting { self.parts + RISE } else { self.parts.saturating_sub(1) };
        self.parts = parts.min(most_pauses as u32 * PARTS);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The pause before an answer that comes `delay` after the send.
    fn exchange(hold_off: &mut HoldOff, delay: u32, bytes: u64) -> u32 {
        hold_off.handle_send();
        let pauses = hold_off.take_pauses().unwrap();
        hold_off.handle_answer(delay.saturating_sub(pauses).into(), bytes);
        pauses
    }

    /// The last pause, after many such answers.
    fn pauses_for(hold_off: &mut HoldOff, delay: u32, bytes: u64) -> u32 {
        (0..1000).fold(0, |_, _| exchange(hold_off, delay, bytes))
    }

    #[test]
    fn the_pause_follows_quick_answers_and_goes_for_slow_or_long_ones() {
        let mut hold_off = HoldOff::default();
        assert!((9..=10).contains(&pauses_for(&mut hold_off, 10, 40)));
        assert_eq!(pauses_for(&mut hold_off, 0, 40), 0);
        assert!((19..=20).contains(&pauses_for(&mut hold_off, 20, 40)));
        assert_eq!(pauses_for(&mut hold_off, 100, 40), 0);
        assert!((39..=40).contains(&pauses_for(&mut hold_off, 40, 1056)));
        assert_eq!(pauses_for(&mut hold_off, 10, 3000), 0);
    }

    #[test]
    fn short_answers_do_not_wait_as_long_ones_do() {
        let mut hold_off = HoldOff::default();
        pauses_for(&mut hold_off, 50, 1056);
        let pauses: Vec<_> =
            (0..500).map(|_| [exchange(&mut hold_off, 10, 40), exchange(&mut hold_off, 50, 1056)]).collect();
        assert!(pauses[1][0] <= 25 && pauses[499][0] <= 10, "{:?} and {:?}", pauses[1], pauses[499]);
    }

    #[test]
    fn only_the_first_wait_after_a_send_pauses() {
        let mut hold_off = HoldOff::default();
        pauses_for(&mut hold_off, 10, 40);
        assert_eq!(hold_off.take_pauses(), None);
    }
}
