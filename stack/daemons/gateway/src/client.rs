//! One client: a socket driving an HTTP session, perhaps through TLS.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use offpath_http::{Application, Peer, Phase, Refusal, Session, Workspace};
use offpath_os::clock::{NEVER, Nanos, SECOND};
use offpath_os::poll::Event;
use rustix::io::Errno;
use rustls::ServerConfig;

use crate::socket::Socket;
use crate::tls::{Stream, Tls};

/// Reads and requests for one client in one turn, so that none can monopolise the loop.
const TURN: usize = 16;
/// How long to go on reading after the last response. Closing with input unread would reset the
/// connection, and the client might never see that response (RFC 9112 §9.6).
const LINGER: Nanos = 2 * SECOND;
/// The room for records that is kept after a larger response.
const SEALED_ROOM: usize = 256 << 10;

/// What every client's turn needs.
pub(crate) struct Context {
    pub space: Workspace,
    pub scratch: Box<[u8]>,
    pub now: Nanos,
    pub client_timeout: Nanos,
    pub idle_timeout: Nanos,
    /// For new clients.
    pub tls: Option<Arc<ServerConfig>>,
    pub proxies: Vec<IpAddr>,
    /// What TLS has just decrypted, and what it has just encrypted. Empty between uses.
    pub opened: Vec<u8>,
    pub sealed: Vec<u8>,
    pub tls_failures: u64,
}

/// A connection on its way from one worker to another, between two requests.
pub(crate) struct Handover {
    pub socket: OwnedFd,
    /// Read, but not yet parsed.
    pub input: Vec<u8>,
}

/// How a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// Until an event, an answer or its deadline.
    Wait,
    /// It has more to do after the others.
    Again,
    /// For another worker.
    Leave,
    Close,
}

pub(crate) struct Client {
    socket: Socket,
    tls: Option<Box<Tls>>,
    pub session: Session,
    /// Read but not yet used, from `start` on. Both this and `output` are normally empty.
    input: Vec<u8>,
    start: usize,
    /// What the socket would not take, from `sent` on. It is a copy, so no buffer waits on a
    /// client.
    output: Vec<u8>,
    sent: usize,
    readable: bool,
    hung_up: bool,
    /// TLS has said that no more will come, which the socket may never say.
    has_ended: bool,
    broken: bool,
    lingering: bool,
    /// Whether the clock is running on a head that has begun to arrive.
    in_head: bool,
    pub deadline: Nanos,
}

impl Client {
    pub fn new(socket: Socket, context: &Context) -> Self {
        Self {
            session: Session::new(Peer::new(socket.peer(), &context.proxies)),
            socket,
            tls: context.tls.as_ref().map(Tls::new),
            input: Vec::new(),
            start: 0,
            output: Vec::new(),
            sent: 0,
            readable: false,
            hung_up: false,
            has_ended: false,
            broken: false,
            lingering: false,
            in_head: false,
            deadline: context.now + context.client_timeout,
        }
    }

    /// One that another worker has been serving. It is plain HTTP, whatever new clients speak.
    pub fn resume(socket: Socket, input: Vec<u8>, context: &Context) -> Self {
        let deadline = context.now + context.idle_timeout;
        Self { tls: None, input, readable: true, deadline, ..Self::new(socket, context) }
    }

    /// Whether another process could take it over. Neither TLS's keys nor F-Stack's sockets travel.
    pub fn is_movable(&self) -> bool {
        self.tls.is_none() && matches!(self.socket, Socket::Kernel(_))
    }

    pub fn can_leave_now(&self) -> bool {
        let is_between_requests = self.session.phase() == Phase::Head && self.output.is_empty();
        self.is_movable() && is_between_requests && !self.broken
    }

    /// Whether a request has begun to arrive, and its response has not all gone.
    pub fn is_unanswered(&self) -> bool {
        let is_open =
            matches!(self.session.phase(), Phase::Body | Phase::Waiting | Phase::Streaming);
        is_open || self.in_head || !self.output.is_empty()
    }

