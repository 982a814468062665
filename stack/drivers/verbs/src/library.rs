//! Loads libibverbs and librdmacm, and turns their failures into errors.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

use crate::sys::*;

/// Declares a table of functions, and `bind`, which fills it.
macro_rules! functions {
    ($table:ident: $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn bind() -> Result<$table, String> {
            Ok($table {
                $($name: {
                    let address = crate::library::symbol(concat!(stringify!($name), "\0"))?;
                    type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                    // SAFETY: this is the function's signature in rdma-core's stable ABI.
                    unsafe { std::mem::transmute::<*mut c_void, Function>(address) }
                },)*
            })
        }
    };
}
pub(crate) use functions;

functions! {
    Library:
    ibv_get_device_list(*mut c_int) -> *mut Opaque;
    ibv_free_device_list(*mut Opaque);
    ibv_get_device_name(Opaque) -> *const c_char;
    ibv_open_device(Opaque) -> *mut Context;
    ibv_close_device(*mut Context) -> c_int;
    ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
    ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    ibv_ack_async_event(*mut AsyncEvent);
    ibv_alloc_pd(*mut Context) -> Opaque;
    ibv_dealloc_pd(Opaque) -> c_int;
    ibv_reg_mr(Opaque, *mut u8, usize, c_uint) -> *mut Mr;
    ibv_dereg_mr(*mut Mr) -> c_int;
    ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
    ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
    ibv_create_cq(*mut Context, c_int, Opaque, *mut CompChannel, c_int) -> Opaque;
    ibv_destroy_cq(Opaque) -> c_int;
    ibv_get_cq_event(*mut CompChannel, *mut Opaque, *mut Opaque) -> c_int;
    ibv_ack_cq_events(Opaque, c_uint);
    ibv_wc_status_str(u32) -> *const c_char;
    ibv_create_srq(Opaque, *mut SrqInitAttr) -> Opaque;
    ibv_destroy_srq(Opaque) -> c_int;
    ibv_create_qp(Opaque, *mut QpInitAttr) -> *mut Qp;
    ibv_modify_qp(*mut Qp, *mut QpAttr, c_uint) -> c_int;
    ibv_destroy_qp(*mut Qp) -> c_int;
    rdma_create_event_channel() -> *mut EventChannel;
    rdma_destroy_event_channel(*mut EventChannel);
    rdma_create_id(*mut EventChannel, *mut Opaque, Opaque, u32) -> c_int;
    rdma_destroy_id(Opaque) -> c_int;
    rdma_bind_addr(Opaque, *const c_void) -> c_int;
    rdma_listen(Opaque, c_int) -> c_int;
    rdma_get_src_port(Opaque) -> u16;
    rdma_resolve_addr(Opaque, *const c_void, *const c_void, c_int) -> c_int;
    rdma_resolve_route(Opaque, c_int) -> c_int;
    rdma_connect(Opaque, *mut ConnParam) -> c_int;
    rdma_accept(Opaque, *mut ConnParam) -> c_int;
    rdma_reject(Opaque, *const c_void, u8) -> c_int;
    rdma_establish(Opaque) -> c_int;
    rdma_init_qp_attr(Opaque, *mut QpAttr, *mut c_uint) -> c_int;
    rdma_get_cm_event(*mut EventChannel, *mut *mut CmEvent) -> c_int;
    rdma_ack_cm_event(*mut CmEvent) -> c_int;
    rdma_event_str(u32) -> *const c_char;
}

/// Looks in the global scope, so that a preloaded profiler can stand in for any verb.
pub(crate) fn symbol(name: &str) -> Result<*mut c_void, String> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("it ends in NUL");
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        return Err(format!("this rdma-core has no {name:?}; install version 23 or later"));
    }
    Ok(address)
}

pub(crate) fn open(name: &CStr) -> Result<(), String> {
    // SAFETY: the name is a C string, and rdma-core's libraries may be loaded at any time.
    if unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.is_null() {
        return Err(format!(
            "cannot load {name:?}; install rdma-core (on Debian and Ubuntu, librdmacm1 and \
             ibverbs-providers)"
        ));
    }
    Ok(())
}

fn load() -> Result<Library, String> {
    open(c"libibverbs.so.1").and_then(|()| open(c"librdmacm.so.1")).and_then(|()| bind())
}

pub(crate) fn library() -> io::Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    LIBRARY.get_or_init(load).as_ref().map_err(|why| io::Error::other(why.clone()))
}

/// Fails, with the cure, unless rdma-core can be loaded.
pub fn check_installed() -> io::Result<()> {
    library().map(drop)
}

fn failed(what: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {what}: {error}"))
}

/// For verbs that return an object, or null with `errno`.
pub(crate) fn created<T>(what: &str, object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(failed(what, io::Error::last_os_error())) } else { Ok(object) }
}

/// For verbs that return an error number, or -1 with `errno`.
#[inline]
pub(crate) fn done(what: &str, code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(failed(what, io::Error::last_os_error())),
        _ => Err(failed(what, io::Error::from_raw_os_error(code.abs()))),
    }
}

/// A pointer from the library, and the verb that destroys it.
pub(crate) struct Owned<T, R = c_int> {
    pub raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> R,
}

// SAFETY: rdma-core's objects may be used from any thread, and at once.
unsafe impl<T, R> Send for Owned<T, R> {}
// SAFETY: as above.
unsafe impl<T, R> Sync for Owned<T, R> {}

impl<T, R> Owned<T, R> {
    /// # Safety
    /// `raw` is null, or a new object that `destroy` takes. Its holder drops it before whatever it
    /// was made from.
    pub unsafe fn new(
        what: &str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> R,
    ) -> io::Result<Self> {
        Ok(Self { raw: created(what, raw)?, destroy })
    }
}

impl<T> Owned<T> {
    /// One that another library made, and will destroy.
    pub fn borrowed(raw: *mut T) -> Self {
        extern "C" fn leave<T>(_: *mut T) -> c_int {
            0
        }
        Self { raw, destroy: leave }
    }
}

impl<T, R> Drop for Owned<T, R> {
    fn drop(&mut self) {
        // SAFETY: by the contract of `new`.
        unsafe { (self.destroy)(self.raw) };
    }
}
