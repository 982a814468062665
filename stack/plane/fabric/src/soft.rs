//! Links between processes of one machine: headers in a ring, payloads copied from pool to pool.
//!
//! The receiver makes the copy, even for a one-sided write. If the sender did, it could still be
//! writing when the receiver's engine died and the buffer went to somebody else.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use offpath_channel::{BellEnd, Doorbell};
use offpath_control::attach::only_fd;
use offpath_os::poll::{Event, Poller, Token};
use offpath_os::shm::{self, Mapping};
use offpath_os::socket::Connection;
use offpath_ring::{Duplex, Side, words_needed};
use offpath_wire::{Error, Header, Layout, NodeId, TenantId};
use serde::{Deserialize, Serialize};

use crate::connector::Medium;
use crate::links::{Link, Links};
use crate::one_sided::{LANDING, OneSided, Slot};
use crate::pools::{Pools, Regions};
use crate::{Completion, Memory, Region, SEND_BYTES, SEND_DEPTH, Span};

/// The header, then the payload's offset in the sender's pool. With its stamp, one cache line.
const ENTRY_WORDS: usize = Header::SIZE / 8 + 1;
/// For a write, the offset's word also has a flag, whether it goes to the landing region instead of
/// the tenant's, and the buffer.
const IS_WRITE: u64 = 1 << 63;
const TO_LANDING: u64 = 1 << 62;
const OFFSET_BITS: u32 = 46;
const RING_BYTES: usize = 8 * words_needed(ENTRY_WORDS, SEND_DEPTH);

#[derive(Serialize, Deserialize)]
enum Offer {
    /// With the rings' memory and the doorbell.
    Rings,
    /// With the pool's memory.
    Region(TenantId, Layout),
    End,
}

/// Our pools, as offered to each peer.
pub(crate) struct Exports(pub Vec<Region>);

impl Exports {
    fn offer(&self, peer: &Connection) -> io::Result<()> {
        for region in &self.0 {
            peer.send(&Offer::Region(region.tenant, region.layout), &[region.memory.fd()?])?;
        }
        peer.send(&Offer::End, &[])
    }
}

fn receive_regions(peer: &Connection) -> io::Result<Vec<Region>> {
    let mut regions = Vec::new();
    while let (Offer::Region(tenant, layout), fds) = peer.recv()? {
        regions.push(Region { tenant, layout, memory: Memory::Shared(only_fd(fds)?) });
    }
    Ok(regions)
}

impl Medium for Exports {
    type Link = SoftLink;

    fn connect(address: &str) -> io::Result<OwnedFd> {
        Connection::connect(address).map(Into::into)
    }

    fn establish(&self, socket: OwnedFd, dialled: bool) -> io::Result<SoftLink> {
        let peer = Connection::from(socket);
        if dialled {
            let memory = shm::create("offpath-fabric", RING_BYTES)?;
            let [ours, BellEnd([a, b, c])] = BellEnd::pair()?;
            peer.send(&Offer::Rings, &[&memory, &a, &b, &c].map(AsFd::as_fd))?;
            self.offer(&peer)?;
            SoftLink::new(memory, Some(ours), Side::First, &receive_regions(&peer)?)
        } else {
            let fds = <[OwnedFd; 4]>::try_from(peer.recv::<Offer>()?.1);
            let [memory, bell @ ..] = fds.map_err(|_| io::Error::other("expected rings"))?;
            let remote = receive_regions(&peer)?;
            self.offer(&peer)?;
            SoftLink::new(memory, Some(BellEnd(bell)), Side::Second, &remote)
        }
    }

    fn loopback(&self) -> io::Result<SoftLink> {
        SoftLink::new(shm::create("offpath-fabric", RING_BYTES)?, None, Side::Loopback, &self.0)
    }
}

pub(crate) struct SoftLink {
    rings: Duplex<Mapping, ENTRY_WORDS>,
    /// A node needs none to reach itself.
    bell: Option<Doorbell>,
    /// The doorbell, until the link is registered.
    unopened: Option<BellEnd>,
    /// The peer's pools.
    remote: Regions,
    in_flight: VecDeque<Option<Span>>,
    bytes_in_flight: usize,
}

impl SoftLink {
    fn new(
        memory: OwnedFd,
        bell: Option<BellEnd>,
        side: Side,
        remote: &[Region],
    ) -> io::Result<Self> {
        Ok(Self {
            rings: Duplex::new(Mapping::new(memory, RING_BYTES)?, SEND_DEPTH, side),
            bell: None,
            unopened: bell,
            remote: Regions::map(remote)?,
            in_flight: VecDeque::with_capacity(SEND_DEPTH),
            bytes_in_flight: 0,
        })
    }

