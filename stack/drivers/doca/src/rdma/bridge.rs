//! Our own listener on RDMA CM. DOCA's would not say who is calling, nor what they sent along.

use std::ffi::c_int;
use std::io;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null, null_mut};

use rustix::net::SocketAddrAny;

use crate::sys::{self, rdma_cm_event_type, rdma_cm_id, rdma_event_channel};

const BACKLOG: c_int = 16;

fn failed(what: &str) -> io::Error {
    io::Error::other(format!("RDMA CM cannot {what}: {}", io::Error::last_os_error()))
}

fn done(what: &str, status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(failed(what)) }
}

pub(super) struct News {
    pub kind: rdma_cm_event_type,
    pub id: *mut rdma_cm_id,
    private_data: Vec<u8>,
}

/// Where the events of identifiers queue. It must outlive them.
pub(super) struct Channel(NonNull<rdma_event_channel>);

impl Channel {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the channel owns its descriptor until `drop`.
        unsafe {
            let raw = NonNull::new(sys::rdma_create_event_channel());
            let channel = Self(raw.ok_or_else(|| failed("start (load the module rdma_ucm)"))?);
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(channel.0.as_ref().fd), true)?;
            Ok(channel)
        }
    }

    /// Acknowledges the event too, or destroying its identifier would block.
    pub fn next(&self) -> Option<News> {
        let mut raw = null_mut();
        // SAFETY: an event and its data are good until it is acknowledged.
        unsafe {
            (sys::rdma_get_cm_event(self.0.as_ptr(), &raw mut raw) == 0).then_some(())?;
            let (kind, id, sent) = ((*raw).event, (*raw).id, (*raw).param.conn);
            let (data, len) = (sent.private_data.cast::<u8>(), sent.private_data_len.into());
            let private_data = match data.is_null() {
                true => Vec::new(),
                false => std::slice::from_raw_parts(data, len).to_vec(),
            };
            sys::rdma_ack_cm_event(raw);
            Some(News { kind, id, private_data })
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its owner has ended every identifier on it.
        unsafe { sys::rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

struct Id(*mut rdma_cm_id);

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its events have been acknowledged.
        unsafe { sys::rdma_destroy_id(self.0) };
    }
}

/// Listens on a port of its own.
pub struct Listener {
    _id: Id,
    channel: Channel,
    address: SocketAddr,
}

// SAFETY: librdmacm's objects belong to no thread, and DOCA has seen neither of these.
unsafe impl Send for Listener {}

/// Somebody's wish to connect. Dropping it refuses them.
pub struct Request<'a> {
    pub from: Option<IpAddr>,
    /// Padded with zeros.
    pub private_data: Vec<u8>,
    id: Option<Id>,
    _listener: PhantomData<&'a Listener>,
}

impl Listener {
    pub fn bind(address: IpAddr) -> io::Result<Self> {
        let (channel, mut raw) = (Channel::new()?, null_mut());
        let mut any_port = SocketAddrAny::from(SocketAddr::new(address, 0));
        // SAFETY: here and in `Self`, the identifier drops before its channel.
        unsafe {
            let space = sys::RDMA_PS_TCP;
            done(
                "start",
                sys::rdma_create_id(channel.0.as_ptr(), &raw mut raw, null_mut(), space),
            )?;
            let id = Id(raw);
            done("bind to the RDMA port", sys::rdma_bind_addr(raw, any_port.as_mut_ptr().cast()))?;
            done("listen", sys::rdma_listen(raw, BACKLOG))?;
            let port = u16::from_be(sys::rdma_get_src_port(raw));
            Ok(Self { _id: id, channel, address: SocketAddr::new(address, port) })
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Does not block.
    pub fn next(&self) -> Option<Request<'_>> {
        let News { id, private_data, .. } = std::iter::from_fn(|| self.channel.next())
            .find(|news| news.kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST)?;
        // SAFETY: a request comes with a new identifier, which holds the caller's address.
        let from = unsafe {
            let storage = &raw const (*id).route.addr.__bindgen_anon_2.dst_storage;
            SocketAddrAny::read(storage.cast(), size_of_val(&*storage) as u32)
        };
        let from = SocketAddr::try_from(from).ok().map(|from| from.ip());
        Some(Request { from, private_data, id: Some(Id(id)), _listener: PhantomData })
    }
}

impl Request<'_> {
    /// Gives up the identifier, whose events go to `channel` from now on.
    pub(super) fn move_to(mut self, channel: &Channel) -> io::Result<*mut rdma_cm_id> {
        let raw = self.id.as_ref().expect("only this takes it").0;
        // SAFETY: both are live, and the identifier's one event has been acknowledged.
        done("hand over a request", unsafe { sys::rdma_migrate_id(raw, channel.0.as_ptr()) })?;
        std::mem::forget(self.id.take());
        Ok(raw)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            // SAFETY: the identifier is live, and its request unanswered.
            unsafe { sys::rdma_reject(id.0, null(), 0) };
        }
    }
}
