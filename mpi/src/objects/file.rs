//! Open files. Each rank reads and writes for itself, with one positioned call for each run of its view.

use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use tagwire::Window;

use super::comm::{Comm, Communicator};
use super::errhandler::Errhandler;
use super::handle::{Handle, Object, Ref, Table};
use crate::abi::{self, Status};
use crate::datatype::{Type, TypeHandle};
use crate::edge::Buffer;
use crate::edge::system::RangeLock;
use crate::error::{self, Error, Result};
use crate::lock;
use crate::progress::block_on;

pub type File = Ref<OpenFile>;

/// That of `MPI_FILE_NULL`, which new files inherit.
pub static DEFAULT_HANDLER: Errhandler = Errhandler::new(abi::ERRORS_RETURN);

/// In C it has the size of a pointer.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct FileHandle(pub usize);

impl FileHandle {
    pub fn from_int(handle: i32) -> FileHandle {
        FileHandle(handle.cast_unsigned() as usize)
    }

    pub fn to_int(self) -> Handle<OpenFile> {
        Handle::new(u32::try_from(self.0).unwrap_or(u32::MAX).cast_signed())
    }

    pub fn get(self) -> Result<File> {
        self.to_int().get()
    }
}

impl From<FileHandle> for usize {
    fn from(handle: FileHandle) -> usize {
        handle.0
    }
}

/// The bytes of a file that a rank sees. Offsets count its `etype`s.
#[derive(Clone)]
pub struct View {
    pub displacement: i64,
    pub etype: Type,
    pub filetype: Type,
    pub representation: String,
}

impl View {
    /// Visits where in the file each run lies, of `len` bytes from `offset` on.
    fn for_each_run(
        &self,
        offset: i64,
        len: usize,
        mut visit: impl FnMut(Range<u64>) -> ControlFlow<()>,
    ) -> Result<()> {
        let start = offset.checked_mul(self.etype.shape.size() as i64).and_then(|start| u64::try_from(start).ok());
        let start = start.ok_or_else(|| error!(ERR_ARG, "the offset {offset} is negative or too large"))?;
        self.filetype.shape.for_each_run(start..start + len as u64, |at, len| {
            let at = (self.displacement + at) as u64;
            visit(at..at + len)
        });
        Ok(())
    }

    /// From the first to the last byte of such an access. It is empty if the view is.
    fn span(&self, offset: i64, len: usize) -> Result<Range<u64>> {
        let mut span: Option<Range<u64>> = None;
        self.for_each_run(offset, len, |run| {
            span = Some(span.take().map_or(run.clone(), |span| span.start.min(run.start)..span.end.max(run.end)));
            ControlFlow::Continue(())
        })?;
        Ok(span.unwrap_or(self.displacement as u64..self.displacement as u64))
    }

    pub fn byte_offset(&self, offset: i64) -> Result<i64> {
        Ok(self.span(offset, 1)?.start as i64)
    }

    /// The first offset that lies beyond a file of `len` bytes.
    pub fn end(&self, len: i64) -> Result<i64> {
        if self.filetype.shape.size() == 0 {
            return Ok(0);
        }
        let mut range = 0..1;
        while self.byte_offset(range.end)? < len {
            range = range.end..range.end * 2;
        }
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end - 1);
            range = if self.byte_offset(middle)? < len { middle + 1..range.end } else { range.start..middle };
        }
        Ok(range.start)
    }

    /// How far an access with `buffer` moves a file pointer.
    pub fn etypes_in(&self, buffer: &Buffer) -> Result<i64> {
        let (len, unit) = (buffer.len() as u64, self.etype.shape.size());
        ensure!(len.is_multiple_of(unit), ERR_TYPE, "{len} bytes are no whole number of the view's {unit}-byte etypes");
        Ok((len / unit) as i64)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

pub struct OpenFile {
    pub file: fs::File,
    pub path: PathBuf,
    pub mode: i32,
    /// The library's own copy of the program's.
    pub comm: Comm,
    pub errhandler: Errhandler,
    pub view: Mutex<View>,
    /// The individual file pointer.
    pub position: AtomicI64,
    /// The shared file pointer is rank 0's part of it.
    pub window: Window,
    pub is_atomic: AtomicBool,
    /// The result of a split collective that has begun.
    pub begun: Mutex<Option<Status>>,
}

impl Object for OpenFile {
    const NULL: i32 = 0;

    fn table() -> &'static Table<Arc<OpenFile>> {
        static TABLE: Table<Arc<OpenFile>> = Table::new(abi::prefix::FILE, "file", abi::ERR_FILE);
        &TABLE
    }
}

