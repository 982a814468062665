//! Refuses an inventory that no cluster could match. What passes is also safe to put in the
//! arguments of `ssh` and in a machine's configuration files.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;

use super::{DPU_SUFFIX, Dpu, Inventory, Model, Node, NodeRole, Port, dpu_name};
use crate::resolve::within;
use crate::{Bytes, FabricKind, Gateway, Problem};

const MAX_NODES: usize = 256;
/// A host name's label has 63 characters.
const MAX_NAME: usize = 63 - DPU_SUFFIX.len();
const MAX_ADDRESS: usize = 253;
const MAX_INTERFACE: usize = 15;
const MAX_USER: usize = 32;
const HUGE_PAGE: Bytes = Bytes(2 << 20);

/// The keys that lead to a table.
#[derive(Clone, Copy)]
struct Table<'a>(&'a [&'a str]);

impl Table<'_> {
    fn keys<'a>(&'a self, key: &'a str) -> Vec<&'a str> {
        self.0.iter().copied().chain(key.split('.')).collect()
    }

    fn require(self, holds: bool, key: &str, cause: impl Into<String>) -> Result<(), Problem> {
        if holds { Ok(()) } else { Err(Problem::at(&self.keys(key), cause)) }
    }

    fn name(self, key: &str, name: &str) -> Result<(), Problem> {
        let cause = format!("a name is 1 to {MAX_NAME} letters, digits or `-`, like a host name");
        self.require(is_word(name, MAX_NAME, "-") && !name.ends_with('-'), key, cause)
    }

    fn user(self, key: &str, user: &str) -> Result<(), Problem> {
        self.require(is_word(user, MAX_USER, "-_.@"), key, format!("{user:?} is not a user's name"))
    }

    fn interface(self, key: &str, name: Option<&str>) -> Result<(), Problem> {
        let cause = "is not the name of a network interface, as `ip link` shows them";
        self.require(name.is_none_or(|name| is_word(name, MAX_INTERFACE, "-_.")), key, cause)
    }

    fn device(self, key: &str, path: &Path) -> Result<(), Problem> {
        let is_plain = path.to_str().is_some_and(|it| !it.contains(char::is_control));
        self.require(path.is_absolute() && is_plain, key, "must be an absolute path")
    }

    fn public_key(self, key: &str, line: &str) -> Result<(), Problem> {
        let cause =
            "is a private key; keep it out of this file, and give the line in its .pub file";
        // The error quotes the line that it points at, so it points at the table.
        if line.contains("PRIVATE KEY") {
            return Err(Problem::at(self.0, format!("`{key}` {cause}")));
        }
        let mut words = line.split_whitespace();
        let is_kind =
            |it: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|start| it.starts_with(start));
        // Each key's encoding begins with the length of its kind's name, in four bytes.
        let is_key =
            |it: &str| it.starts_with("AAAA") && it.len() >= 68 && is_word(it, 8192, "+/=");
        let is_one = words.next().is_some_and(is_kind) && words.next().is_some_and(is_key);
        let cause = "is not an SSH public key, which is one line such as \"ssh-ed25519 AAAAC3…\"";
        self.require(is_one && !line.contains(char::is_control), key, cause)
    }

    fn login(
        self,
        address: Option<&str>,
        port: Option<u16>,
        user: Option<&str>,
        host_key: Option<&str>,
    ) -> Result<(), Problem> {
        let is_host = |it: &str| it.parse::<IpAddr>().is_ok() || is_word(it, MAX_ADDRESS, "-_.");
        let cause = "must be a host name or an IP address alone; see `ssh_port` and `ssh_user`";
        self.require(address.is_none_or(is_host), "address", cause)?;
        port.map_or(Ok(()), |port| within(&self.keys("ssh_port"), port, 1..=u16::MAX))?;
        user.map_or(Ok(()), |user| self.user("ssh_user", user))?;
        host_key.map_or(Ok(()), |key| self.public_key("host_key", key))
    }

    fn hugepages(self, size: Bytes, memory: Option<Bytes>, tenths: u64) -> Result<(), Problem> {
        let cause = format!("is a size such as \"2 GiB\", not a count; one page is {HUGE_PAGE}");
        self.require(size.0 == 0 || size >= HUGE_PAGE, "hugepages", cause)?;
        let Some(memory) = memory else { return Ok(()) };
        let cause = format!(
            "{size} leaves too little of the machine's {memory}; reserve at most {}% of it",
            10 * tenths
        );
        self.require(
            10 * u128::from(size.0) <= u128::from(memory.0) * u128::from(tenths),
            "hugepages",
            cause,
        )
    }

    fn port(self, key: &str, port: &Port) -> Result<(), Problem> {
        let table = Table(&self.keys(key));
        table.interface("interface", port.interface.as_deref())?;
        let Some(mtu) = port.mtu else { return Ok(()) };
        table.require(port.interface.is_some(), "mtu", "needs `interface` too")?;
        within(&table.keys("mtu"), mtu, 1280..=9978)
    }
}

