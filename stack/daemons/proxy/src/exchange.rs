//! One request on its way to the server, and its response on the way back.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use offpath_function::{Buffer, Error, Function, Responder};
use offpath_http::envelope::{self, Headers};
use offpath_http::stream::{self, Id, Kind, LONGEST_HOLD, Piece, SILENCE};
use offpath_os::clock::{self, NEVER, Nanos};

use crate::response::{Response, take_head};

const READ_SIZE: usize = 64 << 10;

/// Who waits for the response.
enum Asker {
    /// Another function, which gets its body.
    Function(Responder),
    /// The gateway, with a whole request.
    First(Responder),
    /// Its `Next`, and when that is to be answered anyway.
    Next(Responder, Nanos),
}

pub struct Exchange {
    pub socket: TcpStream,
    pub id: Id,
    /// For the server, from `sent` on.
    output: Vec<u8>,
    sent: usize,
    /// The `Push` that is answered once that has gone.
    pusher: Option<Responder>,
    is_chunked: bool,
    has_whole_request: bool,
    input: Vec<u8>,
    response: Option<Response>,
    has_ended: bool,
    has_sent_head: bool,
    asker: Option<Asker>,
    /// When nobody waits for it any more.
    lapses_at: Nanos,
    _stay: Responder,
}

pub enum Progress {
    Going,
    /// With whether the connection can take another request.
    Over(bool),
}

fn would_block<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

fn write_head(request: &envelope::Request, is_whole: bool, out: &mut Vec<u8>) -> io::Result<()> {
    write!(out, "{} {} HTTP/1.1\r\n", request.method, request.target)?;
    out.extend(request.headers.0);
    if request.headers.get("host").is_none() {
        out.extend(b"Host: localhost\r\n");
    }
    if !is_whole && request.headers.get("content-length").is_none() {
        out.extend(b"Transfer-Encoding: chunked\r\n");
    } else if is_whole && (!request.body.is_empty() || request.method != "GET") {
        write!(out, "Content-Length: {}\r\n", request.body.len())?;
    }
    [b"\r\n", request.body].iter().try_for_each(|part| out.write_all(part))
}

impl Exchange {
    /// A call from another function becomes a POST to `/`.
    pub fn new(
        function: &Function,
        socket: TcpStream,
        id: Id,
        request: offpath_function::Request,
        responder: Responder,
    ) -> io::Result<Self> {
        let (payload, is_http) =
            (&request.payload, request.caller == offpath_function::Target::GATEWAY);
        let posted =
            envelope::Request { method: "POST", target: "/", headers: Headers(b""), body: payload };
        let is_whole = !(is_http && stream::opens(payload));
        let parsed = match (is_http, is_whole) {
            (false, _) => Some(posted),
            (_, true) => envelope::Request::parse(payload),
            (_, false) => envelope::Request::parse_head(payload),
        };
        let (parsed, mut output) = (parsed.ok_or(ErrorKind::InvalidData)?, Vec::new());
        write_head(&parsed, is_whole, &mut output)?;
        let is_chunked = parsed.headers.get("content-length").is_none();
        let time = if is_whole && responder.wants_reply() { request.time_left() } else { SILENCE };
        drop(request);
        let asker = match (is_http, is_whole) {
            (false, _) => Some(Asker::Function(responder)),
            (_, true) => Some(Asker::First(responder)),
            (_, false) => {
                responder.reply(function.buffer_with(&Piece::new(Kind::Accepted, id).trailer()));
                None
            }
        };
        Ok(Self {
            socket,
            id,
            output,
            sent: 0,
            pusher: None,
            is_chunked,
            has_whole_request: is_whole,
            input: Vec::new(),
            response: None,
            has_ended: false,
            has_sent_head: false,
            asker,
            lapses_at: clock::now() + clock::nanos(time),
            _stay: function.stay(),
        })
    }

    pub fn hear(&mut self, piece: Piece, responder: Responder) {
        let now = clock::now();
        self.lapses_at = now + clock::nanos(SILENCE);
        match piece.kind {
            Kind::Push => {
                if !self.is_chunked {
                    self.output.extend(piece.bytes);
                } else if !piece.bytes.is_empty() {
                    let _ = write!(self.output, "{:x}\r\n", piece.bytes.len());
                    [piece.bytes, b"\r\n"].iter().for_each(|part| self.output.extend(*part));
                }
                self.output
                    .extend(b"0\r\n\r\n".iter().filter(|_| self.is_chunked && piece.is_last));
                (self.pusher, self.has_whole_request) = (Some(responder), piece.is_last);
            }
            Kind::Next => {
                self.asker = Some(Asker::Next(responder, now + clock::nanos(LONGEST_HOLD)))
            }
            kind => {
                self.lapses_at *= u64::from(kind != Kind::Cancel);
                responder.reply(Ok(Buffer::empty()));
            }
        }
    }

