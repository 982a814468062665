//! One worker: a run-to-completion loop over HTTP and the fabric, a pass at a time.

use std::io;
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use offpath_control::assignment::{Assignment, Load, WorkerId};
use offpath_control::blob;
use offpath_control::control_socket::{
    Boot, ControlSocket, Directive, InheritedFd, Report, Snapshot,
};
use offpath_manifest::{Manifest, Plan};
use offpath_metrics::{Metric, Page, seconds};
use offpath_os::clock::{self, Nanos, SECOND};
use offpath_os::pace::{Pace, Pacer};
use offpath_os::poll::{Events, Interest, Poller, Token};
use offpath_os::shm::Mapping;
use offpath_wire::NodeId;

use crate::clients::Clients;
use crate::effort::Effort;
use crate::handover::Exchange;
use crate::socket::Listener;
use crate::upstream::{Answer, Upstream};
use crate::{CLIENT, CONTROL_SOCKET, INBOX, LISTENER, UPSTREAM};

pub(crate) struct Worker<U> {
    id: WorkerId,
    node: NodeId,
    plan: Plan,
    clients: Clients<U>,
    exchange: Exchange,
    control_socket: ControlSocket,
    poller: Poller,
    pacer: Pacer,
    effort: Effort,
    /// The time of the last report to the master, and the useful time until then.
    reported: (Nanos, Nanos),
    /// Until it opens. Clients are better off waiting in the kernel's queue, or with another
    /// worker, than being told 503 while links come up.
    listener: Option<Listener>,
    /// When to open even if some link is still down.
    open_by: Nanos,
    events: Events,
    answers: Vec<Answer>,
}

impl<U: Upstream> Worker<U> {
    pub fn new(
        plan: Plan,
        boot: &Boot<Manifest>,
        listener: Listener,
        mut upstream: U,
        mut control_socket: ControlSocket,
        poller: Poller,
    ) -> io::Result<Self> {
        let (id, now) = (boot.worker, clock::now());
        let assignment = Assignment { serving: boot.serving, ..Assignment::default() };
        let plan = match &boot.reloaded {
            Some(manifest) => plan.rerouted(manifest.plan().map_err(io::Error::other)?),
            None => plan,
        };
        upstream.share(assignment.serving);
        poller.add(&control_socket, Token::new(CONTROL_SOCKET, 0), Interest::Input)?;
        let shared = Mapping::new(control_socket.take(InheritedFd::Shared)?, 0)?;
        Ok(Self {
            id,
            node: boot.node,
            clients: Clients::new(&plan, &boot.secrets, shared, upstream, poller.clone())?,
            exchange: Exchange::new(
                id,
                assignment,
                plan.gateway.workers.most(),
                &mut control_socket,
                &poller,
            )?,
            pacer: Pacer::new(plan.network.wait.resolve(boot.has_spare_core), true),
            effort: Effort::default(),
            reported: (now, 0),
            listener: Some(listener),
            // An app must answer with one node down, but a worker that is only there to help can
            // wait for as long as links take.
            open_by: now + if id == 0 { SECOND } else { 30 * SECOND },
            events: Events::default(),
            answers: Vec::new(),
            plan,
            control_socket,
            poller,
        })
    }

