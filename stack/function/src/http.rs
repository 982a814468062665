//! Requests that came through the gateway, and responses for it.
//!
//! ```no_run
//! use offpath_function::{Error, Function, Request, http};
//!
//! let function = Function::attach()?;
//! function.serve(async |request: Request| {
//!     let path = http::Request::parse(&request.payload).ok_or(Error::Failed)?.path();
//!     http::respond(function.buffer_with(path.as_bytes())?, 200, &[("Content-Type", "text/plain")])
//! });
//! # Ok::<(), std::io::Error>(())
//! ```

use std::io::ErrorKind;

use offpath_http::envelope::finish_response;
pub use offpath_http::envelope::{Headers, Request};

use crate::{Buffer, Error, Result};

/// Turns a buffer that holds a body into a response. The gateway adds the length and the date.
///
/// Fails with [`Error::TooLarge`] if the headers do not fit behind the body, and with
/// [`Error::Failed`] if one of them is not a valid header.
pub fn respond(mut body: Buffer, status: u16, headers: &[(&str, &str)]) -> Result<Buffer> {
    respond_in_place(&mut body, status, headers).map(|()| body)
}

/// Like [`respond`]. After an error the buffer holds the body again.
pub fn respond_in_place(body: &mut Buffer, status: u16, headers: &[(&str, &str)]) -> Result<()> {
    let len = body.len();
    let Err(error) = finish_response(body, len, status, headers) else { return Ok(()) };
    body.set_len(len)?;
    Err(if error.kind() == ErrorKind::InvalidInput { Error::Failed } else { Error::TooLarge })
}
