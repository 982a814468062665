//! `offpath-verbs`: profiles rdma-core's control plane, and manages the host's verbs cache.
#![forbid(unsafe_code)]

mod preload;
mod profile;
mod report;
mod status;
mod workload;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use offpath_os::program::{self, BadInput};
use offpath_verbs_cache::{FOLDER_VARIABLE, Folder, trace};

/// Profile RDMA's control plane, and cache what it finds out afresh in every process.
#[derive(Parser)]
#[command(name = "offpath verbs", bin_name = "offpath verbs", version)]
enum Command {
    /// Time each verb without and with the cache, find what never changes, and rebuild the cache.
    Profile(profile::Options),
    /// Run an unmodified program with the cache.
    Exec {
        /// Append a line of JSON to this file for each control-plane verb.
        #[arg(long, value_name = "FILE")]
        trace: Option<PathBuf>,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Show what the cache holds, or why it is not used.
    Status {
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Remove the cache. The next programs that use it rebuild it.
    Drop,
    /// One round of the profiler's own workload.
    #[command(hide = true)]
    Connect { device: String, peer: SocketAddr, key: offpath_qp_pool::Key, seed: u64 },
}

fn folder() -> Result<Folder> {
    let off = || BadInput(format!("{FOLDER_VARIABLE} turns the cache off; unset it"));
    Ok(Folder::from_environment().ok_or_else(off)?)
}

fn clear(folder: &Folder) -> Result<()> {
    let cure = format!("run as its owner, or set {FOLDER_VARIABLE} to a folder of your own");
    folder.clear().with_context(|| format!("cannot remove {} ({cure})", folder.file().display()))
}

/// Returns only if it fails.
fn exec(trace: Option<PathBuf>, command: &[OsString]) -> Result<String> {
    let mut program = preload::command(command)?;
    if let Some(file) = trace {
        let unwritable = |error| BadInput(format!("cannot write to {}: {error}", file.display()));
        std::fs::File::options().append(true).create(true).open(&file).map_err(unwritable)?;
        program.env(trace::VARIABLE, std::path::absolute(file)?);
    }
    Err(preload::cannot_run(command, program.exec()))
}

/// Returns what to print.
fn run(command: Command) -> Result<String> {
    match command {
        Command::Profile(options) => profile::run(&options),
        Command::Exec { trace, command } => exec(trace, &command),
        Command::Status { json } => status::describe(&folder()?, json),
        Command::Drop => clear(&folder()?).map(|()| String::new()),
        Command::Connect { device, peer, key, seed } => {
            workload::connect(&device, peer, &key, seed).map(|()| String::new())
        }
    }
}

fn main() -> ExitCode {
    let print = |text: String| match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    };
    program::main(|| run(Command::parse()).and_then(print))
}
