//! A packet's way from its flow's queue, through a cluster's L1, to a PU.

use std::collections::VecDeque;

use super::port::{Engine, Owner, Transfer};
use super::pu::Next;
use super::{Happening, Nic};
use crate::memory::PACKET_RING;
use crate::meter::Journey;
use crate::packet::Packet;
use crate::scenario::Hardware;

/// Of the packet ring, in bytes.
const GRAIN: u64 = 64;

pub struct Task {
    pub journey: Journey,
    pub packet: Packet,
    /// While its kernel runs.
    pub pu: Option<usize>,
    /// Its transfers, which keep the slot, and not the PU.
    pub in_flight: u32,
    /// Its number in its cluster's ring.
    place: u64,
}

/// Neighbouring PUs and slots are in different clusters.
pub struct Cluster {
    free_slots: Vec<usize>,
    idle_pus: VecDeque<usize>,
    /// The slots whose packets wait for room in the ring, and for a PU.
    without_room: VecDeque<usize>,
    fetched: VecDeque<usize>,
    /// Each packet's bytes, and whether it is done. Room comes back only in order.
    ring: VecDeque<(u64, bool)>,
    ring_bytes: u64,
    first_place: u64,
}

impl Cluster {
    pub fn new(nic: &Hardware, index: usize) -> Self {
        let own =
            |each: u32| (index..(each * nic.clusters) as usize).step_by(nic.clusters as usize);
        Self {
            free_slots: own(nic.slots()).collect(),
            idle_pus: own(nic.pus_per_cluster).collect(),
            without_room: VecDeque::new(),
            fetched: VecDeque::new(),
            ring: VecDeque::new(),
            ring_bytes: 0,
            first_place: 0,
        }
    }

    /// How many packets it would take. Two may wait at its door.
    fn room(&self) -> usize {
        if self.without_room.len() < 2 { self.free_slots.len() } else { 0 }
    }
}

