//! Nodes, and which DPU is whose.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;
use tokio::sync::Notify;

use crate::api::Api;
use crate::mirror::Mirror;
use crate::names::{DPU, DPU_SUFFIX};
use crate::object::Object;
use crate::room::Room;
use crate::split::Offload;

pub type Nodes = BTreeMap<String, Node>;

pub struct Node {
    pub name: String,
    pub labels: Value,
    pub architecture: String,
    pub is_ready: bool,
    pub is_cordoned: bool,
    pub allocatable: Room,
}

impl Node {
    pub fn read(node: &Value) -> Self {
        Self {
            name: node.name().into(),
            labels: node["metadata"]["labels"].clone(),
            architecture: node.label("kubernetes.io/arch").unwrap_or_default().into(),
            is_ready: node.is_ready(),
            is_cordoned: node["spec"]["unschedulable"] == true,
            allocatable: Room::read(&node["status"]["allocatable"]),
        }
    }

    pub async fn mirror(api: &Api, changed: Rc<Notify>) -> Mirror<Self> {
        Mirror::start(api, "nodes?", changed, |node| Some(Self::read(&node))).await
    }

    pub fn is_dpu(&self) -> bool {
        !self.labels[DPU].is_null()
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
