//! Parses CSV records from a stream of bytes.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};

use crate::Result;

const MAX_RECORD_BYTES: usize = 16 << 20;

/// A streaming parser, and the record that it is filling.
pub struct Records {
    pub reader: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    text_len: usize,
    pub fields: usize,
    complete: bool,
    /// Where the record starts.
    pub line: u64,
}

impl Records {
    pub fn new(delimiter: u8, line: u64) -> Records {
        let mut reader = ReaderBuilder::new().delimiter(delimiter).build();
        reader.set_line(line);
        Records { reader, text: vec![0; 1024], ends: vec![0; 64], text_len: 0, fields: 0, complete: true, line }
    }

    /// Consumes `input` up to the end of a record, and says whether there was one. Empty input ends the file.
    pub fn advance(&mut self, input: &mut &[u8]) -> Result<bool> {
        if self.complete && !input.is_empty() {
            // Line breaks between records are skipped here, so that `line` is the record's own.
            let breaks = input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
            let lines = input[..breaks].iter().filter(|&&byte| byte == b'\n').count();
            self.reader.set_line(self.reader.line() + lines as u64);
            *input = &input[breaks..];
            if input.is_empty() {
                return Ok(false);
            }
            (self.text_len, self.fields, self.complete, self.line) = (0, 0, false, self.reader.line());
        }
        while !self.complete {
            let (result, read, written, ended) =
                self.reader.read_record(input, &mut self.text[self.text_len..], &mut self.ends[self.fields..]);
            *input = &input[read..];
            self.text_len += written;
            self.fields += ended;
            match result {
                ReadRecordResult::InputEmpty | ReadRecordResult::End => break,
                ReadRecordResult::Record => {
                    self.complete = true;
                    return Ok(true);
                }
                _ if self.text_len + self.fields >= MAX_RECORD_BYTES => {
                    return Err(format!("line {}: a record of over 16 MiB; is a quote left open?", self.line).into());
                }
                ReadRecordResult::OutputFull => self.text.resize(2 * self.text.len(), 0),
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * self.ends.len(), 0),
            }
        }
        Ok(false)
    }

    pub fn bytes(&self, index: usize) -> &[u8] {
        &self.text[index.checked_sub(1).map_or(0, |previous| self.ends[previous])..self.ends[index]]
    }

    pub fn cell(&self, index: usize) -> Result<&str> {
        let cell = str::from_utf8(self.bytes(index));
        Ok(cell.map_err(|_| format!("line {}: the text is not UTF-8; save the file as CSV UTF-8", self.line))?.trim())
    }

    /// The number of cells up to the last one that holds anything.
    pub fn filled(&self) -> usize {
        (0..self.fields).rfind(|&index| !matches!(self.cell(index), Ok(""))).map_or(0, |last| last + 1)
    }
}
