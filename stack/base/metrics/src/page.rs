//! Prometheus's text format, version 0.0.4.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

use serde::{Deserialize, Serialize};

use crate::{Calls, Latency, Metric, seconds};

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Lines of samples, by metric, since the format wants each metric's together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Page {
    /// Those of every sample.
    labels: Vec<(String, String)>,
    lines: BTreeMap<Metric, String>,
}

impl Page {
    /// A page whose every sample is labelled with this node.
    pub fn on(node: &str) -> Self {
        Self::default().with("node", node)
    }

    /// Adds a label to every sample from now on.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.labels.push((name.into(), value.into()));
        self
    }

    fn line(&mut self, metric: Metric, suffix: &str, labels: [Labels; 2], value: impl Display) {
        let own = self.labels.iter().map(|(name, text)| (&**name, &**text));
        let pairs = own.chain(labels.into_iter().flatten().copied()).map(|(name, text)| {
            let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{text}\"")
        });
        let (name, labels) = (metric.describe()[0], Vec::from_iter(pairs).join(","));
        let _ =
            writeln!(self.lines.entry(metric).or_default(), "{name}{suffix}{{{labels}}} {value}");
    }

    pub fn add(&mut self, metric: Metric, labels: Labels, value: impl Display) {
        self.line(metric, "", [labels, &[]], value);
    }

    /// An empty one is left out, or an app of many routes would have pages of zeros.
    pub fn add_latency(&mut self, metric: Metric, labels: Labels, latency: &Latency) {
        if latency.is_empty() {
            return;
        }
        for (end, count) in latency.cumulative() {
            let bound = end.map_or("+Inf".into(), |end| seconds(end).to_string());
            self.line(metric, "_bucket", [labels, &[("le", &bound)]], count);
            if end.is_none() {
                self.line(metric, "_sum", [labels, &[]], seconds(latency.nanos));
                self.line(metric, "_count", [labels, &[]], count);
            }
        }
    }

    /// `tenant` is the caller's.
    pub fn add_calls(&mut self, tenant: &str, caller: &str, function: &str, calls: &Calls) {
        let labels = [("tenant", tenant), ("caller", caller), ("function", function)];
        self.add_latency(Metric::CallDuration, &labels, &calls.latency);
        self.add(Metric::CallErrors, &labels, calls.errors);
    }

    pub fn merge(&mut self, other: &Self) {
        for (metric, lines) in &other.lines {
            *self.lines.entry(*metric).or_default() += lines;
        }
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.lines.iter().try_for_each(|(metric, lines)| {
            let [name, kind, help] = metric.describe();
            write!(f, "# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}")
        })
    }
}
