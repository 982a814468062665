//! The NIC: flow queues, the scheduler, PUs and IO engines. Cycles in which nothing happens are
//! free.

mod calendar;
mod cluster;
mod port;
mod pu;

use std::collections::VecDeque;
use std::ops::Range;

use offpath_sched::Scheduler;

use self::calendar::Calendar;
use self::cluster::{Cluster, Task};
pub use self::port::Engine;
use self::port::{Owner, Port, Transfer};
use self::pu::Pu;
use crate::Cycle;
use crate::context::Context;
use crate::error::Error;
use crate::ingress::{Ingress, Step};
use crate::memory::Shared;
use crate::meter::{Meter, Timeline};
use crate::packet::Packet;
use crate::scenario::{IoPolicy, Scenario};
use crate::summary::Summary;
use crate::trace::Trace;

#[derive(Clone, Copy, Debug)]
enum Happening {
    Send,
    Arrive,
    Dispatch,
    Resume(u16),
    Arbitrate(u16),
    EndFetch(u16),
    Idle(u16),
    Release(u16),
    EndTransfer(u16),
    Deliver { tenant: u16, event: u16 },
}

/// A flow management queue.
struct Queue {
    /// With the cycle of each one's arrival.
    packets: VecDeque<(Cycle, Packet)>,
    bytes: u64,
    ecn_threshold: u64,
}

pub struct Nic<'a> {
    scenario: &'a Scenario,
    now: Cycle,
    calendar: Calendar<Happening>,
    ingress: Ingress<'a>,
    /// The one `Send` in the calendar that counts.
    next_send: Option<Cycle>,
    on_the_wire: VecDeque<(usize, Packet)>,
    queues: Vec<Queue>,
    scheduler: Box<dyn Scheduler>,
    is_dispatching: bool,
    picked: Option<Task>,
    clusters: Vec<Cluster>,
    slots: Vec<Option<Task>>,
    pus: Vec<Pu>,
    shared: Shared,
    ports: [Port<'a>; 4],
    out_of_l1: Cycle,
    contexts: Vec<Context<'a>>,
    buffer: Vec<u8>,
    unmatched: u64,
    meters: Vec<Meter>,
    timeline: Timeline,
    trace: Trace,
}

impl<'a> Nic<'a> {
    pub fn new(
        scenario: &'a Scenario,
        contexts: Vec<Context<'a>>,
        ingress: Ingress<'a>,
        mut trace: Trace,
    ) -> Self {
        let (nic, tenants) = (&scenario.nic, &scenario.tenants);
        let weights: Vec<_> = tenants.iter().map(|tenant| tenant.priority).collect();
        let queues = tenants.iter().zip(scenario.queue_capacities()).map(|(tenant, room)| Queue {
            packets: VecDeque::new(),
            bytes: 0,
            ecn_threshold: tenant.ecn_threshold.map_or(room / 2, |it| it.0),
        });
        let (clusters, slots) = (nic.clusters as usize, nic.clusters * nic.slots());
        trace.begin(scenario);
        Self {
            scenario,
            now: 0,
            calendar: Calendar::new(),
            ingress,
            next_send: None,
            on_the_wire: VecDeque::new(),
            queues: queues.collect(),
            scheduler: nic.scheduler.build(&weights, slots),
            is_dispatching: false,
            picked: None,
            clusters: (0..clusters).map(|index| Cluster::new(nic, index)).collect(),
            slots: (0..slots).map(|_| None).collect(),
            pus: (0..nic.pus() as usize).map(|pu| Pu::new(pu % clusters)).collect(),
            shared: Shared::new(nic),
            ports: Engine::ALL.map(|engine| Port::new(scenario, engine)),
            out_of_l1: 0,
            contexts,
            buffer: Vec::new(),
            unmatched: 0,
            meters: tenants.iter().map(|_| Meter::new()).collect(),
            timeline: Timeline::new(scenario.window),
            trace,
        }
    }

    pub fn run(mut self) -> Result<(Summary, Vec<Context<'a>>), Error> {
        let outcome = self.simulate();
        outcome.and(self.trace.end())?;
        self.timeline.close(self.now, &mut self.meters);
        let Self { scenario, now, meters, timeline, ingress, unmatched, .. } = self;
        let summary = Summary::new(scenario, now, meters, &timeline, &ingress.pauses, unmatched);
        Ok((summary, self.contexts))
    }

