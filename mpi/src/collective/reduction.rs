//! Reductions and scans.

use std::ops::Range;

use tagwire::internals::{BuiltIn, Loans, ReductionKind};
use tagwire::{Bytes, Payload};

use super::{Role, then};
use crate::edge::{Buffer, InPlace, Memory};
use crate::error::Result;
use crate::objects::comm::Comm;
use crate::objects::op::{Method, Reducer};
use crate::operation::Operation;

/// The widest record that tagwire's reductions by a function take.
const MOST_RECORD_BYTES: usize = (1 << 20) - 1;

#[derive(Clone, Copy)]
pub enum Kind {
    ToRoot(Role),
    ToAll,
    /// Each rank gets an equal share.
    Scatter,
    Scan,
    ExclusiveScan,
}

/// One rank's checked arguments.
pub struct Reduction {
    pub kind: Kind,
    pub reducer: Reducer,
    /// `None` only on the root's side of an intercommunicator.
    pub input: Option<Buffer>,
    pub output: Option<Output>,
}

/// Where this rank's part of the result goes.
#[derive(Clone)]
pub struct Output {
    pub buffer: Buffer,
    /// How many packed bytes of the result come before that part.
    pub start: usize,
}

impl Output {
    fn take_from(&self, result: &[u8]) {
        self.buffer.unpack(&result[self.start..]);
    }
}

impl Reduction {
    #[inline(always)]
    pub fn start(&self, comm: &Comm) -> Result<Operation> {
        match (&self.input, &self.reducer.method) {
            (Some(input), &Method::BuiltIn(how)) if comm.remote.is_none() => self.start_built_in(comm, input, how),
            (Some(input), _) if comm.remote.is_none() && self.reducer.record_bytes <= MOST_RECORD_BYTES => {
                self.start_function(comm, input)
            }
            _ => self.start_gathering(comm),
        }
    }

    /// It works in the program's receive buffer, if that is one run with room for the whole vector.
    #[inline(always)]
    fn start_built_in(&self, comm: &Comm, input: &Buffer, how: BuiltIn) -> Result<Operation> {
        let kind = match self.kind {
            Kind::ToRoot(role) => ReductionKind::Reduce(role.root(comm)),
            Kind::ToAll => ReductionKind::AllReduce,
            Kind::Scatter => ReductionKind::ReduceScatter,
            Kind::Scan => ReductionKind::Scan,
            Kind::ExclusiveScan => ReductionKind::ExclusiveScan,
        };
        let whole = self.output.as_ref().map(|output| &output.buffer).filter(|buffer| buffer.len() == input.len());
        let (memory, output) = match whole {
            Some(buffer) if let Some(mut memory) = buffer.contiguous() => {
                if buffer.base() != input.base() {
                    input.pack(memory.bytes_mut());
                }
                (memory, None)
            }
            _ => (input.packed()?.into(), self.output.clone().map(Box::new)),
        };
        let finish = move |(), mut memory: Memory| {
            output.iter().for_each(|output| output.take_from(memory.bytes()));
            Ok(())
        };
        Ok(Operation::Collective(comm.clone(), Box::new((InPlace::reduce(comm.group()?, kind, memory, how), finish))))
    }

    fn start_function(&self, comm: &Comm, input: &Buffer) -> Result<Operation> {
        let (group, vector, reducer, loans) = (comm.group()?, input.packed()?, self.reducer.clone(), Loans::default());
        let (record_bytes, commutes) = (reducer.record_bytes, reducer.commutes);
        // A panic is how such a function fails its collective, on every rank.
        let function = move |first: &mut [u8], then: &[u8]| {
            reducer.apply(first, then).unwrap_or_else(|error| panic!("{}", error.text()));
        };
        let how = match commutes {
            true => tagwire::Reduction::commutative(record_bytes, function),
            false => tagwire::Reduction::ordered(record_bytes, function),
        };
        let mut output = self.output.clone();
        if let (Kind::Scatter, Some(output)) = (self.kind, &mut output) {
            output.start = 0;
        }
        let finish = move |result: Option<Vec<u8>>| {
            output.zip(result).into_iter().for_each(|(output, result)| output.take_from(&result));
            Ok(())
        };
        Ok(match self.kind {
            Kind::ToRoot(role) => then(comm, group.reduce(role.root(comm), vector, how), loans, finish),
            Kind::ExclusiveScan => then(comm, group.exclusive_scan(vector, how), loans, finish),
            Kind::ToAll => then(comm, group.all_reduce(vector, how), loans, |result| finish(Some(result))),
            Kind::Scatter => then(comm, group.reduce_scatter(vector, how), loans, |result| finish(Some(result))),
            Kind::Scan => then(comm, group.scan(vector, how), loans, |result| finish(Some(result))),
        })
    }

    /// Where tagwire has no such reduction: a rank that gets a result is sent all its operands, and combines them
    /// itself.
    fn start_gathering(&self, comm: &Comm) -> Result<Operation> {
        let group = comm.group()?;
        let own = Payload::from(self.input.as_ref().map_or(Ok(Vec::new()), Buffer::packed)?);
        let future = if let Kind::ToRoot(role) = self.kind {
            let mut parts: Vec<_> = (0..group.size()).map(|_| Payload::default()).collect();
            role.partner(comm).into_iter().zip([own]).for_each(|(root, own)| parts[root] = own);
            group.all_to_all(parts)
        } else {
            group.all_gather(own)
        };
        let operands: Range<usize> = match self.kind {
            Kind::Scan => 0..comm.rank + 1,
            Kind::ExclusiveScan => 0..comm.rank,
            _ => comm.peers(),
        };
        let (output, reducer) = (self.output.clone(), self.reducer.clone());
        let len = self.input.as_ref().or(output.as_ref().map(|output| &output.buffer)).map_or(0, Buffer::len);
        Ok(then(comm, future, Loans::default(), move |parts: Vec<Bytes>| {
            let Some(output) = output else { return Ok(()) };
            if let Some((rank, part)) = parts[operands.clone()].iter().enumerate().find(|part| part.1.len() != len) {
                return Err(error!(
                    ERR_NOT_SAME,
                    "rank {rank} has given {} bytes, but this rank expects {len}",
                    part.len()
                ));
            }
            let mut operands = parts[operands].iter().map(|part| &part[output.start..][..output.buffer.len()]);
            let mut result = operands.next().unwrap_or_default().to_vec();
            operands.try_for_each(|operand| reducer.apply(&mut result, operand))?;
            output.buffer.unpack(&result);
            Ok(())
        }))
    }
}
