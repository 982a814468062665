//! Checks a plan against the machine that is to run it.

use std::env;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::{Bytes, Function, Plan, Problem};

pub(crate) fn check(plan: &Plan) -> Result<(), Problem> {
    check_memory(plan, memory())?;
    if let Some(lambda) = plan.lambdas.iter().find(|it| !it.file.is_file()) {
        let cause = format!("there is no file {:?}", lambda.file);
        return Err(Problem::at(&["functions", &lambda.name, "lambda"], cause));
    }
    check_programs(plan, |_| true)
}

/// Looks for the programs of the functions on the nodes that `is_here` picks.
pub(crate) fn check_programs(plan: &Plan, is_here: impl Fn(&str) -> bool) -> Result<(), Problem> {
    let programs = plan.functions.iter().filter(|it| it.spec.lambda.is_none());
    for function in programs.filter(|it| it.nodes.iter().any(|it| is_here(plan.node_name(*it)))) {
        let at = |key| ["functions", &function.name, key];
        let (program, directory) = (&function.spec.command[0], &function.spec.directory);
        if !directory.is_dir() {
            let cause = format!("{} is not a directory", directory.display());
            return Err(Problem::at(&at("directory"), cause));
        }
        if let Some(volume) = function.spec.volumes.iter().find(|it| !it.is_dir()) {
            let cause = format!("{} is not a directory; make it first", volume.display());
            return Err(Problem::at(&at("volumes"), cause));
        }
        if find_program(&function.spec).is_none() {
            let cause = if program.contains('/') {
                format!("{program:?} is not an executable file, looking from {directory:?}")
            } else if program.contains(' ') {
                format!("no program {program:?}; give each argument as its own item of the list")
            } else {
                format!("no program {program:?} on PATH; for one beside the manifest, write ./")
            };
            return Err(Problem::at(&at("command"), cause));
        }
    }
    Ok(())
}

fn memory() -> u64 {
    let info = rustix::system::sysinfo();
    let installed = info.totalram * u64::from(info.mem_unit);
    // What a container may use, under cgroup v2 and v1.
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let read = |file| std::fs::read_to_string(file).ok()?.trim().parse().ok();
    limits.into_iter().filter_map(read).fold(installed, u64::min)
}

fn check_memory(plan: &Plan, memory: u64) -> Result<(), Problem> {
    let need =
        |tenant: &&crate::TenantPlan| tenant.layout.total_bytes() * tenant.pools.len() as u64;
    let total: u64 = plan.tenants.iter().map(|tenant| need(&tenant)).sum();
    match plan.tenants.iter().max_by_key(need) {
        Some(largest) if total > memory => {
            let cause = format!(
                "the pools need {} but this machine's memory is {}; tenant {} takes {} on each of \
                 {} nodes, so lower its `buffers` or `buffer_size`",
                Bytes(total),
                Bytes(memory),
                largest.name,
                Bytes(largest.layout.total_bytes()),
                largest.pools.len(),
            );
            Err(Problem::at(&["tenants", &largest.name, "buffers"], cause))
        }
        _ => Ok(()),
    }
}

/// A program with a `/` is relative to the function's directory. Any other is looked for beside
/// the running executable, where the examples are built, and then on `PATH`.
pub fn find_program(function: &Function) -> Option<PathBuf> {
    let program = function.command.first()?;
    let mut folders = Vec::new();
    if program.contains('/') {
        folders.push(PathBuf::new());
    } else {
        folders.extend(env::current_exe().ok().and_then(|exe| exe.parent().map(Path::to_owned)));
        let path = function.env.get("PATH").map(Into::into).or_else(|| env::var_os("PATH"));
        folders.extend(env::split_paths(&path.unwrap_or_default()));
    }
    let mut candidates = folders.iter().map(|folder| function.directory.join(folder).join(program));
    candidates.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}
