//! The link between the brokers of a host and its DPU. The host's dials and the DPU's answers, on
//! a thread of their own, for as long as they live.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use offpath_control::ClusterKey;
use offpath_control::peer::{authenticate, redial};
use offpath_os::poll::{Alarm, Interest, Poller, Token};
use offpath_os::socket::Connection;
use offpath_socket_memory::protocol::VERSION;
use offpath_socket_memory::{Layout, Lease, Role};
use serde::{Deserialize, Serialize};

use crate::BadInput;
use crate::admission::Name;
use crate::options::{Pairing, Side};
use crate::rdma::Rdma;

/// Giving up on the link resets connections, so it takes a while.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The host's first. In the same memory, `landmark` is current.
    Window {
        region: u64,
        layout: Layout,
        landmark: Lease,
    },
    /// The DPU asks for a slot.
    Enter {
        ticket: usize,
        name: Name,
        role: Role,
    },
    Entered {
        ticket: usize,
        lease: Option<Lease>,
    },
    /// The host asks whether an end on the DPU is still open.
    Probe {
        ticket: usize,
        lease: Lease,
        role: Role,
    },
    Probed {
        ticket: usize,
        is_open: bool,
    },
    /// An end on the DPU is gone.
    Leave {
        lease: Lease,
        role: Role,
    },
    /// For the receiver's end of this slot.
    Ring(u32),
}

pub struct Partner {
    poller: Poller,
    token: Token,
    arrivals: Receiver<(Connection, Option<Rdma>)>,
    /// Tells the thread that its last connection is over.
    again: Sender<()>,
    _alarm: Arc<Alarm>,
    link: Option<(Connection, IpAddr)>,
}

#[expect(clippy::large_enum_variant, reason = "each is taken apart as soon as it is made")]
pub enum News {
    Up(Option<Rdma>),
    Heard(Message),
    Down,
}

impl Partner {
    /// Call [`news`](Self::news) at each event with `token`, until it gives none. `memory` is the
    /// host's, with its size.
    pub fn start(
        pairing: &Pairing,
        memory: Option<(OwnedFd, usize)>,
        poller: &Poller,
        token: Token,
    ) -> Result<Self> {
        let (key, link) = (ClusterKey::read(&pairing.key_file).map_err(BadInput)?, pairing.link);
        let listener = (pairing.side == Side::Dpu).then(|| TcpListener::bind(link)).transpose();
        let listener = listener.with_context(|| format!("cannot listen at {link}"))?;
        let alarm = Arc::new(Alarm::new(poller, token)?);
        let ((arrive, arrivals), (again, is_over)) = (mpsc::channel(), mpsc::channel());
        let (waker, has_rdma) = (alarm.clone(), pairing.rdma.is_some());
        let reach = move || -> io::Result<_> {
            let (connection, names) = match &listener {
                Some(it) => (OwnedFd::from(it.accept()?.0).into(), ["socket dpu", "socket host"]),
                None => (Connection::connect(&link.to_string())?, ["socket host", "socket dpu"]),
            };
            offpath_os::tcp::watch_over(&connection, SILENCE)?;
            authenticate(&connection, &key, VERSION, names, SILENCE)?;
            connection.send(&has_rdma, &[])?;
            if connection.recv::<bool>()?.0 != has_rdma {
                return Err(io::Error::other("give both brokers --rdma, or both --window"));
            }
            let own = memory.as_ref().map(|(it, size)| it.try_clone().map(|it| (it, *size)));
            let own = own.transpose()?;
            let rdma = has_rdma.then(|| Rdma::connect(&connection, own)).transpose()?;
            Ok((connection, rdma))
        };
        thread::spawn(move || {
            redial(&format!("the other broker, at {link}"), || {
                let _ = arrive.send(reach()?);
                waker.ring();
                Ok(is_over.recv().map_or(ControlFlow::Break(()), ControlFlow::Continue))
            });
        });
        Ok(Self { poller: poller.clone(), token, arrivals, again, _alarm: alarm, link: None })
    }

    /// Its address, while it is connected.
    pub fn address(&self) -> Option<IpAddr> {
        self.link.as_ref().map(|(_, address)| *address)
    }

    /// A link that cannot take a message is closed, and then reported as down.
    pub fn send(&self, message: &Message) {
        if self.link.as_ref().is_some_and(|(link, _)| link.send(message, &[]).is_err()) {
            self.close();
        }
    }

    pub fn close(&self) {
        if let Some((link, _)) = &self.link {
            let _ = rustix::net::shutdown(link, rustix::net::Shutdown::Both);
        }
    }

    pub fn news(&mut self) -> Option<News> {
        if let Some((link, _)) = &self.link {
            if let Ok(heard) = link.try_recv() {
                return heard.map(|(message, _)| News::Heard(message));
            }
        } else {
            let (link, rdma) = self.arrivals.try_recv().ok()?;
            let address = rustix::net::getpeername(&link).ok().flatten();
            if let Some(address) = address.and_then(|it| SocketAddr::try_from(it).ok())
                && self.poller.add(&link, self.token, Interest::Input).is_ok()
            {
                self.link = Some((link, address.ip().to_canonical()));
                return Some(News::Up(rdma));
            }
        }
        self.link = None;
        let _ = self.again.send(());
        Some(News::Down)
    }
}
