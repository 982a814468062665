//! The result of a run, as JSON and as text.

use std::fmt;

use serde::Serialize;

use crate::Cycle;
use crate::meter::{Meter, Timeline, Totals};
use crate::scenario::{Scenario, Tenant};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum Fault {
    CycleLimit,
    IllegalRead,
    IllegalWrite,
    IllegalJump,
    IllegalInstruction,
    HostPage,
}

impl From<Fault> for &str {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::CycleLimit => "cycle-limit",
            Fault::IllegalRead => "illegal-read",
            Fault::IllegalWrite => "illegal-write",
            Fault::IllegalJump => "illegal-jump",
            Fault::IllegalInstruction => "illegal-instruction",
            Fault::HostPage => "host-page",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Event {
    pub kind: Fault,
    pub packet: u64,
    pub pc: u32,
    pub address: Option<u32>,
    pub raised: Cycle,
    /// When it was in the host's memory.
    pub delivered: Option<Cycle>,
}

#[derive(Serialize)]
struct Window {
    end: Cycle,
    pus: f64,
    io_gbps: f64,
    /// The part of it in which the tenant had a packet waiting or running.
    active: f64,
}

#[derive(Serialize)]
struct Service {
    mean: f64,
    /// From the least to the most, in 101 steps.
    percentiles: Vec<Cycle>,
}

#[derive(Serialize)]
struct Report {
    name: String,
    packets: u64,
    bytes: u64,
    completed: u64,
    stopped: u64,
    ecn_marked: u64,
    pauses: u64,
    instructions: u64,
    first_arrival: Option<Cycle>,
    last_finish: Option<Cycle>,
    mpps: f64,
    mean_pus: f64,
    mean_queue: f64,
    longest_queue: u64,
    /// Of all its packets. One that still waits counts with its age.
    mean_wait: f64,
    waiting: u64,
    /// For how long, at the end, packets had waited and none had got a PU.
    unserved_for: Cycle,
    service: Service,
    host_write_bytes: u64,
    host_read_bytes: u64,
    egress_bytes: u64,
    l2_dma_bytes: u64,
    events: Vec<Event>,
    events_lost: u64,
    timeline: Vec<Window>,
}

#[derive(Serialize)]
pub struct Summary {
    seed: u64,
    cycles: Cycle,
    pus: u32,
    unmatched: u64,
    tenants: Vec<Report>,
}

fn per(amount: u64, count: u64) -> f64 {
    amount as f64 / count.max(1) as f64
}

fn windows(timeline: &Timeline, tenant: usize) -> Vec<Window> {
    let (mut start, mut before) = (0, Totals::default());
    let window = |(end, totals): &(Cycle, Vec<Totals>)| {
        let (span, after) = (end - start, totals[tenant]);
        let window = Window {
            end: *end,
            pus: per(after.pu_cycles - before.pu_cycles, span),
            io_gbps: per(8 * (after.io_bytes - before.io_bytes), span),
            active: per(after.active_cycles - before.active_cycles, span),
        };
        (start, before) = (*end, after);
        window
    };
    timeline.points.iter().map(window).collect()
}

impl Summary {
    pub fn new(
        scenario: &Scenario,
        cycles: Cycle,
        meters: Vec<Meter>,
        timeline: &Timeline,
        pauses: &[u64],
        unmatched: u64,
    ) -> Self {
        let report = |(index, (tenant, meter)): (usize, (&Tenant, Meter))| {
            let [host_write_bytes, host_read_bytes, egress_bytes, l2_dma_bytes] = meter.io_bytes;
            let percentile = |step| meter.service.value_at_quantile(f64::from(step) / 100.0);
            let waiting = meter.packets - meter.started;
            Report {
                name: tenant.name.clone(),
                packets: meter.packets,
                bytes: meter.bytes,
                completed: meter.completed,
                stopped: meter.stopped,
                ecn_marked: meter.marked,
                pauses: pauses[index],
                instructions: meter.instructions,
                first_arrival: meter.first_arrival,
                last_finish: meter.last_finish,
                mpps: per(1000 * meter.completed, cycles),
                mean_pus: per(meter.totals.pu_cycles, cycles),
                mean_queue: per(meter.totals.queued_cycles, cycles),
                longest_queue: meter.longest_queue,
                mean_wait: per(meter.totals.queued_cycles, meter.packets),
                waiting,
                unserved_for: if waiting > 0 { cycles - meter.unserved_since } else { 0 },
                service: Service {
                    mean: per(meter.served, meter.completed + meter.stopped),
                    percentiles: (0..=100).map(percentile).collect(),
                },
                host_write_bytes,
                host_read_bytes,
                egress_bytes,
                l2_dma_bytes,
                events_lost: meter.stopped.saturating_sub(meter.events.len() as u64),
                events: meter.events,
                timeline: windows(timeline, index),
            }
        };
        let tenants = scenario.tenants.iter().zip(meters).enumerate().map(report).collect();
        Self { seed: scenario.seed, cycles, pus: scenario.nic.pus(), unmatched, tenants }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a summary has only strings as keys")
    }
}

impl Report {
    const HEADER: [&str; 13] = [
        "tenant",
        "packets",
        "done",
        "stopped",
        "marked",
        "pauses",
        "Mpps",
        "PUs",
        "wait",
        "service p50",
        "p99",
        "IO bytes",
        "finished",
    ];
    const EVENTS_SHOWN: usize = 3;