    fn simulate(&mut self) -> Result<(), Error> {
        let end = self.scenario.cycles.unwrap_or(Cycle::MAX);
        self.send_at(0);
        while let Some((at, happening)) = self.calendar.pop() {
            self.now = at.min(end);
            self.timeline.reach(self.now, &mut self.meters);
            match happening {
                _ if at >= end => break,
                Happening::Send if self.next_send == Some(at) => self.send()?,
                Happening::Send => {}
                Happening::Arrive => self.arrive(),
                Happening::Dispatch => self.dispatch(),
                Happening::Resume(pu) => self.resume(pu.into()),
                Happening::Arbitrate(port) => self.arbitrate(port.into()),
                Happening::EndFetch(slot) => self.end_fetch(slot.into()),
                Happening::Idle(pu) => self.idle(pu.into()),
                Happening::Release(slot) => self.release(slot.into()),
                Happening::EndTransfer(slot) => self.end_transfer(slot.into()),
                Happening::Deliver { tenant, event } => {
                    self.meters[usize::from(tenant)].events[usize::from(event)].delivered =
                        Some(at);
                }
            }
        }
        Ok(())
    }

    fn send_at(&mut self, at: Cycle) {
        if self.next_send.is_none_or(|next| at < next) {
            self.next_send = Some(at);
            self.calendar.push(at, Happening::Send);
        }
    }

    fn send(&mut self) -> Result<(), Error> {
        self.next_send = None;
        loop {
            match self.ingress.step(self.now)? {
                Step::Sent(arrival, tenant, packet) => {
                    self.on_the_wire.push_back((tenant, packet));
                    self.calendar.push(arrival, Happening::Arrive);
                }
                Step::Passed => self.unmatched += 1,
                Step::Wait(until) => {
                    until.inspect(|until| self.send_at(*until));
                    return Ok(());
                }
            }
        }
    }

    fn arrive(&mut self) {
        let Some((tenant, mut packet)) = self.on_the_wire.pop_front() else { return };
        let queue = &mut self.queues[tenant];
        let is_marked = queue.bytes > queue.ecn_threshold && packet.mark();
        self.meters[tenant].arrive(packet.size, is_marked, self.now);
        queue.bytes += u64::from(packet.size);
        queue.packets.push_back((self.now, packet));
        self.trace.queue(tenant, queue.packets.len(), self.now);
        self.scheduler.arrive(tenant, self.now);
        self.wake_scheduler();
    }

    fn submit(&mut self, engine: Engine, transfer: Transfer) {
        let port = engine as usize;
        self.ports[port].submit(transfer, self.now);
        if !self.ports[port].is_busy {
            self.arbitrate(port);
        }
    }

    /// In the RTL the host's two directions can begin together, but neither while the other is in
    /// the middle of a transaction.
    fn arbitrate(&mut self, port: usize) {
        if port <= Engine::HostRead as usize && self.scenario.nic.io_scheduler == IoPolicy::Fifo {
            let Range { start, end } = self.ports[1 - port].latest;
            if start < self.now && self.now < end {
                self.ports[port].is_busy = true;
                return self.calendar.push(end, Happening::Arbitrate(port as u16));
            }
        }
        let started = self.ports[port].start(self.now, &mut self.out_of_l1);
        self.ports[port].is_busy = started.is_some();
        let Some(transaction) = started else { return };
        let Transfer { tenant, owner, bytes, .. } = transaction.piece;
        self.calendar.push(transaction.frees, Happening::Arbitrate(port as u16));
        self.trace.transaction(port, tenant, bytes, self.ports[port].latest.clone());
        let ending = match owner {
            Owner::Kernel(slot) => {
                self.meters[tenant].io_bytes[port] += u64::from(bytes);
                Happening::EndTransfer(slot as u16)
            }
            Owner::Event(event) => {
                Happening::Deliver { tenant: tenant as u16, event: event as u16 }
            }
            Owner::Fetch(slot) => Happening::EndFetch(slot as u16),
        };
        transaction.ends.inspect(|at| self.calendar.push(*at, ending));
    }
}
