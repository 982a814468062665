//! The channel made of a stream socket alone.

use std::os::fd::OwnedFd;

use offpath_os::poll::{Event, Watched};
use offpath_wire::Descriptor;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::{Broken, Channel};

const READ_SIZE: usize = 256 * Descriptor::SIZE;

pub(crate) struct SocketChannel {
    socket: Watched<OwnedFd>,
    output: Vec<u8>,
    input: Vec<u8>,
    consumed: usize,
    readable: bool,
    hung_up: bool,
}

impl SocketChannel {
    pub fn new(socket: Watched<OwnedFd>) -> Self {
        let input = Vec::with_capacity(READ_SIZE);
        Self { socket, output: Vec::new(), input, consumed: 0, readable: true, hung_up: false }
    }

    fn next(&self) -> Option<[u8; Descriptor::SIZE]> {
        self.input[self.consumed..].first_chunk().copied()
    }

    fn fill(&mut self) -> Result<(), Broken> {
        self.input.drain(..std::mem::take(&mut self.consumed));
        match recv(&*self.socket, spare_capacity(&mut self.input), RecvFlags::DONTWAIT) {
            // A short read emptied the socket, but the end of the stream brings no further edge.
            Ok((1.., _)) => self.readable = self.hung_up || self.input.len() >= READ_SIZE,
            Err(Errno::AGAIN) => self.readable = false,
            Err(Errno::INTR) => {}
            Ok(_) | Err(_) => return Err(Broken::Closed),
        }
        Ok(())
    }
}

impl Channel for SocketChannel {
    fn send(&mut self, descriptor: Descriptor) {
        self.output.extend(descriptor.to_bytes());
    }

    fn flush(&mut self) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        if !self.output.is_empty()
            && let Ok(sent) = send(&*self.socket, &self.output, flags)
        {
            self.output.drain(..sent);
        }
    }

    fn recv(&mut self) -> Result<Option<Descriptor>, Broken> {
        if self.readable && self.next().is_none() {
            self.fill()?;
        }
        let Some(bytes) = self.next() else { return Ok(None) };
        self.consumed += Descriptor::SIZE;
        Ok(Some(Descriptor::from_bytes(bytes)?))
    }

    fn backlog(&self) -> usize {
        self.output.len().div_ceil(Descriptor::SIZE)
    }

    fn arm(&mut self) -> bool {
        !self.readable && self.next().is_none()
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, event: Event) {
        self.readable |= event.readable;
        self.hung_up |= event.hung_up;
    }
}
