//! I/O: opening files, their views and their pointers. `io_access` has the reads and writes.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::length;
use crate::datatype::{Type, TypeHandle};
use crate::edge::{Extent, InOut, Offset, Out, OutText, system};
use crate::error::{Error, Result};
use crate::objects::comm::CommHandle;
use crate::objects::errhandler::{Reporter, Subject};
use crate::objects::file::{
    DEFAULT_HANDLER, Direction, File, FileHandle, OpenFile, View, agree, at_rank_0, require_same,
};
use crate::objects::group::GroupHandle;
use crate::objects::handle::Handle;
use crate::objects::info::{Hints, InfoHandle};
use crate::progress::block_on;
use crate::{abi, lock};

/// Programs written for MPICH may name the kind of file system before the path.
fn without_prefix(name: PathBuf) -> PathBuf {
    let parts = name.to_str().and_then(|name| name.split_once(':'));
    parts.filter(|it| ["ufs", "nfs", "lustre", "gpfs"].contains(&it.0)).map_or(name.clone(), |it| it.1.into())
}

fn remove(path: &PathBuf) -> Result<()> {
    std::fs::remove_file(path).map_err(|cause| Error::io(format!("cannot delete {path:?}"), cause))
}

pub fn file_open(comm: CommHandle, filename: PathBuf, amode: i32, info: InfoHandle, fh: Out<FileHandle>) -> Result<()> {
    let open = || {
        let comm = comm.get()?;
        fh.set(FileHandle(0)).and(comm.require_intra()).and(info.check())?;
        fh.set(FileHandle::from_int(Handle::register(OpenFile::open(&comm, without_prefix(filename), amode)?)?.0))
    };
    open().map_err(|error| {
        error.reported_by(Some(Reporter { handler: DEFAULT_HANDLER.get(), subject: Subject::File(0) }))
    })
}

pub fn file_close(fh: InOut<FileHandle>) -> Result<()> {
    let file = fh.get().get()?;
    let reporter = Reporter { handler: file.errhandler.get(), subject: Subject::File(fh.get().0) };
    let close = || {
        fh.get().to_int().free().and(fh.set(FileHandle(0)))?;
        block_on(file.window.close())?;
        if file.mode & abi::MODE_DELETE_ON_CLOSE != 0 {
            at_rank_0(&file.comm, || remove(&file.path))?;
        }
        Ok(())
    };
    close().map_err(|error: Error| error.reported_by(Some(reporter)))
}

pub fn file_delete(filename: PathBuf, info: InfoHandle) -> Result<()> {
    info.check().and_then(|()| remove(&without_prefix(filename)))
}

fn resize(file: &File, size: i64, how: impl FnOnce() -> std::io::Result<()>) -> Result<()> {
    length("size", size).and(file.require_random_access()).and(file.require_access(Direction::Write))?;
    require_same(&file.comm, "the size", size)?;
    at_rank_0(&file.comm, || how().map_err(|cause| file.failure("resize", cause))).map(drop)
}

pub fn file_set_size(fh: File, size: Offset) -> Result<()> {
    resize(&fh, size, || fh.file.set_len(size as u64))
}

pub fn file_preallocate(fh: File, size: Offset) -> Result<()> {
    resize(&fh, size, || system::preallocate(&fh.file, size))
}

pub fn file_get_size(fh: File, size: Out<Offset>) -> Result<()> {
    size.set(fh.len()?)
}

pub fn file_get_group(fh: File, group: Out<GroupHandle>) -> Result<()> {
    group.set(fh.comm.local.clone().publish()?)
}

pub fn file_get_amode(fh: File, amode: Out<i32>) -> Result<()> {
    amode.set(fh.mode)
}

pub fn file_set_info(_fh: File, info: InfoHandle) -> Result<()> {
    info.check()
}

pub fn file_get_info(fh: File, info_used: Out<InfoHandle>) -> Result<()> {
    let name = Some(fh.path.to_string_lossy()).filter(|name| name.len() <= abi::MAX_INFO_VAL as usize);
    info_used
        .set(Handle::register(Hints(Mutex::new(Vec::from_iter(name.map(|name| ("filename".into(), name.into()))))))?)
}

