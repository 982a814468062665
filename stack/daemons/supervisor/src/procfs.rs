//! What `/proc` says of other processes.

use std::fs;

pub(crate) fn pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// `name` is as in `/proc/PID/limits`. The result is a number or `unlimited`.
pub(crate) fn hard_limit(pid: u32, name: &str) -> Option<String> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let values = limits.lines().find_map(|line| line.strip_prefix(name))?;
    values.split_whitespace().nth(1).map(Into::into)
}

pub(crate) struct Stat {
    /// The letter that `ps` shows.
    pub state: char,
    /// In user and kernel mode.
    pub cpu_seconds: f64,
}

pub(crate) fn stat(pid: u32) -> Option<Stat> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let state = fields.next()?.chars().next()?;
    let ticks: u64 = fields.skip(10).take(2).map(str::parse::<u64>).sum::<Result<_, _>>().ok()?;
    Some(Stat { state, cpu_seconds: ticks as f64 / rustix::param::clock_ticks_per_second() as f64 })
}

/// Whether a debugger has it at a breakpoint.
pub(crate) fn is_debugged(pid: u32) -> bool {
    stat(pid).is_some_and(|it| it.state == 't')
}
