//! What rdma-core finds out afresh in every process, kept once for each host.
//!
//! Two things are kept: which providers drive the host's devices, so that the others are never
//! loaded, and the files of procfs and sysfs that verbs read. Every process under the preload
//! library has a [`Session`], which serves what is known and learns the rest. So a cache that is
//! missing, stale or corrupt is rebuilt by whoever finds it so. `docs/verbs-cache.md` is the
//! manual.
#![forbid(unsafe_code)]

mod folder;
mod host;
mod reads;
mod session;
pub mod trace;

use std::collections::BTreeMap;

pub use folder::{FOLDER_VARIABLE, Folder, Unusable};
pub use host::{Host, Provider};
pub use reads::{Content, Read, SIGHTINGS, is_cacheable};
use serde::{Deserialize, Serialize};
pub use session::{Answer, Session};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cache {
    /// What all the rest is true of.
    pub host: Host,
    /// Those of all the host's devices, or none.
    pub providers: Vec<Provider>,
    /// By path.
    pub reads: BTreeMap<String, Read>,
}

impl Cache {
    pub fn empty(host: Host) -> Self {
        Self { host, providers: Vec::new(), reads: BTreeMap::new() }
    }

    /// Fails unless it is true of `now`.
    pub fn check(&self, now: &Host) -> Result<(), Unusable> {
        self.host.compare(now).map_err(Unusable::Stale)?;
        match self.providers.iter().all(|it| it.is_current(&now.library)) {
            true => Ok(()),
            false => Err(Unusable::Stale("a provider")),
        }
    }
}

/// FNV-1a. It finds accidents; the file's owner and mode keep others out.
pub fn digest(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}
