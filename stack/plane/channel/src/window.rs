//! Flow control for the channels on TCP sockets.
//!
//! The engine knows a function that has stopped reading by its backlog. TCP would first take
//! megabytes, which is a descriptor for every buffer of a pool, and SK_MSG has no limit at all.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use offpath_os::poll::Event;
use offpath_wire::{Descriptor, Kind};

use crate::socket::SocketChannel;
use crate::{Broken, Channel};

/// The most descriptors that may be unread, as in a ring.
const WINDOW: usize = 256;
/// How many of them one `Credit` makes room for.
const CREDIT: usize = WINDOW / 2;

pub(crate) struct WindowedChannel {
    socket: SocketChannel,
    /// The map that an SK_MSG socket needs to stay open.
    _map: Option<OwnedFd>,
    backlog: VecDeque<Descriptor>,
    /// Sent, and not yet known to be read.
    unread: usize,
    /// Read since we last said so.
    uncredited: usize,
}

impl WindowedChannel {
    pub fn new(socket: SocketChannel, map: Option<OwnedFd>) -> Self {
        Self { socket, _map: map, backlog: VecDeque::new(), unread: 0, uncredited: 0 }
    }
}

impl Channel for WindowedChannel {
    fn send(&mut self, descriptor: Descriptor) {
        if self.backlog.is_empty() && self.unread < WINDOW {
            self.unread += 1;
            self.socket.send(descriptor);
        } else {
            self.backlog.push_back(descriptor);
        }
    }

    fn flush(&mut self) {
        while let Some(descriptor) = self.backlog.pop_front_if(|_| self.unread < WINDOW) {
            self.unread += 1;
            self.socket.send(descriptor);
        }
        self.socket.flush();
    }

    fn recv(&mut self) -> Result<Option<Descriptor>, Broken> {
        while let Some(descriptor) = self.socket.recv()? {
            // A credit that was not due goes to the caller, like any other forbidden descriptor.
            if descriptor.kind == Kind::Credit && self.unread >= CREDIT {
                self.unread -= CREDIT;
                continue;
            }
            self.uncredited = (self.uncredited + 1) % CREDIT;
            if self.uncredited == 0 {
                self.socket.send(Descriptor::new(Kind::Credit));
            }
            return Ok(Some(descriptor));
        }
        Ok(None)
    }

    fn backlog(&self) -> usize {
        self.backlog.len() + self.socket.backlog()
    }

    fn arm(&mut self) -> bool {
        self.socket.arm() && (self.backlog.is_empty() || self.unread == WINDOW)
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, event: Event) {
        self.socket.notify(event);
    }
}
