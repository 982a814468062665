//! One supervised process, through all its lives.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, io};

use offpath_control::assignment::{Load, WorkerId};
use offpath_control::control_socket::{
    Boot, ControlSocket, Directive, Hang, InheritedFd, Report, Snapshot, Weight,
};
use offpath_control::elastic::{Notice, REPLICA_VARIABLE, ReplicaId, TRIAL_VARIABLE};
use offpath_control::trace::Point;
use offpath_manifest::Manifest;
use offpath_os::poll::{Interest, Poller, Token};
use offpath_os::socket::Connection;
use offpath_wire::{FunctionId, NodeId};
use rustix::process::{Pid, Signal};
use rustix::thread::sched_setaffinity;
use serde::{Deserialize, Serialize};

use crate::child::{Child, Restarts, is_readable_by};

/// For a daemon to take what it is told at its start.
const BRIEFING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Agent,
    Engine,
    Gateway,
    Function,
    /// What keeps a container in being for a function's warm or forked replicas.
    Container,
    /// The runtime of all the app's lambdas.
    Lambdas,
}

impl Role {
    /// How messages name a process.
    pub(crate) fn label(self, name: &str) -> String {
        format!("{}{name}", if self == Self::Function { "function " } else { "" })
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

pub(crate) enum Job {
    Daemon { boot: Box<Boot<Manifest>>, kept: BTreeMap<InheritedFd, OwnedFd> },
    Function(FunctionId),
}

pub(crate) struct Life {
    pub child: Child,
    control_socket: Option<Connection>,
    born: Instant,
    /// What a function's instances know this life by.
    pub replica: ReplicaId,
    /// Calls of [`Process::probe`] since a daemon last answered one. `None` until it first has,
    /// since its start may wait for other machines.
    silent_for: Option<u32>,
    owes_answer: bool,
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
    pub restarts: Restarts,
    /// A gateway worker's last answer to an assignment in this life, and whether another is due.
    pub load: Option<Load>,
    pub owes_load: bool,
    /// What an agent has passed on for the orchestrator.
    pub notices: Vec<(FunctionId, Notice)>,
    pub hung: Vec<(FunctionId, ReplicaId, Hang)>,
    command: Command,
    state: State,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.role.label(&self.name))
    }
}

/// Before a daemon is briefed, and so before it has a second thread.
fn pin(role: Role, manifest: &Manifest, pid: u32) -> io::Result<()> {
    let cpus = match role {
        Role::Engine => &manifest.network.cpus,
        Role::Gateway => &manifest.gateway.cpus,
        Role::Lambdas => &manifest.lambdas.cpus,
        _ => return Ok(()),
    };
    Ok(cpus.as_set().map_or(Ok(()), |set| sched_setaffinity(Pid::from_raw(pid as i32), &set))?)
}

impl Process {
    pub fn new(name: String, role: Role, node: NodeId, job: Job, mut command: Command) -> Self {
        // In its own group it is spared the terminal's Ctrl-C, and can be ended with its children.
        command.process_group(0).stdin(Stdio::null());
        let state = match role {
            Role::Agent | Role::Engine | Role::Lambdas => State::StartsAt(Instant::now()),
            Role::Function | Role::Container | Role::Gateway => State::Held,
        };
        let (restarts, load, owes_load, notices, hung) = Default::default();
        Self { name, role, node, job, restarts, load, owes_load, notices, hung, command, state }
    }

    /// Which of the gateway's workers it is, if it is one.
    pub fn worker(&self) -> Option<WorkerId> {
        match &self.job {
            Job::Daemon { boot, .. } if self.role == Role::Gateway => Some(boot.worker),
            _ => None,
        }
    }

    /// What a daemon's successors will be told.
    pub fn boot_mut(&mut self) -> Option<&mut Boot<Manifest>> {
        if let Job::Daemon { boot, .. } = &mut self.job { Some(boot) } else { None }
    }

    fn life(&self) -> Option<&Life> {
        if let State::Alive(life) = &self.state { Some(life) } else { None }
    }

    pub fn pid(&self) -> Option<u32> {
        self.life().map(|life| life.child.id())
    }

    pub fn replica(&self) -> Option<ReplicaId> {
        self.life().map(|life| life.replica)
    }

