//! Ends whatever the functions have started, when the app ends in any way.
//!
//! A descendant may leave its process group and its parent, so each is known by a mark that it
//! inherits: a limit on its resident set that is this app's alone, and that Linux ignores. A
//! supervisor that is killed can do nothing, so a process of its own waits for that.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, pidfd_open, pidfd_send_signal, setrlimit,
};

use crate::{cpu_shares, procfs};

/// Marks lie between this and its double, far above any machine's memory.
const LEAST_MARK: u64 = 1 << 61;

pub(crate) struct Sweeper {
    pub mark: u64,
    child: Child,
}

impl Sweeper {
    /// If the supervisor is killed, it also removes the control group `group`.
    pub fn start(group: Option<&Path>) -> Result<Self> {
        let mark = LEAST_MARK + u64::from_ne_bytes(offpath_os::random()) % LEAST_MARK;
        let mut command = crate::process_table::own_executable("")?;
        command.args(["sweep", &mark.to_string()]).args(group).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { mark, child: command.spawn().context("cannot start the sweeper")? })
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        sweep(self.mark);
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A process under a lower hard limit cannot, and is then ended only with its group.
pub(crate) fn take_mark(mark: u64) {
    let _ = setrlimit(Resource::Rss, Rlimit { current: Some(mark), maximum: Some(mark) });
}

fn sweep(mark: u64) {
    let is_marked = |pid| procfs::hard_limit(pid, "Max resident set") == Some(mark.to_string());
    let mut killed = BTreeSet::new();
    // One may have forked between the listing and its death.
    loop {
        let found =
            Vec::from_iter(procfs::pids().filter(|pid| is_marked(*pid) && killed.insert(*pid)));
        if found.is_empty() {
            return;
        }
        for pid in found {
            let pidfd =
                Pid::from_raw(pid as i32).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
            // Asked again, since its id may have passed to another before we held it.
            if let Some(pidfd) = pidfd.filter(|_| is_marked(pid)) {
                let _ = pidfd_send_signal(pidfd, Signal::KILL);
            }
        }
    }
}

/// What `offpathd sweep` does. Its standard input closes when the supervisor dies.
pub fn run(mark: u64, group: Option<&Path>) -> Result<()> {
    anyhow::ensure!(mark >= LEAST_MARK, "{mark} is not the mark of an app");
    let _ = std::fs::write("/proc/self/comm", "offpath-sweeper");
    offpath_os::hide_memory()?;
    let _ = io::stdin().read_to_end(&mut Vec::new());
    sweep(mark);
    group.into_iter().for_each(cpu_shares::remove);
    Ok(())
}
