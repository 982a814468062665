//! The same types in a build without F-Stack, where no value of them can exist.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;

use offpath_os::poll::{Event, Token};
use rustix::io::Errno;

pub enum Stack {}

impl Stack {
    pub fn start(_config: &Path) -> io::Result<Self> {
        Err(crate::check().expect_err("F-Stack is not linked"))
    }

    pub fn listen(&self, _address: SocketAddrV4, _token: Token) -> io::Result<Listener> {
        match *self {}
    }

    pub fn run(self, _pass: impl FnMut() -> io::Result<()>) -> io::Error {
        match self {}
    }
}

pub enum Listener {}

impl Listener {
    pub fn accept(&self, _token: Token) -> Result<Socket, Errno> {
        match *self {}
    }

    pub fn poll(&mut self, _events: &mut Vec<Event>) {
        match *self {}
    }
}

pub enum Socket {}

impl Socket {
    pub fn peer(&self) -> Ipv4Addr {
        match *self {}
    }

    pub fn recv(&self, _buffer: &mut [u8]) -> Result<usize, Errno> {
        match *self {}
    }

    pub fn send(&self, _parts: [&[u8]; 2]) -> Result<usize, Errno> {
        match *self {}
    }

    pub fn finish_sending(&self) {
        match *self {}
    }
}
