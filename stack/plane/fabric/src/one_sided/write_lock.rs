//! Write under a distributed lock (OWDL): a sender asks the receiver to lock a buffer of the pool,
//! writes to it, and unlocks it with the header. That costs a round trip but no copy.
//!
//! Locks are per buffer and pipelined, so senders never wait for one another. The receiver knows
//! who holds each, and so can take back those of a peer that is gone.

use std::collections::VecDeque;
use std::io;

use offpath_os::poll::Event;
use offpath_wire::{Error, Header, Kind, NodeId};

use super::{OneSided, Slot};
use crate::pools::Posted;
use crate::{Completion, Fabric, SEND_BYTES, SEND_DEPTH, Setup, Span};

#[derive(Clone, Copy)]
struct Message {
    header: Header,
    payload: Option<Span>,
}

/// Messages go through the first three queues in order, even those that need no lock.
#[derive(Default)]
struct Peer {
    unasked: VecDeque<Message>,
    asked: VecDeque<Message>,
    /// With the buffer that was locked for each, if any.
    ready: VecDeque<(Message, Option<u16>)>,
    bytes: usize,
    /// Answers to its requests, yet to be sent.
    answers: VecDeque<Header>,
    /// Our buffers that it has locked, oldest first. `None` stands for a request that was refused.
    locked: VecDeque<Option<Span>>,
}

impl Peer {
    fn can_send(&self) -> bool {
        !(self.answers.is_empty() && self.ready.is_empty() && self.unasked.is_empty())
    }

    fn pass_on_lockless(&mut self) {
        while let Some(message) = self.asked.pop_front_if(|it| it.payload.is_none()) {
            self.ready.push_back((message, None));
        }
    }
}

pub(crate) struct WriteLock<F> {
    inner: F,
    posted: Posted,
    peers: Vec<Peer>,
    completions: Vec<Completion>,
    /// Payloads that got no lock.
    given_up: Vec<Span>,
}

impl<F: OneSided> WriteLock<F> {
    pub fn start(setup: Setup, inner: impl FnOnce(Setup) -> io::Result<F>) -> io::Result<Self> {
        Ok(Self {
            posted: Posted::new(&setup.regions),
            peers: (0..setup.nodes).map(|_| Peer::default()).collect(),
            completions: Vec::new(),
            given_up: Vec::new(),
            inner: inner(setup)?,
        })
    }

    /// Sends one message, the one nearest to its end.
    fn send_next(&mut self, id: NodeId) {
        let peer = &mut self.peers[usize::from(id)];
        if let Some(answer) = peer.answers.pop_front() {
            self.inner.send(id, &answer, None);
        } else if let Some((Message { header, payload }, lock)) = peer.ready.pop_front() {
            peer.bytes -= payload.map_or(0, |span| span.len as usize);
            match (payload, lock) {
                (Some(payload), Some(index)) => {
                    let slot = Slot { region: header.destination.tenant, index };
                    self.inner.write(id, &header, payload, slot);
                }
                (Some(payload), None) => {
                    self.inner.send(id, &Header { status: Err(Error::Lost), ..header }, None);
                    self.given_up.push(payload);
                }
                (None, _) => self.inner.send(id, &header, None),
            }
        } else if let Some(message) = peer.unasked.pop_front() {
            if message.payload.is_some() {
                self.inner.send(id, &Header { kind: Kind::Lock, ..message.header }, None);
            }
            peer.asked.push_back(message);
            peer.pass_on_lockless();
        }
    }

    fn can_send(&self, peer: NodeId) -> bool {
        self.peers[usize::from(peer)].can_send() && self.inner.has_room(peer)
    }

    fn receive(&mut self, id: NodeId, header: Header) -> Option<Completion> {
        let (peer, mut into) = (&mut self.peers[usize::from(id)], None);
        match header.kind {
            Kind::Lock => {
                let (span, answer) =
                    (self.posted.take_for(&header), Header::between_peers(Kind::Locked));
                peer.locked.push_back(span);
                peer.answers.push_back(match span {
                    Some(span) => Header { buffer: span.buffer, ..answer },
                    None => Header { status: Err(Error::Exhausted), ..answer },
                });
                return None;
            }
            Kind::Locked => {
                let lock = header.status.ok().map(|()| header.buffer.index);
                peer.ready.extend(peer.asked.pop_front().map(|message| (message, lock)));
                peer.pass_on_lockless();
                return None;
            }
            kind if kind.has_payload() => {
                into = peer.locked.pop_front().flatten();
                if let Some(unused) = into.take_if(|_| header.status.is_err()) {
                    self.posted.push(unused);
                }
            }
            _ => {}
        }
        Some(Completion::Received { peer: id, header, into })
    }

    fn forget(&mut self, peer: NodeId, out: &mut Vec<Completion>) {
        let Peer { unasked, asked, ready, locked, .. } =
            std::mem::take(&mut self.peers[usize::from(peer)]);
        let unsent = ready.into_iter().map(|(message, _)| message).chain(asked).chain(unasked);
        out.extend(unsent.filter_map(|message| message.payload).map(Completion::Sent));
        locked.into_iter().flatten().for_each(|span| self.posted.push(span));
    }
}

impl<F: OneSided> Fabric for WriteLock<F> {
    fn post_receive(&mut self, span: Span) {
        self.posted.push(span);
    }

    fn has_room(&self, id: NodeId) -> bool {
        let Peer { unasked, asked, ready, bytes, .. } = &self.peers[usize::from(id)];
        unasked.len() + asked.len() + ready.len() < SEND_DEPTH
            && *bytes < SEND_BYTES
            && self.inner.has_room(id)
    }

    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>) {
        let peer = &mut self.peers[usize::from(peer)];
        peer.bytes += payload.map_or(0, |span| span.len as usize);
        peer.unasked.push_back(Message { header: *header, payload });
    }

    fn flush(&mut self) {
        for peer in 0..self.peers.len() as NodeId {
            while self.can_send(peer) {
                self.send_next(peer);
            }
        }
        self.inner.flush();
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        out.extend(self.given_up.drain(..).map(Completion::Sent));
        let mut completions = std::mem::take(&mut self.completions);
        self.inner.poll(&mut completions);
        for completion in completions.drain(..) {
            match completion {
                Completion::Received { peer, header, .. } => out.extend(self.receive(peer, header)),
                Completion::Disconnected(peer) => {
                    self.forget(peer, out);
                    out.push(completion);
                }
                _ => out.push(completion),
            }
        }
        self.completions = completions;
    }

    fn has_quiet_sends(&self) -> bool {
        self.inner.has_quiet_sends()
    }

    fn arm(&mut self, on_sent: bool) -> bool {
        let can_send = (0..self.peers.len() as NodeId).any(|peer| self.can_send(peer));
        !can_send && self.given_up.is_empty() && self.inner.arm(on_sent)
    }

    fn notify(&mut self, event: Event) {
        self.inner.notify(event);
    }

    as_inner_does!();
}
