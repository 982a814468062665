//! The native half of `offpath.function`: all that each request passes through.
//!
//! `testbed/offpath/function/native.pyi` has its Python types.
#![allow(unsafe_code, clippy::missing_safety_doc, clippy::boxed_local)]

mod buffer;
mod endpoint;
mod forks;
mod home;
mod rdma;
mod request;

use offpath_function::{Error, Target};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// Something of the library's Python half.
struct Import(&'static str, &'static str, PyOnceLock<Py<PyAny>>);

impl Import {
    const fn new(module: &'static str, name: &'static str) -> Self {
        Self(module, name, PyOnceLock::new())
    }

    fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        self.2.import(py, self.0, self.1)
    }
}

#[cold]
fn call_error(py: Python, error: Error, subject: &str) -> PyErr {
    static CALL_ERROR: Import = Import::new("offpath.function.errors", "CallError");
    let made = CALL_ERROR.get(py).and_then(|it| it.call1((error as u8, subject)));
    made.map_or_else(|error| error, PyErr::from_value)
}

#[pyfunction]
fn describe(status: u16) -> String {
    Error::from_code(status).map_or("unknown status".into(), |error| error.to_string())
}

#[pymodule(gil_used = true)]
fn offpath_python(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("GATEWAY", Target::GATEWAY.0)?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<request::Terms>()?;
    module.add_function(wrap_pyfunction!(describe, module)?)?;
    module.add_function(wrap_pyfunction!(forks::decline_fork, module)?)?;
    module.add_function(wrap_pyfunction!(forks::prepare_forks, module)?)?;
    module.add_function(wrap_pyfunction!(forks::after_fork, module)?)
}
