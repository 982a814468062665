//! The on-path mode (NADINO, Figure 2): the NIC reaches only the engine's own memory, and every
//! payload is moved once more, between that and the host's.
//!
//! The engine keeps a mirror of each pool, so a span means the same in both and needs no allocator.

use std::collections::VecDeque;
use std::io;

use offpath_os::poll::Event;
use offpath_wire::{Header, NodeId};

use crate::pools::Regions;
use crate::{Completion, Fabric, Region, SEND_BYTES, SEND_DEPTH, Span};

/// Moves the bytes of a span between a host's pool and its mirror. No method blocks.
pub(crate) trait Mover {
    /// Starts a move from the host. A span may be empty.
    fn fetch(&mut self, span: Span);

    /// Starts a move to the host.
    fn store(&mut self, span: Span);

    /// How many more moves have finished, counting from the oldest.
    fn finished(&mut self) -> usize;

    /// Prepares to sleep until one does. Returns false if one already has.
    fn arm(&mut self) -> bool;

    /// Sees every event of the fabric's class. Returns whether it was the mover's own.
    fn notify(&mut self, _event: Event) -> bool {
        false
    }
}

/// Stands in for a DPU's DMA engine, wherever the engine can map the host's pools.
pub(crate) struct CpuMover {
    host: Regions,
    mirrors: Regions,
    finished: usize,
}

impl CpuMover {
    /// Replaces each of `regions` with its mirror.
    pub fn interpose(regions: &mut [Region]) -> io::Result<Self> {
        let host = Regions::map(regions)?;
        for region in regions.iter_mut() {
            *region = Region::private(region.tenant, region.layout)?;
        }
        Ok(Self { host, mirrors: Regions::map(regions)?, finished: 0 })
    }
}

impl Mover for CpuMover {
    fn fetch(&mut self, span: Span) {
        self.mirrors.of(span).mirror(self.host.of(span), span.buffer.index, span.len as usize);
        self.finished += 1;
    }

    fn store(&mut self, span: Span) {
        let (mirror, len) = (self.mirrors.of(span), span.len as usize);
        self.host.of(span).copy_from(span.offset, mirror, span.offset, len);
        self.finished += 1;
    }

    fn finished(&mut self) -> usize {
        std::mem::take(&mut self.finished)
    }

    fn arm(&mut self) -> bool {
        self.finished == 0
    }
}

enum Step {
    Send(NodeId, Header, Option<Span>),
    Tell(Completion),
}

#[derive(Default)]
struct Peer {
    /// In the mirror, and waiting for room on the link.
    fetched: VecDeque<(Header, Option<Span>)>,
    /// Sends that the link has not yet taken, and their bytes.
    count: usize,
    bytes: usize,
    /// Disconnections that our user has yet to hear of. What it sent before must not go after.
    outages: u32,
}

impl Peer {
    fn pop(&mut self) -> Option<(Header, Option<Span>)> {
        let (header, payload) = self.fetched.pop_front()?;
        self.count -= 1;
        self.bytes -= payload.map_or(0, |span| span.len as usize);
        Some((header, payload))
    }
}

pub(crate) struct OnPath<M> {
    inner: Box<dyn Fabric>,
    mover: M,
    /// Each with whether it waits for a move. The others wait only to stay in order.
    steps: VecDeque<(Step, bool)>,
    /// Finished moves that no step has claimed.
    moved: usize,
    peers: Vec<Peer>,
    arrived: Vec<Completion>,
    to_tell: Vec<Completion>,
}

impl<M: Mover> OnPath<M> {
    /// `inner` has the mirrors as its regions.
    pub fn new(inner: Box<dyn Fabric>, mover: M, nodes: usize) -> Self {
        let peers = (0..nodes).map(|_| Peer::default()).collect();
        let (steps, arrived, to_tell) = Default::default();
        Self { inner, mover, steps, moved: 0, peers, arrived, to_tell }
    }

    fn advance(&mut self) {
        self.moved += self.mover.finished();
        while let Some((step, moves)) = self.steps.pop_front_if(|it| !it.1 || self.moved > 0) {
            self.moved -= usize::from(moves);
            match step {
                Step::Send(peer, header, payload) => {
                    self.peers[usize::from(peer)].fetched.push_back((header, payload));
                }
                Step::Tell(completion) => {
                    if let Completion::Disconnected(peer) = completion {
                        let peer = &mut self.peers[usize::from(peer)];
                        peer.outages -= 1;
                        let unsent = std::iter::from_fn(|| peer.pop()).filter_map(|it| it.1);
                        self.to_tell.extend(unsent.map(Completion::Sent));
                    }
                    self.to_tell.push(completion);
                }
            }
        }
    }

    fn can_send(&self, id: NodeId) -> bool {
        let peer = &self.peers[usize::from(id)];
        !peer.fetched.is_empty() && peer.outages == 0 && self.inner.has_room(id)
    }
}

impl<M: Mover> Fabric for OnPath<M> {
    fn post_receive(&mut self, span: Span) {
        self.inner.post_receive(span);
    }

    fn has_room(&self, id: NodeId) -> bool {
        let Peer { count, bytes, outages, .. } = self.peers[usize::from(id)];
        // Until our user has taken what there is to tell, it may not know of a disconnection.
        let is_told = outages == 0 && !self.to_tell.contains(&Completion::Disconnected(id));
        count < SEND_DEPTH && bytes < SEND_BYTES && is_told && self.inner.has_room(id)
    }

    fn send(&mut self, id: NodeId, header: &Header, payload: Option<Span>) {
        let peer = &mut self.peers[usize::from(id)];
        peer.count += 1;
        peer.bytes += payload.map_or(0, |span| span.len as usize);
        payload.into_iter().for_each(|span| self.mover.fetch(span));
        self.steps.push_back((Step::Send(id, *header, payload), payload.is_some()));
    }

    fn flush(&mut self) {
        self.advance();
        for peer in 0..self.peers.len() as NodeId {
            while self.can_send(peer)
                && let Some((header, payload)) = self.peers[usize::from(peer)].pop()
            {
                self.inner.send(peer, &header, payload);
            }
        }
        self.inner.flush();
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        self.inner.poll(&mut self.arrived);
        for completion in self.arrived.drain(..) {
            let mut moves = false;
            match completion {
                Completion::Received { header, into: Some(span), .. } => {
                    self.mover.store(Span { len: header.len, ..span });
                    moves = true;
                }
                Completion::Disconnected(peer) => self.peers[usize::from(peer)].outages += 1,
                _ => {}
            }
            self.steps.push_back((Step::Tell(completion), moves));
        }
        self.advance();
        out.append(&mut self.to_tell);
    }

    fn has_quiet_sends(&self) -> bool {
        self.inner.has_quiet_sends()
    }

    fn arm(&mut self, on_sent: bool) -> bool {
        let can_send = (0..self.peers.len() as NodeId).any(|peer| self.can_send(peer));
        !can_send && self.to_tell.is_empty() && self.mover.arm() && self.inner.arm(on_sent)
    }

    fn notify(&mut self, event: Event) {
        if !self.mover.notify(event) {
            self.inner.notify(event);
        }
    }

    as_inner_does!();
}
