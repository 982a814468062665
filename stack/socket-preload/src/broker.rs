//! Asks the broker for a socket's slot. If anything goes wrong, the socket stays with the kernel.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};

use offpath_os::socket::Connection;
use offpath_socket_memory::protocol::{self, Grant, Question, Reply};
use offpath_socket_memory::{Endpoint, Region};
use rustix::net::{SocketAddrAny, SocketType, getpeername, getsockname, sockopt};

use crate::borrow;
use crate::hidden::Hidden;
use crate::socket::Socket;
use crate::table::{self, Entry};

struct Settings {
    address: String,
    token: Option<String>,
    is_paired: bool,
}

/// Read at the start, since programs such as nginx clear their environment.
static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// Whether there is a broker to ask.
pub fn configure() -> bool {
    let Ok(address) = env::var(protocol::BROKER_VARIABLE) else { return false };
    let token = env::var(protocol::TOKEN_VARIABLE).ok();
    let is_paired = env::var_os(protocol::PAIRED_VARIABLE).is_some();
    // Descriptors cannot cross a TCP connection.
    address.parse::<SocketAddr>().is_err()
        && SETTINGS.set(Settings { address, token, is_paired }).is_ok()
}

pub fn connected(fd: RawFd, server: SocketAddr) -> Option<Arc<Socket>> {
    may_share_memory(fd, server.ip()).then(|| join(fd, Question::Connected(server)))?
}

pub fn listening(fd: RawFd) {
    ask(fd, Question::Listening);
}

pub fn accepted(fd: RawFd) -> Option<Arc<Socket>> {
    let client = internet(getpeername(borrow(fd)).ok()??)?;
    may_share_memory(fd, client.ip()).then(|| join(fd, Question::Accepted))?
}

/// Looks at a descriptor that another program had first.
pub fn adopt(fd: RawFd) {
    let is_connection = getsockname(borrow(fd)).ok().and_then(internet).is_some()
        && sockopt::socket_type(borrow(fd)) == Ok(SocketType::STREAM)
        && sockopt::socket_acceptconn(borrow(fd)) == Ok(false);
    let socket = is_connection.then(|| ask(fd, Question::Inherited)).flatten();
    table::set(fd, socket.filter(|socket| socket.has_joined()).map(Entry::Socket));
}

pub fn adopt_inherited() {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = open.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    open.into_iter().filter(|&fd| !table::has(fd)).for_each(adopt);
}

fn internet(address: SocketAddrAny) -> Option<SocketAddr> {
    address.try_into().ok()
}

/// Spares connections to other machines the question.
fn may_share_memory(fd: RawFd, peer: IpAddr) -> bool {
    let peer = peer.to_canonical();
    let own = || Some(internet(getsockname(borrow(fd)).ok()?)?.ip().to_canonical());
    SETTINGS.get().is_some_and(|settings| {
        settings.is_paired || peer.is_loopback() || peer.is_unspecified() || own() == Some(peer)
    })
}

fn join(fd: RawFd, question: Question) -> Option<Arc<Socket>> {
    // Only now, when nothing can fail, may the peer start to write to shared memory.
    ask(fd, question).inspect(|socket| socket.join())
}

fn ask(fd: RawFd, question: Question) -> Option<Arc<Socket>> {
    let settings = SETTINGS.get().filter(|_| fd < table::LIMIT)?;
    let broker = Connection::connect(&settings.address).ok()?;
    let reply = protocol::ask(&broker, settings.token.as_deref(), question, Some(borrow(fd)));
    let (Reply::Granted(grant), fds) = reply.ok()? else { return None };
    let [memory, bell] = fds.try_into().ok()?;
    let endpoint = Endpoint::new(map(&grant, memory)?, grant.lease, grant.role, grant.side)?;
    Socket::new(fd, endpoint, Hidden::new(bell).ok()?, grant.expects_peer).map(Arc::new)
}

/// A process maps a region once, and another only if its broker was restarted.
fn map(grant: &Grant, memory: OwnedFd) -> Option<Arc<Region>> {
    static LATEST: Mutex<Option<(u64, Arc<Region>)>> = Mutex::new(None);
    // After a `fork`, a thread that is no more may hold the lock.
    let mut latest = LATEST.try_lock().ok();
    if let Some(Some((name, region))) = latest.as_deref()
        && *name == grant.region
    {
        return Some(region.clone());
    }
    let region = Arc::new(Region::map(memory, grant.layout).ok()?);
    if let Some(latest) = &mut latest {
        **latest = Some((grant.region, region.clone()));
    }
    Some(region)
}
