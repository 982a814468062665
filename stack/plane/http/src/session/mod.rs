//! One connection's progress through its requests. They are taken one at a time, which keeps
//! pipelined responses in order.

mod streaming;

use std::borrow::Cow;

use crate::bearer::Authorization;
use crate::chunked::{Body, TOO_LARGE};
use crate::envelope::{Headers, TRAILER, trailer};
use crate::head::{self, Framing, Head, Manner};
use crate::response::{write_head, write_preflight};
use crate::{Date, Peer, Refusal};

const NO_ROOM: Refusal = Refusal::new(431, "the headers do not fit the tenant's `buffer_size`");
const INVALID: Refusal = Refusal::new(502, "the function's reply is not an HTTP response");

/// What stands behind the gateway.
pub trait Application {
    /// The route for a request, and the size of its buffers. Asked before the body is read.
    fn route(&self, method: &str, path: &str) -> Result<(usize, usize), Refusal>;

    /// Whether a request may use its route. Also asked before the body is read.
    fn admit(&mut self, _route: usize, _authorization: Authorization) -> Result<(), Refusal> {
        Ok(())
    }

    fn has_tokens(&self, _route: usize) -> bool {
        false
    }

    /// The most that a body may have which does not fit a buffer, and so goes in pieces.
    fn longest_body(&self) -> u64 {
        0
    }

    /// The request that is submitted next has this `traceparent`.
    fn follow(&mut self, _traceparent: &str) {}

    /// Starts a request, whose answer is to come through [`Session::respond`].
    fn submit(&mut self, route: usize, request: Request) -> Result<(), Refusal>;
}

/// The parts that make up a request's [envelope](crate::envelope), in order.
pub type Request<'a> = [&'a [u8]; 3];

/// What all the sessions of one loop share, so that an idle one owns no memory.
#[derive(Debug)]
pub struct Workspace {
    pub date: Date,
    /// Bytes for the client. The driver sends and clears them after each call.
    pub output: Vec<u8>,
    /// The status of each final response, and its route if it had one. The driver takes these too.
    pub answered: Vec<(Option<u32>, u16)>,
    /// The same for the gateway's own responses, with their cause.
    pub refused: Vec<(Option<u32>, u16, Cow<'static, str>)>,
    max_head: usize,
    scratch: Vec<u8>,
}

impl Workspace {
    pub fn new(max_head: u16) -> Self {
        let (date, output, answered, refused, scratch) = Default::default();
        Self { date, output, answered, refused, max_head: max_head.into(), scratch }
    }

