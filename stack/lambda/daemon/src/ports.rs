//! From the `[lambdas]` table to open ports.

use std::net::SocketAddrV4;

use anyhow::{Context, Result, ensure};
use offpath_lambda_rpc::socket;
use offpath_lambda_runtime::{Port, UdpHost, UdpPort};
use offpath_manifest::Lambdas;

use crate::BadInput;

/// The network's and the host's, as `Runtime::new` takes them.
pub type Ports<P = dyn Port> = (Option<Box<P>>, Option<Box<P>>);
pub type Movable = dyn Port + Send;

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

/// Once in a process, on the thread that is to be the first core. Also gives the other cores'.
pub fn open(table: &Lambdas) -> Result<(Ports, Vec<Ports<Movable>>)> {
    check(table)?;
    let cores = table.cores();
    let Some(listen) = table.listen else {
        return Ok(((None, None), (1..cores).map(|_| (None, None)).collect()));
    };
    let ((port, host), others) = match table.device() {
        Some(device) => offpath_dpdk::open(device, table.host_device(), listen, cores)?,
        None => {
            let mut ports = UdpPort::bind_for(cores, listen)?.into_iter();
            let first = Box::new(ports.next().expect("there is a core"));
            ((first as _, None), ports.map(|it| (Box::new(it) as _, None)).collect())
        }
    };
    let server = || table.host_server().map(open_server).transpose();
    let others = others.into_iter().map(|(port, host)| Ok((Some(port), host.or(server()?))));
    Ok(((Some(port), host.or(server()?.map(|it| it as _))), others.collect::<Result<_>>()?))
}

fn open_server(address: SocketAddrV4) -> Result<Box<Movable>> {
    Ok(Box::new(UdpHost::new(address).with_context(|| format!("host {address}"))?))
}
