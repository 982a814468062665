//! The C ABI of the function library. `include/offpath.h` is generated from it, and opens with
//! the safety contract of every function here.
//!
//! A `Box` parameter is a pointer that is consumed, a reference one that is borrowed, and `Option`
//! allows NULL; all have the ABI of a plain pointer.
#![allow(unsafe_code, clippy::missing_safety_doc, clippy::boxed_local)]

mod forks;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::slice;
use std::time::Duration;

use offpath_function::{
    Buffer, Call, DEFAULT_TIMEOUT, Error, Event, Function, Responder, Result, Target, http,
};

pub const OFFPATH_ABI_VERSION: c_int = 1;

/// A request or message if `responder` is set, else the end of a detached call.
#[derive(Default)]
#[repr(C)]
pub struct CEvent {
    /// Yours. It is NULL only if `status` is an error.
    payload: Option<Box<Buffer>>,
    /// Pass it to offpath_reply or offpath_fail, once.
    responder: Option<Box<Responder>>,
    /// Of the call.
    tag: u64,
    /// Of the call.
    status: i32,
    /// Of the request. Pass it on to nested calls.
    time_left_ms: u32,
    /// Of the request. For a call that has failed, the function to blame, or else UINT16_MAX.
    caller: u16,
    /// 0 for a message, whose reply is discarded.
    wants_reply: u8,
}

/// Bytes inside a buffer, not terminated.
#[repr(C)]
pub struct Text {
    data: *const c_char,
    len: usize,
}

impl Text {
    fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self { data: bytes.as_ref().as_ptr().cast(), len: bytes.as_ref().len() }
    }
}

#[repr(C)]
pub struct HttpRequest {
    method: Text,
    path: Text,
    query: Text,
    /// Lines of the form "name: value\r\n".
    headers: Text,
    /// At the start of the buffer.
    body: Text,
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

/// Returns the OFFPATH_ABI_VERSION of the library.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_abi_version() -> c_int {
    OFFPATH_ABI_VERSION
}

/// The text is good until this thread next calls offpath_strerror or offpath_attach.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_strerror(status: c_int) -> *const c_char {
    let other = if status == 0 { "success" } else { "unknown status" };
    lend(error_of(status).map_or(other.into(), |error| error.to_string()))
}

/// Attaches as the function that this process was started for. On failure returns NULL and, if
/// `why` is not NULL, points it at a text that lasts like that of offpath_strerror.
///
/// With `start = "fork"` in the manifest, the program's first call is where it forks: the call
/// returns once in each replica. If it has a second thread or a socket by then, or anything else
/// that they would share, they start warm.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_attach(
    why: Option<&mut MaybeUninit<*const c_char>>,
) -> Option<Box<Function>> {
    offpath_os::print_by_lines();
    let attached = Function::attach().map(Box::new);
    attached.map_err(|error| why.map(|why| why.write(lend(error.to_string())))).ok()
}

/// Consumes `function`. The instance leaves once its calls and responders are gone too.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_detach(function: Box<Function>) {
    drop(function);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_resolve(
    function: &Function,
    name: *const c_char,
    target: &mut MaybeUninit<u16>,
) -> c_int {
    // SAFETY: the caller passes a terminated string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    status(&function.resolve(&name).map(|found| target.write(found.0)))
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_name_of(function: &Function, target: u16) -> Text {
    Text::of(function.name_of(Target(target)))
}

/// Takes a buffer from the tenant's pool, with no bytes in it yet.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_alloc(
    function: &Function,
    buffer: &mut MaybeUninit<Option<Box<Buffer>>>,
) -> c_int {
    deliver(function.alloc(), Some(buffer))
}

fn deliver(result: Result<Buffer>, to: Option<&mut MaybeUninit<Option<Box<Buffer>>>>) -> c_int {
    let status = status(&result);
    to.map(|to| to.write(result.ok().map(Box::new)));
    status
}

