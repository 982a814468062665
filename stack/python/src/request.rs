//! A request, and its answer.

use offpath_function::{Error, Mark, Responder, Target, http};
use offpath_http::stream;
use offpath_os::clock;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyMemoryView, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::buffer::Buffer;
use crate::endpoint::Endpoint;
use crate::home::Local;
use crate::{Import, call_error};

static RESPONSE: Import = Import::new("offpath.function.http", "Response");

/// On the clock of `time.monotonic`.
fn now() -> f64 {
    clock::now() as f64 / 1e9
}

/// What a request's calls inherit. It may outlive the request, so it holds no buffer.
#[pyclass(module = "offpath.function")]
pub struct Terms {
    pub deadline: f64,
    pub mark: Option<Mark>,
}

/// A request or a message. Dropping a request unanswered fails its call.
#[pyclass(module = "offpath.function", dict, weakref)]
pub struct Request {
    endpoint: Py<Endpoint>,
    responder: Local<Responder>,
    terms: Py<Terms>,
    #[pyo3(get, set)]
    payload: Py<Buffer>,
    #[pyo3(get)]
    wants_reply: bool,
    #[pyo3(get)]
    _caller: u16,
    #[pyo3(get)]
    _is_piece: bool,
    #[pyo3(get, set)]
    _exchange: Option<Py<PyAny>>,
}

fn is_whole(body: &Bound<PyAny>) -> bool {
    body.is_instance_of::<PyBytes>()
        || body.is_instance_of::<PyString>()
        || body.is_exact_instance_of::<Buffer>()
        || body.is_instance_of::<PyByteArray>()
        || body.is_instance_of::<PyMemoryView>()
}

fn header_pairs(headers: &Bound<PyAny>) -> PyResult<Vec<(PyBackedStr, PyBackedStr)>> {
    if let Ok(headers) = headers.cast::<PyDict>() {
        headers.iter().map(|(name, value)| Ok((name.extract()?, value.extract()?))).collect()
    } else if headers.cast::<PyTuple>().is_ok_and(|it| it.is_empty()) {
        Ok(Vec::new())
    } else {
        let items = headers.getattr_opt("items")?.map(|it| it.call0()).transpose()?;
        let pair = |it: Bound<PyAny>| Ok((it.get_item(0)?.extract()?, it.get_item(1)?.extract()?));
        items.as_ref().unwrap_or(headers).try_iter()?.map(|it| pair(it?)).collect()
    }
}

impl Request {
    #[inline]
    pub fn new(
        endpoint: &Bound<Endpoint>,
        request: offpath_function::Request,
        responder: Responder,
    ) -> PyResult<Self> {
        let (py, home) = (endpoint.py(), &endpoint.get().function.home);
        let terms = Terms { deadline: request.deadline() as f64 / 1e9, mark: responder.mark() };
        Ok(Self {
            endpoint: endpoint.clone().unbind(),
            terms: Py::new(py, terms)?,
            wants_reply: responder.wants_reply(),
            responder: Local::new(home, responder, "this request has already been answered"),
            _caller: request.caller.0,
            _is_piece: request.caller == Target::GATEWAY && stream::is_piece(&request.payload),
            _exchange: None,
            payload: Py::new(py, Buffer::new(home, request.payload))?,
        })
    }

    #[inline]
    fn seal(&self, answer: &Bound<PyAny>) -> PyResult<Result<offpath_function::Buffer, Error>> {
        let (py, endpoint) = (answer.py(), self.endpoint.get());
        if answer.is_none() {
            return Ok(Ok(offpath_function::Buffer::empty()));
        }
        if is_whole(answer) || !answer.is_instance(RESPONSE.get(py)?)? {
            return endpoint.fill(answer, |_| Ok(()));
        }
        let (body, headers) =
            (answer.getattr(intern!(py, "body"))?, answer.getattr(intern!(py, "headers"))?);
        if !is_whole(&body) {
            return Err(PyTypeError::new_err(
                "only a handler under `serve` can return a body piece by piece",
            ));
        }
        let status: i64 = answer.getattr(intern!(py, "status"))?.extract()?;
        if !(200..=599).contains(&status) {
            return Err(PyValueError::new_err(format!("{status} is not a final HTTP status")));
        }
        let pairs = header_pairs(&headers)?;
        let pairs = Vec::from_iter(pairs.iter().map(|(name, value)| (&**name, &**value)));
        match endpoint.fill(&body, |it| http::respond_in_place(it, status as u16, &pairs))? {
            Err(Error::Failed) => {
                Err(PyValueError::new_err(format!("a header is not valid in {headers:?}")))
            }
            sealed => Ok(sealed),
        }
    }