/// Rank 0 runs `action` once all ranks have come here, and all learn whether it failed.
pub fn at_rank_0<T>(comm: &Communicator, action: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    block_on(comm.group()?.barrier())?;
    agree(comm, (comm.rank == 0).then(action).transpose())
}

/// Fails on every rank if `result` is an error on any.
pub fn agree<T>(comm: &Communicator, result: Result<T>) -> Result<T> {
    let class = result.as_ref().map_or_else(Error::class, |_| abi::SUCCESS);
    let (classes, _) = block_on(comm.group()?.all_gather_flat(vec![class]))?;
    match classes.iter().position(|&class| class != abi::SUCCESS).filter(|_| result.is_ok()) {
        Some(rank) => Err(Error::new(classes[rank], format!("on rank {rank}: {}", error::class_text(classes[rank])))),
        None => result,
    }
}

/// Fails on every rank unless all give the same `value`.
pub fn require_same(comm: &Communicator, what: &str, value: i64) -> Result<()> {
    let (values, _) = block_on(comm.group()?.all_gather_flat(vec![value]))?;
    let Some(rank) = values.iter().position(|&other| other != values[0]) else { return Ok(()) };
    Err(error!(ERR_NOT_SAME, "{what} is {} on rank 0 but {} on rank {rank}", values[0], values[rank]))
}

fn check_mode(mode: i32) -> Result<()> {
    let has = |bits: i32| mode & bits != 0;
    let access = mode & (abi::MODE_RDONLY | abi::MODE_WRONLY | abi::MODE_RDWR);
    ensure!(access.count_ones() == 1, ERR_AMODE, "the mode needs one of MPI_MODE_RDONLY, _WRONLY and _RDWR");
    ensure!(
        !has(abi::MODE_RDONLY) || !has(abi::MODE_CREATE | abi::MODE_EXCL),
        ERR_AMODE,
        "a read-only file cannot be created"
    );
    ensure!(
        !has(abi::MODE_RDWR) || !has(abi::MODE_SEQUENTIAL),
        ERR_AMODE,
        "a sequential file is either read or written"
    );
    Ok(())
}

impl OpenFile {
    /// This is collective.
    pub fn open(comm: &Communicator, path: PathBuf, mode: i32) -> Result<OpenFile> {
        let (comm, has) = (comm.private_copy()?, |bit: i32| mode & bit != 0);
        require_same(&comm, "the mode", mode.into())?;
        check_mode(mode)?;
        let open = |creates: bool| {
            let mut options = fs::OpenOptions::new();
            options.read(!has(abi::MODE_WRONLY)).write(!has(abi::MODE_RDONLY));
            let opened = options.create(creates).create_new(creates && has(abi::MODE_EXCL)).open(&path);
            opened.map_err(|cause| Error::io(format!("cannot open {path:?}"), cause))
        };
        // Only one rank may create it, or MPI_MODE_EXCL would fail the others.
        let first = at_rank_0(&comm, || open(has(abi::MODE_CREATE)))?;
        let file = agree(&comm, first.map_or_else(|| open(false), Ok))?;
        let bytes = TypeHandle::BYTE.get()?;
        let opened = OpenFile {
            window: block_on(comm.group()?.window(if comm.rank == 0 { size_of::<i64>() } else { 0 }))?,
            errhandler: Errhandler::new(DEFAULT_HANDLER.get()),
            view: Mutex::new(View {
                displacement: 0,
                etype: bytes.clone(),
                filetype: bytes,
                representation: "native".into(),
            }),
            position: AtomicI64::new(0),
            is_atomic: AtomicBool::new(false),
            begun: Mutex::new(None),
            file,
            path,
            mode,
            comm,
        };
        if has(abi::MODE_APPEND) {
            opened.position.store(opened.len()?, Relaxed);
            opened.set_shared_position(|| opened.len())?;
        }
        Ok(opened)
    }