    pub fn limit_heads(&mut self, max_head: u16) {
        self.max_head = max_head.into();
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Between requests, or within a head.
    #[default]
    Head,
    Body,
    /// For the application.
    Waiting,
    /// One body or both are passing [in pieces](crate::stream).
    Streaming,
    /// The connection must end once its output has gone.
    Closing,
}

/// A request whose body is still arriving. It holds no buffer of any pool.
#[derive(Debug)]
struct Partial {
    head: Head,
    meta: Vec<u8>,
    route: usize,
    /// How long a body fits a buffer beside the rest.
    room: usize,
    owes_continue: bool,
    body: Body,
}

impl Partial {
    fn invite(&mut self, space: &mut Workspace) {
        if std::mem::take(&mut self.owes_continue) {
            space.output.extend(b"HTTP/1.1 100 Continue\r\n\r\n");
        }
    }
}

#[derive(Debug, Default)]
pub struct Session {
    phase: Phase,
    manner: Manner,
    route: Option<u32>,
    partial: Option<Box<Partial>>,
    /// Once the head of a response in pieces has gone.
    rest: Option<streaming::Rest>,
    is_ending: bool,
    peer: Option<Peer>,
}

impl Session {
    pub fn new(peer: Peer) -> Self {
        Self { peer: Some(peer), ..Self::default() }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Makes the next response the last, which it will tell the client.
    pub fn wind_up(&mut self) {
        self.is_ending = true;
        self.manner.keep_alive = false;
    }

    /// How much memory an unfinished request takes.
    pub fn buffered(&self) -> usize {
        self.partial.as_ref().map_or(0, |it| it.meta.capacity() + it.body.bytes.capacity())
    }

    /// Reads at most one request and returns how many bytes it used. Zero means that it needs more
    /// input, or is not reading; offer the rest again later.
    pub fn advance(
        &mut self,
        input: &[u8],
        space: &mut Workspace,
        app: &mut impl Application,
    ) -> usize {
        let used = match self.phase {
            Phase::Head => self.read_head(input, space, app),
            Phase::Body => self.read_body(input, space, app),
            Phase::Streaming if self.wants_body() => self.read_body(input, space, app),
            Phase::Waiting | Phase::Streaming | Phase::Closing => Ok(0),
        };
        used.unwrap_or_else(|refusal| {
            self.abort(&refusal, space);
            input.len()
        })
    }

    fn read_head(
        &mut self,
        input: &[u8],
        space: &mut Workspace,
        app: &mut impl Application,
    ) -> Result<usize, Refusal> {
        // Some clients end a body with a blank line, which does not begin a request (RFC 9112
        // §2.2).
        if input.starts_with(b"\r\n") {
            return Ok(2);
        }
        self.manner = Manner { is_head: input.starts_with(b"HEAD "), ..Manner::default() };
        let Some(head) =
            head::parse(input, space.max_head, self.peer.as_ref(), &mut space.scratch)?
        else {
            return Ok(0);
        };
        self.manner = head.manner;
        self.manner.keep_alive &= !self.is_ending;
        let (meta, rest) = (&mut space.scratch, &input[head.len..]);
        if meta.starts_with(b"OPTIONS")
            && let Some(route) = guarded_preflight(&head, meta, app)
        {
            self.route = Some(route as u32);
            write_preflight(self.manner, &space.date, &mut space.output);
            self.finish(204, space);
            return Ok(head.len);
        }
        let routed = route(&head, meta, None, app);
        self.route = routed.as_ref().ok().map(|(route, _)| *route as u32);
        let routed = routed.and_then(|(route, capacity)| {
            app.admit(route, Authorization { meta, start: head.method_len + head.target_len })?;
            Ok((route, capacity.checked_sub(meta.len() + TRAILER).ok_or(NO_ROOM)?))
        });
        // The usual case, in which the body is already here and goes straight to the pool.
        if let Framing::Length(length) = head.framing
            && let Some(body) = rest.get(..length as usize)
            && routed.as_ref().map_or(true, |(_, room)| body.len() <= *room)
        {
            let submitted =
                routed.and_then(|(route, _)| submit(route, &head, meta, body, b'Q', app));
            self.wait_or_refuse(submitted, space);
            return Ok(head.len + body.len());
        }
        let (route, room) = routed?;
        let limit = app.longest_body().max(room as u64);
        let length = if let Framing::Length(length) = head.framing { length } else { 0 };
        if length > limit {
            return Err(TOO_LARGE);
        }
        let (meta, body) = (meta.clone(), Body::new(head.framing, limit as usize));
        let owes_continue = head.expects_continue && rest.is_empty();
        let partial =
            self.partial.insert(Box::new(Partial { head, meta, route, room, owes_continue, body }));
        if length > room as u64 {
            self.open(app)?;
        } else {
            partial.invite(space);
            self.phase = Phase::Body;
        }
        Ok(head.len)
    }

    fn read_body(
        &mut self,
        input: &[u8],
        space: &mut Workspace,
        app: &mut impl Application,
    ) -> Result<usize, Refusal> {
        let Some(partial) = &mut self.partial else { return Ok(0) };
        let used = partial.body.feed(input)?;
        if self.phase == Phase::Streaming {
            return Ok(used);
        }
        if partial.body.bytes.len() > partial.room {
            self.open(app)?;
        } else if let Some(whole) = self.partial.take_if(|partial| partial.body.is_complete()) {
            let submitted =
                submit(whole.route, &whole.head, &whole.meta, &whole.body.bytes, b'Q', app);
            self.wait_or_refuse(submitted, space);
        }
        Ok(used)
    }

    fn wait_or_refuse(&mut self, submitted: Result<(), Refusal>, space: &mut Workspace) {
        match submitted {
            Ok(()) => self.phase = Phase::Waiting,
            Err(refusal) => self.refuse(&refusal, space),
        }
    }

    /// Answers the waiting request with a function's reply. Writes the head to the workspace and
    /// returns the body, which must be sent after it.
    pub fn respond<'a>(&mut self, payload: &'a [u8], space: &mut Workspace) -> &'a [u8] {
        if self.rest.is_some() {
            self.refuse(&INVALID, space);
            return &[];
        }
        self.drop_body();
        let Workspace { date, output, scratch, .. } = space;
        let Some((status, body)) = write_head(payload, self.manner, date, scratch, output) else {
            self.refuse(&INVALID, space);
            return &[];
        };
        self.finish(status, space);
        body
    }

