//! A buffer of the tenant's pool.

use std::borrow::Cow;
use std::sync::Arc;

use offpath_function::{Error, http};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyString};

use crate::home::{Home, Local};
use crate::{Import, call_error};

/// A buffer of the tenant's pool. Sending it gives it away; dropping it frees it.
#[pyclass(module = "offpath.function")]
pub struct Buffer {
    /// Its views share it, so that they keep it from being freed.
    pub inner: Arc<Local<offpath_function::Buffer>>,
    views: Vec<Py<PyAny>>,
}

/// Those of text, as UTF-8, or of anything that has some.
#[inline]
pub fn bytes_of<'a>(data: &'a Bound<PyAny>) -> PyResult<Cow<'a, [u8]>> {
    if let Ok(bytes) = data.cast::<PyBytes>() {
        Ok(bytes.as_bytes().into())
    } else if let Ok(text) = data.cast::<PyString>() {
        Ok(text.to_str()?.as_bytes().into())
    } else {
        let copy = PyMemoryView::from(data)?.call_method0("tobytes")?;
        Ok(copy.cast::<PyBytes>()?.as_bytes().to_vec().into())
    }
}

impl Buffer {
    #[inline]
    pub fn new(home: &Arc<Home>, buffer: offpath_function::Buffer) -> Self {
        let inner = Arc::new(Local::new(home, buffer, "this buffer was sent or freed"));
        Self { inner, views: Vec::new() }
    }

    #[inline]
    pub fn release_views(this: &Bound<Self>) {
        let views = std::mem::take(&mut this.borrow_mut().views);
        views.into_iter().for_each(|it| _ = it.call_method0(this.py(), "release"));
    }

    /// Its method, path, query, header lines and body.
    pub fn http<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        static REQUEST: Import = Import::new("offpath.function.http", "HttpRequest");
        let parts = {
            let buffer = self.inner.get()?;
            let it = http::Request::parse(&buffer).ok_or_else(|| {
                PyValueError::new_err("this request did not come from the gateway")
            })?;
            let lines = match str::from_utf8(it.headers.0) {
                Ok(lines) if lines.is_ascii() => Cow::from(lines),
                _ => it.headers.0.iter().copied().map(char::from).collect(),
            };
            let [method, path, query, lines] =
                [it.method, it.path(), it.query(), &lines].map(|it| PyString::new(py, it));
            (method, path, query, lines, PyBytes::new(py, it.body))
        };
        REQUEST.get(py)?.call1(parts)
    }
}

#[pymethods]
impl Buffer {
    fn __len__(&self) -> PyResult<usize> {
        Ok(self.inner.get()?.len())
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.inner.get()?))
    }

    #[getter]
    fn capacity(&self) -> PyResult<usize> {
        Ok(self.inner.get()?.capacity())
    }

    /// The bytes themselves, writable. Slices of it must not be used once the buffer is sent.
    fn view<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static VIEW: Import = Import::new("offpath.function.views", "view");
        let inner = this.borrow().inner.clone();
        let (address, len) =
            inner.get().map(|mut it| (it.as_mut_ptr().expose_provenance(), it.len()))?;
        let view = VIEW.get(this.py())?.call1((address, len, Self { inner, views: Vec::new() }))?;
        this.borrow_mut().views.push(view.clone().unbind());
        Ok(view)
    }

    /// Sets the length without touching any byte.
    fn resize(&self, py: Python, length: i64) -> PyResult<()> {
        let length = length.try_into().map_err(|_| PyValueError::new_err("a negative length"))?;
        let outcome = self.inner.get()?.set_len(length);
        outcome.map_err(|_| call_error(py, Error::TooLarge, ""))
    }

    /// Text is encoded as UTF-8.
    fn append<'py>(this: Bound<'py, Self>, data: &Bound<PyAny>) -> PyResult<Bound<'py, Self>> {
        let bytes = bytes_of(data)?;
        let outcome =
            if bytes.is_empty() { Ok(()) } else { this.borrow().inner.get()?.append(&bytes) };
        outcome.map_err(|error| call_error(this.py(), error, "")).map(|()| this)
    }

    pub fn free(this: &Bound<Self>) {
        Self::release_views(this);
        this.borrow().inner.close(this.py());
    }

    fn _http<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.http(py)
    }
}
