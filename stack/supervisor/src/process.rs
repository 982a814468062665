//! One supervised process, through all its lives.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io};

use offpath_control::lifeline::{Boot, Census, Keepsake, Lifeline, Order, Report, Weight};
use offpath_manifest::Manifest;
use offpath_os::poll::{Interest, Poller, Token};
use offpath_os::socket::Connection;
use offpath_wire::{FunctionId, NodeId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use serde::{Deserialize, Serialize};

/// A process that lived this long is restarted at once; others after a pause that doubles.
const STEADY: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Agent,
    Engine,
    Gateway,
    Function,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

pub(crate) enum Job {
    Daemon { boot: Box<Boot<Manifest>>, kept: BTreeMap<Keepsake, OwnedFd> },
    Function(FunctionId),
}

struct Life {
    child: Child,
    /// Readable once the child has ended.
    pidfd: OwnedFd,
    lifeline: Option<Connection>,
    born: Instant,
}

enum State {
    Held,
    StartsAt(Instant),
    Alive(Life),
    /// A function that exited with status 0 has done its work.
    Finished,
}

pub(crate) struct Process {
    pub name: String,
    pub role: Role,
    pub node: NodeId,
    pub job: Job,
    pub restarts: u32,
    /// Short lives in a row.
    pub failures: u32,
    command: Command,
    state: State,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let prefix = if self.role == Role::Function { "function " } else { "" };
        write!(f, "{prefix}{}", self.name)
    }
}

fn is_readable_by(fd: impl rustix::fd::AsFd, limit: Instant) -> bool {
    let timeout = || Timespec::try_from(limit.saturating_duration_since(Instant::now())).ok();
    let wait = || poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout().as_ref());
    rustix::io::retry_on_intr(wait).is_ok_and(|ready| ready > 0)
}

impl Process {
    pub fn new(name: String, role: Role, node: NodeId, job: Job, mut command: Command) -> Self {
        // In its own group it is spared the terminal's Ctrl-C, and can be ended with its children.
        command.process_group(0).stdin(Stdio::null());
        let state = match role {
            Role::Agent | Role::Engine => State::StartsAt(Instant::now()),
            Role::Function | Role::Gateway => State::Held,
        };
        Self { name, role, node, job, restarts: 0, failures: 0, command, state }
    }

    fn life(&self) -> Option<&Life> {
        if let State::Alive(life) = &self.state { Some(life) } else { None }
    }

    pub fn pid(&self) -> Option<u32> {
        self.life().map(|life| life.child.id())
    }

    pub fn starts_at(&self) -> Option<Instant> {
        if let State::StartsAt(when) = self.state { Some(when) } else { None }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Finished)
    }

    pub fn release(&mut self) {
        if let State::Held = self.state {
            self.state = State::StartsAt(Instant::now());
        }
    }

    /// Takes in its reports, notices its death, and starts it when that is due.
    pub fn tend(&mut self, poller: &Poller, token: Token) {
        let has_ended = self.life().is_some_and(|life| is_readable_by(&life.pidfd, Instant::now()));
        // After the check, so that a dead daemon's last reports are all in before its successor starts.
        while self.read_report().is_some() {}
        if has_ended && let Some((status, age)) = self.bury() {
            if status.success() && self.role == Role::Function {
                return;
            }
            offpath_os::say!("{self} ended ({status}); restarting it");
            self.schedule_restart(age);
        }
        if self.starts_at().is_some_and(|when| when <= Instant::now()) {
            match self.spawn(poller, token) {
                Ok(life) => self.state = State::Alive(life),
                Err(error) => {
                    offpath_os::say!("cannot start {self}: {error}");
                    self.schedule_restart(Duration::ZERO);
                }
            }
        }
    }

    fn schedule_restart(&mut self, age: Duration) {
        self.restarts += 1;
        self.failures = if age < STEADY { self.failures + 1 } else { 0 };
        let pause = FIRST_PAUSE * ((1 << self.failures.min(16)) - 1);
        self.state = State::StartsAt(Instant::now() + pause.min(LONGEST_PAUSE));
    }

    fn spawn(&mut self, poller: &Poller, token: Token) -> io::Result<Life> {
        let mut lifeline = None;
        if let Job::Daemon { .. } = self.job {
            let (ours, theirs) = Connection::pair()?;
            ours.set_timeout(STEADY)?;
            poller.add(&ours, token, Interest::InputEdge)?;
            self.command.stdin(OwnedFd::from(theirs));
            lifeline = Some(ours);
        }
        let spawned = self.command.spawn();
        self.command.stdin(Stdio::null());
        let mut child = spawned?;
        let watched = (|| {
            let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
            poller.add(&pidfd, token, Interest::Input)?;
            if let (Job::Daemon { boot, kept }, Some(lifeline)) = (&self.job, &lifeline) {
                Lifeline::brief(lifeline, boot, kept)?;
            }
            Ok(pidfd)
        })();
        match watched {
            Ok(pidfd) => Ok(Life { child, pidfd, lifeline, born: Instant::now() }),
            Err(error) => child.kill().and_then(|()| child.wait()).and(Err(error)),
        }
    }

    /// Ends whatever is left of its group. Returns how it ended and how long it lived.
    fn bury(&mut self) -> Option<(ExitStatus, Duration)> {
        // Until it is waited for, its id cannot pass to another process.
        self.signal(Signal::KILL);
        let State::Alive(mut life) = std::mem::replace(&mut self.state, State::Finished) else {
            return None;
        };
        let _ = life.child.kill();
        Some((life.child.wait().expect("it is our child"), life.born.elapsed()))
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(life) = self.life() {
            let _ = kill_process_group(Pid::from_child(&life.child), signal);
        }
    }

    pub fn finish_by(&mut self, limit: Instant) {
        self.life().map(|life| is_readable_by(&life.pidfd, limit));
        self.bury();
    }

    /// Handles one report. The inner value is the census, if it was one.
    fn read_report(&mut self) -> Option<Option<(u64, Census)>> {
        let (report, mut fds) = self.life()?.lifeline.as_ref()?.try_recv().ok()??;
        let Job::Daemon { kept, .. } = &mut self.job else { return None };
        match report {
            Report::Keep(what) => kept.extend(fds.pop().map(|fd| (what, fd))),
            Report::Forget(what) => drop(kept.remove(&what)),
            Report::Census(serial, census) => {
                let metrics = offpath_control::parcel::open(fds).unwrap_or_default();
                return Some(Some((serial, Census { metrics, ..census })));
            }
        }
        Some(None)
    }

    pub fn order(&self, order: &Order) {
        if let Some(Life { lifeline: Some(lifeline), .. }) = self.life() {
            let _ = lifeline.try_send(order, &[]);
        }
    }

    /// Tells a daemon of a new weight, and its successors too.
    pub fn weigh(&mut self, weight: Weight) {
        if let Job::Daemon { boot, .. } = &mut self.job
            && let Some(tenant) = boot.manifest.tenants.values_mut().nth(weight.tenant.into())
        {
            tenant.weight = weight.weight;
            self.order(&Order::Weigh(weight));
        }
    }

    pub fn await_census(&mut self, serial: u64, limit: Instant) -> Option<Census> {
        while is_readable_by(self.life()?.lifeline.as_ref()?, limit) {
            if let Some((_, census)) = self.read_report()?.filter(|(got, _)| *got == serial) {
                return Some(census);
            }
        }
        None
    }
}
