//! Streams on sockets. glibc's own read and write by inner calls that no library can replace.

use std::ffi::{CStr, c_char, c_int, c_void};

use libc::FILE;
use rustix::io::Errno;

use crate::{real, table};

/// Where a `FILE` has its descriptor, which is part of glibc's ABI on 64-bit machines.
const FILENO_OFFSET: usize = 112;

#[repr(C)]
struct Functions {
    read: unsafe extern "C-unwind" fn(*mut c_void, *mut c_void, usize) -> isize,
    write: unsafe extern "C-unwind" fn(*mut c_void, *const c_void, usize) -> isize,
    seek: extern "C" fn(*mut c_void, *mut i64, c_int) -> c_int,
    close: unsafe extern "C-unwind" fn(*mut c_void) -> c_int,
}

unsafe extern "C" {
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: Functions) -> *mut FILE;
    static mut stdin: *mut FILE;
    static mut stdout: *mut FILE;
    static mut stderr: *mut FILE;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE {
    if table::socket(fd).is_some() { open(fd, mode) } else { real::fdopen(fd, mode) }
}

/// For a program that was started on a connection, as by inetd.
pub fn replace_standard_streams() {
    let streams: [(*mut *mut FILE, &CStr); 3] =
        [(&raw mut stdin, c"r"), (&raw mut stdout, c"w"), (&raw mut stderr, c"w")];
    for (fd, (stream, mode)) in (0..).zip(streams).filter(|(fd, _)| table::socket(*fd).is_some()) {
        // SAFETY: the program has not started, so nothing else uses the variable.
        unsafe {
            let ours = open(fd, mode.as_ptr());
            if !ours.is_null() {
                *stream = ours;
                if fd == libc::STDERR_FILENO {
                    libc::setvbuf(ours, std::ptr::null_mut(), libc::_IONBF, 0);
                }
            }
        }
    }
}

unsafe fn open(fd: c_int, mode: *const c_char) -> *mut FILE {
    let stream = fopencookie(fd as usize as _, mode, Functions { read, write, seek, close });
    if !stream.is_null() {
        // So that `fileno` answers.
        stream.byte_add(FILENO_OFFSET).cast::<c_int>().write(fd);
    }
    stream
}

unsafe extern "C-unwind" fn read(fd: *mut c_void, to: *mut c_void, len: usize) -> isize {
    super::reading::read(fd as c_int, to, len)
}

/// glibc takes a short count for an error.
unsafe extern "C-unwind" fn write(fd: *mut c_void, from: *const c_void, len: usize) -> isize {
    let mut done = 0;
    while done < len
        && let count @ 1.. = super::writing::write(fd as c_int, from.add(done), len - done)
    {
        done += count as usize;
    }
    done as isize
}

extern "C" fn seek(_: *mut c_void, _: *mut i64, _: c_int) -> c_int {
    real::fail(Errno::SPIPE) as c_int
}

unsafe extern "C-unwind" fn close(fd: *mut c_void) -> c_int {
    super::descriptors::close(fd as c_int)
}
