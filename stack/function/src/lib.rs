//! The library that Offpath functions are written against.
//!
//! ```no_run
//! use offpath_function::{Function, Request};
//!
//! let function = Function::attach()?;
//! let (stock, price) = (function.resolve("stock")?, function.resolve("price")?);
//! function.serve(async |request: Request| {
//!     // Both calls start at once; the handler sleeps until they are back.
//!     let stock = function.call(stock, function.buffer_with(&request.payload)?);
//!     let price = function.call(price, request.payload);
//!     let mut reply = stock.await?;
//!     reply.append(&price.await?)?;
//!     Ok(reply)
//! });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Function`] belongs to one thread. Each further thread, and each forked child, attaches
//! again and becomes an instance of its own.
#![forbid(unsafe_code)]

mod attach;
mod batch;
mod call;
mod endpoint;
mod executor;
mod forks;
mod handling;
pub mod http;
mod links;
mod request;
mod traces;
mod usage;

use std::cell::{RefCell, RefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::Duration;

pub use call::{Call, join};
use endpoint::{Endpoint, Outcome};
pub use forks::decline_fork;
use offpath_os::clock::{self, NEVER};
use offpath_os::poll::Poller;
pub use offpath_pool::Buffer;
use offpath_pool::Holder;
pub use offpath_wire::{Error, Mark};
use offpath_wire::{FunctionId, GATEWAY, Kind, Pin};
pub use request::{Request, Responder};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How long a call may take if it is given no time and inherits none.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// A function, as caller or callee.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target(pub FunctionId);

impl Target {
    /// The caller of requests that came over HTTP.
    pub const GATEWAY: Self = Self(GATEWAY);
}

/// What [`Function::next_event`] returns.
#[derive(Debug)]
pub enum Event {
    Request(Request, Responder),
    /// A call that was given `tag` by [`Call::detach`] has ended.
    Finished {
        tag: u64,
        result: Result<Buffer>,
    },
}

struct Shared {
    endpoint: RefCell<Endpoint>,
    holder: Holder,
    poller: Poller,
    names: Vec<String>,
    target: Target,
}

/// This instance's attachment to its node. Clones share it.
#[derive(Clone)]
pub struct Function(Rc<Shared>);

impl Function {
    #[inline]
    fn endpoint(&self) -> RefMut<'_, Endpoint> {
        self.0.endpoint.borrow_mut()
    }

    /// This function's name in the manifest.
    pub fn name(&self) -> &str {
        self.name_of(self.0.target)
    }

    pub fn name_of(&self, target: Target) -> &str {
        self.0.names.get(usize::from(target.0)).map_or("gateway", String::as_str)
    }

    /// Looks a function up once, so that calls need not.
    pub fn resolve(&self, name: &str) -> Result<Target> {
        let index = self.0.names.iter().position(|known| known.eq_ignore_ascii_case(name));
        index.map(|index| Target(index as FunctionId)).ok_or(Error::UnknownFunction)
    }

    /// Takes a buffer from the tenant's pool, with no bytes in it yet.
    #[inline]
    pub fn alloc(&self) -> Result<Buffer> {
        self.0.holder.alloc()
    }

    /// The most that a payload can have.
    pub fn buffer_size(&self) -> usize {
        self.0.holder.pool().layout().buffer_size as usize
    }

    /// Takes a buffer and copies `bytes` into it.
    #[inline]
    pub fn buffer_with(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.alloc()?;
        buffer.append(bytes).map(|()| buffer)
    }

    /// Starts a call. Inside [`serve`](Self::serve) it inherits the deadline of the request being
    /// handled; elsewhere it has [`DEFAULT_TIMEOUT`].
    #[inline]
    pub fn call(&self, target: Target, payload: Buffer) -> Call {
        self.start(Kind::Request, target, payload, None)
    }

    /// Starts a call that ends within `timeout`, or by the inherited deadline if that is sooner.
    #[inline]
    pub fn call_within(&self, target: Target, payload: Buffer, timeout: Duration) -> Call {
        self.start(Kind::Request, target, payload, Some(timeout))
    }

    /// Sends a message that gets no reply. The [`Call`] ends, with an empty payload, once the
    /// receiver has taken it; drop that if you need not know.
    #[inline]
    pub fn send(&self, target: Target, payload: Buffer) -> Call {
        self.start(Kind::Message, target, payload, None)
    }

    /// Like [`send`](Self::send), but gives up if the receiver has not taken it within `timeout`.
    pub fn send_within(&self, target: Target, payload: Buffer, timeout: Duration) -> Call {
        self.start(Kind::Message, target, payload, Some(timeout))
    }

    #[inline]
    fn start(
        &self,
        kind: Kind,
        target: Target,
        payload: Buffer,
        timeout: Option<Duration>,
    ) -> Call {
        let id = self.endpoint().start(kind, target.0, payload, timeout.map(clock::nanos));
        Call::new(self.clone(), id)
    }

    /// Lets other handlers run for `duration`. It counts against the limit on open calls.
    pub async fn sleep(&self, duration: Duration) -> Result<()> {
        let id = self.endpoint().start_timer(clock::nanos(duration));
        match Call::new(self.clone(), id).await {
            Ok(_) | Err(Error::Deadline) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Blocks until a request or message arrives.
    #[inline]
    pub fn recv(&self) -> Result<(Request, Responder)> {
        self.endpoint().serve();
        let incoming = self.endpoint().block_until(NEVER, Endpoint::next_request)?;
        Ok(request::open(self, incoming))
    }

    /// Blocks until a request arrives or a detached call ends. Fails with [`Error::Deadline`] after
    /// `timeout`, which may be zero.
    pub fn next_event(&self, timeout: Option<Duration>) -> Result<Event> {
        let limit = timeout.map_or(NEVER, |it| clock::now().saturating_add(clock::nanos(it)));
        self.endpoint().serve();
        let outcome = self.endpoint().block_until(limit, Endpoint::next_outcome)?;
        Ok(self.event_of(outcome))
    }

    /// For an event loop of your own, before it [arms](Self::arm): the same, but it also gives up
    /// where the function's `wait` would have it sleep.
    pub fn linger(&self, timeout: Duration) -> Result<Event> {
        let outcome = self.endpoint().linger(clock::now().saturating_add(clock::nanos(timeout)))?;
        Ok(self.event_of(outcome))
    }

    #[inline]
    fn event_of(&self, outcome: Outcome) -> Event {
        match outcome {
            Outcome::Finished(tag, result) => Event::Finished { tag, result },
            Outcome::Request(incoming) => {
                let (request, responder) = request::open(self, incoming);
                Event::Request(request, responder)
            }
        }
    }

    /// Where down the chain the last call that failed did so, if that was with `error`.
    pub fn culprit_of(&self, error: Error) -> Option<Target> {
        let failure = self.endpoint().failure.filter(|it| it.0 == error && it.1 != GATEWAY);
        failure.map(|it| Target(it.1))
    }

    /// Makes the calls that follow part of a request's trace, or of none. They are otherwise part
    /// of the request that was taken last, or in [`serve`](Self::serve) of the handler's own.
    pub fn follow(&self, mark: Option<Mark>) {
        self.endpoint().traces.current = mark;
    }

    /// Says that this instance speaks [the protocol of long bodies](offpath_http::stream), and
    /// returns its name there. Without this, the library refuses them.
    #[doc(hidden)]
    pub fn take_pieces(&self) -> Pin {
        self.endpoint().takes_pieces = true;
        offpath_wire::pin_of(self.endpoint().node(), self.0.holder.id())
    }

    /// The gateway's side of that protocol.
    #[doc(hidden)]
    pub fn call_pinned(&self, target: Target, pin: Pin, payload: Buffer) -> Call {
        let id = self.endpoint().start_piece(target.0, pin, payload);
        Call::new(self.clone(), id)
    }

    /// From now on sends wake nobody until the next wait or [`flush`](Self::flush), so that a burst
    /// costs one wake-up per receiver. [`serve`](Self::serve) does this by itself.
    pub fn hold_doorbells(&self) {
        self.endpoint().batching = true;
    }

    fn batch<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = std::mem::replace(&mut self.endpoint().batching, true);
        let result = work();
        self.endpoint().batching = outer;
        self.flush();
        result
    }

    /// Wakes the receivers of all that has been sent. Handlers need this only to get a call under
    /// way before a long computation.
    pub fn flush(&self) {
        self.endpoint().flush();
    }

    /// For an event loop of your own: prepares to wait for [`as_fd`](AsFd::as_fd) to be readable,
    /// and returns for how long at most. Then call [`notify`](Self::notify) if it is, and
    /// [`next_event`](Self::next_event) with a timeout of zero in any case.
    pub fn arm(&self) -> Option<Duration> {
        clock::until(self.endpoint().arm(true).unwrap_or(0), clock::now())
    }

    /// See [`arm`](Self::arm).
    pub fn notify(&self) {
        self.endpoint().poll_sockets(Some(Duration::ZERO));
    }
}

impl AsFd for Function {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.poller.as_fd()
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Function({})", self.name())
    }
}
