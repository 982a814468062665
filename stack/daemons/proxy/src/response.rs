//! Reads the server's response.

use std::io::{self, Write};

use offpath_http::{Body, Framing};

const LONGEST_HEAD: usize = 64 << 10;
const MOST_HEADERS: usize = 128;

pub struct Response {
    pub status: u16,
    /// As lines.
    pub headers: Vec<u8>,
    pub body: Body,
    pub is_reusable: bool,
    /// Whether its body lasts until the connection closes.
    pub is_open_ended: bool,
}

/// Takes a final response's head out of `input`, once that has all of one.
pub fn take_head(input: &mut Vec<u8>) -> io::Result<Option<Response>> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = head.parse(input).map_err(io::Error::other)? else {
        return if input.len() > LONGEST_HEAD {
            Err(io::Error::other("its head is too long"))
        } else {
            Ok(None)
        };
    };
    let status = head.code.unwrap_or_default();
    if status < 200 {
        input.drain(..length);
        return take_head(input);
    }
    let value = |name: &str| {
        let found = head.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
        found.map(|it| String::from_utf8_lossy(it.value).to_ascii_lowercase())
    };
    let size = value("content-length")
        .map(|it| it.trim().parse())
        .transpose()
        .map_err(io::Error::other)?;
    let framing = match value("transfer-encoding") {
        _ if matches!(status, 204 | 304) => Some(Framing::Length(0)),
        Some(coding) if coding.trim() == "chunked" => Some(Framing::Chunked),
        Some(_) => return Err(io::Error::other("it has a transfer coding other than chunked")),
        None => size.map(Framing::Length),
    };
    let mut lines = Vec::new();
    for header in head.headers.iter().filter(|it| !offpath_http::is_hop_by_hop(it.name.as_bytes()))
    {
        [header.name.as_bytes(), b": ", header.value, b"\r\n"]
            .iter()
            .for_each(|it| lines.extend(*it));
    }
    if let Some(Framing::Length(size)) = framing {
        write!(lines, "Content-Length: {size}\r\n")?;
    }
    let closes =
        head.version == Some(0) || value("connection").is_some_and(|it| it.contains("close"));
    let body = Body::new(framing.unwrap_or(Framing::Length(u64::MAX)), usize::MAX);
    input.drain(..length);
    Ok(Some(Response {
        status,
        headers: lines,
        body,
        is_reusable: !closes && framing.is_some(),
        is_open_ended: framing.is_none(),
    }))
}
