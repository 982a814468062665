//! The request line and headers, and what they say about the rest of the message.

use std::mem::MaybeUninit;

use httparse::{Error, Header, Status};

use crate::{Peer, Refusal, is_hop_by_hop};

const MAX_HEADERS: usize = 128;
const MAX_METHOD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
}

/// How a request wants to be answered.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Manner {
    pub is_head: bool,
    pub is_old: bool,
    pub keep_alive: bool,
}

/// A head whose method, target and end-to-end headers have been written to a `meta` buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    /// How many bytes of input it took.
    pub len: usize,
    pub method_len: usize,
    pub target_len: usize,
    pub framing: Framing,
    pub expects_continue: bool,
    pub has_traceparent: bool,
    pub manner: Manner,
}

const fn bad(reason: &'static str) -> Refusal {
    Refusal::new(400, reason)
}

/// Returns `None` until the whole head is there.
pub(crate) fn parse(
    input: &[u8],
    limit: usize,
    peer: Option<&Peer>,
    meta: &mut Vec<u8>,
) -> Result<Option<Head>, Refusal> {
    let window = &input[..input.len().min(limit)];
    let mut storage = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    let len = match request.parse_with_uninit_headers(window, &mut storage) {
        Ok(Status::Complete(len)) => len,
        Ok(Status::Partial) if window.len() < limit => return Ok(None),
        Ok(Status::Partial) if request.method.is_some() && request.path.is_none() => {
            return Err(Refusal::new(414, "the target is longer than the gateway's `max_head`"));
        }
        Ok(Status::Partial) => {
            return Err(Refusal::new(431, "the headers are longer than the gateway's `max_head`"));
        }
        Err(Error::TooManyHeaders) => return Err(Refusal::new(431, "there are over 128 headers")),
        Err(Error::Version) if names_another_version(window) => {
            return Err(Refusal::new(505, "only HTTP/1.0 and HTTP/1.1 are spoken here"));
        }
        Err(_) => return Err(bad("the request line or a header is malformed")),
    };
    let (method, target) = (request.method.unwrap_or_default(), request.path.unwrap_or_default());
    if method.len() > MAX_METHOD || method == "CONNECT" {
        return Err(Refusal::new(501, "the method is not implemented"));
    }
    let is_old = request.version == Some(0);
    let fields = Fields::read(request.headers)?;
    if fields.hosts > 1 || (fields.hosts == 0 && !is_old) {
        return Err(bad("a request needs exactly one Host header"));
    }
    let (authority, target) = split_target(method, target)?;

    let is_head = method == "HEAD";
    let method = if is_head { "GET" } else { method };
    meta.clear();
    meta.extend(method.as_bytes());
    if authority.is_some() && !target.starts_with('/') {
        meta.push(b'/');
    }
    meta.extend(target.as_bytes());
    let target_len = meta.len() - method.len();
    write_headers(request.headers, authority, fields.names_options, peer, meta);
    Ok(Some(Head {
        len,
        method_len: method.len(),
        target_len,
        framing: fields.framing(is_old)?,
        expects_continue: fields.expects_continue && !is_old,
        has_traceparent: fields.has_traceparent,
        manner: Manner {
            is_head,
            is_old,
            keep_alive: !fields.close && (fields.keep_alive || !is_old),
        },
    }))
}

fn names_another_version(input: &[u8]) -> bool {
    let line = input.trim_ascii_start().split(|byte| *byte == b'\n').next().unwrap_or_default();
    let version = line.trim_ascii_end().rsplit(|byte| *byte == b' ').next().unwrap_or_default();
    matches!(version.strip_prefix(b"HTTP/"), Some([b'0' | b'2'..=b'9', ..]))
}

/// Splits the authority off a target in absolute form (RFC 9112 §3.2.2).
fn split_target<'a>(method: &str, target: &'a str) -> Result<(Option<&'a str>, &'a str), Refusal> {
    if target.starts_with('/') || (target == "*" && method == "OPTIONS") {
        return Ok((None, target));
    }
    let is_http = |scheme: &str| ["http", "https"].iter().any(|it| scheme.eq_ignore_ascii_case(it));
    let rest = target.split_once("://").filter(|(scheme, _)| is_http(scheme)).map(|(_, it)| it);
    match rest.map(|rest| rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()))) {
        Some((authority, target)) if !authority.is_empty() && is_host(authority.as_bytes()) => {
            Ok((Some(authority), target))
        }
        _ => Err(bad("the target is neither a path nor an http URL")),
    }
}

fn is_host(value: &[u8]) -> bool {
    value.iter().all(|it| it.is_ascii_alphanumeric() || b".:-[]_~%!$&'()*+,;=".contains(it))
}

