//! Reads a rank's share of a CSV file as spreadsheets save it, or says what is wrong with it and where.

use std::path::Path;

use indicatif::ProgressBar;
use tagwire::Group;
use tokio_uring::fs::File;

use crate::{
    Options, Result, agree,
    batches::Router,
    decimal,
    header::Header,
    records::Records,
    shares::{self, Chunks, Cut},
};

/// The values that lost digits beyond the sixth decimal place.
#[derive(Default)]
pub struct Rounded {
    pub count: u64,
    pub first_line: Option<u64>,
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

    async fn route(&self, record: &Records, router: &mut Router, rounded: &mut Rounded) -> Result<()> {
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
            cell if decimal::is_missing(cell) => None,
            cell => Some(
                decimal::parse(cell, self.decimal_comma)
                    .map_err(|fault| format!("line {line}: {cell:?} in column {:?} {fault}", names[self.value]))?,
            ),
        };
        if value.as_ref().is_some_and(|number| number.is_rounded) {
            rounded.count += 1;
            rounded.first_line.get_or_insert(line);
        }
        let value = value.map(|number| number.millionths);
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
            let header = Header::find(Chunks::new(&file, 0..metadata.len()).next().await?, options)?;
            if let (0, Some(line)) = (world.rank(), header.below_title_at) {
                eprintln!("groupby: line {line} is taken as the header, and what is above it is skipped");
            }
            Ok((file, metadata.len(), Columns::new(header, options)?))
        };
        let (file, len, columns) = agree(world, opened.await).await?;
        let cut = shares::cut(world, &file, columns.header.end..len, columns.header.delimiter).await?;
        Ok(Share { file, columns, cut })
    }

    pub async fn read(self, router: &mut Router, progress: &ProgressBar) -> Result<Rounded> {
        let Share { file, columns, cut } = self;
        progress.set_length(cut.bytes.end - cut.bytes.start);
        let mut records = Records::new(columns.header.delimiter, columns.header.next_line + cut.lines_before);
        let mut rounded = Rounded::default();
        let mut chunks = Chunks::new(&file, cut.bytes);
        while let mut chunk @ [_, ..] = chunks.next().await? {
            progress.inc(chunk.len() as u64);
            while !chunk.is_empty() {
                if records.advance(&mut chunk)? {
                    columns.route(&records, router, &mut rounded).await?;
                }
            }
        }
        if cut.ends_in_quotes {
            return Err(format!("line {}: a quote is opened and never closed", records.line).into());
        }
        // The last line may lack its line break.
        if records.advance(&mut &[][..])? {
            columns.route(&records, router, &mut rounded).await?;
        }
        Ok(rounded)
    }
}
