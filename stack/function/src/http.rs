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
    let len = body.len();
    match finish_response(&mut body, len, status, headers) {
        Ok(()) => Ok(body),
        Err(error) if error.kind() == ErrorKind::InvalidInput => Err(Error::Failed),
        Err(_) => Err(Error::TooLarge),
    }
}
