//! An attachment to a node.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use offpath_function::{DEFAULT_TIMEOUT, Error, Event, Function, Responder, Target};
use offpath_os::clock;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use crate::buffer::{Buffer, bytes_of};
use crate::call_error;
use crate::home::{Home, Local};
use crate::request::{Request, Terms};

const LONGEST_S: f64 = 3600.0;

#[pyclass(frozen, module = "offpath.function")]
pub struct Endpoint {
    pub function: Local<Function>,
    /// While an event loop sleeps on it, any use may undo that, and then calls `on_use`.
    is_armed: AtomicBool,
    on_use: Mutex<Option<Py<PyAny>>>,
}

/// While it lives, the instance does not retire.
#[pyclass(frozen)]
pub struct Stay(#[allow(dead_code)] Local<Responder>);

/// Takes a value past `Python::detach`, which stays on the thread.
struct OnThisThread<T>(T);

// SAFETY: it never leaves the thread.
unsafe impl<T> Send for OnThisThread<T> {}

fn without_lock<T>(py: Python, work: impl FnOnce() -> T) -> T {
    let work = OnThisThread(work);
    py.detach(move || OnThisThread({ work }.0())).0
}

impl Endpoint {
    fn hook(&self) -> MutexGuard<'_, Option<Py<PyAny>>> {
        self.on_use.lock().expect("nothing panics with it")
    }

    #[inline]
    pub fn note_use(&self, py: Python) -> PyResult<()> {
        if !self.is_armed.load(Relaxed) {
            return Ok(());
        }
        self.is_armed.store(false, Relaxed);
        let hook = self.hook().as_ref().map(|it| it.clone_ref(py));
        hook.map_or(Ok(()), |it| it.call0(py).map(drop))
    }

    /// A `Buffer` as it is, or a copy of other bytes. After an error that is still the caller's.
    #[inline]
    pub fn fill<T>(
        &self,
        payload: &Bound<PyAny>,
        finish: impl FnOnce(&mut offpath_function::Buffer) -> Result<T, Error>,
    ) -> PyResult<Result<offpath_function::Buffer, Error>> {
        let given = payload.cast_exact::<Buffer>().ok().map(|it| (it, it.borrow().inner.clone()));
        let bytes = match given {
            Some((buffer, inner)) if inner.get()?.capacity() > 0 => {
                if let Err(error) = finish(&mut *inner.get()?) {
                    return Ok(Err(error));
                }
                Buffer::release_views(buffer);
                return inner.take().map(Ok);
            }
            Some(_) => [][..].into(),
            None => bytes_of(payload)?,
        };
        let made = self.function.get()?.buffer_with(&bytes);
        Ok(made.and_then(|mut it| finish(&mut it).map(|_| it)))
    }

    fn to_python(this: &Bound<Self>, event: Result<Event, Error>) -> PyResult<Py<PyAny>> {
        let (py, function) = (this.py(), &this.get().function);
        match event {
            Ok(Event::Request(request, responder)) => {
                Request::new(this, request, responder)?.into_py_any(py)
            }
            Ok(Event::Finished { tag, result: Ok(reply) }) => {
                (tag, Buffer::new(&function.home, reply), Target::GATEWAY.0).into_py_any(py)
            }
            Ok(Event::Finished { tag, result: Err(error) }) => {
                let culprit = function.get()?.culprit_of(error).unwrap_or(Target::GATEWAY);
                (tag, error as u8, culprit.0).into_py_any(py)
            }
            Err(Error::Deadline) => Ok(py.None()),
            Err(error) => Err(call_error(py, error, "")),
        }
    }
}

#[pymethods]
impl Endpoint {
    /// With `in_child`, it returns only in a forked child, which has first called that.
    #[new]
    #[pyo3(signature = (in_child = None))]
    fn new(py: Python, in_child: Option<&Bound<PyAny>>) -> PyResult<Self> {
        offpath_os::print_by_lines();
        let attached = match in_child {
            Some(in_child) => crate::forks::attach(in_child)?,
            None => without_lock(py, Function::attach),
        };
        let function = attached.map_err(|error| PyOSError::new_err(error.to_string()))?;
        let (is_armed, on_use) = Default::default();
        Ok(Self {
            function: Local::new(&Home::here(), function, "it was closed"),
            is_armed,
            on_use,
        })
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.on_use.try_lock().map_or(Ok(()), |it| visit.call(&*it))
    }

