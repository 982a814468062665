//! Timeouts as C gives them.

use std::ffi::c_int;

use libc::timespec;
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos, SECOND};

pub fn after_milliseconds(timeout: c_int) -> Nanos {
    Nanos::try_from(timeout).map_or(NEVER, |timeout| clock::now() + timeout * MILLISECOND)
}

/// `None` for a timeout that the kernel refuses, which is then left to say so.
pub fn after(timeout: Option<&timespec>) -> Option<Nanos> {
    let Some(timeout) = timeout else { return Some(NEVER) };
    let nanos = Nanos::try_from(timeout.tv_nsec).ok().filter(|&nanos| nanos < SECOND)?;
    let seconds = Nanos::try_from(timeout.tv_sec).ok()?;
    Some(seconds.saturating_mul(SECOND).saturating_add(clock::now() + nanos))
}
