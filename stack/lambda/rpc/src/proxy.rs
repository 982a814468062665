//! Datagrams of many clients to one server, and its answers back to the right one.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use offpath_os::poll::{Events, Interest, Poller, Token};

use crate::{BURST, socket};

/// Each has a socket. A further client takes the place of the one that has been silent longest.
const MAX_CLIENTS: usize = 256;

struct Flow<C> {
    client: C,
    socket: UdpSocket,
    last_sent: u64,
}

/// `C` is whatever names a client.
pub struct Proxy<C> {
    server: SocketAddr,
    flows: Vec<Flow<C>>,
    sent: u64,
    poller: Poller,
    events: Events,
    datagram: Vec<u8>,
}

impl<C: PartialEq> Proxy<C> {
    pub fn new(server: SocketAddr) -> io::Result<Self> {
        let (poller, events) = (Poller::new()?, Events::default());
        let datagram = vec![0; socket::MAX_DATAGRAM];
        Ok(Self { server, flows: Vec::new(), sent: 0, poller, events, datagram })
    }

    pub fn send(&mut self, client: C, datagram: &[u8]) -> io::Result<()> {
        let known = self.flows.iter().position(|flow| flow.client == client);
        let index = known.map_or_else(|| self.open(client), Ok)?;
        self.sent += 1;
        self.flows[index].last_sent = self.sent;
        self.flows[index].socket.send(datagram).map(drop)
    }

    fn open(&mut self, client: C) -> io::Result<usize> {
        let flow = Flow { client, socket: socket::connect(self.server)?, last_sent: 0 };
        let index = match self.flows.len() {
            MAX_CLIENTS => (0..MAX_CLIENTS).min_by_key(|at| self.flows[*at].last_sent).unwrap_or(0),
            free => free,
        };
        self.poller.add(&flow.socket, Token::new(0, index), Interest::Input)?;
        match self.flows.get_mut(index) {
            Some(oldest) => *oldest = flow,
            None => self.flows.push(flow),
        }
        Ok(index)
    }

    /// Hands over up to [`BURST`] answers, and returns how many. It never blocks.
    pub fn receive(&mut self, mut each: impl FnMut(&C, &[u8])) -> usize {
        if self.flows.is_empty()
            || self.poller.wait(&mut self.events, Some(Duration::ZERO)).is_err()
        {
            return 0;
        }
        let mut count = 0;
        while let Some(event) = self.events.pop() {
            let flow = &self.flows[event.token.index as usize];
            while count < BURST
                && let Ok(len) = flow.socket.recv(&mut self.datagram)
            {
                each(&flow.client, &self.datagram[..len]);
                count += 1;
            }
        }
        count
    }
}

/// Readable while answers wait.
impl<C> AsFd for Proxy<C> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
