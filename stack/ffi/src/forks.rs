//! Fork start for a runtime that keeps its own rules about threads.

use std::ffi::c_char;

use offpath_function::Function;

use crate::{Out, lend};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_attach_forking(
    why: Option<Out<*const c_char>>,
) -> Option<Box<Function>> {
    // SAFETY: the caller promises that the process is fit to be forked.
    let attached = Function::attach_forking(|| unsafe { offpath_os::fork::fork() }).map(Box::new);
    attached.map_err(|error| why.map(|why| why.write(lend(error.to_string())))).ok()
}
