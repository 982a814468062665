//! What is left of Comch in a build without DOCA: the refusal.

use std::io;
use std::os::fd::OwnedFd;

use offpath_doca::{Pci, not_built};
use offpath_os::poll::{Poller, Token};

use super::{Invitation, WHAT};
use crate::{Channel, ChannelKind, Handle};

pub enum Server {}

impl Server {
    pub fn start(_: ChannelKind, _: [Option<Pci>; 2], _: &Poller, _: Token) -> io::Result<Self> {
        Err(not_built(WHAT))
    }

    pub fn offer(&self, _: OwnedFd, _: Token) -> io::Result<(Box<dyn Channel>, Handle)> {
        match *self {}
    }

    pub fn poll(&self) -> io::Result<()> {
        match *self {}
    }

    pub fn arm(&self) -> bool {
        match *self {}
    }
}

pub(crate) fn connect(
    _: ChannelKind,
    _: Invitation,
    _: OwnedFd,
    _: &Poller,
    _: Token,
) -> io::Result<Box<dyn Channel>> {
    Err(not_built(WHAT))
}
