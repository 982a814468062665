//! The HTTP gateway: ends TCP at the edge and sends only the request onward (NADINO §3.6).
//!
//! On a node of its own it is a fabric endpoint with pools of its own. Placed on a worker node, it
//! attaches there like a function, as the per-node gateways of earlier systems do.
#![forbid(unsafe_code)]

mod client;
mod clients;
mod colocated;
mod edge;
mod effort;
mod gate;
mod guard;
mod handover;
mod limit;
mod routes;
mod shares;
mod socket;
mod spelling;
mod tls;
mod traces;
mod traffic;
mod upstream;
mod worker;

use std::io;

use offpath_control::control_socket::{Boot, ControlSocket, InheritedFd};
use offpath_fstack::Stack;
use offpath_manifest::{Manifest, Plan};
use offpath_os::poll::Poller;
use socket::Listener;
use upstream::Upstream;
use worker::Worker;

/// Classes of poller tokens.
const CONTROL_SOCKET: u32 = 0;
const LISTENER: u32 = 1;
const CLIENT: u32 = 2;
const UPSTREAM: u32 = 3;
const INBOX: u32 = 4;

/// Runs one worker until the supervisor goes away.
pub fn run(control_socket: ControlSocket, boot: Boot<Manifest>) -> io::Result<()> {
    let plan = boot.manifest.plan().map_err(io::Error::other)?;
    let poller = Poller::new()?;
    // First, since it takes longer than peers wait for a greeting.
    let stack = plan.gateway.fstack.as_ref().map(|it| Stack::start(&it.config)).transpose()?;
    if boot.node < plan.workers {
        let upstream = colocated::Colocated::attach(&plan, &boot, &poller)?;
        serve(plan, &boot, stack, upstream, control_socket, poller)
    } else {
        let upstream = edge::Edge::connect(&plan, &boot, poller.clone())?;
        serve(plan, &boot, stack, upstream, control_socket, poller)
    }
}

fn serve(
    plan: Plan,
    boot: &Boot<Manifest>,
    stack: Option<Stack>,
    upstream: impl Upstream,
    mut control_socket: ControlSocket,
    poller: Poller,
) -> io::Result<()> {
    let listener = match &stack {
        Some(stack) => {
            let address = plan.gateway.listen.parse().map_err(io::Error::other)?;
            Listener::FStack(stack.listen(address, Listener::TOKEN)?)
        }
        None => Listener::Kernel(control_socket.take(InheritedFd::Listener)?),
    };
    let upstream = gate::Gated::new(upstream, &plan);
    let mut worker = Worker::new(plan, boot, listener, upstream, control_socket, poller)?;
    if let Some(stack) = stack {
        return Err(stack.run(|| worker.step(false)));
    }
    loop {
        worker.step(true)?;
    }
}
