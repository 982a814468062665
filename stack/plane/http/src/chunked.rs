//! Collects a body that arrives in pieces, chunked (RFC 9112 §7.1) or not.

use crate::head::Framing;
use crate::{Refusal, is_field_value, is_token};

/// The longest chunk-size or trailer line.
const MAX_LINE: usize = 4096;
/// The most bytes of extensions and trailers, which are read and thrown away.
const MAX_IGNORED: usize = 16 << 10;
const MALFORMED: Refusal = Refusal::new(400, "the chunked body is malformed");
pub(crate) const TOO_LARGE: Refusal =
    Refusal::new(413, "the body is longer than the gateway's `max_body`");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Expecting {
    Size,
    Data { left: usize, is_chunk: bool },
    EndOfChunk,
    Trailer,
    Nothing,
}

#[derive(Debug)]
pub struct Body {
    /// What has come, and not been taken out.
    pub bytes: Vec<u8>,
    /// How much more its chunks may have.
    limit: usize,
    ignored: usize,
    expecting: Expecting,
}

impl Body {
    /// A known length must already have been checked against `limit`.
    pub fn new(framing: Framing, limit: usize) -> Self {
        let expecting = match framing {
            Framing::Length(0) => Expecting::Nothing,
            Framing::Length(length) => Expecting::Data { left: length as usize, is_chunk: false },
            Framing::Chunked => Expecting::Size,
        };
        Self { bytes: Vec::new(), limit, ignored: 0, expecting }
    }

    pub fn is_complete(&self) -> bool {
        self.expecting == Expecting::Nothing
    }

    /// Returns how much of `input` it has used.
    pub fn feed(&mut self, input: &[u8]) -> Result<usize, Refusal> {
        let mut rest = input;
        while !self.is_complete() && !rest.is_empty() {
            if let Expecting::Data { left, is_chunk } = self.expecting {
                let (data, after) = rest.split_at(left.min(rest.len()));
                self.bytes.extend(data);
                rest = after;
                self.expecting = match left - data.len() {
                    0 if is_chunk => Expecting::EndOfChunk,
                    0 => Expecting::Nothing,
                    left => Expecting::Data { left, is_chunk },
                };
            } else if let Some(end) = rest.iter().take(MAX_LINE).position(|byte| *byte == b'\n') {
                self.expecting =
                    self.read_line(rest[..end].strip_suffix(b"\r").ok_or(MALFORMED)?)?;
                rest = &rest[end + 1..];
            } else if rest.len() < MAX_LINE {
                break;
            } else {
                return Err(MALFORMED);
            }
        }
        Ok(input.len() - rest.len())
    }

    fn read_line(&mut self, line: &[u8]) -> Result<Expecting, Refusal> {
        let (next, ignored) = match (self.expecting, line) {
            (Expecting::EndOfChunk, []) => (Expecting::Size, line),
            (Expecting::Trailer, []) => (Expecting::Nothing, line),
            (Expecting::Trailer, _) => {
                let colon = line.iter().position(|byte| *byte == b':').unwrap_or(0);
                is_token(&line[..colon]).then_some((Expecting::Trailer, line)).ok_or(MALFORMED)?
            }
            (Expecting::Size, [first, ..]) if first.is_ascii_hexdigit() => self.read_size(line)?,
            _ => return Err(MALFORMED),
        };
        self.ignored += ignored.len();
        if self.ignored > MAX_IGNORED {
            return Err(Refusal::new(431, "chunk extensions and trailers are over 16 KiB"));
        }
        is_field_value(ignored).then_some(next).ok_or(MALFORMED)
    }

    /// What a chunk-size line leads to, and its extensions.
    fn read_size<'a>(&mut self, line: &'a [u8]) -> Result<(Expecting, &'a [u8]), Refusal> {
        let digits = line.iter().map_while(|byte| char::from(*byte).to_digit(16));
        let add = |sum: usize, digit| sum.saturating_mul(16).saturating_add(digit as usize);
        let (size, extensions) = (digits.clone().fold(0, add), &line[digits.count()..]);
        if !matches!(extensions.trim_ascii_start(), [] | [b';', ..]) {
            return Err(MALFORMED);
        }
        match size {
            0 => Ok((Expecting::Trailer, extensions)),
            left => {
                self.limit = self.limit.checked_sub(left).ok_or(TOO_LARGE)?;
                Ok((Expecting::Data { left, is_chunk: true }, extensions))
            }
        }
    }
}
