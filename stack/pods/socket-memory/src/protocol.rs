//! What a program asks of its broker: one request and one reply on a new connection.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use offpath_os::socket::Connection;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use serde::{Deserialize, Serialize};

use crate::{Layout, Lease, Role};

/// Changes with the messages or with the layout of shared memory.
pub const VERSION: u32 = 3;

/// The variables that tell the library of its broker. Only the first is needed.
pub const BROKER_VARIABLE: &str = "OFFPATH_SOCKET_BROKER";
pub const TOKEN_VARIABLE: &str = "OFFPATH_SOCKET_TOKEN";
/// Set if the broker has a partner, so that a peer may be at another address.
pub const PAIRED_VARIABLE: &str = "OFFPATH_SOCKET_PAIRED";

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    /// Admits a program that has changed its user since it was started.
    pub token: Option<String>,
    pub question: Question,
}

/// The last two come with the socket's [`socket_watch`]. The socket itself would stay open for
/// as long as the message was unread.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Question {
    /// The caller is about to run a program with the library. It may attach its own pidfd.
    Hello,
    Status,
    /// Keeps a transient broker for as long as the socket listens. It has no reply.
    Listening,
    Apply(Application),
}

/// One end of a connection asks for a slot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Application {
    pub role: Role,
    pub own: SocketAddr,
    pub peer: SocketAddr,
    pub namespace: Option<u64>,
    /// The kernel's name for the socket, and its number in the caller.
    pub cookie: u64,
    pub fd: i32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    Welcome {
        token: String,
        is_paired: bool,
    },
    Status(Status),
    /// It comes with the region, the connection's bell, and its tap: an epoll instance for both
    /// ends' sockets, which tells of anything that the kernel brings to either.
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
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Those that are in shared memory, in either direction.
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

/// Never blocks.
pub fn tell(
    broker: &Connection,
    token: Option<&str>,
    question: Question,
    fd: Option<BorrowedFd>,
) -> io::Result<()> {
    let request = Request { version: VERSION, token: token.map(str::to_owned), question };
    broker.try_send(&request, fd.as_slice())
}

/// An epoll instance with the socket in it. That holds no reference, and the kernel empties it when
/// the last descriptor closes, in whichever process and by whatever means.
pub fn socket_watch(socket: BorrowedFd) -> io::Result<OwnedFd> {
    let socket_watch = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&socket_watch, socket, EventData::new_u64(0), EventFlags::RDHUP)?;
    Ok(socket_watch)
}

/// Where `exec` starts a broker for this user, which is to hold it.
pub fn default_address(user: u32, instance: &str) -> String {
    format!("@offpath-socket-{VERSION}-{user}-{instance}")
}

/// Never blocks. Anybody can take an abstract address, so a default one must be its user's.
pub fn connect(address: &str) -> io::Result<Connection> {
    let broker = Connection::connect(address)?;
    let owner = address.strip_prefix(&format!("@offpath-socket-{VERSION}-"));
    let owner = owner.and_then(|rest| rest.split_once('-')?.0.parse::<u32>().ok());
    match owner.map(|owner| broker.peer_user().map(|user| (owner, user))).transpose()? {
        // In a user namespace, the same user may have another id.
        Some((owner, user)) if owner != user && user != rustix::process::geteuid().as_raw() => {
            let why = format!("user {user} holds {address}; give another --broker");
            Err(io::Error::new(io::ErrorKind::PermissionDenied, why))
        }
        _ => Ok(broker),
    }
}
