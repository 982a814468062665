//! What a node's links share: its registered memory, its receive queues and its completion queue.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use offpath_manifest::{Network, Transfer};
use offpath_os::shm::{self, Mapping};
use offpath_verbs::{
    Access, CompletionQueue, Device, Foreign, Port, ReceiveQueue, Registered, Sge,
};
use offpath_wire::{Header, Malformed, NodeId, TenantId};

use crate::one_sided::LANDING;
use crate::rdma::{Lane, Window};
use crate::{Memory, Region, SEND_DEPTH, Setup, Span, host_memory};

/// A header and its link's mark have a cache line to themselves.
const SLOT_BYTES: usize = 64;
pub(super) const MARK_BYTES: u32 = 8;
/// A write and its header are two requests.
pub(super) const PAIR_DEPTH: usize = 2 * SEND_DEPTH;
/// The smallest receive queue that is worth running with.
const LEAST_RECEIVES: usize = 8;

/// A shared receive queue, and the header slots of its receives.
pub(super) struct Queue {
    pub lane: Lane,
    pub receives: Arc<ReceiveQueue>,
    pub slots: Range<usize>,
}

enum Pool {
    Own(Registered),
    /// On a host's memory, which only the NIC may read.
    Window(Registered),
    Host(Foreign),
}

pub(super) struct Nic {
    pub device: Arc<Device>,
    pub completions: Arc<CompletionQueue>,
    /// Sorted by lane, so the control lane's is the first.
    pub queues: Vec<Queue>,
    pub windows: Vec<Window>,
    /// By tenant.
    regions: Vec<Option<Pool>>,
    /// The slots of each peer's sends, then those of the receives.
    headers: Registered,
}

impl Nic {
    pub fn open(port: Port, network: &Network, setup: &Setup) -> io::Result<Self> {
        let (device, imported) = host_memory::open_device(network, port, &setup.regions)?;
        let mut imported = imported.into_iter();
        let (mut regions, mut windows) = (Vec::new(), Vec::new());
        let mut wanted = vec![(None, setup.nodes * SEND_DEPTH)];
        for Region { tenant, layout, memory } in &setup.regions {
            let is_written = network.transfer == Transfer::WriteLock || *tenant == LANDING;
            let access = if is_written { Access::RemoteWrite } else { Access::Local };
            let len = layout.total_bytes() as usize;
            let region = match memory {
                Memory::Shared(fd) => {
                    let pool = Registered::new(&device, Mapping::new(fd, len)?, len, access)?;
                    let is_memfd = rustix::fs::fcntl_get_seals(fd).is_ok();
                    if is_memfd { Pool::Own(pool) } else { Pool::Window(pool) }
                }
                Memory::Exported(_) => Pool::Host(imported.next().expect("each has a key")),
            };
            if is_written && let Pool::Own(region) | Pool::Window(region) = &region {
                let offpath_verbs::Remote { address, key } = region.remote();
                windows.push(Window { region: *tenant, layout: *layout, address, key });
            } else if network.transfer == Transfer::Send {
                // The transport posts less than half of a pool.
                wanted.push((Some(*tenant), (layout.buffers as usize / 2).max(SEND_DEPTH)));
            }
            regions.resize_with(regions.len().max(usize::from(*tenant) + 1), || None);
            regions[usize::from(*tenant)] = Some(region);
        }
        wanted.sort();

        // The completion queue must hold all that can complete at once: every receive, and the
        // flushed sends of a failed link beside its successor's.
        let (limits, sends) = (device.limits(), 2 * setup.nodes * PAIR_DEPTH);
        let share = (limits.completions as usize).saturating_sub(sends) / wanted.len();
        if share < LEAST_RECEIVES {
            let name = &device.port().device;
            let why =
                format!("{name} has too small a completion queue; use fewer nodes or tenants");
            return Err(io::Error::other(why));
        }
        let first_slot = setup.nodes * SEND_DEPTH;
        let (mut queues, mut next_slot) = (Vec::new(), first_slot);
        for (lane, count) in wanted {
            let count = count.min(share).min(limits.receives as usize);
            let receives = ReceiveQueue::new(&device, count as u32)?;
            queues.push(Queue { lane, receives, slots: next_slot..next_slot + count });
            next_slot += count;
        }
        let completions = CompletionQueue::new(&device, (sends + next_slot - first_slot) as u32)?;
        let len = next_slot * SLOT_BYTES;
        let memory = Mapping::new(shm::create("offpath-headers", len)?, len)?;
        let headers = Registered::new(&device, memory, len, Access::Local)?;
        Ok(Self { device, completions, queues, windows, regions, headers })
    }

    /// The place among `queues` of a lane's. A tenant with no pool here has the control lane's.
    pub fn queue_of(&self, lane: Lane) -> usize {
        self.queues.binary_search_by_key(&lane, |queue| queue.lane).unwrap_or(0)
    }

    pub fn tenants(&self) -> Vec<TenantId> {
        self.queues.iter().filter_map(|queue| queue.lane).collect()
    }

    pub fn range(&self, payload: Option<Span>) -> Sge {
        payload.map_or_else(Sge::default, |Span { region, offset, len, .. }| {
            match self.regions[usize::from(region)].as_ref().expect("spans lie in known regions") {
                Pool::Own(pool) | Pool::Window(pool) => pool.range(offset, len),
                Pool::Host(pool) => pool.range(offset, len),
            }
        })
    }

    /// The memory that this processor may read.
    pub fn near(&self) -> impl Iterator<Item = &Registered> + Clone {
        let own = self.regions.iter().filter_map(|it| match it {
            Some(Pool::Own(pool)) => Some(pool),
            _ => None,
        });
        std::iter::once(&self.headers).chain(own)
    }

    pub fn header_range(&self, slot: usize) -> Sge {
        self.headers.range((slot * SLOT_BYTES) as u64, Header::SIZE as u32 + MARK_BYTES)
    }

    fn header_words(&self, slot: usize) -> &[AtomicU64] {
        &self.headers.mapping()[slot * SLOT_BYTES / 8..][..Header::SIZE / 8]
    }

    pub fn mark(&self, slot: usize) -> &AtomicU64 {
        &self.headers.mapping()[(slot * SLOT_BYTES + Header::SIZE) / 8]
    }

    pub fn read_header(&self, slot: usize) -> Result<Header, Malformed> {
        let words = self.header_words(slot);
        Header::from_words(std::array::from_fn(|word| words[word].load(Relaxed)))
    }

    /// Puts the header of a link's send `number` where the NIC can read it.
    pub fn write_header(&self, peer: NodeId, number: u32, header: &Header, mark: u64) -> Sge {
        let slot = usize::from(peer) * SEND_DEPTH + number as usize % SEND_DEPTH;
        for (word, value) in self.header_words(slot).iter().zip(header.to_words()) {
            word.store(value, Relaxed);
        }
        self.mark(slot).store(mark, Relaxed);
        self.header_range(slot)
    }
}
