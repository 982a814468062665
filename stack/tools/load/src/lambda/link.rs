//! Datagrams to and from one runtime, on kernel sockets or in frames on a port.
//!
//! Each flow has a UDP port of its own, by which the runtime gives it to a core.

use std::net::{SocketAddrV4, UdpSocket};

use anyhow::{Result, ensure};
use offpath_lambda_rpc::frame::{self, Arp, Frame};
use offpath_lambda_rpc::{BURST, Port, Station, socket};
use offpath_os::clock::{self, MILLISECOND, Nanos};
use offpath_os::poll::{Events, Interest, Poller, Token};

use crate::run::TIME_LIMIT;

const ARP_INTERVAL: Nanos = 20 * MILLISECOND;
/// After this long a poller offers its core to others, such as the server that it waits for.
const SPIN: Nanos = 10_000;

pub enum Link {
    Socket { sockets: Vec<UdpSocket>, poller: Poller, events: Events, datagram: Vec<u8> },
    Port { port: Box<dyn Port>, ours: Station, theirs: Station, heard: Nanos },
}

fn resolve(port: &mut dyn Port, peer: SocketAddrV4) -> Result<[u8; 6]> {
    let question = Arp { is_request: true, from: port.station(), to: peer.into() }.encode();
    let (began, mut due, mut found) = (clock::now(), 0, None);
    loop {
        let now = clock::now();
        ensure!(now - began < clock::nanos(TIME_LIMIT), "nobody answers ARP for {}", peer.ip());
        if now >= due {
            port.send(&[&question]);
            port.flush();
            due = now + ARP_INTERVAL;
        }
        port.receive(&mut |bytes| match frame::parse(bytes) {
            Ok(Frame::Arp(arp)) if arp.from.ip == *peer.ip() => found = Some(arp.from.mac),
            _ => {}
        });
        match found {
            Some(mac) => return Ok(mac),
            None => std::thread::yield_now(),
        }
    }
}

impl Link {
    pub fn socket(peer: SocketAddrV4, flows: usize) -> Result<Self> {
        let (mut sockets, poller) = (Vec::new(), Poller::new()?);
        for flow in 0..flows {
            sockets.push(socket::connect(peer.into())?);
            poller.add(&sockets[flow], Token::new(0, flow), Interest::Input)?;
        }
        let (events, datagram) = (Events::default(), vec![0; socket::MAX_DATAGRAM]);
        Ok(Self::Socket { sockets, poller, events, datagram })
    }

    /// A reflector answers no ARP, and changes no address.
    pub fn port(mut port: Box<dyn Port>, peer: SocketAddrV4, is_reflector: bool) -> Result<Self> {
        let ours = port.station();
        let theirs = if is_reflector {
            ours
        } else {
            Station { mac: resolve(&mut *port, peer)?, ..peer.into() }
        };
        Ok(Self::Port { port, ours, theirs, heard: 0 })
    }

    /// What cannot be sent is lost, as on any network.
    #[inline]
    pub fn send(&mut self, flow: usize, front: &[u8], back: &[u8]) {
        match self {
            Self::Socket { sockets, .. } => _ = socket::send(&sockets[flow], None, [front, back]),
            Self::Port { port, ours, theirs, .. } => {
                let ours = &Station { port: ours.port.wrapping_add(flow as u16), ..*ours };
                port.send(&[&frame::headers(ours, theirs, front.len() + back.len()), front, back]);
            }
        }
    }

    /// Sends what is queued, and gives `each` a burst, with its flows and the time at which it came. If there is
    /// none, it may wait for one, but not past `due`.
    #[inline]
    pub fn exchange(
        &mut self,
        due: Nanos,
        mut each: impl FnMut(usize, &[u8], Nanos),
    ) -> Result<()> {
        match self {
            Self::Socket { sockets, poller, events, datagram } => {
                poller.wait(events, clock::until(due, clock::now()))?;
                while let Some(flow) = events.pop().map(|it| it.token.index as usize) {
                    for _ in 0..BURST {
                        let Ok(len) = sockets[flow].recv(datagram) else { break };
                        each(flow, &datagram[..len], clock::now());
                    }
                }
            }
            Self::Port { port, ours, heard, .. } => {
                port.flush();
                let mut came = None;
                port.receive(&mut |bytes| match frame::parse(bytes) {
                    Ok(Frame::Udp(udp)) if udp.to.ip == ours.ip => {
                        let flow = udp.to.port.wrapping_sub(ours.port).into();
                        each(flow, udp.payload, *came.get_or_insert_with(clock::now));
                    }
                    _ => {}
                });
                match came {
                    Some(now) => *heard = now,
                    None if clock::now() - *heard > SPIN => std::thread::yield_now(),
                    None => {}
                }
            }
        }
        Ok(())
    }
}
