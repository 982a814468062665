//! Fork start for a runtime that keeps its own rules about threads.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use offpath_function::Function;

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
