use std::collections::VecDeque;

use crate::{Flow, Scheduler, Time};

/// First come, first served: whoever sends most gets most.
#[derive(Debug, Default)]
pub struct Fcfs {
    arrivals: VecDeque<Flow>,
}

impl Scheduler for Fcfs {
    fn arrive(&mut self, flow: Flow, _now: Time) {
        self.arrivals.push_back(flow);
    }

    fn pick(&mut self, _now: Time) -> Option<Flow> {
        self.arrivals.pop_front()
    }

    fn charge(&mut self, _flow: Flow, _cost: u64, _now: Time) {}

    fn set_weight(&mut self, _flow: Flow, _weight: u32) {}
}
