//! The caller's end of the socket to an entrypoint, and what the two say.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use offpath_control::blob;
use offpath_os::socket::Connection;
use serde::{Deserialize, Serialize};

/// A program for an entrypoint to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    program: OsString,
    arguments: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    directory: OsString,
}

impl Task {
    /// What `command` would run outside.
    pub fn like(command: &Command) -> io::Result<Self> {
        let mut env = BTreeMap::from_iter(std::env::vars_os());
        // Any other folder is read-only.
        env.remove(&OsString::from("TMPDIR"));
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => env.insert(name.into(), value.into()),
                None => env.remove(name),
            };
        }
        let directory = std::path::absolute(command.get_current_dir().unwrap_or(".".as_ref()))?;
        Ok(Self {
            program: command.get_program().into(),
            arguments: command.get_args().map(Into::into).collect(),
            env: env.into_iter().collect(),
            directory: directory.into(),
        })
    }

    pub(crate) fn command(self) -> Command {
        let mut command = Command::new(self.program);
        command.args(self.arguments).env_clear().envs(self.env).current_dir(self.directory);
        command
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// With the three standard streams, then the [`Task`] as a blob.
    Run,
    /// Only keep the container in being.
    Idle,
    Terminate,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// With the program's pidfd, or the entrypoint's own if it idles.
    Started,
    /// With the status from `waitpid`.
    Ended(i32),
}

pub struct TaskSocket {
    connection: Connection,
    pidfd: Option<OwnedFd>,
    status: Option<ExitStatus>,
}

impl TaskSocket {
    /// Readies one of a [`Bundle`](crate::Bundle)'s commands, which must be dropped once it has
    /// been spawned. Its entrypoint will run the task with those standard streams, or else idle.
    pub fn tie(command: &mut Command, task: Option<(&Task, [BorrowedFd; 3])>) -> io::Result<Self> {
        let (connection, theirs) = Connection::pair()?;
        match task {
            Some((task, [input, output, errors])) => {
                connection
                    .send(&Request::Run, &[input, output, errors, blob::pack(task)?.as_fd()])?;
            }
            None => connection.send(&Request::Idle, &[])?,
        }
        command.stdin(OwnedFd::from(theirs));
        Ok(Self { connection, pidfd: None, status: None })
    }

    /// Takes in what the entrypoint has said. Never blocks.
    pub fn listen(&mut self) {
        while let Ok(Some((report, mut fds))) = self.connection.try_recv() {
            match report {
                Report::Started => self.pidfd = fds.pop(),
                Report::Ended(status) => self.status = Some(ExitStatus::from_raw(status)),
            }
        }
    }

    /// The program's, or an idle entrypoint's, once that has started.
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.pidfd.as_ref().map(AsFd::as_fd)
    }

    /// How the program ended, if the entrypoint lived to see it.
    pub fn status(&self) -> Option<ExitStatus> {
        self.status
    }

    /// Sends the program's group SIGTERM. An idle entrypoint exits.
    pub fn terminate(&self) {
        let _ = self.connection.try_send(&Request::Terminate, &[]);
    }

    /// Kills the program, as dropping the task socket does. The runtime then exits by itself.
    pub fn cut(&self) {
        let _ = rustix::net::shutdown(&self.connection, rustix::net::Shutdown::Write);
    }
}

impl AsFd for TaskSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
