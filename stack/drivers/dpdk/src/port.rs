//! One core's queues of a device.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddrV4, UdpSocket};
use std::rc::Rc;
use std::time::{Duration, Instant};

use offpath_os::ethernet::Port;
use offpath_os::ethernet::Station;

use crate::device::{Device, Role};
use crate::eal::Eal;
use crate::shim::Queues;

/// How long a client waits for its server, and then for the link.
const TIME_LIMIT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_micros(500);

pub struct DpdkPort {
    queues: Queues,
    station: Station,
    is_nic: bool,
    /// Where the kernel has the address too: sockets that keep it from using the lambdas' UDP
    /// ports, and from answering that nobody does. The first queue holds them for all.
    held: Option<BTreeMap<u16, UdpSocket>>,
}

/// A memif, whose peer comes and goes by interrupts.
struct Memif(DpdkPort, Rc<Eal>);

pub fn await_that(
    time_limit: Duration,
    mut is_so: impl FnMut() -> bool,
    otherwise: &str,
) -> io::Result<()> {
    let began = Instant::now();
    while !is_so() {
        if began.elapsed() > time_limit {
            return Err(io::Error::new(ErrorKind::TimedOut, otherwise));
        }
        std::thread::sleep(RETRY);
    }
    Ok(())
}

/// How a device is to be opened.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub role: Role,
    pub address: SocketAddrV4,
    pub cores: usize,
    /// Between the network and a host, it must also take the frames that are addressed to others.
    pub is_in_the_middle: bool,
}

impl DpdkPort {
    /// One for each core. `index` tells a process's devices apart.
    pub fn open(eal: &Eal, device: &Device, index: usize, wanted: Wanted) -> io::Result<Vec<Self>> {
        let Wanted { role, address, cores, is_in_the_middle } = wanted;
        let (is_memif, is_nic) =
            (matches!(device, Device::Memif(_)), matches!(device, Device::Mlx5(_)));
        let open = || {
            device.prepare(role, TIME_LIMIT)?;
            if is_memif {
                eal.shim.hold_interrupts()?;
            }
            let may_share = role == Role::Server
                && !is_memif
                && !is_in_the_middle
                && !address.ip().is_unspecified();
            let is_shared = may_share && UdpSocket::bind((*address.ip(), 0)).is_ok();
            let name = device.arguments(index, role, cores);
            let (queues, mac) =
                eal.shim.open(&name, cores as u16, is_in_the_middle, is_shared && is_nic)?;
            let station = Station { mac, ip: *address.ip(), port: address.port() };
            let mut ports = Vec::from_iter(queues.into_iter().map(|queues| Self {
                queues,
                station,
                is_nic,
                held: None,
            }));
            ports[0].held = is_shared.then(BTreeMap::new);
            ports[0].listen(&[]).map(|()| ports)
        };
        open().map_err(|error| device.blame(error))
    }

    /// For the thread that has started DPDK.
    pub fn stay(self, eal: &Rc<Eal>, device: &Device) -> Box<dyn Port> {
        match device {
            Device::Memif(_) => Box::new(Memif(self, eal.clone())),
            _ => Box::new(self),
        }
    }

    pub fn await_link(&mut self, eal: &Eal, device: &Device) -> io::Result<()> {
        let is_up = || {
            eal.shim.serve_interrupts();
            self.queues.is_up()
        };
        let is_memif = matches!(device, Device::Memif(_));
        let cure = if is_memif { "a memif takes one peer at a time" } else { "bring it up" };
        await_that(TIME_LIMIT, is_up, &format!("its link stays down; {cure}"))?;
        // A memif's server has no buffer to send in until its client has tried to receive.
        self.queues.receive(&mut |_| ());
        Ok(())
    }
}

impl Port for DpdkPort {
    fn station(&self) -> Station {
        self.station
    }

    fn receive(&mut self, each: &mut dyn FnMut(&[u8])) -> usize {
        let count = self.queues.receive(each);
        if count == 0 {
            // What a full ring has refused goes out even if nothing else is sent.
            self.queues.flush();
        }
        count
    }

    fn send(&mut self, parts: &[&[u8]]) -> bool {
        self.queues.append(parts)
    }

    fn flush(&mut self) {
        self.queues.flush();
    }

    /// Memory corrupts nothing, and the kernel gives a packet socket unfinished checksums.
    fn trusts_checksums(&self) -> bool {
        !self.is_nic
    }

    fn listen(&mut self, udp_ports: &[u16]) -> io::Result<()> {
        let Self { queues, station, is_nic, held: Some(held) } = self else { return Ok(()) };
        let (before, wanted) =
            (Vec::from_iter(held.keys().copied()), [udp_ports, &[station.port]].concat());
        let added = wanted.iter().filter(|it| !before.contains(it)).try_for_each(|&port| {
            let address = SocketAddrV4::new(station.ip, port);
            let blame = |error: io::Error| {
                io::Error::new(error.kind(), format!("cannot listen on UDP {address}: {error}"))
            };
            held.insert(port, UdpSocket::bind(address).map_err(blame)?);
            if *is_nic { queues.steer(address) } else { Ok(()) }
        });
        let kept = if added.is_ok() { wanted } else { before };
        held.extract_if(.., |port, _| !kept.contains(port))
            .for_each(|(port, _)| queues.unsteer(port));
        added
    }
}

impl Port for Memif {
    fn station(&self) -> Station {
        self.0.station
    }

    fn receive(&mut self, each: &mut dyn FnMut(&[u8])) -> usize {
        let count = self.0.receive(each);
        if count == 0 {
            self.1.serve_interrupts(|| self.0.queues.is_up());
        }
        count
    }

    fn send(&mut self, parts: &[&[u8]]) -> bool {
        self.0.send(parts)
    }

    fn flush(&mut self) {
        self.0.flush();
    }

    fn trusts_checksums(&self) -> bool {
        true
    }
}
