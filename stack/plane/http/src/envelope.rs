//! An HTTP request or response as the payload of a buffer.
//!
//! ```
//! use offpath_http::envelope::{Response, finish_response};
//!
//! let mut payload = b"<h1>Hello</h1>".to_vec();
//! finish_response(&mut payload, 14, 200, &[("Content-Type", "text/html")])?;
//! assert_eq!(Response::parse(&payload).unwrap().body, b"<h1>Hello</h1>");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The body comes first, so a function can write a page before it knows the status, or turn a
//! request into a response without moving a byte. Headers are `name: value\r\n` lines.
//!
//! | | Layout; the last eight bytes are little-endian |
//! |-|-|
//! | request | body, method, target, headers, body length (4), target length (2), method length (1), `Q` |
//! | response | body, headers, body length (4), status (2), zero, `S` |

use std::io::{self, Write};

use crate::{is_field_value, is_token};

pub(crate) const TRAILER: usize = 8;

pub(crate) fn trailer(body: usize, short: u16, byte: u8, tag: u8) -> [u8; TRAILER] {
    let ([a, b, c, d], [e, f]) = ((body as u32).to_le_bytes(), short.to_le_bytes());
    [a, b, c, d, e, f, byte, tag]
}

/// What ends a response, after its body and its header lines.
pub fn response_trailer(body_len: usize, status: u16) -> [u8; TRAILER] {
    trailer(body_len, status, 0, b'S')
}

/// The body, what follows it, and the trailer's two small fields.
fn open(payload: &[u8], tag: u8) -> Option<(&[u8], &[u8], u16, u8)> {
    let (front, &[a, b, c, d, e, f, byte, found]) = payload.split_last_chunk()?;
    let (body, rest) = front.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)?;
    (found == tag).then_some((body, rest, u16::from_le_bytes([e, f]), byte))
}

/// Header lines.
#[derive(Clone, Copy, Debug)]
pub struct Headers<'a>(pub &'a [u8]);

impl<'a> Headers<'a> {
    /// Names and values, in order. A line with no colon comes as a value with an empty name.
    pub fn iter(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.0.split_inclusive(|byte| *byte == b'\n').map(|line| {
            match line.iter().position(|byte| *byte == b':') {
                Some(colon) => (&line[..colon], line[colon + 1..].trim_ascii()),
                None => (&line[..0], line),
            }
        })
    }

    /// Every value of the header `name`, in any case, that is UTF-8.
    pub fn all(self, name: &str) -> impl Iterator<Item = &'a str> {
        let named = self.iter().filter(|(found, _)| found.eq_ignore_ascii_case(name.as_bytes()));
        named.filter_map(|(_, value)| str::from_utf8(value).ok())
    }

    pub fn get(self, name: &str) -> Option<&'a str> {
        self.all(name).next()
    }
}

/// A request from the gateway. `HEAD` arrives as `GET`, and a chunked body arrives whole.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub method: &'a str,
    /// Path and query, still percent-encoded.
    pub target: &'a str,
    pub headers: Headers<'a>,
    pub body: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        Self::tagged(payload, b'Q')
    }

    /// The head of one whose body [follows in pieces](crate::stream).
    pub fn parse_head(payload: &'a [u8]) -> Option<Self> {
        Self::tagged(payload, crate::stream::OPEN)
    }

    #[inline]
    fn tagged(payload: &'a [u8], tag: u8) -> Option<Self> {
        let (body, rest, target, method) = open(payload, tag)?;
        let (method, rest) = rest.split_at_checked(method.into())?;
        let (target, headers) = rest.split_at_checked(target.into())?;
        let (method, target) = (str::from_utf8(method).ok()?, str::from_utf8(target).ok()?);
        Some(Self { method, target, headers: Headers(headers), body })
    }

    pub fn path(&self) -> &'a str {
        self.target.split_once('?').map_or(self.target, |(path, _)| path)
    }

    /// What follows the `?`, or nothing.
    pub fn query(&self) -> &'a str {
        self.target.split_once('?').map_or("", |(_, query)| query)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Response<'a> {
    pub status: u16,
    pub headers: Headers<'a>,
    pub body: &'a [u8],
}

impl<'a> Response<'a> {
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        let (body, headers, status, _) = open(payload, b'S')?;
        Some(Self { status, headers: Headers(headers), body })
    }
}

/// Makes a response of `payload`, which holds a body of `body_len` bytes and nothing else.
///
/// A header that would break out of its line is refused with `InvalidInput`.
pub fn finish_response(
    payload: &mut impl Write,
    body_len: usize,
    status: u16,
    headers: &[(&str, &str)],
) -> io::Result<()> {
    for (name, value) in headers {
        if !is_token(name.as_bytes()) || !is_field_value(value.as_bytes()) {
            let message = format!("{name:?}: {value:?} is not a valid header");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        [*name, ": ", value, "\r\n"].iter().try_for_each(|it| payload.write_all(it.as_bytes()))?;
    }
    payload.write_all(&response_trailer(body_len, status))
}
