//! What the lambda compiler, the sandbox and the runtime agree on.
//!
//! ```
//! use offpath_lambda_abi::{Limits, LoadError, Loader, Request, Verdict};
//!
//! fn greet(sandbox: &dyn Loader, wasm: &[u8]) -> Result<(), LoadError> {
//!     let mut lambda = sandbox.load(wasm)?.instantiate("web", Limits::default())?;
//!     if let Ok(Verdict::Reply(reply)) = lambda.run(&Request::new(b"0")).verdict {
//!         println!("{}", reply.body.escape_ascii());
//!     }
//!     Ok(())
//! }
//! ```
//!
//! A *program* is one WebAssembly file: some lambdas of one tenant behind a generated match stage
//! and parser. They share its code and nothing else. This crate does not link wasmtime.
#![forbid(unsafe_code)]

pub mod frame;
mod metadata;

pub use metadata::{Header, LambdaInfo, Metadata};

/// The most bytes in a request's payload, in a reply's body, and in a service's answer.
pub const MAX_MESSAGE: usize = 4 << 20;
/// The most bytes in a program's file.
pub const MAX_PROGRAM: usize = 16 << 20;

/// Turns programs into machine code.
pub trait Loader: Send + Sync {
    /// Takes milliseconds, so it belongs on a thread that serves no requests.
    fn load(&self, wasm: &[u8]) -> Result<Box<dyn Program>, LoadError>;
}

pub trait Program: Send + Sync {
    fn lambdas(&self) -> &[LambdaInfo];

    /// One of [`Self::lambdas`], with a fresh memory of its own. It may outlive the program.
    fn instantiate(&self, name: &str, limits: Limits) -> Result<Box<dyn Lambda>, LoadError>;
}

pub trait Lambda: Send {
    /// Runs to completion and never blocks. The lambda is still usable after a [`Fault`].
    fn run(&mut self, request: &Request<'_>) -> Outcome<'_>;

    /// A hint that it runs after the present lambda, or else a little later.
    fn prefetch(&self, _is_next: bool) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// For each run. A cycle is about one WebAssembly instruction.
    pub cycles: u64,
    /// Bytes for the stack, the globals, the request and the reply together.
    pub memory: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { cycles: 50_000_000, memory: 16 << 20 }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    /// Whole, however many packets it came in. Of an HTTP request, the body.
    pub payload: &'a [u8],
    /// The request's first packet from its Ethernet header to at least the end of its UDP header,
    /// or nothing. It is read only if [`LambdaInfo::reads_packet`].
    pub packet: &'a [u8],
    pub http: Option<Http<'a>>,
    /// Set when the same request is run again after a [`Verdict::Ask`].
    pub answer: Option<Answer<'a>>,
}

impl<'a> Request<'a> {
    pub fn new(payload: &'a [u8]) -> Self {
        Self { payload, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Http<'a> {
    pub method: &'a str,
    /// Path and query.
    pub target: &'a str,
}

#[derive(Clone, Copy, Debug)]
pub struct Answer<'a> {
    /// [`Ask::state`], unchanged.
    pub state: u64,
    /// The service's whole answer, without the headers of its datagrams.
    pub message: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome<'a> {
    pub verdict: Result<Verdict<'a>, Fault>,
    /// As counted against [`Limits::cycles`].
    pub cycles: u64,
}

/// What to do with a request. The bytes are in the lambda's memory, until it runs again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    Reply(Reply<'a>),
    /// Send a message to a service, and run the request again with the [`Answer`].
    Ask(Ask<'a>),
    Drop,
    ToHost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply<'a> {
    /// From 200 to 599.
    pub status: u16,
    /// Printable ASCII. Empty if the lambda set none.
    pub content_type: &'a str,
    pub body: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask<'a> {
    /// A name in printable ASCII. The runtime decides whether the lambda may use it.
    pub service: &'a str,
    /// Without the header that the service wants on a datagram.
    pub message: &'a [u8],
    /// What the lambda wants to remember about this request, since others run meanwhile.
    pub state: u64,
}

/// Why one request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the lambda reached its cycle limit")]
    CycleLimit,
    #[error("the lambda reached outside its memory")]
    OutOfBounds,
    #[error("the lambda trapped")]
    Trap,
    #[error("the request or the reply is over 4 MiB, or does not fit in the lambda's memory")]
    TooLarge,
    #[error("the lambda gave a verdict, status, content type or service name that is not valid")]
    BadVerdict,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    #[error("not a lambda program: {0}")]
    Invalid(String),
    #[error("the program has no lambda named {name:?}; it has: {known}")]
    NoSuchLambda { name: String, known: String },
    #[error("the lambda needs {needed} bytes of memory but its limit is {limit}")]
    Memory { needed: u64, limit: usize },
    #[error("cannot start the lambda: {0}")]
    Start(String),
}
