//! Cuts a CSV file into one share for each rank, between records.
//!
//! A line break ends a record only outside quotes, and whether a byte lies within quotes depends on all before it. So
//! each rank works out what its bytes do to each of the parser's four states, and a scan composes those functions.

use std::ops::Range;

use tagwire::{Group, Op, Reduction};
use tokio_uring::{buf::BoundedBuf, fs::File};

use crate::{Result, agree};

const CHUNK_BYTES: usize = 1 << 20;

const FIELD_START: u8 = 0;
const UNQUOTED: u8 = 1;
const QUOTED: u8 = 2;
const AFTER_QUOTE: u8 = 3;

fn next_state(state: u8, byte: u8, delimiter: u8) -> u8 {
    match (state, byte) {
        (QUOTED, b'"') => AFTER_QUOTE,
        (QUOTED, _) | (FIELD_START | AFTER_QUOTE, b'"') => QUOTED,
        (_, b'\r' | b'\n') => FIELD_START,
        _ if byte == delimiter => FIELD_START,
        _ => UNQUOTED,
    }
}

/// A function from state to state, with two bits for each result.
fn tabulate(function: impl Fn(u8) -> u8) -> u8 {
    (0..4).map(|state| function(state) << (2 * state)).sum()
}

fn apply(function: u8, state: u8) -> u8 {
    function >> (2 * state) & 3
}

pub fn even_share(world: &Group, total: u64) -> Range<u64> {
    let edge = |rank: usize| (u128::from(total) * rank as u128 / world.size() as u128) as u64;
    edge(world.rank())..edge(world.rank() + 1)
}

/// Reads a stretch of a file, piece by piece.
pub struct Chunks<'a> {
    file: &'a File,
    pub rest: Range<u64>,
    buffer: Vec<u8>,
}

impl<'a> Chunks<'a> {
    pub fn new(file: &'a File, range: Range<u64>) -> Chunks<'a> {
        Chunks { file, rest: range, buffer: Vec::with_capacity(CHUNK_BYTES) }
    }

    /// Empty at the end.
    pub async fn next(&mut self) -> Result<&[u8]> {
        let len = (self.rest.end - self.rest.start).min(CHUNK_BYTES as u64) as usize;
        if len > 0 {
            let buffer = std::mem::take(&mut self.buffer).slice(..len);
            let (read, buffer) = self.file.read_exact_at(buffer, self.rest.start).await;
            self.buffer = buffer.into_inner();
            read.map_err(|cause| format!("cannot read the file at byte {}: {cause}", self.rest.start))?;
            self.rest.start += len as u64;
        }
        Ok(&self.buffer[..len])
    }
}

/// Whole records for one rank.
pub struct Cut {
    pub bytes: Range<u64>,
    /// The line breaks between the first record of all and this rank's first.
    pub lines_before: u64,
    /// Whether these bytes end the file, and do so within quotes.
    pub ends_in_quotes: bool,
}

/// Divides `records`, which starts at the start of a record, among the ranks.
pub async fn cut(world: &Group, file: &File, records: Range<u64>, delimiter: u8) -> Result<Cut> {
    let share = even_share(world, records.end - records.start);
    let share = records.start + share.start..records.start + share.end;
    let (effect, lines) = agree(world, survey(file, share.clone(), delimiter).await).await?;

    let compose = Reduction::ordered(1, |first: &mut [u8], then: &[u8]| {
        first[0] = tabulate(|state| apply(then[0], apply(first[0], state)));
    });
    let (effect_before, whole_effect, lines_before) = futures::try_join!(
        world.exclusive_scan(vec![effect], compose.clone()),
        world.all_reduce(vec![effect], compose),
        world.exclusive_scan(vec![lines], Op::Sum),
    )?;

    let first_record = match effect_before {
        Some(effect) => next_record(file, share.start..records.end, apply(effect[0], FIELD_START), delimiter).await,
        None => Ok((records.start, 0)),
    };
    let (start, lines_skipped) = agree(world, first_record).await?;
    let starts = world.all_gather(vec![start]).await?;
    let end = starts.get(world.rank() + 1).map_or(records.end, |start| bytemuck::pod_read_unaligned(start));
    Ok(Cut {
        bytes: start..end,
        lines_before: lines_before.map_or(0, |lines| lines[0]) + lines_skipped,
        ends_in_quotes: start < end && end == records.end && apply(whole_effect[0], FIELD_START) == QUOTED,
    })
}

/// What the bytes in `range` do to the parser's state, and how many line breaks they hold.
async fn survey(file: &File, range: Range<u64>, delimiter: u8) -> Result<(u8, u64)> {
    let extended = |effect: u8, byte: u8| tabulate(|state| next_state(apply(effect, state), byte, delimiter));
    let table: Vec<[u8; 256]> =
        (0..=255).map(|byte| std::array::from_fn(|effect| extended(effect as u8, byte))).collect();
    let (mut effect, mut lines) = (tabulate(|state| state), 0);
    let mut chunks = Chunks::new(file, range);
    while let chunk @ [_, ..] = chunks.next().await? {
        for &byte in chunk {
            effect = table[usize::from(byte)][usize::from(effect)];
            lines += u64::from(byte == b'\n');
        }
    }
    Ok((effect, lines))
}

/// Where the next record starts, for a parser that enters `range` in `state`, and the line breaks up to there.
async fn next_record(file: &File, range: Range<u64>, mut state: u8, delimiter: u8) -> Result<(u64, u64)> {
    let (mut position, mut lines) = (range.start, 0);
    let mut chunks = Chunks::new(file, range);
    while let chunk @ [_, ..] = chunks.next().await? {
        for &byte in chunk {
            position += 1;
            lines += u64::from(byte == b'\n');
            if state != QUOTED && matches!(byte, b'\r' | b'\n') {
                return Ok((position, lines));
            }
            state = next_state(state, byte, delimiter);
        }
    }
    Ok((position, lines))
}
