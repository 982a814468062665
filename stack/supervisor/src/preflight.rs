//! Finds what this machine lacks before anything starts, so that it is said once and clearly.

use std::io;

use offpath_channel::ChannelKind;
use offpath_manifest::{FabricKind, Network, Plan};
use offpath_wire::NodeId;
use serde::Serialize;

use crate::Site;
use crate::process::Role;

pub(crate) fn check(plan: &Plan, site: Option<&Site>) -> io::Result<()> {
    for node in 0..plan.nodes.len() as NodeId {
        let (role, network) = match node < plan.workers {
            true => (Role::Engine, plan.network.clone()),
            false => (Role::Gateway, plan.network.at_ingress()),
        };
        if site.is_none_or(|site| site.runs(plan, role, node)) {
            let pools: Vec<_> = plan.pools_on(node).map(|(_, tenant)| tenant).collect();
            offpath_fabric::check(&network, &pools, plan.nodes.len(), plan.largest_payload())?;
        }
    }
    if site.is_none_or(|site| !site.is_split() && site.hosted_node().is_some()) {
        plan.network.channel.pair()?;
    }
    Ok(())
}

/// For each optional back end, why it cannot be used here.
#[derive(Serialize)]
pub struct Obstacles {
    sk_msg: Option<String>,
    verbs: Option<String>,
    doca: Option<String>,
}

pub fn probe() -> Obstacles {
    let obstacle = |fabric| {
        let mut network = Network::default();
        network.fabric = fabric;
        offpath_fabric::check(&network, &[], 1, 0).err().map(|error| error.to_string())
    };
    Obstacles {
        sk_msg: ChannelKind::SkMsg.pair().err().map(|error| error.to_string()),
        verbs: obstacle(FabricKind::Verbs),
        doca: obstacle(FabricKind::Doca),
    }
}