    fn __clear__(&self) {
        let hook = self.hook().take();
        drop(hook);
    }

    fn alloc(&self, py: Python) -> PyResult<Buffer> {
        let buffer = self.function.get()?.alloc();
        Ok(Buffer::new(&self.function.home, buffer.map_err(|it| call_error(py, it, ""))?))
    }

    /// The call's end will come from `next`, with `tag`.
    fn start(
        &self,
        tag: u64,
        name: &str,
        payload: &Bound<PyAny>,
        timeout: Option<f64>,
        terms: Option<PyRef<Terms>>,
        wants_reply: bool,
    ) -> PyResult<()> {
        let py = payload.py();
        let target = self.function.get()?.resolve(name);
        let target = target.map_err(|error| call_error(py, error, name))?;
        let deadline = terms.as_ref().map(|it| it.deadline).filter(|it| it.is_finite());
        let left = deadline.map(|it| it - clock::now() as f64 / 1e9);
        let timeout = timeout.into_iter().chain(left).reduce(f64::min);
        let timeout = timeout.map_or(DEFAULT_TIMEOUT, |it| {
            Duration::try_from_secs_f64(it.clamp(0.0, LONGEST_S)).unwrap_or_default()
        });
        let payload = self.fill(payload, |_| Ok(()))?.map_err(|error| call_error(py, error, ""))?;
        {
            let function = self.function.get()?;
            function.follow(terms.and_then(|it| it.mark));
            let start = if wants_reply { Function::call_within } else { Function::send_within };
            start(&function, target, payload, timeout).detach(tag);
        }
        self.note_use(py)
    }

    /// A request, or a call's tag, outcome and culprit, or None after `timeout` seconds.
    fn next(this: &Bound<Self>, timeout: f64) -> PyResult<Py<PyAny>> {
        let function = this.get().function.get()?.clone();
        let event = match function.next_event(Some(Duration::ZERO)) {
            Err(Error::Deadline) if timeout > 0.0 => without_lock(this.py(), || {
                function.next_event(Some(Duration::from_secs_f64(timeout)))
            }),
            event => event,
        };
        this.get().note_use(this.py())?;
        Self::to_python(this, event)
    }

    /// The same, but None as soon as the function's `wait` would have it sleep.
    fn linger(this: &Bound<Self>, timeout: f64) -> PyResult<Py<PyAny>> {
        let function = this.get().function.get()?.clone();
        let event = match function.next_event(Some(Duration::ZERO)) {
            Err(Error::Deadline) if timeout > 0.0 => {
                without_lock(this.py(), || function.linger(Duration::from_secs_f64(timeout)))
            }
            event => event,
        };
        Self::to_python(this, event)
    }

    fn fileno(&self) -> PyResult<i32> {
        Ok(self.function.get()?.as_fd().as_raw_fd())
    }

    /// Returns for how many seconds at most to wait for `fileno`, and then `notify`.
    fn arm(&self) -> PyResult<Option<f64>> {
        let timeout = self.function.get()?.arm();
        self.is_armed.store(true, Relaxed);
        Ok(timeout.map(|it| it.as_secs_f64()))
    }

    fn notify(&self) -> PyResult<()> {
        self.function.get().map(|it| it.notify())
    }

    /// For the start of an event loop's turn, at whose end it will `arm` again.
    fn wake(&self) {
        self.is_armed.store(false, Relaxed);
    }

    fn watch(&self, on_use: Py<PyAny>) {
        let earlier = self.hook().replace(on_use);
        drop(earlier);
    }

    /// Returns this instance's name in the protocol of long bodies, and the size of a buffer.
    fn take_pieces(&self) -> PyResult<(u16, usize)> {
        self.function.get().map(|it| (it.take_pieces(), it.buffer_size()))
    }

    fn stay(&self) -> PyResult<Stay> {
        Ok(Stay(Local::new(&self.function.home, self.function.get()?.stay(), "")))
    }
}
