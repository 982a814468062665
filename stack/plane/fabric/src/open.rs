//! Puts together the fabric that a manifest's `[network]` describes.

use std::io;

use offpath_manifest::{Bytes, FabricKind, Mode, Network, TenantPlan, Transfer};
use offpath_os::pace::Wait;

use crate::host_memory::DmaMover;
use crate::links::Links;
use crate::on_path::{CpuMover, OnPath};
use crate::one_sided::{self, OneSided, WriteCopy, WriteLock};
use crate::threaded::Threaded;
use crate::verbs::{self, Verbs};
use crate::{Fabric, Setup, Share, soft, tcp};

/// With several `cores`, a fabric on each but the first. [`fabric_for`](crate::fabric_for) says
/// which of them has a link.
pub fn open_for_engine(
    network: &Network,
    mut setup: Setup,
    wait: Wait,
) -> io::Result<Vec<Box<dyn Fabric>>> {
    let count = network.link_threads(setup.nodes);
    if count == 0 {
        return Ok(vec![open(network, setup)?]);
    }
    let start = |share| -> io::Result<Box<dyn Fabric>> {
        let mut network = network.clone();
        network.active_queue_pairs = (network.active_queue_pairs / count as u16).max(1);
        Ok(Box::new(Threaded::start(setup.split_off(share)?, wait, move |it| open(&network, it))?))
    };
    Share::among(count).map(start).collect()
}

pub fn open(network: &Network, mut setup: Setup) -> io::Result<Box<dyn Fabric>> {
    let nodes = setup.nodes;
    match (network.mode, network.fabric) {
        (Mode::OffPath, _) => open_back_end(network, setup),
        (Mode::OnPath, FabricKind::Doca) => {
            let mover = DmaMover::interpose(network, &mut setup)?;
            Ok(Box::new(OnPath::new(open_back_end(network, setup)?, mover, nodes)))
        }
        (Mode::OnPath, _) => {
            let mover = CpuMover::interpose(&mut setup.regions)?;
            Ok(Box::new(OnPath::new(open_back_end(network, setup)?, mover, nodes)))
        }
    }
}

fn open_back_end(network: &Network, setup: Setup) -> io::Result<Box<dyn Fabric>> {
    match network.fabric {
        FabricKind::Soft => with_transfer(network, setup, |it| Links::start(it, soft::Exports)),
        FabricKind::Verbs | FabricKind::Doca => {
            with_transfer(network, setup, |it| Verbs::start(network, it))
        }
        FabricKind::Tcp => Ok(Box::new(Links::start(setup, |_| tcp::Tcp)?)),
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
        FabricKind::Verbs | FabricKind::Doca => verbs::check(network)?,
    }
    // The host locks those that it exports.
    let is_imported = (network.fabric, network.mode) == (FabricKind::Doca, Mode::OffPath);
    let pools = if is_imported { &[] } else { pools };
    let mut needed =
        verbs::OWN_MEMORY + pools.iter().map(|it| it.layout.total_bytes()).sum::<u64>();
    if let Transfer::WriteCopy | Transfer::WriteCopyCold = network.transfer {
        needed += one_sided::landing_layout(nodes, largest_payload).total_bytes();
    }
    // Each thread registers the pools for itself.
    needed *= network.link_threads(nodes).max(1) as u64;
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
