//! The runtime's metrics.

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

    pub fn report(&self, page: &mut Page) {
        self.counts().report(page);
    }
}

impl Counts {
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
