//! Tells whether a socket still exists. The broker cannot keep one, or closing it would send no
//! FIN.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};

/// What `protocol::socket_watch` makes. It becomes readable when the socket's peer hangs up.
pub struct SocketWatch(pub OwnedFd);

impl SocketWatch {
    pub fn exists(&self) -> bool {
        let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()));
        // When in doubt, its memory is not given to another.
        about.map_or(true, |about| about.contains("tfd:"))
    }

    /// While this holds, no other socket can have its addresses.
    pub fn is_open(&self) -> bool {
        let mut events = [MaybeUninit::uninit()];
        let heard = epoll::wait(&self.0, &mut events, Some(&Timespec::default()));
        let is_over = |event: &epoll::Event| { event.flags }.contains(EventFlags::HUP);
        !heard.is_ok_and(|(heard, _)| heard.iter().any(is_over)) && self.exists()
    }
}

impl AsFd for SocketWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_socket_exists_until_its_last_descriptor_closes() {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket_watch =
            SocketWatch(offpath_socket_memory::protocol::socket_watch(socket.as_fd()).unwrap());
        let copy = socket.try_clone().unwrap();
        drop(socket);
        assert!(socket_watch.is_open());
        drop(copy);
        assert!(!socket_watch.exists());
    }
}
