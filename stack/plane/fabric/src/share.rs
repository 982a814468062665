//! How the fabrics of an engine with several cores divide its links.

use std::io;
use std::sync::{Arc, OnceLock, Weak};

use offpath_os::socket::Connection;
use offpath_wire::NodeId;

/// Which of the `count` fabrics of `node` has the link to `peer`. The link to itself is dealt last.
pub fn fabric_for(peer: NodeId, node: NodeId, nodes: usize, count: usize) -> usize {
    (usize::from(peer) + nodes - usize::from(node) - 1) % nodes % count
}

/// The side of a fabric that a dialling peer is passed to.
pub(crate) trait Admit: Send + Sync {
    fn admit(&self, socket: &Connection, peer: NodeId) -> io::Result<()>;
}

/// One fabric's part of the links, by default all. Only the first has the node's listener.
#[derive(Clone)]
pub struct Share {
    index: usize,
    fabrics: Arc<[OnceLock<Weak<dyn Admit>>]>,
}

impl Default for Share {
    fn default() -> Self {
        Self::among(1).next().expect("there is one")
    }
}

impl Share {
    pub(crate) fn among(count: usize) -> impl Iterator<Item = Self> {
        let fabrics = Arc::from_iter((0..count).map(|_| OnceLock::new()));
        (0..count).map(move |index| Self { index, fabrics: fabrics.clone() })
    }

    pub(crate) fn has(&self, peer: NodeId, node: NodeId, nodes: usize) -> bool {
        fabric_for(peer, node, nodes, self.fabrics.len()) == self.index
    }

    pub(crate) fn enrol(&self, fabric: Weak<dyn Admit>) {
        let _ = self.fabrics[self.index].set(fabric);
    }

    /// The fabric for `peer`, once that has started.
    pub(crate) fn owner(&self, peer: NodeId, node: NodeId, nodes: usize) -> Option<Arc<dyn Admit>> {
        self.fabrics[fabric_for(peer, node, nodes, self.fabrics.len())].get()?.upgrade()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_peers_share_a_fabric_while_another_has_none() {
        for node in 0..4 {
            let peers = (0..4).filter(|peer| *peer != node);
            let mut fabrics = Vec::from_iter(peers.map(|peer| fabric_for(peer, node, 4, 3)));
            fabrics.sort_unstable();
            assert_eq!(fabrics, [0, 1, 2]);
        }
    }
}
