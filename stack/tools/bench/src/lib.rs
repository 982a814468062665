//! The timing loop of the round-trip benchmark, shared with its peers so that all do the same work.
//!
//! `ping SIZE` sends a payload of SIZE bytes that starts with a counter. `pong` answers with a
//! payload of the same size that starts with the next number. Neither touches the other bytes.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const WARM_UP: Duration = Duration::from_millis(100);
const BATCH: u32 = 1000;
const BATCHES: usize = 300;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Ping,
    Pong,
}

/// Reads `ROLE SIZE` from the command line, and pins this process to a core of its own.
pub fn start() -> Result<(Role, usize)> {
    let arguments: Vec<_> = std::env::args().collect();
    let (role, size) = match &arguments[1..] {
        [role, size, ..] if role == "ping" => (Role::Ping, size.parse()?),
        [role, size, ..] if role == "pong" => (Role::Pong, size.parse()?),
        _ => bail!("usage: ping|pong SIZE"),
    };
    let allowed = sched_getaffinity(None)?;
    let core = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).nth(role as usize);
    let mut only = CpuSet::new();
    only.set(core.context("two polling processes need two cores")?);
    sched_setaffinity(None, &only)?;
    Ok((role, size))
}

/// Times `round_trip`, which sends a number and returns the answer, and prints the median batch.
pub fn measure(mut round_trip: impl FnMut(u64) -> Result<u64>) -> Result<()> {
    let mut batch = || {
        let began = Instant::now();
        for number in 0..BATCH.into() {
            ensure!(round_trip(number)? == number + 1, "the answer is to another question");
        }
        Ok(began.elapsed())
    };
    let warm = Instant::now() + WARM_UP;
    while Instant::now() < warm {
        batch()?;
    }
    let mut times = (0..BATCHES).map(|_| batch()).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!("round trip: {} ns", times[BATCHES / 2].as_nanos() as f64 / f64::from(BATCH));
    Ok(())
}

pub fn number_in(payload: &[u8]) -> Result<u64> {
    Ok(u64::from_le_bytes(*payload.first_chunk().context("the payload is too short")?))
}
