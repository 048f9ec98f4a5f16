//! PMIx, the client library of Open MPI's launcher and of `srun --mpi=pmix`, loaded at run time.
//!
//! Only calls and layouts that have stood since PMIx 2 are used.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    fmt, ptr,
};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::store::Store;
use crate::{Error, ErrorKind, Result, proto::wire::MAX_JOB_SIZE};

const LIBRARY: &str = "libpmix.so.2";
const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

/// `pmix_proc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    string: *mut c_char,
    uint32: u32,
    flag: bool,
    /// The largest members of the real union take three words.
    room: [u64; 4],
}

/// `pmix_info_t`. [`Data`] is larger than the real union, so an array may hold only one.
#[repr(C)]
struct Attribute {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Info = *const Attribute;

struct Calls {
    init: unsafe extern "C" fn(*mut Proc, Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Proc, *const c_char, Info, usize, *mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(Info, usize) -> c_int,
}

impl Calls {
    fn load() -> Result<Calls, libloading::Error> {
        // SAFETY: the types are those of pmix.h. The library is never unloaded, so the pointers stay valid. It is
        // global because its plug-ins expect to find its symbols.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Calls {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
            })
        }
    }
}

pub(super) struct Pmix {
    calls: Calls,
    me: Proc,
    size: usize,
}

enum Got {
    Text(String),
    Number(u32),
    Other,
}

impl Pmix {
    pub fn open() -> Result<Pmix> {
        let calls = Calls::load().map_err(|error| {
            failed(format_args!("{LIBRARY} cannot be loaded ({error}); install it or add it to LD_LIBRARY_PATH"))
        })?;
        let mut me = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: `me` is writable, and the array is empty.
        check("PMIx_Init", unsafe { (calls.init)(&mut me, ptr::null(), 0) })?;
        let mut pmix = Pmix { calls, me, size: 0 };
        pmix.size = match pmix.fetch(RANK_WILDCARD, c"pmix.job.size")? {
            Got::Number(size) if size > me.rank && size as usize <= MAX_JOB_SIZE => size as usize,
            _ => return Err(failed(format_args!("it gives no usable job size"))),
        };
        Ok(pmix)
    }

    fn fetch(&self, rank: u32, key: &CStr) -> Result<Got> {
        let mut value = ptr::null_mut();
        // SAFETY: every pointer is valid for the call, and the array is empty.
        let status = unsafe { (self.calls.get)(&Proc { rank, ..self.me }, key.as_ptr(), ptr::null(), 0, &mut value) };
        check("PMIx_Get", status)?;
        if value.is_null() {
            return Ok(Got::Other);
        }
        // SAFETY: PMIx has given us a value from `malloc`, of which we read the member that `kind` names. A string is
        // from `malloc` too, and ends in a zero.
        unsafe {
            let got = match (*value).kind {
                TYPE_UINT32 => Got::Number((*value).data.uint32),
                TYPE_STRING if !(*value).data.string.is_null() => {
                    let text = CStr::from_ptr((*value).data.string).to_string_lossy().into_owned();
                    libc::free((*value).data.string.cast());
                    Got::Text(text)
                }
                _ => Got::Other,
            };
            libc::free(value.cast());
            Ok(got)
        }
    }
}

impl Store for Pmix {
    fn rank_and_size(&self) -> (usize, usize) {
        (self.me.rank as usize, self.size)
    }

    fn put(&mut self, key: &str, text: &str) -> Result<()> {
        let (key, text) = (full_key(key), CString::new(text).unwrap_or_default());
        let mut value = Value { kind: TYPE_STRING, data: Data { room: [0; 4] } };
        value.data.string = text.as_ptr().cast_mut();
        // SAFETY: PMIx copies the key and the value, which outlive the call, and changes neither.
        check("PMIx_Put", unsafe { (self.calls.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) })?;
        // SAFETY: the library is initialised.
        check("PMIx_Commit", unsafe { (self.calls.commit)() })
    }

    fn fence(&mut self) -> Result<()> {
        // Without this, values are fetched on demand, which a launcher need not support.
        const COLLECT: &[u8] = b"pmix.collect";
        let value = Value { kind: TYPE_BOOL, data: Data { room: [0; 4] } };
        let mut collect = Attribute { key: [0; 512], flags: 0, value };
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        collect.value.data.flag = true;
        // SAFETY: an empty list of processes stands for the whole job, and the attribute outlives the call.
        check("PMIx_Fence", unsafe { (self.calls.fence)(ptr::null(), 0, &collect, 1) })
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<String> {
        match self.fetch(rank as u32, &full_key(key))? {
            Got::Text(text) => Ok(text),
            _ => Err(failed(format_args!("rank {rank}'s entry is not text"))),
        }
    }

    fn finish(&mut self) -> Result<()> {
        // A launcher may still fetch values from their owner's node on demand, so nobody may leave before all have read.
        self.fence()?;
        // SAFETY: this pairs with `open`'s `PMIx_Init`, and the array is empty.
        check("PMIx_Finalize", unsafe { (self.calls.finalize)(ptr::null(), 0) })
    }
}

fn full_key(key: &str) -> CString {
    CString::new(format!("tagwire.{key}")).unwrap_or_default()
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(failed(format_args!("{call} failed with status {status}"))) }
}

fn failed(what: fmt::Arguments<'_>) -> Error {
    let advice = "to do without PMIx, set TAGWIRE_SIZE, and TAGWIRE_ROOT to host:port on rank 0's machine";
    Error::new(ErrorKind::Config, format!("PMIX_RANK shows a PMIx launcher, but {what}; {advice}"))
}
