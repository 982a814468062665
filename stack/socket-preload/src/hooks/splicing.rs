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

use super::one_part;
use crate::buffers::Buffers;
use crate::poll::{self, Source};
use crate::socket::{Blocking, OUTPUT, Socket};
use crate::{Result, borrow, real, table};

const CHUNK: usize = 2 * BLOCK;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendfile(
    to: c_int,
    from: c_int,
    offset: *mut off_t,
    len: usize,
) -> isize {
    match (table::socket(to), table::socket(from)) {
        // The kernel judges the descriptors, by sending nothing.
        (Some(_), _) if real::sendfile(to, from, offset, 0) < 0 => -1,
        (Some(socket), _) => real::to_c(from_file(&socket, to, from, offset.as_mut(), len)),
        (_, Some(socket)) if offset.is_null() && is_pipe(to) && len > 0 => {
            real::to_c(to_pipe(&socket, from, to, len, 0))
        }
        _ => real::sendfile(to, from, offset, len),
    }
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
    match (table::socket(from), table::socket(to)) {
        (Some(socket), _) if is_valid && is_pipe(to) => {
            real::to_c(to_pipe(&socket, from, to, len, flags))
        }
        (_, Some(socket)) if is_valid && is_pipe(from) => {
            real::to_c(from_pipe(&socket, to, from, len, flags))
        }
        _ => real::splice(from, from_offset, to, to_offset, len, flags),
    }
}

fn is_pipe(fd: c_int) -> bool {
    fstat(borrow(fd)).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
}

fn is_nonblocking(fd: c_int) -> bool {
    fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
}

unsafe fn send(socket: &Arc<Socket>, fd: c_int, bytes: &[u8], flags: c_int) -> Result<usize> {
    socket.send(fd, Buffers::new(&one_part(bytes.as_ptr().cast(), bytes.len()))?, flags)
}

unsafe fn from_file(
    socket: &Arc<Socket>,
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
        let count = match step.and_then(|_| send_unless_empty(socket, fd, &buffer)) {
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

unsafe fn send_unless_empty(socket: &Arc<Socket>, fd: c_int, bytes: &[u8]) -> Result<usize> {
    if bytes.is_empty() { Ok(0) } else { send(socket, fd, bytes, 0) }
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
    socket: &Arc<Socket>,
    fd: c_int,
    pipe: c_int,
    len: usize,
    flags: c_uint,
) -> Result<usize> {
    let takes_any_size = is_nonblocking(pipe);
    await_pipe(pipe, POLLOUT, !takes_any_size && flags & libc::SPLICE_F_NONBLOCK == 0)?;
    let mut buffer = Vec::<u8>::with_capacity(CHUNK.min(len));
    let room = one_part(buffer.as_mut_ptr().cast(), CHUNK.min(len));
    buffer.set_len(socket.receive(fd, Buffers::new(&room)?, MSG_PEEK)?);
    let mut moved = 0;
    // A blocking pipe that is writable is sure to take only this much at once.
    for part in buffer.chunks(if takes_any_size { CHUNK } else { PIPE_BUF }) {
        if moved > 0 && poll::now(pipe, POLLOUT) != POLLOUT {
            break;
        }
        moved += rustix::io::write(borrow(pipe), part)?;
    }
    if moved > 0 {
        socket.receive(
            fd,
            Buffers::new(&one_part(null_mut(), moved))?,
            MSG_TRUNC | MSG_DONTWAIT,
        )?;
    }
    Ok(moved)
}

/// Bytes cannot go back into a pipe. So only a writable socket gets any, and it must take them.
unsafe fn from_pipe(
    socket: &Arc<Socket>,
    fd: c_int,
    pipe: c_int,
    len: usize,
    flags: c_uint,
) -> Result<usize> {
    let may_block = !is_nonblocking(pipe) && flags & libc::SPLICE_F_NONBLOCK == 0;
    if await_pipe(pipe, POLLIN, may_block)? == POLLHUP {
        return Ok(0);
    }
    let (mut blocking, mut moved) = (Blocking::new(socket, fd, OUTPUT, 0), 0);
    let mut buffer = vec![0; BLOCK.min(len)];
    while moved < len && poll::now(pipe, POLLIN) & POLLIN != 0 {
        let mut step = || {
            if socket.events(socket.ask_kernel(blocking.fd)) & POLLOUT == 0 {
                blocking.wait(moved > 0).inspect_err(|_| socket.note_stall())?;
            }
            // Sending nothing brings out an error while the pipe still has the bytes.
            send(socket, blocking.fd, &[], MSG_DONTWAIT)?;
            let most = if socket.is_settled() { BLOCK } else { PIPE_BUF }.min(len - moved);
            let count = rustix::io::read(borrow(pipe), &mut buffer[..most])?;
            send_all(socket, blocking.fd, &buffer[..count]).map(|()| count)
        };
        match step() {
            Ok(count) => moved += count,
            Err(error) if moved == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(moved)
}

unsafe fn send_all(socket: &Arc<Socket>, fd: c_int, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match send(socket, fd, bytes, MSG_DONTWAIT) {
            Err(Errno::AGAIN) => {
                let mut fds = [libc::pollfd { fd, events: OUTPUT, revents: 0 }];
                let _ = poll::wait(&mut fds, &[(0, Source::Socket(socket.clone()))], NEVER, None);
            }
            sent => bytes = &bytes[sent?..],
        }
    }
    Ok(())
}
