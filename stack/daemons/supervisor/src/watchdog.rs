//! Kills what hangs, so that it is replaced like what has died.
//!
//! Time is counted in rounds, so a supervisor that has itself been stopped or starved blames
//! nobody.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use offpath_control::control_socket::Hang;
use offpath_control::elastic::ReplicaId;
use offpath_wire::FunctionId;
use rustix::process::{Pid, Signal, kill_process};

use crate::process::{Job, Role};
use crate::{Supervisor, procfs};

const ROUND: Duration = Duration::from_millis(500);
/// How long a process may stay stopped by a signal.
const STOPPED: Duration = Duration::from_secs(3);
/// How long a daemon may leave a probe unanswered,
const SILENT: Duration = Duration::from_secs(10);
/// and one whose machine may be emulated, or that may be running a lambda of many `cycles`.
const LONG_SILENT: Duration = Duration::from_secs(60);

pub(crate) struct Watchdog {
    pub next_round: Instant,
    /// For how many rounds in a row each has been found stopped.
    stopped: HashMap<u32, u32>,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self { next_round: Instant::now() + ROUND, stopped: HashMap::new() }
    }
}

impl Watchdog {
    pub fn has_stopped_ones(&self) -> bool {
        !self.stopped.is_empty()
    }
}

/// One that is being debugged is left to its debugger.
fn kill(name: &str, pid: u32, why: &str) {
    if !procfs::is_debugged(pid) {
        tracing::warn!("{name} {why}; replacing it");
        let _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::KILL));
    }
}

impl Supervisor<'_> {
    /// Holds a round, if one is due.
    pub(crate) fn watch(&mut self) {
        if Instant::now() >= self.watchdog.next_round {
            self.watchdog.next_round = Instant::now() + ROUND;
            self.kill_the_stopped();
            self.probe_daemons();
            self.renew_pins();
        }
    }

    fn kill_the_stopped(&mut self) {
        let before = std::mem::take(&mut self.watchdog.stopped);
        for process in self.process_list() {
            let is_stopped = |pid: &u32| procfs::stat(*pid).is_some_and(|it| it.state == 'T');
            let Some(pid) = process.pid.filter(is_stopped) else { continue };
            let rounds = before.get(&pid).unwrap_or(&0) + 1;
            if ROUND * rounds > STOPPED {
                let why = format!("has been stopped for {} s", STOPPED.as_secs());
                kill(&process.role.label(&process.name), pid, &why);
            } else {
                self.watchdog.stopped.insert(pid, rounds);
            }
        }
    }

    fn probe_daemons(&mut self) {
        for process in &mut self.processes {
            let Some((pid, rounds)) = process.pid().zip(process.probe()) else { continue };
            let limit =
                if self.is_part || process.role == Role::Lambdas { LONG_SILENT } else { SILENT };
            if ROUND * rounds > limit {
                kill(&process.name, pid, &format!("has not answered for {} s", limit.as_secs()));
            }
        }
    }

    /// Takes an agent's word.
    pub(crate) fn replace_hung(&self, function: FunctionId, replica: ReplicaId, hang: Hang) {
        let fixed = self.processes.iter().find(|it| {
            matches!(it.job, Job::Function(id) if id == function) && it.replica() == Some(replica)
        });
        let fixed = fixed.and_then(|it| Some((&*it.name, it.pid()?)));
        if let Some((name, pid)) = fixed.or_else(|| self.orchestrator.find(function, replica)) {
            let why = match hang {
                Hang::InHandler => "hangs: a handler has blocked it beyond its deadline",
                Hang::OutsideHandlers => {
                    "hangs: it runs no handler, and leaves its requests unread"
                }
            };
            kill(&Role::Function.label(name), pid, why);
        }
    }
}
