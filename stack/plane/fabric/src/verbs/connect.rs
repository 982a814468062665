//! Connects a link's queue pairs, off the data path.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;

use offpath_manifest::{Network, Transfer};
use offpath_os::socket::Connection;
use offpath_verbs::QueuePair;
use offpath_verbs::cm::{Acceptor, Connections, Dialler};

use super::nic::{Nic, PAIR_DEPTH};
use crate::connector::{Medium, TIME_LIMIT};
use crate::rdma::{Greeting, Invitation, Lane, Window};
use crate::tcp::{SILENCE, Tcp};

/// The connected queue pairs of one link.
pub(super) struct Pairs {
    pub lanes: Vec<(Lane, QueuePair)>,
    pub mark: u64,
    /// The peer's.
    pub windows: Vec<Window>,
    /// `None` on the link from a node to itself.
    pub socket: Option<OwnedFd>,
    /// On that link, the ends that receive.
    far_ends: Option<Box<Self>>,
    _connections: Connections,
}

impl Pairs {
    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        let far_ends = self.far_ends.iter().flat_map(|far| &far.lanes);
        self.lanes.iter().chain(far_ends).map(|(_, pair)| pair.number())
    }

    /// Once this returns, the NIC starts nothing more on them.
    pub fn stop(&mut self) {
        self.lanes.iter_mut().for_each(|(_, pair)| pair.fail());
        self.far_ends.iter_mut().for_each(|far| far.stop());
    }
}

pub(super) struct Dialling {
    nic: Arc<Nic>,
    transfer: Transfer,
    queue_pairs: u16,
}

impl Dialling {
    pub fn new(nic: Arc<Nic>, network: &Network) -> Self {
        Self { nic, transfer: network.transfer, queue_pairs: network.queue_pairs }
    }

    fn pair_up(&self, connection: Connection, dialled: bool) -> io::Result<Pairs> {
        let Nic { device, completions, queues, .. } = &*self.nic;
        let acceptor = (!dialled).then(|| Acceptor::new(device)).transpose()?;
        let ours = Greeting {
            invitation: acceptor.as_ref().map(|acceptor| Invitation::new(acceptor.address())),
            mtu: device.mtu()?,
            transfer: self.transfer,
            queue_pairs: self.queue_pairs,
            tenants: self.nic.tenants(),
            windows: self.nic.windows.clone(),
        };
        let theirs = ours.exchange(&connection)?;
        let mtu = ours.mtu.min(theirs.mtu);
        let invitation = ours.invitation.or(theirs.invitation);
        let invitation = invitation.ok_or_else(|| io::Error::other("the peer does not listen"))?;

        let mut lanes = Vec::new();
        for lane in ours.lanes(&theirs) {
            let receives = &queues[self.nic.queue_of(lane)].receives;
            lanes.push((lane, QueuePair::new(completions, receives, PAIR_DEPTH as u32)?));
        }
        let mut pairs = lanes.iter_mut().map(|(_, pair)| pair).enumerate();
        let _connections = if let Some(mut acceptor) = acceptor {
            pairs.try_for_each(|(at, it)| {
                acceptor.accept(it, mtu, |shown| invitation.admits(at, shown))
            })?;
            acceptor.finish()?
        } else {
            let mut dialler = Dialler::new(device, invitation.address)?;
            pairs.try_for_each(|(at, it)| dialler.connect(it, &invitation.ticket(at), mtu))?;
            dialler.finish()
        };
        let (windows, socket) = (theirs.windows, Some(connection.into()));
        Ok(Pairs { lanes, mark: invitation.mark, windows, socket, far_ends: None, _connections })
    }
}

impl Medium for Dialling {
    type Link = Pairs;

    fn connect(address: &str) -> io::Result<OwnedFd> {
        Tcp::connect(address)
    }

    fn establish(&self, socket: OwnedFd, dialled: bool) -> io::Result<Pairs> {
        offpath_os::tcp::watch_over(&socket, SILENCE)?;
        self.pair_up(socket.into(), dialled)
    }

    /// Through the NIC as well, since a DPU's cores cannot copy between the host's pools.
    fn loopback(&self) -> io::Result<Pairs> {
        let (near, far) = Connection::pair()?;
        near.set_timeout(TIME_LIMIT).and(far.set_timeout(TIME_LIMIT))?;
        let (near, far) = thread::scope(|scope| {
            let far = scope.spawn(|| self.pair_up(far, false));
            (self.pair_up(near, true), far.join().expect("connecting does not panic"))
        });
        Ok(Pairs { far_ends: Some(Box::new(far?)), socket: None, ..near? })
    }
}
