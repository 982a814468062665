//! A daemon's tie to its supervisor: a control connection on standard input.
//!
//! The key and the manifest come this way, since a function of the same user could read or change
//! a file. The supervisor also keeps descriptors for the daemon, as systemd's store does, and hands
//! them to its successor. That is how listeners, pools and attachments outlive a crash.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use offpath_metrics::Page;
use offpath_os::socket::{Connection, Received};
use offpath_wire::{FunctionId, InstanceId, NodeId, TenantId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::assignment::{Assignment, Load, WorkerId};
use crate::attach::only_fd;
use crate::elastic::{Notice, ReplicaId};
use crate::trace::{self, Point};
use crate::{ClusterKey, blob};

/// All that a daemon is told at start. `M` is the manifest.
#[derive(Clone, Serialize, Deserialize)]
pub struct Boot<M> {
    pub manifest: M,
    pub node: NodeId,
    pub key: ClusterKey,
    /// Whether this machine has a core for each of the app's loops on it, and one over.
    pub has_spare_core: bool,
    /// By node that listens for links.
    pub addresses: Vec<Addresses>,
    /// Where host and DPU share the node's pools, the device that shows each on this machine.
    pub windows: BTreeMap<TenantId, PathBuf>,
    pub is_dpu: bool,
    /// For a gateway worker: which it is, how many serve, and the manifest of the last reload.
    pub worker: WorkerId,
    pub serving: WorkerId,
    pub reloaded: Option<M>,
    /// Empty for all but the gateway.
    pub secrets: Secrets,
}

/// The text of the files that hold the gateway's certificate, key and tokens. It cannot be printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secrets(pub BTreeMap<PathBuf, String>);

impl<M> Boot<M> {
    /// The `side` label of this machine's metrics.
    pub fn side(&self) -> &'static str {
        if self.is_dpu { "dpu" } else { "host" }
    }
}

/// As seen from this machine. What it has no business with is empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Addresses {
    pub agent: String,
    pub engine: String,
    pub fabric: String,
}

/// What a kept descriptor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum InheritedFd {
    /// Where the daemon's clients connect.
    Listener,
    /// Where an engine on a DPU connects to its agent.
    DpuListener,
    FabricListener,
    Pool(TenantId),
    /// Where a gateway worker finds the connections that others have given it.
    Inbox,
    /// Where it puts those that it gives to that worker.
    InboxOf(WorkerId),
    /// Memory that all of a gateway's workers share.
    Shared,
    /// An attached instance's control connection.
    Member {
        tenant: TenantId,
        function: FunctionId,
        instance: InstanceId,
    },
    /// A blob of the lambdas' programs, by file.
    Programs,
}

/// Supervisor to daemon.
#[derive(Serialize, Deserialize)]
pub enum Directive {
    /// With the descriptor.
    Adopt(InheritedFd),
    /// With the [`Boot`] as a blob.
    Start,
    /// Asks for a [`Snapshot`] with this serial number.
    Count(u64),
    /// The same, with the daemon's metrics as a blob.
    Measure(u64),
    Weigh(Weight),
    Assignment(Assignment),
    /// With the manifest and its [`Secrets`] as a blob, or for the lambda runtime with the
    /// manifest and its [`InheritedFd::Programs`] as two. The answer has this serial number.
    Reload(u64),
    /// To a gateway worker: take no more connections, and close each after its next response.
    Drain,
    /// Asks for [`Report::Alive`].
    Probe,
    /// Asks for [`Report::Points`] with this serial number.
    Trace(u64),
    /// To an agent: have this replica finish its work, and say when it is [`Notice::Drained`].
    Retire(FunctionId, ReplicaId),
}

/// A tenant's new share of each link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Weight {
    pub tenant: TenantId,
    pub weight: u32,
}

/// Daemon to supervisor.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// With the descriptor.
    Keep(InheritedFd),
    Forget(InheritedFd),
    Snapshot(u64, Snapshot),
    Load(Load),
    /// An agent passes on what its engine has said.
    Notice(FunctionId, Notice),
    Alive,
    /// With them as a blob, from which the supervisor fills the list in.
    Points(u64, Vec<Point>),
    /// An agent has found that this replica hangs.
    Hung(FunctionId, ReplicaId, Hang),
    /// If it failed, nothing has changed.
    Reloaded(u64, Result<(), String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hang {
    InHandler,
    OutsideHandlers,
}

/// What one daemon knows of its node. The supervisor adds them up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Buffers that are not free, by tenant.
    pub taken: Vec<(TenantId, u32)>,
    /// Those among them that are posted for receive.
    pub posted: Vec<(TenantId, u32)>,
    /// The function of each instance that is attached to it.
    pub instances: Vec<FunctionId>,
    /// Whether it has reached all its peers.
    pub ready: bool,
    /// A gateway worker's clients whose request has begun and whose response has not all gone.
    pub unanswered: u32,
    /// Too long for a message, so the supervisor fills it in from the blob.
    #[serde(skip)]
    pub metrics: Page,
}

