//! One life of one replica.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use offpath_control::elastic::ReplicaId;
use rustix::process::{Signal, pidfd_send_signal};

use super::launch::{Launched, pid_of};
use crate::GRACE;
use crate::child::is_readable_by;

/// How long a runtime or INIT gets to report the death of a process that has been killed.
pub(super) const CLEARING: Duration = Duration::from_secs(10);

pub(super) enum Body {
    Launched(Launched),
    /// A child of INIT, with its pidfd once INIT has sent that.
    Forked(Option<OwnedFd>),
}

/// Each but `Serving` must be over by its time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Starting(Instant),
    Serving,
    Stopping(Instant),
    Killed(Instant),
}

pub(super) struct Replica {
    pub id: ReplicaId,
    pub body: Body,
    pub phase: Phase,
    pub born: Instant,
    pub has_served: bool,
    /// Whether its end is no failure.
    pub is_retired: bool,
}

impl Replica {
    pub fn due(&self) -> Option<Instant> {
        match self.phase {
            Phase::Serving => None,
            Phase::Starting(due) | Phase::Stopping(due) | Phase::Killed(due) => Some(due),
        }
    }

    /// Whether it counts towards those that are wanted.
    pub fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Starting(_) | Phase::Serving)
    }

    pub fn pid(&self) -> Option<u32> {
        match &self.body {
            Body::Launched(launched) => launched.pid(),
            Body::Forked(pidfd) => pid_of(pidfd.as_ref()?.as_fd()),
        }
    }

    fn signal(&self, signal: Signal, ours: fn(&Launched)) {
        match &self.body {
            Body::Launched(launched) => ours(launched),
            Body::Forked(pidfd) => {
                let _ = pidfd.as_ref().map(|it| pidfd_send_signal(it, signal));
            }
        }
    }

    pub fn retire(&mut self) {
        if self.is_active() {
            self.signal(Signal::TERM, Launched::terminate);
            (self.phase, self.is_retired) = (Phase::Stopping(Instant::now() + GRACE), true);
        }
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL, Launched::kill);
        self.phase = Phase::Killed(Instant::now() + CLEARING);
    }

    pub fn await_end(&mut self, limit: Instant) {
        let _ = match &mut self.body {
            Body::Launched(launched) => launched.has_ended_by(limit),
            Body::Forked(pidfd) => pidfd.as_ref().is_some_and(|it| is_readable_by(it, limit)),
        };
    }
}
