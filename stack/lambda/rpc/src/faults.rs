//! A bad network, for tests and experiments.

use std::collections::BTreeMap;

use offpath_os::clock::{MILLISECOND, NEVER, Nanos};

const LONGEST_HOLD: Nanos = 2 * MILLISECOND;

/// Probabilities, for each packet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub loss: f64,
    /// That a second copy follows within 2 ms.
    pub duplicate: f64,
    /// That it is held for up to 2 ms, while later ones pass.
    pub reorder: f64,
}

/// One direction of a link. The same seed deals the same fates in the same order.
#[derive(Debug)]
pub struct Faults {
    random: fastrand::Rng,
    rates: Rates,
    /// By when each is due, and then by arrival.
    held: BTreeMap<(Nanos, u64), Vec<u8>>,
    holds: u64,
}

impl Faults {
    pub fn new(seed: u64, rates: Rates) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), rates, held: BTreeMap::new(), holds: 0 }
    }

    /// Delivers the packet now, later, twice or never.
    pub fn pass(&mut self, packet: &[u8], now: Nanos, mut deliver: impl FnMut(&[u8])) {
        if self.random.f64() < self.rates.loss {
            return;
        }
        if self.random.f64() < self.rates.duplicate {
            self.hold(packet, now);
        }
        if self.random.f64() < self.rates.reorder {
            self.hold(packet, now);
        } else {
            deliver(packet);
        }
    }

    fn hold(&mut self, packet: &[u8], now: Nanos) {
        self.holds += 1;
        self.held.insert((now + self.random.u64(1..=LONGEST_HOLD), self.holds), packet.into());
    }

    /// Delivers what has been held for long enough.
    pub fn release(&mut self, now: Nanos, mut deliver: impl FnMut(&[u8])) {
        while let Some(entry) = self.held.first_entry().filter(|entry| entry.key().0 <= now) {
            deliver(&entry.remove());
        }
    }

    pub fn next_due(&self) -> Nanos {
        self.held.first_key_value().map_or(NEVER, |((due, _), _)| *due)
    }
}
