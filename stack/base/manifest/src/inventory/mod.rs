//! The inventory of a cluster: what it may say, and the defaults. `docs/inventory.md` explains each
//! key.

mod check;
mod placement;
mod subnet;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

pub use placement::{PlacedGateway, PlacedNode, Placement};
use serde::{Deserialize, Serialize};
pub use subnet::SubnetAddress;
use toml::de::DeValue;

use crate::case_blind::names;
use crate::document::part;
use crate::{Bytes, Diagnostic, Document, FabricKind};

const KIND: &str = "inventory";
/// What follows a node's name in that of its DPU.
const DPU_SUFFIX: &str = "-dpu";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Inventory {
    pub version: u32,
    pub cluster: Cluster,
    pub ssh: Ssh,
    #[serde(deserialize_with = "names")]
    pub nodes: BTreeMap<String, Node>,
}

impl Default for Inventory {
    fn default() -> Self {
        let (cluster, ssh, nodes) = Default::default();
        Self { version: Self::VERSION, cluster, ssh, nodes }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Cluster {
    #[serde(deserialize_with = "names")]
    pub name: String,
    pub fabric: FabricKind,
    pub engines: Engines,
    pub app: Option<PathBuf>,
    pub listen: Option<String>,
    /// The fabric's. An agent has the next, and an engine on a DPU the one after that.
    pub port: u16,
    pub metrics_port: u16,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            name: "offpath".into(),
            fabric: FabricKind::Tcp,
            engines: Engines::Auto,
            app: None,
            listen: None,
            port: 7400,
            metrics_port: 7409,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engines {
    /// On each DPU that can reach its host's pools with the app's fabric.
    Auto,
    Host,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Ssh {
    pub user: Option<String>,
    pub keys: Vec<String>,
    pub identity: Option<PathBuf>,
    pub config: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeRole {
    Worker,
    Ingress,
    Client,
    Control,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Node {
    #[serde(default = "only_worker")]
    pub roles: Vec<NodeRole>,
    pub address: String,
    /// `None` leaves it to `ssh` and its configuration, as with the user.
    pub ssh_port: Option<u16>,
    pub ssh_user: Option<String>,
    pub host_key: Option<String>,
    pub memory: Option<Bytes>,
    #[serde(default = "no_bytes")]
    pub hugepages: Bytes,
    pub fabric: Option<Port>,
    pub external: Option<Port>,
    pub dpu: Option<Dpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Port {
    pub address: SubnetAddress,
    pub interface: Option<String>,
    pub mtu: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    #[serde(alias = "bluefield-2", alias = "bf2")]
    Bluefield2,
    #[serde(alias = "bluefield-3", alias = "bf3")]
    Bluefield3,
    Virtual,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Dpu {
    pub model: Model,
    /// `None` means through its host.
    pub address: Option<String>,
    /// `None` leaves it to `ssh` and its configuration, as with the user.
    pub ssh_port: Option<u16>,
    pub ssh_user: Option<String>,
    pub host_key: Option<String>,
    pub memory: Option<Bytes>,
    #[serde(default = "no_bytes")]
    pub hugepages: Bytes,
    pub fabric: Port,
    pub rshim: Option<PathBuf>,
    #[serde(default)]
    pub link: Link,
    #[serde(default)]
    pub windows: Vec<PathBuf>,
}

/// Between a host and its DPU, for management alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Link {
    pub interface: Option<String>,
    pub host: SubnetAddress,
    pub dpu: SubnetAddress,
}

impl Default for Link {
    /// The addresses that NVIDIA's own images use on tmfifo.
    fn default() -> Self {
        let end =
            |last| SubnetAddress { ip: Ipv4Addr::new(192, 168, 100, last).into(), prefix: 30 };
        Self { interface: None, host: end(1), dpu: end(2) }
    }
}

fn only_worker() -> Vec<NodeRole> {
    vec![NodeRole::Worker]
}

fn no_bytes() -> Bytes {
    Bytes(0)
}

impl Inventory {
    pub const VERSION: u32 = 1;

    /// Whether `file` is meant as an inventory rather than as a manifest, valid or not.
    pub fn is_one(file: &Path) -> bool {
        // A pipe can be read only once, and it is then taken for a manifest.
        let document = file.is_file().then(|| Document::read(file, KIND).ok()).flatten();
        document.as_ref().and_then(|it| it.root().ok()).is_some_and(|root| {
            let get = |key: &str| part(&root, key).map(|it| it.get_ref());
            get("functions").is_none()
                && (get("cluster").or(get("ssh")).is_some()
                    || matches!(get("nodes"), Some(DeValue::Table(_))))
        })
    }

    /// Reads and checks an inventory, and fills in its defaults.
    pub fn load(file: &Path) -> Result<Self, Diagnostic> {
        let document = Document::read(file, KIND)?;
        if part(&document.root()?, "functions").is_some() {
            return Err(Diagnostic::of_file(file, "is an app's manifest, not an inventory"));
        }
        document.check_version(Self::VERSION)?;
        let mut inventory: Self = document.deserialize()?;
        inventory.fill_defaults(&document.folder()?);
        inventory.check().map_err(|problem| document.locate(&problem))?;
        Ok(inventory)
    }

    fn fill_defaults(&mut self, folder: &Path) {
        let Self { cluster, ssh, nodes, .. } = self;
        for path in [&mut cluster.app, &mut ssh.identity, &mut ssh.config].into_iter().flatten() {
            *path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => folder.join(&path).components().collect(),
            };
        }
        ssh.keys.iter_mut().for_each(trim);
        for node in nodes.values_mut() {
            node.roles.sort();
            node.roles.dedup();
            trim(&mut node.address);
            node.host_key.iter_mut().for_each(trim);
            node.ssh_user = node.ssh_user.take().or(ssh.user.clone());
            let Some(dpu) = &mut node.dpu else { continue };
            dpu.address.iter_mut().chain(&mut dpu.host_key).for_each(trim);
            dpu.ssh_user = dpu.ssh_user.take().or(ssh.user.clone());
            if dpu.model != Model::Virtual {
                dpu.memory.get_or_insert(Bytes(16 << 30));
                dpu.rshim.get_or_insert_with(|| "/dev/rshim0".into());
                dpu.link.interface.get_or_insert_with(|| "tmfifo_net0".into());
            }
        }
    }

    pub fn with_role(&self, role: NodeRole) -> impl Iterator<Item = (&String, &Node)> {
        self.nodes.iter().filter(move |(_, node)| node.roles.contains(&role))
    }

    /// The names of the nodes and of their DPUs.
    pub fn machines(&self) -> impl Iterator<Item = String> {
        self.nodes.iter().flat_map(|(name, node)| {
            [name.clone()].into_iter().chain(node.dpu.as_ref().map(|_| dpu_name(name)))
        })
    }

    /// Takes the place of a machine's `address`, which may be an alias or lie outside a NAT.
    pub fn set_address(&mut self, machine: &str, ip: IpAddr) {
        for (name, node) in &mut self.nodes {
            if name == machine {
                node.address = ip.to_string();
            }
            let dpu = node.dpu.as_mut().filter(|_| dpu_name(name) == machine);
            dpu.and_then(|it| it.address.as_mut()).into_iter().for_each(|it| *it = ip.to_string());
        }
    }

    /// Where `machine` serves `/metrics`: where the control node looks, if there is one.
    pub fn metrics_address(&self, machine: &str) -> String {
        let of_dpu = |(name, node): (&String, &Node)| {
            let dpu = node.dpu.as_ref().filter(|_| dpu_name(name) == machine)?;
            Some(dpu.address.clone().unwrap_or_else(|| dpu.fabric.address.ip.to_string()))
        };
        let own = self.nodes.get(machine).map(|node| node.address.clone());
        let own = own.or_else(|| self.nodes.iter().find_map(of_dpu));
        let scraped = own.filter(|_| self.with_role(NodeRole::Control).next().is_some());
        host_and_port(scraped.as_deref().unwrap_or("127.0.0.1"), self.cluster.metrics_port)
    }
}

fn host_and_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn dpu_name(node: &str) -> String {
    format!("{node}{DPU_SUFFIX}")
}

fn trim(text: &mut String) {
    *text = text.trim().into();
}
