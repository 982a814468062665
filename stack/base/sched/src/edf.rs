use std::collections::VecDeque;

use crate::{Flow, Job, Scheduler, Time};

/// Earliest deadline first, among the flows' oldest jobs. It ignores weights.
#[derive(Debug)]
pub struct Edf {
    deadlines: Vec<VecDeque<Time>>,
}

impl Edf {
    pub fn new(flows: usize) -> Self {
        Self { deadlines: vec![VecDeque::new(); flows] }
    }
}

impl Scheduler for Edf {
    fn arrive(&mut self, flow: Flow, now: Time) {
        self.deadlines[flow].push_back(now);
    }

    fn arrive_with(&mut self, flow: Flow, job: Job, _now: Time) {
        self.deadlines[flow].push_back(job.deadline);
    }

    fn pick(&mut self, _now: Time) -> Option<Flow> {
        let oldest = self.deadlines.iter().enumerate();
        let (_, flow) = oldest.filter_map(|(flow, it)| Some((*it.front()?, flow))).min()?;
        self.deadlines[flow].pop_front().map(|_| flow)
    }

    fn charge(&mut self, _flow: Flow, _cost: u64, _now: Time) {}

    fn set_weight(&mut self, _flow: Flow, _weight: u32) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_deadline_goes_first() {
        let mut edf = Edf::new(3);
        for (flow, deadline) in [(0, 50), (0, 90), (2, 10), (1, 70)] {
            edf.arrive_with(flow, Job { size: 1, deadline }, 0);
        }
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| edf.pick(0))), [2, 0, 1, 0]);
    }
}
