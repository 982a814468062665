//! Who may use a broker, and which connection a socket belongs to.

use std::net::IpAddr;

use offpath_os::socket::Connection;
use offpath_socket_memory::Role;
use offpath_socket_memory::protocol::{Application, Request, VERSION};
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

    /// `None` unless the peer could be a program of this pod's.
    pub fn name(&self, end: &Application, partner: Option<IpAddr>) -> Option<Name> {
        let [own, peer] = [end.own, end.peer].map(|it| (it.ip().to_canonical(), it.port()));
        let is_near = peer.0.is_loopback() || peer.0 == own.0 || Some(peer.0) == partner;
        let is_one_space = self.options.joined || self.options.pairing.is_some();
        let namespace = end.namespace.filter(|_| !is_one_space);
        let (client, server) = if end.role == Role::Client { (own, peer) } else { (peer, own) };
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
    use super::*;

    fn name(
        words: &str,
        role: Role,
        ends: [&str; 2],
        namespace: u64,
        partner: Option<&str>,
    ) -> Option<Name> {
        let ([own, peer], namespace) = (ends.map(|it| it.parse().unwrap()), Some(namespace));
        let end = Application { role, own, peer, namespace, cookie: 0, fd: 3 };
        Admission::new(&Options::from_words(words))
            .name(&end, partner.map(|it| it.parse().unwrap()))
    }

    #[test]
    fn both_ends_of_a_connection_give_it_one_name_and_no_other_has_it() {
        let (client, server) =
            (["127.0.0.1:5", "127.0.0.1:80"], ["[::ffff:127.0.0.1]:80", "127.0.0.1:5"]);
        let ours = name("", Role::Client, client, 1, None);
        assert_eq!(ours.map(|it| it.port()), Some(80));
        assert!(ours == name("", Role::Server, server, 1, None));
        assert!(ours != name("", Role::Client, ["127.0.0.1:6", client[1]], 1, None));
        assert!(ours != name("", Role::Server, server, 2, None));
        assert!(
            name("--joined", Role::Client, client, 1, None)
                == name("--joined", Role::Server, server, 2, None)
        );
    }

    #[test]
    fn only_a_connection_to_this_machine_or_its_partner_has_a_name() {
        let far = ["192.0.2.2:5", "192.0.2.1:80"];
        assert!(name("", Role::Client, far, 1, Some("192.0.2.1")).is_some());
        assert!(name("", Role::Client, far, 1, None).is_none());
    }

    #[test]
    fn the_allowed_ports_are_the_server_s() {
        let name = Name::from_client_port(8000);
        let allows = |words| Admission::new(&Options::from_words(words)).allows(&name);
        assert_eq!(["", "--allow=22,79-80", "--allow=8000"].map(allows), [true, true, false]);
    }
}
