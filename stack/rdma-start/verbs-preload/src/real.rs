//! Finds the functions that this library hides.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

pub const LIBIBVERBS: &CStr = c"libibverbs.so.1";
pub const LIBRDMACM: &CStr = c"librdmacm.so.1";

pub struct Symbol {
    /// With none, it is the next in the global scope. Python loads rdma-core outside that scope.
    library: Option<&'static CStr>,
    /// Ends in NUL.
    name: &'static str,
    found: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(library: Option<&'static CStr>, name: &'static str) -> Self {
        Self { library, name, found: AtomicPtr::new(null_mut()) }
    }

    /// Null if there is none.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        if self.found.load(Relaxed).is_null() {
            self.found.store(self.look_up(), Relaxed);
        }
        self.found.load(Relaxed)
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        // SAFETY: both names are C strings. The handle is never closed, so the address stays valid.
        unsafe {
            let load = |name: &CStr| libc::dlopen(name.as_ptr(), libc::RTLD_LAZY);
            match self.library.map_or(libc::RTLD_NEXT, load) {
                handle if handle.is_null() => null_mut(),
                handle => libc::dlsym(handle, self.name.as_ptr().cast()),
            }
        }
    }
}

/// The shared object that `address` lies in.
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` takes any address, and on success names the file with a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null();
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

pub fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub fn set_errno(number: c_int) {
    // SAFETY: this is the thread's own errno.
    unsafe { *libc::__errno_location() = number };
}

/// Defines stand-ins for functions of libc, and `resolve`, which finds the originals. A body gets
/// a closure that calls the original with the same arguments.
///
/// Both architectures pass a variadic integer or pointer as they do a named one. Thread
/// cancellation unwinds through those that block.
macro_rules! stand_ins {
    ($(
        $name:ident($($argument:ident: $type:ty),*) -> $returned:ty = |$real:ident| $body:expr;
    )*) => {
        $(
            mod $name {
                use $crate::real::Symbol;

                pub static ORIGINAL: Symbol = Symbol::new(None, concat!(stringify!($name), "\0"));
            }

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $returned {
                type Original = unsafe extern "C-unwind" fn($($type),*) -> $returned;
                // SAFETY: this is the function's C signature, and the caller keeps its contract.
                // libc has it, or the caller could not have been linked.
                unsafe {
                    let address = $name::ORIGINAL.address();
                    let original = std::mem::transmute::<*mut std::ffi::c_void, Original>(address);
                    let $real = || original($($argument),*);
                    $body
                }
            }
        )*

        pub fn resolve() {
            $($name::ORIGINAL.address();)*
        }
    };
}

pub(crate) use stand_ins;
