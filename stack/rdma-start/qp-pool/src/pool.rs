//! The pool of QP sets, as the thread that forks sees it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::{io, thread};

use offpath_verbs::Device;
use rustix::event::{EventfdFlags, eventfd};
use serde::Deserialize;

use crate::lease::{Lease, Offer, Path};
use crate::tables::Tables;
use crate::{Key, find_port, store_key};

/// A function's `rdma` table in the manifest.
#[derive(Clone, Debug, Deserialize)]
pub struct Settings {
    /// `IP:PORT`, or a port on this machine's own RDMA address. A handler gets a pair to each.
    pub peers: Vec<String>,
    /// The most that the pool may hold.
    pub queue_pairs: usize,
    /// More are made when fewer than this are unassigned.
    pub spare: usize,
    pub device: Option<String>,
}

/// Where handlers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Init,
    Children,
}

fn locate(peer: &str, own: IpAddr) -> io::Result<SocketAddr> {
    let address = peer.parse().or_else(|_| peer.parse().map(|port| SocketAddr::new(own, port)));
    address.map_err(|_| io::Error::other(format!("the peer `{peer}` is neither IP:PORT nor PORT")))
}

pub(crate) struct State {
    pub tables: Tables<Offer>,
    /// Why the last attempt to make a QP set failed, if it did.
    pub trouble: Option<String>,
    pub is_closed: bool,
}

pub(crate) struct Nic {
    pub device: Arc<Device>,
    pub peers: Vec<SocketAddr>,
    pub key: Key,
}

pub(crate) struct Shared {
    state: Mutex<State>,
    /// Told when a QP set is released, or the pool closed.
    pub released: Condvar,
    pub nic: OnceLock<Nic>,
    /// Or why RDMA cannot be had at all.
    path: OnceLock<Result<Path, String>>,
    bell: OwnedFd,
}

impl Shared {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Starts a worker for one more QP set, if one is wanted. Returns whether it did.
    fn grow(self: &Arc<Self>, waiting: usize) -> bool {
        let mut state = self.state();
        let Some(row) = state.tables.refill(waiting) else { return false };
        let shared = self.clone();
        let worker = thread::Builder::new().name(format!("qp_set {row}"));
        // Under the lock, so that the row is still the last if it must be taken back.
        let started = worker.spawn(move || crate::worker::keep(&shared, row));
        if let Err(error) = &started {
            state.tables.remove_last();
            state.trouble = Some(format!("cannot start a thread: {error}"));
        }
        started.is_ok()
    }

    pub fn refill(self: &Arc<Self>, waiting: usize) {
        while self.grow(waiting) {}
    }

    fn set_up(self: &Arc<Self>, settings: &Settings, user: User) -> io::Result<Path> {
        let port = find_port(settings.device.as_deref())?;
        let peers = settings.peers.iter().map(|peer| locate(peer, port.address));
        let peers = peers.collect::<io::Result<_>>()?;
        let open = if user == User::Init { Device::open } else { Device::open_for_children };
        let (device, key) = (open(port)?, store_key()?);
        let nic = self.nic.get_or_init(|| Nic { device, peers, key });
        // The spares follow the first QP set, which a request may be waiting for.
        self.grow(1);
        if user == User::Init {
            return Ok(Path::Own);
        }
        // The relay works with any driver, so it also serves if the trial cannot be made.
        if nic.device.serves_forked_children().unwrap_or(false) {
            return Ok(Path::Inherited);
        }
        let device = &nic.device.port().device;
        offpath_os::say!("{device} refuses a forked child's sends, so INIT relays for handlers");
        Ok(Path::Relayed)
    }
}

pub struct Pool(Arc<Shared>);

impl Pool {
    /// Returns at once. Other threads open the device and connect.
    pub fn open(settings: Settings, user: User) -> io::Result<Self> {
        let each = settings.peers.len().max(1);
        let (threshold, most) = (settings.spare.div_ceil(each), settings.queue_pairs / each);
        let state =
            State { tables: Tables::new(threshold, most.max(1)), trouble: None, is_closed: false };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            released: Condvar::new(),
            nic: OnceLock::new(),
            path: OnceLock::new(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let pool = Self(shared.clone());
        thread::Builder::new().name("rdma set-up".into()).spawn(move || {
            let outcome = shared.set_up(&settings, user).map_err(|error| error.to_string());
            shared.path.get_or_init(|| outcome);
            shared.ring();
        })?;
        Ok(pool)
    }

    /// A free QP set, if there is one. Otherwise more are made, as far as the limit allows, for the
    /// requests that are `waiting`. An error means that there will never be one.
    pub fn take(&self, waiting: usize) -> io::Result<Option<Lease>> {
        let Some(path) = self.0.path.get() else { return Ok(None) };
        let path = path.clone().map_err(io::Error::other)?;
        let taken = self.0.state().tables.take();
        if taken.is_none() {
            self.0.refill(waiting);
        }
        Ok(taken.map(|(row, offer)| Lease::new(self.0.clone(), row, offer, path)))
    }

    /// Why [`take`](Self::take) has nothing to give.
    pub fn shortage(&self) -> String {
        let state = self.0.state();
        match (state.tables.holders_of_all(), &state.trouble) {
            (Some(children), _) => format!(
                "other handlers hold every queue pair ({} running); raise `rdma.queue_pairs`",
                children.len()
            ),
            (None, Some(trouble)) => trouble.clone(),
            (None, None) => "no queue pair was connected in time".into(),
        }
    }

    /// Makes [`as_fd`](AsFd::as_fd) unreadable until `take` may have something new.
    pub fn acknowledge(&self) {
        let _ = rustix::io::read(&self.0.bell, &mut [0; 8]);
    }
}

impl AsFd for Pool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.bell.as_fd()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.is_closed = true;
        // Each worker sees its line close.
        while let Some((row, offer)) = state.tables.take() {
            state.tables.release(row);
            offer.hang_up();
        }
        self.0.released.notify_all();
    }
}
