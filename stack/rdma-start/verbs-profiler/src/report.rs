//! What the profiler has found: each verb's times, and which results never change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use offpath_verbs_cache::trace::Record;
use offpath_verbs_cache::{Cache, Read};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Series {
    Stock,
    Cached,
}

/// The sums over some calls.
#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Times {
    calls: u64,
    wall_ns: u64,
    driver_ns: u64,
    user_ns: u64,
    kernel_ns: u64,
}

impl Times {
    fn add(&mut self, record: &Record) {
        self.calls += 1;
        self.wall_ns += record.wall_ns;
        self.driver_ns += record.driver_ns;
        self.user_ns += record.user_ns;
        self.kernel_ns += record.kernel_ns;
    }
}

#[derive(Debug, Serialize)]
struct Round {
    series: Series,
    verbs: BTreeMap<String, Times>,
}

/// A query, a file that a verb reads, or a provider that it picks.
#[derive(Debug, PartialEq, Serialize)]
struct Finding {
    call: String,
    /// `None` if it has not been compared.
    constant: Option<bool>,
    cached: bool,
}

#[derive(Debug, Serialize)]
pub struct Report {
    rounds: Vec<Round>,
    findings: Vec<Finding>,
    /// In the order of their first calls: each verb, and its sums without and with the cache.
    #[serde(skip)]
    totals: Vec<(String, [Times; 2])>,
}

/// A query is constant if every round has had the same answers from it.
fn queries(rounds: &[(Series, Vec<Record>)]) -> Vec<Finding> {
    let answered = rounds.iter().flat_map(|it| &it.1).filter(|it| it.value.is_some());
    let finding = |verb: &String| {
        let answers = rounds.iter().map(|(_, records)| -> BTreeSet<_> {
            records.iter().filter(|it| it.verb == *verb).map(|it| it.value).collect()
        });
        let constant = (rounds.len() > 1).then(|| BTreeSet::from_iter(answers).len() == 1);
        Finding { call: verb.clone(), constant, cached: false }
    };
    BTreeSet::from_iter(answered.map(|it| &it.verb)).into_iter().map(finding).collect()
}

fn files(rounds: &[(Series, Vec<Record>)], cache: Option<&Cache>) -> Vec<Finding> {
    let records = || rounds.iter().flat_map(|it| &it.1);
    let served: BTreeSet<_> = records().flat_map(|it| &it.cached).collect();
    let finding = |path: &String| {
        let cached = served.contains(path);
        let varies = cache.and_then(|it| it.reads.get(path)) == Some(&Read::Varies);
        Finding { call: path.clone(), constant: (cached || varies).then_some(cached), cached }
    };
    let paths = records().flat_map(|it| it.read.iter().chain(&it.cached));
    BTreeSet::from_iter(paths).into_iter().map(finding).collect()
}

impl Report {
    pub fn new(traces: &[(Series, Vec<Record>)], cache: Option<&Cache>) -> Self {
        let (mut rounds, mut totals) = (Vec::new(), Vec::<(String, [Times; 2])>::new());
        for (series, records) in traces {
            let mut verbs = BTreeMap::<_, Times>::new();
            for record in records {
                verbs.entry(record.verb.clone()).or_default().add(record);
                let at = totals.iter().position(|it| it.0 == record.verb).unwrap_or(totals.len());
                if at == totals.len() {
                    totals.push((record.verb.clone(), Default::default()));
                }
                totals[at].1[*series as usize].add(record);
            }
            rounds.push(Round { series: *series, verbs });
        }
        let findings = queries(traces).into_iter().chain(files(traces, cache)).collect();
        Self { rounds, findings, totals }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let count = |series| self.rounds.iter().filter(|it| it.series == series).count() as f64;
        let (stock, cached) = (count(Series::Stock), count(Series::Cached));
        let mut row = |name: &str, cells: &[String]| {
            let shown = &cells[..cells.len() - usize::from(cached == 0.0)];
            writeln!(
                f,
                "{name:28}{}",
                shown.iter().map(|it| format!("{it:>12}")).collect::<String>()
            )
        };
        let header = ["calls", "stock", "in driver", "user CPU", "kernel CPU", "cached"];
        row("µs in each process", &header.map(String::from))?;
        let mut sums = [0.0; 6];
        for (verb, [without, with]) in &self.totals {
            let Times { calls, wall_ns, driver_ns, user_ns, kernel_ns } = *without;
            let [wall, driver, user, kernel] =
                [wall_ns, driver_ns, user_ns, kernel_ns].map(|it| it as f64 / stock / 1e3);
            let quicker = with.wall_ns as f64 / cached / 1e3;
            let means = [calls as f64 / stock, wall, driver, user, kernel, quicker];
            sums.iter_mut().zip(means).for_each(|(sum, mean)| *sum += mean);
            row(verb, &means.map(|it| format!("{it:.0}")))?;
        }
        row("all", &sums.map(|it| format!("{it:.0}")))?;

        writeln!(f, "\nconstant  cached  result of")?;
        let word = |is: bool| if is { "yes" } else { "no" };
        for Finding { call, constant, cached } in &self.findings {
            writeln!(f, "{:10}{:8}{call}", constant.map_or("-", word), word(*cached))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_is_constant_only_if_all_rounds_agree() {
        let query = |verb: &str, value| Record { verb: verb.into(), value, ..Record::default() };
        let round = |state| {
            let ports = [query("port", Some(1)), query("port", Some(state))];
            (Series::Stock, [&ports[..], &[query("device", Some(7)), query("pd", None)]].concat())
        };
        let found =
            |rounds: &[_]| -> Vec<_> { queries(rounds).iter().map(|it| it.constant).collect() };
        assert_eq!(found(&[round(2), round(2)]), [Some(true), Some(true)]);
        assert_eq!(found(&[round(2), round(3)]), [Some(true), Some(false)]);
        assert_eq!(found(&[round(2)]), [None, None]);
    }
}
