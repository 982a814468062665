//! What became of each request, and the report. It does no IO.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use hdrhistogram::Histogram;
use offpath_os::clock::{MILLISECOND, Nanos, SECOND};
use serde::Serialize;

/// Of the requests that were due after the warm-up. `docs/load.md` describes each key.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    seconds: f64,
    offered: u64,
    statuses: BTreeMap<u16, u64>,
    unanswered: u64,
    /// Also of the warm-up.
    lost: u64,
    first_error: Option<String>,
    /// Requests that left and responses that came within `seconds`, whenever they were due.
    sent: u64,
    completed: BTreeMap<u16, u64>,
    latency_ms: f64,
    p50_ms: f64,
    p99_ms: f64,
    max_ms: f64,
    histogram: Vec<(f64, u64)>,
    error_histogram: Vec<(f64, u64)>,
    late_p50_ms: f64,
    late_p99_ms: f64,
    late_max_ms: f64,
    connections: u64,
}

pub struct Tally {
    window: Range<Nanos>,
    report: Report,
    /// Latencies of responses with a status of 2xx, and with any other.
    successes: Histogram<u64>,
    errors: Histogram<u64>,
    lateness: Histogram<u64>,
}

fn milliseconds(time: Nanos) -> f64 {
    time as f64 / MILLISECOND as f64
}

fn record(histogram: &mut Histogram<u64>, time: Nanos, count: u64) {
    if count > 0 {
        histogram.record_n(time, count).expect("it grows to fit");
    }
}

fn bins(histogram: &Histogram<u64>) -> Vec<(f64, u64)> {
    let bins = histogram.iter_recorded();
    bins.map(|bin| (milliseconds(bin.value_iterated_to()), bin.count_at_value())).collect()
}

impl Tally {
    pub fn new(window: Range<Nanos>) -> Self {
        let seconds = (window.end - window.start) as f64 / SECOND as f64;
        let [successes, errors, lateness] = [(); 3].map(|()| Histogram::new(3).expect("in range"));
        Self {
            window,
            report: Report { seconds, ..Report::default() },
            successes,
            errors,
            lateness,
        }
    }

    pub fn sent(&mut self, due: Nanos, now: Nanos) {
        self.report.sent += u64::from(self.window.contains(&now));
        if self.window.contains(&due) {
            self.report.offered += 1;
            record(&mut self.lateness, now.saturating_sub(due), 1);
        }
    }

    pub fn answered(&mut self, due: Nanos, now: Nanos, status: u16) {
        if self.window.contains(&now) {
            *self.report.completed.entry(status).or_default() += 1;
        }
        if self.window.contains(&due) {
            *self.report.statuses.entry(status).or_default() += 1;
            let is_success = (200..300).contains(&status);
            record(if is_success { &mut self.successes } else { &mut self.errors }, now - due, 1);
        }
    }

    pub fn lost(&mut self, due: Nanos, why: impl Display) {
        self.report.lost += 1;
        self.report.unanswered += u64::from(self.window.contains(&due));
        self.report.first_error.get_or_insert_with(|| format!("{why:#}"));
    }

    /// No answer would have been waited for past `give_up`.
    pub fn report(self, give_up: Nanos, connections: u64) -> Report {
        let mut without_errors = self.successes;
        record(&mut without_errors, give_up - self.window.start, self.report.unanswered);
        let all = without_errors.clone() + &self.errors;
        // Quick refusals must not flatter a figure, and slow ones must not be left out of it.
        let worse = |figure: &dyn Fn(&Histogram<u64>) -> f64| {
            figure(&all).max(figure(&without_errors)) / MILLISECOND as f64
        };
        Report {
            latency_ms: worse(&Histogram::mean),
            p50_ms: worse(&|it| it.value_at_quantile(0.5) as f64),
            p99_ms: worse(&|it| it.value_at_quantile(0.99) as f64),
            max_ms: milliseconds(all.max()),
            histogram: bins(&all),
            error_histogram: bins(&self.errors),
            late_p50_ms: milliseconds(self.lateness.value_at_quantile(0.5)),
            late_p99_ms: milliseconds(self.lateness.value_at_quantile(0.99)),
            late_max_ms: milliseconds(self.lateness.max()),
            connections,
            ..self.report
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each group is a number of requests, and their latency in milliseconds and status if any.
    fn report(groups: &[(u64, Option<(u64, u16)>)]) -> Report {
        let mut tally = Tally::new(SECOND..2 * SECOND);
        tally.sent(0, 0);
        tally.answered(0, SECOND, 201);
        for &(count, answer) in groups {
            for due in SECOND..SECOND + count {
                tally.sent(due, due + 2 * MILLISECOND);
                match answer {
                    Some((ms, status)) => tally.answered(due, due + ms * MILLISECOND, status),
                    None => tally.lost(due, "reset"),
                }
            }
        }
        tally.report(12 * SECOND, 1)
    }

    fn is_near(found: f64, right: f64) -> bool {
        (found / right - 1.0).abs() < 2e-3
    }

    #[test]
    fn a_request_counts_by_when_it_was_due_and_throughput_by_when_it_ended() {
        let report = report(&[(90, Some((10, 200))), (10, Some((3000, 200)))]);
        assert_eq!((report.offered, &report.statuses), (100, &[(200, 100)].into()));
        assert_eq!(report.completed, [(200, 90), (201, 1)].into());
        assert!(is_near(report.p50_ms, 10.0) && is_near(report.p99_ms, 3000.0));
        assert!(is_near(report.latency_ms, 309.0) && is_near(report.late_max_ms, 2.0));
        assert_eq!(Vec::from_iter(report.histogram.iter().map(|bin| bin.1)), [90, 10]);
    }

    #[test]
    fn an_unanswered_request_is_the_slowest() {
        let report = report(&[(98, Some((10, 200))), (2, None)]);
        assert_eq!((report.unanswered, report.first_error.as_deref()), (2, Some("reset")));
        assert!(is_near(report.p99_ms, 11_000.0));
    }

    #[test]
    fn errors_can_make_a_figure_worse_but_never_better() {
        let shed = report(&[(1, Some((500, 200))), (999, Some((1, 503)))]);
        assert!([shed.latency_ms, shed.p50_ms, shed.p99_ms].iter().all(|it| is_near(*it, 500.0)));
        assert_eq!((shed.histogram.len(), shed.error_histogram[0].1), (2, 999));
        let expired = report(&[(90, Some((1, 200))), (10, Some((5000, 504)))]);
        assert!(is_near(expired.p99_ms, 5000.0));
    }
}
