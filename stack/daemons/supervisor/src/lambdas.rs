//! Builds an app's lambdas, and gives them to their runtime.
//!
//! The supervisor keeps the programs that it built, so a runtime that is restarted runs the code of
//! the last reload, whatever has happened to the files since.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use offpath_control::blob;
use offpath_control::control_socket::{Directive, InheritedFd};
use offpath_lambda_abi::MAX_PROGRAM;
use offpath_manifest::{Manifest, Plan};

use crate::Supervisor;
use crate::process::{Job, Role};
use offpath_control::admin::Failure::Refused;

/// The keys of a lambda that a reload may change.
pub(crate) const SWAPPED: [&str; 8] =
    ["cycles", "entry", "idempotent", "lambda", "match", "memory", "next", "services"];

/// For making machine code. A runtime that takes longer swaps when it has finished.
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// A program that is installed beside this one.
fn sibling(name: &str) -> Result<Command> {
    let file = env::current_exe()?.with_file_name(name);
    ensure!(file.is_file(), "lambdas need {}; `offpath setup lambdas` builds it", file.display());
    Ok(Command::new(file))
}

pub(crate) fn runtime() -> Result<Command> {
    let mut command = sibling("offpath-lambda")?;
    command.arg("supervised");
    Ok(command)
}

fn program(file: &Path) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let mut built = file.to_owned();
    if file.extension().is_some_and(|it| it.eq_ignore_ascii_case("c")) {
        built = folder.path().join("program.wasm");
        let mut compiler = sibling("offpath-lambda-build")?;
        let output = compiler.arg(file).arg("-o").arg(&built).stdin(Stdio::null()).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
    }
    ensure!(built.is_file(), "there is no file {built:?}");
    let mut wasm = Vec::new();
    File::open(built)?.take(MAX_PROGRAM as u64 + 1).read_to_end(&mut wasm)?;
    ensure!(wasm.len() <= MAX_PROGRAM, "a program may be at most {} MiB", MAX_PROGRAM >> 20);
    Ok(wasm)
}

/// A blob of every lambda's program, by file.
pub(crate) fn build(plan: &Plan) -> Result<OwnedFd> {
    let mut programs = BTreeMap::new();
    for lambda in &plan.lambdas {
        if !programs.contains_key(&lambda.file) {
            let refuse = |error| Refused(format!("lambda {}: {error:#}", lambda.name));
            programs.insert(&lambda.file, program(&lambda.file).map_err(refuse)?);
        }
    }
    Ok(blob::pack(&programs)?)
}

impl Supervisor<'_> {
    /// Does nothing if this machine runs no lambdas. After an error, the old ones run on.
    pub(crate) fn swap_lambdas(&mut self, manifest: &Manifest, plan: &Plan) -> Result<()> {
        let Some(runtime) = self.processes.iter_mut().find(|it| it.role == Role::Lambdas) else {
            return Ok(());
        };
        let programs = build(plan)?;
        let blob = blob::pack(manifest).context("cannot pass the manifest on")?;
        self.serial += 1;
        if !runtime.directive(&Directive::Reload(self.serial), &[blob.as_fd(), programs.as_fd()]) {
            bail!("the lambda runtime is restarting; try again");
        }
        let answer = runtime.await_reload(self.serial, Instant::now() + TIME_LIMIT);
        answer.unwrap_or(Ok(())).map_err(|cause| anyhow!(cause))?;
        if let Job::Daemon { boot, kept } = &mut runtime.job {
            boot.reloaded = Some(manifest.clone());
            kept.insert(InheritedFd::Programs, programs);
        }
        Ok(())
    }
}