    pub fn due(&self) -> Nanos {
        self.lapses_at.min(if let Some(Asker::Next(_, due)) = self.asker { due } else { NEVER })
    }

    fn send(&mut self) {
        while self.sent < self.output.len() {
            match would_block(self.socket.write(&self.output[self.sent..])) {
                Ok(Some(count)) => self.sent += count,
                Ok(None) => return,
                // It may have answered without reading everything.
                Err(_) => {
                    (self.pusher, self.has_whole_request) = (None, false);
                    break;
                }
            }
        }
        self.output.clear();
        self.sent = 0;
        self.pusher.take().into_iter().for_each(|it| it.reply(Ok(Buffer::empty())));
    }

    /// Reads until more than `room` bytes of the body wait.
    fn receive(&mut self, room: usize, scratch: &mut Vec<u8>) -> io::Result<()> {
        scratch.resize(READ_SIZE, 0);
        while !self.has_ended && self.response.as_ref().is_none_or(|it| it.body.bytes.len() <= room)
        {
            let Some(count) = would_block(self.socket.read(scratch))? else { break };
            self.input.extend(&scratch[..count]);
            if self.response.is_none() {
                self.response = take_head(&mut self.input)?;
            }
            if let Some(Response { body, is_open_ended, .. }) = &mut self.response {
                let used = body.feed(&self.input).map_err(|it| io::Error::other(it.cause))?;
                self.input.drain(..used);
                self.has_ended = body.is_complete() || (*is_open_ended && count == 0);
            }
            if count == 0 && !self.has_ended {
                return Err(io::Error::other(
                    "it closed the connection before its response was whole",
                ));
            }
        }
        Ok(())
    }

    /// What to give the one who waits, if there is anything, and whether that is the end.
    fn answer(
        &mut self,
        function: &Function,
        size: usize,
    ) -> Option<(Result<Buffer, Error>, bool)> {
        let (Response { status, headers, body, .. }, asker) =
            (self.response.as_mut()?, self.asker.as_ref()?);
        let join = |parts: &[&[u8]]| {
            let mut buffer = function.alloc()?;
            parts.iter().try_for_each(|part| buffer.append(part)).map(|()| buffer)
        };
        let (length, room) = (body.bytes.len(), size - stream::OVERHEAD);
        if let Asker::Function(_) = asker {
            let reply = || if *status < 300 { join(&[&body.bytes]) } else { Err(Error::Failed) };
            return (self.has_ended || length > size).then(|| (reply(), true));
        }
        if self.has_sent_head {
            let count = length.min(room);
            let is_last = self.has_ended && count == length;
            let trailer = Piece { is_last, ..Piece::new(Kind::Data, self.id) }.trailer();
            let reply = (count > 0 || is_last).then(|| join(&[&body.bytes[..count], &trailer]))?;
            body.bytes.drain(..count * usize::from(reply.is_ok()));
            let is_over = is_last && reply.is_ok();
            return Some((reply, is_over));
        }
        if self.has_ended && length + headers.len() <= room {
            return Some((
                join(&[&body.bytes, headers, &envelope::response_trailer(length, *status)]),
                true,
            ));
        }
        let reply =
            join(&[headers, &status.to_le_bytes(), &Piece::new(Kind::Head, self.id).trailer()]);
        let is_over = reply.is_err() && matches!(asker, Asker::First(_));
        (self.has_sent_head, self.lapses_at) =
            (reply.is_ok(), clock::now() + clock::nanos(SILENCE));
        Some((reply, is_over))
    }

    /// Does all that can be done without waiting. `size` is that of the pool's buffers.
    pub fn advance(
        &mut self,
        function: &Function,
        size: usize,
        scratch: &mut Vec<u8>,
    ) -> io::Result<Progress> {
        let now = clock::now();
        if now >= self.lapses_at {
            return Ok(Progress::Over(false));
        }
        self.send();
        self.receive(size, scratch)?;
        let nothing = (now >= self.due()).then_some((Ok(Buffer::empty()), false));
        let Some((reply, is_over)) = self.answer(function, size).or(nothing) else {
            return Ok(Progress::Going);
        };
        if let Some(Asker::Function(it) | Asker::First(it) | Asker::Next(it, _)) = self.asker.take()
        {
            it.reply(reply);
        }
        let is_clean = self.has_ended
            && self.has_whole_request
            && self.output.is_empty()
            && self.input.is_empty();
        let is_reusable = is_clean && self.response.as_ref().is_some_and(|it| it.is_reusable);
        Ok(if is_over { Progress::Over(is_reusable) } else { Progress::Going })
    }
}
