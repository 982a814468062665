//! A histogram whose buckets double, so that finding one takes a single instruction.

use serde::{Deserialize, Serialize};

/// The first bucket ends at 2¹⁰ ns, about 1 µs, and the last but one at 2³⁴ ns, about 17 s.
const FIRST: u32 = 10;
const BUCKETS: usize = 26;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latency {
    counts: [u64; BUCKETS],
    pub(crate) nanos: u64,
}

impl Latency {
    #[inline]
    pub fn record(&mut self, nanos: u64) {
        let bits = u64::BITS - (nanos.saturating_sub(1) >> FIRST).leading_zeros();
        self.counts[(bits as usize).min(BUCKETS - 1)] += 1;
        self.nanos = self.nanos.wrapping_add(nanos);
    }

    /// `other` may come from a function, so nothing here can overflow.
    pub fn merge(&mut self, other: &Self) {
        for (ours, theirs) in self.counts.iter_mut().zip(other.counts) {
            *ours = ours.wrapping_add(theirs);
        }
        self.nanos = self.nanos.wrapping_add(other.nanos);
    }

    pub fn is_empty(&self) -> bool {
        self.counts == [0; BUCKETS]
    }

    /// Each bucket's inclusive end, if it has one, and how many times are within that.
    pub(crate) fn cumulative(&self) -> impl Iterator<Item = (Option<u64>, u64)> {
        self.counts.iter().enumerate().scan(0u64, |total, (bucket, count)| {
            *total = total.saturating_add(*count);
            Some(((bucket < BUCKETS - 1).then(|| 1 << (FIRST + bucket as u32)), *total))
        })
    }
}

/// The calls from one function to another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Calls {
    pub latency: Latency,
    pub errors: u64,
}

impl Calls {
    #[inline]
    pub fn record(&mut self, nanos: u64, is_error: bool) {
        self.latency.record(nanos);
        self.errors += u64::from(is_error);
    }

    pub fn merge(&mut self, other: &Self) {
        self.latency.merge(&other.latency);
        self.errors = self.errors.wrapping_add(other.errors);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_in_the_first_bucket_that_ends_at_or_after_it() {
        let ends = [(0, Some(1024)), (1024, Some(1024)), (1025, Some(2048)), (u64::MAX, None)];
        for (nanos, end) in ends.into_iter().chain([(1 << 34, Some(1 << 34))]) {
            let mut latency = Latency::default();
            latency.record(nanos);
            assert_eq!(latency.cumulative().find(|it| it.1 == 1), Some((end, 1)));
        }
    }
}
