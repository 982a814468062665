//! DPDK's devices as [`Port`]s.
//!
//! ```no_run
//! let (mut port, _) = offpath_dpdk::open("memif:/run/lambdas.sock", None, "10.0.0.2:7000".parse()?)?;
//! port.receive(&mut |frame| println!("{} bytes", frame.len()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Nothing here is linked with DPDK, so a program builds and runs without it until it opens a port.
//! A process starts DPDK once, and uses its ports on the thread that opened them. All of DPDK's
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
use crate::port::DpdkPort;

/// The network's port, and the host's.
pub type Ports = (Box<dyn Port>, Option<Box<dyn Port>>);

/// Whether `port` has the form of a port's name. It needs no DPDK.
pub fn check(port: &str) -> io::Result<()> {
    Device::parse(port).map(drop)
}

/// Opens the port on which to answer as `listen`, and the one that leads to the host.
///
/// Each is `memif:SOCKET`, on which it waits for a peer, `af_packet:INTERFACE` or `mlx5:DEVICE`.
pub fn open(port: &str, host: Option<&str>, listen: SocketAddrV4) -> io::Result<Ports> {
    let devices: Vec<_> =
        [Some(port), host].into_iter().flatten().map(Device::parse).collect::<Result<_, _>>()?;
    if devices.get(1) == devices.first() {
        return Err(io::Error::other(format!(
            "{port} cannot lead to both the network and the host"
        )));
    }
    let eal = Eal::start(&devices)?;
    // Between the network and a host, it must also take the frames that are addressed to others.
    let open = |index: usize| {
        let port =
            DpdkPort::open(&eal, &devices[index], index, Role::Server, host.is_some(), listen)?;
        io::Result::Ok(Box::new(port) as Box<dyn Port>)
    };
    Ok((open(0)?, host.map(|_| open(1)).transpose()?))
}

/// Opens a port as the peer of one that [`open`] gives, and waits until its link is up.
pub fn connect(port: &str, address: SocketAddrV4) -> io::Result<Box<dyn Port>> {
    let device = Device::parse(port)?;
    let eal = Eal::start(std::slice::from_ref(&device))?;
    let mut port = DpdkPort::open(&eal, &device, 0, Role::Client, false, address)?;
    port.await_link().map_err(|error| device.blame(error))?;
    Ok(Box::new(port))
}
