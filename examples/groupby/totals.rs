//! The figures for each key.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{
    ArrayRef, RecordBatch, StringArray, UInt64Array,
    cast::AsArray,
    types::{Decimal128Type, UInt64Type},
};

use crate::{Result, batches::decimals, decimal};

#[derive(Default)]
struct Figures {
    count: u64,
    sum: i128,
    min: Option<i128>,
    max: Option<i128>,
}

#[derive(Default)]
pub struct Totals(HashMap<String, Figures>);

impl Totals {
    pub fn add(&mut self, rows: &RecordBatch) {
        let (keys, values) = (rows.column(0).as_string::<i32>(), rows.column(1).as_primitive::<Decimal128Type>());
        for (key, value) in keys.iter().flatten().zip(values) {
            let figures = match self.0.get_mut(key) {
                Some(figures) => figures,
                None => self.0.entry(key.to_string()).or_default(),
            };
            if let Some(value) = value {
                figures.count += 1;
                figures.sum += value;
                figures.min = Some(figures.min.map_or(value, |min| min.min(value)));
                figures.max = figures.max.max(Some(value));
            }
        }
    }

    pub fn to_batch(&self) -> Result<RecordBatch> {
        let column = |pick: fn(&Figures) -> Option<i128>| decimals(self.0.values().map(pick).collect());
        Ok(RecordBatch::try_from_iter([
            ("key", Arc::new(StringArray::from_iter_values(self.0.keys())) as ArrayRef),
            ("count", Arc::new(UInt64Array::from_iter_values(self.0.values().map(|figures| figures.count)))),
            ("sum", column(|figures| Some(figures.sum))?),
            ("min", column(|figures| figures.min)?),
            ("max", column(|figures| figures.max)?),
        ])?)
    }
}

/// All ranks' totals as one table, sorted by key.
pub fn to_csv(totals: &[RecordBatch]) -> String {
    let mut lines = Vec::new();
    for batch in totals {
        let counts = batch.column(1).as_primitive::<UInt64Type>();
        let mut figures = [2, 3, 4].map(|column| batch.column(column).as_primitive::<Decimal128Type>().iter());
        for (key, count) in batch.column(0).as_string::<i32>().iter().flatten().zip(counts.values()) {
            let cells =
                figures.each_mut().map(|column| column.next().flatten().map(decimal::format).unwrap_or_default());
            lines.push((key, format!("{},{count},{}\n", quoted(key), cells.join(","))));
        }
    }
    lines.sort();
    for (key, _) in lines.iter().filter(|(key, _)| may_be_totals(key)) {
        let key = if key.is_empty() { "the empty key".into() } else { format!("the key {key:?}") };
        eprintln!("groupby: warning: {key} may be a spreadsheet's row of totals; it is listed like any other");
    }
    let mut spellings = HashMap::new();
    let mut twins = lines.iter().filter_map(|&(key, _)| {
        spellings.insert(key.trim_end_matches('.').to_lowercase(), key).map(|other| (other, key))
    });
    if let Some((one, other)) = twins.next() {
        eprintln!("groupby: warning: {one:?} and {other:?} are spelt almost alike; they are listed as two keys");
    }
    lines.iter().fold("key,count,sum,min,max\n".to_string(), |table, (_, line)| table + line)
}

/// Spreadsheets leave the key of such a row empty, or write one of these words.
fn may_be_totals(key: &str) -> bool {
    const WORDS: [&str; 8] = ["", "total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt"];
    WORDS.iter().any(|word| word.eq_ignore_ascii_case(key.trim_end_matches([':', ' '])))
}

fn quoted(cell: &str) -> String {
    if cell.contains([',', '"', '\r', '\n']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.to_string() }
}
