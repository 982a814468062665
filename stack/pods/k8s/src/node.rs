//! Nodes, and which DPU is whose.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1;
use kube::ResourceExt;
use kube::runtime::reflector::Store;

use crate::names::{DPU, DPU_SUFFIX};
use crate::resources::Resources;
use crate::split::Offload;

pub type Nodes = BTreeMap<String, Node>;

pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub architecture: String,
    pub is_ready: bool,
    pub is_cordoned: bool,
    pub allocatable: Resources,
}

impl Node {
    pub fn read(node: &v1::Node) -> Self {
        let mut conditions = node.status.iter().flat_map(|it| &it.conditions).flatten();
        let allocatable = |name| Some(&*node.status.as_ref()?.allocatable.as_ref()?.get(name)?.0);
        Self {
            name: node.name_any(),
            labels: node.labels().clone(),
            architecture: node.labels().get("kubernetes.io/arch").cloned().unwrap_or_default(),
            is_ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
            is_cordoned: node.spec.as_ref().is_some_and(|it| it.unschedulable == Some(true)),
            allocatable: Resources::read(allocatable),
        }
    }

    pub fn all(store: &Store<v1::Node>) -> Nodes {
        store.state().iter().map(|it| (it.name_any(), Self::read(it))).collect()
    }

    pub fn is_dpu(&self) -> bool {
        self.labels.contains_key(DPU)
    }
}

/// As in an inventory, the DPU of `NAME` is `NAME-dpu`.
pub fn dpu_name(host: &str) -> String {
    format!("{host}{DPU_SUFFIX}")
}

pub fn dpu_of<'a>(nodes: &'a Nodes, host: &str) -> Option<&'a Node> {
    nodes.get(&dpu_name(host)).filter(|node| node.is_dpu())
}

/// The DPU of `host`, or why that cannot run `offload` however much room it has.
pub fn working_dpu<'a>(
    nodes: &'a Nodes,
    host: &str,
    offload: &Offload,
) -> Result<&'a Node, String> {
    let dpu = dpu_of(nodes, host).ok_or_else(|| format!("{host} has no DPU"))?;
    let Node { name, architecture, .. } = dpu;
    if !dpu.is_ready {
        Err(format!("{name} is down"))
    } else if offload.architectures.as_ref().is_some_and(|all| !all.contains(architecture)) {
        Err(format!("{name} needs images for {architecture}"))
    } else {
        Ok(dpu)
    }
}