impl Nic<'_> {
    pub(super) fn wake_scheduler(&mut self) {
        if !std::mem::replace(&mut self.is_dispatching, true) {
            self.calendar.push(self.now, Happening::Dispatch);
        }
    }

    fn pick(&mut self) -> Option<Task> {
        let (now, tenant) = (self.now, self.scheduler.pick(self.now)?);
        let queue = &mut self.queues[tenant];
        let (arrived, packet) = queue.packets.pop_front().expect("an empty queue was picked");
        let (size, backlog) = (packet.size, queue.packets.len());
        queue.bytes -= u64::from(size);
        self.trace.queue(tenant, backlog, now);
        if self.ingress.release(tenant, size) {
            self.send_at(now);
        }
        let journey = Journey { tenant, size, arrived, scheduled: now, backlog, started: 0 };
        Some(Task { journey, packet, pu: None, in_flight: 0, place: 0 })
    }

    /// One packet a cycle. The scheduler picks the next at once, and that waits for a slot: in its
    /// tenant's home cluster, or else in the emptiest.
    pub(super) fn dispatch(&mut self) {
        let Some(task) = self.picked.take().or_else(|| self.pick()) else {
            return self.is_dispatching = false;
        };
        let (home, room) =
            (task.journey.tenant % self.clusters.len(), |it: &usize| self.clusters[*it].room());
        let chosen = Some(home).filter(|it| room(it) > 0);
        let chosen = chosen.or_else(|| (0..self.clusters.len()).rev().max_by_key(room));
        let Some(cluster) = chosen.filter(|it| room(it) > 0) else {
            return (self.picked, self.is_dispatching) = (Some(task), false);
        };
        let slot = self.clusters[cluster].free_slots.pop().expect("it has room");
        self.slots[slot] = Some(task);
        self.clusters[cluster].without_room.push_back(slot);
        self.fetch(cluster);
        self.calendar.push(self.now + 1, Happening::Dispatch);
    }

    fn fetch(&mut self, index: usize) {
        loop {
            let cluster = &mut self.clusters[index];
            let Some(&slot) = cluster.without_room.front() else { return };
            let task = self.slots[slot].as_mut().expect("a slot that waits is taken");
            let Journey { tenant, size, .. } = task.journey;
            let bytes = u64::from(size).next_multiple_of(GRAIN);
            // An empty ring takes any packet.
            if cluster.ring_bytes > 0 && cluster.ring_bytes + bytes > PACKET_RING {
                return;
            }
            cluster.without_room.pop_front();
            task.place = cluster.first_place + cluster.ring.len() as u64;
            cluster.ring.push_back((bytes, false));
            cluster.ring_bytes += bytes;
            self.submit(Engine::L2, Transfer::new(tenant, Owner::Fetch(slot), size));
        }
    }

    /// The decision hides behind the fetch, unless it takes longer.
    pub(super) fn end_fetch(&mut self, slot: usize) {
        let scheduled = self.slots[slot].as_ref().expect("it was fetched").journey.scheduled;
        let decided = scheduled + self.scenario.nic.decision_cycles;
        if decided > self.now {
            return self.calendar.push(decided, Happening::EndFetch(slot as u16));
        }
        let cluster = slot % self.clusters.len();
        self.clusters[cluster].fetched.push_back(slot);
        self.launch(cluster);
    }

    fn launch(&mut self, cluster: usize) {
        let (cluster, now) = (&mut self.clusters[cluster], self.now);
        let (Some(&slot), Some(&index)) = (cluster.fetched.front(), cluster.idle_pus.front())
        else {
            return;
        };
        cluster.fetched.pop_front();
        cluster.idle_pus.pop_front();
        let Task { journey, packet, pu, .. } = self.slots[slot].as_mut().expect("it was fetched");
        *pu = Some(index);
        let (pu, context) = (&mut self.pus[index], &self.contexts[journey.tenant]);
        let start = now + self.scenario.nic.launch_cycles;
        journey.started = now;
        packet.write_to(&mut pu.scratch.packet);
        pu.core = context.call(context.kernel.entry, &mut pu.scratch, packet.payload_offset, start);
        pu.serial = self.meters[journey.tenant].start(now);
        (pu.next, pu.tenant, pu.slot, pu.was_stopped) =
            (Next::Execute, journey.tenant, slot, false);
        pu.deadline = start + context.tenant.cycle_limit;
        self.resume(index);
    }

    pub(super) fn vacate(&mut self, index: usize) {
        let (pu, now) = (&self.pus[index], self.now);
        let Task { journey, pu: runner, .. } = self.slots[pu.slot].as_mut().expect("it is running");
        *runner = None;
        self.meters[pu.tenant].finish(journey.started, pu.core.retired, pu.was_stopped, now);
        self.trace.kernel(index, pu.serial, journey, now);
        self.calendar.push(now + 1, Happening::Idle(index as u16));
        self.release_if_done(pu.slot);
    }

    pub(super) fn release_if_done(&mut self, slot: usize) {
        if self.slots[slot].as_ref().is_some_and(|it| it.in_flight == 0) {
            let at = self.now + self.scenario.nic.release_cycles;
            self.calendar.push(at, Happening::Release(slot as u16));
        }
    }

    pub(super) fn idle(&mut self, pu: usize) {
        let cluster = pu % self.clusters.len();
        self.clusters[cluster].idle_pus.push_back(pu);
        self.launch(cluster);
    }

    /// The scheduler has heard that the slot's packet is done.
    pub(super) fn release(&mut self, slot: usize) {
        let Task { journey, place, .. } = self.slots[slot].take().expect("it was taken");
        let (index, now) = (slot % self.clusters.len(), self.now);
        self.scheduler.charge(journey.tenant, now - journey.started, now);
        self.scheduler.finish(journey.tenant, now);
        let cluster = &mut self.clusters[index];
        cluster.free_slots.push(slot);
        cluster.ring[(place - cluster.first_place) as usize].1 = true;
        while let Some((bytes, _)) = cluster.ring.pop_front_if(|it| it.1) {
            cluster.ring_bytes -= bytes;
            cluster.first_place += 1;
        }
        self.fetch(index);
        self.wake_scheduler();
    }
}
