use std::collections::VecDeque;

use crate::{Flow, Scheduler, Time};

#[derive(Debug)]
struct Account {
    /// What a round adds to the balance.
    income: i64,
    balance: i64,
    waiting: usize,
}

/// Deficit weighted round robin (Shreedhar and Varghese, SIGCOMM 1995).
///
/// A job's cost may be unknown until it has run, so a flow is served while its balance is positive
/// and repays any overdraft from later rounds.
#[derive(Debug)]
pub struct Dwrr {
    quantum: i64,
    accounts: Vec<Account>,
    /// The flows with jobs waiting; it is the first one's turn.
    round: VecDeque<Flow>,
}

impl Dwrr {
    /// Short turns keep one tenant's burst of small messages from delaying the others.
    pub const BYTE_QUANTUM: u32 = 1024;

    /// `quantum` is the cost that a flow of weight 1 may spend in a round. Zero counts as 1.
    pub fn new(weights: &[u32], quantum: u32) -> Self {
        let accounts = weights.iter().map(|_| Account { income: 0, balance: 0, waiting: 0 });
        let mut scheduler = Self {
            quantum: quantum.max(1).into(),
            accounts: accounts.collect(),
            round: VecDeque::with_capacity(weights.len()),
        };
        for (flow, weight) in weights.iter().enumerate() {
            scheduler.set_weight(flow, *weight);
        }
        scheduler
    }

    /// Jumps over the rounds in which everybody would only repay, so that a job of many quanta
    /// costs no more to schedule than a small one.
    fn skip_empty_rounds(&mut self) {
        let accounts = self.round.iter().map(|flow| &self.accounts[*flow]);
        let rounds = accounts.map(|account| -account.balance / account.income).min();
        let rounds = rounds.unwrap_or(0).max(0);
        for flow in &self.round {
            let account = &mut self.accounts[*flow];
            account.balance += rounds * account.income;
        }
    }
}

impl Scheduler for Dwrr {
    fn arrive(&mut self, flow: Flow, _now: Time) {
        let account = &mut self.accounts[flow];
        account.waiting += 1;
        if account.waiting == 1 {
            self.round.push_back(flow);
        }
    }

    fn pick(&mut self, _now: Time) -> Option<Flow> {
        let mut passed = 0;
        loop {
            let flow = *self.round.front()?;
            let account = &mut self.accounts[flow];
            if account.balance > 0 {
                account.waiting -= 1;
                if account.waiting == 0 {
                    self.round.pop_front();
                }
                return Some(flow);
            }
            // Income comes only to a flow that has spent all, so idling saves nothing up.
            account.balance += account.income;
            self.round.rotate_left(1);
            passed += 1;
            if passed == self.round.len() {
                self.skip_empty_rounds();
                passed = 0;
            }
        }
    }

    fn charge(&mut self, flow: Flow, cost: u64, _now: Time) {
        let account = &mut self.accounts[flow];
        account.balance = account.balance.saturating_sub_unsigned(cost).max(i64::MIN / 2);
    }

    fn set_weight(&mut self, flow: Flow, weight: u32) {
        self.accounts[flow].income = self.quantum.saturating_mul(weight.max(1).into());
    }
}
