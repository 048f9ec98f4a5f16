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
    let is_total = |key: &str| ["total", "totals", "grand total", "sum"].contains(&key.to_lowercase().as_str());
    if let Some((key, _)) = lines.iter().find(|(key, _)| is_total(key)) {
        eprintln!(
            "groupby: warning: the key {key:?} may be a spreadsheet's row of totals; it is listed like any other"
        );
    }
    lines.iter().fold("key,count,sum,min,max\n".to_string(), |table, (_, line)| table + line)
}

fn quoted(cell: &str) -> String {
    if cell.contains([',', '"', '\r', '\n']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.to_string() }
}
