//! Connects queue pairs through RDMA CM, which resolves addresses to GIDs and routes.
//!
//! The pairs stay ours instead of becoming the manager's, so they can share our queues and take a
//! path MTU that suits both ends. Every method blocks, for a bounded time.

use std::ffi::{CStr, c_void};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrAny;

use crate::library::{Library, Owned, done};
use crate::sys::{self, ConnParam, EventChannel, QpAttr};
use crate::{Device, QueuePair};

/// For each step of connecting.
const TIME_LIMIT: Duration = Duration::from_secs(5);
const RESOLVE_MS: i32 = 2000;
/// What a request has room for.
pub const MAX_GREETING: usize = 56;
/// What an acceptance has room for.
pub const MAX_ANSWER: usize = 196;
/// 4.096 µs × 2¹⁷ for each of 7 retries: a silent peer fails a send after about 4 s.
const ACK_TIMEOUT: u8 = 17;
const RETRIES: u8 = 7;
/// A receiver with nothing posted is asked again every 0.64 ms, for ever.
const NOT_READY_PAUSE: u8 = 12;
const FOR_EVER: u8 = 7;

struct Event {
    kind: u32,
    status: i32,
    id: *mut c_void,
    greeting: Vec<u8>,
}

/// An event channel and the identifiers on it. Dropping it tells their peers that we have gone.
pub struct Connections {
    ids: Vec<Owned<c_void>>,
    channel: Owned<EventChannel, ()>,
    library: &'static Library,
}

impl Connections {
    fn new(library: &'static Library) -> io::Result<Self> {
        let what = "reach RDMA CM (load the kernel module rdma_ucm)";
        // SAFETY: the order of the fields drops the identifiers before their channel.
        let channel = unsafe {
            let raw = (library.rdma_create_event_channel)();
            Owned::new(what, raw, library.rdma_destroy_event_channel)?
        };
        Ok(Self { ids: Vec::new(), channel, library })
    }

    /// # Safety
    /// `id` is new, and on this channel.
    unsafe fn adopt(&mut self, id: *mut c_void) -> io::Result<*mut c_void> {
        // SAFETY: by this function's contract. `next` acknowledges every event at once.
        self.ids
            .push(unsafe { Owned::new("make an identifier", id, self.library.rdma_destroy_id)? });
        Ok(id)
    }

    fn create_id(&mut self) -> io::Result<*mut c_void> {
        let (create, mut id) = (self.library.rdma_create_id, null_mut());
        // SAFETY: the channel is alive, and on success `id` is a new identifier on it.
        unsafe {
            done(
                "make an identifier",
                create(self.channel.raw, &mut id, null_mut(), sys::RDMA_PS_TCP),
            )?;
            self.adopt(id)
        }
    }

    fn next(&mut self, limit: Instant) -> io::Result<Event> {
        let fd = self.as_fd();
        let left = || Timespec::try_from(limit.saturating_duration_since(Instant::now())).ok();
        let wait = || poll(&mut [PollFd::new(&fd, PollFlags::IN)], left().as_ref());
        if Instant::now() > limit || rustix::io::retry_on_intr(wait)? == 0 {
            let cure = "check that the network passes RoCE (UDP port 4791)";
            return Err(io::Error::other(format!("the peer is silent on RDMA CM; {cure}")));
        }
        self.take_event()
    }

    /// Blocks unless the channel is readable.
    fn take_event(&mut self) -> io::Result<Event> {
        let mut raw = null_mut();
        // SAFETY: an event and its data are valid until it is acknowledged.
        unsafe {
            done("read an event", (self.library.rdma_get_cm_event)(self.channel.raw, &mut raw))?;
            let sys::CmEvent { id, event: kind, status, conn, .. } = *raw;
            let greeting = match conn.private_data.is_null() {
                true => Vec::new(),
                false => {
                    std::slice::from_raw_parts(conn.private_data, conn.private_data_len.into())
                        .to_vec()
                }
            };
            (self.library.rdma_ack_cm_event)(raw);
            if kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST {
                self.adopt(id)?;
            }
            Ok(Event { kind, status, id, greeting })
        }
    }

    fn unexpected(&self, event: &Event) -> io::Error {
        // SAFETY: it returns a static C string for any number.
        let name = unsafe { CStr::from_ptr((self.library.rdma_event_str)(event.kind)) };
        io::Error::other(format!("{} (status {})", name.to_string_lossy(), event.status))
    }

    fn expect(&mut self, kind: u32) -> io::Result<Event> {
        let event = self.next(Instant::now() + TIME_LIMIT)?;
        if event.kind == kind { Ok(event) } else { Err(self.unexpected(&event)) }
    }

