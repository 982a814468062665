//! How many replicas a function's load calls for: more at once, and fewer only after `keep_warm`.

use offpath_manifest::Scaling;
use offpath_os::clock::{self, MILLISECOND, Nanos, SECOND};

pub(crate) struct Demand {
    pub scaling: Scaling,
    /// For each count of replicas, until when it is wanted.
    until: Vec<Nanos>,
    pub wanted: u32,
    /// How often the load must be noted while more than `min` are wanted.
    pub period: Nanos,
}

impl Demand {
    pub fn new(scaling: Scaling) -> Self {
        let period = (clock::nanos(scaling.keep_warm.0) / 8).clamp(10 * MILLISECOND, SECOND);
        Self { scaling, until: vec![0; scaling.most() as usize + 1], wanted: scaling.min, period }
    }

    pub fn note_load(&mut self, requests: usize, now: Nanos) {
        self.need(requests.div_ceil(self.scaling.target as usize), now);
    }

    pub fn need(&mut self, replicas: usize, now: Nanos) {
        let replicas = replicas.min(self.until.len() - 1);
        // The need may last until just before it is next looked at.
        self.until[replicas] = now + self.period + clock::nanos(self.scaling.keep_warm.0);
        self.wanted = self.wanted.max(replicas as u32);
        while self.wanted > self.scaling.min && self.until[self.wanted as usize] <= now {
            self.wanted -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use offpath_manifest::Span;

    use super::*;

    #[test]
    fn replicas_come_with_the_load_and_each_goes_keep_warm_after_it_was_needed() {
        let mut scaling = Scaling::default();
        (scaling.min, scaling.max, scaling.target) = (1, Some(4), 10);
        scaling.keep_warm = Span(Duration::from_secs(80));
        let mut demand = Demand::new(scaling);
        let timeline = [
            (0, 0, 1),
            (1, 10, 1),
            (2, 11, 2),
            (3, 1000, 4),
            (50, 25, 4),
            (83, 0, 4),
            (85, 0, 3),
            (130, 1, 3),
            (132, 1, 1),
            (900, 0, 1),
        ];
        for (second, requests, wanted) in timeline {
            demand.note_load(requests, second * SECOND);
            assert_eq!(demand.wanted, wanted, "at {second} s");
        }
    }
}