    fn row(&self) -> [String; 13] {
        let io = self.host_write_bytes + self.host_read_bytes + self.egress_bytes;
        [
            self.name.clone(),
            self.packets.to_string(),
            self.completed.to_string(),
            self.stopped.to_string(),
            self.ecn_marked.to_string(),
            self.pauses.to_string(),
            format!("{:.2}", self.mpps),
            format!("{:.2}", self.mean_pus),
            format!("{:.0}", self.mean_wait),
            self.service.percentiles[50].to_string(),
            self.service.percentiles[99].to_string(),
            (io + self.l2_dma_bytes).to_string(),
            self.last_finish.map_or("-".into(), |cycle| cycle.to_string()),
        ]
    }

    fn write_events(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for event in self.events.iter().take(Self::EVENTS_SHOWN) {
            let Event { kind, packet, pc, raised, .. } = event;
            let (name, kind) = (&self.name, <&str>::from(*kind));
            let at = event.address.map(|it| format!(" at {it:#x}")).unwrap_or_default();
            write!(f, "\n{name}: {kind}{at} in cycle {raised}, packet {packet}, pc {pc:#x}")?;
        }
        match self.stopped.saturating_sub(self.events.len().min(Self::EVENTS_SHOWN) as u64) {
            0 => Ok(()),
            more => write!(f, "\n{}: and {more} more", self.name),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { cycles, pus, seed, unmatched, tenants } = self;
        writeln!(f, "{cycles} cycles at 1 GHz on {pus} PUs, seed {seed}; times are in cycles")?;
        let header = Report::HEADER.map(String::from);
        let rows: Vec<_> = [header].into_iter().chain(tenants.iter().map(Report::row)).collect();
        let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: [usize; 13] = std::array::from_fn(|column| widest(column).unwrap_or(0));
        for row in &rows {
            write!(f, "\n{}{}", row[0], " ".repeat(widths[0] - row[0].chars().count()))?;
            for (cell, width) in row.iter().zip(widths).skip(1) {
                write!(f, "  {cell:>width$}")?;
            }
        }
        // Any tenant may wait for as long as a packet holds a PU.
        let longest = tenants.iter().map(|it| it.service.percentiles[100]).max().unwrap_or(0);
        for it in tenants.iter().filter(|it| it.unserved_for > (2 * longest).max(cycles / 10)) {
            let Report { name, waiting, unserved_for, .. } = it;
            write!(
                f,
                "\n\n{name} is starved: {waiting} packets wait, and none has got a PU for {unserved_for} cycles"
            )?;
        }
        if *unmatched > 0 {
            write!(f, "\n\n{unmatched} packets matched no tenant and went to the host")?;
        }
        if tenants.iter().any(|tenant| tenant.stopped > 0) {
            writeln!(f)?;
        }
        tenants.iter().try_for_each(|tenant| tenant.write_events(f))
    }
}
