//! The NIC: flow queues, the scheduler, PUs and IO engines. Cycles in which nothing happens are
//! free.

mod calendar;
mod port;
mod pu;

use std::collections::VecDeque;

use offpath_sched::Scheduler;

use self::calendar::Calendar;
pub use self::port::Engine;
use self::port::{Owner, Port, Transfer};
use self::pu::{Next, Pu};
use crate::Cycle;
use crate::context::Context;
use crate::error::Error;
use crate::ingress::{Ingress, Step};
use crate::meter::{Meter, Timeline};
use crate::packet::Packet;
use crate::scenario::Scenario;
use crate::summary::Summary;
use crate::trace::Trace;

/// With its one beat, a packet of 64 bytes takes the paper's 13 cycles from L2 to L1.
const FETCH_CYCLES: Cycle = 12;

#[derive(Clone, Copy, Debug)]
enum Happening {
    Send,
    Arrive,
    Dispatch,
    Resume(u16),
    Arbitrate(Engine),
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
    /// When the packet buffer's read port is free.
    next_fetch: Cycle,
    pus: Vec<Pu>,
    idle: VecDeque<usize>,
    ports: [Port<'a>; 4],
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
        // Neighbours are in different clusters, which spreads a light load.
        let pus = 0..nic.pus() as usize;
        trace.begin(scenario);
        Self {
            scenario,
            now: 0,
            calendar: Calendar::new(),
            ingress,
            next_send: None,
            on_the_wire: VecDeque::new(),
            queues: queues.collect(),
            scheduler: nic.scheduler.build(&weights, nic.pus()),
            is_dispatching: false,
            next_fetch: 0,
            pus: pus.clone().map(|pu| Pu::new(pu % nic.clusters as usize)).collect(),
            idle: pus.collect(),
            ports: Engine::ALL.map(|engine| Port::new(scenario, engine)),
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
                Happening::Arbitrate(engine) => self.arbitrate(engine),
                Happening::EndTransfer(pu) => self.end_transfer(pu.into()),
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

    fn wake_scheduler(&mut self) {
        if !self.is_dispatching && !self.idle.is_empty() {
            self.is_dispatching = true;
            self.calendar.push(self.now, Happening::Dispatch);
        }
    }

    /// The scheduler is pipelined: it starts at most one decision in a cycle.
    fn dispatch(&mut self) {
        let (now, nic) = (self.now, &self.scenario.nic);
        let choice = self.idle.front().and_then(|pu| Some((*pu, self.scheduler.pick(now)?)));
        let Some((index, tenant)) = choice else { return self.is_dispatching = false };
        self.calendar.push(now + 1, Happening::Dispatch);
        self.idle.pop_front();

        let queue = &mut self.queues[tenant];
        let (arrived, packet) = queue.packets.pop_front().expect("an empty queue was picked");
        queue.bytes -= u64::from(packet.size);
        self.trace.queue(tenant, queue.packets.len(), now);
        if self.ingress.release(tenant, packet.size) {
            self.send_at(now);
        }

        self.next_fetch = self.next_fetch.max(now) + nic.beats(packet.size);
        // The decision's latency overlaps the fetch, as in the paper's §5.2.
        let start = (self.next_fetch + FETCH_CYCLES).max(now + nic.decision_cycles);
        let start = start + nic.launch_cycles;
        let (pu, context) = (&mut self.pus[index], &self.contexts[tenant]);
        packet.write_to(&mut pu.scratch.packet);
        pu.core = context.call(context.kernel.entry, &mut pu.scratch, packet.payload_offset, start);
        pu.serial = self.meters[tenant].start(arrived, now);
        (pu.next, pu.tenant, pu.taken, pu.was_stopped) = (Next::Execute, tenant, now, false);
        pu.deadline = start + context.tenant.cycle_limit;
        self.resume(index);
    }

    fn vacate(&mut self, index: usize) {
        let (pu, now) = (&self.pus[index], self.now);
        self.scheduler.charge(pu.tenant, now - pu.taken, now);
        self.scheduler.finish(pu.tenant, now);
        self.meters[pu.tenant].finish(pu.taken, pu.core.retired, pu.was_stopped, now);
        self.trace.kernel(index, pu.tenant, pu.serial, pu.scratch.packet.len(), pu.taken..now);
        self.idle.push_back(index);
        self.wake_scheduler();
    }

    fn submit(&mut self, engine: Engine, transfer: Transfer) {
        let port = &mut self.ports[engine as usize];
        port.submit(transfer, self.now);
        if !port.is_busy {
            self.arbitrate(engine);
        }
    }

    fn arbitrate(&mut self, engine: Engine) {
        let port = &mut self.ports[engine as usize];
        let started = port.start(self.now);
        port.is_busy = started.is_some();
        let Some(transaction) = started else { return };
        let Transfer { tenant, owner, bytes } = transaction.piece;
        self.calendar.push(transaction.frees, Happening::Arbitrate(engine));
        self.trace.transaction(engine, tenant, bytes, self.now..transaction.frees);
        let ending = match owner {
            Owner::Pu(pu) => {
                self.meters[tenant].io_bytes[engine as usize] += u64::from(bytes);
                Happening::EndTransfer(pu as u16)
            }
            Owner::Event(event) => {
                Happening::Deliver { tenant: tenant as u16, event: event as u16 }
            }
        };
        transaction.ends.inspect(|at| self.calendar.push(*at, ending));
    }
}