    pub fn failure(&self, doing: &str, cause: io::Error) -> Error {
        Error::io(format!("cannot {doing} {:?}", self.path), cause)
    }

    pub fn len(&self) -> Result<i64> {
        Ok(self.file.metadata().map_err(|cause| self.failure("get the size of", cause))?.len() as i64)
    }

    pub fn view(&self) -> View {
        lock(&self.view).clone()
    }

    pub fn require_access(&self, direction: Direction) -> Result<()> {
        match direction {
            Direction::Read => {
                ensure!(self.mode & abi::MODE_WRONLY == 0, ERR_ACCESS, "the file is open only for writing")
            }
            Direction::Write => {
                ensure!(self.mode & abi::MODE_RDONLY == 0, ERR_READ_ONLY, "the file is open only for reading")
            }
        }
        Ok(())
    }

    pub fn require_random_access(&self) -> Result<()> {
        let is_sequential = self.mode & abi::MODE_SEQUENTIAL != 0;
        ensure!(!is_sequential, ERR_UNSUPPORTED_OPERATION, "a sequential file has only its shared file pointer");
        Ok(())
    }

    /// Moves the shared file pointer, and returns where it was.
    pub fn advance_shared(&self, etypes: i64) -> Result<i64> {
        Ok(block_on(self.window.fetch_add(0, 0, etypes as u64))? as i64)
    }

    /// This is collective. Only rank 0 runs `position`.
    pub fn set_shared_position(&self, position: impl FnOnce() -> Result<i64>) -> Result<()> {
        at_rank_0(&self.comm, || Ok(block_on(self.window.put(0, 0, [position()?]))?)).map(drop)
    }

    /// A read stops at the end of the file.
    pub fn access(&self, direction: Direction, view: &View, offset: i64, buffer: &Buffer) -> Result<Status> {
        let guard = if self.is_atomic.load(Relaxed) && buffer.len() > 0 {
            let lock = if direction == Direction::Read { RangeLock::for_reading } else { RangeLock::for_writing };
            Some(lock(&self.file, view.span(offset, buffer.len())?).map_err(|cause| self.failure("lock", cause))?)
        } else {
            None
        };
        let mut memory = if direction == Direction::Read { buffer.room()? } else { buffer.outgoing()? };
        let (mut done, mut failure) = (0, None);
        view.for_each_run(offset, buffer.len(), |mut run| {
            while !run.is_empty() {
                let part = done..done + (run.end - run.start) as usize;
                let moved = match direction {
                    Direction::Read => self.file.read_at(&mut memory.bytes_mut()[part], run.start),
                    Direction::Write => {
                        self.file.write_all_at(&memory.bytes()[part.clone()], run.start).map(|()| part.len())
                    }
                };
                match moved {
                    Ok(0) => return ControlFlow::Break(()),
                    Ok(len) => (done, run.start) = (done + len, run.start + len as u64),
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                    Err(cause) => {
                        failure = Some(cause);
                        return ControlFlow::Break(());
                    }
                }
            }
            ControlFlow::Continue(())
        })?;
        drop(guard);
        if direction == Direction::Read {
            buffer.take(&memory, done);
        }
        let doing = if direction == Direction::Read { "read" } else { "write" };
        failure.map_or(Ok(Status::EMPTY.with_bytes(done as u64)), |cause| Err(self.failure(doing, cause)))
    }
}
