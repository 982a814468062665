use crate::{Flow, Scheduler, Time};

/// Weighted round robin: in its turn a flow starts as many jobs as its weight, whatever they cost.
///
/// Turns go by index, as in a hardware arbiter. `rtl/wrr.sv` makes the same decisions.
#[derive(Debug)]
pub struct Wrr {
    weights: Vec<u32>,
    waiting: Vec<usize>,
    all_waiting: usize,
    turn: Flow,
    /// The jobs that `turn` may still start.
    credit: u32,
}

impl Wrr {
    /// A weight of zero counts as 1.
    pub fn new(weights: &[u32]) -> Self {
        Self {
            weights: weights.to_vec(),
            waiting: vec![0; weights.len()],
            all_waiting: 0,
            turn: weights.len().saturating_sub(1),
            credit: 0,
        }
    }
}

impl Scheduler for Wrr {
    fn arrive(&mut self, flow: Flow, _now: Time) {
        self.waiting[flow] += 1;
        self.all_waiting += 1;
    }

    fn pick(&mut self, _now: Time) -> Option<Flow> {
        if self.all_waiting == 0 {
            return None;
        }
        if self.credit == 0 || self.waiting[self.turn] == 0 {
            let mut others = (self.turn + 1..self.waiting.len()).chain(0..=self.turn);
            self.turn = others.find(|flow| self.waiting[*flow] > 0)?;
            self.credit = self.weights[self.turn].max(1);
        }
        self.credit -= 1;
        self.waiting[self.turn] -= 1;
        self.all_waiting -= 1;
        Some(self.turn)
    }

    fn charge(&mut self, _flow: Flow, _cost: u64, _now: Time) {}

    fn set_weight(&mut self, flow: Flow, weight: u32) {
        self.weights[flow] = weight;
    }
}

/// Round robin: one job a turn, so a flow whose jobs cost twice as much gets twice as much.
///
/// `rtl/rr.sv` makes the same decisions.
#[derive(Debug)]
pub struct Rr(Wrr);

impl Rr {
    pub fn new(flows: usize) -> Self {
        Self(Wrr::new(&vec![1; flows]))
    }
}

impl Scheduler for Rr {
    fn arrive(&mut self, flow: Flow, now: Time) {
        self.0.arrive(flow, now);
    }

    fn pick(&mut self, now: Time) -> Option<Flow> {
        self.0.pick(now)
    }

    fn charge(&mut self, _flow: Flow, _cost: u64, _now: Time) {}

    fn set_weight(&mut self, _flow: Flow, _weight: u32) {}
}
