//! All-gather and all-to-all of records that lie in one vector. They travel as parts, and are joined at the end.

use bytemuck::Pod;

use super::call::{Call, Member};
use super::execution::malformed;
use super::signature::Kind;
use crate::memory::record_bytes;
use crate::{Error, ErrorKind, Payload, Result};

impl Member {
    pub fn all_gather_flat<T: Pod>(&self, part: Vec<T>) -> Call {
        let call = self.all_gather(Kind::AllGather, part.into());
        Call { signature: call.signature.moving::<T>(), ..call }
    }

    pub fn all_to_all_flat<T: Pod>(&self, data: Vec<T>, counts: &[usize]) -> Result<Call> {
        let (size, total) = (self.size(), counts.iter().map(|&count| count as u128).sum::<u128>());
        if counts.len() != size {
            let why = format!("{} counts were given, but each of the {size} ranks needs one", counts.len());
            return Err(self.invalid(Kind::AllToAll, why));
        } else if total != data.len() as u128 {
            let why = format!("the counts add up to {total}, but the data has {} records", data.len());
            return Err(self.invalid(Kind::AllToAll, why));
        }
        let mut rest = Payload::from(data).into_bytes();
        let call = self.all_to_all(counts.iter().map(|count| rest.split_to(count * size_of::<T>())).collect())?;
        Ok(Call { signature: call.signature.moving::<T>(), ..call })
    }
}

impl Call {
    /// What each rank sent to `rank`, joined in rank order, and how many records came from each.
    pub fn into_flat<T: Pod>(self, rank: usize) -> Result<(Vec<T>, Vec<usize>)> {
        let (parts, mut counts, mut total) = (self.into_parts(rank), Vec::new(), 0);
        let mut placed = Vec::with_capacity(parts.len());
        for (from, part) in parts.into_iter().enumerate() {
            if !part.len().is_multiple_of(record_bytes::<T>()) {
                return Err(malformed(from));
            }
            counts.push(part.len() / size_of::<T>());
            placed.push((total * size_of::<T>(), part));
            total += counts[from];
        }
        let mut all: Vec<T> = bytemuck::try_zeroed_vec(total).map_err(|()| {
            let text = format!("rank {rank} has no memory for a collective's result of {total} records");
            Error::new(ErrorKind::TooLarge, text).with_rank(rank)
        })?;
        // Each part is freed as soon as it is copied. This rank's own goes first, since it keeps all of the input alive.
        placed.swap(0, rank);
        for (offset, part) in placed {
            bytemuck::cast_slice_mut(&mut all)[offset..][..part.len()].copy_from_slice(&part);
        }
        Ok((all, counts))
    }
}