/// Answers a [`Directive::Probe`] when it is dropped.
pub struct Probe(Arc<Connection>);

impl Drop for Probe {
    fn drop(&mut self) {
        // If the supervisor is gone, the next read says so.
        let _ = self.0.send(&Report::Alive, &[]);
    }
}

pub struct ControlSocket {
    connection: Arc<Connection>,
    kept: BTreeMap<InheritedFd, OwnedFd>,
}

impl ControlSocket {
    /// The supervisor's side: briefs a daemon that has just been started.
    pub fn brief(
        connection: &Connection,
        boot: &Boot<impl Serialize>,
        kept: &BTreeMap<InheritedFd, OwnedFd>,
    ) -> io::Result<()> {
        for (what, fd) in kept {
            connection.send(&Directive::Adopt(*what), &[fd.as_fd()])?;
        }
        connection.send(&Directive::Start, &[blob::pack(boot)?.as_fd()])
    }

    /// The daemon's side: waits to be briefed.
    pub fn open<M: DeserializeOwned>(connection: Connection) -> io::Result<(Self, Boot<M>)> {
        let mut kept = BTreeMap::new();
        loop {
            match connection.recv()? {
                (Directive::Adopt(what), fds) => drop(kept.insert(what, only_fd(fds)?)),
                (Directive::Start, fds) => {
                    return Ok((Self { connection: connection.into(), kept }, blob::open(fds)?));
                }
                _ => {}
            }
        }
    }

    pub fn take(&mut self, what: InheritedFd) -> io::Result<OwnedFd> {
        let missing = || io::Error::new(io::ErrorKind::NotFound, format!("was given no {what:?}"));
        self.kept.remove(&what).ok_or_else(missing)
    }

    pub fn take_rest(&mut self) -> BTreeMap<InheritedFd, OwnedFd> {
        std::mem::take(&mut self.kept)
    }

    pub fn keep(&self, what: InheritedFd, fd: impl AsFd) -> io::Result<()> {
        self.connection.send(&Report::Keep(what), &[fd.as_fd()])
    }

    pub fn forget(&self, what: InheritedFd) -> io::Result<()> {
        self.report(&Report::Forget(what))
    }

    pub fn report(&self, report: &Report) -> io::Result<()> {
        self.connection.send(report, &[])
    }

    /// Answers a probe or a call for a snapshot when the control socket is readable, and returns
    /// any other directive. Fails if the supervisor is gone.
    pub fn serve(
        &self,
        snapshot: impl FnOnce() -> Snapshot,
        measure: impl FnOnce() -> Page,
    ) -> io::Result<Option<Received<Directive>>> {
        self.serve_with_probe(snapshot, measure, drop)
    }

    /// The same, but a probe goes to `probed`, for a daemon whose other threads must see it too.
    pub fn serve_with_probe(
        &self,
        snapshot: impl FnOnce() -> Snapshot,
        measure: impl FnOnce() -> Page,
        probed: impl FnOnce(Probe),
    ) -> io::Result<Option<Received<Directive>>> {
        let (serial, blob) = match self.connection.try_recv()? {
            Some((Directive::Count(serial), _)) => (serial, None),
            // A daemon that is out of descriptors goes without its metrics, and lives.
            Some((Directive::Measure(serial), _)) => (serial, blob::pack(&measure()).ok()),
            Some((Directive::Probe, _)) => {
                probed(Probe(self.connection.clone()));
                return Ok(None);
            }
            Some((Directive::Trace(serial), _)) => {
                let blob = blob::pack(&trace::all()).ok();
                let (report, fds) =
                    (Report::Points(serial, Vec::new()), blob.as_ref().map(AsFd::as_fd));
                return self.connection.send(&report, fds.as_slice()).map(|()| None);
            }
            other => return Ok(other),
        };
        let fds = blob.as_ref().map(AsFd::as_fd);
        self.connection.send(&Report::Snapshot(serial, snapshot()), fds.as_slice()).map(|()| None)
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