    /// The connection can go on only if the request has been read to its end.
    #[inline]
    fn drop_body(&mut self) {
        if self.partial.is_some() {
            self.manner.keep_alive &= self.partial.take().is_some_and(|it| it.body.is_complete());
        }
    }

    /// Answers a request. If its response has begun, that breaks off instead.
    pub fn refuse(&mut self, refusal: &Refusal, space: &mut Workspace) {
        self.drop_body();
        if self.rest.take().is_some() {
            space.refused.push((self.route.take(), refusal.status, refusal.cause.clone()));
            return self.phase = Phase::Closing;
        }
        refusal.write(self.manner, &space.date, &mut space.output);
        space.refused.push((self.route, refusal.status, refusal.cause.clone()));
        self.finish(refusal.status, space);
    }

    /// Answers a request whose end cannot be found, and so ends the connection.
    pub fn abort(&mut self, refusal: &Refusal, space: &mut Workspace) {
        self.partial = None;
        self.manner.keep_alive = false;
        self.refuse(refusal, space);
    }

    fn finish(&mut self, status: u16, space: &mut Workspace) {
        space.answered.push((self.route.take(), status));
        self.phase = if self.manner.keep_alive { Phase::Head } else { Phase::Closing };
    }
}

/// The route, and the size of its buffers. `method` is in place of the request's own.
#[inline]
fn route(
    head: &Head,
    meta: &[u8],
    method: Option<&str>,
    app: &impl Application,
) -> Result<(usize, usize), Refusal> {
    let text = str::from_utf8(&meta[..head.method_len + head.target_len]);
    let text = text.map_err(|_| Refusal::new(400, "the target is not UTF-8"))?;
    let (own, target) = text.split_at(head.method_len);
    app.route(method.unwrap_or(own), target.split_once('?').map_or(target, |it| it.0))
}

fn headers<'a>(head: &Head, meta: &'a [u8]) -> Headers<'a> {
    Headers(&meta[head.method_len + head.target_len..])
}

/// The route that a CORS preflight asks about, if that has tokens. A browser sends none with a
/// preflight, and a function that ignores the method would take it for the request itself.
#[cold]
fn guarded_preflight(head: &Head, meta: &[u8], app: &impl Application) -> Option<usize> {
    (&meta[..head.method_len] == b"OPTIONS" && head.framing == Framing::Length(0)).then_some(())?;
    let method = headers(head, meta)
        .get("origin")
        .and(headers(head, meta).get("access-control-request-method"))?;
    let (route, _) =
        route(head, meta, Some(if method == "HEAD" { "GET" } else { method }), app).ok()?;
    app.has_tokens(route).then_some(route)
}

#[inline]
fn submit(
    route: usize,
    head: &Head,
    meta: &[u8],
    body: &[u8],
    tag: u8,
    app: &mut impl Application,
) -> Result<(), Refusal> {
    if head.has_traceparent {
        app.follow(headers(head, meta).get("traceparent").unwrap_or_default());
    }
    let trailer = trailer(body.len(), head.target_len as u16, head.method_len as u8, tag);
    app.submit(route, [body, meta, &trailer])
}
