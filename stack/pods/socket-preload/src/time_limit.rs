//! U-NAPI: a waiting thread polls while that has lately paid, and then sleeps until it is rung.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::time::Duration;

use libc::sigset_t;
use offpath_os::clock::{self, Nanos};

/// Long enough for a peer on another core to copy a few blocks and answer.
const SPIN: Nanos = 8_000;
/// A few times what it costs to sleep, and to wake an idle core.
const POLL: Nanos = 200_000;
/// A yield that takes this long has run another process, which the polling has taken time from.
const BUSY_YIELD: Nanos = 4_000;
const BUSY_YIELDS: u32 = 2;
/// One that takes this long has lost a time slice, where a sleeper would have been woken at once.
const SLOW_YIELD: Nanos = 2 * clock::MILLISECOND;

/// Whether a way of waiting has lately paid.
#[derive(Clone, Copy)]
struct Record {
    misses: u32,
    skipped: u32,
}

impl Record {
    const NEW: Self = Self { misses: 0, skipped: 0 };
    /// After this many in a row, it lets waits pass between tries: twice as many each time.
    const FORGIVEN: u32 = 3;
    const MOST_SKIPPED: u32 = 128;

    fn is_due(record: &Cell<Self>) -> bool {
        let Self { misses, skipped } = record.get();
        let pause = misses.checked_sub(Self::FORGIVEN).map_or(0, |it| 2 << it.min(8));
        let is_due = skipped >= pause.min(Self::MOST_SKIPPED);
        record.set(Self { misses, skipped: if is_due { 0 } else { skipped + 1 } });
        is_due
    }

    /// One success does not make up for many misses.
    fn note(record: &Cell<Self>, has_paid: bool) {
        let misses = record.get().misses;
        let misses = if has_paid { misses / 2 } else { (misses + 1).min(Self::FORGIVEN + 8) };
        record.set(Self { misses, skipped: 0 });
    }
}

thread_local! {
    static SPINS: Cell<Record> = const { Cell::new(Record::NEW) };
    static POLLS: Cell<Record> = const { Cell::new(Record::NEW) };
}

/// Watches shared memory for a few microseconds, with no system call.
#[inline]
pub fn spin(is_ready: impl Fn() -> bool) -> bool {
    if !SPINS.with(Record::is_due) {
        return false;
    }
    let end = clock::now() + SPIN;
    let has_paid = loop {
        // Reading the clock takes longer than a look, so most turns do without.
        let is_ready = (0..128).any(|_| is_ready());
        if is_ready || clock::now() > end {
            break is_ready;
        }
    };
    SPINS.with(|record| Record::note(record, has_paid));
    has_paid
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
pub struct TimeLimit<'a> {
    deadline: Nanos,
    /// What the program has asked to wait with.
    mask: Option<&'a sigset_t>,
    /// The mask that the thread had, once it has been changed.
    blocked: Option<sigset_t>,
    /// Until when it polls, and how many more yields to others it may make.
    polling: Option<(Nanos, u32)>,
    has_begun: bool,
}

impl<'a> TimeLimit<'a> {
    pub fn new(deadline: Nanos, mask: Option<&'a sigset_t>) -> Self {
        Self { deadline, mask, blocked: None, polling: None, has_begun: false }
    }

    /// The signal mask for the kernel's wait.
    pub fn mask(&self) -> *const sigset_t {
        self.mask.or(self.blocked.as_ref()).map_or(std::ptr::null(), |mask| mask)
    }

    /// How to begin, when shared memory has nothing: with a look only if more are to follow.
    pub fn first_step(&mut self) -> Step {
        let now = clock::now();
        if now < self.deadline && POLLS.with(Record::is_due) {
            self.polling = Some((now + POLL, BUSY_YIELDS));
        }
        self.has_begun = true;
        if self.polling.is_some() || now >= self.deadline { Step::Look } else { Step::Sleep }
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
        if !self.has_begun {
            self.first_step();
        }
        self.blocked.get_or_insert_with(block_signals);
        let Some((until, busy_yields)) = &mut self.polling else { return Step::Sleep };
        if now >= *until || *busy_yields == 0 {
            self.stop_polling(false);
            return Step::Sleep;
        }
        rustix::thread::sched_yield();
        let took = clock::now() - now;
        *busy_yields -= u32::from(took > BUSY_YIELD);
        if took > SLOW_YIELD {
            self.stop_polling(false);
        }
        Step::Look
    }

    fn stop_polling(&mut self, has_paid: bool) {
        if self.polling.take().is_some() {
            POLLS.with(|record| Record::note(record, has_paid));
        }
    }
}

impl Drop for TimeLimit<'_> {
    fn drop(&mut self) {
        if let Some(mask) = self.blocked {
            self.stop_polling(true);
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
