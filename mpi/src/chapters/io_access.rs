//! I/O: reads and writes. Each is over when its call returns, and a collective one is each rank's own.

use std::sync::atomic::Ordering::Relaxed;

use crate::abi::Status;
use crate::datatype::Type;
use crate::edge::{Address, Buffer, ConstAddress, Count, Offset, StatusOut};
use crate::error::Result;
use crate::lock;
use crate::objects::file::Direction::{self, Read, Write};
use crate::objects::file::File;
use crate::objects::request::{Form, StatusForm};
use crate::operation::Operation;
use crate::progress::block_on;

/// Where in the view an access begins.
#[derive(Clone, Copy)]
enum Start {
    At(i64),
    Individual,
    Shared,
    /// At the shared file pointer, after the ranks before this one.
    Ordered,
}

fn access(file: &File, direction: Direction, start: Start, buffer: Buffer) -> Result<Status> {
    file.require_access(direction)?;
    let view = file.view();
    let etypes = view.etypes_in(&buffer)?;
    let offset = match start {
        Start::At(offset) => file.require_random_access().map(|()| offset)?,
        Start::Individual => file.require_random_access().map(|()| file.position.fetch_add(etypes, Relaxed))?,
        Start::Shared => file.advance_shared(etypes)?,
        Start::Ordered => {
            let (group, rank) = (file.comm.group()?, file.comm.rank);
            let (all, _) = block_on(group.all_gather_flat(vec![etypes]))?;
            let first = if rank == 0 { file.advance_shared(all.iter().sum())? } else { 0 };
            block_on(group.broadcast(0, vec![first]))?[0] + all[..rank].iter().sum::<i64>()
        }
    };
    file.access(direction, &view, offset, &buffer)
}

fn run(file: File, direction: Direction, start: Start, buffer: Buffer, form: Form) -> Result<()> {
    form.follow(Operation::Ended(Ok(access(&file, direction, start, buffer)?)))
}

fn begin(file: File, direction: Direction, start: Start, buffer: Buffer) -> Result<()> {
    let mut begun = lock(&file.begun);
    ensure!(begun.is_none(), ERR_IO, "another split collective on this file has begun and not ended");
    access(&file, direction, start, buffer).map(|status| *begun = Some(status))
}

fn end(file: File, status: StatusOut) -> Result<()> {
    status.report(lock(&file.begun).take().ok_or_else(|| error!(ERR_IO, "no split collective on this file has begun")))
}

pub fn file_read_at(
    fh: File,
    offset: Offset,
    buf: Address,
    count: Count,
    datatype: Type,
    form: StatusForm,
) -> Result<()> {
    run(fh, Read, Start::At(offset), Buffer::new(buf, count, datatype)?, form)
}

pub fn file_read_at_all(
    fh: File,
    offset: Offset,
    buf: Address,
    count: Count,
    datatype: Type,
    form: StatusForm,
) -> Result<()> {
    run(fh, Read, Start::At(offset), Buffer::new(buf, count, datatype)?, form)
}

pub fn file_read(fh: File, buf: Address, count: Count, datatype: Type, form: StatusForm) -> Result<()> {
    run(fh, Read, Start::Individual, Buffer::new(buf, count, datatype)?, form)
}

pub fn file_read_all(fh: File, buf: Address, count: Count, datatype: Type, form: StatusForm) -> Result<()> {
    run(fh, Read, Start::Individual, Buffer::new(buf, count, datatype)?, form)
}

pub fn file_read_shared(fh: File, buf: Address, count: Count, datatype: Type, form: StatusForm) -> Result<()> {
    run(fh, Read, Start::Shared, Buffer::new(buf, count, datatype)?, form)
}

pub fn file_read_ordered(fh: File, buf: Address, count: Count, datatype: Type, status: StatusOut) -> Result<()> {
    run(fh, Read, Start::Ordered, Buffer::new(buf, count, datatype)?, Form::Blocking(status))
}

pub fn file_read_at_all_begin(fh: File, offset: Offset, buf: Address, count: Count, datatype: Type) -> Result<()> {
    begin(fh, Read, Start::At(offset), Buffer::new(buf, count, datatype)?)
}

pub fn file_read_at_all_end(fh: File, _buf: Address, status: StatusOut) -> Result<()> {
    end(fh, status)
}

pub fn file_read_all_begin(fh: File, buf: Address, count: Count, datatype: Type) -> Result<()> {
    begin(fh, Read, Start::Individual, Buffer::new(buf, count, datatype)?)
}

pub fn file_read_all_end(fh: File, _buf: Address, status: StatusOut) -> Result<()> {
    end(fh, status)
}

pub fn file_read_ordered_begin(fh: File, buf: Address, count: Count, datatype: Type) -> Result<()> {
    begin(fh, Read, Start::Ordered, Buffer::new(buf, count, datatype)?)
}

pub fn file_read_ordered_end(fh: File, _buf: Address, status: StatusOut) -> Result<()> {
    end(fh, status)
}

pub fn file_write_at(
    fh: File,
    offset: Offset,
    buf: ConstAddress,
    count: Count,
    datatype: Type,
    form: StatusForm,
) -> Result<()> {
    run(fh, Write, Start::At(offset), Buffer::new(buf, count, datatype)?, form)
}

pub fn file_write_at_all(
    fh: File,
    offset: Offset,
    buf: ConstAddress,
    count: Count,
    datatype: Type,
    form: StatusForm,
) -> Result<()> {
    run(fh, Write, Start::At(offset), Buffer::new(buf, count, datatype)?, form)
}

pub fn file_write(fh: File, buf: ConstAddress, count: Count, datatype: Type, form: StatusForm) -> Result<()> {
    run(fh, Write, Start::Individual, Buffer::new(buf, count, datatype)?, form)
}

pub fn file_write_all(fh: File, buf: ConstAddress, count: Count, datatype: Type, form: StatusForm) -> Result<()> {
    run(fh, Write, Start::Individual, Buffer::new(buf, count, datatype)?, form)
}

pub fn file_write_shared(fh: File, buf: ConstAddress, count: Count, datatype: Type, form: StatusForm) -> Result<()> {
    run(fh, Write, Start::Shared, Buffer::new(buf, count, datatype)?, form)
}

pub fn file_write_ordered(fh: File, buf: ConstAddress, count: Count, datatype: Type, status: StatusOut) -> Result<()> {
    run(fh, Write, Start::Ordered, Buffer::new(buf, count, datatype)?, Form::Blocking(status))
}

pub fn file_write_at_all_begin(
    fh: File,
    offset: Offset,
    buf: ConstAddress,
    count: Count,
    datatype: Type,
) -> Result<()> {
    begin(fh, Write, Start::At(offset), Buffer::new(buf, count, datatype)?)
}

pub fn file_write_at_all_end(fh: File, _buf: ConstAddress, status: StatusOut) -> Result<()> {
    end(fh, status)
}

pub fn file_write_all_begin(fh: File, buf: ConstAddress, count: Count, datatype: Type) -> Result<()> {
    begin(fh, Write, Start::Individual, Buffer::new(buf, count, datatype)?)
}

pub fn file_write_all_end(fh: File, _buf: ConstAddress, status: StatusOut) -> Result<()> {
    end(fh, status)
}

pub fn file_write_ordered_begin(fh: File, buf: ConstAddress, count: Count, datatype: Type) -> Result<()> {
    begin(fh, Write, Start::Ordered, Buffer::new(buf, count, datatype)?)
}

pub fn file_write_ordered_end(fh: File, _buf: ConstAddress, status: StatusOut) -> Result<()> {
    end(fh, status)
}
