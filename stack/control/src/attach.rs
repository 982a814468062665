//! What functions, agent and engine say to one another before any data moves.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use offpath_channel::{Channel, ChannelKind, End, Handle, comch};
use offpath_os::pace::Wait;
use offpath_os::poll::{self, Event, Interest, Poller, Watched};
use offpath_os::socket::{Connection, Received};
use offpath_wire::{FunctionId, InstanceId, Layout, TenantId};
use serde::{Deserialize, Serialize};

use crate::Ticket;
use crate::hello::Introduction;
pub use crate::hello::{Credential, Hello};

/// The variable that holds the address of a function's agent.
pub const AGENT_VARIABLE: &str = "OFFPATH_AGENT";
/// The variable that holds its [`Token`](crate::Token).
pub const TOKEN_VARIABLE: &str = "OFFPATH_TOKEN";
/// Set where the kernel cannot confine functions, so that each must hide its own memory.
pub const HIDE_VARIABLE: &str = "OFFPATH_HIDE_MEMORY";

/// How long a blocking attach waits for each answer. An emulated DPU can take many seconds.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Refused(String),
    /// To a caller on another kernel, before all else.
    Accepted,
    /// To a function, with its pool's descriptor.
    Welcome(Welcome),
    /// To a function, at any time, with a direct channel to another instance in its pool.
    Sibling {
        function: FunctionId,
        instance: InstanceId,
        channel: Handle,
    },
    /// To a fresh engine, with the pool's descriptor. One on a DPU has a window on it instead.
    Pool(TenantId),
    /// In place of that on the `doca` fabric, with what DOCA needs to import the pool.
    Export(TenantId, Vec<u8>),
    /// With the channel that the caller came for. Between kernels, the connection becomes it.
    Channel(Handle),
}

/// All that an attached function says to its agent.
#[derive(Serialize, Deserialize)]
pub enum Remark {
    /// Its calls to one other since it last spoke.
    Usage { callee: FunctionId, calls: Box<offpath_metrics::Calls> },
    /// A sibling has left a probe unanswered for this long.
    Silent { instance: InstanceId, seconds: u16 },
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub ticket: Ticket,
    pub layout: Layout,
    pub engine: String,
    pub wait: Wait,
    /// Every function's name, by id.
    pub functions: Vec<String>,
}

/// Connects and shows the credential. The daemon's answers follow.
pub fn knock(address: &str, credential: Credential) -> io::Result<Connection> {
    let connection = Connection::connect(address)?;
    connection.set_timeout(PATIENCE)?;
    Introduction::new(&connection, credential).advance(&connection, true)?;
    Ok(connection)
}

/// A request for a channel, from a loop that must not block.
pub struct Knock {
    connection: Watched<Connection>,
    introduction: Introduction,
}

impl Knock {
    /// Events for `token` must then be passed to [`notify`](Self::notify).
    pub fn start(
        address: &str,
        credential: Credential,
        poller: &Poller,
        token: poll::Token,
    ) -> io::Result<Self> {
        let connection = poller.watch(Connection::connect(address)?, token, Interest::BothEdges)?;
        Ok(Self { introduction: Introduction::new(&connection, credential), connection })
    }

    /// The channel, once it has come. After any error but `PermissionDenied`, knock again.
    pub fn notify(&mut self, event: Event) -> io::Result<Option<End>> {
        let is_introduced = self.introduction.advance(&self.connection, false)?;
        match if is_introduced { self.connection.try_recv()? } else { None } {
            Some(answer) => expect_channel(&self.connection, answer).map(Some),
            None if event.hung_up => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Ok(None),
        }
    }
}

/// Turns a refusal into a `PermissionDenied` error that gives its reason.
pub fn unless_refused(answer: Received<Answer>) -> io::Result<Received<Answer>> {
    match answer {
        (Answer::Refused(reason), _) => {
            Err(io::Error::new(io::ErrorKind::PermissionDenied, reason))
        }
        other => Ok(other),
    }
}

/// Answers a caller with a new channel, and opens our end of it.
pub fn offer_channel(
    connection: &Connection,
    kind: ChannelKind,
    poller: &Poller,
    token: poll::Token,
) -> io::Result<Box<dyn Channel>> {
    if connection.is_remote() {
        let end = End::over_tcp(connection.as_fd().try_clone_to_owned()?);
        connection.try_send(&Answer::Channel(end.handle), &[])?;
        return end.open(poller, token);
    }
    let [ours, theirs] = kind.pair()?;
    let channel = ours.open(poller, token)?;
    connection.try_send(&Answer::Channel(theirs.handle), &theirs.borrow_fds())?;
    Ok(channel)
}

/// Like [`offer_channel`], for an engine whose functions reach it through `server`.
pub fn offer_comch(
    connection: &Connection,
    server: &comch::Server,
    token: poll::Token,
) -> io::Result<Box<dyn Channel>> {
    let (channel, handle) = server.offer(connection.as_fd().try_clone_to_owned()?, token)?;
    connection.try_send(&Answer::Channel(handle), &[])?;
    Ok(channel)
}

/// The channel in an answer that should hold one.
pub fn expect_channel(connection: &Connection, answer: Received<Answer>) -> io::Result<End> {
    match unless_refused(answer)? {
        (Answer::Channel(handle), _) if connection.is_remote() => {
            Ok(End { handle, fds: vec![connection.as_fd().try_clone_to_owned()?] })
        }
        (Answer::Channel(handle), fds) => Ok(End { handle, fds }),
        _ => Err(io::Error::other("expected a channel")),
    }
}

/// The one descriptor that came with a message.
pub fn only_fd(mut fds: Vec<OwnedFd>) -> io::Result<OwnedFd> {
    fds.pop().ok_or_else(|| io::Error::other("out of file descriptors; raise `ulimit -n`"))
}

pub fn refuse(connection: &Connection, reason: impl Into<String>) {
    let _ = connection.try_send(&Answer::Refused(reason.into()), &[]);
}
