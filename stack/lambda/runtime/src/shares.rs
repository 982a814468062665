//! Holds tenants' shares across cores, although the port deals out their flows by a hash.
//!
//! Each tenant divides its weight among the cores as its recent time is divided. One that has a
//! core to itself thus claims little of a core that another depends on. This is the proportional
//! response of Wu and Zhang (STOC 2007), and it converges on the weighted fair shares.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use offpath_os::clock::{MILLISECOND, Nanos};

/// A weight is cut into this many parts. A tenant keeps one on every core, so no flow starves.
pub(crate) const PARTS: u32 = 32;
const PERIOD: Nanos = 10 * MILLISECOND;
/// A core that has said nothing for this long is idle.
const SILENCE: Nanos = 250 * MILLISECOND;

/// When a core last reported, and the part of its time that each tenant has lately had.
type Report = (Nanos, HashMap<String, f64>);

/// One core's view of all.
pub struct Shares {
    reports: Arc<Mutex<Vec<Report>>>,
    core: usize,
    last: Nanos,
    /// By tenant, what rounding has left over. Without it, shares would stop short of fair.
    remainders: HashMap<String, f64>,
}

impl Shares {
    /// One for each core.
    pub fn among(cores: usize) -> Vec<Self> {
        let reports = Arc::new(Mutex::new(vec![Report::default(); cores]));
        let one =
            |core| Self { reports: reports.clone(), core, last: 0, remainders: HashMap::new() };
        (0..cores).map(one).collect()
    }

    #[inline]
    pub(crate) fn is_due(&self, now: Nanos) -> bool {
        now >= self.last + PERIOD
    }

    /// Takes each tenant's time since the last call, and gives the parts of its weight that are
    /// now this core's. `None` while another core reports, as none waits for another.
    pub(crate) fn divide(&mut self, used: &[(&str, Nanos)], now: Nanos) -> Option<Vec<u32>> {
        let mut reports = self.reports.try_lock().ok()?;
        let span = (now - std::mem::replace(&mut self.last, now)) as f64;
        reports[self.core].0 = now;
        let parts = used.iter().map(|(name, nanos)| {
            let own = reports[self.core].1.entry((*name).into()).or_default();
            *own = own.midpoint(*nanos as f64 / span);
            let own = *own;
            let fresh = reports.iter().filter(|it| it.0 + SILENCE > now);
            let all: f64 = fresh.filter_map(|it| it.1.get(*name)).sum();
            let remainder = self.remainders.entry((*name).into()).or_default();
            let exact = f64::from(PARTS) * if all > 0.0 { own / all } else { 1.0 } + *remainder;
            *remainder = exact - exact.round();
            (exact.round() as u32).max(1)
        });
        Some(parts.collect())
    }
}
