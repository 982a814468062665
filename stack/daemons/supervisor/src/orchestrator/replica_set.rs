//! The replicas of one elastic function.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

use offpath_container::Bundle;
use offpath_control::elastic::{
    ForkReport, INIT_VARIABLE, Notice, REPLICA_VARIABLE, ReplicaId, SERIAL_BITS, TRIAL_VARIABLE,
};
use offpath_manifest::{FunctionPlan, Start};
use offpath_metrics::Latency;
use offpath_os::clock;
use offpath_os::poll::Poller;

use super::base::Base;
use super::launch::Launched;
use super::replica::{Body, CLEARING, Phase, Replica};
use crate::ATTACH_HINT;
use crate::child::Restarts;
use crate::program::Program;

/// A place for one process at a time.
pub(super) struct Slot<T> {
    pub name: String,
    pub occupant: Option<T>,
    pub restarts: Restarts,
    /// One of a fixed number that exited with status 0 has done its work.
    pub is_finished: bool,
}

impl<T> Slot<T> {
    fn new(name: String) -> Self {
        Self { name, occupant: None, restarts: Restarts::default(), is_finished: false }
    }

    /// Returns when to try again.
    fn fail(&mut self, what: impl Display, age: Duration) -> Instant {
        tracing::warn!("function {} {what}", self.name);
        self.restarts.after(age)
    }
}

pub(super) struct ReplicaSet {
    pub function: FunctionPlan,
    program: Program,
    /// `None` if its replicas are plain processes.
    bundle: Option<Rc<Bundle>>,
    /// `None` unless they are warm or forked.
    pub base: Option<Slot<Base>>,
    pub slots: Vec<Slot<Replica>>,
    pub wanted: u32,
    /// How long a process gets to attach, as of the last [`supervise`](Self::supervise).
    time_limit: Duration,
    /// After a failure, nothing starts before this.
    pause: Option<Instant>,
    last_id: ReplicaId,
    /// While newer code is tried, or has taken over, nothing starts here.
    pub is_frozen: bool,
    pub starts: u64,
    pub retirements: u64,
    /// From the decision to start a replica until the engine gives it requests.
    pub start_times: Latency,
}

impl ReplicaSet {
    pub fn new(function: &FunctionPlan, mut program: Program, bundle: Option<Rc<Bundle>>) -> Self {
        let (name, scaling) = (&function.name, function.spec.scaling());
        let base = match function.spec.replica_start() {
            Start::Process | Start::Cold => None,
            Start::Warm => Some(Slot::new(format!("{name}.container"))),
            Start::Fork => {
                program.command.env(INIT_VARIABLE, "1");
                Some(Slot::new(format!("{name}.init")))
            }
        };
        let slot =
            |number| Slot::new(crate::process_table::replica_name(name, number, scaling.most()));
        Self {
            slots: (1..=scaling.most()).map(slot).collect(),
            function: function.clone(),
            wanted: scaling.min,
            pause: None,
            last_id: 0,
            is_frozen: false,
            starts: 0,
            retirements: 0,
            start_times: Latency::default(),
            program,
            bundle,
            base,
            time_limit: Duration::ZERO,
        }
    }

    /// An empty one for the same function, whose replicas the engine can tell from these.
    pub fn successor(&self) -> anyhow::Result<Self> {
        let mut next = Self::new(&self.function, self.program.try_clone()?, self.bundle.clone());
        next.last_id = (((self.last_id >> SERIAL_BITS) + 1) % u32::from(u8::MAX)) << SERIAL_BITS;
        (next.starts, next.retirements) = (self.starts, self.retirements);
        (next.wanted, next.start_times) = (self.wanted.max(1), self.start_times.clone());
        next.program.command.env(TRIAL_VARIABLE, "1");
        Ok(next)
    }

    pub fn take_over_from(&mut self, predecessor: &Self) {
        self.wanted = predecessor.wanted;
        self.program.command.env_remove(TRIAL_VARIABLE);
    }

    pub fn has_failed(&self) -> bool {
        let base = self.base.iter().map(|it| it.restarts.count);
        self.slots.iter().map(|it| it.restarts.count).chain(base).any(|count| count > 0)
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.slots.iter().flat_map(|slot| &slot.occupant)
    }

    fn find(&mut self, id: ReplicaId) -> Option<(usize, &mut Replica)> {
        let replicas = self.slots.iter_mut().map(|slot| slot.occupant.as_mut());
        replicas.enumerate().find_map(|(at, it)| Some((at, it.filter(|it| it.id == id)?)))
    }

    fn running_base(&self) -> Option<&Base> {
        self.base.as_ref()?.occupant.as_ref()
    }

