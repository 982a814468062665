//! The connections of a queue, from the first word on RDMA CM to their end.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::CString;
use std::io;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::rc::Rc;

use super::bridge::Channel;
use super::queue::State;
use super::{Event, HEADER, Owner, Queue, Request};
use crate::Range;
use crate::context::{self, Context};
use crate::sys::{self, Failure, Owned, doca_data, doca_rdma, doca_rdma_connection, rdma_cm_id};

type Raw = *mut doca_rdma_connection;

/// A connection's user data: its owner, then a serial number. DOCA reuses connection objects, so
/// their addresses would not tell a late event from a new one.
type Key = u64;

pub(super) fn owner_of(key: Key) -> Owner {
    (key >> 32) as Owner
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// DOCA names the connection only once it is established.
    Dialling,
    /// Dialled, and no longer wanted.
    Abandoned,
    Accepted(Raw, *mut rdma_cm_id),
    Established(Raw),
    Ended,
}

struct Entry {
    phase: Cell<Phase>,
    /// DOCA uses it for as long as the connection lasts.
    _address: Option<Owned<sys::doca_rdma_addr>>,
}

impl Entry {
    /// # Safety
    /// Its context is running or stopping.
    unsafe fn disconnect(&self) {
        match self.phase.replace(Phase::Ended) {
            Phase::Dialling | Phase::Abandoned => self.phase.set(Phase::Abandoned),
            Phase::Accepted(raw, _) | Phase::Established(raw) => {
                // SAFETY: DOCA keeps a connection until this call, or until it reports a failure.
                let _ = unsafe { call!(doca_rdma_connection_disconnect(raw)) };
            }
            Phase::Ended => {}
        }
    }
}

pub(super) struct Directory {
    /// Those that have not ended. Never borrowed during a call to DOCA.
    entries: RefCell<HashMap<Key, Rc<Entry>>>,
    serial: Cell<u32>,
    /// For the identifiers that DOCA has taken over from a listener, and may keep to its own end.
    channel: Channel,
}

impl Directory {
    pub fn new() -> io::Result<Self> {
        Ok(Self { entries: RefCell::default(), serial: Cell::new(0), channel: Channel::new()? })
    }

    fn get(&self, key: Key) -> Option<Rc<Entry>> {
        self.entries.borrow().get(&key).cloned()
    }

    fn all(&self) -> Vec<Rc<Entry>> {
        self.entries.borrow().values().cloned().collect()
    }

    pub fn hang_up<S>(&self, context: &Context<doca_rdma, S>) {
        if !context.is_idle() {
            // SAFETY: the context is not idle.
            self.all().iter().for_each(|entry| unsafe { entry.disconnect() });
        }
    }

    /// For a context that has stopped, and so forgotten its connections.
    pub fn clear(&self) {
        self.entries.take().values().for_each(|entry| entry.phase.set(Phase::Ended));
    }
}

pub(super) unsafe extern "C" fn on_established<T>(raw: Raw, key: doca_data, data: doca_data) {
    // SAFETY: DOCA calls this for a live connection of a running `Queue<T>`, with its key.
    unsafe {
        let (directory, key) = (&context::state::<State<T>>(data).directory, key.u64_);
        let Some(entry) = directory.get(key) else { return };
        if entry.phase.replace(Phase::Established(raw)) == Phase::Abandoned {
            directory.entries.borrow_mut().remove(&key);
            entry.disconnect();
        }
    }
}

/// A connection that the peer has closed is still ours to disconnect. One that failed is not.
pub(super) unsafe extern "C" fn on_ended<T, const IS_OURS: bool>(
    _: Raw,
    key: doca_data,
    data: doca_data,
) {
    // SAFETY: DOCA calls this for a connection of a `Queue<T>` that is not idle, with its key.
    unsafe {
        let (state, key) = (context::state::<State<T>>(data), key.u64_);
        let Some(entry) = state.directory.entries.borrow_mut().remove(&key) else { return };
        if IS_OURS {
            entry.disconnect();
        }
        entry.phase.set(Phase::Ended);
        let error = match IS_OURS {
            true => io::ErrorKind::UnexpectedEof.into(),
            false => io::Error::other("an RDMA connection failed or was refused"),
        };
        state.events.borrow_mut().push_back(Event::Failed { owner: owner_of(key), error });
    }
}

/// One queue pair. Dropping it disconnects, and its unfinished sends then fail.
pub struct Connection<T> {
    key: Key,
    entry: Rc<Entry>,
    queue: Queue<T>,
}

impl<T> Queue<T> {
    fn enter(
        &self,
        owner: Owner,
        phase: Phase,
        address: Option<Owned<sys::doca_rdma_addr>>,
    ) -> Connection<T> {
        let directory = &self.0.directory;
        directory.serial.update(|serial| serial.wrapping_add(1));
        let key = Key::from(owner) << 32 | Key::from(directory.serial.get());
        let entry = Rc::new(Entry { phase: Cell::new(phase), _address: address });
        directory.entries.borrow_mut().insert(key, entry.clone());
        Connection { key, entry, queue: Self(self.0.clone()) }
    }

