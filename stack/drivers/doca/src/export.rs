//! The host's side of shared pools: it opens them to its DPU.

use std::io;
use std::os::fd::BorrowedFd;

use crate::Pci;
#[cfg(feature = "sdk")]
use crate::{Device, Memory, choice::Job};

/// What it has exported stays open to the DPU until it is dropped, or its process ends.
#[cfg(feature = "sdk")]
pub struct Exporter {
    device: Device,
    exported: Vec<Memory>,
}

#[cfg(feature = "sdk")]
impl Exporter {
    pub fn open(device: Option<Pci>) -> io::Result<Self> {
        Ok(Self { device: Device::open(device.into(), &[Job::Export])?, exported: Vec::new() })
    }

    /// Exports the first `len` bytes of a shared-memory file, for [`Memory::import`].
    pub fn export(&mut self, file: BorrowedFd, len: usize) -> io::Result<Vec<u8>> {
        let mapping = offpath_os::shm::Mapping::new(file, len)?;
        let (memory, export) = Memory::export(&self.device, mapping, len)?;
        self.exported.push(memory);
        Ok(export)
    }
}

/// There can be none without the SDK.
#[cfg(not(feature = "sdk"))]
pub enum Exporter {}

#[cfg(not(feature = "sdk"))]
impl Exporter {
    pub fn open(_: Option<Pci>) -> io::Result<Self> {
        Err(crate::not_built("`fabric = \"doca\"`"))
    }

    pub fn export(&mut self, _: BorrowedFd, _: usize) -> io::Result<Vec<u8>> {
        match *self {}
    }
}
