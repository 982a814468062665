//! Keeps a function away from the memory of other processes, even those of the same user.
//!
//! A process in a Landlock domain cannot use `ptrace`, `process_vm_readv`, `pidfd_getfd`,
//! `/proc/PID/mem` or `/proc/PID/fd` on any process outside it. Files and the network stay open.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope,
};
use offpath_control::attach::HIDE_VARIABLE;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, getppid, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};
use serde::Serialize;

const DEFERRED: &str = "OFFPATH_SET_";

/// What this kernel enforces against a function.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Isolation {
    /// It cannot reach another process's memory or descriptors.
    pub memory: bool,
    /// It cannot signal another process.
    pub signals: bool,
}

/// Confines this process and all its descendants, for good.
pub fn confine() -> Result<Isolation> {
    set_no_new_privs(true)?;
    // A mark for `is_unconfined` that descendants cannot shed. Linux has long ignored this limit.
    setrlimit(Resource::Locks, Rlimit { current: Some(0), maximum: Some(0) })?;
    // Under root, this one keeps a checkout in somebody's home readable. The rest would undo it all.
    let kept = capabilities(None)?.permitted & CapabilitySet::DAC_OVERRIDE;
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;

    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    if let Ok(scoped) = strict.scope(Scope::Signal) {
        scoped.create()?.restrict_self()?;
        return Ok(Isolation { memory: true, signals: true });
    }
    // Before Linux 6.12 a domain must forbid something in the file system, so it forbids the least
    // useful thing. That would forbid moves between directories too, unless they are allowed.
    let status = Ruleset::default()
        .handle_access(AccessFs::MakeBlock | AccessFs::Refer)?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?
        .restrict_self()?;
    Ok(Isolation { memory: status.ruleset != RulesetStatus::NotEnforced, signals: false })
}

/// Whether a process is known to be no function, nor the descendant of one.
pub(crate) fn is_unconfined(pid: i32) -> bool {
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
    let locks = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
    locks.and_then(|it| it.split_whitespace().nth(1)).is_some_and(|hard| hard != "0")
}

/// Keeps this process from opening `files`: secrets, and devices that hold other tenants' pools.
/// Landlock can only allow, so this allows all that lies beside them and beside their ancestors.
fn bar(files: &[PathBuf]) -> Result<()> {
    // One that has no name is reached through /proc, which is closed already.
    let files: Vec<_> = files.iter().flat_map(|file| file.canonicalize()).collect();
    if files.is_empty() {
        return Ok(());
    }
    let closed: BTreeSet<&Path> = files.iter().flat_map(|file| file.ancestors()).collect();
    let open = AccessFs::ReadFile | AccessFs::WriteFile;
    let mut rules = Ruleset::default().handle_access(open | AccessFs::Refer)?.create()?;
    for entry in closed.iter().flat_map(|folder| folder.read_dir()).flatten().flatten() {
        let path = entry.path();
        if !closed.contains(&*path)
            && !path.is_symlink()
            && let Ok(fd) = PathFd::new(&path)
        {
            let access = if path.is_dir() { open | AccessFs::Refer } else { open };
            rules = rules.add_rule(PathBeneath::new(fd, access))?;
        }
    }
    rules.restrict_self()?;
    Ok(())
}

/// Has the kernel kill this process when `parent` dies.
pub fn die_with(parent: i32) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() != Pid::from_raw(parent) {
        bail!("the supervisor has already ended");
    }
    Ok(())
}

/// The name under which [`exec_confined`] takes a variable that is meant for the program alone.
pub(crate) fn deferred(name: &str) -> String {
    format!("{DEFERRED}{name}")
}

/// Becomes `words`, confined and unable to open the files in `barred`.
pub fn exec_confined(
    words: &[OsString],
    barred: &[PathBuf],
    parent: impl Into<Option<i32>>,
) -> Result<Infallible> {
    let (program, arguments) = words.split_first().context("no program to run")?;
    let mut command = Command::new(program);
    for (name, value) in env::vars_os() {
        if let Some(real) = name.to_str().and_then(|name| name.strip_prefix(DEFERRED)) {
            command.env_remove(&name).env(real, value);
        }
    }
    if !confine()?.memory {
        command.env(HIDE_VARIABLE, "1");
    }
    bar(barred)?;
    parent.into().map_or(Ok(()), die_with)?;
    Err(command.args(arguments).exec()).with_context(|| format!("cannot run {}", program.display()))
}
