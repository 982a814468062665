//! The C ABI of the function library. `include/offpath.h` is its documentation, and the safety
//! contract of every function here.
//!
//! A `Box` parameter is a pointer that is consumed, a reference one that is borrowed, and `Option`
//! allows NULL; all have the ABI of a plain pointer.
#![allow(unsafe_code, clippy::missing_safety_doc, clippy::boxed_local)]

mod forks;
mod rdma;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::slice;
use std::time::Duration;

use offpath_function::{
    Buffer, Call, DEFAULT_TIMEOUT, Error, Event, Function, Responder, Result, Target, http,
};

const ABI_VERSION: c_int = 1;

/// Where C wants a result written.
type Out<'a, T> = &'a mut MaybeUninit<T>;

#[derive(Default)]
#[repr(C)]
pub struct CEvent {
    payload: Option<Box<Buffer>>,
    responder: Option<Box<Responder>>,
    tag: u64,
    status: i32,
    time_left_ms: u32,
    caller: u16,
    wants_reply: bool,
}

#[repr(C)]
pub struct Text(*const u8, usize);

impl Text {
    fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().as_ptr(), bytes.as_ref().len())
    }
}

fn status<T>(result: &Result<T>) -> c_int {
    result.as_ref().map_or_else(|error| *error as c_int, |_| 0)
}

fn error_of(status: c_int) -> Option<Error> {
    Error::from_code(status.try_into().ok()?)
}

fn timeout(ms: i64) -> Option<Duration> {
    ms.try_into().ok().map(Duration::from_millis)
}

fn or_empty(payload: Option<Box<Buffer>>) -> Buffer {
    payload.map_or(Buffer::empty(), |payload| *payload)
}

