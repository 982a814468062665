//! Bodies that are longer than a buffer, or that come bit by bit.
//!
//! The gateway makes every call, and all after the first go to the instance that answered that one.
//! It has at most one `Push` and one `Next` open, so a side that stops taking pieces stops the other.
//!
//! | The gateway sends | The function answers |
//! |-|-|
//! | a whole [request](crate::envelope) | a whole response, or `Head` |
//! | a request's head, whose last byte is `q` | a whole response, or `Accepted` |
//! | `Push`, with a piece of the request's body | nothing, once it has room for another |
//! | `Next` | a whole response, `Head`, `Data`, or nothing after [`LONGEST_HOLD`] |
//! | `Keep`, when it has had nothing else to say for [`KEEP_INTERVAL`] | nothing |
//! | `Cancel` | nothing |
//!
//! Each ends in eight little-endian bytes: the instance's pin (2), its number for the stream (4),
//! whether this is the last piece, and the kind. Before them, a `Head` has header lines and its
//! status (2). A function fails a call for a stream that it does not have.

use std::time::Duration;

use crate::envelope::TRAILER;

pub const LONGEST_HOLD: Duration = Duration::from_secs(2);
pub const KEEP_INTERVAL: Duration = Duration::from_secs(5);
/// A function gives up on a stream of which it has heard nothing for this long.
pub const SILENCE: Duration = Duration::from_secs(30);
/// What each message takes beside its bytes.
pub const OVERHEAD: usize = TRAILER;
pub(crate) const OPEN: u8 = b'q';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Push = b'p',
    Next = b'n',
    Keep = b'k',
    Cancel = b'c',
    Accepted = b'a',
    Head = b's',
    Data = b'd',
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id {
    pub pin: u16,
    pub number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    pub kind: Kind,
    pub id: Id,
    pub is_last: bool,
    pub bytes: &'a [u8],
}

impl<'a> Piece<'a> {
    pub fn new(kind: Kind, id: Id) -> Self {
        Self { kind, id, is_last: false, bytes: &[] }
    }

    #[inline]
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        use Kind::*;
        let (bytes, &[a, b, c, d, e, f, last, code]) = payload.split_last_chunk()?;
        code.is_ascii_lowercase().then_some(())?;
        let kind = [Push, Next, Keep, Cancel, Accepted, Head, Data]
            .into_iter()
            .find(|it| *it as u8 == code)?;
        let id = Id { pin: u16::from_le_bytes([a, b]), number: u32::from_le_bytes([c, d, e, f]) };
        Some(Self { kind, id, is_last: last != 0, bytes })
    }

    /// What follows its bytes.
    pub fn trailer(&self) -> [u8; TRAILER] {
        let ([a, b], [c, d, e, f]) = (self.id.pin.to_le_bytes(), self.id.number.to_le_bytes());
        [a, b, c, d, e, f, self.is_last.into(), self.kind as u8]
    }
}

/// Whether what the gateway has sent is anything but a whole request.
#[inline]
pub fn is_piece(payload: &[u8]) -> bool {
    payload.last().is_some_and(u8::is_ascii_lowercase)
}

/// Whether it is the head of a request whose body follows in pieces.
#[inline]
pub fn opens(payload: &[u8]) -> bool {
    payload.last() == Some(&OPEN)
}
