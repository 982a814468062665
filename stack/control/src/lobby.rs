//! Where connections wait until they have said hello, so that a silent one stalls nobody.

use std::io;

use offpath_os::poll::{Interest, Poller, Token};
use offpath_os::socket::{Connection, Listener};
use offpath_wire::NodeId;

use crate::ClusterKey;
use crate::attach::{Credential, Hello, refuse};
use crate::hello::Nonce;

const SEATS: usize = 64;

pub struct Lobby {
    listener: Listener,
    class: u32,
    key: ClusterKey,
    node: NodeId,
    /// Each newcomer takes the next seat, turning out whoever has sat there in silence.
    seats: [Option<(Connection, Option<Nonce>)>; SEATS],
    next_seat: usize,
}

impl Lobby {
    /// Events of `class` must then be passed to [`notify`](Self::notify).
    pub fn new(
        listener: Listener,
        key: &ClusterKey,
        node: NodeId,
        poller: &Poller,
        class: u32,
    ) -> io::Result<Self> {
        poller.add(&listener, Token::new(class, SEATS), Interest::Input)?;
        let (key, seats) = (key.clone(), [const { None }; SEATS]);
        Ok(Self { listener, class, key, node, seats, next_seat: 0 })
    }

    /// Returns a connection once it has shown a credential that the key has issued for this node.
    pub fn notify(&mut self, poller: &Poller, token: Token) -> Option<(Connection, Credential)> {
        let mut seat = token.index as usize;
        if seat == SEATS {
            seat = self.next_seat;
            let connection = self.listener.accept().ok()?;
            let challenge = connection.is_remote().then(offpath_os::random);
            challenge.iter().try_for_each(|nonce| connection.try_send(nonce, &[])).ok()?;
            poller.add(&connection, Token::new(self.class, seat), Interest::InputEdge).ok()?;
            self.seats[seat] = Some((connection, challenge));
            self.next_seat = (seat + 1) % SEATS;
        }
        let hello = self.seats[seat].as_ref()?.0.try_recv::<Hello>().transpose()?;
        let (connection, challenge) = self.seats[seat].take()?;
        poller.remove(&connection);
        let checked = hello.ok()?.0.check(&connection, challenge, &self.key, self.node);
        let credential = checked.map_err(|reason| refuse(&connection, reason)).ok()?;
        Some((connection, credential))
    }
}