/// Keeps `text` until this thread lends another.
fn lend(text: String) -> *const c_char {
    thread_local!(static LENT: RefCell<CString> = RefCell::default());
    LENT.with_borrow_mut(|lent| {
        *lent = CString::new(text).unwrap_or_default();
        lent.as_ptr()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_abi_version() -> c_int {
    ABI_VERSION
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_strerror(status: c_int) -> *const c_char {
    let other = if status == 0 { "success" } else { "unknown status" };
    lend(error_of(status).map_or(other.into(), |error| error.to_string()))
}

/// Into a pipe, C's `stdout` would hold back what is printed, and lose it at SIGTERM.
fn print_by_lines() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: the stream is libc's own, and keeps its buffer.
    unsafe {
        libc::fflush(stdout);
        libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_attach(why: Option<Out<*const c_char>>) -> Option<Box<Function>> {
    print_by_lines();
    let attached = Function::attach().map(Box::new);
    attached.map_err(|error| why.map(|why| why.write(lend(error.to_string())))).ok()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_detach(_function: Box<Function>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_resolve(
    function: &Function,
    name: *const c_char,
    target: Out<u16>,
) -> c_int {
    // SAFETY: the caller passes a terminated string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    status(&function.resolve(&name).map(|found| target.write(found.0)))
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_name_of(function: &Function, target: u16) -> Text {
    Text::of(function.name_of(Target(target)))
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_alloc(function: &Function, buffer: Out<Option<Box<Buffer>>>) -> c_int {
    deliver(function.alloc(), Some(buffer))
}

fn deliver(result: Result<Buffer>, to: Option<Out<Option<Box<Buffer>>>>) -> c_int {
    let status = status(&result);
    to.map(|to| to.write(result.ok().map(Box::new)));
    status
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_free(_buffer: Option<Box<Buffer>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_data(buffer: &mut Buffer) -> *mut u8 {
    buffer.as_mut_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_len(buffer: &Buffer) -> usize {
    buffer.len()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_capacity(buffer: &Buffer) -> usize {
    buffer.capacity()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_set_len(buffer: &mut Buffer, len: usize) -> c_int {
    status(&buffer.set_len(len))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_buffer_append(
    buffer: &mut Buffer,
    bytes: *const u8,
    len: usize,
) -> c_int {
    match len {
        0 => 0,
        _ if len > buffer.capacity() => Error::TooLarge as c_int,
        // SAFETY: the caller passes `len` readable bytes outside the buffer.
        _ => status(&buffer.append(unsafe { slice::from_raw_parts(bytes, len) })),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_start_call(
    function: &Function,
    target: u16,
    payload: Option<Box<Buffer>>,
    timeout_ms: i64,
) -> Box<Call> {
    let timeout = timeout(timeout_ms).unwrap_or(DEFAULT_TIMEOUT);
    Box::new(function.call_within(Target(target), or_empty(payload), timeout))
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_send(
    function: &Function,
    target: u16,
    payload: Option<Box<Buffer>>,
    timeout_ms: i64,
) -> Box<Call> {
    let timeout = timeout(timeout_ms).unwrap_or(DEFAULT_TIMEOUT);
    Box::new(function.send_within(Target(target), or_empty(payload), timeout))
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_wait(call: Box<Call>, reply: Option<Out<Option<Box<Buffer>>>>) -> c_int {
    deliver(call.wait(), reply)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_join(
    calls: *const Box<Call>,
    count: usize,
    replies: *mut MaybeUninit<Option<Box<Buffer>>>,
) -> c_int {
    let wait = |index| {
        // SAFETY: the caller gives up `count` calls, and has room for as many replies.
        let (call, reply) = unsafe { (calls.add(index).read(), &mut *replies.add(index)) };
        offpath_wait(call, Some(reply))
    };
    (0..count).map(wait).fold(0, |first, next| if first == 0 { next } else { first })
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_detach_call(call: Box<Call>, tag: u64) {
    call.detach(tag);
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_abandon(_call: Box<Call>) {}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_recv(function: &Function, event: Out<CEvent>, timeout_ms: i64) -> c_int {
    let next = function.next_event(timeout(timeout_ms)).map(|next| match next {
        Event::Request(request, responder) => CEvent {
            time_left_ms: request.time_left().as_micros().div_ceil(1000) as u32,
            caller: request.caller.0,
            wants_reply: responder.wants_reply(),
            payload: Some(Box::new(request.payload)),
            responder: Some(Box::new(responder)),
            ..CEvent::default()
        },
        Event::Finished { tag, result } => CEvent {
            tag,
            status: status(&result),
            payload: result.ok().map(Box::new),
            ..CEvent::default()
        },
    });
    status(&next.map(|next| event.write(next)))
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_reply(responder: Box<Responder>, payload: Option<Box<Buffer>>) {
    responder.reply(Ok(or_empty(payload)));
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_fail(responder: Box<Responder>, status: c_int) {
    responder.reply(Err(error_of(status).unwrap_or(Error::Failed)));
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_fd(function: &Function) -> c_int {
    function.as_fd().as_raw_fd()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_arm(function: &Function) -> i64 {
    function.arm().map_or(-1, |timeout| timeout.as_micros().div_ceil(1000) as i64)
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_notify(function: &Function) {
    function.notify();
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_http_parse(payload: &Buffer, request: Out<[Text; 5]>) -> c_int {
    let parts = http::Request::parse(payload).map(|it| {
        let [method, path, query] = [it.method, it.path(), it.query()].map(Text::of);
        request.write([method, path, query, Text::of(it.headers.0), Text::of(it.body)])
    });
    status(&parts.ok_or(Error::Failed))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_http_respond(
    body: &mut Buffer,
    code: u16,
    mut headers: *const *const c_char,
) -> c_int {
    let mut words = Vec::new();
    // SAFETY: the caller passes NULL, or terminated strings followed by NULL.
    unsafe {
        while !headers.is_null() && !headers.read().is_null() {
            words.push(CStr::from_ptr(headers.read()).to_string_lossy());
            headers = headers.add(1);
        }
    }
    let (pairs, []) = words.as_chunks() else { return Error::Failed as c_int };
    let pairs: Vec<_> = pairs.iter().map(|[name, value]| (&**name, &**value)).collect();
    status(&http::respond_in_place(body, code, &pairs))
}
