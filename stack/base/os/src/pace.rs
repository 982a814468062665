//! Decides, after each pass of an event loop, whether to go round again or sleep.

use serde::{Deserialize, Serialize};

use crate::clock::{self, MILLISECOND, Nanos, SECOND};

/// About what a sleep and a wake-up cost; spinning for longer cannot pay.
const SPIN: Nanos = 30_000;
/// How long a loop that lives on shared memory may ignore its sockets.
const SOCKET_INTERVAL: Nanos = MILLISECOND;
/// The same while some of its channels are heard only by their doorbells.
const DOORBELL_INTERVAL: Nanos = 50_000;

/// Enough for the other processes on the core to have had their turns.
const YIELDS: u32 = 8;
const FIRST_LINGER: Nanos = 25_000;
/// About the time in which a batch of requests passes through every process of a busy app.
const LONGEST_LINGER: Nanos = 500_000;
/// A yield that takes this long has handed a whole time slice to a process that never waits.
const SLOW_YIELD: Nanos = 2 * MILLISECOND;
/// A yield that takes this long has switched to another process and back.
const SWITCH: Nanos = 1500;
/// After this many of those in one wait, a loop is only in the way of the one that has the work.
const SWITCHES: u32 = 12;
/// How many waits then begin with a sleep, before yielding gets another try.
const SLEEPS: u32 = 16;
const FIRST_ABSTENTION: Nanos = 4 * MILLISECOND;
const LONGEST_ABSTENTION: Nanos = 8 * SECOND;

/// What a loop does when it runs out of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    /// Sleep at once.
    Sleep,
    /// Offer the core to others a few times, then sleep: right when processes share cores. Work
    /// that comes meanwhile needs no doorbell, and no idle core has to be woken for it.
    Yield,
    /// Spin briefly, then sleep: right with a core to itself.
    Spin,
    /// Never sleep.
    Poll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Make another pass.
    Continue,
    /// Look at the sockets without blocking, then make another pass.
    Peek,
    /// Arm the doorbells and block.
    Sleep,
}

/// Beside a process that computes without pause, each yield costs milliseconds, whereas a sleeper
/// gets the core back at once. So a slow yield stops yielding, for longer each time it recurs.
#[derive(Debug, Default)]
struct Yields {
    left: u32,
    /// How long after its last work it goes on yielding, even with none left.
    linger: Nanos,
    has_slept: bool,
    /// In this wait.
    switches: u32,
    sleeps_left: u32,
    abstain_until: Nanos,
    abstention: Nanos,
}

impl Yields {
    /// On a core with nothing else to run, the yields are over in a moment, and waking an idle
    /// core takes tens of microseconds. So, like KVM's halt polling, a loop lingers for longer when
    /// its sleeps turn out short, and stops when they are long.
    #[inline]
    fn found_work(&mut self, idle: Nanos) {
        if std::mem::take(&mut self.switches) >= SWITCHES && self.has_slept {
            self.sleeps_left = SLEEPS;
        } else if self.has_slept {
            self.sleeps_left = self.sleeps_left.saturating_sub(1);
        }
        if std::mem::take(&mut self.has_slept) {
            let longer = (2 * self.linger).clamp(FIRST_LINGER, LONGEST_LINGER);
            self.linger = if idle < LONGEST_LINGER { longer } else { self.linger / 2 };
        }
    }

    fn take(&mut self, now: Nanos, idle: Nanos) -> bool {
        let is_in_the_way = self.switches >= SWITCHES || self.sleeps_left > 0;
        if is_in_the_way || (self.left == 0 && idle >= self.linger) || now < self.abstain_until {
            self.has_slept = true;
            return false;
        }
        self.left = self.left.saturating_sub(1);
        let before = clock::now();
        rustix::thread::sched_yield();
        self.record(before, clock::now());
        true
    }

    fn record(&mut self, before: Nanos, after: Nanos) {
        self.switches += u32::from(after - before > SWITCH);
        if after - before > SLOW_YIELD {
            let recurs = before - self.abstain_until < 5 * SLOW_YIELD + self.abstention / 4;
            self.abstention = if recurs { 4 * self.abstention } else { 0 };
            self.abstention = self.abstention.clamp(FIRST_ABSTENTION, LONGEST_ABSTENTION);
            self.abstain_until = after + self.abstention;
        }
    }
}

#[derive(Debug)]
pub struct Pacer {
    yields: Yields,
    wait: Wait,
    on_sockets: bool,
    socket_interval: Nanos,
    last_work: Nanos,
    last_peek: Nanos,
    /// When the last pass began, if it found work.
    busy_since: Option<Nanos>,
    busy: Nanos,
}

impl Pacer {
    /// `on_sockets` says that data, and not only control, arrives through sockets.
    pub fn new(wait: Wait, on_sockets: bool) -> Self {
        let socket_interval = SOCKET_INTERVAL;
        let (yields, last_work, last_peek, busy_since, busy) = Default::default();
        Self { wait, yields, on_sockets, socket_interval, last_work, last_peek, busy_since, busy }
    }

