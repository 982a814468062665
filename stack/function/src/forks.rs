//! Fork start. The program's first attachment makes it INIT, which forks a replica on each request.
//!
//! As Swift's INIT keeps queue pairs connected for its children, this one keeps an admission to the
//! agent and the engine, so that a child takes requests without waiting for either.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use offpath_control::elastic::{ForkReport, ForkRequest, INIT_VARIABLE, ReplicaId};
use offpath_os::inheritance::Inheritance;
use offpath_os::socket::Connection;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SocketType, sockopt};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, kill_process, kill_process_group, pidfd_open, setpgid,
    waitpid,
};

use crate::attach::Admission;

/// After a fork the cores are the child's, and the next admission waits for this long a lull.
const LULL: Duration = Duration::from_millis(10);

struct Child {
    replica: ReplicaId,
    pid: Pid,
    pidfd: OwnedFd,
}

impl Child {
    fn bury(self) -> ForkReport {
        // Until it is waited for, its id cannot pass to another group.
        let _ = kill_process_group(self.pid, Signal::KILL);
        let ended = waitpid(Some(self.pid), WaitOptions::empty()).ok().flatten();
        ForkReport::Ended(self.replica, ended.map_or(0, |(_, status)| status.as_raw()))
    }
}

/// INIT's children inherit the variable, but not the socket.
pub(crate) fn is_due() -> bool {
    std::env::var_os(INIT_VARIABLE).is_some()
        && sockopt::socket_type(io::stdin()) == Ok(SocketType::SEQPACKET)
}

/// The index of a child that has ended, or one past the last for a request. `None` after `timeout`.
fn wait(supervisor: &Connection, children: &[Child], timeout: Option<Duration>) -> Option<usize> {
    let fds = children.iter().map(|child| child.pidfd.as_fd()).chain([supervisor.as_fd()]);
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|it| Timespec::try_from(it).ok());
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref())).ok()?;
    fds.iter().position(|fd| !fd.revents().is_empty())
}

/// Has the supervisor start this function's replicas warm, and exits.
pub fn decline_fork(why: &str) -> ! {
    let _ = io::stdout().flush();
    if let Ok(input) = offpath_os::fork::take_standard_input() {
        let _ = Connection::from(input).send(&ForkReport::Unfit(why.into()), &[]);
    }
    std::process::exit(0)
}

/// Returns only in a child: which replica it is, and its admission if one was ready.
pub(crate) fn serve(
    admit: impl Fn() -> io::Result<Admission>,
    fork: impl Fn() -> io::Result<Option<Pid>>,
) -> io::Result<(ReplicaId, Option<Admission>)> {
    let inheritance = Inheritance::survey(false).unwrap_or_else(|why| decline_fork(&why));
    let supervisor = Connection::from(offpath_os::fork::take_standard_input()?);
    // Or each child would print again what is still buffered.
    let _ = io::stdout().flush();
    let (mut children, mut standby, mut is_spent) = (Vec::<Child>::new(), admit().ok(), false);
    let mut told = supervisor.send(&ForkReport::Ready, &[]);
    while told.is_ok() {
        let Some(ready) = wait(&supervisor, &children, is_spent.then_some(LULL)) else {
            (standby, is_spent) = (admit().ok(), false);
            continue;
        };
        if ready < children.len() {
            told = supervisor.send(&children.swap_remove(ready).bury(), &[]);
            continue;
        }
        let Ok((ForkRequest(replica), _)) = supervisor.recv() else { break };
        let watch = |pid| {
            let pidfd = pidfd_open(pid, PidfdFlags::empty()).inspect_err(|_| {
                let _ = kill_process(pid, Signal::KILL);
                let _ = waitpid(Some(pid), WaitOptions::empty());
            })?;
            Ok(Child { replica, pid, pidfd })
        };
        let Some(forked) = fork().transpose() else {
            setpgid(None, None)?;
            inheritance.separate()?;
            return Ok((replica, standby));
        };
        // While we held a copy, the child's death would go unnoticed.
        (standby, is_spent) = (None, true);
        told = match forked.and_then(watch) {
            Ok(child) => {
                let told = supervisor.send(&ForkReport::Forked(replica), &[child.pidfd.as_fd()]);
                children.push(child);
                told
            }
            Err(error) => supervisor.send(&ForkReport::Failed(replica, error.to_string()), &[]),
        };
    }
    // The container ends with us, and the children with the container.
    std::process::exit(0)
}
