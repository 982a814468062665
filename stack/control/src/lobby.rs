//! Where connections wait until they have said hello, so that a silent one stalls nobody.

use std::io;

use offpath_os::poll::{Interest, Poller, Token};
use offpath_os::socket::{Connection, Listener};
use offpath_wire::VERSION;

use crate::attach::{Credential, Hello, refuse};

const SEATS: usize = 64;

pub struct Lobby {
    listener: Listener,
    class: u32,
    /// Each newcomer takes the next seat, turning out whoever has sat there in silence.
    seats: [Option<Connection>; SEATS],
    next_seat: usize,
}

impl Lobby {
    /// Events of `class` must then be passed to [`notify`](Self::notify).
    pub fn new(listener: Listener, poller: &Poller, class: u32) -> io::Result<Self> {
        poller.add(&listener, Token::new(class, SEATS), Interest::Input)?;
        Ok(Self { listener, class, seats: [const { None }; SEATS], next_seat: 0 })
    }

    /// Returns a connection once it has said hello. Its credential is not yet checked.
    pub fn notify(&mut self, poller: &Poller, token: Token) -> Option<(Connection, Credential)> {
        let mut seat = token.index as usize;
        if seat == SEATS {
            seat = self.next_seat;
            let connection = self.listener.accept().ok()?;
            poller.add(&connection, Token::new(self.class, seat), Interest::InputEdge).ok()?;
            self.seats[seat] = Some(connection);
            self.next_seat = (seat + 1) % SEATS;
        }
        let hello = self.seats[seat].as_ref()?.try_recv::<Hello>().transpose()?;
        let connection = self.seats[seat].take()?;
        poller.remove(&connection);
        match hello.ok()?.0 {
            Hello { version: VERSION, credential } => Some((connection, credential)),
            Hello { version, .. } => {
                let reason = format!("built for wire version {version}, not {VERSION}; rebuild it");
                refuse(&connection, reason);
                None
            }
        }
    }
}
