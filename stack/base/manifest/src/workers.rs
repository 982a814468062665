//! The `[gateway.workers]` table: how many processes the gateway has, and when that changes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::resolve::within;
use crate::{Problem, Span};

const MAX_WORKERS: u16 = 32;

/// The defaults of the thresholds are NADINO's (§3.6).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Workers {
    pub min: u16,
    /// `min`, unless given.
    pub max: Option<u16>,
    /// The mean useful CPU time of the workers, in percent of a core.
    pub add_above: u8,
    pub retire_below: u8,
    /// How long that mean is taken over. At most one worker comes or goes in each.
    pub period: Span,
}

impl Default for Workers {
    fn default() -> Self {
        let period = Span(Duration::from_secs(1));
        Self { min: 1, max: None, add_above: 60, retire_below: 30, period }
    }
}

impl Workers {
    pub fn most(&self) -> u16 {
        self.max.unwrap_or(self.min)
    }

    pub(crate) fn check(&self) -> Result<(), Problem> {
        let at = |key| ["gateway", "workers", key];
        within(&at("min"), self.min, 1..=MAX_WORKERS)?;
        within(&at("max"), self.most(), self.min..=MAX_WORKERS)?;
        within(&at("add_above"), self.add_above, 1..=100)?;
        // A second worker halves the mean.
        if self.retire_below > self.add_above / 2 {
            let cause = format!(
                "must be at most half of `add_above`, {}, or a new worker would be retired at once",
                self.add_above / 2
            );
            return Err(Problem::at(&at("retire_below"), cause));
        }
        let periods = Span(Duration::from_millis(100))..=Span(Duration::from_secs(600));
        within(&at("period"), self.period, periods)
    }
}
