//! Links between any two machines: headers and payloads back to back on one TCP connection.
//!
//! Peers prove the cluster key, but what follows is neither encrypted nor signed.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use offpath_os::poll::{Event, Interest, Poller, Token};
use offpath_wire::{Header, NodeId};

use crate::connector::{Medium, TIME_LIMIT};
use crate::links::Link;
use crate::pools::Pools;
use crate::{Completion, SEND_BYTES, SEND_DEPTH, Span};

const STAGING: usize = 64 << 10;
/// From this size, a system call of its own is cheaper than the copy out of the staging buffer.
const READ_IN_PLACE: usize = 16 << 10;
/// A peer whose kernel stays silent for this long is taken for dead.
pub(crate) const SILENCE: Duration = Duration::from_secs(3);

pub(crate) struct Tcp;

impl Medium for Tcp {
    type Link = TcpLink;

    fn connect(address: &str) -> io::Result<OwnedFd> {
        let resolved = address.to_socket_addrs()?.next();
        let address = resolved.ok_or_else(|| io::Error::other("the name has no address"))?;
        TcpStream::connect_timeout(&address, TIME_LIMIT).map(Into::into)
    }

    fn establish(&self, socket: OwnedFd, _dialled: bool) -> io::Result<TcpLink> {
        offpath_os::tcp::watch_over(&socket, SILENCE)?;
        TcpLink::new(socket.try_clone()?, socket)
    }

    fn loopback(&self) -> io::Result<TcpLink> {
        let (reader, writer) = UnixStream::pair()?;
        TcpLink::new(reader.into(), writer.into())
    }
}

/// A message whose header has arrived.
struct Arriving {
    header: Header,
    into: Option<Span>,
    missing: usize,
}

pub(crate) struct TcpLink {
    reader: TcpStream,
    writer: TcpStream,
    readable: bool,
    writable: bool,
    hung_up: bool,
    queue: VecDeque<([u8; Header::SIZE], Option<Span>)>,
    queued_bytes: usize,
    /// How much of the first queued message has gone.
    written: usize,
    sent: Vec<Span>,
    staging: Box<[u8]>,
    staged: usize,
    arriving: Option<Arriving>,
}

fn size(payload: Option<Span>) -> usize {
    Header::SIZE + payload.map_or(0, |span| span.len as usize)
}

impl TcpLink {
    fn new(reader: OwnedFd, writer: OwnedFd) -> io::Result<Self> {
        let (reader, writer) = (TcpStream::from(reader), TcpStream::from(writer));
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self {
            reader,
            writer,
            readable: true,
            writable: true,
            hung_up: false,
            queue: VecDeque::with_capacity(SEND_DEPTH),
            queued_bytes: 0,
            written: 0,
            sent: Vec::new(),
            staging: vec![0; STAGING].into(),
            staged: 0,
            arriving: None,
        })
    }

    /// One read: straight into the pool for a large payload, else into the staging buffer.
    fn read(&mut self, pools: &mut Pools) -> io::Result<()> {
        let (room, count) = match &mut self.arriving {
            Some(Arriving { header, into: Some(span), missing }) if *missing >= READ_IN_PLACE => {
                let offset = span.offset + u64::from(header.len) - *missing as u64;
                let room = pools.regions.of_mut(*span).bytes_mut(offset, *missing);
                (room.len(), self.reader.read(room).inspect(|count| *missing -= count)?)
            }
            _ => {
                let room = &mut self.staging[self.staged..];
                (room.len(), self.reader.read(room).inspect(|count| self.staged += count)?)
            }
        };
        // A short read emptied the socket, but the end of the stream brings no further edge.
        self.readable = count == room || self.hung_up;
        if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    fn unpack(
        &mut self,
        peer: NodeId,
        pools: &mut Pools,
        out: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let mut rest = &self.staging[..self.staged];
        loop {
            if self.arriving.is_none() {
                let Some((bytes, after)) = rest.split_first_chunk() else { break };
                let header = Header::from_bytes(bytes).map_err(io::Error::other)?;
                let into = pools.posted.take(&header);
                self.arriving = Some(Arriving { header, into, missing: header.len as usize });
                rest = after;
            }
            let Arriving { header, into, missing } = self.arriving.as_mut().expect("just set");
            let (bytes, after) = rest.split_at(rest.len().min(*missing));
            if let Some(span) = *into {
                let offset = span.offset + u64::from(header.len) - *missing as u64;
                pools.regions.of_mut(span).bytes_mut(offset, bytes.len()).copy_from_slice(bytes);
            }
            *missing -= bytes.len();
            rest = after;
            if *missing > 0 {
                break;
            }
            out.push(Completion::Received { peer, header: *header, into: *into });
            self.arriving = None;
        }
        let left = rest.len();
        self.staging.copy_within(self.staged - left..self.staged, 0);
        self.staged = left;
        Ok(())
    }
}

impl Link for TcpLink {
    const IS_ON_SOCKETS: bool = true;

    fn register(&mut self, poller: &Poller, token: Token) -> io::Result<()> {
        poller.add(&self.reader, token, Interest::InputEdge)?;
        poller.add(&self.writer, token, Interest::OutputEdge)
    }

    fn has_room(&self) -> bool {
        self.queue.len() < SEND_DEPTH && self.queued_bytes < SEND_BYTES
    }

    fn send(&mut self, header: &Header, payload: Option<Span>) {
        self.queued_bytes += size(payload);
        self.queue.push_back((header.to_bytes(), payload));
    }

    fn flush(&mut self, pools: &Pools) {
        if self.queue.is_empty() || !self.writable {
            return;
        }
        let mut slices = [IoSlice::new(&[]); 2 * SEND_DEPTH];
        for (pair, (header, payload)) in slices.as_chunks_mut().0.iter_mut().zip(&self.queue) {
            let bytes = |span| pools.regions.of(span).bytes(span.offset, span.len as usize);
            *pair = [IoSlice::new(header), IoSlice::new(payload.map_or(&[], bytes))];
        }
        let mut slices = &mut slices[..2 * self.queue.len()];
        IoSlice::advance_slices(&mut slices, self.written);
        // After a real error the reading side finds the connection broken.
        self.written += self.writer.write_vectored(slices).unwrap_or(0);
        while let Some((_, payload)) = self.queue.pop_front_if(|it| size(it.1) <= self.written) {
            self.written -= size(payload);
            self.queued_bytes -= size(payload);
            self.sent.extend(payload);
        }
        self.writable = self.queue.is_empty();
    }

    fn poll(
        &mut self,
        peer: NodeId,
        pools: &mut Pools,
        out: &mut Vec<Completion>,
    ) -> io::Result<()> {
        out.extend(self.sent.drain(..).map(Completion::Sent));
        if !self.readable {
            return Ok(());
        }
        match self.read(pools) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            other => other?,
        }
        self.unpack(peer, pools, out)
    }

    fn close(self, pools: &mut Pools, out: &mut Vec<Completion>) {
        let unsent = self.queue.into_iter().filter_map(|(_, payload)| payload);
        out.extend(self.sent.into_iter().chain(unsent).map(Completion::Sent));
        if let Some(Arriving { into: Some(span), .. }) = self.arriving {
            pools.posted.push(span);
        }
    }

    fn has_quiet_sends(&self) -> bool {
        false
    }

    fn arm(&mut self, _on_sent: bool) -> bool {
        !self.readable && self.sent.is_empty() && (self.queue.is_empty() || !self.writable)
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, event: Event) {
        self.readable |= event.readable;
        self.writable |= event.writable;
        self.hung_up |= event.hung_up;
    }
}
