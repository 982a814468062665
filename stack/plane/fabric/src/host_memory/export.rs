//! The host's side: it opens pools to its DPU.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use offpath_doca::choice::{Job, Wanted};
use offpath_manifest::{Network, PoolImport};
use offpath_os::shm::Mapping;
use offpath_verbs::{Device, Port, alias};
use offpath_wire::Pci;

use super::{Export, if_wanted, neither};
use crate::verbs;

/// What it has exported stays open to the DPU until it is dropped, or its process ends.
pub struct Exporter {
    memories: Vec<offpath_doca::Memory>,
    keys: Vec<alias::Exported>,
    doca: Result<offpath_doca::Device, String>,
    verbs: Result<Arc<Device>, String>,
    comch: Option<Pci>,
}

impl Exporter {
    /// The card is that of `network.host_pci`, or else the one that leads to the `engine`.
    pub fn open(network: &Network, engine: &str) -> io::Result<Self> {
        let port = match network.host_pci {
            Some(card) => Port::of_card(&card.to_string()).ok_or_else(|| {
                io::Error::other(format!("there is no RDMA device at {card}; correct `host_pci`"))
            }),
            None => verbs::find_port(None, verbs::address_towards(engine)),
        };
        let port = port.map_err(|error| error.to_string());
        let open_doca = |job| {
            let wanted = match (network.host_pci, &port) {
                (Some(card), _) => Wanted::At(card),
                (None, Ok(port)) => Wanted::Named(&port.device),
                (None, Err(why)) => return Err(io::Error::other(why.clone())),
            };
            offpath_doca::Device::open(wanted, &[job])
        };
        let comch = open_doca(Job::ComchClient).ok().and_then(|device| device.address());
        let doca = if_wanted(network, PoolImport::Doca, || open_doca(Job::Export));
        let verbs = if_wanted(network, PoolImport::Alias, || {
            let device = Device::open(port.clone().map_err(io::Error::other)?)?;
            alias::check(&device).map(|()| device)
        });
        if let (Err(doca), Err(alias)) = (&doca, &verbs) {
            return Err(neither(doca, alias));
        }
        Ok(Self { memories: Vec::new(), keys: Vec::new(), doca, verbs, comch })
    }

    /// Exports the first `len` bytes of a shared-memory file, for [`Memory::Exported`].
    ///
    /// [`Memory::Exported`]: crate::Memory::Exported
    pub fn export(&mut self, file: BorrowedFd, len: usize) -> io::Result<Vec<u8>> {
        let doca = self.doca.clone().and_then(|device| {
            let exported = Mapping::new(file, len)
                .and_then(|mapping| offpath_doca::Memory::export(&device, mapping, len));
            let (memory, export) = exported.map_err(|error| error.to_string())?;
            self.memories.push(memory);
            Ok(export)
        });
        let alias = self.verbs.clone().and_then(|device| {
            let exported = Mapping::new(file, len).and_then(|it| alias::export(&device, it, len));
            let (key, alias) = exported.map_err(|error| error.to_string())?;
            self.keys.push(key);
            Ok(alias)
        });
        if let (Err(doca), Err(alias)) = (&doca, &alias) {
            return Err(neither(doca, alias));
        }
        postcard::to_stdvec(&Export { doca, alias, comch: self.comch }).map_err(io::Error::other)
    }
}
