//! The library's own descriptors, kept where the program will not meet them.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Result;
use crate::table::{self, Entry};

/// The kernel's table of descriptors grows to the highest in use, and every `fork` copies it.
const HIGHEST_START: u64 = 4096;

/// The hooks refuse to close or replace it.
#[derive(Debug)]
pub struct Hidden<T: AsFd = OwnedFd>(T);

impl<T: AsFd + From<OwnedFd>> Hidden<T> {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let moved = move_up(&fd)?;
        if moved.as_raw_fd() >= table::LIMIT {
            return Err(Errno::MFILE);
        }
        table::set(moved.as_raw_fd(), Some(Entry::Hidden));
        Ok(Self(moved.into()))
    }
}

/// A program with a low limit has counted on every number below it, so ours go above if they can.
/// A descriptor stays usable there once the limit is back.
fn move_up(fd: &OwnedFd) -> Result<OwnedFd> {
    static LIMIT: Mutex<()> = Mutex::new(());
    let only_one_raises = LIMIT.try_lock();
    let limit = getrlimit(Resource::Nofile);
    let soft = limit.current.unwrap_or(u64::MAX);
    if only_one_raises.is_ok() && soft <= HIGHEST_START && limit.current != limit.maximum {
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
        let moved = fcntl_dupfd_cloexec(fd, soft as RawFd);
        setrlimit(Resource::Nofile, limit)?;
        return moved;
    }
    fcntl_dupfd_cloexec(fd, (soft / 2).min(HIGHEST_START) as RawFd)
}

impl<T: AsFd> Deref for Hidden<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for Hidden<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for Hidden<T> {
    fn drop(&mut self) {
        table::set(self.0.as_fd().as_raw_fd(), None);
    }
}
