//! Runs a workload in one new process after another, and collects their traces.

use std::ffi::OsString;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use offpath_verbs_cache::trace::{self, Record};
use offpath_verbs_cache::{FOLDER_VARIABLE, Folder, SIGHTINGS};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::report::{Report, Series};
use crate::workload::Peer;
use crate::{BadInput, preload};

#[derive(clap::Args)]
pub struct Options {
    /// How many processes to time without the cache, and how many with it.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// The RDMA device to connect through. By default, the first that is up.
    #[arg(long, conflicts_with = "command")]
    device: Option<String>,
    /// Run on only so many of the CPUs.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Time only stock rdma-core, and leave the cache alone.
    #[arg(long)]
    stock: bool,
    /// Add to the cache, in place of rebuilding it.
    #[arg(long, conflicts_with = "stock")]
    keep: bool,
    /// Fixes the order of the rounds, and of the verbs in each.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print JSON, with the times of every round.
    #[arg(long)]
    json: bool,
    /// A program to profile, in place of setting up one connection.
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn confine(count: usize) -> Result<()> {
    let (allowed, mut chosen) = (sched_getaffinity(None)?, CpuSet::new());
    let have = allowed.count() as usize;
    if count > have {
        bail!(BadInput(format!("--cpus is {count}, but this process may use only {have}")));
    }
    (0..CpuSet::MAX_CPU).filter(|it| allowed.is_set(*it)).take(count).for_each(|it| chosen.set(it));
    Ok(sched_setaffinity(None, &chosen)?)
}

fn trace(command: &[OsString], series: Series) -> Result<Vec<Record>> {
    let (file, name) = (tempfile::NamedTempFile::new()?, command[0].display());
    let mut program = preload::command(command)?;
    program.env(trace::VARIABLE, file.path()).stdout(Stdio::null());
    program.envs((series == Series::Stock).then_some((FOLDER_VARIABLE, "off")));
    let done = program.output().map_err(|error| preload::cannot_run(command, error))?;
    let complaint = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "{name} has failed ({}): {}", done.status, complaint.trim());
    let lines = std::fs::read_to_string(file.path())?;
    ensure!(!lines.is_empty(), "{name} calls no verb, or is not linked dynamically with rdma-core");
    lines.lines().map(|line| serde_json::from_str(line).context("the trace is damaged")).collect()
}

/// Runs rounds until one has taught the cache nothing.
fn teach(folder: &Folder, mut round: impl FnMut() -> Result<Vec<Record>>) -> Result<()> {
    for _ in 0..SIGHTINGS {
        let before = folder.load();
        round()?;
        let after = folder.load().with_context(|| {
            let cure = format!("set {FOLDER_VARIABLE} to a folder that you may write to");
            format!("no cache could be made in {} ({cure})", folder.0.display())
        })?;
        if before == Ok(after) {
            break;
        }
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<String> {
    let folder = (!options.stock).then(crate::folder).transpose()?;
    let device = options.device.as_deref();
    // The peer's thread starts first, and so keeps all the CPUs.
    let peer = options.command.is_empty().then(|| Peer::open(device)).transpose()?;
    options.cpus.map(|count| confine(count as usize)).transpose()?;
    let mut random = fastrand::Rng::with_seed(options.seed);
    let mut seeds = random.fork();
    let mut round = |series| match &peer {
        Some(peer) => trace(&peer.command(seeds.u64(..))?, series),
        None => trace(&options.command, series),
    };

    // This brings the providers into the page cache, and shows that the workload runs at all.
    round(Series::Stock)?;
    let mut order = vec![Series::Stock];
    if let Some(folder) = &folder {
        if !options.keep {
            crate::clear(folder)?;
        }
        teach(folder, || round(Series::Cached))?;
        order.push(Series::Cached);
    }
    let mut rounds = Vec::new();
    for _ in 0..options.rounds {
        random.shuffle(&mut order);
        for series in &order {
            rounds.push((*series, round(*series)?));
        }
    }
    let report = Report::new(&rounds, folder.and_then(|it| it.load().ok()).as_ref());
    Ok(if options.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() })
}