/// Letters, digits and `others`. It starts with no `-`, so no program takes it for an option.
fn is_word(text: &str, longest: usize, others: &str) -> bool {
    (1..=longest).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it))
}

impl Inventory {
    pub(super) fn check(&self) -> Result<(), Problem> {
        self.check_cluster()?;
        self.ssh.user.iter().try_for_each(|user| Table(&["ssh"]).user("user", user))?;
        for (index, key) in self.ssh.keys.iter().enumerate() {
            Table(&["ssh"]).public_key(&format!("keys.{index}"), key)?;
        }
        let (top, count) = (Table(&[]), self.nodes.len());
        let cause = format!("an inventory has 1 to {MAX_NODES} nodes, and this one has {count}");
        top.require((1..=MAX_NODES).contains(&count), "nodes", cause)?;
        for (name, node) in &self.nodes {
            check_node(name, node)?;
        }
        let has_worker = self.with_role(NodeRole::Worker).next().is_some();
        top.require(has_worker, "nodes", "no node has the role `worker`")?;
        for role in [NodeRole::Ingress, NodeRole::Client, NodeRole::Control] {
            if let [(first, _), (second, _), ..] = self.with_role(role).collect::<Vec<_>>()[..] {
                let role = format!("{role:?}").to_lowercase();
                let cause = format!("only one node can have the role `{role}`, and `{first}` does");
                return Err(Problem::at(&["nodes", second, "roles"], cause));
            }
        }
        self.check_addresses()
    }

    fn check_cluster(&self) -> Result<(), Problem> {
        let (table, cluster) = (Table(&["cluster"]), &self.cluster);
        table.name("name", &cluster.name)?;
        let cause = "`soft` stays on one machine; use `tcp`, `verbs` or `doca`";
        table.require(cluster.fabric != FabricKind::Soft, "fabric", cause)?;
        if let Some(Err(cause)) = cluster.listen.as_deref().map(Gateway::check_listen) {
            return Err(Problem::at(&table.keys("listen"), cause));
        }
        // The service has no privileges, and so no lower port.
        within(&table.keys("port"), cluster.port, 1024..=u16::MAX - 2)?;
        within(&table.keys("metrics_port"), cluster.metrics_port, 1024..=u16::MAX)?;
        let is_apart = !(cluster.port..=cluster.port + 2).contains(&cluster.metrics_port);
        table.require(is_apart, "metrics_port", "`port` and the two after it are taken")
    }

