//! Bearer tokens in the `Authorization` header (RFC 6750).

use std::borrow::Cow;

use crate::Refusal;
use crate::envelope::Headers;

/// Whether `bytes` are a `b64token` (§2.1).
pub fn is_token(bytes: &[u8]) -> bool {
    let padding = bytes.iter().rev().take_while(|byte| **byte == b'=').count();
    let stem = &bytes[..bytes.len() - padding];
    !stem.is_empty() && stem.iter().all(|it| it.is_ascii_alphanumeric() || b"-._~+/".contains(it))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    NoToken,
    Malformed,
    WrongToken,
}

impl From<Denial> for Refusal {
    /// §3.1: a client that has not tried is told of no error.
    fn from(denial: Denial) -> Self {
        let (status, challenge, cause) = match denial {
            Denial::NoToken => (
                401,
                r#"Bearer realm="offpath""#,
                "this route needs the header `Authorization: Bearer TOKEN`",
            ),
            Denial::Malformed => (
                400,
                r#"Bearer realm="offpath", error="invalid_request""#,
                "there must be one Authorization header, of the form `Bearer TOKEN`",
            ),
            Denial::WrongToken => (
                401,
                r#"Bearer realm="offpath", error="invalid_token""#,
                "this route does not accept the token",
            ),
        };
        Self::new(status, cause).with("WWW-Authenticate", Cow::Borrowed(challenge))
    }
}

/// The `Authorization` headers of a request that has not yet been passed on.
pub struct Authorization<'a> {
    /// Header lines, from `start` on.
    pub(crate) meta: &'a mut Vec<u8>,
    pub(crate) start: usize,
}

impl Authorization<'_> {
    /// Demands a token that `accepts` approves, and takes its header out of the request.
    pub fn demand(self, accepts: impl FnOnce(&[u8]) -> bool) -> Result<(), Denial> {
        let (mut found, mut end) = (None, self.start);
        for line in self.meta[self.start..].split_inclusive(|byte| *byte == b'\n') {
            end += line.len();
            for (name, value) in Headers(line).iter() {
                if name.eq_ignore_ascii_case(b"authorization")
                    && found.replace((end - line.len()..end, value)).is_some()
                {
                    return Err(Denial::Malformed);
                }
            }
        }
        let (line, value) = found.ok_or(Denial::NoToken)?;
        let space = value.iter().position(u8::is_ascii_whitespace).unwrap_or(value.len());
        let (scheme, token) = (&value[..space], value[space..].trim_ascii_start());
        if !scheme.eq_ignore_ascii_case(b"bearer") {
            return Err(Denial::NoToken);
        } else if !is_token(token) {
            return Err(Denial::Malformed);
        } else if !accepts(token) {
            return Err(Denial::WrongToken);
        }
        self.meta.drain(line);
        Ok(())
    }
}
