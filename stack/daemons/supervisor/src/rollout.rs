//! Replaces a function's processes while it serves.
//!
//! Successors start beside them, and get no request until they ask for one. Only once all have is
//! anything old told to finish its work, so code that does not start changes nothing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use offpath_control::control_socket::Directive;
use offpath_control::elastic::{Notice, ReplicaId};
use offpath_manifest::Plan;
use offpath_os::poll::Token;
use offpath_wire::{FunctionId, NodeId};
use rustix::process::Signal;

use crate::code::{self, FileTime};
use crate::process::{Job, Life, Role};
use crate::{GRACE, PROCESS, Supervisor};

const POLL: Duration = Duration::from_millis(2);
/// A program that takes no requests has started if it lives this long.
const STEADY: Duration = Duration::from_millis(500);
/// What a predecessor has for its streams and messages, beyond the longest deadline.
const LAST_WORK: Duration = Duration::from_secs(60);
/// How long a reload waits to see its predecessors go.
const FAREWELL: Duration = Duration::from_millis(300);

struct Predecessor {
    function: FunctionId,
    life: Life,
    /// When it gets its next signal.
    due: Instant,
    is_stopping: bool,
}

pub(crate) struct Rollouts {
    /// By function, when its running code was read.
    loaded: Vec<FileTime>,
    /// The functions that have ever asked for a request.
    servers: BTreeSet<FunctionId>,
    /// During a rollout, the replicas that have.
    started: Option<Vec<(FunctionId, ReplicaId)>>,
    predecessors: Vec<Predecessor>,
}

impl Rollouts {
    pub fn new(plan: &Plan) -> Self {
        let loaded = vec![FileTime::now(); plan.functions.len()];
        Self { loaded, servers: BTreeSet::new(), started: None, predecessors: Vec::new() }
    }

    /// For when the functions are first started.
    pub fn begin(&mut self) {
        self.loaded.fill(FileTime::now());
    }

    pub fn hear(&mut self, function: FunctionId, notice: Notice) {
        match notice {
            Notice::Serving(replica) => {
                self.servers.insert(function);
                self.started.iter_mut().for_each(|it| it.push((function, replica)));
            }
            Notice::Drained(replica) => {
                let is_it = |it: &&mut Predecessor| {
                    (it.function, it.life.replica, it.is_stopping) == (function, replica, false)
                };
                self.predecessors.iter_mut().filter(is_it).for_each(|it| it.due = Instant::now());
            }
            _ => {}
        }
    }

    /// Ends the predecessors that are done or out of time.
    pub fn supervise(&mut self) {
        let now = Instant::now();
        let is_over = |it: &mut Predecessor| {
            it.life.child.has_ended_by(now) || (it.is_stopping && it.due <= now)
        };
        self.predecessors.extract_if(.., is_over).for_each(|it| _ = it.life.child.reap());
        for it in self.predecessors.iter_mut().filter(|it| it.due <= now) {
            it.life.child.signal(Signal::TERM);
            (it.due, it.is_stopping) = (now + GRACE, true);
        }
    }

    pub fn stop(&mut self) {
        self.predecessors.drain(..).for_each(|it| _ = it.life.child.reap());
    }
}

/// One function's successors, by the place of the process that each is for. An elastic function's
/// are the orchestrator's.
struct Trial {
    function: FunctionId,
    successors: Vec<(usize, Life)>,
}

