//! The connection between the two daemons. The host's dials, the DPU's answers, and each proves the
//! cluster key before it is told anything.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use offpath_control::ClusterKey;
use offpath_control::peer::{authenticate, redial};
use offpath_os::socket::{Connection, Listener};
use rustix::net::sockopt::{self, Timeout};
use serde::{Deserialize, Serialize};

use crate::accept_loop;
use crate::daemon::Event;
use crate::values::{Pair, Port, Side};
use crate::wiring::{Proposal, Underlay};

const VERSION: u32 = 3;
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Keeps a message well below the most that a connection carries.
pub const PORTS_PER_MESSAGE: usize = 1024;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub realm: Option<String>,
    pub proposal: Proposal,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The sender has a half of this pair.
    Offer(Pair, Offer),
    /// It has none any more.
    Withdraw(Pair),
    /// It has offered all that it had when the link came up.
    Complete,
    /// Its half is wired, and holds these ports.
    Ports(Pair, Holdings),
    /// A socket of the sender's waits for a port whose home is the receiver.
    Claim {
        pair: Pair,
        socket: u64,
        port: Port,
    },
    Verdict {
        socket: u64,
        is_granted: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Holdings {
    /// The receiver's half that this is meant for, by the tunnel that it proposed.
    pub to: u32,
    pub ports: Vec<Port>,
    /// The list goes on in the next message.
    pub has_more: bool,
    /// The sender already steers by the receiver's ports.
    pub has_heard: bool,
}

pub struct Link {
    connection: Connection,
    pub underlay: Underlay,
}

impl Link {
    fn establish(connection: Connection, side: Side, key: &ClusterKey) -> Result<Self> {
        offpath_os::tcp::watch_over(&connection, TIME_LIMIT)?;
        let [ours, theirs] = [side, side.other()].map(|it| format!("netns {it}"));
        authenticate(&connection, key, VERSION, [&ours, &theirs], TIME_LIMIT)?;
        sockopt::set_socket_timeout(&connection, Timeout::Recv, None)?;
        Ok(Self { underlay: underlay(&connection, side)?, connection })
    }

    /// A link that cannot take a message is closed, and then reported as down.
    pub fn send(&self, message: &Message) {
        if self.connection.send(message, &[]).is_err() {
            self.close();
        }
    }

    pub fn close(&self) {
        let _ = rustix::net::shutdown(&self.connection, rustix::net::Shutdown::Both);
    }

    /// Passes on all that arrives, until the link breaks.
    fn relay(self, events: &Sender<Event>) {
        let link = Arc::new(self);
        let _ = events.send(Event::LinkUp(link.clone()));
        while let Ok((message, _)) = link.connection.recv() {
            let _ = events.send(Event::Heard(link.clone(), message));
        }
        link.close();
        let _ = events.send(Event::LinkDown(link));
    }
}

/// The tunnels run between the addresses that the connection has.
fn underlay(connection: &Connection, side: Side) -> Result<Underlay> {
    let local = SocketAddr::try_from(rustix::net::getsockname(connection)?)?;
    let remote = SocketAddr::try_from(rustix::net::getpeername(connection)?.context("no peer")?)?;
    let port = if side == Side::Dpu { local.port() } else { remote.port() };
    let (local, remote) = (local.ip().to_canonical(), remote.ip().to_canonical());
    ensure!(
        local != remote && !remote.is_loopback(),
        "it is in this network namespace; give each daemon one of its own"
    );
    let probe = UdpSocket::bind((local, 0))?;
    probe.connect((remote, port))?;
    let mtu = if remote.is_ipv4() { sockopt::ip_mtu(&probe)? } else { sockopt::ipv6_mtu(&probe)? };
    Ok(Underlay { local, remote, port, mtu })
}

fn dial(address: SocketAddr, key: &ClusterKey, events: &Sender<Event>) {
    redial(&format!("the DPU's daemon at {address}"), || {
        let link = Link::establish(Connection::connect(&address.to_string())?, Side::Host, key);
        link.map_err(io::Error::other)?.relay(events);
        Ok(ControlFlow::Continue(()))
    });
}

/// Keeps a link up from now on, on threads of its own.
pub fn start(
    side: Side,
    address: SocketAddr,
    key: ClusterKey,
    events: Sender<Event>,
) -> Result<()> {
    if side == Side::Host {
        thread::spawn(move || dial(address, &key, &events));
        return Ok(());
    }
    let listener = Listener::bind(&address.to_string()).with_context(|| {
        format!("cannot listen at {address}; give --link an address of this DPU and a free port")
    })?;
    accept_loop::start(listener, move |connection| {
        // The dialler reports failures; here they may be any stranger's.
        if let Ok(link) = Link::establish(connection, Side::Dpu, &key) {
            link.relay(&events);
        }
    });
    Ok(())
}
