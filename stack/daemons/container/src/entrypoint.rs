//! The process that the runtime starts. As a container's first it also reaps the orphans, and the
//! kernel kills all others when it exits.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::exit;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail};
use offpath_control::blob;
use offpath_os::socket::Connection;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitOptions, getpid, kill_process_group, pidfd_getfd,
    pidfd_open, wait,
};
use signal_hook::consts::SIGCHLD;
use signal_hook::iterator::Signals;

use crate::task_socket::{Report, Request, Task};

const TASK_SOCKET: i32 = 3;

fn start(mut fds: Vec<OwnedFd>) -> Result<Pid> {
    let task: Task = blob::open(Vec::from_iter(fds.pop()))?;
    let Ok([input, output, errors]) = <[OwnedFd; 3]>::try_from(fds) else {
        bail!("the standard streams did not arrive");
    };
    let mut command = task.command();
    let child = command.stdin(input).stdout(output).stderr(errors).process_group(0).spawn();
    let program = command.get_program().display();
    Ok(Pid::from_child(&child.with_context(|| format!("cannot run {program} in its container"))?))
}

fn obey(task_socket: &Connection, program: Option<Pid>) {
    let Some(program) = program else {
        let _ = task_socket.recv::<Request>();
        exit(0);
    };
    while task_socket.recv::<Request>().is_ok() {
        let _ = kill_process_group(program, Signal::TERM);
    }
    let _ = kill_process_group(program, Signal::KILL);
    // It may have left its group.
    let _ = rustix::process::kill_process(program, Signal::KILL);
}

/// What the caller's executable must do when its only argument is `keep`.
pub fn keep() -> Result<Infallible> {
    let _ = std::fs::write("/proc/self/comm", "offpath-entrypoint");
    offpath_os::fork::withhold_descriptors()?;
    let own = pidfd_open(getpid(), PidfdFlags::empty())?;
    let task_socket =
        pidfd_getfd(&own, TASK_SOCKET, PidfdGetfdFlags::empty()).context("has no task socket")?;
    let task_socket = Arc::new(Connection::from(task_socket));
    offpath_os::hide_memory()?;
    let mut deaths = Signals::new([SIGCHLD])?;

    let program = match task_socket.recv() {
        Ok((Request::Run, fds)) => Some(start(fds)?),
        Ok((Request::Idle, _)) => None,
        _ => exit(0),
    };
    let pidfd = program.map_or(Ok(own), |pid| pidfd_open(pid, PidfdFlags::empty()))?;
    let _ = task_socket.send(&Report::Started, &[pidfd.as_fd()]);
    let requests = task_socket.clone();
    thread::spawn(move || obey(&requests, program));
    loop {
        deaths.wait().for_each(drop);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if Some(pid) == program {
                let _ = kill_process_group(pid, Signal::KILL);
                let _ = task_socket.send(&Report::Ended(status.as_raw()), &[]);
                exit(0);
            }
        }
    }
}
