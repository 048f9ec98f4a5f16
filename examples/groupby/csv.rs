//! Reads a rank's share of a CSV file as spreadsheets save it, or says what is wrong with it and where.

use std::path::Path;

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use indicatif::ProgressBar;
use tagwire::Group;
use tokio_uring::fs::File;

use crate::{
    Options, Result, agree,
    batches::Router,
    decimal,
    shares::{self, Chunks, Cut},
};

const MAX_RECORD_BYTES: usize = 16 << 20;

/// A streaming parser, and the record that it is filling.
struct Records {
    reader: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
    text_len: usize,
    fields: usize,
    complete: bool,
    /// Where the record starts.
    line: u64,
}

impl Records {
    fn new(delimiter: u8, line: u64) -> Records {
        let mut reader = ReaderBuilder::new().delimiter(delimiter).build();
        reader.set_line(line);
        Records { reader, text: vec![0; 1024], ends: vec![0; 64], text_len: 0, fields: 0, complete: true, line }
    }

    /// Consumes `input` up to the end of a record, and says whether there was one. Empty input ends the file.
    fn advance(&mut self, input: &mut &[u8]) -> Result<bool> {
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

    fn cell(&self, index: usize) -> Result<&str> {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        let cell = str::from_utf8(&self.text[start..self.ends[index]]);
        Ok(cell.map_err(|_| format!("line {}: the text is not UTF-8; save the file as CSV UTF-8", self.line))?.trim())
    }

    /// The number of cells up to the last one that holds anything.
    fn filled(&self) -> usize {
        (0..self.fields).rfind(|&index| !matches!(self.cell(index), Ok(""))).map_or(0, |last| last + 1)
    }
}

struct Header {
    delimiter: u8,
    names: Vec<String>,
    /// Where the records start, in bytes and lines.
    end: u64,
    next_line: u64,
}

impl Header {
    /// The first line that holds anything, cut at whichever delimiter finds the most columns in it.
    fn parse(start: &[u8]) -> Result<Header> {
        if start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff") || start.iter().take(64).any(|&b| b == 0) {
            return Err("the file is UTF-16, or no text at all; save it as CSV UTF-8".into());
        }
        let mut best: Option<Header> = None;
        for delimiter in *b",;\t|" {
            let mut records = Records::new(delimiter, 1);
            let mut rest = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
            while !rest.is_empty() && (records.advance(&mut rest)? || records.advance(&mut rest)?) {
                let names = (0..records.filled()).map(|index| records.cell(index).map(String::from));
                let names = names.collect::<Result<Vec<_>>>()?;
                // Excel's hint at the delimiter is no header either.
                if names.first().is_some_and(|name| name.starts_with("sep=")) || names.is_empty() {
                    continue;
                }
                if names.len() > best.as_ref().map_or(0, |best| best.names.len()) {
                    let end = (start.len() - rest.len()) as u64;
                    best = Some(Header { delimiter, names, end, next_line: records.reader.line() });
                }
                break;
            }
        }
        match best {
            None => Err("the file is empty; its first line must name the columns".into()),
            Some(Header { names, .. }) if names.len() < 2 => Err(format!(
                "the first line, {:?}, must name two or more columns, with commas, semicolons or tabs between them; \
                 remove any title above the header",
                names[0]
            )
            .into()),
            Some(header) => Ok(header),
        }
    }

    fn column(&self, wanted: Option<&str>, default: usize) -> Result<usize> {
        let Some(wanted) = wanted else { return Ok(default) };
        let mut found =
            (0..self.names.len()).filter(|&index| self.names[index].to_lowercase() == wanted.to_lowercase());
        match (found.next(), found.next()) {
            (Some(index), None) => Ok(index),
            (Some(_), Some(_)) => Err(format!("several columns are named {wanted:?}; rename one").into()),
            (None, _) => Err(format!("no column is named {wanted:?}; the first line names {:?}", self.names).into()),
        }
    }
}

/// The two columns that matter, and how to read them.
struct Columns {
    header: Header,
    key: usize,
    value: usize,
    decimal_comma: bool,
}

impl Columns {
    fn new(header: Header, options: &Options) -> Result<Columns> {
        let key = header.column(options.key.as_deref(), 0)?;
        let value = header.column(options.value.as_deref(), header.names.len() - 1)?;
        if options.value.is_none() && decimal::parse(&header.names[value], options.decimal_comma).is_ok() {
            let names = &header.names;
            return Err(format!("the first line, {names:?}, looks like data; add a header, or give --value").into());
        }
        Ok(Columns { header, key, value, decimal_comma: options.decimal_comma })
    }

    async fn route(&self, record: &Records, router: &mut Router) -> Result<()> {
        let (line, names) = (record.line, &self.header.names);
        match record.filled() {
            0 => return Ok(()),
            filled if filled > names.len() || record.fields < names.len() => {
                let (found, expected) = (record.fields, names.len());
                return Err(format!("line {line}: {found} cells, but the header names {expected}: {names:?}").into());
            }
            _ => {}
        }
        let value = match record.cell(self.value)? {
            "" => None,
            cell => Some(
                decimal::parse(cell, self.decimal_comma)
                    .map_err(|fault| format!("line {line}: {cell:?} in column {:?} {fault}", names[self.value]))?,
            ),
        };
        match record.cell(self.key)? {
            key if key.contains('\r') => router.push(&key.replace("\r\n", "\n").replace('\r', "\n"), value).await,
            key => router.push(key, value).await,
        }
    }
}

pub struct Share {
    file: File,
    columns: Columns,
    cut: Cut,
}

impl Share {
    pub async fn open(world: &Group, path: &Path, options: &Options) -> Result<Share> {
        let opened = async {
            let failed = |cause| format!("cannot open {}: {cause}", path.display());
            let metadata = std::fs::metadata(path).map_err(failed)?;
            if !metadata.is_file() {
                return Err(format!("{} is no regular file, so it cannot be read in shares", path.display()).into());
            }
            let file = File::open(path).await.map_err(failed)?;
            let header = Header::parse(Chunks::new(&file, 0..metadata.len()).next().await?)?;
            Ok((file, metadata.len(), Columns::new(header, options)?))
        };
        let (file, len, columns) = agree(world, opened.await).await?;
        let cut = shares::cut(world, &file, columns.header.end..len, columns.header.delimiter).await?;
        Ok(Share { file, columns, cut })
    }

    pub async fn read(self, router: &mut Router, progress: &ProgressBar) -> Result<()> {
        let Share { file, columns, cut } = self;
        progress.set_length(cut.bytes.end - cut.bytes.start);
        let mut records = Records::new(columns.header.delimiter, columns.header.next_line + cut.lines_before);
        let mut chunks = Chunks::new(&file, cut.bytes);
        while let mut chunk @ [_, ..] = chunks.next().await? {
            progress.inc(chunk.len() as u64);
            while !chunk.is_empty() {
                if records.advance(&mut chunk)? {
                    columns.route(&records, router).await?;
                }
            }
        }
        if cut.ends_in_quotes {
            return Err(format!("line {}: a quote is opened and never closed", records.line).into());
        }
        // The last line may lack its line break.
        if records.advance(&mut &[][..])? {
            columns.route(&records, router).await?;
        }
        Ok(())
    }
}
