//! What the library knows of each descriptor.
//!
//! Every `read` and `write` of the program looks here, also in signal handlers, so looking takes no
//! lock. For a descriptor that is none of ours it takes two loads.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use offpath_os::clock;

use crate::epoll::Epoll;
use crate::holders::Holders;
use crate::socket::Socket;
use crate::stream::{Escape, Stream};

const PAGE: usize = 1024;
/// Linux's default for `fs.nr_open`. A socket with a higher number stays with the kernel.
pub const LIMIT: RawFd = 1 << 20;

#[derive(Clone)]
pub enum Entry {
    /// Its connections get what has been set on it.
    Listener {
        is_barred: bool,
    },
    /// One whose bytes go through the kernel.
    Socket(Arc<Socket>),
    Stream(Arc<Stream>),
    Epoll(Arc<Epoll>),
    /// One of the library's own.
    Hidden,
}

impl Entry {
    pub fn socket(&self) -> Option<&Arc<Socket>> {
        match self {
            Self::Socket(socket) => Some(socket),
            Self::Stream(stream) => Some(&stream.socket),
            _ => None,
        }
    }

    pub fn holders(&self) -> Option<&Holders> {
        if let Self::Epoll(epoll) = self {
            Some(&epoll.holders)
        } else {
            Some(&self.socket()?.holders)
        }
    }

    pub fn lose_descriptor(&self) {
        self.socket().inspect(|socket| _ = socket.descriptors.fetch_sub(1, Relaxed));
    }

    /// For a descriptor that will be used where the library cannot see it.
    pub fn escape(&self, fd: RawFd, how: Escape) {
        escape(|| std::iter::once((fd, self.clone(), how)));
    }
}

/// The same for several, whose peers are then waited for together.
pub fn escape<I: Iterator<Item = (RawFd, Entry, Escape)>>(all: impl Fn() -> I) {
    let mut since = None;
    for (fd, entry, how) in all() {
        entry.socket().inspect(|socket| socket.bar());
        let stream = match entry {
            Entry::Socket(socket) => socket.stream(),
            Entry::Stream(stream) => Some(stream),
            _ => None,
        };
        if let Some(stream) = stream {
            stream.escape(fd, how);
            since = Some(clock::now());
        }
    }
    let Some(since) = since else { return };
    // The peers may be here too.
    for (fd, entry) in self::all() {
        if matches!(&entry, Entry::Stream(stream) if stream.has_to_move()) {
            checked(fd);
        }
    }
    for (fd, entry, how) in all() {
        if let Entry::Stream(stream) = entry {
            stream.await_input(fd, how, since);
        }
    }
}

#[derive(Default)]
struct Slot {
    entry: AtomicPtr<Entry>,
    /// How many threads are cloning the entry just now.
    readers: AtomicU32,
}

/// Pages are made when first needed, and never freed.
static PAGES: [AtomicPtr<[Slot; PAGE]>; LIMIT as usize / PAGE] =
    [const { AtomicPtr::new(null_mut()) }; _];

#[inline]
fn page(number: usize) -> Option<&'static [Slot; PAGE]> {
    // SAFETY: a page lives for ever.
    unsafe { PAGES.get(number)?.load(Acquire).as_ref() }
}

#[inline]
fn occupied(fd: RawFd) -> Option<&'static Slot> {
    let slot = &page(fd as usize / PAGE)?[fd as usize % PAGE];
    (!slot.entry.load(Relaxed).is_null()).then_some(slot)
}

#[inline]
pub fn has(fd: RawFd) -> bool {
    occupied(fd).is_some()
}

#[inline]
pub fn get(fd: RawFd) -> Option<Entry> {
    let slot = occupied(fd)?;
    slot.readers.fetch_add(1, SeqCst);
    // SAFETY: whoever takes the entry out waits for its readers before freeing it.
    let entry = unsafe { slot.entry.load(SeqCst).as_ref() }.cloned();
    slot.readers.fetch_sub(1, Release);
    entry
}

