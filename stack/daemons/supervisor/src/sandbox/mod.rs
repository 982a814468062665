//! Keeps a function away from other processes and from files, even those of the same user.
//!
//! A process in a Landlock domain cannot use `ptrace`, `process_vm_readv`, `pidfd_getfd`,
//! `/proc/PID/mem` or `/proc/PID/fd` on any process outside it. The network stays open.

mod calls;
mod files;
mod pins;

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope,
};
use offpath_container::{Mounts, View};
use offpath_control::attach::HIDE_VARIABLE;
pub use pins::Pinning;
pub(crate) use pins::Pins;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, getppid, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};
use serde::{Deserialize, Serialize};

const DEFERRED: &str = "OFFPATH_SET_";

/// What this kernel enforces against a function.
#[derive(Debug, Serialize, Deserialize)]
pub struct Isolation {
    /// It cannot reach another process's memory or descriptors.
    pub memory: bool,
    /// It cannot signal another process.
    pub signals: bool,
    /// Why tenants cannot be kept apart, if they cannot.
    pub obstacle: Option<String>,
}

struct Domain {
    memory: bool,
    signals: bool,
}

/// Confines this process and all its descendants, for good.
fn confine() -> Result<Domain> {
    set_no_new_privs(true)?;
    // A mark for `is_unconfined` that descendants cannot shed. Linux has long ignored this limit.
    setrlimit(Resource::Locks, Rlimit { current: Some(0), maximum: Some(0) })?;
    // Under root, this one keeps a checkout in somebody's home readable. The rest would undo it
    // all.
    let kept = capabilities(None)?.permitted & CapabilitySet::DAC_OVERRIDE;
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;

    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    if let Ok(scoped) = strict.scope(Scope::Signal) {
        scoped.create()?.restrict_self()?;
        return Ok(Domain { memory: true, signals: true });
    }
    // Before Linux 6.12 a domain must forbid something in the file system, so it forbids the least
    // useful thing. That would forbid moves between directories too, unless they are allowed.
    let status = Ruleset::default()
        .handle_access(AccessFs::MakeBlock | AccessFs::Refer)?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?
        .restrict_self()?;
    Ok(Domain { memory: status.ruleset != RulesetStatus::NotEnforced, signals: false })
}

/// Whether a process is known to be no function, nor the descendant of one.
pub(crate) fn is_unconfined(pid: u32) -> bool {
    crate::procfs::hard_limit(pid, "Max file locks").is_some_and(|hard| hard != "0")
}

/// Has the kernel kill this process when `parent` dies.
pub fn die_with(parent: i32) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() != Pid::from_raw(parent) {
        bail!("the supervisor has already ended");
    }
    Ok(())
}

/// The name under which [`Confinement::exec`] takes a variable that is meant for the program alone.
pub(crate) fn deferred(name: &str) -> String {
    format!("{DEFERRED}{name}")
}

/// How a function is confined, as the command line of `offpathd confine`.
#[derive(clap::Args)]
pub struct Confinement {
    /// The process to die with
    #[arg(long)]
    parent: Option<i32>,
    /// What all of the app's functions and their descendants carry
    #[arg(long)]
    mark: Option<u64>,
    /// The list of a control group's processes
    #[arg(long)]
    join: Option<PathBuf>,
    /// The cores that it may use
    #[arg(long)]
    cpu: Vec<usize>,
    /// All that it sees of the machine's files, as JSON
    #[arg(long)]
    view: Option<String>,
    /// It is one tenant among others that it may not touch
    #[arg(long)]
    apart: bool,
    /// A file that it can neither read nor change
    #[arg(long)]
    bar: Vec<PathBuf>,
    /// A file that it cannot change
    #[arg(long)]
    seal: Vec<PathBuf>,
    /// The manifest and the state directory, to keep the first from changes by a mount
    #[arg(long, num_args = 2)]
    pin: Vec<PathBuf>,
    #[arg(last = true)]
    words: Vec<OsString>,
}

impl Confinement {
    /// Becomes the program.
    pub fn exec(self) -> Result<Infallible> {
        let (program, arguments) = self.words.split_first().context("no program to run")?;
        let mut command = Command::new(program);
        for (name, value) in env::vars_os() {
            if let Some(real) = name.to_str().and_then(|name| name.strip_prefix(DEFERRED)) {
                command.env_remove(&name).env(real, value);
            }
        }
        self.mark.into_iter().for_each(crate::sweeper::take_mark);
        if let Some(members) = &self.join {
            std::fs::write(members, "0").context("cannot join its tenant's control group")?;
        }
        if let Some(set) = offpath_manifest::Cpus(self.cpu.clone()).as_set() {
            rustix::thread::sched_setaffinity(None, &set).context("cannot take its `cpus`")?;
        }
        if let Some(view) = &self.view {
            serde_json::from_str::<Mounts>(view)?.enter()?;
        }
        if let [manifest, state_directory] = &self.pin[..] {
            // A lone tenant runs also where there are no namespaces; `offpath doctor` tells.
            let _ = pins::pin_own(manifest, state_directory);
        }
        if !confine()?.memory {
            command.env(HIDE_VARIABLE, "1");
        }
        files::bar(&self.bar)?;
        files::seal(&self.seal)?;
        if self.apart {
            calls::filter()?;
        }
        self.parent.map_or(Ok(()), die_with)?;
        Err(command.args(arguments).exec())
            .with_context(|| format!("cannot run {}", program.display()))
    }
}

/// Finds out by confining this process.
pub fn try_isolation() -> Result<Isolation> {
    env::set_current_dir("/")?;
    let entered = View::default().mounts().enter();
    let Domain { memory, signals } = confine()?;
    let apart = entered.and_then(|()| calls::filter().context("cannot filter system calls"));
    let obstacle = match apart {
        _ if !signals => Some("it needs Linux 6.12 or later, with Landlock".into()),
        Err(error) => Some(format!("{error:#}")),
        Ok(()) => None,
    };
    Ok(Isolation { memory, signals, obstacle })
}
