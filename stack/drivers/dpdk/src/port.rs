//! One device, with one queue each way.

use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;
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
    eal: Rc<Eal>,
    station: Station,
    is_memif: bool,
    trusts_checksums: bool,
}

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

impl DpdkPort {
    pub fn open(
        eal: &Rc<Eal>,
        device: &Device,
        index: usize,
        role: Role,
        is_promiscuous: bool,
        address: SocketAddrV4,
    ) -> io::Result<Self> {
        let is_memif = matches!(device, Device::Memif(_));
        let open = || {
            device.prepare(role, TIME_LIMIT)?;
            if is_memif {
                eal.shim.hold_interrupts()?;
            }
            eal.shim.open(&device.arguments(index, role), is_promiscuous)
        };
        let (queues, mac) = open().map_err(|error| device.blame(error))?;
        Ok(Self {
            queues,
            eal: eal.clone(),
            station: Station { mac, ip: *address.ip(), port: address.port() },
            is_memif,
            // Memory corrupts nothing, and the kernel gives a packet socket unfinished checksums.
            trusts_checksums: !matches!(device, Device::Mlx5(_)),
        })
    }

    pub fn await_link(&mut self) -> io::Result<()> {
        let is_up = || {
            self.eal.shim.serve_interrupts();
            self.queues.is_up()
        };
        let cure = if self.is_memif { "a memif takes one peer at a time" } else { "bring it up" };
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
            if self.is_memif {
                self.eal.serve_interrupts(|| self.queues.is_up());
            }
        }
        count
    }

    fn send(&mut self, parts: &[&[u8]]) -> bool {
        self.queues.append(parts)
    }

    fn flush(&mut self) {
        self.queues.flush();
    }

    fn trusts_checksums(&self) -> bool {
        self.trusts_checksums
    }
}
