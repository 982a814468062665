//! The DPU's side: it takes up what its host has exported.

use std::io;
use std::sync::Arc;

use offpath_channel::comch;
use offpath_doca::choice::{Job, Wanted};
use offpath_manifest::{Mode, Network, PoolImport};
use offpath_verbs::{Device, Foreign, Port, alias};
use offpath_wire::ChannelKind;

use super::{Export, if_wanted, neither};
use crate::{Memory, Region, Setup, verbs};

/// Those of the regions that are the host's, each with its size.
fn exports(regions: &[Region]) -> io::Result<Vec<(Export, usize)>> {
    let decode = |region: &Region| match &region.memory {
        Memory::Exported(bytes) => {
            Some(Export::decode(bytes).map(|it| (it, region.layout.total_bytes() as usize)))
        }
        Memory::Shared(_) => None,
    };
    regions.iter().filter_map(decode).collect()
}

pub(super) fn offered<T>(way: &Result<T, String>) -> io::Result<&T> {
    way.as_ref().map_err(|why| io::Error::other(format!("on the host, {why}")))
}

/// Opens the port's device, with a key for each region that is the host's, in their order.
pub(crate) fn open_device(
    network: &Network,
    port: Port,
    regions: &[Region],
) -> io::Result<(Arc<Device>, Vec<Foreign>)> {
    let exports = exports(regions)?;
    if exports.is_empty() {
        return Ok((Device::open(port)?, Vec::new()));
    }
    let by_doca = if_wanted(network, PoolImport::Doca, || {
        let offers = exports.iter().map(|(it, len)| Ok((&offered(&it.doca)?[..], *len)));
        offpath_doca::bridge::import(&port, &offers.collect::<io::Result<Vec<_>>>()?)
    });
    let by_alias = || {
        let device = Device::open(port)?;
        let import = |(it, len): &(Export, _)| alias::import(&device, offered(&it.alias)?, *len);
        let keys = exports.iter().map(import).collect::<io::Result<_>>()?;
        Ok((device, keys))
    };
    by_doca.or_else(|doca| {
        if_wanted(network, PoolImport::Alias, by_alias).map_err(|alias| neither(&doca, &alias))
    })
}

/// Fails, with cause and cure, if this DPU could import no pool in the way that `network` needs.
pub fn check_import(network: &Network) -> io::Result<()> {
    if network.mode == Mode::OnPath {
        return offpath_doca::Device::open(network.dpu_pci.into(), &[Job::Dma, Job::Import])
            .map(drop)
            .map_err(|error| io::Error::other(format!("`on-path` needs DOCA's DMA, but {error}")));
    }
    let port = verbs::find_port(verbs::named(network), None)?;
    let open = || offpath_doca::Device::open(Wanted::Named(&port.device), &[Job::Import]).map(drop);
    if_wanted(network, PoolImport::Doca, open).or_else(|doca| {
        if_wanted(network, PoolImport::Alias, || alias::check(&*Device::open(port)?))
            .map_err(|alias| neither(&doca, &alias))
    })
}

/// Fills in what `network` leaves to the card: its two PCI addresses, which follow from the fabric's
/// ports, and the channel, which is Comch if both sides have DOCA.
pub fn settle(network: &mut Network, setup: &Setup) -> io::Result<()> {
    let host = exports(&setup.regions)?.first().and_then(|(export, _)| export.comch);
    let port = verbs::port_for(network, setup)?;
    let own = || offpath_doca::Device::open(Wanted::Named(&port.device), &[]).ok()?.address();
    (network.host_pci, network.dpu_pci) = (network.host_pci.or(host), network.dpu_pci.or_else(own));
    if network.leaves_channel_open() {
        let best = ChannelKind::ComchEvent;
        let has_comch = host.is_some() && comch::check(best, network.dpu_pci, true).is_ok();
        network.channel = if has_comch { best } else { ChannelKind::Tcp };
    }
    Ok(())
}
