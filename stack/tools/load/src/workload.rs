//! What a client is asked to do.

use std::str::FromStr;
use std::time::Duration;

use offpath_os::clock::Nanos;
use offpath_wire::{MAX_BUFFER_SIZE, MAX_CALLS};
use serde::Deserialize;

/// Room for a mark at each end.
const SMALLEST: usize = 16;
const LONGEST: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    /// Of each payload, in bytes.
    pub size: usize,
    /// How long to run as in the first step before anything counts.
    #[serde(default)]
    pub warm_up: Seconds,
    /// How long each step lasts, and how many requests it keeps in flight. At a step with none a
    /// client that is a function leaves: its open calls expire, and the engines drop them unsent.
    pub steps: Vec<(Seconds, usize)>,
    /// When to start, on the client's monotonic clock, so that the clients of a node can keep in
    /// step. At once if it is not given.
    pub start: Option<Nanos>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "f64")]
pub struct Seconds(pub Nanos);

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, String> {
        match Duration::try_from_secs_f64(seconds) {
            Ok(time) if time <= LONGEST => Ok(Self(time.as_nanos() as Nanos)),
            _ => Err(format!("{seconds} is not a time from 0 to {} seconds", LONGEST.as_secs())),
        }
    }
}

impl FromStr for Seconds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<f64>().map_err(|error| error.to_string())?.try_into()
    }
}

impl Workload {
    pub fn most_in_flight(&self) -> usize {
        self.steps.iter().map(|(_, in_flight)| *in_flight).max().unwrap_or(0)
    }

    /// Without the warm-up.
    pub fn length(&self) -> Nanos {
        self.steps.iter().map(|(length, _)| length.0).sum()
    }
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let workload: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if !(SMALLEST..=MAX_BUFFER_SIZE as usize).contains(&workload.size) {
            return Err(format!("`size` must be from {SMALLEST} to {MAX_BUFFER_SIZE} bytes"));
        }
        if workload.length() == 0 {
            return Err("`steps` take no time; give at least one [seconds, in flight]".into());
        }
        // Its timer is a call too.
        if workload.most_in_flight() >= MAX_CALLS {
            return Err(format!("a client must have fewer than {MAX_CALLS} requests in flight"));
        }
        Ok(workload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_workload_is_refused_with_its_cause() {
        for (text, cause) in [
            (r#"{"size": 15, "steps": [[1, 1]]}"#, "`size` must be"),
            (r#"{"size": 64, "steps": []}"#, "take no time"),
            (r#"{"size": 64, "steps": [[-1, 1]]}"#, "-1 is not a time"),
            (r#"{"size": 64, "steps": [[1e9, 1]]}"#, "is not a time"),
            (r#"{"size": 64, "steps": [[1, 8192]]}"#, "fewer than 8192"),
            (r#"{"size": 64, "steps": [[1, 1]], "rate": 5}"#, "unknown field `rate`"),
        ] {
            let error = text.parse::<Workload>().unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
