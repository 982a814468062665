//! One workload being carried out: when to send, whose reply is whose, and the tally. It does no
//! IO.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos, SECOND};
use serde::Serialize;

use crate::workload::Workload;

/// How long a client waits for a peer or a reply. Emulated links with long queues take seconds.
pub const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A failure may be instant, and a loop of those would keep the path from recovering.
const PAUSE_AFTER_FAILURE: Nanos = 10 * MILLISECOND;

/// The latencies are of every request that was open during a step, however late it ended.
#[derive(Debug, Serialize)]
pub struct Report {
    pub rps: f64,
    /// The mean.
    pub latency_us: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    /// Replies that arrived in each step.
    pub counts: Vec<u64>,
    /// Requests that failed at any time, and why the first did.
    pub errors: u64,
    pub first_error: Option<String>,
}

/// A request in flight.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    mark: [u8; 8],
    sent: Nanos,
    /// How long from then until the client leaves, if that is within its time limit.
    pub time_left: Option<Duration>,
}

impl Ticket {
    /// Marks both ends, which shows a swapped or cut payload and costs the same at every size.
    pub fn stamp(&self, payload: &mut [u8]) {
        let tail = payload.len() - self.mark.len();
        payload[..self.mark.len()].copy_from_slice(&self.mark);
        payload[tail..].copy_from_slice(&self.mark);
    }
}

struct Phase {
    end: Nanos,
    in_flight: usize,
    replies: u64,
    /// When the next phase with nothing in flight begins.
    departure: Nanos,
}

/// Before the workload's steps come the wait for its start, and the warm-up.
const FIRST_STEP: usize = 2;

pub struct Run {
    pub size: usize,
    phases: Vec<Phase>,
    /// Past the last phase while the last requests drain.
    current: usize,
    length: Nanos,
    now: Nanos,
    paused_until: Nanos,
    open: usize,
    /// Starts at random, so that no other client's reply can pass for ours.
    serial: u64,
    latencies: Histogram<u64>,
    /// Requests that ended with no reply after the warm-up, and the longest that one was open.
    unanswered: u64,
    longest_unanswered: Nanos,
    errors: u64,
    first_error: Option<String>,
}

impl Run {
    pub fn new(workload: &Workload, now: Nanos) -> Self {
        let lead_in = [(0, 0), (workload.warm_up.0, workload.steps[0].1)];
        let steps = workload.steps.iter().map(|(length, in_flight)| (length.0, *in_flight));
        let mut end = workload.start.unwrap_or(now);
        let phase = |(length, in_flight)| {
            end = end.saturating_add(length);
            Phase { end, in_flight, replies: 0, departure: NEVER }
        };
        let mut run = Self {
            size: workload.size,
            phases: lead_in.into_iter().chain(steps).map(phase).collect(),
            current: 0,
            length: workload.length(),
            now,
            paused_until: 0,
            open: 0,
            serial: u64::from_ne_bytes(offpath_os::random()),
            latencies: Histogram::new_with_max(2 * clock::nanos(TIME_LIMIT), 3).expect("in range"),
            unanswered: 0,
            longest_unanswered: 0,
            errors: 0,
            first_error: None,
        };
        for index in (1..run.phases.len()).rev() {
            let [this, next] = [&run.phases[index - 1], &run.phases[index]];
            run.phases[index - 1].departure =
                if next.in_flight == 0 { this.end } else { next.departure };
        }
        run.advance(now);
        run
    }

    /// Sets the time for all that is issued and settled next.
    pub fn advance(&mut self, now: Nanos) {
        self.now = now;
        while self.phases.get(self.current).is_some_and(|phase| now >= phase.end) {
            self.current += 1;
        }
    }