    pub fn hear(&mut self, notice: Notice) {
        let time_limit = self.time_limit;
        let id = match notice {
            Notice::Wanted(count) => return self.wanted = count,
            Notice::Serving(_) => return,
            Notice::Joined(id) | Notice::Left(id) | Notice::Drained(id) => id,
        };
        let Some((_, replica)) = self.find(id).filter(|(_, it)| it.is_active()) else { return };
        match notice {
            Notice::Joined(_) => {
                replica.phase = Phase::Serving;
                if !std::mem::replace(&mut replica.has_served, true) {
                    let took = clock::nanos(replica.born.elapsed());
                    self.start_times.record(took);
                }
            }
            // It is dying, unless it attaches again. If it does neither, it must make room.
            Notice::Left(_) => replica.phase = Phase::Starting(Instant::now() + time_limit),
            _ => {
                replica.retire();
                self.retirements += 1;
            }
        }
    }

    /// Notices deaths, ends what is overdue, and starts what is missing.
    pub fn supervise(&mut self, poller: &Poller, time_limit: Duration) {
        self.time_limit = time_limit;
        self.supervise_base();
        (0..self.slots.len()).for_each(|at| self.supervise_replica(at));
        self.pause.take_if(|until| *until <= Instant::now());
        if self.is_frozen {
            return;
        }
        if self.pause.is_none() {
            self.start_base(poller);
        }
        while self.pause.is_none()
            && let Some(at) = self.vacancy()
        {
            self.start_replica(at, poller);
        }
    }

    /// When [`supervise`](Self::supervise) is next due, if nothing happens before.
    pub fn next_due(&self) -> Option<Instant> {
        let base =
            self.running_base().filter(|it| !it.is_ready).map(|it| it.born + self.time_limit);
        self.replicas().filter_map(Replica::due).chain(base).chain(self.pause).min()
    }

    fn supervise_base(&mut self) {
        let Some(base) = self.base.as_mut().and_then(|slot| slot.occupant.as_mut()) else { return };
        let has_ended = base.launched.has_ended_by(Instant::now());
        let reports = Vec::from_iter(std::iter::from_fn(|| base.listen()));
        let is_late = !base.is_ready && base.born.elapsed() >= self.time_limit;
        for (report, mut fds) in reports {
            let id = match report {
                ForkReport::Ready => continue,
                ForkReport::Unfit(why) => return self.give_up_forking(&why),
                ForkReport::Forked(id) | ForkReport::Failed(id, _) | ForkReport::Ended(id, _) => id,
            };
            let Some((at, replica)) = self.find(id) else { continue };
            match report {
                ForkReport::Failed(_, why) => {
                    self.vacate(at, Err(format!("cannot be forked: {}", why.escape_debug())));
                }
                ForkReport::Ended(_, status) => self.vacate(at, Ok(ExitStatus::from_raw(status))),
                _ => replica.body = Body::Forked(fds.pop()),
            }
        }
        if is_late {
            tracing::warn!("function {} was not ready in time; {ATTACH_HINT}", self.function.name);
        }
        if has_ended || is_late {
            self.lose_base();
        }
    }

    /// From now on each replica loads the program for itself.
    fn give_up_forking(&mut self, why: &str) {
        let name = &self.function.name;
        tracing::warn!("function {name} starts warm, not by fork: {}", why.escape_debug());
        let init = self.base.replace(Slot::new(format!("{name}.container")));
        if let Some(Base { mut launched, .. }) = init.and_then(|slot| slot.occupant) {
            launched.kill();
            launched.has_ended_by(Instant::now() + CLEARING);
            launched.reap(self.bundle.as_deref());
        }
        self.function.spec.start = Start::Warm;
        self.program.command.env_remove(INIT_VARIABLE);
    }

    /// The kernel ends a container's other processes with its first.
    fn lose_base(&mut self) {
        let Some(slot) = &mut self.base else { return };
        let Some(Base { launched, born, is_ready, .. }) = slot.occupant.take() else { return };
        let status = launched.reap(self.bundle.as_deref());
        let age = if is_ready { born.elapsed() } else { Duration::ZERO };
        self.pause = Some(slot.fail(format!("ended ({status}); restarting it"), age));
        for at in 0..self.slots.len() {
            if let Some(Replica { body: Body::Forked(_), .. }) = self.slots[at].occupant {
                self.vacate(at, Err("ended with its container; restarting it".into()));
            }
        }
    }

    fn supervise_replica(&mut self, at: usize) {
        let Slot { name, occupant: Some(replica), .. } = &mut self.slots[at] else { return };
        let now = Instant::now();
        let is_overdue = replica.due().is_some_and(|due| due <= now);
        let is_stuck = is_overdue && matches!(replica.phase, Phase::Killed(_));
        let has_ended = match &mut replica.body {
            Body::Launched(launched) => launched.has_ended_by(now) || is_stuck,
            Body::Forked(_) if is_stuck => return self.lose_base(),
            Body::Forked(_) => false,
        };
        if has_ended {
            let body = std::mem::replace(&mut replica.body, Body::Forked(None));
            let Body::Launched(launched) = body else { unreachable!("INIT reports its own") };
            let status = launched.reap(self.bundle.as_deref());
            self.vacate(at, Ok(status));
        } else if is_overdue {
            if replica.is_active() {
                tracing::warn!("function {name} was not ready in time; {ATTACH_HINT}");
            }
            replica.kill();
        }
    }

