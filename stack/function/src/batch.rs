//! How many requests an instance of a crowded function asks to be given at once.

use offpath_os::clock::Nanos;

/// About what waking another instance costs where the cores are busy.
const WAKING: Nanos = 100_000;
const MOST: u64 = 32;
/// In requests. It is long, so that a handler that is only now and then slow counts as slow.
const MEMORY: u64 = 2048;

#[derive(Default)]
pub(crate) struct Batch {
    time: Nanos,
    requests: u64,
    named: u32,
}

impl Batch {
    /// Counts a handler's time. Returns the batch if that has changed.
    pub fn record(&mut self, time: Nanos) -> Option<u32> {
        (self.time, self.requests) = (self.time + time, self.requests + 1);
        if self.requests == MEMORY {
            (self.time, self.requests) = (self.time / 2, self.requests / 2);
        }
        let fitting = (WAKING * self.requests / self.time.max(1)).min(MOST);
        let batch = if fitting < 2 { 0 } else { 1 << fitting.ilog2() };
        (std::mem::replace(&mut self.named, batch) != batch).then_some(batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_handler_that_is_quick_on_average_names_a_batch() {
        let mut batch = Batch::default();
        assert_eq!(Vec::from_iter((0..100).filter_map(|_| batch.record(10_000))), [8]);
        assert_eq!(batch.record(100 * WAKING), Some(0));
        assert_eq!((0..10_000).filter_map(|_| batch.record(100)).last(), Some(32));
    }
}
