//! U-NAPI: a waiting thread polls while that has lately paid, and then sleeps until it is rung.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::time::Duration;

use libc::sigset_t;
use offpath_os::clock::{self, Nanos};
use offpath_os::pace::{Pace, Pacer, Wait};

/// Long enough for a peer on another core to copy a few blocks and answer.
const SPIN: Nanos = 8_000;
/// After this many spins in vain, the peer is slow or needs this very core.
const MISSES: u32 = 4;
/// From then on, only one wait in this many tries.
const RETRY: u32 = 16;

thread_local! {
    static SPINS_IN_VAIN: Cell<u32> = const { Cell::new(0) };
    static PACER: Cell<Option<Pacer>> = const { Cell::new(None) };
}

/// Watches shared memory for a few microseconds, with no system call.
#[inline]
pub fn spin(is_ready: impl Fn() -> bool) -> bool {
    let misses = SPINS_IN_VAIN.get();
    if misses < MISSES || misses.is_multiple_of(RETRY) {
        let end = clock::now() + SPIN;
        loop {
            // Reading the clock takes longer than a look, so most turns do without.
            if (0..128).any(|_| is_ready()) {
                SPINS_IN_VAIN.set(0);
                return true;
            }
            if clock::now() > end {
                break;
            }
        }
    }
    SPINS_IN_VAIN.set(misses.wrapping_add(1));
    false
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Look,
    Sleep,
    GiveUp,
}

/// Paces one call of `poll` or `epoll_wait`.
///
/// A signal that came between two looks would run its handler without ending the call, and a
/// server would sleep through its order to stop. So signals are blocked from the second look on,
/// and let in only by the kernel's own wait.
pub struct Patience<'a> {
    deadline: Nanos,
    /// What the program has asked to wait with.
    mask: Option<&'a sigset_t>,
    /// With the mask that the thread had.
    waiting: Option<(Pacer, sigset_t)>,
}

impl<'a> Patience<'a> {
    pub fn new(deadline: Nanos, mask: Option<&'a sigset_t>) -> Self {
        Self { deadline, mask, waiting: None }
    }

    /// The signal mask for the kernel's wait.
    pub fn mask(&self) -> *const sigset_t {
        let mask = self.mask.or(self.waiting.as_ref().map(|(_, mask)| mask));
        mask.map_or(std::ptr::null(), |mask| mask)
    }

    /// How long to sleep, so as to be up by `alarm`.
    pub fn left(&self, alarm: Nanos) -> Option<Duration> {
        clock::until(self.deadline.min(alarm), clock::now())
    }

    /// What to do after a look that found nothing.
    pub fn step(&mut self) -> Step {
        let now = clock::now();
        if now >= self.deadline {
            return Step::GiveUp;
        }
        let (pacer, _) = self.waiting.get_or_insert_with(|| {
            let mut pacer = PACER.take().unwrap_or_else(|| Pacer::new(Wait::Yield, true));
            pacer.restart(now);
            (pacer, block_signals())
        });
        if pacer.next(now, false) == Pace::Sleep { Step::Sleep } else { Step::Look }
    }
}

impl Drop for Patience<'_> {
    fn drop(&mut self) {
        if let Some((mut pacer, mask)) = self.waiting.take() {
            pacer.next(clock::now(), true);
            PACER.set(Some(pacer));
            // SAFETY: the mask is the thread's earlier one.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut()) };
        }
    }
}

/// Gives the earlier mask.
fn block_signals() -> sigset_t {
    let (mut all, mut earlier) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: both point to signal sets, for which all zeroes is valid.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), earlier.as_mut_ptr());
        earlier.assume_init()
    }
}
