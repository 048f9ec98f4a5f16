//! libibverbs, loaded at run time.
//!
//! The binding crate gives the types, and the few calls that C defines inline. Calling any other function of it
//! would link the library, and the program would no longer start on a machine without one.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io, mem,
    ptr::NonNull,
    sync::OnceLock,
};

use libloading::Library;
#[cfg(feature = "verbs-bundled")]
pub use rdma_mummy_sys as sys;
#[cfg(not(feature = "verbs-bundled"))]
pub use rdma_sys as sys;
use sys::{
    ibv_async_event, ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_device_attr, ibv_gid, ibv_mr, ibv_pd,
    ibv_port_attr, ibv_qp, ibv_qp_attr, ibv_qp_init_attr, ibv_srq, ibv_srq_init_attr,
};

const LIBRARY: &str = "libibverbs.so.1";

macro_rules! api {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's functions, without their `ibv_` prefix.
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Since rdma-core 28. Only this way to register takes flags that the kernel or the device may not know.
            pub reg_mr_iova2: Option<unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr>,
        }

        impl Api {
            fn resolve(library: &Library) -> Result<Api, libloading::Error> {
                // SAFETY: each signature is that of <infiniband/verbs.h>, and `load` never unloads the library.
                unsafe {
                    Ok(Api {
                        $($name: *library.get(concat!("ibv_", stringify!($name), "\0").as_bytes())?,)*
                        reg_mr_iova2: library.get(b"ibv_reg_mr_iova2\0").ok().map(|function| *function),
                    })
                }
            }
        }
    };
}

api! {
    fn get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn free_device_list(*mut *mut ibv_device);
    fn open_device(*mut ibv_device) -> *mut ibv_context;
    fn close_device(*mut ibv_context) -> c_int;
    fn query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    fn query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ack_async_event(*mut ibv_async_event);
    fn alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn dealloc_pd(*mut ibv_pd) -> c_int;
    fn reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn dereg_mr(*mut ibv_mr) -> c_int;
    fn create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn destroy_cq(*mut ibv_cq) -> c_int;
    fn get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ack_cq_events(*mut ibv_cq, c_uint);
    fn create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn destroy_srq(*mut ibv_srq) -> c_int;
    fn create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn destroy_qp(*mut ibv_qp) -> c_int;
    fn wc_status_str(c_uint) -> *const c_char;
    fn port_state_str(c_uint) -> *const c_char;
}

/// The library, or why it cannot be had. Only success is remembered: a failure may be a passing lack of descriptors.
pub fn load() -> Result<&'static Api, String> {
    static API: OnceLock<Api> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    let explain = |error| format!("cannot load {LIBRARY} ({error}); install rdma-core (Debian: ibverbs-providers)");
    // SAFETY: the library's initialisers ask nothing of the program.
    let library = unsafe { Library::new(LIBRARY) }.map_err(explain)?;
    let api = Api::resolve(&library).map_err(explain)?;
    mem::forget(library);
    Ok(API.get_or_init(|| api))
}

impl Api {
    pub fn status_text(&self, status: c_uint) -> String {
        // SAFETY: the call takes any number and returns a static string.
        unsafe { CStr::from_ptr((self.wc_status_str)(status)) }.to_string_lossy().into_owned()
    }

    pub fn port_state_text(&self, state: c_uint) -> String {
        // SAFETY: as above.
        unsafe { CStr::from_ptr((self.port_state_str)(state)) }.to_string_lossy().into_owned()
    }
}

/// The result of a call that returns an object, or null with `errno` set.
pub fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The result of a call that returns an error number. Some providers return -1 and set `errno` instead.
pub fn done(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// A C struct in which zero means "not set".
///
/// # Safety
/// All zeros must be a valid value of the type.
pub unsafe trait Blank: Sized {
    fn blank() -> Self {
        // SAFETY: the trait's condition.
        unsafe { mem::zeroed() }
    }
}

macro_rules! blank {
    ($($name:ident),*) => {$(
        // SAFETY: the struct holds only numbers and raw pointers.
        unsafe impl Blank for sys::$name {}
    )*};
}

blank!(ibv_device_attr, ibv_port_attr, ibv_qp_attr, ibv_qp_init_attr, ibv_srq_init_attr, ibv_send_wr, ibv_wc);