    /// Makes one pass. Unless it `may_sleep` it never blocks, so another's loop can drive it.
    pub fn step(&mut self, may_sleep: bool) -> io::Result<()> {
        let now = clock::now();
        self.clients.set_time(now, SystemTime::now());
        let mut worked = false;
        while let Some(event) = self.events.pop() {
            match event.token.class {
                CLIENT => self.clients.notify(event),
                LISTENER => self.clients.accept(),
                UPSTREAM => self.clients.upstream().notify(event),
                INBOX => self.exchange.notify(),
                _ => self.obey(now)?,
            }
            worked |= matches!(event.token.class, CLIENT | LISTENER);
        }
        self.clients.upstream().flush(now);
        self.clients.upstream().poll(now, &mut self.answers)?;
        worked |= !self.answers.is_empty();
        for (tag, result) in self.answers.drain(..) {
            self.clients.answer(tag, result);
        }
        worked |= self.clients.maintain();
        let is_due = |_: &mut _| now >= self.open_by || self.clients.upstream().is_ready();
        if let Some(listener) = self.listener.take_if(is_due) {
            self.clients.listen(listener)?;
            self.clients.retire(self.exchange.is_retiring());
        }
        if self.listener.is_none() {
            self.exchange.maintain(now, &mut self.clients);
        }
        self.clients.upstream().flush(now);

        let wake_at = match self.pacer.next(now, worked) {
            Pace::Sleep if may_sleep => self.clients.upstream().arm(now).unwrap_or(now),
            _ => now,
        };
        let chore = if self.listener.is_some() { self.open_by } else { self.exchange.next_chore() };
        let wake_at = wake_at.min(chore).min(self.clients.next_chore());
        self.poller.wait(&mut self.events, clock::until(wake_at, now))
    }

    fn obey(&mut self, now: Nanos) -> io::Result<()> {
        let useful = self.effort.useful(&self.pacer);
        match self.control_socket.serve(|| self.snapshot(), || self.measure(useful))? {
            Some((Directive::Weigh(weight), _)) => self.clients.upstream().weigh(weight),
            Some((Directive::Assignment(assignment), _)) => {
                let load = self.load(assignment.serial, now, useful);
                self.take_up(assignment);
                self.control_socket.report(&Report::Load(load))?;
            }
            Some((Directive::Drain, _)) => {
                // No worker gives connections away any more, not even one that was retiring.
                let assignment = Assignment {
                    serving: self.plan.gateway.workers.most(),
                    ..Assignment::default()
                };
                self.exchange.assign(assignment, &mut self.clients);
                self.clients.drain();
            }
            Some((Directive::Reload(serial), fds)) => {
                let outcome = self.reload(fds).map_err(|error| error.to_string());
                self.control_socket.report(&Report::Reloaded(serial, outcome))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn load(&mut self, serial: u64, now: Nanos, useful: Nanos) -> Load {
        let (then, before) = std::mem::replace(&mut self.reported, (now, useful));
        let in_transit = self.clients.departures().len() + self.exchange.in_transit();
        Load {
            serial,
            elapsed: now - then,
            useful: useful - before,
            lively: self.clients.traffic().take_lively(now),
            connections: (self.clients.count() + in_transit) as u32,
            is_open: self.listener.is_none(),
        }
    }

    fn take_up(&mut self, assignment: Assignment) {
        let was_retiring = self.exchange.is_retiring();
        self.clients.upstream().share(assignment.serving);
        self.exchange.assign(assignment, &mut self.clients);
        if self.exchange.is_retiring() != was_retiring && self.listener.is_none() {
            self.clients.retire(!was_retiring);
        }
    }

    fn reload(&mut self, fds: Vec<OwnedFd>) -> io::Result<()> {
        let (manifest, secrets): (Manifest, _) = blob::open(fds)?;
        let plan = self.plan.rerouted(manifest.plan().map_err(io::Error::other)?);
        self.clients.reload(&plan, &secrets)?;
        self.plan = plan;
        Ok(())
    }

    fn snapshot(&self) -> Snapshot {
        let snapshot = self.clients.snapshot();
        let unanswered = snapshot.unanswered + self.exchange.in_transit() as u32;
        Snapshot { ready: snapshot.ready && self.listener.is_none(), unanswered, ..snapshot }
    }

    fn measure(&self, useful: Nanos) -> Page {
        let worker = (self.id + 1).to_string();
        let mut page = Page::on(self.plan.node_name(self.node)).with("worker", &worker);
        let labels = [("role", "gateway"), ("side", "host")];
        page.add(Metric::Busy, &labels, seconds(self.pacer.busy()));
        page.add(Metric::GatewayUseful, &[], seconds(useful));
        page.add(Metric::GatewayHandovers, &[], self.exchange.given);
        self.clients.measure(&self.plan, self.node, &mut page);
        page
    }
}
