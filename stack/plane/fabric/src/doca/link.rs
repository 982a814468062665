//! The link to one peer: turns messages into tasks, and receives into messages.

use std::io;

use offpath_doca::rdma::Message;
use offpath_os::poll::{Poller, Token};
use offpath_wire::{Header, NodeId};

use super::pairing::Pairs;
use super::queues::Queues;
use crate::rdma::{Activity, Inbox, Outbox, SetupSocket, check_message};
use crate::{Completion, Span};

pub(super) struct Link {
    peer: NodeId,
    pub pairs: Pairs,
    pub outbox: Outbox,
    inbox: Inbox<(Header, Option<Span>)>,
    setup_socket: Option<SetupSocket>,
}

impl Link {
    pub fn open(peer: NodeId, mut pairs: Pairs, poller: &Poller, token: Token) -> io::Result<Self> {
        Ok(Self {
            peer,
            outbox: Outbox::new(pairs.lanes.iter().map(|(lane, _)| *lane).collect()),
            inbox: Inbox::default(),
            setup_socket: pairs
                .socket
                .take()
                .map(|it| SetupSocket::open(it, poller, token))
                .transpose()?,
            pairs,
        })
    }

    pub fn has_room(&self) -> bool {
        self.outbox.has_room() && self.setup_socket.as_ref().is_none_or(SetupSocket::is_peer_ready)
    }

    pub fn notify(&mut self) -> io::Result<()> {
        self.setup_socket.as_mut().map_or(Ok(()), SetupSocket::notify)
    }

    /// Returns false, and does nothing, while the cap on active queue pairs forbids it. After an
    /// error, the payload comes back when the link is closed.
    pub fn send(
        &mut self,
        header: &Header,
        payload: Option<Span>,
        queues: &mut Queues,
        activity: &mut Activity,
    ) -> io::Result<bool> {
        let tenant = payload.map(|_| header.destination.tenant);
        let Some(place) = self.outbox.choose(tenant, activity) else { return Ok(false) };
        let number = self.outbox.start(place, payload, activity);
        let (lane, connection) = &self.pairs.lanes[place];
        queues.touch(*lane);
        connection.send(&header.to_bytes(), payload.map(|it| queues.regions.range(it)), number)?;
        Ok(true)
    }

    /// After an error, `into` is still the caller's.
    pub fn receive(
        &mut self,
        Message { header, number, len, .. }: Message,
        into: Option<Span>,
        out: &mut Vec<Completion>,
    ) -> io::Result<()> {
        self.inbox
            .insert(number, (check_message(Header::from_bytes(&header), into, len)?, into))?;
        while let Some((header, into)) = self.inbox.pop() {
            out.push(Completion::Received { peer: self.peer, header, into });
        }
        Ok(())
    }

    /// Disconnects, and gives back every buffer that the link holds.
    pub fn close(
        mut self,
        queues: &mut Queues,
        activity: &mut Activity,
        out: &mut Vec<Completion>,
    ) {
        drop(self.pairs);
        self.outbox.abandon(activity, out);
        self.inbox.drain().filter_map(|(_, into)| into).for_each(|span| queues.post_span(span));
    }
}
