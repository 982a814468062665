//! What only the Python library calls. None of it is in the header, or part of the ABI.

use std::ffi::c_int;

use offpath_function::{Error, Function, Mark, Request, Responder, Target};
use offpath_http::stream;

const IS_PIECE: u8 = 1;
const IS_TRACED: u8 = 2;

pub(crate) fn flags(request: &Request, responder: &Responder) -> u8 {
    let is_piece = request.caller == Target::GATEWAY && stream::is_piece(&request.payload);
    (u8::from(is_piece) * IS_PIECE) | (u8::from(responder.mark().is_some()) * IS_TRACED)
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_take_pieces(function: &Function) -> u16 {
    function.take_pieces()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_buffer_size(function: &Function) -> usize {
    function.buffer_size()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_stay(function: &Function) -> Box<Responder> {
    Box::new(function.stay())
}

/// Calls are part of no trace after this, until `offpath_follow` is given its result.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_take_mark(function: &Function, responder: &Responder) -> u64 {
    function.follow(None);
    responder.mark().map_or(0, |it| u64::from(it.trace.get()) << 32 | u64::from(it.call))
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_follow(function: &Function, mark: u64) {
    function.follow((mark != 0).then(|| Mark::new((mark >> 32) as u32, mark as u32)));
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_fail_because_of(responder: Box<Responder>, status: c_int, culprit: u16) {
    responder.fail_because_of(crate::error_of(status).unwrap_or(Error::Failed), Target(culprit));
}
