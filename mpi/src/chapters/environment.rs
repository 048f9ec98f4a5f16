//! Environmental management, and the start and end of a process.

use std::sync::LazyLock;
use std::thread;
use std::time::Instant;

use super::length;
use crate::edge::{
    Address, Aint, ArgumentsPointer, Array, CommHandlerFunction, FileHandlerFunction, Handler, InOut, Out, OutText,
    system,
};
use crate::error::{self, Error, Result};
use crate::objects::comm::{Comm, CommHandle};
use crate::objects::errhandler::{self, Errhandler, ErrhandlerHandle, Scope, Subject};
use crate::objects::file::{DEFAULT_HANDLER, FileHandle};
use crate::objects::handle::Handle;
use crate::objects::info::{Hints, InfoHandle};
use crate::objects::{buffered, request};
use crate::{abi, job, progress};

pub fn init(_argc: Array<i32>, _argv: ArgumentsPointer) -> Result<()> {
    job::join(abi::THREAD_SINGLE)
}

/// Every level costs the same, so the program gets the one that it asks for.
pub fn init_thread(_argc: Array<i32>, _argv: ArgumentsPointer, required: i32, provided: Out<i32>) -> Result<()> {
    job::join(required.clamp(abi::THREAD_SINGLE, abi::THREAD_MULTIPLE))?;
    query_thread(provided)
}

pub fn finalize() -> Result<()> {
    let job = job::get()?;
    let deleted = job.alone.attributes.delete_all(abi::COMM_SELF).and(job.world.attributes.delete_all(abi::COMM_WORLD));
    let met = progress::block_on(job.world.group()?.barrier()).map_err(Error::from);
    request::end_freed();
    let detached = buffered::OF_PROCESS.detach().map(drop);
    job::leave();
    deleted.and(met).and(detached).map_err(|error| error.reported_by(Some(job.world.reporter())))
}

pub fn initialized(flag: Out<bool>) -> Result<()> {
    flag.set(job::joined().is_some())
}

pub fn finalized(flag: Out<bool>) -> Result<()> {
    flag.set(job::is_finalized())
}

pub fn query_thread(provided: Out<i32>) -> Result<()> {
    provided.set(job::get()?.thread_level)
}

pub fn is_thread_main(flag: Out<bool>) -> Result<()> {
    flag.set(job::get()?.main_thread == thread::current().id())
}

pub fn abort(_comm: CommHandle, errorcode: i32) -> Result<()> {
    // A launcher would take a status of 0 for success, and leave the other ranks running.
    errhandler::abort(
        &format!("the program has called MPI_Abort with the code {errorcode}"),
        if errorcode % 256 == 0 { 1 } else { errorcode },
    )
}

pub fn get_version(version: Out<i32>, subversion: Out<i32>) -> Result<()> {
    version.set(abi::VERSION).and(subversion.set(abi::SUBVERSION))
}

pub fn get_library_version(version: OutText, resultlen: Out<i32>) -> Result<()> {
    let text = concat!("tagwire ", env!("CARGO_PKG_VERSION"), ", with the ABI of MPICH");
    resultlen.set(version.set(text, abi::MAX_LIBRARY_VERSION_STRING)?)
}

pub fn get_processor_name(name: OutText, resultlen: Out<i32>) -> Result<()> {
    let host = system::host_name().map_err(|cause| error!(ERR_OTHER, "cannot get the host's name: {cause}"))?;
    resultlen.set(name.set(&host, abi::MAX_PROCESSOR_NAME)?)
}

pub fn alloc_mem(size: Aint, info: InfoHandle, baseptr: Out<Address>) -> Result<()> {
    let asked = info.hint("mpi_minimum_memory_alignment")?.map_or(Ok(1), |text| {
        let alignment = text.parse::<usize>().ok().filter(|alignment| alignment.is_power_of_two());
        alignment.ok_or_else(|| error!(ERR_INFO_VALUE, "the alignment is {text:?}, but must be a power of two"))
    });
    let start = system::allocate(length("size", size)?, asked?.max(64));
    baseptr.set(start.ok_or_else(|| error!(ERR_NO_MEM, "there is no memory for {size} bytes"))?)
}

pub fn free_mem(base: Address) -> Result<()> {
    system::free(base);
    Ok(())
}

pub fn wtime() -> f64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}

pub fn wtick() -> f64 {
    system::clock_resolution().as_secs_f64()
}

/// It is there for a profiling tool to replace.
pub fn pcontrol(_level: i32) -> Result<()> {
    Ok(())
}

pub fn comm_create_errhandler(function: CommHandlerFunction, errhandler: Out<ErrhandlerHandle>) -> Result<()> {
    errhandler.set(errhandler::create(Handler::Plain(function), Scope::Communicator)?)
}