    pub fn now(&self) -> Nanos {
        self.now
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    pub fn is_over(&self) -> bool {
        self.current == self.phases.len() && self.is_idle()
    }

    /// When to ask [`issue`](Self::issue) again, even if no reply has come.
    pub fn next_change(&self) -> Nanos {
        let end = self.phases.get(self.current).map_or(NEVER, |phase| phase.end);
        if self.now < self.paused_until { self.paused_until.min(end) } else { end }
    }

    pub fn time_to_next_change(&self) -> Duration {
        Duration::from_nanos(self.next_change() - self.now).min(TIME_LIMIT)
    }

    /// The ticket for another request, if one is due.
    pub fn issue(&mut self) -> Option<Ticket> {
        let Phase { in_flight, departure, .. } = *self.phases.get(self.current)?;
        (self.open < in_flight && self.now >= self.paused_until).then(|| {
            self.open += 1;
            self.serial = self.serial.wrapping_add(1);
            let time_left = clock::until(departure, self.now).filter(|left| *left < TIME_LIMIT);
            Ticket { mark: self.serial.to_le_bytes(), sent: self.now, time_left }
        })
    }

    /// For paths that keep no deadlines of their own.
    pub fn check_time_limit(&self, ticket: &Ticket) -> Result<()> {
        let is_in_time = self.now - ticket.sent < clock::nanos(TIME_LIMIT);
        ensure!(is_in_time, "no reply came in {TIME_LIMIT:?}; is the server still running?");
        Ok(())
    }

    /// A wrong reply ends the run, since no figure from such a path means anything.
    pub fn settle(&mut self, ticket: Ticket, reply: &[u8]) -> Result<()> {
        let is_marked = reply.starts_with(&ticket.mark) && reply.ends_with(&ticket.mark);
        ensure!(is_marked && reply.len() == self.size, "a reply is not the echo of its request");
        self.count(ticket);
        Ok(())
    }

    /// For a reply that its caller has found right.
    #[inline]
    pub fn count(&mut self, ticket: Ticket) {
        self.open -= 1;
        if self.current >= FIRST_STEP {
            self.latencies.saturating_record(self.now - ticket.sent);
            if let Some(phase) = self.phases.get_mut(self.current) {
                phase.replies += 1;
            }
        }
    }

    /// For a request that was still open when the client left.
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.open -= 1;
        if self.current >= FIRST_STEP {
            self.unanswered += 1;
            self.longest_unanswered = self.longest_unanswered.max(self.now - ticket.sent);
        }
    }

    pub fn fail(&mut self, ticket: Ticket, why: impl Display) {
        self.withdraw(ticket);
        self.errors += 1;
        self.first_error.get_or_insert_with(|| why.to_string());
        self.paused_until = self.now + PAUSE_AFTER_FAILURE;
    }

    /// A request with no reply counts as the slowest, so that a quick failure improves no figure.
    fn latencies(&self) -> Histogram<u64> {
        let mut all = self.latencies.clone();
        if self.unanswered > 0 {
            all.saturating_record_n(all.max().max(self.longest_unanswered), self.unanswered);
        }
        all
    }

    /// From the first to the 99th.
    pub fn percentiles_us(&self) -> Vec<f64> {
        let latencies = self.latencies();
        (1..100).map(|it| latencies.value_at_percentile(f64::from(it)) as f64 / 1e3).collect()
    }

