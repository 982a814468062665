//! How an engine on a BlueField reaches its host's pools, which its cores cannot map.
//!
//! The agent exports each pool in every way that its side of the card offers: through DOCA, and as
//! an alias key. The engine imports them in the first way that its own side offers too. Either
//! gives the `verbs` fabric a key.

mod dma;
mod export;
mod import;
mod moves;

use std::io;

pub(crate) use dma::DmaMover;
pub use export::Exporter;
pub(crate) use import::open_device;
pub use import::{check_import, settle};
use offpath_manifest::{Network, PoolImport};
use offpath_verbs::alias::Alias;
use offpath_wire::Pci;
use serde::{Deserialize, Serialize};

/// One pool. A way that the host does not offer has the reason instead.
#[derive(Serialize, Deserialize)]
struct Export {
    doca: Result<Vec<u8>, String>,
    alias: Result<Alias, String>,
    /// The card's address on the host, if functions there can reach it by Comch.
    comch: Option<Pci>,
}

impl Export {
    fn decode(bytes: &[u8]) -> io::Result<Self> {
        let unreadable = |_| io::Error::other("host and DPU run different releases; deploy both");
        postcard::from_bytes(bytes).map_err(unreadable)
    }
}

/// What `attempt` gives, unless the manifest asks for the other way.
fn if_wanted<T>(
    network: &Network,
    way: PoolImport,
    attempt: impl FnOnce() -> io::Result<T>,
) -> Result<T, String> {
    if ![PoolImport::Auto, way].contains(&network.pool_import) {
        return Err("`network.pool_import` rules it out".into());
    }
    attempt().map_err(|error| error.to_string())
}

fn neither(doca: &str, alias: &str) -> io::Error {
    io::Error::other(format!(
        "the BlueField cannot reach its host's pools; mend either way, or set `cluster.engines` to \
         `host`\n  by DOCA: {doca}\n  by an alias key: {alias}"
    ))
}