    fn vacate(&mut self, at: usize, outcome: Result<ExitStatus, String>) {
        let slot = &mut self.slots[at];
        let Some(replica) = slot.occupant.take() else { return };
        let what = match outcome {
            _ if replica.is_retired => return slot.restarts.failures = 0,
            Ok(status) if status.success() && self.function.spec.scale.is_none() => {
                tracing::info!("function {} has finished ({status}), and stays down", slot.name);
                return slot.is_finished = true;
            }
            Ok(status) => format!("ended ({status}); restarting it"),
            Err(what) => what,
        };
        let age = if replica.has_served { replica.born.elapsed() } else { Duration::ZERO };
        self.pause = self.pause.max(Some(slot.fail(what, age)));
    }

    fn start_base(&mut self, poller: &Poller) {
        let (Some(slot @ Slot { occupant: None, .. }), Some(bundle)) =
            (&mut self.base, &self.bundle)
        else {
            return;
        };
        let init = (self.function.spec.replica_start() == Start::Fork).then_some(&self.program);
        match Base::start(bundle, init, poller) {
            Ok(base) => slot.occupant = Some(base),
            Err(error) => {
                self.pause = Some(slot.fail(format!("cannot start: {error}"), Duration::ZERO))
            }
        }
    }

    /// Where a replica should start now. One that is still stopping keeps its slot, so there are
    /// never more processes than `max`.
    fn vacancy(&self) -> Option<usize> {
        let finished = self.slots.iter().filter(|slot| slot.is_finished).count();
        let is_short =
            self.replicas().filter(|it| it.is_active()).count() + finished < self.wanted as usize;
        let can_start = self.base.is_none() || self.running_base().is_some_and(|it| it.is_ready);
        let vacant =
            self.slots.iter().position(|slot| slot.occupant.is_none() && !slot.is_finished);
        vacant.filter(|_| is_short && can_start)
    }

    fn launch(&mut self, id: ReplicaId, poller: &Poller) -> io::Result<Body> {
        let start = self.function.spec.replica_start();
        if start != Start::Fork {
            self.program.command.env(REPLICA_VARIABLE, id.to_string());
        }
        let Some(bundle) = &self.bundle else {
            return Launched::plain(&mut self.program.command, poller).map(Body::Launched);
        };
        let launched = match self.running_base() {
            Some(base) if start == Start::Fork => {
                return base.fork(id).map(|()| Body::Forked(None));
            }
            Some(base) => {
                let container = base.launched.container.as_ref().expect("a base has its own");
                Launched::warm(bundle, container, &self.program, poller)
            }
            None => {
                let nothing = File::open("/dev/null")?;
                Launched::cold(bundle, Some((&self.program, nothing.as_fd())), poller)
            }
        };
        launched.map(Body::Launched)
    }

    fn start_replica(&mut self, at: usize, poller: &Poller) {
        // Neither end of the range names a replica.
        let serials = (1 << SERIAL_BITS) - 1;
        self.last_id = self.last_id & !serials | ((self.last_id & serials) % serials + 1);
        let (id, born) = (self.last_id, Instant::now());
        match self.launch(id, poller) {
            Ok(body) => {
                let (phase, has_served, is_retired) =
                    (Phase::Starting(born + self.time_limit), false, false);
                self.slots[at].occupant =
                    Some(Replica { id, body, phase, born, has_served, is_retired });
                self.starts += 1;
            }
            Err(error) => {
                let what = format!("cannot start: {error}");
                self.pause = Some(self.slots[at].fail(what, Duration::ZERO));
            }
        }
    }

    pub fn terminate(&mut self) {
        self.slots.iter_mut().flat_map(|slot| &mut slot.occupant).for_each(Replica::retire);
    }

    /// Kills what has not ended by `limit`.
    pub fn kill_at(&mut self, limit: Instant) {
        for replica in self.slots.iter_mut().flat_map(|slot| &mut slot.occupant) {
            replica.await_end(limit);
            replica.kill();
        }
        self.running_base().inspect(|base| base.launched.kill());
    }

    /// Waits for the runtimes to remove their containers.
    pub fn reap(mut self) {
        let limit = Instant::now() + CLEARING;
        let replicas = self.slots.drain(..).flat_map(|slot| match slot.occupant?.body {
            Body::Launched(launched) => Some(launched),
            Body::Forked(_) => None,
        });
        for mut launched in replicas.chain(self.base.and_then(|slot| Some(slot.occupant?.launched)))
        {
            launched.has_ended_by(limit);
            launched.reap(self.bundle.as_deref());
        }
    }
}