    fn is_closed(&self) -> bool {
        self.bell.as_ref().is_some_and(Doorbell::is_closed)
    }

    /// Completes all but the newest `unread` sends.
    fn reap(&mut self, unread: usize, out: &mut Vec<Completion>) {
        for span in self.in_flight.drain(..self.in_flight.len() - unread).flatten() {
            self.bytes_in_flight -= span.len as usize;
            out.push(Completion::Sent(span));
        }
    }

    /// The one copy of a crossing.
    fn pull(&self, header: &Header, offset: u64, pools: &mut Pools) -> Option<Span> {
        let source = self.remote.get(header.source.tenant)?;
        let span = pools.posted.take(header)?;
        pools.regions.of(span).copy_from(span.offset, source, offset, header.len as usize);
        if source.is_still_sent(header.buffer) {
            return Some(span);
        }
        pools.posted.push(span);
        None
    }

    /// The same for a write. Returns the buffer's index, if the payload is in it.
    fn pull_write(&self, header: &Header, word: u64, pools: &Pools) -> Option<u16> {
        let (offset, index) = (word % (1 << OFFSET_BITS), (word >> OFFSET_BITS) as u16);
        let region = if word & TO_LANDING == 0 { header.destination.tenant } else { LANDING };
        let (source, target) = (self.remote.get(header.source.tenant)?, pools.regions.get(region)?);
        target.copy_from(target.pool().layout().offset(index), source, offset, header.len as usize);
        source.is_still_sent(header.buffer).then_some(index)
    }

    fn push(&mut self, header: &Header, payload: Option<Span>, flags: u64) {
        let mut entry = [flags | payload.map_or(0, |span| span.offset); ENTRY_WORDS];
        entry[..ENTRY_WORDS - 1].copy_from_slice(&header.to_words());
        assert!(self.rings.push(entry), "the caller checks for room");
        self.bytes_in_flight += payload.map_or(0, |span| span.len as usize);
        self.in_flight.push_back(payload);
    }
}

impl OneSided for Links<Exports> {
    fn write(&mut self, peer: NodeId, header: &Header, payload: Span, to: Slot) {
        let region = if to.region == LANDING { TO_LANDING } else { 0 };
        let flags = IS_WRITE | region | u64::from(to.index) << OFFSET_BITS;
        self.link(peer).push(header, Some(payload), flags);
    }
}

impl Link for SoftLink {
    const IS_ON_SOCKETS: bool = false;

    fn register(&mut self, poller: &Poller, token: Token) -> io::Result<()> {
        self.bell = self.unopened.take().map(|bell| bell.open(poller, token)).transpose()?;
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < SEND_DEPTH && self.bytes_in_flight < SEND_BYTES
    }

    fn send(&mut self, header: &Header, payload: Option<Span>) {
        self.push(header, payload, 0);
    }

    fn flush(&mut self, _pools: &Pools) {
        if self.rings.flush() {
            self.bell.iter().for_each(Doorbell::ring);
        }
    }

    fn poll(
        &mut self,
        peer: NodeId,
        pools: &mut Pools,
        out: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let unread = self.rings.unread();
        self.reap(unread, out);
        while let Some([words @ .., offset]) = self.rings.pop() {
            let mut header = Header::from_words(words).map_err(io::Error::other)?;
            let mut into = None;
            if offset & IS_WRITE == 0 {
                into = self.pull(&header, offset, pools);
            } else if let Some(index) = self.pull_write(&header, offset, pools) {
                header.buffer.index = index;
            } else {
                header.status = Err(Error::Lost);
            }
            out.push(Completion::Received { peer, header, into });
        }
        if self.is_closed() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    fn close(mut self, _pools: &mut Pools, out: &mut Vec<Completion>) {
        self.reap(0, out);
    }

    fn has_quiet_sends(&self) -> bool {
        !self.in_flight.is_empty()
    }

    fn arm(&mut self, on_sent: bool) -> bool {
        let on_progress = self.has_quiet_sends() && (on_sent || !self.has_room());
        self.rings.arm(on_progress) && !self.is_closed()
    }

    fn disarm(&mut self) {
        self.rings.disarm();
    }

    fn notify(&mut self, event: Event) {
        self.bell.iter_mut().for_each(|bell| bell.notify(event));
    }
}
