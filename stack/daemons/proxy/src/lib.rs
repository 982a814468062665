//! Makes a function of an ordinary HTTP server, for `protocol = "http"`.
//!
//! It starts the server, and attaches in its name once that listens. Each request then takes a
//! connection over loopback, and [long bodies](offpath_http::stream) pass through piece by piece.
#![forbid(unsafe_code)]

mod exchange;
mod response;
mod server;

use std::ffi::OsString;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use exchange::{Exchange, Progress};
use offpath_function::{Error, Event, Function, Request, Responder, Target};
use offpath_http::stream::{Id, Piece};
use offpath_os::clock::{self, NEVER, Nanos, SECOND};
use offpath_os::poll::{Events, Interest, Poller, Token};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use server::Server;
use slab::Slab;

const FUNCTION: Token = Token::new(0, 0);
const SERVER: Token = Token::new(1, 0);
const CONNECTION: u32 = 2;
/// Less than any server's own limit, so that none closes a connection just as it is used.
const LONGEST_IDLE: Nanos = SECOND;
/// The bits of a stream's number that hold its place. Those above tell it from earlier ones.
const PLACE_BITS: u32 = 14;

struct Proxy {
    function: Function,
    pin: u16,
    buffer_size: usize,
    server: SocketAddr,
    poller: Poller,
    exchanges: Slab<Exchange>,
    serial: u32,
    /// Connections, each with the time since which it has been idle. The newest is last.
    idle: Vec<(TcpStream, Nanos)>,
    /// No later than the earliest time at which an exchange is due.
    next_due: Nanos,
    scratch: Vec<u8>,
}

impl Proxy {
    fn connection(&mut self) -> io::Result<TcpStream> {
        let now = clock::now();
        self.idle.retain(|it| now - it.1 < LONGEST_IDLE);
        while let Some((socket, _)) = self.idle.pop() {
            if net::recv(&socket, &mut [0], RecvFlags::PEEK).is_err_and(|it| it == Errno::AGAIN) {
                return Ok(socket);
            }
        }
        let family = if self.server.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(
            family,
            SocketType::STREAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        net::sockopt::set_tcp_nodelay(&socket, true)?;
        match net::connect(&socket, &self.server) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns the place of the exchange that it belongs to.
    fn take(&mut self, request: Request, responder: Responder) -> io::Result<usize> {
        if let Some(piece) =
            Piece::parse(&request.payload).filter(|_| request.caller == Target::GATEWAY)
        {
            let place = piece.id.number as usize % (1 << PLACE_BITS);
            let known = self.exchanges.get_mut(place).filter(|it| it.id == piece.id);
            known
                .into_iter()
                .zip([responder])
                .for_each(|(it, responder)| it.hear(piece, responder));
            return Ok(place);
        }
        let (socket, place) = (self.connection()?, self.exchanges.vacant_key());
        if place >> PLACE_BITS > 0 {
            return Err(io::Error::other("too many requests are open"));
        }
        self.serial = self.serial.wrapping_add(1);
        self.poller.add(&socket, Token::new(CONNECTION, place), Interest::BothEdges)?;
        let id = Id { pin: self.pin, number: self.serial << PLACE_BITS | place as u32 };
        Ok(self.exchanges.insert(Exchange::new(&self.function, socket, id, request, responder)?))
    }

    fn advance(&mut self, place: usize) {
        let Some(exchange) = self.exchanges.get_mut(place) else { return };
        match exchange.advance(&self.function, self.buffer_size, &mut self.scratch) {
            Ok(Progress::Going) => self.next_due = self.next_due.min(exchange.due()),
            Ok(Progress::Over(true)) => {
                let socket = self.exchanges.remove(place).socket;
                self.poller.remove(&socket);
                self.idle.push((socket, clock::now()));
            }
            outcome => {
                if let Err(error) = outcome {
                    tracing::warn!("the server has failed a request: {error}");
                }
                self.exchanges.remove(place);
            }
        }
    }

    /// Until the server ends.
    fn run(&mut self) -> Result<()> {
        let mut events = Events::default();
        loop {
            loop {
                match self.function.next_event(Some(Duration::ZERO)) {
                    Ok(Event::Request(request, responder)) => match self.take(request, responder) {
                        Ok(place) => self.advance(place),
                        Err(error) => tracing::warn!("cannot pass a request on: {error}"),
                    },
                    Ok(Event::Finished { .. }) => {}
                    Err(Error::Deadline) => break,
                    Err(error) => return Err(error.into()),
                }
            }
            if clock::now() >= self.next_due {
                self.next_due = NEVER;
                let places = Vec::from_iter(self.exchanges.iter().map(|it| it.0));
                places.into_iter().for_each(|place| self.advance(place));
            }
            let limits = [self.function.arm(), clock::until(self.next_due, clock::now())];
            self.poller.wait(&mut events, limits.into_iter().flatten().min())?;
            while let Some(event) = events.pop() {
                match event.token {
                    FUNCTION => self.function.notify(),
                    SERVER => return Ok(()),
                    token => self.advance(token.index as usize),
                }
            }
        }
    }
}

/// Returns the status to exit with.
pub fn run(words: &[OsString]) -> Result<i32> {
    let mut server = match Server::start(words)? {
        Ok(server) => server,
        Err(status) => return Ok(status),
    };
    // The server gets it too, and may want to finish in its own way.
    signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::default())?;
    let (function, poller) = (Function::attach()?, Poller::new()?);
    poller.add(&function, FUNCTION, Interest::Input)?;
    poller.add(&server.pidfd, SERVER, Interest::Input)?;
    function.hold_doorbells();
    let (exchanges, serial, idle, scratch) = Default::default();
    let (pin, buffer_size) = (function.take_pieces(), function.buffer_size());
    Proxy {
        function,
        pin,
        buffer_size,
        server: server.address,
        poller,
        exchanges,
        serial,
        idle,
        next_due: NEVER,
        scratch,
    }
    .run()?;
    // A server that ends has not done its work, whatever its status.
    Ok(server.process.wait()?.code().filter(|it| *it != 0).unwrap_or(1))
}
