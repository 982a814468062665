//! Lines about what can happen a million times a second.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::clock::{Nanos, SECOND};

/// Says one line a second for each key, and counts the rest.
#[derive(Debug)]
pub struct Throttle<K>(BTreeMap<K, Entry>);

#[derive(Debug, Default)]
struct Entry {
    quiet_until: Nanos,
    unsaid: u64,
}

impl<K> Default for Throttle<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Throttle<K> {
    /// If a line is due, how many were left out before it.
    fn admit(&mut self, key: K, now: Nanos) -> Option<u64> {
        let entry = self.0.entry(key).or_default();
        if now < entry.quiet_until {
            entry.unsaid += 1;
            return None;
        }
        Some(std::mem::replace(entry, Entry { quiet_until: now + SECOND, unsaid: 0 }).unsaid)
    }

    #[cold]
    pub fn say(&mut self, key: K, now: Nanos, line: impl Display) {
        match self.admit(key, now) {
            None => {}
            Some(0) => tracing::warn!("{line}"),
            Some(unsaid) => tracing::warn!("{line} (and {unsaid} more since the last such line)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_one_line_a_second_and_nothing_goes_uncounted() {
        let mut throttle = Throttle::default();
        let lines = (0..25).filter_map(|tenth| throttle.admit("loud", tenth * SECOND / 10));
        assert_eq!(Vec::from_iter(lines), [0, 9, 9]);
        assert_eq!(throttle.admit("other", 2 * SECOND), Some(0));
    }
}
