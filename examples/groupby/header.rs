//! Finds a CSV file's delimiter and header, which may have a title and notes above it.

use crate::{Options, Result, decimal, records::Records};

/// How many records at the file's start are looked at.
const SAMPLE_ROWS: usize = 30;

pub struct Header {
    pub delimiter: u8,
    pub names: Vec<String>,
    /// Where the records start, in bytes and lines.
    pub end: u64,
    pub next_line: u64,
    /// Its own line, if lines with text above it were skipped.
    pub below_title_at: Option<u64>,
}

/// A record near the file's start.
struct Row {
    /// Up to the last one that holds anything.
    cells: Vec<String>,
    /// The number of cells, with the empty ones at the end.
    fields: usize,
    line: u64,
    end: u64,
    next_line: u64,
}

impl Header {
    /// Tries each delimiter on the `start` of a file, and takes the one whose header fits the most rows.
    pub fn find(start: &[u8], options: &Options) -> Result<Header> {
        if start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff") || start.iter().take(64).any(|&b| b == 0) {
            return Err("the file is UTF-16, or no text at all; save it as CSV UTF-8".into());
        }
        let mut best = None;
        for delimiter in *b",;\t|" {
            let mut rows = first_rows(start, delimiter)?;
            let Some(index) = header_among(&rows, options) else { continue };
            let width = rows[index].cells.len();
            let fitting =
                rows[index + 1..].iter().filter(|row| (row.cells.len()..=row.fields).contains(&width)).count();
            let score = (width > 1, fitting, width);
            if best.as_ref().is_none_or(|(best_score, _)| score > *best_score) {
                let Row { cells: names, line, end, next_line, .. } = rows.swap_remove(index);
                let below_title_at = (index > 0).then_some(line);
                best = Some((score, Header { delimiter, names, end, next_line, below_title_at }));
            }
        }
        match best {
            None => Err("the file is empty; its first line must name the columns".into()),
            Some((_, Header { names, .. })) if names.len() < 2 => Err(format!(
                "found no header: {:?} and the lines below it do not name two or more columns, with commas, \
                 semicolons or tabs between them",
                names[0]
            )
            .into()),
            Some((_, header)) => Ok(header),
        }
    }

    pub fn column(&self, wanted: Option<&str>, default: usize) -> Result<usize> {
        let Some(wanted) = wanted else { return Ok(default) };
        let mut found =
            (0..self.names.len()).filter(|&index| self.names[index].to_lowercase() == wanted.to_lowercase());
        match (found.next(), found.next()) {
            (Some(index), None) => Ok(index),
            (Some(_), Some(_)) => Err(format!("several columns are named {wanted:?}; rename one").into()),
            (None, _) => Err(format!("no column is named {wanted:?}; the header names {:?}", self.names).into()),
        }
    }
}

/// The first records that hold anything.
fn first_rows(start: &[u8], delimiter: u8) -> Result<Vec<Row>> {
    let (mut records, mut rows) = (Records::new(delimiter, 1), Vec::new());
    let mut rest = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
    while rows.len() < SAMPLE_ROWS && !rest.is_empty() && (records.advance(&mut rest)? || records.advance(&mut rest)?) {
        let cell = |index| String::from_utf8_lossy(records.bytes(index)).trim().to_owned();
        let cells: Vec<_> = (0..records.filled()).map(cell).collect();
        // Excel's hint at the delimiter is no header either.
        if cells.first().is_some_and(|first| !first.starts_with("sep=")) {
            let (end, next_line) = ((start.len() - rest.len()) as u64, records.reader.line());
            rows.push(Row { cells, fields: records.fields, line: records.line, end, next_line });
        }
    }
    Ok(rows)
}

/// The header is the first row, unless a later one is wider than all above it and holds names rather than numbers.
/// Rows that have the columns which the options name come before all others.
fn header_among(rows: &[Row], options: &Options) -> Option<usize> {
    let wanted: Vec<_> = options.key.iter().chain(&options.value).map(|name| name.to_lowercase()).collect();
    let has_wanted = |row: &Row| {
        !wanted.is_empty() && wanted.iter().all(|name| row.cells.iter().any(|cell| cell.to_lowercase() == *name))
    };
    let has_number =
        |row: &Row| row.cells.iter().any(|cell| [false, true].iter().any(|&comma| decimal::parse(cell, comma).is_ok()));
    let is_widest_yet = |index: usize| rows[..index].iter().all(|above| above.cells.len() < rows[index].cells.len());
    let named = rows.iter().position(|row| row.cells.len() > 1 && has_wanted(row));
    named.or((0..rows.len()).rfind(|&index| index == 0 || (is_widest_yet(index) && !has_number(&rows[index]))))
}
