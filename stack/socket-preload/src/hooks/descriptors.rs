//! Closing and duplicating descriptors, by libc's functions or through its `syscall`.

use std::ffi::{c_int, c_long, c_uint};

use rustix::io::Errno;

use crate::table::{self, Entry};
use crate::{process, real};

fn is_hidden(fd: c_int) -> bool {
    matches!(table::get(fd), Some(Entry::Hidden))
}

/// Changes an entry, unless the table is a parent's.
fn set(fd: c_int, entry: Option<Entry>) -> Option<Entry> {
    let changes = entry.is_some() || table::has(fd);
    if changes && process::owns_memory() { table::set(fd, entry) } else { None }
}

/// Call it with an entry whose descriptor the kernel has closed.
fn closed(entry: Option<Entry>) {
    if let Some(Entry::Socket(socket)) = entry {
        socket.note_close();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    if is_hidden(fd) {
        return real::fail(Errno::BADF) as c_int;
    }
    // Once it is closed, another thread may get its number.
    let entry = set(fd, None);
    if let Some(Entry::Socket(socket)) = &entry {
        socket.outlive(fd);
    }
    let result = real::from_c(real::close(fd) as isize);
    closed(entry);
    real::to_c(result) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let close = |first: c_uint, last: c_uint| {
        let arguments = [first.into(), last.into(), flags.into(), 0, 0, 0];
        real::syscall(libc::SYS_close_range, arguments) as c_int
    };
    let clamp = |fd: c_uint| fd.min(table::LIMIT as c_uint) as c_int;
    if flags as c_uint & libc::CLOSE_RANGE_CLOEXEC != 0 || first > last {
        return close(first, last);
    }
    let mut next = first;
    for (fd, _) in table::within(clamp(first)..=clamp(last)) {
        if next < fd as c_uint && close(next, fd as c_uint - 1) < 0 {
            return -1;
        }
        self::close(fd);
        next = fd as c_uint + 1;
    }
    if next <= last { close(next, last) } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closefrom(first: c_int) {
    close_range(first.max(0) as c_uint, c_uint::MAX, 0);
}

/// Lets the new descriptor that `duplicate` makes share the old one's entry.
fn duplicated(fd: c_int, duplicate: impl FnOnce() -> c_int) -> c_int {
    let entry = table::checked(fd).filter(|entry| !matches!(entry, Entry::Hidden));
    let new = duplicate();
    if new >= 0 && new != fd {
        closed(set(new, entry));
    }
    new
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dup(fd: c_int) -> c_int {
    duplicated(fd, || real::dup(fd))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dup2(fd: c_int, new: c_int) -> c_int {
    if is_hidden(new) {
        return real::fail(Errno::BUSY) as c_int;
    }
    duplicated(fd, || real::dup2(fd, new))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int {
    if is_hidden(new) {
        return real::fail(Errno::BUSY) as c_int;
    }
    duplicated(fd, || real::dup3(fd, new, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fcntl(fd: c_int, command: c_int, argument: c_long) -> c_int {
    let call = || real::fcntl(fd, command, argument);
    let duplicates = [libc::F_DUPFD, libc::F_DUPFD_CLOEXEC].contains(&command);
    if duplicates { duplicated(fd, call) } else { call() }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fcntl64(fd: c_int, command: c_int, argument: c_long) -> c_int {
    fcntl(fd, command, argument)
}

/// libuv, and so Node.js, closes sockets this way.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    match number {
        libc::SYS_close if table::has(a as c_int) => close(a as c_int).into(),
        libc::SYS_close_range => close_range(a as c_uint, b as c_uint, c as c_int).into(),
        libc::SYS_dup3 => dup3(a as c_int, b as c_int, c as c_int).into(),
        libc::SYS_accept4 => super::connection::accept4(a as _, b as _, c as _, d as _).into(),
        // io_uring would reach sockets and epoll behind the library's back. Programs do without
        // it, as they must in most containers.
        libc::SYS_io_uring_setup => real::fail(Errno::NOSYS) as c_long,
        _ => real::syscall(number, [a, b, c, d, e, f]),
    }
}