    #[inline]
    pub fn heed_doorbells(&mut self, is_heeding: bool) {
        self.socket_interval = if is_heeding { DOORBELL_INTERVAL } else { SOCKET_INTERVAL };
    }

    /// How long the passes that found work have taken. No loop waits after such a pass, so each
    /// ends when the next begins.
    pub fn busy(&self) -> Nanos {
        self.busy
    }

    /// Starts the spinning or yielding afresh.
    #[inline]
    pub fn restart(&mut self, now: Nanos) {
        self.yields.left = YIELDS;
        self.last_work = now;
    }

    /// For loops that may go long without calling [`next`](Self::next).
    #[inline]
    pub fn is_peek_due(&mut self, now: Nanos) -> bool {
        let is_due = now - self.last_peek >= self.socket_interval;
        if is_due {
            self.last_peek = now;
        }
        is_due
    }

    #[inline]
    pub fn next(&mut self, now: Nanos, worked: bool) -> Pace {
        if let Some(since) = std::mem::replace(&mut self.busy_since, worked.then_some(now)) {
            self.busy += now - since;
        }
        if worked {
            self.yields.found_work(now - self.last_work);
            self.restart(now);
        }
        let stay_awake = match self.wait {
            Wait::Sleep => worked,
            Wait::Yield => worked || self.yields.take(now, now - self.last_work),
            Wait::Spin => now - self.last_work < SPIN,
            Wait::Poll => true,
        };
        if stay_awake && !self.on_sockets && now - self.last_peek < self.socket_interval {
            return Pace::Continue;
        }
        self.last_peek = now;
        if stay_awake { Pace::Peek } else { Pace::Sleep }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_sleeps_when_it_says() {
        let sleeps_after = |wait, idle| {
            let mut pacer = Pacer::new(wait, false);
            assert_ne!(pacer.next(MILLISECOND, true), Pace::Sleep);
            pacer.next(MILLISECOND + idle, false) == Pace::Sleep
        };
        assert!(sleeps_after(Wait::Sleep, 0));
        assert!(!sleeps_after(Wait::Spin, SPIN - 1));
        assert!(sleeps_after(Wait::Spin, SPIN));
        assert!(!sleeps_after(Wait::Poll, 1000 * SPIN));
    }

    #[test]
    fn yielding_stops_for_longer_while_yields_stay_slow() {
        let mut yields = Yields { left: YIELDS, ..Yields::default() };
        yields.record(SECOND, SECOND + SLOW_YIELD);
        assert_eq!(yields.abstain_until, 0);
        let mut slow_yield_after = |gap| {
            let before = yields.abstain_until + gap;
            yields.record(before, before + 2 * SLOW_YIELD);
            assert!(!yields.take(yields.abstain_until - 1, 0));
            yields.abstention
        };
        assert_eq!(slow_yield_after(SECOND), FIRST_ABSTENTION);
        assert_eq!(slow_yield_after(0), 4 * FIRST_ABSTENTION);
        assert_eq!((0..10).map(|_| slow_yield_after(0)).last(), Some(LONGEST_ABSTENTION));
        assert_eq!(slow_yield_after(LONGEST_ABSTENTION), FIRST_ABSTENTION);
    }

    #[test]
    fn a_loop_lingers_while_its_sleeps_are_short() {
        let mut yields = Yields::default();
        let mut linger_after = |sleeps, idle| {
            for _ in 0..sleeps {
                assert!(!yields.take(0, LONGEST_LINGER));
                yields.found_work(idle);
            }
            yields.linger
        };
        assert_eq!(linger_after(1, FIRST_LINGER), FIRST_LINGER);
        assert_eq!(linger_after(10, FIRST_LINGER), LONGEST_LINGER);
        assert_eq!(linger_after(20, SECOND), 0);
    }

    #[test]
    fn a_loop_that_was_in_the_way_sleeps_at_once_for_a_while() {
        let mut yields = Yields { left: YIELDS, ..Yields::default() };
        (0..SWITCHES).for_each(|_| yields.record(0, 2 * SWITCH));
        for _ in 0..=SLEEPS {
            assert!(!yields.take(0, 0));
            yields.found_work(SECOND);
        }
        assert!(yields.take(0, 0));
    }

    #[test]
    fn only_passes_with_work_count_as_busy() {
        let mut pacer = Pacer::new(Wait::Poll, false);
        for (now, worked) in [(10, false), (100, true), (103, true), (107, false), (900, false)] {
            pacer.next(now, worked);
        }
        assert_eq!(pacer.busy(), 7);
    }

    #[test]
    fn a_busy_loop_still_looks_at_its_sockets() {
        let mut pacer = Pacer::new(Wait::Sleep, false);
        assert_eq!(pacer.next(1, true), Pace::Continue);
        assert_eq!(pacer.next(SOCKET_INTERVAL, true), Pace::Peek);
    }
}
