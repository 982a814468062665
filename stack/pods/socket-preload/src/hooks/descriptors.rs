//! Closing and duplicating descriptors.

use std::ffi::{c_int, c_long, c_uint};
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, fcntl_getfd};

use super::escape;
use super::escapes::needs_kernel;
use crate::stream::Escape;
use crate::table::{self, Entry};
use crate::{borrow, process, real};

fn is_hidden(fd: c_int) -> bool {
    matches!(table::get(fd), Some(Entry::Hidden))
}

/// Call it before the kernel closes `fd`, since another thread may then get its number. A child of
/// `vfork` leaves its parent's table alone.
fn forget(fd: c_int) -> Option<Entry> {
    let entry = (table::has(fd) && process::owns_memory()).then(|| table::set(fd, None))??;
    if let Entry::Stream(stream) = &entry
        && !stream.outlive(fd)
    {
        if stream.socket.has_one_descriptor() {
            stream.close(fd);
        } else if stream.identity.is_known_as(fd) && stream.is_at(fd) {
            stream.give_back(fd);
        }
    }
    entry.lose_descriptor();
    Some(entry)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    if is_hidden(fd) {
        return real::fail(Errno::BADF) as c_int;
    }
    let entry = forget(fd);
    let result = real::from_c(real::close(fd) as isize);
    drop(entry);
    real::to_c(result) as c_int
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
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
    entry.iter().filter_map(Entry::socket).for_each(|it| _ = it.descriptors.fetch_add(1, Relaxed));
    let new = duplicate();
    real::keeping_errno(|| {
        let is_tracked = new >= 0 && (entry.is_some() || table::has(new)) && process::owns_memory();
        // glibc's streams may use the standard three, and a child of `vfork` is about to run a
        // program.
        if new >= 0 && (new <= libc::STDERR_FILENO || !is_tracked) {
            entry.iter().for_each(|entry| entry.escape(fd, Escape::Sure));
        }
        let unused = if is_tracked { table::set(new, entry) } else { entry };
        unused.inspect(Entry::lose_descriptor);
    });
    new
}

/// `dup2` or `dup3`.
fn duplicated_onto(fd: c_int, new: c_int, duplicate: impl FnOnce() -> c_int) -> c_int {
    let is_open = |fd| fcntl_getfd(borrow(fd)).is_ok();
    if is_hidden(new) {
        return real::fail(Errno::BUSY) as c_int;
    }
    if fd == new || !(table::has(fd) || table::has(new)) || !is_open(fd) {
        return duplicate();
    }
    // A stream of glibc's may be using that number.
    if !table::has(new) && is_open(new) {
        escape(fd, Escape::Sure);
    }
    let _replaced = forget(new);
    duplicated(fd, duplicate)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup(fd: c_int) -> c_int {
    duplicated(fd, || real::dup(fd))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup2(fd: c_int, new: c_int) -> c_int {
    duplicated_onto(fd, new, || real::dup2(fd, new))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int {
    duplicated_onto(fd, new, || real::dup3(fd, new, flags))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn fcntl(fd: c_int, command: c_int, argument: c_long) -> c_int {
    if command == libc::F_SETFL && argument as c_int & libc::O_ASYNC != 0 {
        needs_kernel(fd);
    }
    let call = || real::fcntl(fd, command, argument);
    let duplicates = [libc::F_DUPFD, libc::F_DUPFD_CLOEXEC].contains(&command);
    if duplicates { duplicated(fd, call) } else { call() }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fcntl64(fd: c_int, command: c_int, argument: c_long) -> c_int {
    fcntl(fd, command, argument)
}
