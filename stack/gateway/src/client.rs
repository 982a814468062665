//! One client: a kernel socket driving an HTTP session.

use std::io::IoSlice;
use std::os::fd::OwnedFd;

use offpath_http::{Application, Phase, Refusal, Session, Workspace};
use offpath_os::clock::{NEVER, Nanos, SECOND};
use offpath_os::poll::Event;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};

/// Reads and requests for one client in one turn, so that none can monopolise the loop.
const TURN: usize = 16;
/// How long to go on reading after the last response. Closing with input unread would reset the
/// connection, and the client might never see that response (RFC 9112 §9.6).
const LINGER: Nanos = 2 * SECOND;

/// What every client's turn needs.
pub(crate) struct Context {
    pub space: Workspace,
    pub scratch: Box<[u8]>,
    pub now: Nanos,
    pub client_timeout: Nanos,
    pub idle_timeout: Nanos,
}

/// How a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// Until an event, an answer or its deadline.
    Wait,
    /// It has more to do after the others.
    Again,
    Close,
}

pub(crate) struct Client {
    socket: OwnedFd,
    pub session: Session,
    /// Read but not yet used, from `start` on. Both this and `output` are normally empty.
    input: Vec<u8>,
    start: usize,
    /// What the socket would not take, from `sent` on. It is a copy, so no buffer waits on a client.
    output: Vec<u8>,
    sent: usize,
    readable: bool,
    hung_up: bool,
    broken: bool,
    lingering: bool,
    /// Whether the clock is running on a head that has begun to arrive.
    in_head: bool,
    pub deadline: Nanos,
}

impl Client {
    pub fn new(socket: OwnedFd, context: &Context) -> Self {
        Self {
            socket,
            session: Session::default(),
            input: Vec::new(),
            start: 0,
            output: Vec::new(),
            sent: 0,
            readable: false,
            hung_up: false,
            broken: false,
            lingering: false,
            in_head: false,
            deadline: context.now + context.client_timeout,
        }
    }

    /// The memory that it holds beyond its own size.
    pub fn buffered(&self) -> usize {
        self.input.capacity() + self.output.capacity() + self.session.buffered()
    }

    pub fn notify(&mut self, event: Event) {
        self.readable |= event.readable;
        self.hung_up |= event.hung_up;
    }

    /// Sends what the session has written, followed by `body`.
    pub fn send(&mut self, body: &[u8], context: &mut Context) {
        let head = &mut context.space.output;
        let sent = if self.output.is_empty() { self.write(head, body) } else { 0 };
        self.output.extend(head.get(sent..).unwrap_or_default());
        self.output.extend(&body[sent.saturating_sub(head.len())..]);
        head.clear();
        self.restart_clock(context);
    }

    fn write(&mut self, head: &[u8], body: &[u8]) -> usize {
        let (parts, control) =
            ([head, body].map(IoSlice::new), &mut SendAncillaryBuffer::default());
        let sent = net::sendmsg(&self.socket, &parts, control, SendFlags::NOSIGNAL);
        self.broken |= sent.is_err_and(|error| error != Errno::AGAIN);
        sent.unwrap_or(0)
    }

    fn restart_clock(&mut self, context: &Context) {
        self.in_head = false;
        self.deadline = match self.session.phase() {
            _ if !self.output.is_empty() => context.now + context.client_timeout,
            Phase::Head => context.now + context.idle_timeout,
            Phase::Body | Phase::Closing => context.now + context.client_timeout,
            Phase::Waiting => NEVER,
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
        let is_reading = self.in_head || self.session.phase() == Phase::Body;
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
                _ if !is_drained => return Turn::Wait,
                Phase::Waiting => return Turn::Wait,
                Phase::Closing if !self.lingering => {
                    self.lingering = true;
                    self.deadline = context.now + LINGER;
                    let _ = net::shutdown(&self.socket, Shutdown::Write);
                }
                _ => {}
            }
            if self.use_input(context, app) {
                continue;
            }
            if !self.readable {
                return Turn::Wait;
            }
            match net::recv(&self.socket, &mut context.scratch[..], RecvFlags::empty()) {
                Ok((count @ 1.., _)) => self.take_in(count, context, app),
                Err(Errno::AGAIN) => self.readable = false,
                Ok(_) | Err(_) => return Turn::Close,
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

    /// Deals with `count` bytes that have just been read into the scratch buffer.
    fn take_in(&mut self, count: usize, context: &mut Context, app: &mut impl Application) {
        // A short read emptied the socket, but the end of the stream brings no further edge.
        self.readable = count == context.scratch.len() || self.hung_up;
        let bytes = &context.scratch[..count];
        if self.lingering {
            return;
        }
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
