//! One registration, and when it is due an event: by level, by edge or once.

use std::ffi::c_short;
use std::os::fd::{AsFd, RawFd};
use std::sync::{Arc, Weak};

use libc::{EPOLLET, EPOLLONESHOT, epoll_event};
use offpath_os::clock::{NEVER, Nanos};
use rustix::event::epoll::EventData;

use super::{BELL, Registration, key};
use crate::Result;
use crate::poll::ALWAYS;
use crate::stream::{INPUT, OUTPUT, Progress, Stream};
use crate::table::{self, Entry};

pub struct Member {
    /// As in the kernel, a registration lasts until the last duplicate of its descriptor is closed.
    stream: Weak<Stream>,
    pub fd: RawFd,
    asked: epoll_event,
    pub is_hot: bool,
    /// It is kept all the same, as some programs add and delete a socket for every request.
    pub is_deleted: bool,
    /// Zero if it has just been asked for.
    pub last_event: Nanos,
    /// It was one-shot, and has had its event.
    pub is_spent: bool,
    /// The real socket may have events. Otherwise the kernel need not be asked.
    has_kernel_news: bool,
    seen: Progress,
    /// It has lacked room since its last edge for output.
    awaits_room: bool,
    has_edge: bool,
}

impl Member {
    pub fn new(
        stream: &Arc<Stream>,
        Registration { fd, event, .. }: Registration,
        is_spent: bool,
    ) -> Self {
        Self {
            stream: Arc::downgrade(stream),
            fd,
            asked: event,
            is_hot: false,
            is_deleted: false,
            last_event: 0,
            is_spent,
            has_kernel_news: true,
            seen: Progress::default(),
            awaits_room: false,
            has_edge: true,
        }
    }

    pub fn ask_for(&mut self, event: epoll_event) {
        (self.asked, self.last_event) = (event, 0);
        (self.is_deleted, self.is_spent, self.has_edge) = (false, false, true);
    }

    pub fn stream(&self) -> Option<(Arc<Stream>, RawFd)> {
        Some((self.stream.upgrade()?, self.fd))
    }

    /// Puts its bell in the hidden instance, which wakes that.
    pub fn ring_within(&self, hidden: impl AsFd) -> Result<()> {
        let Some(stream) = self.stream.upgrade() else { return Ok(()) };
        super::register(hidden, stream.bell(), EventData::new_u64(key(stream.id, BELL)))
    }

    pub fn hear_kernel(&mut self) {
        (self.has_kernel_news, self.has_edge) = (true, true);
    }

    fn interest(&self) -> c_short {
        if self.is_spent || self.is_deleted { 0 } else { self.asked.events as c_short | ALWAYS }
    }

    /// The events that it would report now. Those of a stream that is over are the kernel's to
    /// report.
    fn due(&mut self, stream: &Arc<Stream>) -> c_short {
        let interest = self.interest();
        let mut kernel = 0;
        if interest & INPUT != 0 {
            stream.join(self.fd);
        }
        if self.has_kernel_news || !stream.is_settled(interest) {
            if !self.locate(stream) {
                return 0;
            }
            kernel = stream.ask_kernel(self.fd);
            self.has_kernel_news = kernel & !OUTPUT != 0;
        }
        if interest == 0 || stream.is_over() {
            return 0;
        }
        // Progress is read first: an arrival between the two is then an edge next time, not lost.
        let (progress, events) = (stream.progress(), stream.events_since(self.fd, kernel));
        if interest & OUTPUT != 0 {
            self.awaits_room |= events & OUTPUT == 0 || progress.stalls != self.seen.stalls;
            self.has_edge |= events & OUTPUT != 0 && std::mem::take(&mut self.awaits_room);
        }
        self.has_edge |= (interest & INPUT != 0 && progress.input != self.seen.input)
            || progress.endings != self.seen.endings;
        self.seen = progress;
        let events = events & interest;
        self.has_edge &= events != 0;
        if self.has_edge || self.asked.events & EPOLLET as u32 == 0 { events } else { 0 }
    }

    pub fn has_event(&mut self) -> bool {
        self.stream.upgrade().is_some_and(|stream| self.due(&stream) != 0)
    }

    pub fn take_event(&mut self, stream: &Arc<Stream>) -> Option<epoll_event> {
        let events = self.due(stream);
        if events == 0 || !self.locate(stream) || stream.is_over() {
            return None;
        }
        self.has_edge = false;
        self.is_spent = self.asked.events & EPOLLONESHOT as u32 != 0;
        Some(epoll_event { events: (events as u16).into(), ..self.asked })
    }

    /// Asks to be rung, and gives the time until which a thread may now sleep for it: zero if it is
    /// due an event, or due to go back to the kernel.
    pub fn cool(&mut self) -> Nanos {
        let alarm = self.stream.upgrade().map_or(NEVER, |stream| {
            stream.arm(self.interest());
            let is_due = self.due(&stream) != 0 || stream.is_over();
            if is_due && self.locate(&stream) { 0 } else { stream.alarm() }
        });
        self.is_hot = alarm != NEVER;
        alarm
    }

    /// Makes sure that `fd` is the socket, by finding a duplicate if it was closed.
    pub fn locate(&mut self, stream: &Arc<Stream>) -> bool {
        let is_it = |(fd, entry): &(RawFd, Entry)| {
            matches!(entry, Entry::Stream(it) if Arc::ptr_eq(it, stream)) && stream.is_still_at(*fd)
        };
        let guess = table::get(self.fd).map(|entry| (self.fd, entry));
        let found = guess.filter(is_it).or_else(|| table::all().find(is_it));
        found.map(|(fd, _)| self.fd = fd).is_some()
    }
}
