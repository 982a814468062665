//! Connects a link's queue pairs.
//!
//! The greetings are exchanged off the data path. The rest cannot be, since DOCA's objects belong
//! to one thread, so it is done in steps that do not wait for the peer.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use offpath_doca::rdma::{Connection, Listener, Owner, Request};

use super::queues::{Posted, Queues};
use crate::connector::Medium;
use crate::rdma::{Greeting, Invitation, Lane};
use crate::tcp::{SILENCE, Tcp};

/// For each queue pair.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Before dialling again, if the last queue pairs could not be connected.
const PAUSE: Duration = Duration::from_millis(500);

/// What the two ends of a link have agreed.
pub(super) struct Parameters {
    lanes: Vec<Lane>,
    invitation: Invitation,
    /// On the link from a node to itself, it both listens and dials.
    listener: Option<Listener>,
    dials: bool,
    /// Where the peer dials from, if it cannot show tickets.
    caller: Option<IpAddr>,
    socket: Option<OwnedFd>,
}

impl Parameters {
    /// Without tickets, a peer dials its lanes in turn, at a port that only it was told of.
    fn admits(&self, lane: usize, request: &Request) -> bool {
        match self.caller {
            Some(caller) => request.from == Some(caller),
            None => self.invitation.admits(lane, &request.private_data),
        }
    }
}

pub(super) struct Greeter {
    pub greeting: Greeting,
    pub address: IpAddr,
    pub has_failed: Arc<AtomicBool>,
}

impl Greeter {
    fn back_off(&self) {
        if self.has_failed.swap(false, Relaxed) {
            thread::sleep(PAUSE);
        }
    }
}

impl Medium for Greeter {
    type Link = Parameters;

    fn connect(address: &str) -> io::Result<OwnedFd> {
        Tcp::connect(address)
    }

    fn establish(&self, socket: OwnedFd, dials: bool) -> io::Result<Parameters> {
        offpath_os::tcp::watch_over(&socket, SILENCE)?;
        if dials {
            self.back_off();
        }
        let listener = (!dials).then(|| Listener::bind(self.address)).transpose()?;
        let ours = Greeting {
            invitation: listener.as_ref().map(|listener| Invitation::new(listener.address())),
            dials_from: dials.then_some(self.address),
            ..self.greeting.clone()
        };
        let connection = socket.into();
        let theirs = ours.exchange(&connection)?;
        // DOCA sets one MTU for a whole queue, so it cannot meet each peer half way.
        if theirs.mtu != ours.mtu {
            return Err(io::Error::other(format!(
                "its RDMA MTU is {} and ours {}; give every port of a `doca` fabric the same MTU",
                theirs.mtu, ours.mtu
            )));
        }
        let invitation = ours.invitation.or(theirs.invitation);
        Ok(Parameters {
            lanes: ours.lanes(&theirs),
            invitation: invitation.ok_or_else(|| io::Error::other("the peer does not listen"))?,
            listener,
            dials,
            caller: theirs.dials_from,
            socket: Some(connection.into()),
        })
    }

    fn loopback(&self) -> io::Result<Parameters> {
        self.back_off();
        let listener = Listener::bind(self.address)?;
        Ok(Parameters {
            lanes: self.greeting.lanes(&self.greeting),
            invitation: Invitation::new(listener.address()),
            listener: Some(listener),
            dials: true,
            caller: Some(self.address),
            socket: None,
        })
    }
}

/// The connected queue pairs of one link.
pub(super) struct Pairs {
    pub owner: Owner,
    pub lanes: Vec<(Lane, Connection<Posted>)>,
    /// `None` on the link from a node to itself.
    pub socket: Option<OwnedFd>,
    /// On that link, the ends that receive.
    _far_ends: Vec<Connection<Posted>>,
}

pub(super) struct Pairing {
    parameters: Parameters,
    owner: Owner,
    dialled: Vec<Connection<Posted>>,
    accepted: Vec<Connection<Posted>>,
    give_up: Instant,
}

impl Pairing {
    pub fn new(parameters: Parameters, owner: Owner) -> Self {
        let give_up = Instant::now() + TIME_LIMIT;
        Self { parameters, owner, dialled: Vec::new(), accepted: Vec::new(), give_up }
    }

    /// Returns whether every lane is connected.
    pub fn step(&mut self, queues: &mut Queues) -> io::Result<bool> {
        let Self { parameters, owner, dialled, accepted, give_up } = self;
        if Instant::now() > *give_up {
            let cure = "check that the network passes RoCE (UDP port 4791)";
            return Err(io::Error::other(format!("the peer is silent on RDMA CM; {cure}")));
        }
        let to_dial = parameters.lanes.get(dialled.len()).filter(|_| parameters.dials);
        let to_accept = parameters.lanes.get(accepted.len()).zip(parameters.listener.as_ref());
        if let Some(lane) = to_dial
            && dialled.last().map_or(Ok(true), Connection::is_established)?
        {
            dialled.push(queues.of(*lane)?.dial(parameters.invitation.address, *owner)?);
            *give_up = Instant::now() + TIME_LIMIT;
        }
        if let Some((lane, listener)) = to_accept
            && let Some(request) =
                listener.next().filter(|it| parameters.admits(accepted.len(), it))
        {
            accepted.push(queues.of(*lane)?.accept(request, *owner)?);
            *give_up = Instant::now() + TIME_LIMIT;
        }
        if to_dial.is_some() || to_accept.is_some() {
            return Ok(false);
        }
        dialled.iter().chain(&*accepted).try_fold(true, |all, it| Ok(all && it.is_established()?))
    }

    pub fn finish(self) -> Pairs {
        let Self { parameters, owner, dialled, accepted, .. } = self;
        let (near_ends, _far_ends) =
            if parameters.dials { (dialled, accepted) } else { (accepted, dialled) };
        let lanes = parameters.lanes.into_iter().zip(near_ends).collect();
        Pairs { owner, lanes, socket: parameters.socket, _far_ends }
    }
}
