//! A session's part in bodies that pass [in pieces](crate::stream).

use std::io::Write;

use super::{Application, INVALID, NO_ROOM, Phase, Session, Workspace, submit};
use crate::envelope::Headers;
use crate::response::{has_body, write_ending, write_fields};
use crate::{Framing, Refusal, stream};

/// It stops reading a request's body once this much waits for the function.
const READ_AHEAD: usize = 64 << 10;

/// How the client is to know where a response ends.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rest {
    Bytes(u64),
    Chunks,
    Close,
}

impl Session {
    /// Submits the head alone.
    pub(super) fn open(&mut self, app: &mut impl Application) -> Result<(), Refusal> {
        let partial = self.partial.as_mut().expect("a body has begun");
        let before = partial.meta.len();
        if let Framing::Length(length) = partial.head.framing {
            let _ = write!(partial.meta, "Content-Length: {length}\r\n");
        }
        (partial.meta.len() - before <= partial.room).then_some(()).ok_or(NO_ROOM)?;
        submit(partial.route, &partial.head, &partial.meta, &[], stream::OPEN, app)?;
        self.phase = Phase::Waiting;
        Ok(())
    }

    /// Whether the request that it waits on has a body still to pass.
    pub fn has_long_body(&self) -> bool {
        self.partial.is_some()
    }

    /// The function will take that body.
    pub fn accept(&mut self, space: &mut Workspace) {
        self.partial.iter_mut().for_each(|it| it.invite(space));
        self.phase = Phase::Streaming;
    }

    pub fn wants_body(&self) -> bool {
        let has_room =
            |it: &super::Partial| !it.body.is_complete() && it.body.bytes.len() < READ_AHEAD;
        self.phase == Phase::Streaming && self.partial.as_deref().is_some_and(has_room)
    }

    /// The next piece of the request's body, and whether it is the last.
    pub fn piece(&self, most: usize) -> Option<(&[u8], bool)> {
        let body = &self.partial.as_ref()?.body;
        let is_last = body.is_complete() && body.bytes.len() <= most;
        (is_last || !body.bytes.is_empty())
            .then(|| (&body.bytes[..most.min(body.bytes.len())], is_last))
    }

    /// The function has taken it.
    pub fn consume(&mut self, length: usize, was_last: bool) {
        self.partial.iter_mut().for_each(|it| drop(it.body.bytes.drain(..length)));
        self.partial.take_if(|_| was_last);
    }

    pub fn has_begun_response(&self) -> bool {
        self.rest.is_some()
    }

    /// Writes the head of a response, from the bytes of a `Head`.
    pub fn begin_response(&mut self, head: &[u8], space: &mut Workspace) {
        let Workspace { date, output, scratch, .. } = space;
        let parts = head.split_last_chunk().map(|(lines, it)| (u16::from_le_bytes(*it), lines));
        let parts = parts.filter(|_| self.rest.is_none());
        let Some((status, ())) =
            parts.and_then(|(it, lines)| Some((it, write_fields(it, lines, scratch, output)?)))
        else {
            return self.refuse(&INVALID, space);
        };
        let length = Headers(scratch).get("content-length").and_then(|it| it.parse().ok());
        let rest = match length.filter(|_| has_body(status)) {
            Some(length) => Rest::Bytes(length),
            None if !has_body(status) => Rest::Bytes(0),
            None if self.manner.is_old => Rest::Close,
            None => Rest::Chunks,
        };
        match rest {
            Rest::Chunks => output.extend(b"Transfer-Encoding: chunked\r\n"),
            Rest::Close => self.manner.keep_alive = false,
            Rest::Bytes(_) => {}
        }
        write_ending(
            length.filter(|_| has_body(status)).map(|it| it as usize),
            self.manner,
            date,
            output,
        );
        space.answered.push((self.route, status));
        (self.rest, self.phase) = (Some(rest), Phase::Streaming);
        if self.manner.is_head || !has_body(status) {
            self.end_response();
        }
    }

    /// Writes a piece of the response's body.
    pub fn continue_response(&mut self, bytes: &[u8], is_last: bool, space: &mut Workspace) {
        const WRONG: Refusal =
            Refusal::new(502, "the function's body does not have its Content-Length");
        match &mut self.rest {
            None => return self.refuse(&INVALID, space),
            Some(Rest::Bytes(left)) => match left.checked_sub(bytes.len() as u64) {
                Some(after) if after == 0 || !is_last => {
                    *left = after;
                    space.output.extend(bytes);
                }
                _ => return self.refuse(&WRONG, space),
            },
            Some(Rest::Close) => space.output.extend(bytes),
            Some(Rest::Chunks) => {
                if !bytes.is_empty() {
                    let _ = write!(space.output, "{:x}\r\n", bytes.len());
                    [bytes, b"\r\n"].iter().for_each(|part| space.output.extend(*part));
                }
                if is_last {
                    space.output.extend(b"0\r\n\r\n");
                }
            }
        }
        if is_last {
            self.end_response();
        }
    }

    fn end_response(&mut self) {
        self.drop_body();
        (self.rest, self.route) = (None, None);
        self.phase = if self.manner.keep_alive { Phase::Head } else { Phase::Closing };
    }
}
