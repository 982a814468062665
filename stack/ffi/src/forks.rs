//! Fork start for a runtime that keeps its own rules about threads.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use offpath_function::Function;
use offpath_os::inheritance::Inheritance;

use crate::lend;

/// The same, for a language's runtime. It neither looks for other threads nor flushes streams, so
/// the caller must have made the process fit to be forked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_attach_forking(
    why: Option<&mut MaybeUninit<*const c_char>>,
) -> Option<Box<Function>> {
    // SAFETY: the caller promises that the process is fit to be forked.
    let attached = Function::attach_forking(|| unsafe { offpath_os::fork::fork() }).map(Box::new);
    attached.map_err(|error| why.map(|why| why.write(lend(error.to_string())))).ok()
}

/// In its place, if the runtime finds the process unfit: has the replicas start warm, and exits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_decline_fork(why: *const c_char) -> ! {
    // SAFETY: the caller passes a terminated string.
    offpath_function::decline_fork(&unsafe { CStr::from_ptr(why) }.to_string_lossy())
}

static INHERITANCE: OnceLock<Inheritance> = OnceLock::new();

/// For a runtime that forks by itself: the first once the program has loaded, and the second in
/// each child. Each returns NULL, or why a child cannot have its own copy of what the process
/// holds. `beside_rdma` says whether offpath_rdma_open has been called.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_prepare_forks(beside_rdma: c_int) -> *const c_char {
    let found = Inheritance::survey(beside_rdma != 0).map(|it| INHERITANCE.get_or_init(|| it));
    found.err().map_or(ptr::null(), lend)
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_after_fork() -> *const c_char {
    let failure = INHERITANCE.get().and_then(|it| it.separate().err());
    failure.map_or(ptr::null(), |error| lend(error.to_string()))
}