    /// Port 0 is any. Returns the address that it has.
    fn listen(&mut self, device: &Device, port: u16, backlog: i32) -> io::Result<SocketAddr> {
        let (library, id) = (self.library, self.create_id()?);
        let mut address = SocketAddr::new(device.port().address, port);
        let (local, what) = (SocketAddrAny::from(address), format!("bind to {address} for RDMA"));
        // SAFETY: `self` keeps `id` alive, and the address outlives its call.
        unsafe {
            done(&what, (library.rdma_bind_addr)(id, local.as_ptr().cast()))?;
            done("listen on the RDMA port", (library.rdma_listen)(id, backlog))?;
            address.set_port(u16::from_be((library.rdma_get_src_port)(id)));
        }
        Ok(address)
    }

    /// Takes `pair` along the path that the manager has found for `id`, until it can send.
    fn ready(&self, id: *mut c_void, pair: &mut QueuePair, mtu: u32) -> io::Result<()> {
        for qp_state in [sys::IBV_QPS_INIT, sys::IBV_QPS_RTR, sys::IBV_QPS_RTS] {
            let (mut path, mut mask) = (QpAttr { qp_state, ..Default::default() }, 0);
            // SAFETY: callers pass one of `self.ids`.
            done("find a path", unsafe {
                (self.library.rdma_init_qp_attr)(id, &mut path, &mut mask)
            })?;
            // At each state, the mask leaves out those that do not apply.
            path.path_mtu = sys::IBV_MTU_256 + (mtu.clamp(256, 4096) / 256).ilog2();
            (path.timeout, path.retry_cnt) = (ACK_TIMEOUT, RETRIES);
            (path.min_rnr_timer, path.rnr_retry) = (NOT_READY_PAUSE, FOR_EVER);
            pair.modify(path, mask)?;
        }
        Ok(())
    }
}

/// Readable once a peer has hung up.
impl AsFd for Connections {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw).fd) }
    }
}

fn parameters(pair: &QueuePair) -> ConnParam {
    // The fabric's pairs never read. Others may have as many reads under way as the devices allow.
    let reads = if pair.shared.is_some() { 1 } else { sys::RDMA_MAX_RESP_RES as u8 };
    ConnParam {
        responder_resources: reads,
        initiator_depth: reads,
        retry_count: RETRIES,
        rnr_retry_count: FOR_EVER,
        srq: pair.shared.is_some().into(),
        qp_num: pair.number(),
        ..Default::default()
    }
}

fn any_port(device: &Device) -> SocketAddrAny {
    SocketAddr::new(device.port().address, 0).into()
}

/// Connects pairs to one [`Acceptor`] or [`Listener`].
pub struct Dialler {
    connections: Connections,
    from: SocketAddrAny,
    to: SocketAddrAny,
}

impl Dialler {
    pub fn new(device: &Arc<Device>, peer: SocketAddr) -> io::Result<Self> {
        let connections = Connections::new(device.library)?;
        Ok(Self { connections, from: any_port(device), to: peer.into() })
    }

    /// The acceptor sees `greeting`, padded with zeros, before it gives a pair of its own.
    pub fn connect(&mut self, pair: &mut QueuePair, greeting: &[u8], mtu: u32) -> io::Result<()> {
        self.call(pair, greeting, mtu).map(drop)
    }

    /// Like [`connect`](Self::connect), and returns the peer's answer, padded with zeros.
    pub fn call(&mut self, pair: &mut QueuePair, greeting: &[u8], mtu: u32) -> io::Result<Vec<u8>> {
        assert!(greeting.len() <= MAX_GREETING);
        let Self { connections, from, to } = self;
        let (library, id) = (connections.library, connections.create_id()?);
        let (private_data, private_data_len) = (greeting.as_ptr(), greeting.len() as u8);
        let mut request = ConnParam { private_data, private_data_len, ..parameters(pair) };
        // SAFETY: `connections` keeps `id` alive, and every pointer outlives its call.
        unsafe {
            let (from, to) = (from.as_ptr().cast(), to.as_ptr().cast());
            done("resolve the peer", (library.rdma_resolve_addr)(id, from, to, RESOLVE_MS))?;
            connections.expect(sys::RDMA_CM_EVENT_ADDR_RESOLVED)?;
            done("find a route", (library.rdma_resolve_route)(id, RESOLVE_MS))?;
            connections.expect(sys::RDMA_CM_EVENT_ROUTE_RESOLVED)?;
            done("connect", (library.rdma_connect)(id, &mut request))?;
            let answer = connections.expect(sys::RDMA_CM_EVENT_CONNECT_RESPONSE)?.greeting;
            connections.ready(id, pair, mtu)?;
            done("confirm a connection", (library.rdma_establish)(id))?;
            Ok(answer)
        }
    }

    pub fn finish(self) -> Connections {
        self.connections
    }
}

/// Listens on a port of its own for one [`Dialler`].
pub struct Acceptor {
    connections: Connections,
    address: SocketAddr,
    /// Accepted, but not yet confirmed by the dialler.
    unconfirmed: usize,
}