/// Consumes `buffer`, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_free(buffer: Option<Box<Buffer>>) {
    drop(buffer);
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_data(buffer: &mut Buffer) -> *mut u8 {
    buffer.as_mut_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_len(buffer: &Buffer) -> usize {
    buffer.len()
}

/// Zero for the payload of an empty reply.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_capacity(buffer: &Buffer) -> usize {
    buffer.capacity()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_set_len(buffer: &mut Buffer, len: usize) -> c_int {
    status(&buffer.set_len(len))
}

/// `bytes` must not lie in `buffer` itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_buffer_append(
    buffer: &mut Buffer,
    bytes: *const c_void,
    len: usize,
) -> c_int {
    match len {
        0 => 0,
        _ if len > buffer.capacity() => Error::TooLarge as c_int,
        // SAFETY: the caller passes `len` readable bytes outside the buffer.
        _ => status(&buffer.append(unsafe { slice::from_raw_parts(bytes.cast(), len) })),
    }
}

/// Starts a call and consumes `payload`, which may be NULL for none. Start several to fan out. The
/// result is never NULL: errors come out when the call is waited for.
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

/// Likewise, for a message that gets no reply. The call ends when the receiver has taken it.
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

/// Consumes `call` and blocks until it ends. `reply` may be NULL; *reply is NULL after an error.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_wait(
    call: Box<Call>,
    reply: Option<&mut MaybeUninit<Option<Box<Buffer>>>>,
) -> c_int {
    deliver(call.wait(), reply)
}

/// offpath_wait on each of `count` calls. Returns the first error among them.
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

/// Consumes `call`. Its result will come out of offpath_recv, marked with `tag`.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_detach_call(call: Box<Call>, tag: u64) {
    call.detach(tag);
}

/// Consumes `call` and discards its result. The callee still runs.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_abandon(call: Box<Call>) {
    drop(call);
}

/// Blocks for the next event. OFFPATH_DEADLINE means that none came within `timeout_ms`.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_recv(
    function: &Function,
    event: &mut MaybeUninit<CEvent>,
    timeout_ms: i64,
) -> c_int {
    let next = function.next_event(timeout(timeout_ms)).map(|next| match next {
        Event::Request(request, responder) => CEvent {
            time_left_ms: request.time_left().as_micros().div_ceil(1000) as u32,
            caller: request.caller.0,
            wants_reply: responder.wants_reply().into(),
            payload: Some(Box::new(request.payload)),
            responder: Some(Box::new(responder)),
            ..CEvent::default()
        },
        Event::Finished { tag, result } => CEvent {
            tag,
            status: status(&result),
            caller: result
                .as_ref()
                .err()
                .and_then(|it| function.culprit_of(*it))
                .map_or(u16::MAX, |it| it.0),
            payload: result.ok().map(Box::new),
            ..CEvent::default()
        },
    });
    status(&next.map(|next| event.write(next)))
}

/// Consumes both. `payload` may be NULL for an empty reply.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_reply(responder: Box<Responder>, payload: Option<Box<Buffer>>) {
    responder.reply(Ok(or_empty(payload)));
}

/// Consumes `responder` and ends the call with an error.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_fail(responder: Box<Responder>, status: c_int) {
    responder.reply(Err(error_of(status).unwrap_or(Error::Failed)));
}

/// For an event loop of your own: call offpath_arm, wait at most the milliseconds that it returns
/// (-1 is no limit) for offpath_fd to be readable, call offpath_notify if it is, and in any case
/// call offpath_recv with a timeout of zero until it has nothing.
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

/// OFFPATH_FAILED if `payload` is not a request from the gateway.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_http_parse(
    payload: &Buffer,
    request: &mut MaybeUninit<HttpRequest>,
) -> c_int {
    let parts = http::Request::parse(payload).map(|it| {
        let [method, path, query] = [it.method, it.path(), it.query()].map(Text::of);
        let (headers, body) = (Text::of(it.headers.0), Text::of(it.body));
        request.write(HttpRequest { method, path, query, headers, body })
    });
    status(&parts.ok_or(Error::Failed))
}

/// Turns a buffer that holds a body into a response. `headers` may be NULL, or is name, value,
/// name, value and so on, then NULL. After an error the buffer is as it was.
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