    /// Makes its next response the last. What has arrived is read in its next turn.
    pub fn wind_up(&mut self) {
        self.session.wind_up();
        self.readable = true;
    }

    pub fn leave(mut self) -> Option<Handover> {
        match self.socket {
            Socket::Kernel(socket) => {
                Some(Handover { socket, input: self.input.split_off(self.start) })
            }
            Socket::FStack(_) => None,
        }
    }

    pub fn close(mut self, context: &mut Context) {
        if !self.broken && self.output.is_empty() {
            self.finish_tls(context);
        }
    }

    /// The memory that it holds beyond its own size.
    pub fn buffered(&self) -> usize {
        self.input.capacity() + self.output.capacity() + self.session.buffered()
    }

    pub fn has_unsent(&self) -> bool {
        !self.output.is_empty()
    }

    /// It may still be reading, as after a half-close.
    pub fn has_hung_up(&self) -> bool {
        self.hung_up || self.has_ended
    }

    pub fn notify(&mut self, event: Event) {
        self.readable |= event.readable;
        self.hung_up |= event.hung_up;
    }

    /// Sends what the session has written, followed by `body`.
    pub fn send(&mut self, body: &[u8], context: &mut Context) {
        let head = &mut context.space.output;
        if let Some(tls) = &mut self.tls {
            tls.seal(head, body, &mut context.sealed);
            self.send_sealed(&mut context.sealed);
        } else {
            self.transmit(head, body);
        }
        head.clear();
        self.restart_clock(context);
    }

    /// Leaves the clock alone, so that a whole handshake has one period.
    fn send_sealed(&mut self, sealed: &mut Vec<u8>) {
        if !sealed.is_empty() {
            self.transmit(sealed, &[]);
            sealed.clear();
            sealed.shrink_to(SEALED_ROOM);
        }
    }

    fn finish_tls(&mut self, context: &mut Context) {
        if let Some(mut tls) = self.tls.take() {
            tls.finish(&mut context.sealed);
            self.send_sealed(&mut context.sealed);
        }
    }

    /// Keeps what the socket will not take.
    fn transmit(&mut self, head: &[u8], body: &[u8]) {
        let sent = if self.output.is_empty() { self.write(head, body) } else { 0 };
        self.output.extend(head.get(sent..).unwrap_or_default());
        self.output.extend(&body[sent.saturating_sub(head.len())..]);
    }

    fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let sent = self.socket.send([head, body]);
        self.broken |= sent.is_err_and(|error| error != Errno::AGAIN);
        sent.unwrap_or(0)
    }

    pub fn restart_clock(&mut self, context: &Context) {
        self.in_head = false;
        self.deadline = match self.session.phase() {
            _ if !self.output.is_empty() => context.now + context.client_timeout,
            Phase::Head => context.now + context.idle_timeout,
            Phase::Body | Phase::Closing => context.now + context.client_timeout,
            Phase::Streaming if self.session.wants_body() => context.now + context.client_timeout,
            Phase::Waiting | Phase::Streaming => NEVER,
        };
    }

    /// Returns whether all output has gone.
    fn drain_output(&mut self, context: &Context) -> bool {
        if !self.output.is_empty() {
            let output = std::mem::take(&mut self.output);
            let sent = self.write(&output[self.sent..], &[]);
            self.sent = (self.sent + sent) % output.len();
            if sent == 0 || self.sent > 0 {
                self.output = output;
            }
            if sent > 0 {
                self.restart_clock(context);
            }
        }
        self.output.is_empty()
    }

    /// Gives up on the request that is arriving. Returns false if there is none to answer.
    pub fn abort(&mut self, refusal: &Refusal, context: &mut Context) -> bool {
        let is_reading =
            self.in_head || self.session.phase() == Phase::Body || self.session.wants_body();
        if !is_reading || !self.output.is_empty() {
            return false;
        }
        self.session.abort(refusal, &mut context.space);
        (self.input, self.start) = (Vec::new(), 0);
        self.send(&[], context);
        true
    }

    /// Does all that can be done without waiting.
    pub fn turn(&mut self, context: &mut Context, app: &mut impl Application) -> Turn {
        for _ in 0..TURN {
            let is_drained = self.drain_output(context);
            if self.broken {
                return Turn::Close;
            }
            match self.session.phase() {
                Phase::Streaming if self.session.wants_body() => {}
                _ if !is_drained => return Turn::Wait,
                Phase::Waiting | Phase::Streaming => return Turn::Wait,
                Phase::Closing if self.tls.is_some() => {
                    self.finish_tls(context);
                    continue;
                }
                Phase::Closing if !self.lingering => {
                    self.lingering = true;
                    self.deadline = context.now + LINGER;
                    self.socket.finish_sending();
                }
                _ => {}
            }
            if self.use_input(context, app) {
                continue;
            }
            if !self.readable && !self.has_ended {
                return Turn::Wait;
            }
            if self.has_ended || !self.receive(context, app) {
                return Turn::Close;
            }
        }
        Turn::Again
    }

    /// Offers stored input to the session. Returns whether it took any.
    fn use_input(&mut self, context: &mut Context, app: &mut impl Application) -> bool {
        if self.input.is_empty() {
            return false;
        }
        let used = self.session.advance(&self.input[self.start..], &mut context.space, app);
        self.start += used;
        if self.start == self.input.len() {
            (self.input, self.start) = (Vec::new(), 0);
        }
        self.after_advance(used, context);
        used > 0
    }

    /// Reads once. Returns false at the end of the stream.
    fn receive(&mut self, context: &mut Context, app: &mut impl Application) -> bool {
        let scratch = &mut context.scratch;
        let count = match self.socket.recv(scratch) {
            Ok(count @ 1..) => count,
            Err(Errno::AGAIN) => 0,
            Ok(_) | Err(_) => return false,
        };
        // A short read emptied the socket, but the end of the stream brings no further edge.
        self.readable = count == scratch.len() || (self.hung_up && count > 0);
        if count > 0 && !self.lingering {
            let scratch = std::mem::take(scratch);
            self.decode(&scratch[..count], context, app);
            context.scratch = scratch;
        }
        true
    }

    fn decode(&mut self, bytes: &[u8], context: &mut Context, app: &mut impl Application) {
        const PLAIN: Refusal = Refusal::new(400, "this port speaks TLS; use https://");
        let Some(tls) = &mut self.tls else { return self.take_in(bytes, context, app) };
        let mut opened = std::mem::take(&mut context.opened);
        let stream = tls.open(bytes, &mut opened, &mut context.sealed);
        self.send_sealed(&mut context.sealed);
        self.has_ended = stream == Stream::Ended;
        match stream {
            Stream::Open | Stream::Ended if opened.is_empty() => {}
            Stream::Open | Stream::Ended => self.take_in(&opened, context, app),
            Stream::Plain => {
                self.tls = None;
                self.session.abort(&PLAIN, &mut context.space);
                self.send(&[], context);
            }
            Stream::Failed => self.broken = true,
        }
        context.tls_failures += u64::from(matches!(stream, Stream::Plain | Stream::Failed));
        opened.clear();
        context.opened = opened;
    }

    fn take_in(&mut self, bytes: &[u8], context: &mut Context, app: &mut impl Application) {
        if self.input.is_empty() {
            let used = self.session.advance(bytes, &mut context.space, app);
            self.input.extend(&bytes[used..]);
            self.after_advance(used, context);
        } else {
            self.input.drain(..std::mem::take(&mut self.start));
            self.input.extend(bytes);
        }
    }

    fn after_advance(&mut self, used: usize, context: &mut Context) {
        if !context.space.output.is_empty() {
            self.send(&[], context);
        } else if used > 0 {
            self.restart_clock(context);
        } else if self.session.phase() == Phase::Head && !self.in_head {
            // One period for the whole head, however slowly it drips.
            self.in_head = true;
            self.deadline = context.now + context.client_timeout;
        }
    }
}
