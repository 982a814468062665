//! The two ways in which a thread reaches the peer.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use offpath_os::clock;
use offpath_os::pace::{Pace, Pacer};
use offpath_os::shm::Mapping;
use offpath_os::socket::Connection;
use offpath_qp_pool::REGION_BYTES;
use offpath_verbs::{Completion, Device, Registered};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::link::{self, Link};
use crate::protocol::{DONE, Hello, MOST_IN_BATCH, Request};

const TIME_LIMIT: Duration = Duration::from_secs(30);

pub trait Client: Send {
    fn region(&self) -> &Mapping;
    fn remote_bytes(&self) -> u64;
    /// Posts a batch, and waits until all of it has completed.
    fn run(&mut self, batch: &[Request]) -> Result<()>;
}

fn sleep_on(fd: BorrowedFd) -> Result<()> {
    let limit = Timespec::try_from(TIME_LIMIT)?;
    let woken = retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit)))?;
    ensure!(woken > 0, "a request has not completed in {} s", TIME_LIMIT.as_secs());
    Ok(())
}

/// With a queue pair of its own, as a Swift handler has.
pub struct Direct {
    link: Link,
    region: Registered,
    finished: Vec<Completion>,
    pacer: Pacer,
}

impl Direct {
    pub fn connect(device: &Arc<Device>, peer: SocketAddr) -> Result<Self> {
        let (link, region) =
            (Link::connect(device, peer, MOST_IN_BATCH)?, link::new_region(device)?.0);
        Ok(Self { link, region, finished: Vec::new(), pacer: link::pacer() })
    }
}

impl Client for Direct {
    fn region(&self) -> &Mapping {
        self.region.mapping()
    }

    fn remote_bytes(&self) -> u64 {
        self.link.peer.length
    }

    fn run(&mut self, batch: &[Request]) -> Result<()> {
        let mut awaited = self.link.post(0, &self.region, batch)?;
        let mut worked = true;
        while awaited > 0 {
            let may_sleep = self.pacer.next(clock::now(), worked) == Pace::Sleep;
            if may_sleep {
                self.link.completions.arm()?;
            }
            self.link.poll(&mut self.finished)?;
            worked = !self.finished.is_empty();
            awaited -= self.finished.len();
            if may_sleep && !worked {
                sleep_on(self.link.completions.as_fd())?;
                self.link.completions.acknowledge();
            }
        }
        Ok(())
    }
}

/// Through the broker: one system call to post a batch, and one for each poll.
pub struct Shared {
    socket: Connection,
    region: Mapping,
    remote_bytes: u64,
    message: Vec<u8>,
    pacer: Pacer,
}

impl Shared {
    pub fn connect(address: &str) -> Result<Self> {
        let cure = "start one with `offpath-shared-qp serve`";
        let socket = Connection::connect(address);
        let socket = socket.with_context(|| format!("there is no broker at {address} ({cure})"))?;
        socket.set_timeout(TIME_LIMIT)?;
        let (remote_bytes, memory) = match socket.recv()? {
            (Hello::Welcome { remote_bytes, .. }, mut fds) => (remote_bytes, fds.pop()),
            (Hello::Refused(why), _) => bail!(why),
        };
        let region = Mapping::new(memory.context("the broker has sent no region")?, REGION_BYTES)?;
        Ok(Self { socket, region, remote_bytes, message: Vec::new(), pacer: link::pacer() })
    }
}

impl Client for Shared {
    fn region(&self) -> &Mapping {
        &self.region
    }

    fn remote_bytes(&self) -> u64 {
        self.remote_bytes
    }

    fn run(&mut self, batch: &[Request]) -> Result<()> {
        self.message.clear();
        batch.iter().for_each(|it| it.encode(&mut self.message));
        send(&self.socket, &self.message, SendFlags::NOSIGNAL).context("the broker has gone")?;
        let (mut answer, mut worked) = ([0; 128], true);
        loop {
            let may_sleep = self.pacer.next(clock::now(), worked) == Pace::Sleep;
            let flags = if may_sleep { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
            match retry_on_intr(|| recv(&self.socket, &mut answer, flags)) {
                Err(Errno::AGAIN) if !may_sleep => worked = false,
                Err(Errno::AGAIN) => {
                    bail!("a request has not completed in {} s", TIME_LIMIT.as_secs())
                }
                Ok((0, _)) | Err(_) => bail!("the broker has gone"),
                Ok((count, _)) if answer[..count] == *DONE => return Ok(()),
                Ok((count, _)) => bail!("{}", String::from_utf8_lossy(&answer[..count])),
            }
        }
    }
}
