//! As many connections as there are open requests. Nothing here blocks but `wait`.
//!
//! It uses mio, which calls libc, and so a preloaded library such as hetero-socket's sees its
//! sockets. `offpath_os::poll` makes its own system calls, and would pass the library by.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, bail};
use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use offpath_os::clock::{self, Nanos, SECOND};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use slab::Slab;

use super::request::Request;
use super::response::Response;
use crate::tcp::READ_SIZE;

/// Well within the ports that one address has.
const MAX_CONNECTIONS: u64 = 16_000;
/// Descriptors that are left for what is not a connection.
const SPARE_FILES: u64 = 16;
const FIRST_CONNECT: Duration = Duration::from_secs(10);
const EVENTS: usize = 256;
const TIMER: Token = Token(usize::MAX);

struct Exchange {
    due: Nanos,
    written: usize,
    /// Why no more can be written. A response may have come all the same, such as a 413.
    write_error: Option<io::Error>,
    response: Response,
}

struct Connection {
    socket: TcpStream,
    exchange: Option<Exchange>,
    /// No further event will come, so it has to be read to its end.
    has_hung_up: bool,
}

enum Progress {
    Waiting,
    /// There may be more to read, after the others have had a turn.
    Unfinished,
    Answered(u16),
}

impl Connection {
    fn write(&mut self, request: &[u8]) {
        let Some(exchange) = &mut self.exchange else { return };
        while exchange.written < request.len() && exchange.write_error.is_none() {
            match self.socket.write(&request[exchange.written..]) {
                Ok(len) => exchange.written += len,
                // Also while it is still connecting.
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => (exchange.write_error, self.has_hung_up) = (Some(error), true),
            }
        }
    }

    /// Reads only once, so that a long response cannot hold up the schedule.
    fn read(&mut self, scratch: &mut [u8]) -> Result<Progress> {
        let read = self.socket.read(scratch);
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return Ok(Progress::Waiting);
        }
        let Some(exchange) = &mut self.exchange else { bail!("an idle connection has ended") };
        match read {
            Ok(len @ 1..) => Ok(match exchange.response.feed(&scratch[..len])? {
                Some(status) => Progress::Answered(status),
                None if len == scratch.len() || self.has_hung_up => Progress::Unfinished,
                None => Progress::Waiting,
            }),
            _ if let Some(error) = exchange.write_error.take() => Err(error.into()),
            Ok(_) => exchange.response.close().map(Progress::Answered),
            Err(error) => Err(error.into()),
        }
    }
}

pub struct Client {
    address: SocketAddr,
    request: Request,
    poll: Poll,
    events: Events,
    /// mio's own timeouts are whole milliseconds.
    timer: OwnedFd,
    timer_at: Nanos,
    connections: Slab<Connection>,
    /// The last is used first. Some may have closed since, and their places have been taken.
    idle: Vec<usize>,
    readable: Vec<usize>,
    open: u64,
    most_open: u64,
    scratch: Vec<u8>,
    pub connections_made: u64,
}

/// Raises the limit on open files as far as it goes.
fn most_connections() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    files.saturating_sub(SPARE_FILES).clamp(1, MAX_CONNECTIONS)
}

impl Client {
    /// Waits for a first connection, so that a wrong address is an error and not a report.
    pub fn connect(address: SocketAddr, request: Request) -> io::Result<Self> {
        let most_open = most_connections();
        let poll = Poll::new()?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        poll.registry().register(&mut SourceFd(&timer.as_raw_fd()), TIMER, Interest::READABLE)?;
        let mut client = Self {
            address,
            request,
            poll,
            events: Events::with_capacity(EVENTS),
            timer,
            timer_at: 0,
            connections: Slab::new(),
            idle: Vec::new(),
            readable: Vec::new(),
            open: 0,
            most_open,
            scratch: vec![0; READ_SIZE],
            connections_made: 0,
        };
        let socket = std::net::TcpStream::connect_timeout(&address, FIRST_CONNECT)?;
        socket.set_nonblocking(true)?;
        let first = client.adopt(TcpStream::from_std(socket))?;
        client.idle.push(first);
        Ok(client)
    }

