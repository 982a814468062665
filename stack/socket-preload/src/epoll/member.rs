//! One registration, and when it is due an event: by level, by edge or once.

use std::ffi::c_short;
use std::os::fd::{AsFd, RawFd};
use std::sync::{Arc, Weak};

use libc::{EPOLLET, EPOLLONESHOT, epoll_event};
use offpath_os::clock::{self, NEVER, Nanos};
use rustix::event::epoll::EventData;

use super::{Epoll, NONE, Nap, Registration, key};
use crate::Result;
use crate::poll::{ALWAYS, Source};
use crate::socket::{INPUT, OUTPUT, Progress, Socket};
use crate::table::{self, Entry};

/// As in the kernel, a registration lasts until the last duplicate of its descriptor is closed.
enum Watched {
    Socket(Weak<Socket>),
    Epoll(Weak<Epoll>),
}

pub struct Member {
    watched: Watched,
    fd: RawFd,
    asked: epoll_event,
    pub is_hot: bool,
    pub last_event: Nanos,
    /// It was one-shot, and has had its event.
    is_spent: bool,
    /// The real socket may have events. Otherwise the kernel need not be asked.
    has_kernel_news: bool,
    seen: Progress,
    /// It has lacked room since its last edge for output.
    awaits_room: bool,
    has_edge: bool,
}

impl Member {
    pub fn new(Registration { fd, event, .. }: Registration, source: &Source) -> Self {
        let watched = match source {
            Source::Socket(socket) => Watched::Socket(Arc::downgrade(socket)),
            Source::Epoll(epoll) => Watched::Epoll(Arc::downgrade(epoll)),
        };
        Self {
            watched,
            fd,
            asked: event,
            is_hot: true,
            last_event: clock::now(),
            is_spent: false,
            has_kernel_news: true,
            seen: Progress::default(),
            awaits_room: false,
            has_edge: true,
        }
    }

    pub fn is_open(&self) -> bool {
        match &self.watched {
            Watched::Socket(socket) => socket.strong_count() > 0,
            Watched::Epoll(epoll) => epoll.strong_count() > 0,
        }
    }

    /// Puts its bell in the hidden instance, which wakes that.
    pub fn ring_within(&self, hidden: impl AsFd) -> Result<()> {
        let Some(socket) = self.socket() else { return Ok(()) };
        super::register(hidden, socket.bell(), EventData::new_u64(key(socket.id, NONE)))
    }

    /// What the program asked for, if the kernel can take the registration over as it stands.
    pub fn if_plain_at(&self, fd: RawFd) -> Option<epoll_event> {
        let is_plain =
            !self.is_spent && self.socket().is_some_and(|it| it.is_plain() && it.is_at(fd));
        is_plain.then_some(self.asked)
    }

    pub fn hear_kernel(&mut self) {
        (self.has_kernel_news, self.has_edge) = (true, true);
    }

    /// The events that it would report now.
    pub fn due(&mut self, activity: &mut u64) -> c_short {
        let interest = self.asked.events as c_short;
        let Some((progress, events)) = self.look().filter(|_| !self.is_spent) else { return 0 };
        self.awaits_room |= events & OUTPUT == 0 || progress.stalls != self.seen.stalls;
        let has_new_room = events & OUTPUT != 0 && std::mem::take(&mut self.awaits_room);
        if (interest & INPUT != 0 && progress.input != self.seen.input)
            || (interest & OUTPUT != 0 && has_new_room)
            || progress.endings != self.seen.endings
        {
            self.has_edge = true;
            *activity += 1;
        }
        self.seen = progress;
        let events = events & (interest | ALWAYS);
        self.has_edge &= events != 0;
        if self.has_edge || self.asked.events & EPOLLET as u32 == 0 { events } else { 0 }
    }

    pub fn take_event(&mut self, activity: &mut u64) -> Option<epoll_event> {
        let events = self.due(activity);
        if events == 0 || self.socket().is_some_and(|socket| !self.locate(&socket)) {
            return None;
        }
        self.has_edge = false;
        self.is_spent = self.asked.events & EPOLLONESHOT as u32 != 0;
        Some(epoll_event { events: (events as u16).into(), ..self.asked })
    }

    /// Asks to be rung, and gives the time until which a thread may now sleep for it: zero if it is
    /// due an event. A nested instance stays hot, since a wait on it alone can take its rings.
    pub fn cool(&mut self, activity: &mut u64, naps: &mut Vec<Nap>) -> Nanos {
        if self.is_spent || !self.is_open() {
            self.is_hot = false;
            return NEVER;
        }
        let interest = self.asked.events as c_short;
        let alarm = match &self.watched {
            Watched::Socket(it) => {
                it.upgrade().inspect(|it| it.arm(interest)).map(|it| it.alarm(interest))
            }
            Watched::Epoll(it) => {
                it.upgrade().and_then(|it| it.nap()).map(|it| naps.push_mut(it).alarm)
            }
        };
        let alarm = if self.due(activity) == 0 { alarm.unwrap_or(NEVER) } else { 0 };
        self.is_hot = alarm != NEVER || matches!(self.watched, Watched::Epoll(_));
        alarm
    }

    /// Progress is read first: an arrival between the two is then an edge next time, not lost.
    fn look(&mut self) -> Option<(Progress, c_short)> {
        if let Watched::Epoll(epoll) = &self.watched {
            let epoll = epoll.upgrade()?;
            let events = epoll.events(self.fd) & INPUT;
            return Some((Progress { input: epoll.activity(), ..Progress::default() }, events));
        }
        let socket = self.socket()?;
        let mut kernel = 0;
        if self.has_kernel_news || !socket.is_settled() {
            kernel = self.locate(&socket).then(|| socket.ask_kernel(self.fd))?;
            self.has_kernel_news = kernel & !OUTPUT != 0;
        }
        Some((socket.progress(), socket.events(kernel)))
    }

    fn socket(&self) -> Option<Arc<Socket>> {
        if let Watched::Socket(socket) = &self.watched { socket.upgrade() } else { None }
    }

    /// Makes sure that `fd` is the socket, by finding a duplicate if it was closed.
    fn locate(&mut self, socket: &Arc<Socket>) -> bool {
        let holds = |&fd: &RawFd| matches!(table::checked(fd), Some(Entry::Socket(it)) if Arc::ptr_eq(&it, socket));
        let is_ours = |entry| matches!(entry, Entry::Socket(it) if Arc::ptr_eq(&it, socket));
        let duplicates = table::within(0..=table::LIMIT);
        let duplicates = duplicates.filter_map(|(fd, entry)| is_ours(entry).then_some(fd));
        let found = std::iter::once(self.fd).chain(duplicates).find(holds);
        found.map(|fd| self.fd = fd).is_some()
    }
}
