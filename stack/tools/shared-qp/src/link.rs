//! A connected queue pair. Direct clients and the broker post to it, and wait for it, in one way.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use offpath_os::pace::{Pacer, Wait};
use offpath_os::shm::{self, Mapping};
use offpath_qp_pool::{Greeting, REGION_BYTES, Welcome, store_key};
use offpath_verbs::cm::{Connections, Dialler};
use offpath_verbs::{
    Access, Completion, CompletionQueue, Device, Operation, QueuePair, Receive, Registered, Remote,
    Send, Sge,
};

use crate::protocol::{Kind, Request};

/// Every loop here offers its core to others for a while, and then sleeps.
pub fn pacer() -> Pacer {
    Pacer::new(Wait::Yield, true)
}

/// A client's memory, and the descriptor by which another process maps it.
pub fn new_region(device: &Arc<Device>) -> io::Result<(Registered, OwnedFd)> {
    let memory = shm::create("offpath-region", REGION_BYTES)?;
    let mapping = Mapping::new(&memory, REGION_BYTES)?;
    Ok((Registered::new(device, mapping, REGION_BYTES, Access::Local)?, memory))
}

pub struct Link {
    pair: QueuePair,
    pub completions: Arc<CompletionQueue>,
    connection: Connections,
    pub peer: Welcome,
    sends: Vec<Send>,
    receives: Vec<Receive>,
}

impl Link {
    /// It takes `depth` requests at a time.
    pub fn connect(device: &Arc<Device>, address: SocketAddr, depth: usize) -> Result<Self> {
        let (depth, mtu) = (depth as u32, device.mtu()?);
        let completions = CompletionQueue::new(device, 2 * depth)?;
        let mut pair = QueuePair::with_own_receives(&completions, depth)?;
        let mut dialler = Dialler::new(device, address)?;
        // The peer posts a receive again only once its echo has been acknowledged.
        let (greeting, key) = (Greeting::new(mtu, 2 * depth), store_key()?);
        let answer = dialler.call(&mut pair, &greeting.encode(&key, address), mtu);
        let answer = answer.with_context(|| {
            format!("cannot connect to the RDMA peer {address} ({})", Greeting::hint())
        })?;
        let cure = "start one with `offpath-shared-qp peer`";
        let peer = greeting
            .welcome(&key, &answer)?
            .with_context(|| format!("{address} is no store; {cure}"))?;
        ensure!(
            peer.mtu == mtu,
            "{address} has an MTU of {}, not {mtu}; give both the same",
            peer.mtu
        );
        let (sends, receives) = Default::default();
        Ok(Self { pair, completions, connection: dialler.finish(), peer, sends, receives })
    }

    /// Returns how many completions with this `id` will come.
    ///
    /// The peer echoes sends in order, so each echo finds the receive that was posted with its
    /// send, whoever else shares the pair.
    pub fn post(&mut self, id: u64, region: &Registered, batch: &[Request]) -> io::Result<usize> {
        self.sends.clear();
        self.receives.clear();
        for (at, &Request { kind, length, offset, other }) in batch.iter().enumerate() {
            let parts = |offset| [region.range(offset, length), Sge::default()];
            let remote = Remote { address: self.peer.address + other, key: self.peer.key };
            let operation = match kind {
                Kind::Read => Operation::Read(remote),
                Kind::Write => Operation::Write(remote),
                Kind::Send => {
                    self.receives.push(Receive { id, parts: parts(other) });
                    Operation::Send(0)
                }
            };
            let signalled = at + 1 == batch.len();
            self.sends.push(Send { id, operation, parts: parts(offset.into()), signalled });
        }
        self.pair.post_receives(&self.receives)?;
        self.pair.post(&self.sends)?;
        Ok(1 + self.receives.len())
    }

    /// Replaces `finished` with what has completed.
    pub fn poll(&self, finished: &mut Vec<Completion>) -> Result<()> {
        finished.clear();
        self.completions.poll(finished)?;
        match finished.iter().find_map(|it| it.outcome.err()) {
            Some(failure) => bail!("the queue pair has broken: {failure}"),
            None => Ok(()),
        }
    }

    /// Readable once the peer has gone.
    pub fn hang_up(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
