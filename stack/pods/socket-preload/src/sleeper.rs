//! A thread's ear for bells. They ring as edges, which only epoll can hear.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Weak};

use offpath_os::fork::Origin;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData};

use crate::Result;
use crate::hidden::Hidden;
use crate::stream::Stream;

thread_local! {
    static IDLE: Cell<Option<Sleeper>> = const { Cell::new(None) };
}

pub struct Sleeper {
    epoll: Hidden,
    origin: Origin,
    /// Bells stay registered from one wait to the next, until they ring for another thread.
    known: BTreeMap<u32, Weak<Stream>>,
    tidy_at: usize,
}

impl Sleeper {
    /// This thread's own. Return it with [`put_back`](Self::put_back).
    pub fn take() -> Result<Self> {
        let idle = IDLE.try_with(Cell::take).ok().flatten();
        if let Some(sleeper) = idle.filter(|sleeper| !sleeper.origin.is_inherited()) {
            return Ok(sleeper);
        }
        let epoll = Hidden::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        Ok(Self { epoll, origin: Origin::here(), known: BTreeMap::new(), tidy_at: 0 })
    }

    pub fn put_back(self) {
        let _ = IDLE.try_with(|idle| idle.set(Some(self)));
    }

    /// It is readable once a bell has rung.
    pub fn fd(&self) -> RawFd {
        self.epoll.as_fd().as_raw_fd()
    }

    pub fn listen_to(&mut self, stream: &Arc<Stream>) -> Result<()> {
        if self.known.contains_key(&stream.id) {
            return Ok(());
        }
        if self.known.len() >= self.tidy_at {
            self.known.retain(|_, stream| stream.strong_count() > 0);
            self.tidy_at = 2 * self.known.len() + 16;
        }
        crate::epoll::register(&self.epoll, stream.bell(), EventData::new_u64(stream.id.into()))?;
        self.known.insert(stream.id, Arc::downgrade(stream));
        Ok(())
    }

    /// Takes the rings so far, and stops listening to the bells that were not `awaited`.
    pub fn clear(&mut self, awaited: impl Fn(u32) -> bool) {
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((rung, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for id in rung.iter().map(|event| event.data.u64() as u32).filter(|&id| !awaited(id)) {
            if let Some(stream) = self.known.remove(&id).and_then(|stream| stream.upgrade()) {
                let _ = epoll::delete(&self.epoll, stream.bell().0);
            }
        }
    }
}
