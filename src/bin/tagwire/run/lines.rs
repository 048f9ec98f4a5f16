//! Decides when each rank's output is passed on. It does no I/O.
//!
//! Lines of different ranks should not cut each other, and yet a prompt or a progress bar must show before its line
//! ends. So an unfinished line is shown after a moment. Its rank then owns the screen's last line, and what the other
//! ranks write is held back for a while, in case that line is about to end.

use std::{
    io::Write,
    time::{Duration, Instant},
};

/// How long an unfinished line waits for its end before it is shown.
const SHOW_AFTER: Duration = Duration::from_millis(250);
/// How long output waits for another rank's unfinished line before it breaks that line.
const HOLD_FOR: Duration = Duration::from_secs(2);
/// This much waits no longer, which bounds memory.
const MOST_PENDING_BYTES: usize = 4 << 20;
/// The C library's buffer for a pipe. Other languages' are no smaller.
const BLOCK_BYTES: usize = 4096;

/// What one stream of one rank has written, and has not been passed on.
#[derive(Default)]
pub struct Pending {
    bytes: Vec<u8>,
    /// The length of the whole lines at the start.
    whole: usize,
    /// When the oldest byte began to wait.
    since: Option<Instant>,
    /// Whether the last line is unfinished only because the program's buffer was full. Nobody waits to see such a line.
    is_cut_by_buffer: bool,
}

/// Who has left the last line of the output unfinished.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Nobody,
    ThisRank,
    AnotherRank,
}

impl Pending {
    pub fn push(&mut self, bytes: &[u8], now: Instant) {
        if let Some(newline) = bytes.iter().rposition(|&byte| byte == b'\n') {
            self.whole = self.bytes.len() + newline + 1;
        }
        self.bytes.extend_from_slice(bytes);
        let looks_interactive =
            bytes.ends_with(b" ") || bytes.rsplit(|&byte| byte == b'\n').take(1).any(|last| last.contains(&b'\r'));
        self.is_cut_by_buffer =
            bytes.len() >= BLOCK_BYTES && (bytes.len().is_multiple_of(BLOCK_BYTES) || !looks_interactive);
        self.since.get_or_insert(now);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// When [`Pending::take_due`] will give something, if nothing changes. `is_last` says that no more will come.
    pub fn due(&self, owner: Owner, is_last: bool) -> Option<Instant> {
        let wait = match owner {
            _ if self.bytes.len() >= MOST_PENDING_BYTES => Duration::ZERO,
            Owner::Nobody | Owner::AnotherRank if self.whole == 0 && !is_last && self.is_cut_by_buffer => return None,
            Owner::AnotherRank => HOLD_FOR,
            Owner::Nobody if self.whole == 0 && !is_last => SHOW_AFTER,
            Owner::Nobody | Owner::ThisRank => Duration::ZERO,
        };
        Some(self.since? + wait)
    }

    /// What has waited long enough: the whole lines if there are any, and otherwise the unfinished one.
    pub fn take_due(&mut self, owner: Owner, is_last: bool, now: Instant) -> Vec<u8> {
        if self.due(owner, is_last).is_none_or(|due| now < due) {
            return Vec::new();
        }
        if self.whole == 0 || is_last {
            return self.take_all();
        }
        let rest = self.bytes.split_off(std::mem::take(&mut self.whole));
        self.since = (!rest.is_empty()).then_some(now);
        std::mem::replace(&mut self.bytes, rest)
    }

    pub fn take_all(&mut self) -> Vec<u8> {
        std::mem::take(self).bytes
    }
}

/// Who wrote a piece of output.
#[derive(Clone, Copy, PartialEq)]
pub enum Writer {
    Rank(u32),
    Launcher,
}

/// The last line of one file or terminal.
#[derive(Default)]
pub struct LastLine {
    /// Who has left it unfinished.
    pub writer: Option<Writer>,
    /// Whether a carriage return came last, so that what follows overwrites the label.
    is_rewound: bool,
}

impl LastLine {
    /// `text` as it is to be written: on a new line if the last is another's, and with labels if they are wanted.
    pub fn continue_with(&mut self, writer: Writer, text: &[u8], label: bool) -> Vec<u8> {
        let mut out = Vec::with_capacity(text.len());
        for piece in text.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            if self.writer.take_if(|last| *last != writer).is_some() {
                out.push(b'\n');
            }
            let at_start = self.writer.is_none() || (self.is_rewound && piece != b"\n");
            if let (Writer::Rank(rank), true) = (writer, label && at_start) {
                let _ = write!(out, "[{rank}] ");
            }
            out.extend_from_slice(piece);
            self.writer = (!piece.ends_with(b"\n")).then_some(writer);
            self.is_rewound = piece.ends_with(b"\r");
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_lines_pass_at_once_and_an_unfinished_one_after_a_moment() {
        let (mut pending, start) = (Pending::default(), Instant::now());
        pending.push(b"one\nHow many? ", start);
        assert_eq!(pending.take_due(Owner::Nobody, false, start), b"one\n");
        assert_eq!(pending.take_due(Owner::Nobody, false, start), b"");
        // Dots that keep coming do not put it off.
        pending.push(b".", start + SHOW_AFTER);
        assert_eq!(pending.take_due(Owner::Nobody, false, start + SHOW_AFTER), b"How many? .");
        assert_eq!(pending.due(Owner::Nobody, false), None);
    }

    #[test]
    fn line_that_a_full_buffer_has_cut_waits_for_its_end_but_a_prompt_after_much_output_does_not() {
        let start = Instant::now();
        for (len, tail, shown) in [(4096, "half a ", ""), (8200, "half a line", ""), (8200, "Which? ", "Which? ")] {
            let mut pending = Pending::default();
            pending.push(("\n".repeat(len - tail.len()) + tail).as_bytes(), start);
            assert_eq!(pending.take_due(Owner::Nobody, false, start).len(), len - tail.len());
            assert_eq!(pending.take_due(Owner::Nobody, false, start + 100 * HOLD_FOR), shown.as_bytes());
        }
    }

    #[test]
    fn another_ranks_unfinished_line_holds_output_back_but_not_for_ever() {
        let (mut pending, start) = (Pending::default(), Instant::now());
        pending.push(b"one\n", start);
        assert_eq!(pending.take_due(Owner::AnotherRank, true, start + SHOW_AFTER), b"");
        assert_eq!(pending.take_due(Owner::AnotherRank, false, start + HOLD_FOR), b"one\n");
        pending.push(&vec![0; MOST_PENDING_BYTES], start);
        assert_eq!(pending.take_due(Owner::AnotherRank, false, start).len(), MOST_PENDING_BYTES);
    }

    #[test]
    fn label_is_written_again_when_a_progress_bar_overwrites_it() {
        let mut line = LastLine::default();
        let pieces = [(0, "10%\r"), (0, "20%\r"), (0, "\nhalf"), (1, "other\r\n")];
        let out = pieces.map(|(rank, text)| line.continue_with(Writer::Rank(rank), text.as_bytes(), true)).concat();
        assert_eq!(str::from_utf8(&out).unwrap(), "[0] 10%\r[0] 20%\r\n[0] half\n[1] other\r\n");
    }
}
