//! How the sandbox and a program's code meet.
//!
//! A program imports nothing. The sandbox calls [`INIT`] once. For each request it writes a
//! [`Frame`] into the lambda's memory, leaves room for the parser's headers, writes the request's
//! bytes, and calls [`RUN`]. The reply grows from the end of those bytes. The frame is
//! `MATCH_DATA_T` in `offpath_lambda.h`.

use crate::{Ask, Fault, Header, MAX_MESSAGE, Reply, Request, Verdict};

/// The export `(lambda)`, which gives one lambda's globals their first values.
pub const INIT: &str = "init";
/// The export `(lambda, frame) -> action`, which is the match stage.
pub const RUN: &str = "run";
pub const MEMORY: &str = "memory";
/// The exported global that a trap leaves in the middle of the stack.
pub const STACK_POINTER: &str = "stack_pointer";

/// What [`RUN`] returns.
pub mod action {
    pub const REPLY: u32 = 0;
    pub const DROP: u32 = 1;
    pub const TO_HOST: u32 = 2;
    pub const ASK: u32 = 3;
}

/// Of the frame, the payload and the reply.
pub const ALIGN: usize = 16;
/// The room that the parser has for each header.
pub const SLOT_SIZE: usize = 28;
/// From the frame to the payload.
pub const PAYLOAD_OFFSET: usize = Frame::SIZE + Header::ALL.len() * SLOT_SIZE;
/// The most bytes in a content type or a service's name.
pub const MAX_LABEL: usize = 255;
/// Ethernet with a VLAN tag, IPv4 with all its options, and UDP.
const MAX_PACKET_HEADERS: usize = 18 + 60 + 8;

/// Where a header's slot is, from the end of the frame. The one used most shares its cache line.
pub fn slot_offset(header: Header) -> usize {
    (Header::ALL.len() - 1 - header as usize) * SLOT_SIZE
}

/// A request, and where it goes in a lambda's memory.
pub struct Placed<'a> {
    request: &'a Request<'a>,
    packet: &'a [u8],
    frame: usize,
    reply: usize,
}

impl<'a> Placed<'a> {
    #[inline]
    pub fn new(request: &'a Request<'a>, frame: u32, with_packet: bool) -> Result<Self, Fault> {
        let answer = request.answer.map_or(0, |answer| answer.message.len());
        if request.payload.len().max(answer) > MAX_MESSAGE {
            return Err(Fault::TooLarge);
        }
        let wanted = if with_packet { MAX_PACKET_HEADERS } else { 0 };
        let packet = &request.packet[..request.packet.len().min(wanted)];
        let http = request.http.map_or(0, |http| http.method.len() + http.target.len());
        let frame = frame as usize;
        let end = frame + PAYLOAD_OFFSET + request.payload.len() + answer + packet.len() + http;
        Ok(Self { request, packet, frame, reply: end.next_multiple_of(ALIGN) })
    }

    /// How large the memory must be for [`Self::write`].
    #[inline]
    pub fn end(&self) -> usize {
        self.reply
    }

    #[inline]
    pub fn write(&self, memory: &mut [u8]) {
        let mut next = self.frame + PAYLOAD_OFFSET;
        let mut put = |bytes: &[u8]| {
            let span = Span { start: next as u32, len: bytes.len() as u32 };
            memory[next..next + bytes.len()].copy_from_slice(bytes);
            next += bytes.len();
            span
        };
        let mut frame = Frame {
            payload: put(self.request.payload),
            status: 200,
            reply: Span { start: self.reply as u32, len: 0 },
            ..Frame::default()
        };
        if let Some(answer) = self.request.answer {
            (frame.answer, frame.state) = (put(answer.message), answer.state);
        }
        if !self.packet.is_empty() {
            frame.packet = put(self.packet);
        }
        if let Some(http) = self.request.http {
            (frame.method, frame.target) =
                (put(http.method.as_bytes()), put(http.target.as_bytes()));
        }
        frame.write(memory[self.frame..].first_chunk_mut().expect("it lies before the payload"));
    }
}

/// The frame that [`Placed::write`] put at `address`, as the lambda left it.
#[inline]
pub fn read(memory: &[u8], address: u32) -> Frame {
    Frame::read(memory[address as usize..].first_chunk().expect("memory never shrinks"))
}

/// What a lambda meant by returning `action`. Nothing in its memory is trusted.
#[inline]
pub fn verdict(memory: &[u8], address: u32, action: u32) -> Result<Verdict<'_>, Fault> {
    let frame = read(memory, address);
    let message = || match frame.reply.within(memory) {
        Some(bytes) if bytes.len() > MAX_MESSAGE => Err(Fault::TooLarge),
        found => found.ok_or(Fault::OutOfBounds),
    };
    match action {
        action::REPLY if (200..600).contains(&frame.status) => Ok(Verdict::Reply(Reply {
            status: frame.status as u16,
            content_type: label(frame.content_type, memory)?,
            body: message()?,
        })),
        action::ASK if frame.service.len > 0 => Ok(Verdict::Ask(Ask {
            service: label(frame.service, memory)?,
            message: message()?,
            state: frame.state,
        })),
        action::DROP => Ok(Verdict::Drop),
        action::TO_HOST => Ok(Verdict::ToHost),
        _ => Err(Fault::BadVerdict),
    }
}

#[inline]
fn label(span: Span, memory: &[u8]) -> Result<&str, Fault> {
    let bytes = span.within(memory).ok_or(Fault::OutOfBounds)?;
    if bytes.len() > MAX_LABEL || !bytes.iter().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err(Fault::BadVerdict);
    }
    str::from_utf8(bytes).map_err(|_| Fault::BadVerdict)
}

/// Bytes in a lambda's memory. In a frame that a lambda has had, they may lie anywhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub len: u32,
}

impl Span {
    #[inline]
    pub fn within(self, memory: &[u8]) -> Option<&[u8]> {
        memory.get(self.start as usize..)?.get(..self.len as usize)
    }

    #[inline]
    fn to_word(self) -> u64 {
        u64::from(self.len) << 32 | u64::from(self.start)
    }

    #[inline]
    fn from_word(word: u64) -> Self {
        Self { start: word as u32, len: (word >> 32) as u32 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    pub payload: Span,
    pub answer: Span,
    pub state: u64,
    pub status: u32,
    /// Set before the trap with which a lambda gives up on its reply.
    pub is_too_large: bool,
    pub reply: Span,
    pub content_type: Span,
    pub service: Span,
    pub packet: Span,
    pub method: Span,
    pub target: Span,
}

impl Frame {
    pub const SIZE: usize = 80;

    #[inline]
    fn write(&self, bytes: &mut [u8; Self::SIZE]) {
        let words = [
            self.payload.to_word(),
            self.answer.to_word(),
            self.state,
            u64::from(self.is_too_large) << 32 | u64::from(self.status),
            self.reply.to_word(),
            self.content_type.to_word(),
            self.service.to_word(),
            self.packet.to_word(),
            self.method.to_word(),
            self.target.to_word(),
        ];
        for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_le_bytes();
        }
    }

    #[inline]
    fn read(bytes: &[u8; Self::SIZE]) -> Self {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let span = |index| Span::from_word(word(index));
        Self {
            payload: span(0),
            answer: span(1),
            state: word(2),
            status: word(3) as u32,
            is_too_large: word(3) >> 32 != 0,
            reply: span(4),
            content_type: span(5),
            service: span(6),
            packet: span(7),
            method: span(8),
            target: span(9),
        }
    }
}
