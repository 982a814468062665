//! Puts together the fabric that a manifest's `[network]` describes.

use std::io;

use offpath_manifest::{Bytes, FabricKind, Mode, Network, TenantPlan, Transfer};

use crate::links::Links;
use crate::on_path::{CpuMover, OnPath};
use crate::one_sided::{self, OneSided, WriteCopy, WriteLock};
use crate::verbs::{self, Verbs};
use crate::{Fabric, Setup, doca, soft, tcp};

pub fn open(network: &Network, mut setup: Setup) -> io::Result<Box<dyn Fabric>> {
    // DOCA has a mover of its own.
    if network.mode == Mode::OffPath || network.fabric == FabricKind::Doca {
        return open_back_end(network, setup);
    }
    let nodes = setup.nodes;
    let mover = CpuMover::interpose(&mut setup.regions)?;
    Ok(Box::new(OnPath::new(open_back_end(network, setup)?, mover, nodes)))
}

fn open_back_end(network: &Network, setup: Setup) -> io::Result<Box<dyn Fabric>> {
    match network.fabric {
        FabricKind::Soft => with_transfer(network, setup, |it| Links::start(it, soft::Exports)),
        FabricKind::Verbs => with_transfer(network, setup, |it| Verbs::start(network, it)),
        FabricKind::Tcp => Ok(Box::new(Links::start(setup, |_| tcp::Tcp)?)),
        FabricKind::Doca => doca::open(network, setup),
    }
}

fn with_transfer<F: OneSided + 'static>(
    network: &Network,
    setup: Setup,
    start: impl FnOnce(Setup) -> io::Result<F>,
) -> io::Result<Box<dyn Fabric>> {
    Ok(match network.transfer {
        Transfer::Send => Box::new(start(setup)?),
        Transfer::WriteCopy => Box::new(WriteCopy::start(setup, false, start)?),
        Transfer::WriteCopyCold => Box::new(WriteCopy::start(setup, true, start)?),
        Transfer::WriteLock => Box::new(WriteLock::start(setup, start)?),
    })
}

/// Fails, with cause and cure, if a node with these pools could not [`open`] its fabric here.
pub fn check(
    network: &Network,
    pools: &[&TenantPlan],
    nodes: usize,
    largest_payload: u32,
) -> io::Result<()> {
    match network.fabric {
        FabricKind::Soft | FabricKind::Tcp => return Ok(()),
        FabricKind::Doca => return doca::check(network),
        FabricKind::Verbs => verbs::check(network)?,
    }
    let mut needed =
        verbs::OWN_MEMORY + pools.iter().map(|it| it.layout.total_bytes()).sum::<u64>();
    if let Transfer::WriteCopy | Transfer::WriteCopyCold = network.transfer {
        needed += one_sided::landing_layout(nodes, largest_payload).total_bytes();
    }
    offpath_verbs::check_lockable(needed).map_err(|limit| {
        let (needed, limit) = (Bytes(needed), Bytes(limit));
        let largest = pools.iter().max_by_key(|tenant| tenant.layout.total_bytes());
        let lower = largest.map(|it| format!(", or lower `buffers` of tenant {}", it.name));
        io::Error::other(format!(
            "RDMA needs {needed} of locked memory but the limit is {limit}; raise it with \
             `ulimit -l`, grant CAP_IPC_LOCK{}",
            lower.unwrap_or_default()
        ))
    })
}
