//! The link to one peer: turns messages into work requests, and receives into messages.

use std::io;

use offpath_os::poll::{Poller, Token};
use offpath_verbs::{Operation, Remote, Send, Sge};
use offpath_wire::{Header, NodeId};

use super::connect::Pairs;
use super::nic::Nic;
use super::registry::{Received, Registry};
use crate::one_sided::Slot;
use crate::rdma::{Activity, Inbox, Outbox, SetupSocket, check_message};
use crate::{Completion, Span};

pub(super) struct Outgoing {
    pub header: Header,
    pub payload: Option<Span>,
    /// Where a one-sided write goes.
    pub slot: Option<Slot>,
}

pub(super) struct Link {
    peer: NodeId,
    pub pairs: Pairs,
    pub outbox: Outbox,
    inbox: Inbox<(Header, Option<Span>)>,
    setup_socket: Option<SetupSocket>,
    /// What the next flush posts, by lane, and the lanes that have any.
    batches: Vec<Vec<Send>>,
    batched: Vec<usize>,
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
            batches: vec![Vec::new(); pairs.lanes.len()],
            batched: Vec::new(),
            pairs,
        })
    }

    pub fn has_room(&self) -> bool {
        self.outbox.has_room() && self.setup_socket.as_ref().is_none_or(SetupSocket::is_peer_ready)
    }

    pub fn notify(&mut self) -> io::Result<()> {
        self.setup_socket.as_mut().map_or(Ok(()), SetupSocket::notify)
    }

    /// Without a window the key is wrong, so the peer's NIC refuses the write and the link fails.
    fn remote(&self, Slot { region, index }: Slot) -> Remote {
        let window = self.pairs.windows.iter().find(|window| window.region == region);
        window.map_or(Remote { address: 0, key: 0 }, |window| Remote {
            address: window.address + window.layout.offset(index),
            key: window.key,
        })
    }

    /// Returns false, and does nothing, while the cap on active queue pairs forbids it.
    pub fn queue(&mut self, nic: &Nic, outgoing: &Outgoing, activity: &mut Activity) -> bool {
        let Outgoing { mut header, payload, slot } = *outgoing;
        let tenant = payload.filter(|_| slot.is_none()).map(|_| header.destination.tenant);
        let Some(lane) = self.outbox.choose(tenant, activity) else { return false };
        let number = self.outbox.start(lane, payload, activity);
        if self.batches[lane].is_empty() {
            self.batched.push(lane);
        }
        let request =
            |operation, parts| Send { id: number.into(), operation, parts, signalled: false };
        let mut bytes = nic.range(payload);
        if let Some(slot) = slot {
            let parts = [std::mem::take(&mut bytes), Sge::default()];
            let write = request(Operation::Write(self.remote(slot)), parts);
            self.batches[lane].extend(Some(write).filter(|_| header.len > 0));
            header.buffer.index = slot.index;
        }
        let parts = [nic.write_header(self.peer, number, &header, self.pairs.mark), bytes];
        self.batches[lane].push(request(Operation::Send(number), parts));
        true
    }

    /// One doorbell and one completion for each lane's batch.
    pub fn flush(&mut self, nic: &Nic) -> io::Result<()> {
        let mut outcome = Ok(());
        for lane in self.batched.drain(..) {
            let batch = &mut self.batches[lane];
            batch.last_mut().expect("only lanes with sends are listed").signalled = true;
            outcome = outcome.and(self.pairs.lanes[lane].1.post_from(batch, nic.near()));
            batch.clear();
        }
        outcome
    }

    pub fn receive(
        &mut self,
        number: u32,
        Received { header, into, len }: Received,
        registry: &mut Registry,
        out: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let taken = check_message(header, into, len)
            .and_then(|header| self.inbox.insert(number, (header, into)));
        taken.inspect_err(|_| into.into_iter().for_each(|span| registry.post(span)))?;
        while let Some((header, into)) = self.inbox.pop() {
            out.push(Completion::Received { peer: self.peer, header, into });
        }
        Ok(())
    }

    /// Gives back every buffer that the link holds, and returns its stopped queue pairs.
    pub fn close(
        mut self,
        registry: &mut Registry,
        activity: &mut Activity,
        out: &mut Vec<Completion>,
    ) -> Pairs {
        self.pairs.stop();
        self.outbox.abandon(activity, out);
        self.inbox.drain().filter_map(|(_, into)| into).for_each(|span| registry.post(span));
        self.pairs
    }
}