impl Supervisor<'_> {
    /// Those of this machine's functions whose code has changed, and the `named`.
    pub(crate) fn outdated(&self, named: &[String]) -> Result<Vec<FunctionId>> {
        let is_named = |name: &str, given: &String| given.trim().eq_ignore_ascii_case(name);
        for given in named {
            let known = self.plan.functions.iter().any(|it| is_named(&it.name, given));
            known.then_some(()).with_context(|| format!("the app has no function {given:?}"))?;
        }
        let is_here = |id| {
            self.orchestrator.has(id)
                || self.processes.iter().any(|it| matches!(it.job, Job::Function(own) if own == id))
        };
        let mut found = Vec::new();
        for (id, function) in
            (0..).zip(&self.plan.functions).filter(|it| self.started && is_here(it.0))
        {
            let changed =
                code::changed_since(&function.spec, self.rollouts.loaded[usize::from(id)]);
            changed.iter().for_each(|file| code::forget_bytecode(file));
            if !changed.is_empty() || named.iter().any(|given| is_named(&function.name, given)) {
                found.push(id);
            }
        }
        Ok(found)
    }

    fn begin_trial(&mut self, trial: &mut Trial) -> Result<()> {
        self.orchestrator.try_successors(trial.function)?;
        for (index, process) in self.processes.iter_mut().enumerate() {
            if matches!(process.job, Job::Function(own) if own == trial.function) {
                trial.successors.push((
                    index,
                    process.spawn_successor(&self.poller, Token::new(PROCESS, index))?,
                ));
            }
        }
        Ok(())
    }

    /// Whether they have all started, once that is known.
    fn judge(&self, Trial { function, successors }: &Trial, age: Duration) -> Option<bool> {
        let is_server = self.rollouts.servers.contains(function);
        let has_asked =
            |replica| self.rollouts.started.iter().flatten().any(|it| *it == (*function, replica));
        let has_started = |replica| has_asked(replica) || (!is_server && age > STEADY);
        if self.orchestrator.has(*function) {
            return self.orchestrator.judge_successors(*function, has_asked);
        }
        let lives = || successors.iter().map(|it| &it.1);
        if lives()
            .any(|it| it.child.has_failed() || (is_server && it.child.has_ended_by(Instant::now())))
        {
            return Some(false);
        }
        lives().all(|it| has_started(it.replica)).then_some(true)
    }

    fn retire(&mut self, function: FunctionId, node: NodeId, life: Life) {
        let agent = self.processes.iter().find(|it| (it.role, it.node) == (Role::Agent, node));
        agent.map(|it| it.directive(&Directive::Retire(function, life.replica), &[]));
        let is_server = self.rollouts.servers.contains(&function);
        let due = Instant::now() + (self.longest_deadline() + LAST_WORK) * u32::from(is_server);
        self.rollouts.predecessors.push(Predecessor { function, life, due, is_stopping: false });
    }

    fn conclude(&mut self, Trial { function, successors }: Trial, has_started: bool) {
        self.orchestrator.conclude(function, has_started);
        for (index, life) in successors {
            let is_server =
                self.rollouts.started.iter().flatten().any(|it| *it == (function, life.replica));
            let leaving = match has_started {
                true => self.processes[index].hand_over(life),
                false if is_server => Some(life),
                false => {
                    life.child.reap();
                    None
                }
            };
            leaving
                .into_iter()
                .for_each(|life| self.retire(function, self.processes[index].node, life));
        }
    }

    pub(crate) fn roll_out(&mut self, functions: &[FunctionId]) -> Result<()> {
        let (began, loaded, mut trials, mut failed) =
            (Instant::now(), FileTime::now(), Vec::new(), Vec::new());
        self.rollouts.started = Some(Vec::new());
        for &function in functions {
            let mut trial = Trial { function, successors: Vec::new() };
            match self.begin_trial(&mut trial) {
                Ok(()) => trials.push(trial),
                Err(error) => {
                    tracing::warn!(
                        "cannot start function {}: {error}",
                        self.plan.function_name(function)
                    );
                    failed.push(function);
                    self.conclude(trial, false);
                }
            }
        }
        while !trials.is_empty() {
            self.pause();
            for trial in std::mem::take(&mut trials) {
                let is_late = began.elapsed() > self.start_limit();
                let Some(has_started) =
                    self.judge(&trial, began.elapsed()).or(is_late.then_some(false))
                else {
                    trials.push(trial);
                    continue;
                };
                if has_started {
                    self.rollouts.loaded[usize::from(trial.function)] = loaded;
                    tracing::warn!(
                        "function {} has its new code",
                        self.plan.function_name(trial.function)
                    );
                } else {
                    failed.push(trial.function);
                }
                self.conclude(trial, has_started);
            }
        }
        self.rollouts.started = None;
        // By then they get no more requests, even those that are still busy.
        let give_up = Instant::now() + FAREWELL * u32::from(!functions.is_empty());
        while Instant::now() < give_up
            && (self.orchestrator.has_predecessors()
                || self.rollouts.predecessors.iter().any(|it| !it.is_stopping))
        {
            self.pause();
        }
        if !failed.is_empty() {
            let names =
                Vec::from_iter(failed.iter().map(|it| self.plan.function_name(*it))).join(", ");
            bail!(
                "the new code of {names} did not start, so the old goes on; `offpath logs` shows why"
            );
        }
        Ok(())
    }

    fn pause(&mut self) {
        std::thread::sleep(POLL);
        self.supervise();
    }
}