    /// A queue whose room has gone to connections that failed gets it back only by a restart.
    fn refuse(&self, failure: Failure) -> io::Error {
        if failure.code == sys::DOCA_ERROR_FULL {
            self.0.stop();
        }
        failure.into()
    }

    /// Starts to connect. DOCA has no way to send private data with the request.
    pub fn dial(&self, to: SocketAddr, owner: Owner) -> io::Result<Connection<T>> {
        let host = CString::new(to.ip().to_string())?;
        let family = match to {
            SocketAddr::V4(_) => sys::DOCA_RDMA_ADDR_TYPE_IPv4,
            SocketAddr::V6(_) => sys::DOCA_RDMA_ADDR_TYPE_IPv6,
        };
        // SAFETY: DOCA checks that the context is running, and the entry keeps the address.
        unsafe {
            let raw = get!(doca_rdma_addr_create(family, host.as_ptr(), to.port()))?;
            let address = Owned::new(raw, sys::doca_rdma_addr_destroy);
            let connection = self.enter(owner, Phase::Dialling, Some(address));
            call!(doca_rdma_connect_to_addr(self.0.raw(), raw, doca_data { u64_: connection.key }))
                .inspect_err(|_| connection.entry.phase.set(Phase::Ended))
                .map_err(|failure| self.refuse(failure))?;
            Ok(connection)
        }
    }

    /// Gives the caller a queue pair.
    pub fn accept(&self, request: Request, owner: Owner) -> io::Result<Connection<T>> {
        let (rdma, id) = (self.0.raw(), request.move_to(&self.0.directory.channel)?);
        // SAFETY: DOCA checks that the context is running. It owns `id` from the first call on,
        // even if that fails, since a leak is better than a second free.
        unsafe {
            let raw = get!(doca_rdma_bridge_prepare_connection(rdma, id))
                .map_err(|failure| self.refuse(failure))?;
            let connection = self.enter(owner, Phase::Accepted(raw, id), None);
            call!(doca_rdma_connection_set_user_data(raw, doca_data { u64_: connection.key }))?;
            call!(doca_rdma_bridge_accept(rdma, null_mut(), 0, raw))?;
            Ok(connection)
        }
    }

    /// Tells DOCA what RDMA CM has said about the connections that we accepted.
    fn relay(&self) {
        while let Some(news) = self.0.directory.channel.next() {
            for entry in self.0.directory.all() {
                let Phase::Accepted(raw, id) = entry.phase.get() else { continue };
                if id != news.id {
                    continue;
                }
                let is_good = news.kind == sys::RDMA_CM_EVENT_ESTABLISHED;
                // SAFETY: the caller has checked that the context is running, and `raw` is live.
                unsafe {
                    if is_good && call!(doca_rdma_bridge_established(self.0.raw(), raw)).is_ok() {
                        entry.phase.set(Phase::Established(raw));
                    } else {
                        entry.disconnect();
                    }
                }
            }
        }
    }
}

impl<T> Connection<T> {
    /// Whether it can send yet. Poll between calls; nothing is sure to announce the change.
    pub fn is_established(&self) -> io::Result<bool> {
        if self.queue.0.is_running() {
            self.queue.relay();
        }
        match self.entry.phase.get() {
            Phase::Established(_) => Ok(true),
            Phase::Dialling | Phase::Accepted(..) => Ok(false),
            Phase::Abandoned | Phase::Ended => {
                Err(io::Error::other("an RDMA connection failed or was refused"))
            }
        }
    }

    /// Starts a send, which may wait for the queue's `flush`.
    pub fn send(
        &self,
        header: &[u8; HEADER],
        payload: Option<Range>,
        number: u32,
    ) -> io::Result<()> {
        let Phase::Established(raw) = self.entry.phase.get() else {
            return Err(io::ErrorKind::NotConnected.into());
        };
        // SAFETY: the phase says so.
        Ok(unsafe { self.queue.send((raw, owner_of(self.key)), header, payload, number) }?)
    }

    pub fn disconnect(&self) {
        let context = &self.queue.0;
        if !context.is_idle() && !context.is_inherited() {
            // The device must have heard of a send in order to fail it.
            context.flush();
            // SAFETY: the context is not idle.
            unsafe { self.entry.disconnect() };
        }
    }
}

impl<T> Drop for Connection<T> {
    fn drop(&mut self) {
        self.disconnect();
        if self.entry.phase.get() != Phase::Abandoned {
            self.queue.0.directory.entries.borrow_mut().remove(&self.key);
        }
    }
}
