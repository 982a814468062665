//! Where connections wait until they have said hello, so that a silent one stalls nobody.

use std::io;

use offpath_os::poll::{Interest, Poller, Token};
use offpath_os::socket::{Connection, Listener};
use offpath_wire::NodeId;

use crate::ClusterKey;
use crate::attach::{Credential, Hello, refuse};
use crate::hello::Nonce;

const SLOTS: usize = 64;

pub struct Acceptor {
    listener: Listener,
    class: u32,
    key: ClusterKey,
    node: NodeId,
    /// Each newcomer takes the next slot, turning out whoever has sat there in silence.
    slots: [Option<(Connection, Option<Nonce>)>; SLOTS],
    next_slot: usize,
}

impl Acceptor {
    /// Events of `class` must then be passed to [`notify`](Self::notify).
    pub fn new(
        listener: Listener,
        key: &ClusterKey,
        node: NodeId,
        poller: &Poller,
        class: u32,
    ) -> io::Result<Self> {
        poller.add(&listener, Token::new(class, SLOTS), Interest::Input)?;
        let (key, slots) = (key.clone(), [const { None }; SLOTS]);
        Ok(Self { listener, class, key, node, slots, next_slot: 0 })
    }

    /// Returns a connection once it has shown a credential that the key has issued for this node.
    pub fn notify(&mut self, poller: &Poller, token: Token) -> Option<(Connection, Credential)> {
        let mut slot = token.index as usize;
        if slot == SLOTS {
            slot = self.next_slot;
            let connection = self.listener.accept().ok()?;
            let challenge = connection.is_remote().then(offpath_os::random);
            challenge.iter().try_for_each(|nonce| connection.try_send(nonce, &[])).ok()?;
            poller.add(&connection, Token::new(self.class, slot), Interest::InputEdge).ok()?;
            self.slots[slot] = Some((connection, challenge));
            self.next_slot = (slot + 1) % SLOTS;
        }
        let hello = self.slots[slot].as_ref()?.0.try_recv::<Hello>().transpose()?;
        let (connection, challenge) = self.slots[slot].take()?;
        poller.remove(&connection);
        let checked = hello.ok()?.0.check(&connection, challenge, &self.key, self.node);
        let credential = checked.map_err(|reason| refuse(&connection, reason)).ok()?;
        Some((connection, credential))
    }
}
