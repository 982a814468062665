//! A UDP relay with [`Faults`] in both directions.

use std::io;
use std::net::{SocketAddr, SocketAddrV4, UdpSocket};
use std::time::Duration;

use offpath_os::clock;
use offpath_os::poll::{Events, Interest, Poller, Token};

use crate::frame::{self, Frame};
use crate::{BURST, Faults, Proxy, Rates, Station, socket};

pub struct Relay {
    front: UdpSocket,
    back: Proxy<SocketAddrV4>,
    inward: Faults,
    outward: Faults,
    poller: Poller,
    events: Events,
    datagram: Vec<u8>,
}

/// A datagram goes through the faults as a frame, so that it keeps its client's address.
fn wrap(client: SocketAddrV4, datagram: &[u8]) -> Vec<u8> {
    let client = Station::from(client);
    [&frame::headers(&client, &client, datagram.len()), datagram].concat()
}

fn unwrap(frame: &[u8], deliver: impl FnOnce(SocketAddrV4, &[u8]) -> io::Result<()>) {
    if let Ok(Frame::Udp(udp)) = frame::parse(frame) {
        // What cannot be sent is one more loss.
        let _ = deliver(udp.from.address(), udp.payload);
    }
}

impl Relay {
    pub fn new(listen: SocketAddrV4, to: SocketAddr, seed: u64, rates: Rates) -> io::Result<Self> {
        let (front, back, poller) = (socket::bind(listen.into())?, Proxy::new(to)?, Poller::new()?);
        poller.add(&front, Token::new(0, 0), Interest::Input)?;
        poller.add(&back, Token::new(0, 1), Interest::Input)?;
        let (inward, outward) = (Faults::new(seed, rates), Faults::new(!seed, rates));
        let (events, datagram) = (Events::default(), vec![0; socket::MAX_DATAGRAM]);
        Ok(Self { front, back, inward, outward, poller, events, datagram })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.front.local_addr()
    }

    /// Waits for up to `time_limit`, and then moves what there is.
    pub fn turn(&mut self, time_limit: Duration) -> io::Result<()> {
        let due = self.inward.next_due().min(self.outward.next_due());
        let timeout =
            clock::until(due, clock::now()).map_or(time_limit, |left| left.min(time_limit));
        self.poller.wait(&mut self.events, Some(timeout))?;
        let now = clock::now();

        let mut inward =
            |frame: &[u8]| unwrap(frame, |client, bytes| self.back.send(client, bytes));
        self.inward.release(now, &mut inward);
        for _ in 0..BURST {
            let Ok((len, SocketAddr::V4(client))) = self.front.recv_from(&mut self.datagram) else {
                break;
            };
            self.inward.pass(&wrap(client, &self.datagram[..len]), now, &mut inward);
        }

        let send = |client: SocketAddrV4, bytes: &[u8]| self.front.send_to(bytes, client).map(drop);
        let outward = |frame: &[u8]| unwrap(frame, send);
        self.outward.release(now, outward);
        self.back.receive(|client, bytes| self.outward.pass(&wrap(*client, bytes), now, outward));
        Ok(())
    }
}
