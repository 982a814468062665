//! Starting one process, in a container or not, and following it to its end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use offpath_container::{Bundle, Container, Task, TaskSocket};
use offpath_os::poll::{Interest, Poller, Token};
use rustix::process::{Signal, pidfd_send_signal};

use crate::child::Child;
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
    task_socket: Option<TaskSocket>,
    /// If it was made for this process, and ends with it.
    pub container: Option<Container>,
}

impl Launched {
    fn spawn(
        command: &mut Command,
        task_socket: Option<TaskSocket>,
        poller: &Poller,
    ) -> io::Result<Self> {
        task_socket
            .iter()
            .try_for_each(|task_socket| poller.add(task_socket, TOKEN, Interest::InputEdge))?;
        Ok(Self { child: Child::spawn(command, poller, TOKEN)?, task_socket, container: None })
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
        let task_socket = match program {
            Some((program, input)) => TaskSocket::tie(
                &mut runtime,
                Some((&Task::like(&program.command)?, program.streams(input))),
            ),
            None => TaskSocket::tie(&mut runtime, None),
        };
        let launched = Self::spawn(&mut runtime, Some(task_socket?), poller)?;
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
        let task_socket = TaskSocket::tie(&mut runtime, Some((&task, streams)))?;
        Self::spawn(&mut runtime, Some(task_socket), poller)
    }

    /// The program's, or an idle entrypoint's. `None` while its container is being made.
    pub fn pid(&self) -> Option<u32> {
        self.task_socket
            .as_ref()
            .map_or(Some(self.child.id()), |task_socket| pid_of(task_socket.pidfd()?))
    }

    pub fn has_ended_by(&mut self, limit: Instant) -> bool {
        let has_ended = self.child.has_ended_by(limit);
        self.task_socket.iter_mut().for_each(TaskSocket::listen);
        has_ended
    }

    pub fn terminate(&self) {
        self.task_socket
            .as_ref()
            .map_or_else(|| self.child.signal(Signal::TERM), TaskSocket::terminate);
    }

    /// Kills the program. A runtime then clears up, and exits by itself.
    pub fn kill(&self) {
        let Some(task_socket) = &self.task_socket else { return self.child.signal(Signal::KILL) };
        task_socket.cut();
        let _ = task_socket.pidfd().map(|it| pidfd_send_signal(it, Signal::KILL));
    }

    /// Ends whatever is left of it. Returns how the program ended, or else how its runtime did.
    pub fn reap(self, bundle: Option<&Bundle>) -> ExitStatus {
        self.kill();
        let status = self.child.reap();
        if let (Some(bundle), Some(container), Some(_)) = (bundle, &self.container, status.signal())
        {
            bundle.delete(container);
        }
        self.task_socket.and_then(|task_socket| task_socket.status()).unwrap_or(status)
    }
}
