//! Two-sided RDMA on reliable connections that are made through RDMA CM.
//!
//! A message is a header from this machine's memory, then perhaps a payload from any [`Memory`],
//! with a number as its immediate data. `T` tells the receive buffers apart.
//!
//! [`Memory`]: crate::Memory

mod bridge;
mod connection;
mod queue;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;

pub use self::bridge::{Listener, Request};
pub use self::connection::Connection;
pub use self::queue::{Capacity, Queue};
use crate::sys::doca_rdma_gid;
use crate::{Device, Progress};

/// The size of a header.
pub const HEADER: usize = 48;

/// The user's name for a group of connections.
pub type Owner = u32;

pub struct Message {
    pub owner: Owner,
    pub header: [u8; HEADER],
    pub number: u32,
    /// With the header.
    pub len: u32,
}

pub enum Event<T> {
    Sent {
        owner: Owner,
        number: u32,
    },
    /// `buffer` is free again, with a message or after a failure that names no connection.
    Received {
        buffer: T,
        message: Option<Message>,
    },
    /// A connection has ended, or a send on it has failed.
    Failed {
        owner: Owner,
        error: io::Error,
    },
}

/// How connections reach the network.
#[derive(Clone, Copy)]
pub struct Path {
    /// Of the device's port.
    pub address: IpAddr,
    /// In bytes.
    pub mtu: u32,
}

/// What a device's queues share.
pub struct Nic<T> {
    device: Device,
    progress: Progress,
    gid_index: Option<u32>,
    mtu: u32,
    events: Rc<RefCell<VecDeque<Event<T>>>>,
}

/// On Ethernet an address has two GIDs, of which RoCEv2's is the later. On InfiniBand it has none.
fn find_gid(device: &Device, address: IpAddr) -> io::Result<Option<u32>> {
    let is_ours = |gid: doca_rdma_gid| Ipv6Addr::from(gid.raw).to_canonical() == address;
    // SAFETY: these only query an open device, for one entry at a time.
    unsafe {
        let mut indices = 0..get!(doca_rdma_cap_get_gid_table_size(device.info()))?;
        Ok(indices
            .rfind(|at| get!(doca_rdma_cap_get_gid(device.info(), *at, 1)).is_ok_and(is_ours)))
    }
}

impl<T> Nic<T> {
    pub fn new(device: &Device, path: Path) -> io::Result<Self> {
        Ok(Self {
            device: device.clone(),
            progress: Progress::new()?,
            gid_index: find_gid(device, path.address)?,
            mtu: path.mtu,
            events: Rc::default(),
        })
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// The oldest of the events that polls have found.
    pub fn next(&self) -> Option<Event<T>> {
        self.events.borrow_mut().pop_front()
    }

    /// Whether `next` has something.
    pub fn has_news(&self) -> bool {
        !self.events.borrow().is_empty()
    }
}
