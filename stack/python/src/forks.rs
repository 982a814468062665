//! What the library does around a fork. `offpath.function.forks` sees to Python's part.

use std::io;
use std::sync::OnceLock;

use offpath_function::Function;
use offpath_os::inheritance::Inheritance;
use pyo3::ffi;
use pyo3::prelude::*;

static INHERITANCE: OnceLock<Inheritance> = OnceLock::new();

/// No Python runs in INIT from here on. It keeps the interpreter's lock, as `os.fork` does.
pub fn attach(in_child: &Bound<PyAny>) -> PyResult<io::Result<Function>> {
    // SAFETY: this thread has the lock, and the caller has found the process fit to be forked.
    let attached = unsafe {
        ffi::PyOS_BeforeFork();
        let attached = Function::attach_forking(|| offpath_os::fork::fork());
        ffi::PyOS_AfterFork_Child();
        attached
    };
    in_child.call0().map(|_| attached)
}

/// Has the replicas start warm, and exits.
#[pyfunction]
pub fn decline_fork(why: &str) {
    offpath_function::decline_fork(why)
}

/// Returns why a child cannot have its own copy of what the process holds, if so.
#[pyfunction]
pub fn prepare_forks(beside_rdma: bool) -> Option<String> {
    Inheritance::survey(beside_rdma).map(|it| INHERITANCE.get_or_init(|| it)).err()
}

#[pyfunction]
pub fn after_fork() -> io::Result<()> {
    INHERITANCE.get().map_or(Ok(()), Inheritance::separate)
}
