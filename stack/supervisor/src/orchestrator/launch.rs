//! Starting one process, in a container or not, and following it to its end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Instant;

use offpath_container::{Bundle, Container, Task, Tether};
use offpath_os::poll::{Interest, Poller, Token};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};

use crate::process::is_readable_by;
use crate::program::Program;

/// Any event only has the supervisor look at everything again.
pub(super) const TOKEN: Token = Token::new(crate::PROCESS, 0);

/// In our namespace, whichever the process is in.
pub(super) fn pid_of(pidfd: BorrowedFd) -> Option<u32> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok()
}

/// A child of ours: the program itself, or the runtime that attends it in a container.
pub(super) struct Launched {
    child: Child,
    /// Readable once the child has ended.
    pidfd: OwnedFd,
    tether: Option<Tether>,
    /// If it was made for this process, and ends with it.
    pub container: Option<Container>,
}

impl Launched {
    fn spawn(command: &mut Command, tether: Option<Tether>, poller: &Poller) -> io::Result<Self> {
        tether.iter().try_for_each(|tether| poller.add(tether, TOKEN, Interest::InputEdge))?;
        let mut child = command.spawn()?;
        let watched = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).map_err(Into::into);
        match watched.and_then(|it| poller.add(&it, TOKEN, Interest::Input).map(|()| it)) {
            Ok(pidfd) => Ok(Self { child, pidfd, tether, container: None }),
            Err(error) => child.kill().and_then(|()| child.wait()).and(Err(error)),
        }
    }

    pub fn plain(program: &mut Command, poller: &Poller) -> io::Result<Self> {
        Self::spawn(program.process_group(0).stdin(Stdio::null()), None, poller)
    }

    /// Makes a container for `program` and its standard input, or else an idle one.
    pub fn cold(
        bundle: &Bundle,
        program: Option<(&Program, BorrowedFd)>,
        poller: &Poller,
    ) -> io::Result<Self> {
        let (mut runtime, container) = bundle.run();
        let tether = match program {
            Some((program, input)) => Tether::tie(
                &mut runtime,
                Some((&Task::like(&program.command)?, program.streams(input))),
            ),
            None => Tether::tie(&mut runtime, None),
        };
        let launched = Self::spawn(&mut runtime, Some(tether?), poller)?;
        Ok(Self { container: Some(container), ..launched })
    }

    pub fn warm(
        bundle: &Bundle,
        container: &Container,
        program: &Program,
        poller: &Poller,
    ) -> io::Result<Self> {
        let (mut runtime, nothing) = (bundle.exec(container), File::open("/dev/null")?);
        let (task, streams) = (Task::like(&program.command)?, program.streams(nothing.as_fd()));
        let tether = Tether::tie(&mut runtime, Some((&task, streams)))?;
        Self::spawn(&mut runtime, Some(tether), poller)
    }

    /// The program's, or an idle keeper's. `None` while its container is being made.
    pub fn pid(&self) -> Option<u32> {
        self.tether.as_ref().map_or(Some(self.child.id()), |tether| pid_of(tether.pidfd()?))
    }

    pub fn has_ended_by(&mut self, limit: Instant) -> bool {
        let has_ended = is_readable_by(&self.pidfd, limit);
        self.tether.iter_mut().for_each(Tether::listen);
        has_ended
    }

    fn signal_child(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }

    pub fn terminate(&self) {
        self.tether.as_ref().map_or_else(|| self.signal_child(Signal::TERM), Tether::terminate);
    }

    /// Kills the program. A runtime then clears up, and exits by itself.
    pub fn kill(&self) {
        let Some(tether) = &self.tether else { return self.signal_child(Signal::KILL) };
        tether.cut();
        let _ = tether.pidfd().map(|it| pidfd_send_signal(it, Signal::KILL));
    }

    /// Ends whatever is left of it. Returns how the program ended, or else how its runtime did.
    pub fn bury(mut self, bundle: Option<&Bundle>) -> ExitStatus {
        self.kill();
        self.signal_child(Signal::KILL);
        let _ = self.child.kill();
        let status = self.child.wait().expect("it is our child");
        if let (Some(bundle), Some(container), Some(_)) = (bundle, &self.container, status.signal())
        {
            bundle.delete(container);
        }
        self.tether.and_then(|tether| tether.status()).unwrap_or(status)
    }
}
