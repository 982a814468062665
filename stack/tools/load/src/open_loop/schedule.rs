//! When each request is due.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use offpath_os::clock::{Nanos, SECOND};

use super::{read_file, trace};
use crate::workload::Seconds;

const HIGHEST_RATE: f64 = 1e7;

#[derive(Clone, Copy, ValueEnum)]
enum Arrivals {
    /// Equal gaps.
    Fixed,
    /// Exponential gaps, as from many independent users.
    Poisson,
}

#[derive(Args)]
#[group(id = "schedule")]
pub struct Options {
    /// Requests a second.
    #[arg(long, value_parser = rate, required_unless_present = "trace")]
    rate: Option<f64>,
    #[arg(long, value_enum, ignore_case = true, default_value = "fixed")]
    arrivals: Arrivals,
    /// Of Poisson arrivals.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// A file with a line for each request: the second at which it is due, such as 0.25.
    #[arg(long, conflicts_with_all = ["rate", "arrivals", "seed"])]
    trace: Option<PathBuf>,
    /// For how long requests count. A trace otherwise runs to its end.
    #[arg(long, required_unless_present = "trace")]
    seconds: Option<Seconds>,
    /// How long to run before anything counts.
    #[arg(long, default_value = "0")]
    warm_up: Seconds,
}

fn rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|rate| *rate > 0.0 && *rate <= HIGHEST_RATE);
    rate.ok_or_else(|| format!("a rate is a number above 0 and up to {HIGHEST_RATE}, such as 2.5"))
}

/// Its times count from the start of the run.
pub struct Schedule {
    /// Requests that are due in it count.
    pub window: Range<Nanos>,
    /// In order, up to the end of the window.
    pub arrivals: Box<dyn Iterator<Item = Nanos>>,
}

fn fixed(rate: f64) -> impl Iterator<Item = Nanos> {
    (0u64..).map(move |nth| (nth as f64 * SECOND as f64 / rate).round() as Nanos)
}

fn poisson(rate: f64, seed: u64) -> impl Iterator<Item = Nanos> {
    let (mut random, mut seconds) = (fastrand::Rng::with_seed(seed), 0.0);
    std::iter::repeat_with(move || {
        seconds -= (1.0 - random.f64()).ln() / rate;
        (seconds * SECOND as f64) as Nanos
    })
}

impl Options {
    pub fn plan(&self) -> Result<Schedule> {
        let start = self.warm_up.0;
        let end = self.seconds.map(|seconds| start + seconds.0);
        ensure!(end != Some(start), "--seconds must be more than 0");
        let (arrivals, end): (Box<dyn Iterator<Item = Nanos>>, _) = match &self.trace {
            Some(file) => {
                let times = read_file(file)
                    .and_then(|bytes| trace::parse(&bytes))
                    .with_context(|| format!("cannot use the trace {}", file.display()))?;
                let end = end.unwrap_or(times[times.len() - 1] + 1);
                ensure!(
                    times.iter().any(|due| (start..end).contains(due)),
                    "no time of the trace {} is after --warm-up and within --seconds",
                    file.display()
                );
                (Box::new(times.into_iter()), end)
            }
            None => {
                let (rate, end) = self.rate.zip(end).expect("clap requires both");
                match self.arrivals {
                    Arrivals::Fixed => (Box::new(fixed(rate)), end),
                    Arrivals::Poisson => (Box::new(poisson(rate, self.seed)), end),
                }
            }
        };
        let arrivals = Box::new(arrivals.take_while(move |due| *due < end));
        Ok(Schedule { window: start..end, arrivals })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_arrivals_do_not_drift() {
        assert_eq!(fixed(3.0).nth(3_000_000), Some(1_000_000 * SECOND));
        assert_eq!(Vec::from_iter(fixed(0.5).take(2)), [0, 2 * SECOND]);
    }

    #[test]
    fn poisson_gaps_are_exponential_and_follow_their_seed() {
        let times = |seed| Vec::from_iter(poisson(1000.0, seed).take(100_000));
        assert_eq!(times(7), times(7));
        assert_ne!(times(7), times(8));
        let gaps_ms = Vec::from_iter(times(7).windows(2).map(|it| (it[1] - it[0]) as f64 / 1e6));
        for length in [0.1f64, 1.0, 3.0] {
            let longer = gaps_ms.iter().filter(|gap| **gap > length).count() as f64 / 1e5;
            assert!((longer - (-length).exp()).abs() < 0.005, "{longer} are over {length} ms");
        }
    }
}
