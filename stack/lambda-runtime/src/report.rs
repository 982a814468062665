//! The runtime's metrics.

use offpath_metrics::{Metric, Page, seconds};

use crate::Runtime;
use crate::ingress::Fate;

impl Runtime {
    pub fn report(&self, page: &mut Page) {
        for (_, slot) in self.table.current() {
            let (usage, tenant) = (&slot.usage, &self.queues.tenants[slot.terms.account]);
            let labels = [("tenant", &*tenant.name), ("function", &slot.name)];
            for (outcome, count) in [(&"ok", &usage.successes)].into_iter().chain(&usage.failures) {
                page.add(
                    Metric::LambdaRequests,
                    &[labels[0], labels[1], ("outcome", outcome)],
                    count,
                );
            }
            page.add(Metric::LambdaTime, &labels, seconds(usage.nanos));
            page.add(Metric::LambdaCycles, &labels, usage.cycles);
        }
        for tenant in self.queues.tenants.iter().filter(|tenant| tenant.is_present) {
            page.add(Metric::LambdaOpen, &[("tenant", &tenant.name)], tenant.open);
        }
        let fates = Fate::NAMES.into_iter().zip(self.ingress.fates);
        for (fate, count) in fates.chain([("unsent", self.egress.unsent)]) {
            page.add(Metric::LambdaPackets, &[("fate", fate)], count);
        }
        page.add(Metric::LambdaSwaps, &[], self.swaps);
    }
}