    pub fn report(self) -> Report {
        let latencies = self.latencies();
        let counts = Vec::from_iter(self.phases[FIRST_STEP..].iter().map(|phase| phase.replies));
        Report {
            rps: counts.iter().sum::<u64>() as f64 * SECOND as f64 / self.length as f64,
            latency_us: latencies.mean() / 1e3,
            p50_us: latencies.value_at_quantile(0.5) as f64 / 1e3,
            p99_us: latencies.value_at_quantile(0.99) as f64 / 1e3,
            counts,
            errors: self.errors,
            first_error: self.first_error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(workload: &str) -> Run {
        Run::new(&workload.parse().unwrap(), 0)
    }

    fn echo(ticket: Ticket, size: usize) -> Vec<u8> {
        let mut payload = vec![0; size];
        ticket.stamp(&mut payload);
        payload
    }

    #[test]
    fn only_replies_within_the_steps_count() {
        let steps = r#""steps": [[1, 2], [1, 0], [2, 5]]"#;
        let mut run = run(&format!(r#"{{"size": 16, "start": {SECOND}, "warm_up": 1, {steps}}}"#));
        // A path that answers in 100 ms, so a request is counted in the step that its reply meets.
        let (mut tickets, mut now) = (Vec::new(), 0);
        while !run.is_over() {
            tickets.extend(std::iter::from_fn(|| run.issue()));
            assert!(now >= SECOND || tickets.is_empty());
            now += 100 * MILLISECOND;
            run.advance(now);
            tickets.drain(..).for_each(|it| run.settle(it, &echo(it, 16)).unwrap());
        }
        let report = run.report();
        assert_eq!(report.counts, [20, 2, 95]);
        assert_eq!(report.rps, 117.0 / 4.0);
        assert!((report.latency_us / 1e5 - 1.0).abs() < 1e-3);
    }

    #[test]
    fn a_reply_after_the_last_step_is_latency_but_no_throughput() {
        let mut run = run(r#"{"size": 16, "steps": [[1, 2]]}"#);
        let tickets = [(); 2].map(|()| run.issue().unwrap());
        for (ticket, now) in tickets.into_iter().zip([MILLISECOND, 3 * SECOND]) {
            run.advance(now);
            run.count(ticket);
        }
        let report = run.report();
        assert_eq!(report.rps, 1.0);
        assert!((report.p99_us / 3e6 - 1.0).abs() < 1e-3);
    }

    #[test]
    fn a_request_with_no_reply_is_the_slowest() {
        for (failed_at, slowest_us) in [(0, 1e5), (5 * SECOND, 5e6)] {
            let mut run = run(r#"{"size": 16, "steps": [[1, 3]]}"#);
            let [first, second, answered] = [(); 3].map(|()| run.issue().unwrap());
            run.fail(first, "refused");
            run.advance(100 * MILLISECOND);
            run.count(answered);
            run.advance(run.now().max(failed_at));
            run.withdraw(second);
            assert!((run.report().p50_us / slowest_us - 1.0).abs() < 2e-3);
        }
    }

    #[test]
    fn a_request_knows_when_its_client_leaves() {
        let mut run = run(r#"{"size": 16, "steps": [[1, 1], [2, 2], [1, 0], [1, 3]]}"#);
        let time_left = [0, 2, 4].map(|second| {
            run.advance(second * SECOND);
            run.issue().unwrap().time_left.map(|left| left.as_secs())
        });
        assert_eq!(time_left, [Some(3), Some(1), None]);
    }

    #[test]
    fn a_swapped_cut_or_half_written_reply_is_caught() {
        let mut run = run(r#"{"size": 64, "steps": [[1, 2]]}"#);
        let [ours, other] = [(); 2].map(|()| run.issue().unwrap());
        let spliced = [&echo(ours, 64)[..32], &echo(other, 64)[32..]].concat();
        for reply in [echo(other, 64), echo(ours, 63), spliced, Vec::new()] {
            assert!(run.settle(ours, &reply).is_err());
        }
        run.settle(ours, &echo(ours, 64)).unwrap();
    }

    #[test]
    fn a_failure_is_no_throughput_and_pauses_the_client() {
        let mut run = run(r#"{"size": 64, "steps": [[1, 1]]}"#);
        let ticket = run.issue().unwrap();
        run.fail(ticket, "lost");
        assert!(run.issue().is_none());
        run.advance(clock::nanos(run.time_to_next_change()));
        assert!(run.issue().is_some());
        let Report { rps, errors, first_error, .. } = run.report();
        assert_eq!((rps, errors, first_error.as_deref()), (0.0, 1, Some("lost")));
    }
}
