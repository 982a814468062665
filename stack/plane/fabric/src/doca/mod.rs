//! The fabric on DOCA RDMA, for an engine on a BlueField. Unlike `verbs`, it can give the RNIC
//! memory that the host has exported. It speaks the same protocol, so the gateway needs no DOCA.

#[cfg(feature = "doca")]
mod fabric;
#[cfg(feature = "doca")]
mod link;
#[cfg(feature = "doca")]
mod mover;
#[cfg(any(feature = "doca", test))]
mod moves;
#[cfg(feature = "doca")]
mod pairing;
#[cfg(feature = "doca")]
mod queues;
#[cfg(feature = "doca")]
mod regions;

use std::io;

use offpath_doca::choice::{Job, Wanted};
use offpath_manifest::{Mode, Network};

use crate::{Fabric, Setup, verbs};

const WHAT: &str = "`fabric = \"doca\"`";

pub(crate) fn check(network: &Network) -> io::Result<()> {
    offpath_doca::check(WHAT, Wanted::Any, &[])?;
    if network.mode == Mode::OnPath {
        offpath_doca::check(WHAT, network.dpu_pci.into(), &[Job::Dma])?;
    }
    let port = verbs::find_port(network, None)?;
    offpath_doca::check(WHAT, Wanted::Named(&port.device), &[Job::Rdma])
}

#[cfg(feature = "doca")]
pub(crate) fn open(network: &Network, mut setup: Setup) -> io::Result<Box<dyn Fabric>> {
    if network.mode == Mode::OffPath {
        return Ok(Box::new(fabric::Doca::start(network, setup)?));
    }
    let (nodes, mover) = (setup.nodes, mover::DmaMover::interpose(network, &mut setup)?);
    let inner = Box::new(fabric::Doca::start(network, setup)?);
    Ok(Box::new(crate::on_path::OnPath::new(inner, mover, nodes)))
}

#[cfg(not(feature = "doca"))]
pub(crate) fn open(_: &Network, _: Setup) -> io::Result<Box<dyn Fabric>> {
    Err(offpath_doca::not_built(WHAT))
}