pub fn comm_set_errhandler(comm: Comm, errhandler: ErrhandlerHandle) -> Result<()> {
    comm.errhandler.set(errhandler, Scope::Communicator)
}

pub fn comm_get_errhandler(comm: Comm, errhandler: Out<ErrhandlerHandle>) -> Result<()> {
    errhandler.set(Handle::new(comm.errhandler.get()))
}

pub fn comm_call_errhandler(comm: Comm, errorcode: i32) -> Result<()> {
    errhandler::report("MPI_Comm_call_errhandler", Subject::Comm(comm.handle()), &Error::of_code(errorcode));
    Ok(())
}

pub fn file_create_errhandler(function: FileHandlerFunction, errhandler: Out<ErrhandlerHandle>) -> Result<()> {
    errhandler.set(errhandler::create(Handler::Plain(function), Scope::File)?)
}

fn with_handler_of(file: FileHandle, use_it: impl FnOnce(&Errhandler) -> Result<()>) -> Result<()> {
    if file.0 == 0 { use_it(&DEFAULT_HANDLER) } else { use_it(&file.get()?.errhandler) }
}

pub fn file_set_errhandler(file: FileHandle, errhandler: ErrhandlerHandle) -> Result<()> {
    with_handler_of(file, |own| own.set(errhandler, Scope::File))
}

pub fn file_get_errhandler(file: FileHandle, errhandler: Out<ErrhandlerHandle>) -> Result<()> {
    with_handler_of(file, |own| errhandler.set(Handle::new(own.get())))
}

pub fn file_call_errhandler(fh: FileHandle, errorcode: i32) -> Result<()> {
    with_handler_of(fh, |_| Ok(()))?;
    errhandler::report("MPI_File_call_errhandler", Subject::File(fh.0), &Error::of_code(errorcode));
    Ok(())
}

pub fn errhandler_free(errhandler: InOut<ErrhandlerHandle>) -> Result<()> {
    errhandler::find(errhandler.get().0)?;
    errhandler.set(Handle::new(abi::ERRHANDLER_NULL))
}

fn no_code(code: i32) -> Error {
    error!(ERR_ARG, "{code} is no error code")
}

pub fn error_class(errorcode: i32, errorclass: Out<i32>) -> Result<()> {
    errorclass.set(error::class_of(errorcode).ok_or_else(|| no_code(errorcode))?)
}

pub fn error_string(errorcode: i32, string: OutText, resultlen: Out<i32>) -> Result<()> {
    resultlen.set(string.set(&error::describe(errorcode).ok_or_else(|| no_code(errorcode))?, abi::MAX_ERROR_STRING)?)
}

pub fn add_error_class(errorclass: Out<i32>) -> Result<()> {
    errorclass.set(error::add_code(None))
}

pub fn add_error_code(errorclass: i32, errorcode: Out<i32>) -> Result<()> {
    ensure!(error::class_of(errorclass) == Some(errorclass), ERR_ARG, "{errorclass} is no error class");
    errorcode.set(error::add_code(Some(errorclass)))
}

pub fn add_error_string(errorcode: i32, string: String) -> Result<()> {
    error::set_text(errorcode, string)
}

pub fn remove_error_class(errorclass: i32) -> Result<()> {
    ensure!(error::class_of(errorclass) == Some(errorclass), ERR_ARG, "{errorclass} is no error class");
    error::remove_code(errorclass)
}

pub fn remove_error_code(errorcode: i32) -> Result<()> {
    ensure!(error::class_of(errorcode) != Some(errorcode), ERR_ARG, "{errorcode} is an error class");
    error::remove_code(errorcode)
}

pub fn remove_error_string(errorcode: i32) -> Result<()> {
    error::set_text(errorcode, String::new())
}

/// Nothing is known of the hardware.
pub fn get_hw_resource_info(hw_info: Out<InfoHandle>) -> Result<()> {
    hw_info.set(Handle::register(Hints::default())?)
}

/// This answer means that the library does not have the standard ABI of MPI 5.
pub fn abi_get_version(abi_major: Out<i32>, abi_minor: Out<i32>) -> Result<()> {
    abi_major.set(-1).and(abi_minor.set(-1))
}

pub fn abi_get_info(info: Out<InfoHandle>) -> Result<()> {
    let sizes = ["aint", "count", "offset"].map(|name| (format!("mpi_{name}_size"), size_of::<Aint>().to_string()));
    info.set(Handle::register(Hints(Vec::from(sizes).into()))?)
}

/// No bindings have described their compiler.
pub fn abi_get_fortran_info(info: Out<InfoHandle>) -> Result<()> {
    info.set(Handle::NULL)
}

/// Buffers must lie in the host's memory. The same goes for the next two.
pub fn mpix_query_cuda_support() -> bool {
    false
}

pub fn mpix_query_hip_support() -> bool {
    false
}

pub fn mpix_query_ze_support() -> bool {
    false
}
