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
use std::rc::Rc;

pub use self::bridge::{Listener, Request};
pub use self::connection::Connection;
pub use self::queue::{Capacity, Queue};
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
    pub gid_index: u32,
    /// In bytes.
    pub mtu: u32,
}

/// What a device's queues share.
pub struct Nic<T> {
    device: Device,
    progress: Progress,
    path: Path,
    events: Rc<RefCell<VecDeque<Event<T>>>>,
}

impl<T> Nic<T> {
    pub fn new(device: &Device, path: Path) -> io::Result<Self> {
        Ok(Self { device: device.clone(), progress: Progress::new()?, path, events: Rc::default() })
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
