//! epoll, and a way to wake it from another thread.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

use crate::fork::Origin;

const BATCH: usize = 256;
/// Longer timeouts would need `epoll_pwait2`. Callers loop, so waking early is harmless.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Names a registered descriptor: which part of the program owns it, and which of its own it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub class: u32,
    pub index: u32,
}

impl Token {
    pub const fn new(class: u32, index: usize) -> Self {
        Self { class, index: index as u32 }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Interest {
    /// Reported for as long as there is input.
    Input,
    /// Reported once for each arrival.
    InputEdge,
    /// Reported once each time that output becomes possible.
    OutputEdge,
    BothEdges,
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub token: Token,
    pub readable: bool,
    pub writable: bool,
    /// The peer has stopped sending. Input may still be queued.
    pub hung_up: bool,
}

pub struct Events(Vec<epoll::Event>);

// SAFETY: an event's data is a union that could be a pointer, and is only ever a `Token` here.
#[allow(unsafe_code)]
unsafe impl Send for Events {}

impl Default for Events {
    fn default() -> Self {
        Self(Vec::with_capacity(BATCH))
    }
}

impl Events {
    /// Takes one event, in no particular order.
    pub fn pop(&mut self) -> Option<Event> {
        let epoll::Event { flags, data, .. } = self.0.pop()?;
        let hung_up = flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        Some(Event {
            token: Token { class: (data.u64() >> 32) as u32, index: data.u64() as u32 },
            readable: hung_up || flags.contains(EventFlags::IN),
            writable: flags.contains(EventFlags::OUT),
            hung_up,
        })
    }
}

/// Clones share one epoll instance.
#[derive(Clone, Debug)]
pub struct Poller(Arc<OwnedFd>);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?.into()))
    }

    pub fn add(&self, fd: impl AsFd, token: Token, interest: Interest) -> io::Result<()> {
        let flags = match interest {
            Interest::Input => EventFlags::IN,
            Interest::InputEdge => EventFlags::ET | EventFlags::IN,
            Interest::OutputEdge => EventFlags::ET | EventFlags::OUT,
            Interest::BothEdges => EventFlags::ET | EventFlags::IN | EventFlags::OUT,
        };
        let data = EventData::new_u64(u64::from(token.class) << 32 | u64::from(token.index));
        Ok(epoll::add(&self.0, fd, data, flags | EventFlags::RDHUP)?)
    }

    pub fn watch<F: AsFd>(
        &self,
        fd: F,
        token: Token,
        interest: Interest,
    ) -> io::Result<Watched<F>> {
        self.add(&fd, token, interest)?;
        Ok(Watched { fd, poller: self.clone(), origin: Origin::here() })
    }

    /// Closing a descriptor does the same, but only if no other process holds a copy.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Waits for events. A signal ends the wait early with none.
    pub fn wait(&self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.map(|timeout| timeout.min(LONGEST_WAIT)).map(|timeout| Timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos() as _,
        });
        events.0.clear();
        match epoll::wait(&self.0, spare_capacity(&mut events.0), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        // `pop` takes from the back, and the oldest event should go first.
        events.0.reverse();
        Ok(())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Wakes a [`Poller`] from another thread or process.
#[derive(Debug)]
pub struct Alarm(OwnedFd);

impl Alarm {
    pub fn new(poller: &Poller, token: Token) -> io::Result<Self> {
        let alarm = Self::unwatched()?;
        poller.add(&alarm, token, Interest::InputEdge).map(|()| alarm)
    }

    /// Watch it with [`Interest::InputEdge`]. Every ring is an edge, and the counter has 64 bits,
    /// so nobody need ever read it.
    pub fn unwatched() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

wraps_fd!(Alarm);

/// A descriptor that leaves its poller when dropped, even if other processes hold copies.
#[derive(Debug)]
pub struct Watched<F: AsFd> {
    fd: F,
    poller: Poller,
    origin: Origin,
}

impl<F: AsFd> Deref for Watched<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.fd
    }
}

impl<F: AsFd> Drop for Watched<F> {
    fn drop(&mut self) {
        // A forked child shares the poller with its parent, which still needs the registration.
        if !self.origin.is_inherited() {
            self.poller.remove(&self.fd);
        }
    }
}
