//! The echo over kernel TCP, as a tuned event loop does it: one thread, edge-triggered epoll, no
//! Nagle, and one read and one write for each message.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use offpath_os::clock;
use offpath_os::poll::{Event, Events, Interest, Poller, Token};

use crate::run::{Report, Run, Ticket};
use crate::workload::Workload;

pub const LISTENER: Token = Token::new(0, 0);
const STREAM: u32 = 1;
pub const READ_SIZE: usize = 64 << 10;

pub struct Stream {
    socket: TcpStream,
    /// What the kernel has had no room for yet.
    unsent: Vec<u8>,
}

fn or_nothing(result: io::Result<usize>) -> io::Result<usize> {
    result.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

impl Stream {
    pub fn new(socket: TcpStream, poller: &Poller, index: usize) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        poller.add(&socket, Token::new(STREAM, index), Interest::BothEdges)?;
        Ok(Self { socket, unsent: Vec::new() })
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let sent = if self.unsent.is_empty() { or_nothing(self.socket.write(bytes))? } else { 0 };
        self.unsent.extend_from_slice(&bytes[sent..]);
        Ok(())
    }

    /// Acts on an event, and gives `take` all that has arrived.
    pub fn serve(
        &mut self,
        event: Event,
        scratch: &mut [u8],
        mut take: impl FnMut(&mut Self, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if !self.unsent.is_empty() {
            let sent = or_nothing(self.socket.write(&self.unsent))?;
            self.unsent.drain(..sent);
        }
        let mut has_more = event.readable;
        while has_more {
            let len = or_nothing(self.socket.read(scratch))?;
            if len > 0 {
                take(self, &scratch[..len])?;
            }
            // A short read has emptied the socket, which saves the read that would say so.
            has_more = len == scratch.len();
        }
        if event.hung_up { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

pub fn server(address: SocketAddr) -> Result<()> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    serve(&listener)
}

fn serve(listener: &TcpListener) -> Result<()> {
    let (poller, mut events) = (Poller::new()?, Events::default());
    poller.add(listener, LISTENER, Interest::Input)?;
    listener.set_nonblocking(true)?;
    let (mut streams, mut scratch) = (Vec::<Option<Stream>>::new(), vec![0; READ_SIZE]);
    loop {
        poller.wait(&mut events, None)?;
        while let Some(event) = events.pop() {
            if event.token != LISTENER {
                let place = &mut streams[event.token.index as usize];
                place.take_if(|stream| stream.serve(event, &mut scratch, Stream::send).is_err());
            } else if let Ok((socket, _)) = listener.accept() {
                let vacant = streams.iter().position(Option::is_none).unwrap_or_else(|| {
                    streams.push(None);
                    streams.len() - 1
                });
                streams[vacant] = Stream::new(socket, &poller, vacant).ok();
            }
        }
    }
}

struct Connection {
    stream: Stream,
    ticket: Option<Ticket>,
    reply: Vec<u8>,
}

pub fn client(address: SocketAddr, workload: Workload) -> Result<Report> {
    let (poller, mut events) = (Poller::new()?, Events::default());
    let connect = |index| {
        let stream = Stream::new(TcpStream::connect(address)?, &poller, index)?;
        Ok(Connection { stream, ticket: None, reply: Vec::with_capacity(workload.size) })
    };
    let mut connections = (0..workload.most_in_flight())
        .map(connect)
        .collect::<io::Result<Vec<_>>>()
        .with_context(|| format!("cannot connect to {address}"))?;
    let mut idle = Vec::from_iter(0..connections.len());
    let (mut request, mut scratch) = (vec![0; workload.size], vec![0; READ_SIZE]);
    let mut run = Run::new(&workload, clock::now());
    while !run.is_over() {
        while let Some(ticket) = run.issue() {
            let connection = &mut connections[idle.pop().expect("one for each request in flight")];
            ticket.stamp(&mut request);
            connection.ticket = Some(ticket);
            connection.stream.send(&request)?;
        }
        let event = match events.pop() {
            Some(event) => event,
            None => {
                let mut open = connections.iter().filter_map(|it| it.ticket.as_ref());
                open.try_for_each(|ticket| run.check_time_limit(ticket))?;
                poller.wait(&mut events, Some(run.time_to_next_change()))?;
                run.advance(clock::now());
                continue;
            }
        };
        let index = event.token.index as usize;
        let Connection { stream, ticket, reply } = &mut connections[index];
        let served = stream.serve(event, &mut scratch, |_, bytes| reply.write_all(bytes));
        served.with_context(|| format!("the connection to {address} broke"))?;
        if let Some(ticket) = ticket.take_if(|_| reply.len() >= run.size) {
            run.advance(clock::now());
            run.settle(ticket, reply)?;
            reply.clear();
            idle.push(index);
        }
    }
    Ok(run.report())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_of_any_size_come_back_to_one_client_after_another() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || serve(&listener));
        // The largest outgrows the sockets' buffers, and so is written in parts.
        for size in [16, READ_SIZE, 8 << 20] {
            let workload = format!(r#"{{"size": {size}, "steps": [[0.1, 2]]}}"#);
            // A run ends only once each request has had its own reply.
            assert_eq!(client(address, workload.parse().unwrap()).unwrap().errors, 0);
        }
    }

    #[test]
    fn a_server_that_hangs_up_is_an_error() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || drop(listener.accept()));
        assert!(client(address, r#"{"size": 64, "steps": [[5, 1]]}"#.parse().unwrap()).is_err());
    }
}
