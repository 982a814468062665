//! Where clients reach the gateway.

use std::fs::File;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;

use anyhow::{Result, bail};
use offpath_manifest::{FStack, Gateway};

use crate::process_table::listen_on_tcp;
use offpath_control::admin::Failure::Refused;

/// The gateway's URL, and the kernel's listener for it. On F-Stack the worker makes its own.
pub(crate) fn open(gateway: &Gateway) -> Result<(String, Option<OwnedFd>)> {
    let scheme = if gateway.tls.is_some() { "https" } else { "http" };
    if let Some(fstack) = &gateway.fstack {
        check_fstack(fstack, &gateway.listen)?;
        return Ok((format!("{scheme}://{}", gateway.listen), None));
    }
    let (address, socket) = listen_on_tcp(&gateway.listen, "choose another with --listen")?;
    Ok((format!("{scheme}://{address}"), Some(socket)))
}

fn check_fstack(FStack { config, .. }: &FStack, listen: &str) -> Result<()> {
    let address = listen.parse::<SocketAddrV4>();
    if !address.is_ok_and(|it| it.port() != 0 && !it.ip().is_loopback()) {
        bail!(Refused(format!(
            "F-Stack cannot be reached at {listen}; listen on the IPv4 `addr` of its port in {}, \
             or on 0.0.0.0, with a port other than 0",
            config.display()
        )));
    }
    if let Err(error) = File::open(config) {
        bail!(Refused(format!(
            "{}: cannot be read: {error}; `gateway.fstack.config` must name F-Stack's config.ini",
            config.display()
        )));
    }
    Ok(offpath_fstack::check()?)
}
