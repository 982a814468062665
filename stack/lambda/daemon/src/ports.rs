//! From the `[lambdas]` table to open ports.

use std::net::SocketAddrV4;

use anyhow::{Context, Result, ensure};
use offpath_lambda_rpc::socket;
use offpath_lambda_runtime::{Port, UdpHost, UdpPort};
use offpath_manifest::Lambdas;

use crate::BadInput;

/// The network's and the host's, as `Runtime::new` takes them.
pub type Ports = (Option<Box<dyn Port>>, Option<Box<dyn Port>>);

/// Finds what it can without opening anything.
pub fn check(table: &Lambdas) -> Result<()> {
    for device in table.device().into_iter().chain(table.host_device()) {
        offpath_dpdk::check(device).map_err(|error| BadInput(error.to_string()))?;
    }
    if let (None, Some(host), Some(listen)) = (table.device(), table.host_server(), table.listen) {
        let circle = || BadInput(format!("the host {host} is the runtime itself; name another"));
        ensure!(!socket::reaches(host, listen), circle());
    }
    Ok(())
}

/// Once in a process, on the thread that is to serve.
pub fn open(table: &Lambdas) -> Result<Ports> {
    check(table)?;
    let Some(listen) = table.listen else { return Ok((None, None)) };
    let server = table.host_server().map(open_server).transpose()?;
    let (port, host) = match table.device() {
        Some(device) => offpath_dpdk::open(device, table.host_device(), listen)?,
        None => (Box::new(UdpPort::bind(listen)?) as _, None),
    };
    Ok((Some(port), host.or(server)))
}

fn open_server(address: SocketAddrV4) -> Result<Box<dyn Port>> {
    Ok(Box::new(UdpHost::new(address).with_context(|| format!("host {address}"))?))
}
