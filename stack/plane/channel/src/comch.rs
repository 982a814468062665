//! Channels over DOCA Comch, between the functions on a host and the engine on its BlueField.
//!
//! A function shows its ticket over TCP, as it would for the `tcp` channel. The engine answers with
//! an [`Invitation`], whose cookie tells it which Comch client is that function. The connection
//! then stays silent, and its end is the channel's.

use std::io;
use std::os::fd::OwnedFd;

use offpath_doca::choice::Job;
use offpath_doca::comch::{self, Mode, Peer};
use offpath_doca::{Pci, Progress};
use offpath_os::poll::{Event, Interest, Poller, Token, Watched};
use offpath_wire::{ComchInvitation as Invitation, Descriptor};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::{Broken, Channel, ChannelKind, Handle};

/// Enough polls to empty a server's receive queue.
const LAST_POLLS: usize = 64;

fn server_name(server: u32) -> String {
    format!("offpath-engine-{server}")
}

fn mode_of(kind: ChannelKind) -> Mode {
    if kind == ChannelKind::ComchPoll { Mode::Poll } else { Mode::Event }
}

/// Fails, with cause and cure, if the DPU's or the host's `device` could not carry such channels.
pub fn check(kind: ChannelKind, device: Option<Pci>, is_dpu: bool) -> io::Result<()> {
    let job = if is_dpu { Job::ComchServer } else { Job::ComchClient };
    let outcome = mode_of(kind).open_device(device.into(), job).map(drop);
    outcome.map_err(|error| io::Error::other(format!("a Comch channel needs DOCA, but {error}")))
}

/// Has the poller wake for `progress`, unless the mode is never to sleep.
fn watch(
    mode: Mode,
    progress: &Progress,
    poller: &Poller,
    token: Token,
) -> io::Result<Option<Watched<Progress>>> {
    let watch = || poller.watch(progress.clone(), token, Interest::Input);
    (mode == Mode::Event).then(watch).transpose()
}

/// The engine's side of all its channels, which receive only when this is polled.
pub struct Server {
    server: comch::Server,
    bell: Option<Watched<Progress>>,
    kind: ChannelKind,
    host: Option<Pci>,
    poller: Poller,
}

impl Server {
    /// Events for `token` only end a sleep, and need no handling.
    pub fn start(
        kind: ChannelKind,
        [dpu, host]: [Option<Pci>; 2],
        poller: &Poller,
        token: Token,
    ) -> io::Result<Self> {
        let name = server_name(std::process::id());
        let server = comch::Server::start(&name, mode_of(kind), dpu.into(), host.into())?;
        let bell = watch(mode_of(kind), server.progress(), poller, token)?;
        Ok(Self { server, bell, kind, host, poller: poller.clone() })
    }

    /// A channel to the function at the other end of `setup_socket`, and the handle to send it
    /// there.
    pub fn offer(
        &self,
        setup_socket: OwnedFd,
        token: Token,
    ) -> io::Result<(Box<dyn Channel>, Handle)> {
        let (cookie, peer) = self.server.expect()?;
        let setup_socket = Some(self.poller.watch(setup_socket, token, Interest::InputEdge)?);
        let comch = Some(Invitation { server: std::process::id(), cookie, device: self.host });
        let channel = ComchChannel { peer, setup_socket, side: Side::Engine };
        Ok((Box::new(channel), Handle { kind: self.kind, is_first: false, comch }))
    }

    /// An error is final.
    pub fn poll(&self) -> io::Result<()> {
        self.server.poll()
    }

    /// Prepares to sleep, before the channels do. Returns false if there is work to do first.
    pub fn arm(&self) -> bool {
        self.bell.as_ref().is_some_and(|progress| progress.arm())
    }
}

/// Blocks until the engine's server has taken the connection.
pub(crate) fn connect(
    kind: ChannelKind,
    Invitation { server, cookie, device }: Invitation,
    setup_socket: OwnedFd,
    poller: &Poller,
    token: Token,
) -> io::Result<Box<dyn Channel>> {
    let peer = Peer::connect(&server_name(server), mode_of(kind), device.into(), cookie)?;
    let side = Side::Function { bell: watch(mode_of(kind), peer.progress(), poller, token)? };
    let setup_socket = Some(poller.watch(setup_socket, token, Interest::InputEdge)?);
    Ok(Box::new(ComchChannel { peer, setup_socket, side }))
}

enum Side {
    Engine,
    Function { bell: Option<Watched<Progress>> },
}

struct ComchChannel {
    /// Drops first: a function that leaves sends its last descriptors before it hangs up.
    peer: Peer,
    /// `None` once the other side has hung up.
    setup_socket: Option<Watched<OwnedFd>>,
    side: Side,
}

impl ComchChannel {
    fn has_input(&self) -> bool {
        self.peer.available() >= Descriptor::SIZE
    }

    fn has_ended(&self) -> bool {
        self.setup_socket.is_none() || self.peer.is_closed()
    }
}

impl Channel for ComchChannel {
    fn send(&mut self, descriptor: Descriptor) {
        self.peer.write(&descriptor.to_bytes());
    }

    fn flush(&mut self) {
        self.peer.flush();
    }

    fn recv(&mut self) -> Result<Option<Descriptor>, Broken> {
        if matches!(self.side, Side::Function { .. }) && !self.has_input() {
            self.peer.progress().poll();
        }
        if !self.has_input() && self.has_ended() {
            // What was sent before the end has arrived, but may not have been polled.
            let _ = (0..LAST_POLLS).all(|_| self.peer.progress().poll());
        }
        match self.peer.read() {
            Some(bytes) => Ok(Some(Descriptor::from_bytes(bytes)?)),
            None if self.has_ended() => Err(Broken::Closed),
            None => Ok(None),
        }
    }

    fn backlog(&self) -> usize {
        self.peer.backlog().div_ceil(Descriptor::SIZE)
    }

    fn arm(&mut self) -> bool {
        let may_sleep = match &self.side {
            Side::Engine => true,
            Side::Function { bell } => bell.as_ref().is_some_and(|progress| progress.arm()),
        };
        may_sleep && !self.has_input() && !self.has_ended() && !self.peer.is_due()
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, event: Event) {
        // The event may be stale, so ask the socket itself.
        let is_cut = |socket: &mut Watched<OwnedFd>| {
            !matches!(recv(&**socket, &mut [0u8], RecvFlags::DONTWAIT), Err(Errno::AGAIN))
        };
        self.setup_socket.take_if(|socket| event.hung_up && is_cut(socket));
    }
}