    /// Asks a daemon for a sign of life. Returns for how many such calls it has given none.
    pub fn probe(&mut self) -> Option<u32> {
        let State::Alive(life) = &mut self.state else { return None };
        // One that is stopped must not find its control socket full of these.
        if !life.owes_answer {
            life.owes_answer =
                life.control_socket.as_ref()?.try_send(&Directive::Probe, &[]).is_ok();
        }
        life.silent_for = life.silent_for.map(|calls| calls + 1);
        life.silent_for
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
    pub fn supervise(&mut self, poller: &Poller, token: Token) {
        let has_ended = self.life().is_some_and(|life| life.child.has_ended_by(Instant::now()));
        // After the check, so that a dead daemon's last reports are all in before its successor
        // starts.
        while self.read_report().is_some() {}
        if has_ended && let Some((status, age)) = self.reap() {
            if status.success() && self.role == Role::Function {
                return tracing::info!("{self} has finished ({status}), and stays down");
            }
            tracing::warn!("{self} ended ({status}); restarting it");
            self.schedule_restart(age);
        }
        if self.starts_at().is_some_and(|when| when <= Instant::now()) {
            match self.spawn(poller, token) {
                Ok(life) => self.state = State::Alive(life),
                Err(error) => {
                    tracing::warn!("cannot start {self}: {error}");
                    self.schedule_restart(Duration::ZERO);
                }
            }
        }
    }

    fn schedule_restart(&mut self, age: Duration) {
        self.state = State::StartsAt(self.restarts.after(age));
    }

    /// Goes on with a life that was started beside its own, which it returns.
    pub fn hand_over(&mut self, successor: Life) -> Option<Life> {
        match std::mem::replace(&mut self.state, State::Alive(successor)) {
            State::Alive(life) => Some(life),
            _ => None,
        }
    }

    pub fn spawn_successor(&mut self, poller: &Poller, token: Token) -> io::Result<Life> {
        self.command.env(TRIAL_VARIABLE, "1");
        let life = self.spawn(poller, token);
        self.command.env_remove(TRIAL_VARIABLE);
        life
    }

    fn spawn(&mut self, poller: &Poller, token: Token) -> io::Result<Life> {
        static LAST_REPLICA: AtomicU32 = AtomicU32::new(0);
        let replica = LAST_REPLICA.fetch_add(1, Relaxed) % (ReplicaId::MAX - 1) + 1;
        self.command.env(REPLICA_VARIABLE, replica.to_string());
        let mut control_socket = None;
        if let Job::Daemon { .. } = self.job {
            let (ours, theirs) = Connection::pair()?;
            ours.set_timeout(BRIEFING_TIMEOUT)?;
            poller.add(&ours, token, Interest::InputEdge)?;
            self.command.stdin(OwnedFd::from(theirs));
            control_socket = Some(ours);
        }
        let spawned = Child::spawn(&mut self.command, poller, token);
        self.command.stdin(Stdio::null());
        let child = spawned?;
        if let (Job::Daemon { boot, kept }, Some(control_socket)) = (&self.job, &control_socket)
            && let Err(error) = pin(self.role, &boot.manifest, child.id())
                .and_then(|()| ControlSocket::brief(control_socket, boot, kept))
        {
            child.reap();
            return Err(error);
        }
        Ok(Life {
            child,
            control_socket,
            born: Instant::now(),
            replica,
            silent_for: None,
            owes_answer: false,
        })
    }

    /// Ends whatever is left of its group. Returns how it ended and how long it lived.
    fn reap(&mut self) -> Option<(ExitStatus, Duration)> {
        (self.load, self.owes_load) = (None, false);
        let State::Alive(life) = std::mem::replace(&mut self.state, State::Finished) else {
            return None;
        };
        Some((life.child.reap(), life.born.elapsed()))
    }

    pub fn signal(&self, signal: Signal) {
        self.life().inspect(|life| life.child.signal(signal));
    }

    pub fn finish_by(&mut self, limit: Instant) {
        self.life().map(|life| life.child.has_ended_by(limit));
        self.reap();
    }

    /// Handles one report, and returns it for whoever awaits it.
    fn read_report(&mut self) -> Option<Report> {
        let (mut report, mut fds) = self.life()?.control_socket.as_ref()?.try_recv().ok()??;
        let Job::Daemon { kept, .. } = &mut self.job else { return None };
        match &mut report {
            Report::Keep(what) => kept.extend(fds.pop().map(|fd| (*what, fd))),
            Report::Forget(what) => drop(kept.remove(what)),
            Report::Snapshot(_, snapshot) => {
                snapshot.metrics = offpath_control::blob::open(fds).unwrap_or_default();
            }
            Report::Points(_, points) => {
                *points = offpath_control::blob::open(fds).unwrap_or_default()
            }
            Report::Load(load) => (self.load, self.owes_load) = (Some(*load), false),
            Report::Notice(function, notice) => self.notices.push((*function, *notice)),
            Report::Hung(function, replica, hang) => self.hung.push((*function, *replica, *hang)),
            Report::Alive => {
                if let State::Alive(life) = &mut self.state {
                    (life.silent_for, life.owes_answer) = (Some(0), false);
                }
            }
            Report::Reloaded(..) => {}
        }
        Some(report)
    }

    /// Returns whether the directive has gone.
    pub fn directive(&self, directive: &Directive, fds: &[BorrowedFd]) -> bool {
        let control_socket = self.life().and_then(|life| life.control_socket.as_ref());
        control_socket.is_some_and(|control_socket| control_socket.try_send(directive, fds).is_ok())
    }

    /// Tells a daemon of a new weight, and its successors too.
    pub fn weigh(&mut self, weight: Weight) {
        if let Some(boot) = self.boot_mut()
            && let Some(tenant) = boot.manifest.tenants.values_mut().nth(weight.tenant.into())
        {
            tenant.weight = weight.weight;
            self.directive(&Directive::Weigh(weight), &[]);
        }
    }

    fn await_report<T>(&mut self, limit: Instant, pick: impl Fn(Report) -> Option<T>) -> Option<T> {
        while is_readable_by(self.life()?.control_socket.as_ref()?, limit) {
            if let Some(picked) = pick(self.read_report()?) {
                return Some(picked);
            }
        }
        None
    }

    pub fn await_snapshot(&mut self, serial: u64, limit: Instant) -> Option<Snapshot> {
        self.await_report(limit, |report| match report {
            Report::Snapshot(got, snapshot) if got == serial => Some(snapshot),
            _ => None,
        })
    }

    pub fn await_points(&mut self, serial: u64, limit: Instant) -> Option<Vec<Point>> {
        self.await_report(limit, |report| match report {
            Report::Points(got, points) if got == serial => Some(points),
            _ => None,
        })
    }

    pub fn await_reload(&mut self, serial: u64, limit: Instant) -> Option<Result<(), String>> {
        self.await_report(limit, |report| match report {
            Report::Reloaded(got, outcome) if got == serial => Some(outcome),
            _ => None,
        })
    }
}
