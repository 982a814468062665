//! What functions, agent and engine say to one another before any data moves.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use offpath_os::pace::Wait;
use offpath_os::socket::{Connection, Received};
use offpath_wire::{FunctionId, Handle, InstanceId, Layout, NodeId, TenantId};
use serde::{Deserialize, Serialize};

use crate::Ticket;
pub use crate::hello::{Credential, Hello, Introduction};

/// The variable that holds the address of a function's agent.
pub const AGENT_VARIABLE: &str = "OFFPATH_AGENT";
/// The variable that holds its [`Token`](crate::Token).
pub const TOKEN_VARIABLE: &str = "OFFPATH_TOKEN";
/// Set where the kernel cannot confine functions, so that each must hide its own memory.
pub const HIDE_VARIABLE: &str = "OFFPATH_HIDE_MEMORY";

/// How long a blocking attach waits for each answer. An emulated DPU can take many seconds.
const TIME_LIMIT: Duration = Duration::from_secs(20);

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
        is_serving: bool,
        channel: Handle,
    },
    /// To a function: it has been sent every instance that there is of one that it wants.
    Introduced(FunctionId),
    /// To a function, from an agent that has adopted it: say again what you want.
    Adopted,
    /// To a fresh engine, with the pool's descriptor. One on a DPU has a window on it instead.
    Pool(TenantId),
    /// In place of that on the `doca` fabric, with what a BlueField needs to import the pool.
    Export(TenantId, Vec<u8>),
    /// With the channel that the caller came for. Between kernels, the connection becomes it.
    Channel(Handle),
    /// To a function, at any time: finish what is under way, as a successor has taken over.
    Leave,
}

/// All that an attached function says to its agent.
#[derive(Serialize, Deserialize)]
pub enum FunctionReport {
    /// It calls `function`, and wants a channel to each instance but the `known`, now and later.
    Wants {
        function: FunctionId,
        known: Vec<InstanceId>,
    },
    /// Its calls to one other since it last spoke.
    Usage {
        callee: FunctionId,
        calls: Box<offpath_metrics::Calls>,
    },
    /// A sibling has left a probe unanswered for this long.
    Silent {
        instance: InstanceId,
        seconds: u16,
    },
    /// It has begun to take requests.
    Serving,
    /// It has been told to leave, and will get no more requests and has none open.
    Drained,
    Points(Vec<crate::trace::Point>),
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub ticket: Ticket,
    pub layout: Layout,
    pub engine: String,
    pub wait: Wait,
    /// Every function's name, by id.
    pub functions: Vec<String>,
    /// Those that it may call without the engine.
    pub direct: Vec<FunctionId>,
    pub node: NodeId,
    /// Whether its function has so many replicas on so few cores that they should name a batch.
    pub is_in_crowd: bool,
}

/// Connects and shows the credential. The daemon's answers follow.
pub fn dial(address: &str, credential: Credential) -> io::Result<Connection> {
    let connection = Connection::connect(address)?;
    connection.set_timeout(TIME_LIMIT)?;
    Introduction::new(&connection, credential).advance(&connection, true)?;
    Ok(connection)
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

/// The one descriptor that came with a message.
pub fn only_fd(mut fds: Vec<OwnedFd>) -> io::Result<OwnedFd> {
    fds.pop().ok_or_else(|| io::Error::other("out of file descriptors; raise `ulimit -n`"))
}

pub fn refuse(connection: &Connection, reason: impl Into<String>) {
    let _ = connection.try_send(&Answer::Refused(reason.into()), &[]);
}
