//! HTTP/1.1 (RFC 9112) as a state machine without IO, and the form in which functions see it.
//!
//! A [`Session`] takes bytes and gives bytes, so any socket layer can drive it.
#![forbid(unsafe_code)]

pub mod bearer;
mod chunked;
pub mod envelope;
mod head;
mod peer;
mod response;
mod session;
pub mod stream;

pub use chunked::Body;
pub use head::Framing;
pub use peer::Peer;
pub use response::{Date, Refusal};
pub use session::{Application, Phase, Request, Session, Workspace};

/// Headers that describe one connection or its framing. Only the gateway reads or writes them.
pub fn is_hop_by_hop(name: &[u8]) -> bool {
    const NAMES: [&str; 9] = [
        "connection",
        "content-length",
        "expect",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    NAMES.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

fn is_token(bytes: &[u8]) -> bool {
    let is_tchar = |byte: &u8| {
        byte.is_ascii_alphanumeric() || *byte == b'-' || b"!#$%&'*+.^_`|~".contains(byte)
    };
    !bytes.is_empty() && bytes.iter().all(is_tchar)
}

fn is_field_value(bytes: &[u8]) -> bool {
    // With no early exit this compiles to vector instructions.
    !bytes.iter().fold(false, |found, byte| found | (byte.is_ascii_control() & (*byte != b'\t')))
}
