//! What a program asks of its broker: one request and one reply on a new connection.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use offpath_os::socket::Connection;
use serde::{Deserialize, Serialize};

use crate::{Layout, Lease, Role};

/// Changes with the messages or with the layout of shared memory.
pub const VERSION: u32 = 1;

/// The variables that tell the library of its broker. Only the first is needed.
pub const BROKER_VARIABLE: &str = "OFFPATH_SOCKET_BROKER";
pub const TOKEN_VARIABLE: &str = "OFFPATH_SOCKET_TOKEN";
/// Set if the broker has a partner, so that a peer may be at another address.
pub const PAIRED_VARIABLE: &str = "OFFPATH_SOCKET_PAIRED";

/// How long a broker that is stopped can hold up a `connect` or an `accept`.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    /// Admits a program that has changed its user since it was started.
    pub token: Option<String>,
    pub question: Question,
}

/// All but the first two come with the socket, as proof that it is the caller's.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Question {
    /// The caller is about to run a program with the library. It may attach its own pidfd.
    Hello,
    Status,
    /// Tells that clients of this socket can expect a peer with the library.
    Listening,
    /// It names the server, as the kernel does not until the handshake is over.
    Connected(SocketAddr),
    Accepted,
    /// The socket came through `exec` or from another process, and may have a slot already.
    Inherited,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    Welcome {
        token: String,
        is_paired: bool,
    },
    Status(Status),
    /// It comes with the region and the connection's bell.
    Granted(Grant),
    /// The connection stays with the kernel.
    Declined,
    Refused(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// Tells a region that the caller has mapped already.
    pub region: u64,
    pub layout: Layout,
    pub side: u32,
    pub lease: Lease,
    pub role: Role,
    /// The peer is likely to join once it accepts the connection.
    pub expects_peer: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Those with the library at both ends.
    pub connections: usize,
    /// Written to shared memory since the broker started. Of a pair, the host's counts for both.
    pub bytes: Option<u64>,
    /// The bytes of the region that are backed by memory.
    pub memory: u64,
    /// The bytes of the arena that connections hold.
    pub lent: u64,
    /// Ends that stayed with the kernel as the broker had no slot or descriptor left.
    pub overflows: u64,
    /// Whether the broker on the other side is connected, if there is to be one.
    pub partner: Option<bool>,
}

pub fn ask(
    broker: &Connection,
    token: Option<&str>,
    question: Question,
    socket: Option<BorrowedFd>,
) -> io::Result<(Reply, Vec<OwnedFd>)> {
    broker.set_timeout(PATIENCE)?;
    let request = Request { version: VERSION, token: token.map(str::to_owned), question };
    broker.send(&request, socket.as_slice())?;
    broker.recv()
}