    #[inline]
    fn answer(&self, answer: &Bound<PyAny>) -> PyResult<Result<(), Error>> {
        self.responder.get()?;
        let payload = match self.seal(answer)? {
            Ok(payload) => payload,
            Err(error) => return Ok(Err(error)),
        };
        self.responder.take()?.reply(Ok(payload));
        self.endpoint.get().note_use(answer.py()).map(Ok)
    }
}

#[pymethods]
impl Request {
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.endpoint).and(visit.call(&self._exchange))
    }

    fn __clear__(&mut self) {
        self._exchange = None;
    }

    /// On the clock of `time.monotonic`.
    #[getter]
    fn deadline(&self, py: Python) -> f64 {
        self.terms.borrow(py).deadline
    }

    #[setter]
    fn set_deadline(&self, py: Python, deadline: f64) {
        self.terms.borrow_mut(py).deadline = deadline;
    }

    #[getter]
    fn time_left(&self, py: Python) -> f64 {
        (self.deadline(py) - now()).max(0.0)
    }

    #[getter]
    fn caller(&self) -> PyResult<String> {
        Ok(self.endpoint.get().function.get()?.name_of(Target(self._caller)).into())
    }

    fn http<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match &self._exchange {
            Some(exchange) => exchange.bind(py).getattr("http"),
            None => self.payload.borrow(py).http(py),
        }
    }

    /// The body of an HTTP request as it arrives, under `serve(handler, stream=True)`.
    fn pieces<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static PIECES: Import = Import::new("offpath.function.streams", "pieces");
        PIECES.get(this.py())?.call1((this,))
    }

    #[pyo3(signature = (answer = None))]
    fn reply(&self, py: Python, answer: Option<Bound<PyAny>>) -> PyResult<()> {
        let answer = answer.unwrap_or_else(|| py.None().into_bound(py));
        self.answer(&answer)?.map_err(|error| call_error(py, error, ""))
    }

    #[pyo3(signature = (status = Error::Failed as u16, culprit = Target::GATEWAY.0))]
    fn fail(&self, py: Python, status: u16, culprit: u16) -> PyResult<()> {
        let error = Error::from_code(status).unwrap_or(Error::Failed);
        self.responder.take()?.fail_because_of(error, Target(culprit));
        self.endpoint.get().note_use(py)
    }

    /// What its calls inherit. A message's deadline is only for its delivery.
    #[getter]
    fn _terms(&self, py: Python) -> PyResult<Py<Terms>> {
        match self.wants_reply {
            true => Ok(self.terms.clone_ref(py)),
            false => {
                Py::new(py, Terms { deadline: f64::INFINITY, mark: self.terms.borrow(py).mark })
            }
        }
    }

    /// What calls inherit outside `serve`, which is only the trace.
    #[getter]
    fn _trace(&self, py: Python) -> Option<Terms> {
        self.terms.borrow(py).mark.map(|it| Terms { deadline: f64::INFINITY, mark: Some(it) })
    }

    #[getter]
    fn _is_open(&self) -> PyResult<bool> {
        self.responder.is_there()
    }

    /// Whether it is whole and in time.
    #[getter]
    fn _is_plain(&self, py: Python) -> bool {
        !self._is_piece && (!self.wants_reply || self.deadline(py) > now())
    }

    /// Replies if that can be done at once and in one buffer. Returns whether nothing is left to do.
    fn _finish(&self, answer: &Bound<PyAny>) -> PyResult<bool> {
        let py = answer.py();
        let is_ready = answer.is_none()
            || is_whole(answer)
            || (answer.is_instance(RESPONSE.get(py)?)?
                && is_whole(&answer.getattr(intern!(py, "body"))?));
        Ok(is_ready
            && self._exchange.is_none()
            && (!self._is_open()? || self.answer(answer)?.is_ok()))
    }
}
