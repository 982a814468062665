//! Two-sided sends between the pools of different nodes.
//!
//! A [`Fabric`] has the shape of an RDMA NIC: it takes (region, offset, length), moves the bytes
//! into a buffer that the receiver posted, and completes later. Its user never maps a pool.
//!
//! The back ends are `soft`, `tcp` and `verbs`. `doca` is `verbs` on [a host's memory](host_memory).
//! The one-sided transfers and the on-path mode each wrap any back end that suits them, and are
//! fabrics again.
#![forbid(unsafe_code)]

/// The methods of [`Fabric`] that a variant leaves to the fabric that it wraps.
macro_rules! as_inner_does {
    () => {
        fn disarm(&mut self) {
            self.inner.disarm();
        }

        fn is_on_sockets(&self) -> bool {
            self.inner.is_on_sockets()
        }

        fn shares_a_port(&self) -> bool {
            self.inner.shares_a_port()
        }

        fn gauges(&self) -> crate::Gauges {
            self.inner.gauges()
        }

        fn inject_fault(&mut self) {
            self.inner.inject_fault();
        }
    };
}

mod connector;
pub mod host_memory;
mod links;
mod on_path;
mod one_sided;
mod open;
mod pools;
mod rdma;
mod share;
mod soft;
mod tcp;
mod threaded;
mod verbs;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use offpath_control::ClusterKey;
use offpath_os::clock::Nanos;
use offpath_os::poll::{Event, Poller};
use offpath_wire::{BufferRef, Header, Layout, NodeId, TenantId};

pub use crate::open::{check, open, open_for_engine};
pub use crate::share::{Share, fabric_for};

/// A link takes no more sends once this many, or this many bytes, are unfinished. The rest wait
/// above it, where the scheduler can still choose among them.
pub const SEND_DEPTH: usize = 128;
pub const SEND_BYTES: usize = 256 << 10;

/// A tenant's pool on this node.
#[derive(Debug)]
pub struct Region {
    pub tenant: TenantId,
    pub layout: Layout,
    pub memory: Memory,
}

/// The handle by which a fabric reaches a pool.
#[derive(Debug)]
pub enum Memory {
    /// A memfd, or on a DPU a window on the host's memory.
    Shared(OwnedFd),
    /// From a host's [`Exporter`](host_memory::Exporter).
    /// Only a BlueField's own devices can reach it.
    Exported(Vec<u8>),
}

impl Memory {
    fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match self {
            Self::Shared(fd) => Ok(fd.as_fd()),
            Self::Exported(_) => Err(io::Error::other(
                "the host exports its pools for the `doca` fabric; give its DPU the same manifest",
            )),
        }
    }
}

/// Bytes of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub region: TenantId,
    pub offset: u64,
    pub len: u32,
    /// Comes back in the completion.
    pub buffer: BufferRef,
    /// Where a payload goes. It comes back too.
    pub peer: NodeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// The fabric has finished with a payload, whether or not it arrived.
    Sent(Span),
    /// `into` is `None` if the header has no payload, or the payload was lost on the way.
    Received {
        peer: NodeId,
        header: Header,
        into: Option<Span>,
    },
    Connected(NodeId),
    /// Comes after `Sent` for all that was in flight to that peer. The fabric reconnects unasked.
    Disconnected(NodeId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    pub connected_pairs: usize,
    /// Queue pairs with payloads in flight.
    pub active_pairs: usize,
    /// How long a thread of the fabric's own has worked.
    pub busy: Nanos,
}

/// Messages to one peer arrive in order. A node is its own peer too. No method blocks.
pub trait Fabric {
    /// Offers a buffer for the next payload, from any peer, to the tenant of its region. It is
    /// in place before any later send leaves.
    fn post_receive(&mut self, span: Span);

    /// Whether `peer` is connected and can take another send.
    fn has_room(&self, peer: NodeId) -> bool;

    /// Starts a send. The caller has checked for room and holds a credit for any payload.
    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>);

    /// Ends a batch of sends and polls.
    fn flush(&mut self);

    /// Appends what has completed.
    fn poll(&mut self, completions: &mut Vec<Completion>);

    /// Whether `Sent` completions are due that, unless asked for in `arm`, would wake nobody.
    fn has_quiet_sends(&self) -> bool;

    /// Prepares to sleep until something arrives or, with `on_sent`, until a send completes.
    /// Returns false if there is work to do first.
    fn arm(&mut self, on_sent: bool) -> bool;

    fn disarm(&mut self);

    /// Takes an event of the class in [`Setup`].
    fn notify(&mut self, event: Event);

    /// Whether a loop must ask the kernel to learn of arrivals.
    fn is_on_sockets(&self) -> bool;

    /// Whether the links to other nodes compete for one port, and `Sent` means past it.
    fn shares_a_port(&self) -> bool {
        false
    }

    fn gauges(&self) -> Gauges {
        Gauges::default()
    }

    /// Forces one queue pair into the error state, to rehearse recovery, if there are any.
    fn inject_fault(&mut self) {}

    /// Drops `probe` on the thread that drives the links, which shows that it has not hung.
    fn show(&self, _probe: Arc<dyn Send + Sync>) {}
}

/// What every fabric needs to start.
pub struct Setup {
    pub node: NodeId,
    /// How many nodes there are. A node dials those with lower ids and is dialled by the rest.
    pub nodes: usize,
    /// Where each node that is dialled listens. Those beyond its end only dial.
    pub addresses: Vec<String>,
    pub listener: Option<OwnedFd>,
    pub key: ClusterKey,
    pub regions: Vec<Region>,
    /// The largest buffer of any tenant, which must be the same on every node.
    pub largest_payload: u32,
    pub poller: Poller,
    /// The class of the poller tokens that the fabric may use.
    pub class: u32,
    pub share: Share,
}

impl Setup {
    fn has_link_to(&self, peer: NodeId) -> bool {
        self.share.has(peer, self.node, self.nodes)
    }

    /// For one of several fabrics. The first that is split off takes the listener.
    fn split_off(&mut self, share: Share) -> io::Result<Self> {
        let copy = |it: &Region| {
            let memory = match &it.memory {
                Memory::Shared(fd) => Memory::Shared(fd.try_clone()?),
                Memory::Exported(export) => Memory::Exported(export.clone()),
            };
            Ok(Region { memory, ..*it })
        };
        Ok(Self {
            addresses: self.addresses.clone(),
            listener: self.listener.take(),
            key: self.key.clone(),
            regions: self.regions.iter().map(copy).collect::<io::Result<_>>()?,
            poller: self.poller.clone(),
            share,
            ..*self
        })
    }
}
