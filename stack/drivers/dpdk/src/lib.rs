//! DPDK's devices as [`Port`]s.
//!
//! ```no_run
//! let listen = "10.0.0.2:7000".parse()?;
//! let ((mut port, _), _) = offpath_dpdk::open("memif:/run/lambdas.sock", None, listen, 1)?;
//! port.receive(&mut |frame| println!("{} bytes", frame.len()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Nothing here is linked with DPDK, so a program builds and runs without it until it opens a port.
//! A process starts DPDK once, and each core uses queues of its own. All of DPDK's
//! memory is anonymous, so none outlives the process, however that ends.

mod device;
mod eal;
mod port;
#[allow(unsafe_code)]
mod shim;

use std::io;
use std::net::SocketAddrV4;

use offpath_os::ethernet::Port;

use crate::device::{Device, Role};
use crate::eal::Eal;
use crate::port::{DpdkPort, Wanted};

/// The network's port, and the host's.
pub type Ports<P = dyn Port> = (Box<P>, Option<Box<P>>);

/// Those of the thread that opened them, and those of each further core.
pub type Opened = (Ports, Vec<Ports<dyn Port + Send>>);

/// Whether `port` has the form of a port's name. It needs no DPDK.
pub fn check(port: &str) -> io::Result<()> {
    Device::parse(port).map(drop)
}

/// Opens the port on which to answer as `listen`, and the one that leads to the host.
///
/// Each is `memif:SOCKET`, on which it waits for a peer, `af_packet:INTERFACE` or `mlx5:DEVICE`.
/// If the kernel has that address too, it keeps all but the datagrams that the port listens for.
pub fn open(
    port: &str,
    host: Option<&str>,
    listen: SocketAddrV4,
    cores: usize,
) -> io::Result<Opened> {
    let devices: Vec<_> =
        [Some(port), host].into_iter().flatten().map(Device::parse).collect::<Result<_, _>>()?;
    if devices.get(1) == devices.first() {
        return Err(io::Error::other(format!(
            "{port} cannot lead to both the network and the host"
        )));
    }
    assert!(cores == 1 || !devices.iter().any(|it| matches!(it, Device::Memif(_))));
    let eal = Eal::start(&devices, cores)?;
    let wanted =
        Wanted { role: Role::Server, address: listen, cores, is_in_the_middle: host.is_some() };
    let open = |index: usize| DpdkPort::open(&eal, &devices[index], index, wanted);
    let (ports, hosts) = (open(0)?, host.map(|_| open(1)).transpose()?.unwrap_or_default());
    let mut hosts = hosts.into_iter();
    let mut pairs = ports.into_iter().map(|port| (port, hosts.next()));
    let (port, host) = pairs.next().expect("there is a core");
    let first = (port.stay(&eal, &devices[0]), host.map(|it| it.stay(&eal, &devices[1])));
    let others = pairs.map(|(port, host)| (Box::new(port) as _, host.map(|it| Box::new(it) as _)));
    Ok((first, others.collect()))
}

/// Opens a port as the peer of one that [`open`] gives, and waits until its link is up.
pub fn connect(port: &str, address: SocketAddrV4) -> io::Result<Box<dyn Port>> {
    let device = Device::parse(port)?;
    let eal = Eal::start(std::slice::from_ref(&device), 1)?;
    let wanted = Wanted { role: Role::Client, address, cores: 1, is_in_the_middle: false };
    let mut port = DpdkPort::open(&eal, &device, 0, wanted)?.remove(0);
    port.await_link(&eal, &device).map_err(|error| device.blame(error))?;
    Ok(port.stay(&eal, &device))
}
