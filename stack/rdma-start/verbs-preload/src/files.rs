//! Answers a verb's reads of procfs and sysfs from memory.
//!
//! libibverbs reads an attribute with `openat`, `read` and `close`. Providers use `fopen`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::{Cursor, Read};
use std::ptr::null_mut;

use libc::FILE;
use offpath_verbs_cache::{Answer, Content, is_cacheable};

use crate::real::{set_errno, stand_ins};
use crate::{call, session};

/// Above the highest descriptor that Linux can give.
const STAND_IN: c_int = c_int::MAX;

stand_ins! {
    openat(folder: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |real| open_descriptor(path, flags).unwrap_or_else(real);
    openat64(folder: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int =
        |real| open_descriptor(path, flags).unwrap_or_else(real);
    fopen(path: *const c_char, mode: *const c_char) -> *mut FILE =
        |real| open_stream(path, mode).unwrap_or_else(real);
    fopen64(path: *const c_char, mode: *const c_char) -> *mut FILE =
        |real| open_stream(path, mode).unwrap_or_else(real);
    read(fd: c_int, to: *mut c_void, len: usize) -> isize =
        |real| take(fd, to, len).unwrap_or_else(real);
    __read_chk(fd: c_int, to: *mut c_void, len: usize, room: usize) -> isize =
        |real| take(fd, to, len.min(room)).unwrap_or_else(real);
    close(fd: c_int) -> c_int = |real| release(fd).unwrap_or_else(real);
}

/// `None` leaves it to libc.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn look_up(path: *const c_char) -> Option<Content> {
    call::with(|call| {
        // SAFETY: by this function's contract.
        let path = unsafe { CStr::from_ptr(path.as_ref()?) }.to_str().ok()?;
        if path.ends_with(".driver") {
            call.settings.push(path.into());
        }
        if !path.starts_with("/proc/") && !path.starts_with("/sys/") {
            return None;
        }
        let may_ask = is_cacheable(path) && call.open.is_none();
        let (list, content) = match may_ask.then(|| session::with(|it| it.read(path))?).flatten() {
            Some(Answer::Cached(content)) => (&mut call.record.cached, Some(content)),
            Some(Answer::Fresh(content)) => (&mut call.record.read, Some(content)),
            None => (&mut call.record.read, None),
        };
        list.push(path.into());
        content
    })?
}

/// # Safety
/// As for `openat`.
unsafe fn open_descriptor(path: *const c_char, flags: c_int) -> Option<c_int> {
    if flags & !libc::O_CLOEXEC != libc::O_RDONLY {
        return None;
    }
    // SAFETY: by this function's contract.
    let Some(bytes) = (unsafe { look_up(path) })? else {
        set_errno(libc::ENOENT);
        return Some(-1);
    };
    call::with(|call| call.open = Some(Cursor::new(bytes))).map(|()| STAND_IN)
}

/// # Safety
/// As for `fopen`.
unsafe fn open_stream(path: *const c_char, mode: *const c_char) -> Option<*mut FILE> {
    call::with(|_| ())?;
    // SAFETY: both are C strings, by this function's contract. The stream has a buffer of its own,
    // with room for the bytes and the NUL that it adds.
    unsafe {
        if !matches!(CStr::from_ptr(mode).to_bytes(), b"r" | b"re") {
            return None;
        }
        let Some(bytes) = look_up(path)? else {
            set_errno(libc::ENOENT);
            return Some(null_mut());
        };
        let stream = libc::fmemopen(null_mut(), bytes.len() + 1, c"w+".as_ptr());
        if stream.is_null() {
            return None;
        }
        libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream);
        libc::rewind(stream);
        Some(stream)
    }
}

/// # Safety
/// As for `read`.
#[inline]
unsafe fn take(fd: c_int, to: *mut c_void, len: usize) -> Option<isize> {
    if fd != STAND_IN {
        return None;
    }
    call::with(|call| {
        let file = call.open.as_mut()?;
        // SAFETY: by this function's contract, there is room for `len` bytes.
        let to = unsafe { std::slice::from_raw_parts_mut(to.cast(), len) };
        file.read(to).ok().map(|count| count as isize)
    })?
}

#[inline]
fn release(fd: c_int) -> Option<c_int> {
    if fd != STAND_IN {
        return None;
    }
    call::with(|call| call.open.take())?.map(|_| 0)
}
