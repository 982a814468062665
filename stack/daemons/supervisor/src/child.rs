//! One child process, from its start until it is reaped, and the pause before its successor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use offpath_os::poll::{Interest, Poller, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open, waitid,
};

/// A process that lived this long is restarted at once; others after a pause that doubles.
const STEADY: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) fn is_readable_by(fd: impl AsFd, limit: Instant) -> bool {
    let timeout = || Timespec::try_from(limit.saturating_duration_since(Instant::now())).ok();
    let wait = || poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout().as_ref());
    rustix::io::retry_on_intr(wait).is_ok_and(|ready| ready > 0)
}

/// It leads a process group, so it can be ended with its own children.
pub(crate) struct Child {
    process: std::process::Child,
    /// Readable once it has ended.
    pidfd: OwnedFd,
}

impl Child {
    /// Its end is an event with `token`.
    pub fn spawn(command: &mut Command, poller: &Poller, token: Token) -> io::Result<Self> {
        let mut process = command.spawn()?;
        let pidfd = pidfd_open(Pid::from_child(&process), PidfdFlags::empty()).map_err(Into::into);
        match pidfd.and_then(|it| poller.add(&it, token, Interest::Input).map(|()| it)) {
            Ok(pidfd) => Ok(Self { process, pidfd }),
            Err(error) => process.kill().and_then(|()| process.wait()).and(Err(error)),
        }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn has_ended_by(&self, limit: Instant) -> bool {
        is_readable_by(&self.pidfd, limit)
    }

    /// Whether it has ended, and not with status 0.
    pub fn has_failed(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::PidFd(self.pidfd.as_fd()), options).ok().flatten();
        status.is_some_and(|it| it.exit_status() != Some(0))
    }

    /// To its whole group. Until it is reaped, that id cannot pass to another.
    pub fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.process), signal);
    }

    /// Kills whatever is left of its group.
    pub fn reap(mut self) -> ExitStatus {
        self.signal(Signal::KILL);
        let _ = self.process.kill();
        self.process.wait().expect("it is our child")
    }
}

#[derive(Default)]
pub(crate) struct Restarts {
    pub count: u32,
    /// Short lives in a row.
    pub failures: u32,
}

impl Restarts {
    /// Counts a life of this length, and returns when the next may start.
    pub fn after(&mut self, age: Duration) -> Instant {
        self.count += 1;
        self.failures = if age < STEADY { self.failures + 1 } else { 0 };
        Instant::now() + (FIRST_PAUSE * ((1 << self.failures.min(16)) - 1)).min(LONGEST_PAUSE)
    }
}
