//! DOCA's conventions for errors, results and ownership.

use std::ffi::CStr;
use std::io;

use offpath_os::fork::Origin;

use crate::sys::*;

/// Calls a function that returns a `doca_error_t`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::call::check(stringify!($function), crate::sys::$function($($argument),*))
    };
}

/// Calls a function whose last parameter, left out here, receives plain data or a pointer.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::zeroed();
        call!($function($($argument,)* &raw mut result)).map(|()| result)
    }};
}

/// A failed call. It holds no allocation, because full queues are routine on the data path.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    function: &'static str,
    pub code: Code,
}

pub fn check(function: &'static str, code: Code) -> Result<(), Failure> {
    if code == DOCA_SUCCESS { Ok(()) } else { Err(Failure { function, code }) }
}

impl Failure {
    /// For calls that start a task: whether the same call may work once others have finished.
    pub fn is_busy(self) -> bool {
        [DOCA_ERROR_AGAIN, DOCA_ERROR_NO_MEMORY, DOCA_ERROR_FULL].contains(&self.code)
    }

    pub fn with_cure(self, cure: &str) -> io::Error {
        io::Error::other(format!("{}; {cure}", io::Error::from(self)))
    }
}

impl From<Failure> for io::Error {
    fn from(Failure { function, code }: Failure) -> Self {
        // SAFETY: DOCA has a static description for every code, known or not.
        let description = unsafe { CStr::from_ptr(doca_error_get_descr(code)) };
        Self::other(format!("{function} failed: {}", description.to_string_lossy()))
    }
}

/// Whether a task was started. If not, the caller tries again after a poll.
pub fn started(outcome: Result<(), Failure>) -> io::Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(failure) if failure.is_busy() => Ok(false),
        Err(failure) => Err(failure.into()),
    }
}

pub type Destroy<T> = unsafe extern "C" fn(*mut T) -> Code;

/// An object that DOCA made and this process must destroy.
pub struct Owned<T> {
    raw: *mut T,
    destroy: Destroy<T>,
    origin: Origin,
}

impl<T> Owned<T> {
    /// # Safety
    /// `raw` is live, nobody else destroys it, and `destroy` is the function that does.
    pub unsafe fn new(raw: *mut T, destroy: Destroy<T>) -> Self {
        Self { raw, destroy, origin: Origin::here() }
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }

    /// A forked child shares the device's queues with its parent, which still needs them.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Destroys it now. Returns false if it lives on, so that what it uses must be leaked.
    ///
    /// # Safety
    /// The object is not used afterwards.
    pub unsafe fn destroy(&mut self) -> bool {
        let raw = std::mem::take(&mut self.raw);
        // SAFETY: `new` vouches for the pair, and taking the pointer prevents a second call.
        !raw.is_null() && !self.is_inherited() && unsafe { (self.destroy)(raw) } == DOCA_SUCCESS
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing follows a drop.
        unsafe { self.destroy() };
    }
}
