//! The runtime's metrics.

use std::collections::HashMap;
use std::sync::Arc;

use offpath_metrics::{Metric, Page, seconds};

use crate::Runtime;
use crate::ingress::Fate;
use crate::table::Usage;

/// The counters at one moment. For a thousand lambdas, writing them out takes milliseconds, which
/// another thread can spend.
pub struct Counts {
    /// Each with its tenant's index.
    lambdas: Vec<(Arc<str>, usize, Usage)>,
    /// Each with its open requests, if it has a lambda.
    tenants: Vec<(String, Option<usize>)>,
    fates: [u64; Fate::NAMES.len()],
    unsent: u64,
    swaps: u64,
}

impl Runtime {
    pub fn counts(&self) -> Counts {
        let (slots, tenants) = (self.table.current().map(|(_, it)| it), self.queues.tenants.iter());
        let lambdas = slots.map(|it| (it.name.clone(), it.call_rules.account, it.usage.clone()));
        let tenants = tenants.map(|it| (it.name.clone(), it.is_present.then_some(it.open)));
        Counts {
            lambdas: lambdas.collect(),
            tenants: tenants.collect(),
            fates: self.ingress.fates,
            unsent: self.egress.unsent,
            swaps: self.swaps,
        }
    }
}

impl Counts {
    /// Adds another core's. During a swap, that may have a lambda more or less.
    pub fn add(&mut self, other: Self) {
        let mut theirs =
            HashMap::<_, _>::from_iter(other.lambdas.into_iter().map(|it| (it.0, it.2)));
        for (name, _, usage) in &mut self.lambdas {
            usage.absorb(theirs.remove(name).unwrap_or_default());
        }
        for ((_, open), (_, more)) in self.tenants.iter_mut().zip(other.tenants) {
            *open = open.map(|it| it + more.unwrap_or(0));
        }
        self.fates.iter_mut().zip(other.fates).for_each(|(count, more)| *count += more);
        self.unsent += other.unsent;
    }

    pub fn report(&self, page: &mut Page) {
        for (name, tenant, usage) in &self.lambdas {
            let labels = [("tenant", &*self.tenants[*tenant].0), ("function", name)];
            for (outcome, count) in [(&"ok", &usage.successes)].into_iter().chain(&usage.failures) {
                let labels = [labels[0], labels[1], ("outcome", outcome)];
                page.add(Metric::LambdaRequests, &labels, count);
            }
            page.add(Metric::LambdaTime, &labels, seconds(usage.nanos));
            page.add(Metric::LambdaCycles, &labels, usage.cycles);
        }
        for (name, open) in &self.tenants {
            open.iter().for_each(|open| page.add(Metric::LambdaOpen, &[("tenant", name)], open));
        }
        let fates = Fate::NAMES.into_iter().zip(self.fates);
        for (fate, count) in fates.chain([("unsent", self.unsent)]) {
            page.add(Metric::LambdaPackets, &[("fate", fate)], count);
        }
        page.add(Metric::LambdaSwaps, &[], self.swaps);
    }
}