fn items(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

fn write_headers(
    headers: &[Header],
    authority: Option<&str>,
    has_options: bool,
    peer: Option<&Peer>,
    meta: &mut Vec<u8>,
) {
    let named = |name: &'static str| move |header: &&Header| header.name.eq_ignore_ascii_case(name);
    let is_option = |name: &str| {
        let mut options = headers.iter().filter(named("connection")).flat_map(|it| items(it.value));
        options.any(|option| option.eq_ignore_ascii_case(name.as_bytes()))
    };
    let mut write = |name: &str, value: &[u8]| {
        [name.as_bytes(), b": ", value, b"\r\n"].iter().for_each(|part| meta.extend(*part));
    };
    if let Some(authority) = authority {
        write("Host", authority.as_bytes());
    }
    for header in headers {
        let is_dropped = is_hop_by_hop(header.name.as_bytes())
            || (has_options && is_option(header.name))
            || (authority.is_some() && named("host")(&header))
            || peer.is_some_and(|peer| peer.would_forge(header.name));
        if !is_dropped {
            write(header.name, header.value);
        }
    }
    if let Some(peer) = peer {
        write(Peer::HEADER, peer.address());
    }
}

/// An offer of HTTP/2 or TLS may be passed over (RFC 9110 §7.8). Other clients cannot do without.
#[cold]
fn refuse_upgrade(protocols: &[u8]) -> Result<(), Refusal> {
    let has = |name: &str| {
        items(protocols).any(|it| {
            it.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name.as_bytes()))
        })
    };
    match () {
        () if has("websocket") => Err(Refusal::new(
            501,
            "the gateway carries no WebSocket; stream a response, as server-sent events do",
        )),
        () if protocols.is_empty() || ["h2", "http/", "tls/"].into_iter().any(has) => Ok(()),
        () => Err(Refusal::new(501, "the gateway carries no `Upgrade` to another protocol")),
    }
}

/// What the headers that concern the gateway add up to.
#[derive(Default)]
struct Fields {
    hosts: usize,
    length: Option<u64>,
    has_codings: bool,
    codings: usize,
    chunked: usize,
    ends_chunked: bool,
    close: bool,
    keep_alive: bool,
    /// `Connection` names headers that are for this hop only.
    names_options: bool,
    has_traceparent: bool,
    expects_continue: bool,
}

impl Fields {
    fn read(headers: &[Header]) -> Result<Self, Refusal> {
        let mut fields = Self::default();
        for Header { name, value } in headers {
            let is = |known: &str| name.eq_ignore_ascii_case(known);
            if is("host") {
                fields.hosts += 1;
                is_host(value).then_some(()).ok_or(bad("the Host header is malformed"))?;
            } else if is("content-length") {
                items(value).try_for_each(|item| fields.add_length(item))?;
            } else if is("transfer-encoding") {
                fields.has_codings = true;
                for coding in items(value).filter(|coding| !coding.is_empty()) {
                    fields.ends_chunked = coding.eq_ignore_ascii_case(b"chunked");
                    fields.chunked += usize::from(fields.ends_chunked);
                    fields.codings += 1;
                }
            } else if is("connection") {
                for option in items(value) {
                    let is = |known: &str| option.eq_ignore_ascii_case(known.as_bytes());
                    fields.close |= is("close");
                    fields.keep_alive |= is("keep-alive");
                    fields.names_options |= !is("close") && !is("keep-alive");
                }
            } else if is("expect") {
                if !value.eq_ignore_ascii_case(b"100-continue") {
                    return Err(Refusal::new(417, "only 100-continue can be expected"));
                }
                fields.expects_continue = true;
            } else if is("traceparent") {
                fields.has_traceparent = true;
            } else if is("upgrade") {
                refuse_upgrade(value)?;
            }
        }
        Ok(fields)
    }

    fn add_length(&mut self, digits: &[u8]) -> Result<(), Refusal> {
        if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
            return Err(bad("Content-Length is not a number"));
        }
        let add =
            |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add((digit - b'0').into());
        let length = digits.iter().fold(0, add);
        if *self.length.get_or_insert(length) != length {
            return Err(bad("the Content-Length values conflict"));
        }
        Ok(())
    }

    /// RFC 9112 §6.3. Whatever two parsers could read differently is refused.
    fn framing(&self, is_old: bool) -> Result<Framing, Refusal> {
        if !self.has_codings {
            Ok(Framing::Length(self.length.unwrap_or(0)))
        } else if self.length.is_some() {
            Err(bad("Content-Length conflicts with Transfer-Encoding"))
        } else if is_old || !self.ends_chunked || self.chunked > 1 {
            Err(bad("Transfer-Encoding needs HTTP/1.1 and must end in one `chunked`"))
        } else if self.codings > 1 {
            Err(Refusal::new(501, "only the chunked transfer coding is implemented"))
        } else {
            Ok(Framing::Chunked)
        }
    }
}
