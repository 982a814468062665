//! Lets one thread at a time, of all the processes that share a socket, use a direction of it.
//!
//! It is held for a copy, never for a wait. The word names its holder, so that one who is killed
//! does not keep it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use rustix::thread::{Timespec, nanosleep, sched_yield};

use crate::{Result, process};

const YIELDS: u32 = 100;
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

pub struct Held<'a>(&'a AtomicU32);

#[inline]
pub fn hold(word: &AtomicU32) -> Result<Held<'_>> {
    let me = process::thread();
    if word.compare_exchange(0, me, Acquire, Relaxed).is_err() {
        contend(word, me)?;
    }
    Ok(Held(word))
}

#[cold]
fn contend(word: &AtomicU32, me: u32) -> Result<()> {
    let mut tries = 0;
    loop {
        let holder = word.load(Relaxed);
        if holder == me {
            // A signal handler has interrupted this thread's own use of the socket.
            return Err(Errno::DEADLK);
        }
        let is_free = holder == 0 || (tries == YIELDS && is_dead(holder));
        if is_free && word.compare_exchange(holder, me, Acquire, Relaxed).is_ok() {
            return Ok(());
        }
        if tries < YIELDS {
            tries += 1;
            sched_yield();
        } else {
            let _ = nanosleep(&NAP);
        }
    }
}

fn is_dead(thread: u32) -> bool {
    let is_zombie = || {
        let stat = std::fs::read_to_string(format!("/proc/{thread}/stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with('Z'))
    };
    let thread = i32::try_from(thread).ok().and_then(Pid::from_raw);
    thread.is_none_or(|thread| test_kill_process(thread) == Err(Errno::SRCH) || is_zombie())
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}
