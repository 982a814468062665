//! `supervised`: the runtime as `offpath up` starts it, with its control socket on standard input.

mod event_loop;
mod fabric_calls;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use event_loop::Load;
use offpath_control::control_socket::ControlSocket;
use offpath_lambda_sandbox::Sandbox;
use signal_hook::consts::SIGTERM;

use crate::load;

fn with_causes(error: anyhow::Error) -> io::Error {
    io::Error::other(format!("{error:#}"))
}

pub fn run() -> Result<()> {
    offpath_os::hide_memory()?;
    // It ends by itself, so that DPDK gives back what it holds.
    let (stop, raise) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(SIGTERM, raise)?;
    let (control_socket, boot) =
        ControlSocket::open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let sandbox = Sandbox::new()?;
    let load: Load = Arc::new(move |plan, programs, running| {
        let sets = load::sets(plan, &sandbox, running, |file| {
            programs.get(file).cloned().context("the supervisor has not built it")
        });
        sets.map_err(with_causes)
    });
    Ok(event_loop::run(control_socket, boot, stop, load)?)
}
