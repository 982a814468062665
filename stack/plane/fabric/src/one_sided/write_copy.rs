//! Write and copy (OWRC, and FUYAO's way): senders write to memory that no function uses, so they
//! need no lock, and the receiver copies each payload into the tenant's pool.

use std::collections::VecDeque;
use std::io;

use offpath_os::poll::Event;
use offpath_wire::{Header, Kind, Layout, NodeId};

use super::{LANDING, OneSided, Slot};
use crate::pools::Pools;
use crate::{Completion, Fabric, Region, SEND_DEPTH, Setup, Span};

/// The most landing memory for one peer, unless two buffers are more.
const MOST_BYTES: usize = 16 << 20;

fn slots_per_peer(largest_payload: u32) -> u16 {
    (MOST_BYTES / largest_payload.max(1) as usize).clamp(2, SEND_DEPTH) as u16
}

pub(crate) fn landing_layout(nodes: usize, largest_payload: u32) -> Layout {
    let buffers = nodes as u32 * u32::from(slots_per_peer(largest_payload));
    Layout { buffers, buffer_size: largest_payload }
}

#[derive(Clone)]
struct Peer {
    /// Our slots in its landing region. The last to be freed is used first, while it is warm.
    free: Vec<u16>,
    written: VecDeque<u16>,
    /// How many of its slots here we have emptied without telling it.
    copied: u32,
}

pub(crate) struct WriteCopy<F> {
    inner: F,
    pools: Pools,
    peers: Vec<Peer>,
    /// The state of a peer that has just connected.
    fresh: Peer,
    /// How many emptied slots are worth a message.
    batch: u32,
    is_cold: bool,
    completions: Vec<Completion>,
}

impl<F: OneSided> WriteCopy<F> {
    pub fn start(
        mut setup: Setup,
        is_cold: bool,
        inner: impl FnOnce(Setup) -> io::Result<F>,
    ) -> io::Result<Self> {
        let landing = landing_layout(setup.nodes, setup.largest_payload);
        setup.regions.push(Region::private(LANDING, landing)?);
        let slots = slots_per_peer(setup.largest_payload);
        let free = (setup.node * slots..).take(slots.into()).collect();
        let fresh = Peer { free, written: VecDeque::new(), copied: 0 };
        Ok(Self {
            pools: Pools::map(&setup.regions)?,
            peers: vec![fresh.clone(); setup.nodes],
            fresh,
            batch: u32::from(slots / 8).max(1),
            is_cold,
            completions: Vec::new(),
            inner: inner(setup)?,
        })
    }

    fn copy_out(&mut self, header: &Header) -> Option<Span> {
        header.status.ok()?;
        let span = self.pools.posted.take(header)?;
        let landing = self.pools.regions.get(LANDING).expect("it was added at the start");
        let (offset, len) =
            (landing.pool().layout().offset(header.buffer.index), header.len as usize);
        if self.is_cold {
            landing.evict(offset, len);
        }
        self.pools.regions.of(span).copy_from(span.offset, landing, offset, len);
        Some(span)
    }

    fn can_report(&self, peer: NodeId) -> bool {
        self.peers[usize::from(peer)].copied >= self.batch && self.inner.has_room(peer)
    }
}

impl<F: OneSided> Fabric for WriteCopy<F> {
    fn post_receive(&mut self, span: Span) {
        self.pools.posted.push(span);
    }

    fn has_room(&self, peer: NodeId) -> bool {
        !self.peers[usize::from(peer)].free.is_empty() && self.inner.has_room(peer)
    }

    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>) {
        let Some(payload) = payload else { return self.inner.send(peer, header, None) };
        let Peer { free, written, .. } = &mut self.peers[usize::from(peer)];
        let index = free.pop().expect("the caller checks for room");
        written.push_back(index);
        self.inner.write(peer, header, payload, Slot { region: LANDING, index });
    }

    fn flush(&mut self) {
        for peer in 0..self.peers.len() as NodeId {
            if self.can_report(peer) {
                let id = std::mem::take(&mut self.peers[usize::from(peer)].copied);
                self.inner.send(peer, &Header { id, ..Header::between_peers(Kind::Copied) }, None);
            }
        }
        self.inner.flush();
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        let mut completions = std::mem::take(&mut self.completions);
        self.inner.poll(&mut completions);
        for mut completion in completions.drain(..) {
            match &mut completion {
                Completion::Received { peer, header, .. } if header.kind == Kind::Copied => {
                    let Peer { free, written, .. } = &mut self.peers[usize::from(*peer)];
                    free.extend(written.drain(..written.len().min(header.id as usize)));
                    continue;
                }
                Completion::Received { peer, header, into } if header.kind.has_payload() => {
                    self.peers[usize::from(*peer)].copied += 1;
                    *into = self.copy_out(header);
                }
                Completion::Disconnected(peer) => {
                    self.peers[usize::from(*peer)] = self.fresh.clone()
                }
                _ => {}
            }
            out.push(completion);
        }
        self.completions = completions;
    }

    fn has_quiet_sends(&self) -> bool {
        self.inner.has_quiet_sends()
    }

    fn arm(&mut self, on_sent: bool) -> bool {
        !(0..self.peers.len() as NodeId).any(|peer| self.can_report(peer))
            && self.inner.arm(on_sent)
    }

    fn notify(&mut self, event: Event) {
        self.inner.notify(event);
    }

    as_inner_does!();
}
