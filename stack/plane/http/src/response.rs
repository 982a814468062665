//! Status lines and response headers.

use std::borrow::Cow;
use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::envelope::{Headers, Response};
use crate::head::Manner;
use crate::{is_field_value, is_hop_by_hop, is_token};

/// A response that the gateway gives by itself. Its text never quotes the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    pub cause: Cow<'static, str>,
    /// Such as the `Allow` of a 405.
    pub header: Option<(&'static str, Cow<'static, str>)>,
}

impl Refusal {
    pub const fn new(status: u16, cause: &'static str) -> Self {
        Self { status, cause: Cow::Borrowed(cause), header: None }
    }

    pub fn with(self, name: &'static str, value: Cow<'static, str>) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    pub(crate) fn write(&self, manner: Manner, date: &Date, out: &mut Vec<u8>) {
        write_status(self.status, out);
        out.extend(b"Content-Type: text/plain; charset=utf-8\r\n");
        if self.status == 503 {
            out.extend(b"Retry-After: 1\r\n");
        }
        if let Some((name, value)) = &self.header {
            let _ = write!(out, "{name}: {value}\r\n");
        }
        write_ending(Some(self.cause.len() + 1), manner, date, out);
        if !manner.is_head {
            let _ = writeln!(out, "{}", self.cause);
        }
    }
}

/// The `Date` header, formatted once a second.
#[derive(Debug, Default)]
pub struct Date {
    second: u64,
    line: Vec<u8>,
}

impl Date {
    pub fn set(&mut self, now: SystemTime) {
        let second = now.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs());
        if second != self.second {
            self.second = second;
            self.line.clear();
            let _ = write!(self.line, "Date: {}\r\n", httpdate::HttpDate::from(now));
        }
    }
}

/// Writes the head of a function's response and returns its status and body. Functions are
/// not trusted: anything that could pass for a second response gives `None`, with `out` as it was.
pub(crate) fn write_head<'a>(
    payload: &'a [u8],
    manner: Manner,
    date: &Date,
    copy: &mut Vec<u8>,
    out: &mut Vec<u8>,
) -> Option<(u16, &'a [u8])> {
    let response = Response::parse(payload)?;
    write_fields(response.status, response.headers.0, copy, out)?;
    let has_body = has_body(response.status);
    write_ending(has_body.then_some(response.body.len()), manner, date, out);
    Some((response.status, if has_body && !manner.is_head { response.body } else { &[] }))
}

pub(crate) fn has_body(status: u16) -> bool {
    !matches!(status, 204 | 304)
}

/// The status line and the function's headers, of which it leaves a `copy`.
#[inline]
pub(crate) fn write_fields(
    status: u16,
    headers: &[u8],
    copy: &mut Vec<u8>,
    out: &mut Vec<u8>,
) -> Option<()> {
    (200..600).contains(&status).then_some(())?;
    // The payload may be shared with its tenant, which could change it between check and use.
    copy.clear();
    copy.extend(headers);
    let start = out.len();
    write_status(status, out);
    for (name, value) in Headers(copy).iter() {
        if !is_token(name) || !is_field_value(value) {
            out.truncate(start);
            return None;
        }
        if !is_hop_by_hop(name) && !name.eq_ignore_ascii_case(b"date") {
            [name, b": ", value, b"\r\n"].iter().for_each(|part| out.extend(*part));
        }
    }
    Some(())
}

/// Lets a page of any origin send its request, which must still bring a token.
pub(crate) fn write_preflight(manner: Manner, date: &Date, out: &mut Vec<u8>) {
    write_status(204, out);
    out.extend(b"Access-Control-Allow-Origin: *\r\nAccess-Control-Allow-Methods: *\r\n");
    out.extend(
        b"Access-Control-Allow-Headers: authorization, *\r\nAccess-Control-Max-Age: 600\r\n",
    );
    write_ending(None, manner, date, out);
}

fn write_status(status: u16, out: &mut Vec<u8>) {
    let mut digits = itoa::Buffer::new();
    let parts = ["HTTP/1.1 ", digits.format(status), " ", reason(status), "\r\n"];
    parts.iter().for_each(|part| out.extend(part.as_bytes()));
}

pub(crate) fn write_ending(length: Option<usize>, manner: Manner, date: &Date, out: &mut Vec<u8>) {
    out.extend(&date.line);
    if let Some(length) = length {
        let mut digits = itoa::Buffer::new();
        let parts = ["Content-Length: ", digits.format(length), "\r\n"];
        parts.iter().for_each(|part| out.extend(part.as_bytes()));
    }
    if !manner.keep_alive {
        out.extend(b"Connection: close\r\n");
    } else if manner.is_old {
        out.extend(b"Connection: keep-alive\r\n");
    }
    out.extend(b"\r\n");
}

/// The phrase is optional, so rare statuses go without.
fn reason(status: u16) -> &'static str {
    match status {
        200 => "OK",
        201 => "Created",
        202 => "Accepted",
        204 => "No Content",
        206 => "Partial Content",
        301 => "Moved Permanently",
        302 => "Found",
        303 => "See Other",
        304 => "Not Modified",
        400 => "Bad Request",
        401 => "Unauthorized",
        402 => "Payment Required",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        408 => "Request Timeout",
        413 => "Content Too Large",
        414 => "URI Too Long",
        417 => "Expectation Failed",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        500 => "Internal Server Error",
        501 => "Not Implemented",
        502 => "Bad Gateway",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        505 => "HTTP Version Not Supported",
        _ => "",
    }
}
