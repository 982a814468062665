//! `sendfile` and `splice`, which become copies through a buffer.

use std::ffi::{c_int, c_short, c_uint};
use std::ptr::null_mut;
use std::sync::Arc;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, PIPE_BUF, POLLHUP, POLLIN, POLLOUT, off_t};
use offpath_os::clock::NEVER;
use offpath_socket_memory::BLOCK;
use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, OFlags, SeekFrom, fcntl_getfl, fstat, seek};
use rustix::io::Errno;

use super::{one_part, transfer};
use crate::buffers::Buffers;
use crate::socket::Direction::{Input, Output};
use crate::stream::{Blocking, OUTPUT, Stream};
use crate::{Result, borrow, poll, real};

const CHUNK: usize = 2 * BLOCK;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendfile(
    to: c_int,
    from: c_int,
    offset: *mut off_t,
    len: usize,
) -> isize {
    let kernel = || real::sendfile(to, from, offset, len);
    let into_stream = |stream: &_| {
        // The kernel judges the descriptors, by sending nothing.
        let is_valid = real::sendfile(to, from, offset, 0) >= 0;
        Some(if is_valid {
            real::to_c(from_file(stream, to, from, offset.as_mut(), len))
        } else {
            -1
        })
    };
    let out_of_stream = |stream: &_| {
        (offset.is_null() && is_pipe(to) && len > 0)
            .then(|| real::to_c(to_pipe(stream, from, to, len, 0)))
    };
    transfer(to, Output, into_stream, || transfer(from, Input, out_of_stream, kernel))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendfile64(
    to: c_int,
    from: c_int,
    at: *mut off_t,
    len: usize,
) -> isize {
    sendfile(to, from, at, len)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn splice(
    from: c_int,
    from_offset: *mut off_t,
    to: c_int,
    to_offset: *mut off_t,
    len: usize,
    flags: c_uint,
) -> isize {
    // Anything else the kernel refuses, or has nothing to do for.
    let is_valid = from_offset.is_null() && to_offset.is_null() && len > 0;
    let kernel = || real::splice(from, from_offset, to, to_offset, len, flags);
    let into_stream = |it: &_| {
        (is_valid && is_pipe(from)).then(|| real::to_c(from_pipe(it, to, from, len, flags)))
    };
    let out_of_stream =
        |it: &_| (is_valid && is_pipe(to)).then(|| real::to_c(to_pipe(it, from, to, len, flags)));
    transfer(to, Output, into_stream, || transfer(from, Input, out_of_stream, kernel))
}

fn is_pipe(fd: c_int) -> bool {
    fstat(borrow(fd)).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
}

fn is_nonblocking(fd: c_int) -> bool {
    fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
}

unsafe fn send(stream: &Arc<Stream>, fd: c_int, bytes: &[u8], flags: c_int) -> Result<usize> {
    stream.send(fd, Buffers::new(&one_part(bytes.as_ptr().cast(), bytes.len()))?, flags)
}

unsafe fn from_file(
    stream: &Arc<Stream>,
    fd: c_int,
    file: c_int,
    offset: Option<&mut off_t>,
    len: usize,
) -> Result<usize> {
    let file = borrow(file);
    let start = match &offset {
        Some(offset) => **offset as u64,
        None => seek(file, SeekFrom::Current(0)).map_err(|_| Errno::INVAL)?,
    };
    let (mut buffer, mut sent) = (Vec::with_capacity(CHUNK.min(len)), 0);
    while sent < len {
        buffer.clear();
        let step = rustix::io::pread(file, spare_capacity(&mut buffer), start + sent as u64);
        buffer.truncate(len - sent);
        let count = match step.and_then(|_| send_unless_empty(stream, fd, &buffer)) {
            Err(error) if sent == 0 => return Err(error),
            other => other.unwrap_or(0),
        };
        sent += count;
        if count == 0 || count < buffer.len() {
            break;
        }
    }
    match offset {
        Some(offset) => *offset += sent as off_t,
        None => _ = seek(file, SeekFrom::Start(start + sent as u64))?,
    }
    Ok(sent)
}

unsafe fn send_unless_empty(stream: &Arc<Stream>, fd: c_int, bytes: &[u8]) -> Result<usize> {
    if bytes.is_empty() { Ok(0) } else { send(stream, fd, bytes, 0) }
}

/// Waits for a pipe as `splice` does, and gives its events.
unsafe fn await_pipe(pipe: c_int, events: c_short, may_block: bool) -> Result<c_short> {
    let mut fd = libc::pollfd { fd: pipe, events, revents: 0 };
    match real::from_c(real::poll(&mut fd, 1, if may_block { -1 } else { 0 }) as isize)? {
        0 => Err(Errno::AGAIN),
        _ => Ok(fd.revents),
    }
}

/// Input is only peeked at until the pipe has taken it.
unsafe fn to_pipe(
    stream: &Arc<Stream>,
    fd: c_int,
    pipe: c_int,
    len: usize,
    flags: c_uint,
) -> Result<usize> {
    let takes_any_size = is_nonblocking(pipe);
    await_pipe(pipe, POLLOUT, !takes_any_size && flags & libc::SPLICE_F_NONBLOCK == 0)?;
    let mut buffer = Vec::<u8>::with_capacity(CHUNK.min(len));
    let room = one_part(buffer.as_mut_ptr().cast(), CHUNK.min(len));
    buffer.set_len(stream.receive(fd, Buffers::new(&room)?, MSG_PEEK)?);
    let mut moved = 0;
    // A blocking pipe that is writable is sure to take only this much at once.
    for part in buffer.chunks(if takes_any_size { CHUNK } else { PIPE_BUF }) {
        if moved > 0 && poll::now(pipe, POLLOUT) != POLLOUT {
            break;
        }
        moved += rustix::io::write(borrow(pipe), part)?;
    }
    if moved > 0 {
        stream.receive(
            fd,
            Buffers::new(&one_part(null_mut(), moved))?,
            MSG_TRUNC | MSG_DONTWAIT,
        )?;
    }
    Ok(moved)
}

/// Bytes cannot go back into a pipe. So only a writable socket gets any, and it must take them.
unsafe fn from_pipe(
    stream: &Arc<Stream>,
    fd: c_int,
    pipe: c_int,
    len: usize,
    flags: c_uint,
) -> Result<usize> {
    let may_block = !is_nonblocking(pipe) && flags & libc::SPLICE_F_NONBLOCK == 0;
    if await_pipe(pipe, POLLIN, may_block)? == POLLHUP {
        return Ok(0);
    }
    let (mut blocking, mut moved) = (Blocking::new(stream, fd, OUTPUT, 0), 0);
    let mut buffer = vec![0; BLOCK.min(len)];
    while moved < len && poll::now(pipe, POLLIN) & POLLIN != 0 {
        let mut step = || {
            if stream.events(stream.ask_kernel(blocking.fd)) & POLLOUT == 0 {
                blocking.wait(moved > 0).inspect_err(|_| stream.note_stall())?;
            }
            // Sending nothing brings out an error while the pipe still has the bytes.
            send(stream, blocking.fd, &[], MSG_DONTWAIT)?;
            let most = if stream.is_settled(OUTPUT) { BLOCK } else { PIPE_BUF }.min(len - moved);
            let count = rustix::io::read(borrow(pipe), &mut buffer[..most])?;
            send_all(stream, blocking.fd, &buffer[..count]).map(|()| count)
        };
        match step() {
            Ok(count) => moved += count,
            Err(error) if moved == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(moved)
}

unsafe fn send_all(stream: &Arc<Stream>, fd: c_int, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match send(stream, fd, bytes, MSG_DONTWAIT) {
            Err(Errno::AGAIN) => {
                let mut fds = [libc::pollfd { fd, events: OUTPUT, revents: 0 }];
                let _ = poll::wait(&mut fds, &[(0, stream.clone())], NEVER, None);
            }
            sent => bytes = &bytes[sent?..],
        }
    }
    Ok(())
}
