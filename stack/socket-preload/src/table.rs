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

use crate::epoll::{Early, Epoll};
use crate::socket::Socket;

const PAGE: usize = 1024;
/// Linux's default for `fs.nr_open`. A socket with a higher number stays with the kernel.
pub const LIMIT: RawFd = 1 << 20;

#[derive(Clone)]
pub enum Entry {
    /// A TCP socket on which `connect` has not been called.
    Unconnected(Arc<Early>),
    Socket(Arc<Socket>),
    Epoll(Arc<Epoll>),
    /// One of the library's own.
    Hidden,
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

/// The entry, unless it is for a socket that the program has closed without telling libc. For a
/// plain one that makes no difference, and is not worth a system call.
#[inline]
pub fn checked(fd: RawFd) -> Option<Entry> {
    let entry = get(fd)?;
    if matches!(&entry, Entry::Socket(socket) if !socket.is_plain() && !socket.is_still_at(fd)) {
        if crate::process::owns_memory() {
            set(fd, None);
        }
        return None;
    }
    Some(entry)
}

/// The socket, if reads and writes of it need the library.
#[inline]
pub fn socket(fd: RawFd) -> Option<Arc<Socket>> {
    match checked(fd)? {
        Entry::Socket(socket) if !socket.is_plain() => Some(socket),
        _ => None,
    }
}

/// Gives the entry that was there.
pub fn set(fd: RawFd, entry: Option<Entry>) -> Option<Entry> {
    let slot = if entry.is_some() { make_slot(fd)? } else { occupied(fd)? };
    let old = slot.entry.swap(entry.map_or(null_mut(), |it| Box::into_raw(Box::new(it))), SeqCst);
    if old.is_null() {
        return None;
    }
    while slot.readers.load(SeqCst) != 0 {
        rustix::thread::sched_yield();
    }
    // SAFETY: it came from `Box::into_raw`, and nobody can reach it any more.
    Some(*unsafe { Box::from_raw(old) })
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

/// A forked child has none of the threads that were reading.
pub fn forget_readers() {
    let slots = (0..PAGES.len()).filter_map(page).flatten();
    for slot in slots.filter(|slot| slot.readers.load(Relaxed) != 0) {
        slot.readers.store(0, Relaxed);
    }
}