    fn adopt(&mut self, mut socket: TcpStream) -> io::Result<usize> {
        socket.set_nodelay(true)?;
        let token = Token(self.connections.vacant_key());
        self.poll.registry().register(
            &mut socket,
            token,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        self.connections_made += 1;
        Ok(self.connections.insert(Connection { socket, exchange: None, has_hung_up: false }))
    }

    pub fn has_room(&self) -> bool {
        self.open < self.most_open
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    /// When each open request was due.
    pub fn open(&self) -> impl Iterator<Item = Nanos> {
        self.connections.iter().filter_map(|(_, it)| Some(it.exchange.as_ref()?.due))
    }

    pub fn send(&mut self, due: Nanos) -> io::Result<()> {
        let is_idle = |it: &Connection| it.exchange.is_none();
        let idle = std::iter::from_fn(|| self.idle.pop())
            .find(|index| self.connections.get(*index).is_some_and(is_idle));
        let index = match idle {
            Some(index) => index,
            None => self.adopt(TcpStream::connect(self.address)?)?,
        };
        let (connection, response) =
            (&mut self.connections[index], Response::new(self.request.is_head));
        connection.exchange = Some(Exchange { due, written: 0, write_error: None, response });
        connection.write(&self.request.bytes);
        if connection.has_hung_up {
            self.readable.push(index);
        }
        self.open += 1;
        Ok(())
    }

    /// Sleeps until something happens, but not past `wake_at`. Gives `ended` the due time and the
    /// status of each request that has ended.
    pub fn wait(
        &mut self,
        wake_at: Nanos,
        mut ended: impl FnMut(Nanos, Result<u16>),
    ) -> io::Result<()> {
        let has_work = !self.readable.is_empty() || wake_at <= clock::now();
        if !has_work && self.timer_at != wake_at {
            self.set_timer(wake_at)?;
        }
        match self.poll.poll(&mut self.events, has_work.then_some(Duration::ZERO)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            outcome => outcome?,
        }
        for event in &self.events {
            let Some(connection) = self.connections.get_mut(event.token().0) else { continue };
            connection.has_hung_up |= event.is_read_closed() || event.is_error();
            connection.write(&self.request.bytes);
            if event.is_readable() || connection.has_hung_up {
                self.readable.push(event.token().0);
            }
        }
        self.readable.sort_unstable();
        self.readable.dedup();
        for index in std::mem::take(&mut self.readable) {
            self.receive(index, &mut ended);
        }
        Ok(())
    }

    fn set_timer(&mut self, at: Nanos) -> io::Result<()> {
        let it_value = Timespec { tv_sec: (at / SECOND) as _, tv_nsec: (at % SECOND) as _ };
        let once = Itimerspec { it_value, it_interval: Timespec::default() };
        timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)?;
        self.timer_at = at;
        Ok(())
    }

    fn receive(&mut self, index: usize, ended: &mut impl FnMut(Nanos, Result<u16>)) {
        let connection = &mut self.connections[index];
        let outcome = match connection.read(&mut self.scratch) {
            Ok(Progress::Waiting) => return,
            Ok(Progress::Unfinished) => return self.readable.push(index),
            Ok(Progress::Answered(status)) => Ok(status),
            Err(error) => Err(error),
        };
        let mut is_usable = false;
        if let Some(Exchange { due, written, response, .. }) = connection.exchange.take() {
            is_usable = response.leaves_connection_usable() && written == self.request.bytes.len();
            self.open -= 1;
            ended(due, outcome);
        }
        if is_usable && !connection.has_hung_up && !self.request.closes {
            self.idle.push(index);
        } else {
            self.connections.remove(index);
        }
    }
}
