//! Which call comes next, and whether its reply is right. It does no IO but to read the calls.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use offpath_os::clock::{Nanos, SECOND};
use serde::{Deserialize, Serialize};

use crate::run::{self, Run, Ticket};

/// How much of a wrong reply is shown.
const EXCERPT: usize = 60;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    #[serde(default)]
    pub lambda: u32,
    #[serde(default)]
    pub path: String,
    #[serde(with = "hex")]
    pub request: Vec<u8>,
    #[serde(with = "hex")]
    pub reply: Vec<u8>,
}

pub fn read(file: &Path) -> Result<Vec<Call>> {
    let parse = || {
        let text = offpath_os::text::read_file(file, u64::MAX)?;
        let calls: Vec<Call> = serde_json::from_str(&text)?;
        ensure!(!calls.is_empty(), "there are none");
        Ok(calls)
    };
    parse().with_context(|| format!("cannot read the calls in {}", file.display()))
}

#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    run: run::Report,
    /// Of the latency, from the first to the 99th.
    percentiles_us: Vec<f64>,
    /// All the right replies, also of the warm-up.
    checked: u64,
    retries: u64,
    /// On the monotonic clock.
    first_reply_ns: Option<Nanos>,
}

/// A call in flight.
#[derive(Clone, Copy)]
pub struct Open<'a> {
    pub call: &'a Call,
    /// Of the call in its list.
    pub index: usize,
    pub ticket: Ticket,
}

pub struct Script<'a> {
    pub run: Run,
    pub calls: &'a [Call],
    next: usize,
    /// How many calls are still to be issued, if the run is counted and not timed.
    left: Option<u64>,
    began: Nanos,
    checked: u64,
    first_reply: Option<Nanos>,
}

impl<'a> Script<'a> {
    pub fn new(calls: &'a [Call], run: Run, count: Option<u64>) -> Self {
        Self { began: run.now(), run, calls, next: 0, left: count, checked: 0, first_reply: None }
    }

    pub fn is_over(&self) -> bool {
        self.run.is_over() || (self.left == Some(0) && self.run.is_idle())
    }

    #[inline]
    pub fn issue(&mut self) -> Option<Open<'a>> {
        if self.left == Some(0) {
            return None;
        }
        let (ticket, index) = (self.run.issue()?, self.next);
        self.left = self.left.map(|left| left - 1);
        self.next = if index + 1 == self.calls.len() { 0 } else { index + 1 };
        Some(Open { call: &self.calls[index], index, ticket })
    }

    /// A wrong reply ends the run.
    #[inline]
    pub fn settle(&mut self, open: Open, reply: &[u8], right: &[u8]) -> Result<()> {
        if reply != right {
            let same = reply.iter().zip(right).take_while(|(ours, theirs)| ours == theirs).count();
            let from = if same < EXCERPT { 0 } else { same };
            let [found, wanted] =
                [reply, right].map(|it| it[from..it.len().min(from + EXCERPT)].escape_ascii());
            bail!(
                "the reply to call {} is wrong: from byte {from} it has \"{found}\", not \"{wanted}\"",
                open.index
            );
        }
        self.checked += 1;
        self.first_reply.get_or_insert(self.run.now());
        self.run.count(open.ticket);
        Ok(())
    }

    pub fn report(self, retries: u64) -> Report {
        let percentiles_us = self.run.percentiles_us();
        let took = (self.run.now() - self.began).max(1);
        let mut run = self.run.report();
        if self.left.is_some() {
            run.rps = self.checked as f64 * SECOND as f64 / took as f64;
        }
        Report {
            run,
            percentiles_us,
            checked: self.checked,
            retries,
            first_reply_ns: self.first_reply,
        }
    }
}
