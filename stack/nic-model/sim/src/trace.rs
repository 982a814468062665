//! What is written as the run goes: a trace in the JSON Trace Event Format, which Perfetto opens,
//! and a table of packets.

use std::fmt;
use std::ops::Range;

use crate::Cycle;
use crate::error::Error;
use crate::meter::Journey;
use crate::nic::Engine;
use crate::output::Output;
use crate::scenario::Scenario;
use crate::summary::Fault;

// Perfetto groups tracks by process id.
const PUS: u32 = 1;
const ENGINES: u32 = 2;
const QUEUES: u32 = 3;

/// The format counts in microseconds.
struct Micros(Cycle);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

pub struct Trace {
    output: Option<Output>,
    packets: Option<Output>,
    /// As JSON strings.
    names: Vec<String>,
    separator: &'static str,
}

/// Writes one event's fields, and formats nothing unless there is a trace.
macro_rules! emit {
    ($trace:expr, $($fields:tt)*) => {
        if let Some(output) = &mut $trace.output {
            let separator = std::mem::replace(&mut $trace.separator, ",");
            output.write(format!("{separator}\n{{{}}}", format_args!($($fields)*)).as_bytes());
        }
    };
}

impl Trace {
    pub fn new(output: Option<Output>, mut packets: Option<Output>) -> Self {
        const HEADER: &[u8] = b"tenant,size,arrived,scheduled,backlog,started,ended\n";
        packets.iter_mut().for_each(|it| it.write(HEADER));
        Self { output, packets, names: Vec::new(), separator: "" }
    }

    pub fn begin(&mut self, scenario: &Scenario) {
        let Some(output) = &mut self.output else { return };
        output.write(br#"{"displayTimeUnit":"ns","traceEvents":["#);
        let quoted = |name: &str| serde_json::Value::from(name).to_string();
        self.names = scenario.tenants.iter().map(|tenant| quoted(&tenant.name)).collect();
        for (group, name) in [(PUS, "PUs"), (ENGINES, "IO engines"), (QUEUES, "Flow queues")] {
            self.label("process_name", group, 0, name);
        }
        let clusters = scenario.nic.clusters as usize;
        for pu in 0..scenario.nic.pus() as usize {
            let name = format!("cluster {} PU {}", pu % clusters, pu / clusters);
            self.label("thread_name", PUS, track(PUS, pu), &name);
        }
        for (port, name) in Engine::NAMES.into_iter().enumerate() {
            self.label("thread_name", ENGINES, track(ENGINES, port), name);
        }
    }

    fn label(&mut self, what: &str, pid: u32, tid: usize, name: &str) {
        emit!(
            self,
            r#""ph":"M","name":"{what}","pid":{pid},"tid":{tid},"args":{{"name":"{name}"}}"#
        );
    }

    pub fn kernel(&mut self, pu: usize, packet: u64, journey: &Journey, ended: Cycle) {
        let Journey { tenant, size, arrived, scheduled, backlog, started } = *journey;
        let args = format_args!(r#""packet":{packet},"bytes":{size}"#);
        self.slice(PUS, pu, tenant, started..ended, args);
        if let Some(packets) = &mut self.packets {
            let row =
                format!("{tenant},{size},{arrived},{scheduled},{backlog},{started},{ended}\n");
            packets.write(row.as_bytes());
        }
    }

    pub fn transaction(&mut self, port: usize, tenant: usize, bytes: u32, span: Range<Cycle>) {
        self.slice(ENGINES, port, tenant, span, format_args!(r#""bytes":{bytes}"#));
    }

    fn slice(
        &mut self,
        pid: u32,
        row: usize,
        tenant: usize,
        span: Range<Cycle>,
        args: fmt::Arguments,
    ) {
        let (tid, ts, dur) = (track(pid, row), Micros(span.start), Micros(span.end - span.start));
        emit!(
            self,
            r#""ph":"X","name":{},"pid":{pid},"tid":{tid},"ts":{ts},"dur":{dur},"args":{{{args}}}"#,
            self.names[tenant]
        );
    }

    pub fn queue(&mut self, tenant: usize, packets: usize, now: Cycle) {
        emit!(
            self,
            r#""ph":"C","name":{},"pid":{QUEUES},"ts":{},"args":{{"packets":{packets}}}"#,
            self.names[tenant],
            Micros(now)
        );
    }

    pub fn fault(&mut self, pu: usize, fault: Fault, now: Cycle) {
        let (name, tid, ts) = (<&str>::from(fault), track(PUS, pu), Micros(now));
        emit!(self, r#""ph":"i","s":"t","name":"{name}","pid":{PUS},"tid":{tid},"ts":{ts}"#);
    }

    pub fn end(&mut self) -> Result<(), Error> {
        self.packets.take().map_or(Ok(()), Output::close)?;
        let Some(mut output) = self.output.take() else { return Ok(()) };
        output.write(b"\n]}\n");
        output.close()
    }
}

/// Thread ids must differ across processes too.
fn track(group: u32, row: usize) -> usize {
    10_000 * group as usize + row
}
