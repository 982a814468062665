//! Who may use a broker, and which connection a socket belongs to.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use offpath_os::socket::Connection;
use offpath_socket_memory::Role;
use offpath_socket_memory::protocol::{Request, VERSION};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{getpeername, getsockname, ipproto, sockopt};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::options::Options;

/// What both ends of a connection call it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name {
    namespace: Option<u64>,
    client: (IpAddr, u16),
    server: (IpAddr, u16),
}

impl Name {
    pub fn port(&self) -> u16 {
        self.server.1
    }
}

pub struct Admission<'a> {
    options: &'a Options,
    pub token: String,
}

impl<'a> Admission<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, token: hex::encode(offpath_os::random::<16>()) }
    }

    /// Whoever is admitted can map all of the pod's memory.
    pub fn check(&self, caller: &Connection, request: &Request) -> Result<(), &'static str> {
        if request.version != VERSION {
            return Err("it is of another version; restart it");
        }
        let token = request.token.as_deref().unwrap_or_default();
        let is_admitted = self.options.open
            || token.as_bytes().ct_eq(self.token.as_bytes()).into()
            || caller.peer_user().is_ok_and(|user| [0, geteuid().as_raw()].contains(&user));
        is_admitted.then_some(()).ok_or("it is another user's, and was not started with --open")
    }

    /// `None` unless it is a live TCP connection whose peer could be a program of this pod's.
    /// `dialled` stands in for the peer's address during the handshake.
    pub fn name(
        &self,
        socket: &OwnedFd,
        role: Role,
        dialled: Option<SocketAddr>,
        partner: Option<IpAddr>,
    ) -> Option<Name> {
        let mut hang_up = [PollFd::new(socket, PollFlags::empty())];
        if sockopt::socket_protocol(socket) != Ok(Some(ipproto::TCP))
            || poll(&mut hang_up, Some(&Timespec::default())) != Ok(0)
        {
            return None;
        }
        let peer = getpeername(socket).ok().flatten().and_then(|peer| peer.try_into().ok());
        let [own, peer] = [getsockname(socket).ok()?.try_into().ok()?, peer.or(dialled)?]
            .map(|address: SocketAddr| (address.ip().to_canonical(), address.port()));
        let is_near = peer.0.is_loopback() || peer.0 == own.0 || Some(peer.0) == partner;
        let is_one_space = self.options.joined || self.options.pairing.is_some();
        let namespace = if is_one_space { None } else { offpath_os::tcp::namespace(socket) };
        let (client, server) = if role == Role::Client { (own, peer) } else { (peer, own) };
        is_near.then_some(Name { namespace, client, server })
    }

    pub fn allows(&self, name: &Name) -> bool {
        let allowed = &self.options.allow;
        allowed.is_empty() || allowed.iter().any(|ports| ports.contains(&name.port()))
    }
}

#[cfg(test)]
impl Name {
    pub fn from_client_port(port: u16) -> Self {
        let here = IpAddr::from([127, 0, 0, 1]);
        Self { namespace: None, client: (here, port), server: (here, 80) }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use super::*;

    #[test]
    fn both_ends_of_a_connection_give_it_one_name_and_no_other_has_it() {
        let options = Options::from_words("");
        let admission = Admission::new(&options);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let [first, second] = [(); 2].map(|()| {
            let client = TcpStream::connect(address).unwrap();
            let ends = [(client, Role::Client), (listener.accept().unwrap().0, Role::Server)];
            ends.map(|(end, role)| (OwnedFd::from(end), role))
        });
        let name = |(end, role): &(OwnedFd, Role)| admission.name(end, *role, None, None).unwrap();
        assert!(name(&first[0]) == name(&first[1]));
        assert!(name(&first[0]) != name(&second[0]));
        assert_eq!(name(&first[1]).port(), address.port());
    }

    #[test]
    fn only_tcp_to_this_machine_or_its_partner_has_a_name() {
        let options = Options::from_words("");
        let admission = Admission::new(&options);
        let is_named = |socket: &OwnedFd, dialled: SocketAddr, partner| {
            admission.name(socket, Role::Client, Some(dialled), partner).is_some()
        };
        // A listener has no peer, so it is judged by the address that it is said to have dialled.
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap().into();
        let [near, far]: [SocketAddr; 2] =
            [([127, 0, 0, 1], 80).into(), ([192, 0, 2, 1], 80).into()];
        assert!(is_named(&tcp, near, None) && is_named(&tcp, far, Some(far.ip())));
        assert!(!is_named(&tcp, far, None));
        assert!(!is_named(&UdpSocket::bind("127.0.0.1:0").unwrap().into(), near, None));
    }

    #[test]
    fn the_allowed_ports_are_the_server_s() {
        let name = Name::from_client_port(8000);
        let allows = |words| Admission::new(&Options::from_words(words)).allows(&name);
        assert_eq!(["", "--allow=22,79-80", "--allow=8000"].map(allows), [true, true, false]);
    }
}
