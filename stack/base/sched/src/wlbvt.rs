use std::collections::VecDeque;

use crate::{Flow, Scheduler, Time};

/// Enough to tell shares apart among 128 flows with 16-bit weights.
const FRACTION_BITS: u32 = 24;

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    /// The units that the flow has held, summed over time.
    held: u64,
    /// For how long it has had jobs waiting or running: the paper's `bvt`.
    active: Time,
    weight: u32,
}

impl Usage {
    /// The mean number of units held while active, for each unit of weight.
    fn rank(self) -> u128 {
        let divisor = u128::from(self.active.max(1)) * u128::from(self.weight);
        (u128::from(self.held) << FRACTION_BITS) / divisor
    }
}

/// One divider that takes the flows in turn, one for each unit of time.
#[derive(Clone, Copy, Debug)]
struct Divider {
    flows: Time,
    latency: Time,
}

#[derive(Debug, Default)]
struct Account {
    waiting: usize,
    running: u64,
    /// As of `updated`.
    usage: Usage,
    updated: Time,
    /// What the flow is ranked by.
    seen: Usage,
    /// What is inside the divider, and when it comes out.
    dividing: VecDeque<(Time, Usage)>,
}

impl Account {
    fn usage_at(&self, time: Time) -> Usage {
        let elapsed = time.saturating_sub(self.updated);
        let is_active = self.waiting > 0 || self.running > 0;
        Usage {
            held: self.usage.held.saturating_add(self.running.saturating_mul(elapsed)),
            active: self.usage.active + if is_active { elapsed } else { 0 },
            weight: self.usage.weight,
        }
    }

    /// The paper updates every flow in every cycle. This catches up on all since the last change.
    fn advance(&mut self, flow: Flow, now: Time, divider: Option<Divider>) {
        let usage = self.usage_at(now);
        if let Some(Divider { flows, latency }) = divider {
            let from = self.updated.max(now.saturating_sub(latency + flows));
            let first = from + (flow as Time + flows - from % flows) % flows;
            for turn in (first..now).step_by(flows as usize) {
                self.dividing.push_back((turn + latency, self.usage_at(turn)));
            }
            while let Some((_, done)) = self.dividing.pop_front_if(|(due, _)| *due <= now) {
                self.seen = done;
            }
        } else {
            self.seen = usage;
        }
        (self.usage, self.updated) = (usage, now.max(self.updated));
    }
}

/// Weight-limited borrowed virtual time (Khalilov and others, USENIX ATC 2024, Listing 1).
///
/// It shares `units` equal servers by the time for which jobs hold them, so it needs
/// [`finish`](Scheduler::finish) and ignores `charge`. Of the waiting flows that hold less than
/// their weighted share, rounded up, it picks the one that has had least; the lowest index wins a
/// tie.
#[derive(Debug)]
pub struct Wlbvt {
    units: u64,
    accounts: Vec<Account>,
    /// The sum over the flows with jobs waiting.
    waiting_weight: u64,
    divider: Option<Divider>,
}

impl Wlbvt {
    /// Zero counts as 1, for a weight and for `units`.
    pub fn new(weights: &[u32], units: u32) -> Self {
        let account = |weight: &u32| {
            let usage = Usage { weight: (*weight).max(1), ..Usage::default() };
            Account { usage, seen: usage, ..Account::default() }
        };
        Self {
            units: units.max(1).into(),
            accounts: weights.iter().map(account).collect(),
            waiting_weight: 0,
            divider: None,
        }
    }

    /// Decides exactly as `rtl/wlbvt.sv` does, with time in clock cycles since its reset.
    ///
    /// Hardware cannot afford a divider for each flow. With one for all, a flow's rank is as old
    /// as the divider is deep, plus up to one cycle for each flow.
    pub fn with_shared_divider(weights: &[u32], units: u32) -> Self {
        const OTHER_STAGES: u32 = 4;
        let rank_bits = units.max(1).ilog2() + 1 + FRACTION_BITS;
        let latency = (rank_bits + OTHER_STAGES).into();
        let divider = Some(Divider { flows: weights.len() as Time, latency });
        Self { divider, ..Self::new(weights, units) }
    }

    fn account(&mut self, flow: Flow, now: Time) -> &mut Account {
        let account = &mut self.accounts[flow];
        account.advance(flow, now, self.divider);
        account
    }
}

impl Scheduler for Wlbvt {
    fn arrive(&mut self, flow: Flow, now: Time) {
        let account = self.account(flow, now);
        account.waiting += 1;
        if account.waiting == 1 {
            self.waiting_weight += u64::from(account.usage.weight);
        }
    }

    fn pick(&mut self, now: Time) -> Option<Flow> {
        // For whole numbers, `running < ceil(share)` is `running < share`, which needs no division.
        let is_below_cap = |account: &Account| {
            account.running.saturating_mul(self.waiting_weight)
                < self.units * u64::from(account.usage.weight)
        };
        let accounts = self.accounts.iter_mut().enumerate();
        let eligible = accounts.filter(|(_, account)| account.waiting > 0 && is_below_cap(account));
        let ranks = eligible.map(|(flow, account)| {
            account.advance(flow, now, self.divider);
            (account.seen.rank(), flow)
        });
        let (_, flow) = ranks.min()?;
        let account = &mut self.accounts[flow];
        account.running += 1;
        account.waiting -= 1;
        if account.waiting == 0 {
            self.waiting_weight -= u64::from(account.usage.weight);
        }
        Some(flow)
    }

    fn charge(&mut self, _flow: Flow, _cost: u64, _now: Time) {}

    fn finish(&mut self, flow: Flow, now: Time) {
        let account = self.account(flow, now);
        account.running = account.running.saturating_sub(1);
    }

    /// The new weight applies to the flow's whole history.
    fn set_weight(&mut self, flow: Flow, weight: u32) {
        // The divider has so far seen the old weight, and is told no time here.
        let latest = self.accounts.iter().map(|account| account.updated).max().unwrap_or(0);
        let account = self.account(flow, latest);
        let old = std::mem::replace(&mut account.usage.weight, weight.max(1));
        if account.waiting > 0 {
            self.waiting_weight = self.waiting_weight - u64::from(old) + u64::from(weight.max(1));
        }
    }
}
