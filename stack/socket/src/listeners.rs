//! The ports at which a program with the library listens. They are only a hint to clients.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use crate::witness::Witness;

#[derive(Default)]
pub struct Listeners(HashMap<u16, Vec<Witness>>);

impl Listeners {
    pub fn add(&mut self, socket: OwnedFd) {
        let address = rustix::net::getsockname(&socket).ok().map(SocketAddr::try_from);
        if let (Some(Ok(address)), Ok(witness)) = (address, Witness::of(socket)) {
            self.0.entry(address.port()).or_default().push(witness);
        }
    }

    pub fn has(&self, port: u16) -> bool {
        self.0.get(&port).is_some_and(|listeners| listeners.iter().rev().any(Witness::is_open))
    }

    pub fn sweep(&mut self) {
        self.0.retain(|_, listeners| {
            listeners.retain(Witness::is_open);
            !listeners.is_empty()
        });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_port_is_known_until_its_listener_closes() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, mut listeners) = (listener.local_addr().unwrap().port(), Listeners::default());
        listeners.add(listener.try_clone().unwrap().into());
        listeners.sweep();
        assert!(listeners.has(port) && !listeners.has(port - 1));
        drop(listener);
        assert!(!listeners.has(port));
        listeners.sweep();
        assert!(listeners.is_empty());
    }
}
