//! Connects queue pairs through RDMA CM, which resolves addresses to GIDs and routes.
//!
//! The pairs stay ours instead of becoming the manager's, so they can share our queues and take a
//! path MTU that suits both ends. Every method blocks, for a bounded time.

use std::ffi::{CStr, c_void};
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrAny;

use crate::library::{Library, Owned, done};
use crate::sys::{self, ConnParam, EventChannel, QpAttr};
use crate::{Device, QueuePair};

/// For each step of connecting.
const PATIENCE: Duration = Duration::from_secs(5);
const RESOLVE_MS: i32 = 2000;
/// What a request has room for.
pub const MAX_GREETING: usize = 56;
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
        // SAFETY: the descriptor is open for as long as the channel is.
        let fd = unsafe { BorrowedFd::borrow_raw((*self.channel.raw).fd) };
        let left = || Timespec::try_from(limit.saturating_duration_since(Instant::now())).ok();
        let wait = || poll(&mut [PollFd::new(&fd, PollFlags::IN)], left().as_ref());
        if Instant::now() > limit || rustix::io::retry_on_intr(wait)? == 0 {
            let cure = "check that the network passes RoCE (UDP port 4791)";
            return Err(io::Error::other(format!("the peer is silent on RDMA CM; {cure}")));
        }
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

    fn expect(&mut self, kind: u32) -> io::Result<()> {
        let event = self.next(Instant::now() + PATIENCE)?;
        if event.kind == kind { Ok(()) } else { Err(self.unexpected(&event)) }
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

fn parameters(pair: &QueuePair) -> ConnParam {
    ConnParam {
        responder_resources: 1,
        initiator_depth: 1,
        retry_count: RETRIES,
        rnr_retry_count: FOR_EVER,
        srq: 1,
        qp_num: pair.number(),
        ..Default::default()
    }
}

fn any_port(device: &Device) -> SocketAddrAny {
    SocketAddr::new(device.port().address, 0).into()
}

/// Connects pairs to one [`Acceptor`].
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
            connections.expect(sys::RDMA_CM_EVENT_CONNECT_RESPONSE)?;
            connections.ready(id, pair, mtu)?;
            done("confirm a connection", (library.rdma_establish)(id))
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
        let (library, local) = (device.library, any_port(device));
        let mut connections = Connections::new(library)?;
        let id = connections.create_id()?;
        // SAFETY: `connections` keeps `id` alive, and the address outlives its call.
        let port = unsafe {
            done("bind to the RDMA port", (library.rdma_bind_addr)(id, local.as_ptr().cast()))?;
            done("listen on the RDMA port", (library.rdma_listen)(id, 16))?;
            u16::from_be((library.rdma_get_src_port)(id))
        };
        let address = SocketAddr::new(device.port().address, port);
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
        let limit = Instant::now() + PATIENCE;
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
        let limit = Instant::now() + PATIENCE;
        while self.unconfirmed > 0 {
            self.step(limit, |_| false)?;
        }
        self.connections.ids.remove(0);
        Ok(self.connections)
    }
}