/// The entry, brought up to date with what has been done behind the library's back.
#[inline]
pub fn checked(fd: RawFd) -> Option<Entry> {
    let entry = get(fd)?;
    if let Entry::Stream(stream) = &entry {
        if !stream.is_still_at(fd) {
            return forget_closed(fd);
        }
        if stream.is_over() {
            stream.socket.detach(stream, fd);
            return get(fd);
        }
    }
    Some(entry)
}

#[cold]
fn forget_closed(fd: RawFd) -> Option<Entry> {
    if crate::process::owns_memory() {
        set(fd, None).inspect(Entry::lose_descriptor);
    }
    None
}

#[inline]
pub fn stream(fd: RawFd) -> Option<Arc<Stream>> {
    if let Entry::Stream(stream) = checked(fd)? { Some(stream) } else { None }
}

/// Changes the entry only if it `is_old`, as another thread may be closing the descriptor.
pub fn replace(fd: RawFd, is_old: impl Fn(&Entry) -> bool, new: &Entry) -> bool {
    let Some(slot) = occupied(fd) else { return false };
    let new = Box::into_raw(Box::new(new.clone()));
    slot.readers.fetch_add(1, SeqCst);
    let old = slot.entry.load(SeqCst);
    // SAFETY: whoever takes the entry out waits for its readers before freeing it.
    let is_replaced = unsafe { old.as_ref() }.is_some_and(is_old)
        && slot.entry.compare_exchange(old, new, SeqCst, SeqCst).is_ok();
    slot.readers.fetch_sub(1, Release);
    slot.take_back(if is_replaced { old } else { new });
    is_replaced
}

/// Gives the entry that was there.
pub fn set(fd: RawFd, entry: Option<Entry>) -> Option<Entry> {
    let slot = if entry.is_some() { make_slot(fd)? } else { occupied(fd)? };
    let old = slot.entry.swap(entry.map_or(null_mut(), |it| Box::into_raw(Box::new(it))), SeqCst);
    slot.take_back(old)
}

impl Slot {
    /// `entry` is null, or came from `Box::into_raw` and is no longer in the table.
    fn take_back(&self, entry: *mut Entry) -> Option<Entry> {
        if entry.is_null() {
            return None;
        }
        while self.readers.load(SeqCst) != 0 {
            rustix::thread::sched_yield();
        }
        // SAFETY: nobody can reach it any more.
        Some(*unsafe { Box::from_raw(entry) })
    }
}

fn make_slot(fd: RawFd) -> Option<&'static Slot> {
    let number = fd as usize / PAGE;
    if PAGES.get(number)?.load(Acquire).is_null() {
        let new = Box::into_raw(Box::new(std::array::from_fn(|_| Slot::default())));
        if PAGES[number].compare_exchange(null_mut(), new, SeqCst, SeqCst).is_err() {
            // SAFETY: another thread was first, so this page is still ours alone.
            drop(unsafe { Box::from_raw(new) });
        }
    }
    Some(&page(number)?[fd as usize % PAGE])
}

/// The descriptors in a range that have an entry, in order.
pub fn within(range: RangeInclusive<RawFd>) -> impl Iterator<Item = (RawFd, Entry)> {
    let pages = (0..PAGES.len()).filter(|&number| page(number).is_some());
    let all = pages.flat_map(|number| (number * PAGE) as RawFd..((number + 1) * PAGE) as RawFd);
    all.filter(move |fd| range.contains(fd)).filter_map(|fd| Some((fd, get(fd)?)))
}

pub fn all() -> impl Iterator<Item = (RawFd, Entry)> {
    within(0..=LIMIT)
}

/// A forked child has none of the threads that were reading.
pub fn forget_readers() {
    let slots = (0..PAGES.len()).filter_map(page).flatten();
    for slot in slots.filter(|slot| slot.readers.load(Relaxed) != 0) {
        slot.readers.store(0, Relaxed);
    }
}
