//! The process that the runtime starts. As a container's first it also reaps the orphans, and the
//! kernel kills all others when it exits.

use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::exit;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail};
use offpath_control::parcel;
use offpath_os::socket::Connection;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitOptions, getpid, kill_process_group, pidfd_getfd,
    pidfd_open, wait,
};
use signal_hook::consts::SIGCHLD;
use signal_hook::iterator::Signals;

use crate::tether::{Order, Report, Task};

const TETHER: i32 = 3;

fn start(mut fds: Vec<OwnedFd>) -> Result<Pid> {
    let task: Task = parcel::open(Vec::from_iter(fds.pop()))?;
    let Ok([input, output, errors]) = <[OwnedFd; 3]>::try_from(fds) else {
        bail!("the standard streams did not arrive");
    };
    let mut command = task.command();
    let child = command.stdin(input).stdout(output).stderr(errors).process_group(0).spawn();
    let program = command.get_program().display();
    Ok(Pid::from_child(&child.with_context(|| format!("cannot run {program} in its container"))?))
}

fn obey(tether: &Connection, program: Option<Pid>) {
    let Some(program) = program else {
        let _ = tether.recv::<Order>();
        exit(0);
    };
    while tether.recv::<Order>().is_ok() {
        let _ = kill_process_group(program, Signal::TERM);
    }
    let _ = kill_process_group(program, Signal::KILL);
    // It may have left its group.
    let _ = rustix::process::kill_process(program, Signal::KILL);
}

/// What the caller's executable must do when its only argument is `keep`.
pub fn keep() -> Result<Infallible> {
    let _ = std::fs::write("/proc/self/comm", "offpath-keeper");
    offpath_os::fork::withhold_descriptors()?;
    let own = pidfd_open(getpid(), PidfdFlags::empty())?;
    let tether = pidfd_getfd(&own, TETHER, PidfdGetfdFlags::empty()).context("has no tether")?;
    let tether = Arc::new(Connection::from(tether));
    offpath_os::hide_memory()?;
    let mut deaths = Signals::new([SIGCHLD])?;

    let program = match tether.recv() {
        Ok((Order::Run, fds)) => Some(start(fds)?),
        Ok((Order::Idle, _)) => None,
        _ => exit(0),
    };
    let pidfd = program.map_or(Ok(own), |pid| pidfd_open(pid, PidfdFlags::empty()))?;
    let _ = tether.send(&Report::Started, &[pidfd.as_fd()]);
    let orders = tether.clone();
    thread::spawn(move || obey(&orders, program));
    loop {
        deaths.wait().for_each(drop);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if Some(pid) == program {
                let _ = kill_process_group(pid, Signal::KILL);
                let _ = tether.send(&Report::Ended(status.as_raw()), &[]);
                exit(0);
            }
        }
    }
}