    /// Two machines with one address are most often a table that was copied and not edited.
    fn check_addresses(&self) -> Result<(), Problem> {
        let mut owners = HashMap::new();
        for (name, node) in &self.nodes {
            let login = |address: &str, port: Option<u16>| {
                format!("{} port {}", address.to_lowercase(), port.unwrap_or(22))
            };
            let ip = |port: &Port| port.address.ip.to_string();
            let dpu = node.dpu.as_ref();
            for (key, address) in [
                ("address", Some(login(&node.address, node.ssh_port))),
                ("fabric.address", node.fabric.as_ref().map(ip)),
                ("external.address", node.external.as_ref().map(ip)),
                ("dpu.address", dpu.and_then(|it| Some(login(it.address.as_ref()?, it.ssh_port)))),
                ("dpu.fabric.address", dpu.map(|it| ip(&it.fabric))),
            ] {
                let Some(address) = address else { continue };
                let machine = if key.starts_with("dpu") { dpu_name(name) } else { name.clone() };
                if let Some(first) = owners.insert(address.clone(), machine) {
                    let cause = format!("`{first}` already has {address}");
                    return Err(Problem::at(&Table(&["nodes", name]).keys(key), cause));
                }
            }
        }
        Ok(())
    }
}

fn check_node(name: &str, node: &Node) -> Result<(), Problem> {
    Table(&["nodes"]).name(name, name)?;
    let cause = format!("a name that ends in `{DPU_SUFFIX}` is a DPU's; describe it under `dpu`");
    Table(&["nodes"]).require(!name.ends_with(DPU_SUFFIX), name, cause)?;
    let table = Table(&["nodes", name]);
    let cause = "needs at least one of `worker`, `ingress`, `client` and `control`";
    table.require(!node.roles.is_empty(), "roles", cause)?;
    let Node { address, ssh_port, ssh_user, host_key, fabric, external, dpu, .. } = node;
    table.login(Some(address), *ssh_port, ssh_user.as_deref(), host_key.as_deref())?;
    table.hugepages(node.hugepages, node.memory, 9)?;
    let is_worker = node.roles.contains(&NodeRole::Worker);
    let is_on_fabric = node.roles.contains(&NodeRole::Ingress) || is_worker && dpu.is_none();
    let cause = "a node in this role needs one, as in fabric = { address = \"10.10.0.11/24\" }";
    table.require(fabric.is_some() || !is_on_fabric, "fabric", cause)?;

    let mut interfaces = Vec::from_iter(dpu.iter().filter_map(|it| it.link.interface.as_ref()));
    for (key, port) in [("fabric", fabric), ("external", external)] {
        let Some(port) = port else { continue };
        table.port(key, port)?;
        let is_free = port.interface.as_ref().is_none_or(|it| !interfaces.contains(&it));
        table.require(is_free, &format!("{key}.interface"), "is this node's on another network")?;
        interfaces.extend(&port.interface);
    }
    let Some(dpu) = dpu else { return Ok(()) };
    table.require(is_worker, "dpu", "only a node with the role `worker` has one")?;
    check_dpu(Table(&table.keys("dpu")), dpu)
}

fn check_dpu(table: Table, dpu: &Dpu) -> Result<(), Problem> {
    let Dpu { address, ssh_port, ssh_user, host_key, link, windows, .. } = dpu;
    table.login(address.as_deref(), *ssh_port, ssh_user.as_deref(), host_key.as_deref())?;
    table.hugepages(dpu.hugepages, dpu.memory, 5)?;
    table.port("fabric", &dpu.fabric)?;
    table.interface("link.interface", link.interface.as_deref())?;
    table.require(link.host.ip != link.dpu.ip, "link.dpu", "is the host's address too")?;
    dpu.rshim.as_deref().map_or(Ok(()), |path| table.device("rshim", path))?;
    let cause = "a BlueField cannot map its host's memory; it reaches pools with the `doca` fabric";
    table.require(windows.is_empty() || dpu.model == Model::Virtual, "windows", cause)?;
    for (index, window) in windows.iter().enumerate() {
        let key = format!("windows.{index}");
        table.device(&key, window)?;
        table.require(!windows[..index].contains(window), &key, "is listed twice")?;
    }
    Ok(())
}
