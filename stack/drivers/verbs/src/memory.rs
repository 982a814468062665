//! Memory that the NIC may read and write.

use std::any::Any;
use std::io;
use std::sync::Arc;

use offpath_os::shm::Mapping;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::Device;
use crate::library::Owned;
use crate::sys::{self, Mr, Sge};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only through requests that this side posts.
    Local,
    /// Also by the writes of peers that have been told its [`Remote`].
    RemoteWrite,
    /// Also by their reads.
    Remote,
}

/// Where a peer's write goes, or its read comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Sge {
    /// For a process that knows a region only by its address and its local key.
    pub fn new(address: u64, length: u32, key: u32) -> Self {
        Self { addr: address, length, lkey: key }
    }
}

/// A pinned mapping. Safe code sees it only as atomics, so the NIC may write to it at any time.
pub struct Registered {
    _region: Owned<Mr>,
    mapping: Mapping,
    _device: Arc<Device>,
    whole: Sge,
    remote_key: u32,
}

impl Registered {
    /// Registers the first `len` bytes, without touching them.
    pub fn new(
        device: &Arc<Device>,
        mapping: Mapping,
        len: usize,
        access: Access,
    ) -> io::Result<Self> {
        let remote = match access {
            Access::Local => 0,
            Access::RemoteWrite => sys::IBV_ACCESS_REMOTE_WRITE,
            Access::Remote => sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_READ,
        };
        let (library, start) = (device.library, mapping.pointer(0, len));
        let what = "register memory with the NIC (it must fit within `ulimit -l`)";
        // SAFETY: the order of the fields ends the registration before the mapping and the domain.
        let (region, Mr { lkey, rkey, .. }) = unsafe {
            let flags = sys::IBV_ACCESS_LOCAL_WRITE | remote;
            let raw = (library.ibv_reg_mr)(device.domain.raw, start, len, flags);
            (Owned::new(what, raw, library.ibv_dereg_mr)?, *raw)
        };
        let whole = Sge { addr: start as u64, length: 0, lkey };
        Ok(Self { _region: region, mapping, _device: device.clone(), whole, remote_key: rkey })
    }

    #[inline]
    pub(crate) fn holds(&self, part: &Sge) -> bool {
        let end = part.addr.checked_sub(self.whole.addr).map(|it| it + u64::from(part.length));
        end.is_some_and(|end| end <= size_of_val(&*self.mapping) as u64)
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    #[inline]
    pub fn range(&self, offset: u64, length: u32) -> Sge {
        Sge { addr: self.whole.addr + offset, length, ..self.whole }
    }

    pub fn local_key(&self) -> u32 {
        self.whole.lkey
    }

    /// Its first byte, as a peer names it.
    pub fn remote(&self) -> Remote {
        Remote { address: self.whole.addr, key: self.remote_key }
    }
}

/// A host's memory, which its DPU's NIC can reach and its DPU's processor cannot.
pub struct Foreign {
    whole: Sge,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Foreign {
    /// `address` is the host's. The key is good for as long as `owner` and the device live.
    pub fn new(address: u64, key: u32, owner: impl Any + Send + Sync) -> Self {
        Self { whole: Sge::new(address, 0, key), _owner: Box::new(owner) }
    }

    #[inline]
    pub fn range(&self, offset: u64, length: u32) -> Sge {
        Sge { addr: self.whole.addr + offset, length, ..self.whole }
    }
}

/// Fails if a host has exported less than its DPU needs.
pub fn check_exported(len: usize, needed: usize) -> io::Result<()> {
    if len < needed {
        return Err(io::Error::other(format!(
            "the host exported {len} of {needed} bytes; give host and DPU the same manifest"
        )));
    }
    Ok(())
}

/// Fails with this process's limit on locked memory if that is below `bytes`.
pub fn check_lockable(bytes: u64) -> Result<(), u64> {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current {
        Some(limit) if limit < bytes && !is_exempt => Err(limit),
        _ => Ok(()),
    }
}