fn checked_view(file: &File, disp: i64, etype: Type, filetype: Type, representation: String) -> Result<View> {
    let is_supported = ["native", "internal"].iter().any(|name| representation.eq_ignore_ascii_case(name));
    ensure!(
        is_supported,
        ERR_UNSUPPORTED_DATAREP,
        "tagwire does not implement the data representation {representation:?}"
    );
    ensure!(
        etype.is_committed() && filetype.is_committed(),
        ERR_TYPE,
        "a datatype is not committed; call MPI_Type_commit"
    );
    let (unit, tile) = (etype.shape.size(), &filetype.shape);
    ensure!(unit > 0 && tile.size().is_multiple_of(unit), ERR_TYPE, "the filetype is not made of whole etypes");
    let goes_forward = tile.size() == 0 || (tile.true_bounds().start >= 0 && tile.extent() > 0);
    ensure!(goes_forward, ERR_TYPE, "the filetype has a negative displacement, or no extent");
    let displacement = if disp == abi::DISPLACEMENT_CURRENT.into() && file.mode & abi::MODE_SEQUENTIAL != 0 {
        file.view().byte_offset(file.advance_shared(0)?)?
    } else {
        length("disp", disp)? as i64
    };
    Ok(View { displacement, etype, filetype, representation })
}

pub fn file_set_view(
    fh: File,
    disp: Offset,
    etype: Type,
    filetype: Type,
    datarep: String,
    info: InfoHandle,
) -> Result<()> {
    // Every rank must have moved the shared file pointer before any reads it.
    agree(&fh.comm, info.check())?;
    *lock(&fh.view) = agree(&fh.comm, checked_view(&fh, disp, etype, filetype, datarep))?;
    fh.position.store(0, Relaxed);
    fh.set_shared_position(|| Ok(0))
}

pub fn file_get_view(
    fh: File,
    disp: Out<Offset>,
    etype: Out<TypeHandle>,
    filetype: Out<TypeHandle>,
    datarep: OutText,
) -> Result<()> {
    let view = fh.view();
    datarep.set(&view.representation, abi::MAX_DATAREP_STRING)?;
    disp.set(view.displacement).and(etype.set(view.etype.give_out()?)).and(filetype.set(view.filetype.give_out()?))
}

fn sought(file: &File, offset: i64, whence: i32, current: impl FnOnce() -> Result<i64>) -> Result<i64> {
    file.require_random_access()?;
    let base = match whence {
        abi::SEEK_SET => 0,
        abi::SEEK_CUR => current()?,
        abi::SEEK_END => file.view().end(file.len()?)?,
        _ => return Err(error!(ERR_ARG, "whence is {whence}, not MPI_SEEK_SET, _CUR or _END")),
    };
    Ok(length("the new position", base.saturating_add(offset))? as i64)
}

pub fn file_seek(fh: File, offset: Offset, whence: i32) -> Result<()> {
    sought(&fh, offset, whence, || Ok(fh.position.load(Relaxed))).map(|position| fh.position.store(position, Relaxed))
}

pub fn file_seek_shared(fh: File, offset: Offset, whence: i32) -> Result<()> {
    fh.set_shared_position(|| sought(&fh, offset, whence, || fh.advance_shared(0)))
}

pub fn file_get_position(fh: File, offset: Out<Offset>) -> Result<()> {
    fh.require_random_access().and_then(|()| offset.set(fh.position.load(Relaxed)))
}

pub fn file_get_position_shared(fh: File, offset: Out<Offset>) -> Result<()> {
    offset.set(fh.advance_shared(0)?)
}

pub fn file_get_byte_offset(fh: File, offset: Offset, disp: Out<Offset>) -> Result<()> {
    disp.set(fh.view().byte_offset(offset)?)
}

pub fn file_get_type_extent(_fh: File, datatype: Type, extent: Out<Extent>) -> Result<()> {
    extent.set(datatype.shape.extent())
}

pub fn file_set_atomicity(fh: File, flag: bool) -> Result<()> {
    require_same(&fh.comm, "the flag", flag.into()).map(|()| fh.is_atomic.store(flag, Relaxed))
}

pub fn file_get_atomicity(fh: File, flag: Out<bool>) -> Result<()> {
    flag.set(fh.is_atomic.load(Relaxed))
}

pub fn file_sync(fh: File) -> Result<()> {
    agree(&fh.comm, fh.file.sync_all().map_err(|cause| fh.failure("sync", cause)))
}
