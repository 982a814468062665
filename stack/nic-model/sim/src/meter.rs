//! What is counted for each tenant, in memory that does not grow with the run.

use hdrhistogram::Histogram;

use crate::Cycle;
use crate::summary::Event;

/// One packet's times.
#[derive(Clone, Copy, Debug)]
pub struct Journey {
    pub tenant: usize,
    pub size: u32,
    pub arrived: Cycle,
    /// When it left its flow's queue, and how many it left behind there.
    pub scheduled: Cycle,
    pub backlog: usize,
    /// When it got a PU.
    pub started: Cycle,
}

/// Sums over all cycles so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub pu_cycles: u64,
    pub queued_cycles: u64,
    /// With a packet waiting or running.
    pub active_cycles: u64,
    pub io_bytes: u64,
}

pub struct Meter {
    pub packets: u64,
    pub bytes: u64,
    pub marked: u64,
    pub started: u64,
    pub completed: u64,
    pub stopped: u64,
    pub instructions: u64,
    /// Since when it has had packets waiting, none of which has got a PU.
    pub unserved_since: Cycle,
    pub longest_queue: u64,
    pub first_arrival: Option<Cycle>,
    pub last_finish: Option<Cycle>,
    /// By engine.
    pub io_bytes: [u64; 4],
    /// For how long each packet held its PU: exact up to 2,047 cycles, and to 0.1% beyond.
    pub service: Histogram<u64>,
    pub served: u64,
    pub events: Vec<Event>,
    pub totals: Totals,
    updated: Cycle,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            packets: 0,
            bytes: 0,
            marked: 0,
            started: 0,
            completed: 0,
            stopped: 0,
            instructions: 0,
            unserved_since: 0,
            longest_queue: 0,
            first_arrival: None,
            last_finish: None,
            io_bytes: [0; 4],
            service: Histogram::new(3).expect("three digits are within its range"),
            served: 0,
            events: Vec::new(),
            totals: Totals::default(),
            updated: 0,
        }
    }

    fn advance(&mut self, now: Cycle) -> Totals {
        let elapsed = now - std::mem::replace(&mut self.updated, now);
        let queued = self.packets - self.started;
        let running = self.started - self.completed - self.stopped;
        self.totals.pu_cycles += running * elapsed;
        self.totals.queued_cycles = self.totals.queued_cycles.saturating_add(queued * elapsed);
        self.totals.active_cycles += if queued + running > 0 { elapsed } else { 0 };
        self.totals.io_bytes = self.io_bytes.iter().sum();
        self.totals
    }

    pub fn arrive(&mut self, bytes: u32, is_marked: bool, now: Cycle) {
        self.advance(now);
        if self.packets == self.started {
            self.unserved_since = now;
        }
        self.packets += 1;
        self.bytes += u64::from(bytes);
        self.marked += u64::from(is_marked);
        self.longest_queue = self.longest_queue.max(self.packets - self.started);
        self.first_arrival.get_or_insert(now);
    }

    /// Returns the packet's number.
    pub fn start(&mut self, now: Cycle) -> u64 {
        self.advance(now);
        self.unserved_since = now;
        self.started += 1;
        self.started - 1
    }

    pub fn finish(&mut self, taken: Cycle, instructions: u64, was_stopped: bool, now: Cycle) {
        self.advance(now);
        *(if was_stopped { &mut self.stopped } else { &mut self.completed }) += 1;
        self.instructions += instructions;
        self.service.record(now - taken).expect("the histogram resizes itself");
        self.served += now - taken;
        self.last_finish = Some(now);
    }
}

/// Every tenant's totals at the end of each window. Windows merge in pairs when there are too many.
pub struct Timeline {
    window: Cycle,
    next: Cycle,
    pub points: Vec<(Cycle, Vec<Totals>)>,
}

impl Timeline {
    const MOST_POINTS: usize = 256;

    pub fn new(window: Cycle) -> Self {
        Self { window, next: window, points: Vec::new() }
    }

    #[inline]
    pub fn reach(&mut self, now: Cycle, meters: &mut [Meter]) {
        while self.next <= now {
            self.close(self.next, meters);
            if self.points.len() == Self::MOST_POINTS {
                self.window *= 2;
                self.points.retain(|(end, _)| end % self.window == 0);
            }
            self.next += self.window;
        }
    }

    pub fn close(&mut self, now: Cycle, meters: &mut [Meter]) {
        if self.points.last().map_or(0, |(end, _)| *end) < now {
            self.points.push((now, meters.iter_mut().map(|meter| meter.advance(now)).collect()));
        }
    }
}
