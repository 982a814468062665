//! The gateway's master (NADINO §3.6): it adds and retires workers, and levels their load.
//!
//! In each round it sends every worker an assignment, and it reads the answers at the start of the
//! next, so it never waits for a worker. It touches no connection: each worker has an inbox, in
//! which the others put those that they give it.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use offpath_control::assignment::{Assignment, Load, WorkerId};
use offpath_control::control_socket::Directive;
use offpath_manifest::{Plan, Workers};
use offpath_os::clock;
use offpath_os::socket::Connection;

use crate::process::Process;
use crate::{process_table, scaling};

const ROUNDS_IN_A_PERIOD: u32 = 4;
const LONGEST_ROUND: Duration = Duration::from_millis(250);

pub(crate) struct Master {
    /// Each worker's, as its sending and its receiving end. They outlive the workers, so a
    /// connection that is on its way to one that dies goes to the successor.
    inboxes: Vec<(OwnedFd, OwnedFd)>,
    /// Workers with lower ids than this serve. The rest are retiring.
    pub serving: WorkerId,
    /// The mean of those that serve, over the last whole period.
    pub utilisation: Option<f64>,
    /// Their loads in this period, added up.
    period: Load,
    round: u64,
    next_round: Instant,
    /// The first round in which workers were told the present `serving`.
    changed: u64,
    /// A round that began after all had heard of it, and so had stopped giving to the retired.
    settled: Option<u64>,
    /// The last round that moved connections.
    levelled: u64,
}

fn workers(processes: &mut [Process]) -> impl Iterator<Item = (WorkerId, &mut Process)> {
    processes.iter_mut().filter_map(|process| Some((process.worker()?, process)))
}

impl Master {
    /// Takes charge of the first worker, if this machine has it, and adds the others that it needs.
    pub fn start(plan: &Plan, processes: &mut Vec<Process>) -> Result<Option<Self>> {
        let Some(first) = processes.iter_mut().find(|it| it.worker().is_some()) else {
            return Ok(None);
        };
        let inbox = |_| Connection::pair().map(|(one, other)| (one.into(), other.into()));
        let inboxes = (0..plan.gateway.workers.most()).map(inbox).collect::<Result<Vec<_>, _>>()?;
        process_table::equip_first_worker(first, &inboxes)?;
        let mut master = Self {
            inboxes,
            serving: 1,
            utilisation: None,
            period: Load::default(),
            round: 0,
            next_round: Instant::now(),
            changed: 0,
            settled: None,
            levelled: 0,
        };
        master.resize(plan.gateway.workers.min, plan, processes)?;
        Ok(Some(master))
    }

    /// `None` if there can be only one worker, and so nothing to decide.
    pub fn next_round(&self) -> Option<Instant> {
        (self.inboxes.len() > 1).then_some(self.next_round)
    }

    /// Holds a round, if one is due.
    pub fn supervise(&mut self, plan: &Plan, processes: &mut Vec<Process>) {
        if self.next_round().is_none_or(|when| when > Instant::now()) {
            return;
        }
        let settings = &plan.gateway.workers;
        let length = LONGEST_ROUND.min(settings.period.0 / ROUNDS_IN_A_PERIOD);
        self.next_round = Instant::now() + length;
        self.dismiss_the_empty(processes);

        let loads = self.loads(processes);
        let wanted = loads.as_ref().map_or(self.serving, |loads| self.judge(settings, loads));
        let (wanted, mut gifts) = (wanted.max(settings.min), Vec::new());
        if wanted != self.serving {
            if let Err(error) = self.resize(wanted, plan, processes) {
                tracing::warn!("cannot add a gateway worker: {error:#}");
            }
            workers(processes).for_each(|(_, process)| process.release());
        } else if let Some(loads) = loads.filter(|_| self.round >= self.levelled + 2) {
            // Until then the counts include connections that have since moved.
            gifts = scaling::level(&loads);
        }

        self.round += 1;
        if gifts.iter().any(|gift| !gift.is_empty()) {
            self.levelled = self.round;
        }
        for (id, process) in workers(processes) {
            let give = gifts.get(usize::from(id)).cloned().unwrap_or_default();
            let assignment = Assignment { serial: self.round, serving: self.serving, give };
            // A worker that has been stopped must not find its control socket full of these.
            if !std::mem::replace(&mut process.owes_load, true) {
                process.owes_load = process.directive(&Directive::Assignment(assignment), &[]);
            }
        }
    }

    /// Of the workers that serve, if all are open and have answered the last round.
    fn loads(&self, processes: &mut [Process]) -> Option<Vec<Load>> {
        let serving = workers(processes).filter(|(id, _)| *id < self.serving);
        let is_fresh = |load: &Load| load.is_open && load.serial == self.round;
        serving.map(|(_, process)| process.load.filter(is_fresh)).collect()
    }

    /// How many workers should serve. That changes only as a period ends.
    fn judge(&mut self, settings: &Workers, loads: &[Load]) -> WorkerId {
        // The answers to that round tell of the time before it.
        for load in loads.iter().filter(|load| load.serial > self.changed) {
            self.period.elapsed += load.elapsed;
            self.period.useful += load.useful;
        }
        if self.period.elapsed < clock::nanos(settings.period.0) * loads.len() as u64 {
            return self.serving;
        }
        let utilisation = std::mem::take(&mut self.period).utilisation();
        self.utilisation = Some(utilisation);
        scaling::wanted(settings, self.serving, utilisation)
    }

    /// A worker that is wanted again before it has gone simply goes back to serving.
    fn resize(&mut self, count: WorkerId, plan: &Plan, processes: &mut Vec<Process>) -> Result<()> {
        for id in self.serving..count {
            if workers(processes).all(|(other, _)| other != id) {
                let before = processes.iter().position(|it| it.worker() == Some(id - 1));
                let before = before.expect("the workers that serve have no gaps");
                let inbox = self.inboxes[usize::from(id)].1.try_clone()?;
                let worker = process_table::another_worker(&processes[before], id, plan, inbox)?;
                processes.insert(before + 1, worker);
            }
        }
        (self.serving, self.changed, self.settled) = (count, self.round + 1, None);
        self.period = Load::default();
        for boot in workers(processes).filter_map(|(_, process)| process.boot_mut()) {
            boot.serving = count;
        }
        Ok(())
    }

    /// Ends the retiring workers that have no connection, and can be given none.
    fn dismiss_the_empty(&mut self, processes: &mut Vec<Process>) {
        let Some(settled) = self.settled else {
            let has_heard = |it: &Process| it.load.is_some_and(|load| load.serial >= self.changed);
            if workers(processes).all(|(_, process)| has_heard(process)) {
                self.settled = Some(self.round + 1);
            }
            return;
        };
        let is_done = |process: &mut Process| {
            process.worker().is_some_and(|id| id >= self.serving)
                && process.load.is_some_and(|it| it.serial >= settled && it.connections == 0)
        };
        processes.extract_if(.., is_done).for_each(|mut it| it.finish_by(Instant::now()));
    }
}
