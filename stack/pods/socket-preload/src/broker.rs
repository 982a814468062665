//! Asks the broker for a slot, and never waits for its answer.

use std::env;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock};

use offpath_os::fork::Origin;
use offpath_os::socket::Connection;
use offpath_socket_memory::protocol::{self, Application, Grant, Question, Reply};
use offpath_socket_memory::{Endpoint, Region, Role};
use rustix::net::{getpeername, getsockname, sockopt};
use rustix::process::{PTracer, Pid, set_ptracer};

use crate::borrow;
use crate::hidden::Hidden;

struct Settings {
    address: String,
    token: Option<String>,
    is_paired: bool,
}

/// Read at the start, since programs such as nginx clear their environment.
static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// What the broker grants an end.
pub struct Slot {
    pub endpoint: Endpoint,
    pub bell: Hidden,
    pub tap: Hidden,
    pub identity: Identity,
}

#[derive(Clone, Copy)]
pub struct Identity {
    /// The kernel's name for the socket.
    pub cookie: u64,
    process: Origin,
    fd: RawFd,
}

impl Identity {
    /// Whether the broker knows the socket as `fd` of this process. It takes it from there to
    /// return the connection, if the program is too busy to.
    pub fn is_known_as(&self, fd: RawFd) -> bool {
        self.fd == fd && !self.process.is_inherited()
    }
}

/// An application that has been sent.
pub struct Pending {
    broker: Hidden<Connection>,
    identity: Identity,
}

pub enum Answer {
    NotYet,
    Declined,
    Granted(Slot),
}

pub fn configure() {
    let Ok(address) = env::var(protocol::BROKER_VARIABLE) else { return };
    let token = env::var(protocol::TOKEN_VARIABLE).ok();
    let is_paired = env::var_os(protocol::PAIRED_VARIABLE).is_some();
    // Descriptors cannot cross a TCP connection.
    if address.parse::<SocketAddr>().is_err() {
        let _ = SETTINGS.set(Settings { address, token, is_paired });
    }
}

pub fn is_configured() -> bool {
    SETTINGS.get().is_some()
}

/// Whether anything still listens at the broker's address.
pub fn is_there() -> bool {
    use std::io::ErrorKind::{ConnectionRefused, NotFound};
    let error = SETTINGS.get().and_then(|it| protocol::connect(&it.address).err());
    !error.is_some_and(|it| [ConnectionRefused, NotFound].contains(&it.kind()))
}

fn tell(fd: RawFd, question: Question) -> Option<Connection> {
    let settings = SETTINGS.get()?;
    let (broker, socket_watch) =
        (protocol::connect(&settings.address).ok()?, protocol::socket_watch(borrow(fd)).ok()?);
    protocol::tell(&broker, settings.token.as_deref(), question, Some(socket_watch.as_fd()))
        .ok()?;
    Some(broker)
}

pub fn listening(fd: RawFd) {
    tell(fd, Question::Listening);
}

/// `None` unless it is a connection whose peer could share memory with it.
pub fn describe(fd: RawFd, role: Role) -> Option<Application> {
    let socket = borrow(fd);
    let own = SocketAddr::try_from(getsockname(socket).ok()?).ok()?;
    let peer = SocketAddr::try_from(getpeername(socket).ok()??).ok()?;
    let ip = peer.ip().to_canonical();
    let is_near = SETTINGS.get()?.is_paired || ip.is_loopback() || ip == own.ip().to_canonical();
    let is_tcp = sockopt::socket_protocol(socket) == Ok(Some(rustix::net::ipproto::TCP));
    let (cookie, namespace) =
        (sockopt::socket_cookie(socket).ok()?, offpath_os::tcp::namespace(socket));
    (is_near && is_tcp).then_some(Application { role, own, peer, namespace, cookie, fd })
}

pub fn apply(application: Application) -> Option<Pending> {
    let broker = tell(application.fd, Question::Apply(application))?;
    // Under Yama, only an ancestor may take a descriptor unless it is named.
    if let Some(broker) = broker.peer_process().ok().and_then(Pid::from_raw) {
        let _ = set_ptracer(PTracer::ProcessID(broker));
    }
    let identity =
        Identity { cookie: application.cookie, process: Origin::here(), fd: application.fd };
    Some(Pending { broker: Hidden::new(broker.into()).ok()?, identity })
}

impl Pending {
    pub fn answer(&self) -> Answer {
        match self.broker.try_recv() {
            Ok(None) => Answer::NotYet,
            Ok(Some((Reply::Granted(grant), fds))) => {
                self.take(&grant, fds).map_or(Answer::Declined, Answer::Granted)
            }
            _ => Answer::Declined,
        }
    }

    fn take(&self, grant: &Grant, fds: Vec<OwnedFd>) -> Option<Slot> {
        let [memory, bell, tap] = fds.try_into().ok()?;
        let endpoint = Endpoint::new(map(grant, memory)?, grant.lease, grant.role, grant.side)?;
        let (bell, tap) = (Hidden::new(bell).ok()?, Hidden::new(tap).ok()?);
        Some(Slot { endpoint, bell, tap, identity: self.identity })
    }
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
