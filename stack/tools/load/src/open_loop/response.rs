//! Finds the end of a response (RFC 9112 §6.3), and keeps none of its body. It does no IO.

use anyhow::{Context, Result, anyhow, bail, ensure};
use httparse::{EMPTY_HEADER, Header, Status};

const MAX_HEADERS: usize = 256;
/// Of a head, a chunk's size line or the trailers.
const LONGEST_PART_KIB: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Expecting {
    #[default]
    Head,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    EndOfChunk,
    Trailers,
    Close,
    Nothing,
}

#[derive(Debug, Default)]
pub struct Response {
    is_to_head: bool,
    expecting: Expecting,
    /// The start of a part whose end has not come.
    unread: Vec<u8>,
    status: u16,
    keeps_alive: bool,
}

/// The items of all headers of this name.
fn items<'a>(headers: &'a [Header], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let named = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    named.flat_map(|header| header.value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

fn framing(headers: &[Header]) -> Result<Expecting> {
    if let Some(coding) = items(headers, "transfer-encoding").last() {
        let is_chunked = coding.eq_ignore_ascii_case(b"chunked");
        return Ok(if is_chunked { Expecting::ChunkSize } else { Expecting::Close });
    }
    let mut lengths = items(headers, "content-length");
    let Some(first) = lengths.next() else { return Ok(Expecting::Close) };
    ensure!(lengths.all(|other| other == first), "its Content-Length values conflict");
    let length = str::from_utf8(first).ok().and_then(|digits| digits.parse().ok());
    Ok(match length.context("its Content-Length is not a number")? {
        0 => Expecting::Nothing,
        length => Expecting::Body(length),
    })
}

impl Response {
    pub fn new(is_to_head: bool) -> Self {
        Self { is_to_head, ..Self::default() }
    }

    /// Returns the status, once the response is whole.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<Option<u16>> {
        let mut joined = std::mem::take(&mut self.unread);
        let mut rest = bytes;
        if !joined.is_empty() {
            joined.extend_from_slice(bytes);
            rest = &joined;
        }
        while self.expecting != Expecting::Nothing && !rest.is_empty() {
            let Some(used) = self.read_part(rest).context("a response is malformed")? else {
                let is_short = rest.len() <= LONGEST_PART_KIB << 10;
                ensure!(is_short, "a response has over {LONGEST_PART_KIB} KiB of headers");
                break;
            };
            rest = &rest[used..];
        }
        self.unread = rest.into();
        Ok((self.expecting == Expecting::Nothing).then_some(self.status))
    }

    /// Returns the status, if the server's closing the connection has ended the response.
    pub fn close(&self) -> Result<u16> {
        let is_whole = self.expecting == Expecting::Close;
        ensure!(is_whole, "the server closed a connection before it had answered in full");
        Ok(self.status)
    }

    /// Whether the connection can take another request. Bytes beyond the response rule that out.
    pub fn leaves_connection_usable(&self) -> bool {
        self.expecting == Expecting::Nothing && self.keeps_alive && self.unread.is_empty()
    }

    /// Returns how much of `input` it has used, or `None` if it needs more.
    fn read_part(&mut self, input: &[u8]) -> Result<Option<usize>> {
        let all = input.len();
        let (used, next) = match self.expecting {
            Expecting::Head => return self.read_head(input),
            Expecting::Body(left) if left > all as u64 => (all, Expecting::Body(left - all as u64)),
            Expecting::Body(left) => (left as usize, Expecting::Nothing),
            Expecting::Chunk(left) if left > all as u64 => {
                (all, Expecting::Chunk(left - all as u64))
            }
            Expecting::Chunk(left) => (left as usize, Expecting::EndOfChunk),
            Expecting::ChunkSize => {
                match httparse::parse_chunk_size(input).map_err(|error| anyhow!("{error}"))? {
                    Status::Partial => return Ok(None),
                    Status::Complete((used, 0)) => (used, Expecting::Trailers),
                    Status::Complete((used, size)) => (used, Expecting::Chunk(size)),
                }
            }
            Expecting::EndOfChunk => match input {
                [b'\r'] => return Ok(None),
                [b'\r', b'\n', ..] => (2, Expecting::ChunkSize),
                _ => bail!("a chunk is longer than its size"),
            },
            Expecting::Trailers => {
                match httparse::parse_headers(input, &mut [EMPTY_HEADER; MAX_HEADERS])? {
                    Status::Partial => return Ok(None),
                    Status::Complete((used, _)) => (used, Expecting::Nothing),
                }
            }
            Expecting::Close | Expecting::Nothing => (all, self.expecting),
        };
        self.expecting = next;
        Ok(Some(used))
    }

    fn read_head(&mut self, input: &[u8]) -> Result<Option<usize>> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut headers);
        let Status::Complete(used) = head.parse(input)? else { return Ok(None) };
        let says = |option: &[u8]| {
            items(head.headers, "connection").any(|it| it.eq_ignore_ascii_case(option))
        };
        self.status = head.code.expect("a whole head has one");
        // After a 101 the connection speaks another protocol.
        self.keeps_alive = self.status != 101
            && !says(b"close")
            && (head.version == Some(1) || says(b"keep-alive"));
        self.expecting = match self.status {
            101 | 204 | 304 => Expecting::Nothing,
            100..200 => Expecting::Head,
            _ if self.is_to_head => Expecting::Nothing,
            _ => framing(head.headers)?,
        };
        Ok(Some(used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n";

    #[test]
    fn a_response_ends_at_its_last_byte_however_it_is_cut() {
        let chunks = format!("{CHUNKED}2;a=b\r\nno\r\nA\r\n0\r\n\r\n56789\r\n0\r\nSum: 1\r\n\r\n");
        for (is_to_head, text, status, is_usable) in [
            (false, "HTTP/1.1 503 Busy\r\ncontent-length: 2\r\n\r\nno", 503, true),
            (false, &chunks, 200, true),
            (true, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", 200, true),
            (true, CHUNKED, 200, true),
            (false, "HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", 304, true),
            (false, "HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 204 Done\r\n\r\n", 204, true),
            (false, "HTTP/1.1 101 Switching\r\n\r\n", 101, false),
            (false, "HTTP/1.1 204 Done\r\nConnection: a, Close\r\n\r\n", 204, false),
            (false, "HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n", 200, false),
            (false, "HTTP/1.0 204 Done\r\nConnection: keep-alive\r\n\r\n", 204, true),
        ] {
            for size in 1..=text.len() {
                let mut response = Response::new(is_to_head);
                let pieces = text.as_bytes().chunks(size);
                let mut found = Vec::from_iter(pieces.map(|it| response.feed(it).unwrap()));
                assert_eq!(found.pop(), Some(Some(status)), "{text:?}");
                assert!(found.iter().all(Option::is_none), "{text:?}");
                assert_eq!(response.leaves_connection_usable(), is_usable, "{text:?}");
            }
        }
    }

    #[test]
    fn a_close_ends_only_a_response_that_has_no_length() {
        let closed_after = |text: &str| {
            let mut response = Response::new(false);
            assert_eq!(response.feed(text.as_bytes()).unwrap(), None);
            response.close().ok()
        };
        assert_eq!(closed_after("HTTP/1.1 200 OK\r\n\r\nall of it"), Some(200));
        for text in ["", "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nno", CHUNKED] {
            assert_eq!(closed_after(text), None);
        }
    }

    #[test]
    fn a_malformed_response_is_an_error() {
        for text in [
            "SSH-2.0\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
            &format!("{CHUNKED}1\r\nno\r\n"),
            &format!("{CHUNKED}z\r\n"),
            &format!("HTTP/1.1 200 OK\r\nLong: {}", "a".repeat(LONGEST_PART_KIB << 10)),
        ] {
            assert!(Response::new(false).feed(text.as_bytes()).is_err());
        }
    }
}