impl Acceptor {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let mut connections = Connections::new(device.library)?;
        let address = connections.listen(device, 0, 16)?;
        Ok(Self { connections, address, unconfirmed: 0 })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Handles one event, and returns the identifier if it is a request that `admits`.
    fn step(
        &mut self,
        limit: Instant,
        admits: impl Fn(&[u8]) -> bool,
    ) -> io::Result<Option<*mut c_void>> {
        let event = self.connections.next(limit)?;
        match event.kind {
            sys::RDMA_CM_EVENT_CONNECT_REQUEST if admits(&event.greeting) => {
                return Ok(Some(event.id));
            }
            sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: `next` has just adopted this identifier.
                unsafe { (self.connections.library.rdma_reject)(event.id, null(), 0) };
                self.connections.ids.pop();
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => self.unconfirmed -= 1,
            _ => return Err(self.connections.unexpected(&event)),
        }
        Ok(None)
    }

    /// Gives `pair` to the first caller whose greeting `admits`, and rejects the others.
    pub fn accept(
        &mut self,
        pair: &mut QueuePair,
        mtu: u32,
        admits: impl Fn(&[u8]) -> bool,
    ) -> io::Result<()> {
        let limit = Instant::now() + TIME_LIMIT;
        let id = loop {
            if let Some(id) = self.step(limit, &admits)? {
                break id;
            }
        };
        self.connections.ready(id, pair, mtu)?;
        self.unconfirmed += 1;
        // SAFETY: `connections` keeps `id` alive.
        done("accept", unsafe { (self.connections.library.rdma_accept)(id, &mut parameters(pair)) })
    }

    /// Waits until the dialler has confirmed every pair, and stops listening.
    pub fn finish(mut self) -> io::Result<Connections> {
        let limit = Instant::now() + TIME_LIMIT;
        while self.unconfirmed > 0 {
            self.step(limit, |_| false)?;
        }
        self.connections.ids.remove(0);
        Ok(self.connections)
    }
}

/// One connection to a [`Listener`], until it is dismissed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Caller(usize);

#[derive(Debug)]
pub enum Visit {
    /// With its greeting. Accept or dismiss it.
    Called(Caller, Vec<u8>),
    /// It has hung up or never confirmed, and has been dismissed.
    Left(Caller),
}

/// Listens on a known port for any number of [`Dialler`]s. It never blocks.
pub struct Listener {
    connections: Connections,
    address: SocketAddr,
}

impl Listener {
    /// Port 0 is any that is free.
    pub fn bind(device: &Arc<Device>, port: u16) -> io::Result<Self> {
        let mut connections = Connections::new(device.library)?;
        let address = connections.listen(device, port, 1024)?;
        rustix::io::ioctl_fionbio(&connections, true)?;
        Ok(Self { connections, address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// [`as_fd`](AsFd::as_fd) is readable while there may be any.
    pub fn next_visit(&mut self) -> io::Result<Option<Visit>> {
        loop {
            let event = match self.connections.take_event() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                event => event?,
            };
            let caller = Caller(event.id.addr());
            match event.kind {
                sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                    return Ok(Some(Visit::Called(caller, event.greeting)));
                }
                sys::RDMA_CM_EVENT_ESTABLISHED => {}
                _ if self.find(caller).is_none() => {
                    return Err(self.connections.unexpected(&event));
                }
                _ => {
                    self.dismiss(caller);
                    return Ok(Some(Visit::Left(caller)));
                }
            }
        }
    }

    /// The first identifier is the listener's own.
    fn find(&self, caller: Caller) -> Option<usize> {
        self.connections.ids.iter().position(|id| id.raw.addr() == caller.0).filter(|at| *at > 0)
    }

    /// Connects `pair` to `caller`, who sees `answer`. `prepare` runs once receives can be posted.
    pub fn accept(
        &mut self,
        caller: Caller,
        pair: &mut QueuePair,
        mtu: u32,
        answer: &[u8],
        prepare: impl FnOnce(&mut QueuePair) -> io::Result<()>,
    ) -> io::Result<()> {
        assert!(answer.len() <= MAX_ANSWER);
        let at = self.find(caller).ok_or_else(|| io::Error::other("the caller has left"))?;
        let id = self.connections.ids[at].raw;
        self.connections.ready(id, pair, mtu)?;
        prepare(pair)?;
        let (private_data, private_data_len) = (answer.as_ptr(), answer.len() as u8);
        let mut reply = ConnParam { private_data, private_data_len, ..parameters(pair) };
        // SAFETY: `connections` keeps `id` alive, and the answer outlives the call.
        done("accept", unsafe { (self.connections.library.rdma_accept)(id, &mut reply) })
    }

    /// Rejects a caller, or hangs up on one that was accepted.
    pub fn dismiss(&mut self, caller: Caller) {
        if let Some(at) = self.find(caller) {
            self.connections.ids.swap_remove(at);
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connections.as_fd()
    }
}
