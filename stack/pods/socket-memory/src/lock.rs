//! Lets one thread at a time, of all the processes that share a socket, use a direction of it.
//!
//! It is held for a copy, never for a wait. The word names its holder, so that one who is killed
//! does not keep it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use rustix::io::{Errno, Result};
use rustix::process::{Pid, test_kill_process};
use rustix::thread::{Timespec, nanosleep, sched_yield};

const YIELDS: u32 = 100;
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };
/// Stands for the other end or the broker, whose ids may be of another namespace.
pub(crate) const OUTSIDER: u32 = u32::MAX;
/// After this many naps, which is ten seconds or more, an outsider counts as dead.
const OUTSIDER_NAPS: u32 = 50_000;

pub struct Held<'a>(&'a AtomicU32);

/// For a thread of the end that the word belongs to.
#[inline]
pub fn hold(word: &AtomicU32, thread: u32) -> Result<Held<'_>> {
    if word.compare_exchange(0, thread, SeqCst, Relaxed).is_err() {
        contend(word, thread)?;
    }
    Ok(Held(word))
}

/// For anybody else on that end's kernel, who does not wait long: `EAGAIN` if it stays taken.
pub fn borrow(word: &AtomicU32) -> Result<Held<'_>> {
    for _ in 0..YIELDS {
        if word.compare_exchange(0, OUTSIDER, SeqCst, Relaxed).is_ok() {
            return Ok(Held(word));
        }
        sched_yield();
    }
    Err(Errno::AGAIN)
}

#[cold]
fn contend(word: &AtomicU32, me: u32) -> Result<()> {
    let mut tries = 0u32;
    loop {
        let is_free = match word.load(Relaxed) {
            // A signal handler has interrupted this thread's own use of the socket.
            holder if holder == me => return Err(Errno::DEADLK),
            0 => Some(0),
            OUTSIDER => (tries > OUTSIDER_NAPS).then_some(OUTSIDER),
            holder => (tries >= YIELDS && is_dead(holder)).then_some(holder),
        };
        if is_free.is_some_and(|holder| word.compare_exchange(holder, me, SeqCst, Relaxed).is_ok())
        {
            return Ok(());
        }
        tries = tries.saturating_add(1);
        if tries < YIELDS {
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
