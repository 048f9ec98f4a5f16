//! Rows on their way to the ranks that own their keys, as Arrow batches.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use arrow_array::{
    ArrayRef, Decimal128Array, RecordBatch,
    builder::{ArrayBuilder, Decimal128Builder, StringBuilder},
};
use arrow_ipc::{reader::StreamDecoder, writer::StreamWriter};
use bytes::Bytes;
use tagwire::ShuffleSender;

use crate::{Result, decimal};

const BATCH_BYTES: usize = 128 << 10;

/// Collects a batch for each rank, and sends it when it is full.
pub struct Router {
    sender: ShuffleSender,
    pending: Vec<(StringBuilder, Decimal128Builder)>,
}

impl Router {
    pub fn new(sender: ShuffleSender, ranks: usize) -> Router {
        Router { sender, pending: (0..ranks).map(|_| Default::default()).collect() }
    }

    pub async fn push(&mut self, key: &str, value: Option<i128>) -> Result<()> {
        // Unlike a map's own hasher, this one gives the same number in every process.
        let owner = BuildHasherDefault::<DefaultHasher>::new().hash_one(key) as usize % self.pending.len();
        let (keys, values) = &mut self.pending[owner];
        keys.append_value(key);
        values.append_option(value);
        if keys.values_slice().len() + size_of_val(values.values_slice()) >= BATCH_BYTES {
            self.flush(owner).await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<()> {
        for owner in 0..self.pending.len() {
            self.flush(owner).await?;
        }
        Ok(self.sender.finish().await?)
    }

    async fn flush(&mut self, owner: usize) -> Result<()> {
        let (keys, values) = &mut self.pending[owner];
        if keys.is_empty() {
            return Ok(());
        }
        let columns = [("key", Arc::new(keys.finish()) as ArrayRef), ("value", decimals(values.finish())?)];
        Ok(self.sender.send(owner, encode(&RecordBatch::try_from_iter(columns)?)?).await?)
    }
}

pub fn decimals(millionths: Decimal128Array) -> Result<ArrayRef> {
    Ok(Arc::new(millionths.with_precision_and_scale(38, decimal::PLACES)?))
}

pub fn encode(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(batch)?;
    Ok(writer.into_inner()?)
}

/// The batch's columns point into `message`, which is aligned as Arrow needs. Only a message under 1 KiB may not be,
/// and then Arrow copies it.
pub fn decode(message: Bytes) -> Result<RecordBatch> {
    StreamDecoder::new().decode(&mut message.into())?.ok_or_else(|| "a message held no Arrow batch".into())
}
