//! One shared queue pair, and the loop that serves its clients.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use offpath_os::clock;
use offpath_os::pace::Pace;
use offpath_os::poll::{Alarm, Events, Interest, Poller, Token};
use offpath_os::socket::Connection;
use offpath_qp_pool::REGION_BYTES;
use offpath_verbs::{Completion, Device, Registered};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use slab::Slab;

use crate::link::{self, Link};
use crate::protocol::{self, DONE, Hello, MOST_IN_BATCH, REQUEST_BYTES, Request};

/// Of one pair, whose queues have room for a full batch from each.
pub const MOST_CLIENTS: usize = 16;

const ARRIVAL: u32 = 0;
const COMPLETION: u32 = 1;
const HANG_UP: u32 = 2;
const CLIENT: u32 = 3;

struct Client {
    /// `None` once it has left. Its region stays until the NIC has done with it.
    socket: Option<Connection>,
    region: Registered,
    awaited: usize,
}

/// How the broker hands a worker its clients.
pub struct Inbox {
    arrivals: mpsc::Sender<Connection>,
    alarm: Alarm,
    clients: Arc<AtomicUsize>,
}

impl Inbox {
    pub fn clients(&self) -> usize {
        self.clients.load(Relaxed)
    }

    /// Only while it has fewer than [`MOST_CLIENTS`].
    pub fn admit(&self, socket: Connection) {
        self.clients.fetch_add(1, Relaxed);
        // A worker that has stopped ends the broker.
        let _ = self.arrivals.send(socket);
        self.alarm.ring();
    }
}

pub struct Worker {
    link: Link,
    device: Arc<Device>,
    poller: Poller,
    arrivals: mpsc::Receiver<Connection>,
    count: Arc<AtomicUsize>,
    clients: Slab<Client>,
    /// Registered ahead, so that no verb stands between a new client and its first request.
    spare: Vec<(Registered, OwnedFd)>,
    batch: Vec<Request>,
}

impl Worker {
    pub fn new(device: &Arc<Device>, link: Link) -> Result<(Self, Inbox)> {
        let (poller, (sender, arrivals)) = (Poller::new()?, mpsc::channel());
        poller.add(&*link.completions, Token::new(COMPLETION, 0), Interest::Input)?;
        poller.add(link.hang_up(), Token::new(HANG_UP, 0), Interest::Input)?;
        let alarm = Alarm::new(&poller, Token::new(ARRIVAL, 0))?;
        let spare =
            (0..MOST_CLIENTS).map(|_| link::new_region(device)).collect::<Result<_, _>>()?;
        let (count, clients, batch) = (Arc::<AtomicUsize>::default(), Slab::new(), Vec::new());
        let (inbox, device) =
            (Inbox { arrivals: sender, alarm, clients: count.clone() }, device.clone());
        Ok((Self { link, device, poller, arrivals, count, clients, spare, batch }, inbox))
    }

    fn welcome(&mut self, socket: Connection) -> Result<()> {
        let (region, memory) = self.spare.pop().expect("there is one for each place at the inbox");
        let hello =
            Hello::Welcome { region_bytes: REGION_BYTES, remote_bytes: self.link.peer.length };
        // If it has left already, its socket says so next.
        let _ = socket.try_send(&hello, &[memory.as_fd()]);
        self.poller.add(&socket, Token::new(CLIENT, self.clients.vacant_key()), Interest::Input)?;
        self.clients.insert(Client { socket: Some(socket), region, awaited: 0 });
        Ok(())
    }

    /// A client may keep its region mapped, so no other ever gets it.
    fn dismiss(&mut self, index: usize) -> Result<()> {
        if let Some(socket) = self.clients[index].socket.take() {
            self.poller.remove(socket);
        }
        if self.clients[index].awaited == 0 {
            self.clients.remove(index);
            self.spare.push(link::new_region(&self.device)?);
            self.count.fetch_sub(1, Relaxed);
        }
        Ok(())
    }

    fn answer(&mut self, index: usize, text: &[u8]) -> Result<()> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match &self.clients[index].socket {
            Some(socket) if send(socket, text, flags).is_ok() => Ok(()),
            _ => self.dismiss(index),
        }
    }

    fn hear(&mut self, index: usize) -> Result<()> {
        let Some(Client { socket: Some(socket), region, awaited }) = self.clients.get_mut(index)
        else {
            return Ok(());
        };
        // One byte more shows a batch that is too long.
        let mut bytes = [0; MOST_IN_BATCH * REQUEST_BYTES + 1];
        let count = match recv(socket, &mut bytes, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            Ok((count, _)) if count > 0 && *awaited == 0 => count,
            _ => return self.dismiss(index),
        };
        match protocol::decode(&bytes[..count], self.link.peer.length, &mut self.batch) {
            Ok(()) => *awaited = self.link.post(index as u64, region, &self.batch)?,
            Err(refusal) => self.answer(index, refusal.as_bytes())?,
        }
        Ok(())
    }

    /// Says whether anything had completed.
    fn collect(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        self.link.poll(finished)?;
        for index in finished.iter().map(|it| it.id as usize) {
            self.clients[index].awaited -= 1;
            if self.clients[index].awaited == 0 {
                self.answer(index, DONE)?;
            }
        }
        Ok(!finished.is_empty())
    }

    /// Returns only if it fails.
    pub fn run(mut self) -> Result<()> {
        let (mut events, mut finished, mut pacer) = (Events::default(), Vec::new(), link::pacer());
        loop {
            let mut worked = false;
            while let Some(event) = events.pop() {
                worked = true;
                match event.token.class {
                    ARRIVAL => {
                        while let Ok(socket) = self.arrivals.try_recv() {
                            self.welcome(socket)?;
                        }
                    }
                    COMPLETION => self.link.completions.acknowledge(),
                    HANG_UP => bail!("the RDMA peer has gone"),
                    _ => self.hear(event.token.index as usize)?,
                }
            }
            worked |= self.collect(&mut finished)?;
            let mut may_sleep = pacer.next(clock::now(), worked) == Pace::Sleep;
            if may_sleep {
                self.link.completions.arm()?;
                may_sleep = !self.collect(&mut finished)?;
            }
            self.poller.wait(&mut events, (!may_sleep).then_some(Duration::ZERO))?;
        }
    }
}
