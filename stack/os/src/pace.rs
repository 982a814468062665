//! Decides, after each pass of an event loop, whether to go round again or sleep.

use serde::{Deserialize, Serialize};

use crate::clock::{MILLISECOND, Nanos};

/// About what a sleep and a wake-up cost; spinning for longer cannot pay.
const SPIN: Nanos = 30_000;
/// How long a loop that lives on shared memory may ignore its sockets.
const SOCKET_INTERVAL: Nanos = MILLISECOND;

/// What a loop does when it runs out of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    /// Sleep at once: right when processes share cores.
    Sleep,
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

#[derive(Debug)]
pub struct Pacer {
    wait: Wait,
    socket_interval: Nanos,
    last_work: Nanos,
    last_peek: Nanos,
}

impl Pacer {
    /// `on_sockets` says that data, and not only control, arrives through sockets.
    pub fn new(wait: Wait, on_sockets: bool) -> Self {
        let socket_interval = if on_sockets { 0 } else { SOCKET_INTERVAL };
        Self { wait, socket_interval, last_work: 0, last_peek: 0 }
    }

    /// Starts the spin period afresh.
    #[inline]
    pub fn restart(&mut self, now: Nanos) {
        self.last_work = now;
    }

    /// For loops that may go long without calling [`next`](Self::next). True at most once in each
    /// millisecond.
    #[inline]
    pub fn is_peek_due(&mut self, now: Nanos) -> bool {
        let is_due = now - self.last_peek >= SOCKET_INTERVAL;
        if is_due {
            self.last_peek = now;
        }
        is_due
    }

    #[inline]
    pub fn next(&mut self, now: Nanos, worked: bool) -> Pace {
        if worked {
            self.last_work = now;
        }
        let stay_awake = match self.wait {
            Wait::Sleep => worked,
            Wait::Spin => now - self.last_work < SPIN,
            Wait::Poll => true,
        };
        if stay_awake && now - self.last_peek < self.socket_interval {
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
    fn a_busy_loop_still_looks_at_its_sockets() {
        let mut pacer = Pacer::new(Wait::Sleep, false);
        assert_eq!(pacer.next(1, true), Pace::Continue);
        assert_eq!(pacer.next(SOCKET_INTERVAL, true), Pace::Peek);
    }
}
