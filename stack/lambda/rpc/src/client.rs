//! A [`Sender`] on a socket, for a thread that has nothing else to do.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use offpath_os::clock;
use offpath_os::poll::{Events, Interest, Poller, Token};

use crate::{Failure, Sender, socket};

pub struct Client {
    sender: Sender,
    socket: UdpSocket,
    poller: Poller,
    events: Events,
    datagram: Vec<u8>,
    trouble: Option<io::Error>,
}

impl Client {
    pub fn connect(runtime: SocketAddr) -> io::Result<Self> {
        let (socket, poller) = (socket::connect(runtime)?, Poller::new()?);
        poller.add(&socket, Token::new(0, 0), Interest::Input)?;
        let (events, datagram) = (Events::default(), vec![0; socket::MAX_DATAGRAM]);
        Ok(Self { sender: Sender::new(), socket, poller, events, datagram, trouble: None })
    }

    /// One call from start to end. The outcomes of any others that end meanwhile are lost.
    pub fn call(
        &mut self,
        lambda: u32,
        payload: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, Failure> {
        let call = self.start(lambda, payload, false, timeout)?;
        let mut ended = std::iter::from_fn(|| self.wait());
        ended.find(|(id, _)| *id == call).expect("every call ends").1
    }

    /// Starts a call, which [`wait`](Self::wait) sends.
    pub fn start(
        &mut self,
        lambda: u32,
        payload: &[u8],
        is_http: bool,
        timeout: Duration,
    ) -> Result<u64, Failure> {
        let deadline = clock::now().saturating_add(clock::nanos(timeout));
        self.sender.call(lambda, payload, is_http, deadline)
    }

    /// The next call to end, or `None` if there is none in flight.
    pub fn wait(&mut self) -> Option<(u64, Result<Vec<u8>, Failure>)> {
        while self.sender.in_flight() > 0 {
            self.sender.transmit(clock::now(), |header, body| {
                if let Err(error) = socket::send(&self.socket, None, [header, body]) {
                    self.trouble = Some(error);
                }
            });
            if let Some(call) = self.sender.expired() {
                return Some((call, Err(Failure::Deadline)));
            }
            match self.socket.recv(&mut self.datagram) {
                Ok(len) => {
                    self.trouble = None;
                    let ended = self.sender.receive(&self.datagram[..len], clock::now());
                    if let Some((call, outcome)) = ended {
                        return Some((call, outcome.map(<[u8]>::to_vec)));
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let timeout = clock::until(self.sender.next_due(), clock::now());
                    let _ = self.poller.wait(&mut self.events, timeout);
                }
                Err(error) => self.trouble = Some(error),
            }
        }
        None
    }

    pub fn sender(&self) -> &Sender {
        &self.sender
    }

    /// The socket's last error since it last heard from the runtime. Calls treat such errors as
    /// loss, since the runtime may be restarting, but one may explain a missed deadline.
    pub fn trouble(&self) -> Option<&io::Error> {
        self.trouble.as_ref()
    }
}
