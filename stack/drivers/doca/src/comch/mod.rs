//! Byte streams over Comch, between clients on a host and the one server on its DPU.
//!
//! Any process on the host can connect, so the server first [`expect`](Server::expect)s a client,
//! and gets a cookie to pass to it by other means. The client's first message is that cookie.

mod hub;
mod line;
mod polled;

use std::io;
use std::rc::Rc;
use std::time::Duration;

use self::hub::Hub;
use self::line::Line;
use self::polled::Polled;
use crate::choice::{Job, Wanted};
use crate::{Device, Progress};

/// How long a client waits for the server, and the server for a cookie.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// How long a client that is leaving waits for its last messages to go.
const FAREWELL: Duration = Duration::from_millis(500);

pub type Cookie = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The connection's own messages, for which a process can sleep.
    Event,
    /// A producer and a consumer on each side, which are polled.
    Poll,
}

impl Mode {
    /// For a server's or a client's `job`.
    pub fn open_device(self, wanted: Wanted, job: Job) -> io::Result<Device> {
        match self {
            Self::Event => Device::open(wanted, &[job]),
            Self::Poll => Device::open(wanted, &[job, Job::ComchPolled]),
        }
    }
}

pub struct Server(Rc<Hub>);

impl Server {
    /// Listens on the DPU's `device` for clients on the `host`'s.
    pub fn start(name: &str, mode: Mode, device: Wanted, host: Wanted) -> io::Result<Self> {
        let device = mode.open_device(device, Job::ComchServer)?;
        Ok(Self(Rc::new(Hub::serve(&device, host, name, mode)?)))
    }

    /// The stream to whichever client shows the cookie first. It can be written to meanwhile.
    pub fn expect(&self) -> io::Result<(Cookie, Peer)> {
        let (cookie, line) = (offpath_os::random(), Rc::new(Line::new()?));
        self.0.expect(cookie, &line);
        Ok((cookie, Peer { polled: None, line, hub: self.0.clone() }))
    }

    /// Fills the input of every peer, and clears away those that have gone. An error is final.
    pub fn poll(&self) -> io::Result<()> {
        self.0.progress().poll();
        self.0.tidy();
        if self.0.has_ended() {
            return Err(io::Error::other("the Comch server has stopped after an error"));
        }
        Ok(())
    }

    pub fn progress(&self) -> &Progress {
        self.0.progress()
    }
}

/// One end of a stream.
pub struct Peer {
    polled: Option<Polled>,
    line: Rc<Line>,
    hub: Rc<Hub>,
}

impl Peer {
    /// Connects from the host, and blocks until the cookie is on its way.
    pub fn connect(name: &str, mode: Mode, device: Wanted, cookie: Cookie) -> io::Result<Self> {
        let (device, line) = (mode.open_device(device, Job::ComchClient)?, Rc::new(Line::new()?));
        let hub = Rc::new(Hub::dial(&device, name, mode, &line)?);
        let mut peer = Self { polled: None, line, hub };
        let is_settled = || peer.hub.send(&peer.line, &cookie) || peer.is_closed();
        if !peer.progress().poll_until(TIME_LIMIT, is_settled) || peer.is_closed() {
            return Err(io::Error::other("Comch would not take a first message"));
        }
        peer.flush();
        Ok(peer)
    }

    /// A client must poll this for input to appear. A server's peers share the server's.
    pub fn progress(&self) -> &Progress {
        self.hub.progress()
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.line.stream.borrow_mut().write(bytes);
    }

    pub fn read<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.line.stream.borrow_mut().read()
    }

    /// How many bytes can be read.
    pub fn available(&self) -> usize {
        self.line.stream.borrow().available()
    }

    /// How many bytes have been written and not sent.
    pub fn backlog(&self) -> usize {
        self.line.stream.borrow().backlog()
    }

    /// Whether the stream has ended. There may still be input.
    pub fn is_closed(&self) -> bool {
        self.line.is_broken() || self.hub.has_ended()
    }

    /// Whether `flush` has work that no event will announce.
    pub fn is_due(&self) -> bool {
        self.line.can_send() && self.line.stream.borrow().is_due()
    }

    /// Sends what the window and the queues allow.
    pub fn flush(&mut self) {
        let Self { polled, line, hub } = self;
        if line.connection().is_none() || hub.has_ended() {
            return;
        }
        if hub.mode == Mode::Event {
            return line.stream.borrow_mut().drain(|message| hub.send(line, message));
        }
        match polled {
            Some(polled) => polled.flush(),
            None => match Polled::start(hub.device(), hub.progress(), line) {
                Ok(started) => *polled = Some(started),
                Err(error) => line.fail(&error),
            },
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if self.hub.is_server() {
            // The engine cannot wait for a client, so later polls finish the job.
            self.hub.dismiss(self.line.clone(), self.polled.take());
        } else if !self.hub.is_inherited() {
            self.progress().clone().poll_until(FAREWELL, || {
                self.flush();
                self.is_closed() || (self.backlog() == 0 && self.line.is_quiet())
            });
        }
    }
}
