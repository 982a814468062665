//! Every Offpath daemon, in one executable. Users reach it through the `offpath` command.
#![forbid(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser};
use offpath_control::lifeline::{Boot, Lifeline};
use offpath_manifest::{Diagnostic, Gateway, Manifest};
use offpath_supervisor::{default_state_directory, sandbox, status};

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve an app until SIGINT or SIGTERM
    Up {
        manifest: PathBuf,
        #[arg(long, value_name = "HOST:PORT", value_parser = listen_address)]
        listen: Option<String>,
    },
    /// Validate a manifest, and print it as JSON with the defaults filled in
    Check { manifest: PathBuf },
    /// Print the running app's processes and pools as JSON
    Status,
    /// Print as JSON what this kernel can enforce against a function
    Isolation,
    #[command(hide = true)]
    Agent(Child),
    #[command(hide = true)]
    Engine(Child),
    #[command(hide = true)]
    Gateway(Child),
    #[command(hide = true)]
    Confine {
        #[command(flatten)]
        child: Child,
        #[arg(last = true)]
        words: Vec<OsString>,
    },
}

#[derive(Args)]
struct Child {
    #[arg(long)]
    parent: i32,
}

impl Child {
    fn run(self, name: &str, daemon: fn(Lifeline, Boot<Manifest>) -> io::Result<()>) -> Result<()> {
        offpath_os::hide_memory()?;
        sandbox::die_with(self.parent)?;
        // Started as /proc/self/exe, it would show as "exe" in top and perf.
        let _ = std::fs::write("/proc/self/comm", format!("offpath-{name}"));
        let (lifeline, boot) = Lifeline::open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
        daemon(lifeline, boot).with_context(|| name.to_owned())
    }
}

fn listen_address(text: &str) -> Result<String, String> {
    Gateway::check_listen(text).map(|()| text.into())
}

fn print(json: serde_json::Result<String>) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", json?)?)
}

fn run(command: Command) -> Result<()> {
    use serde_json::to_string_pretty as json;
    match command {
        Command::Up { manifest, listen } => {
            let mut manifest = offpath_manifest::load(&manifest)?;
            manifest.gateway.listen = listen.unwrap_or(manifest.gateway.listen);
            offpath_supervisor::up(&manifest, &default_state_directory())
        }
        Command::Check { manifest } => print(json(&offpath_manifest::load(&manifest)?)),
        Command::Status => print(json(&status::query(&default_state_directory())?)),
        Command::Isolation => print(json(&sandbox::confine()?)),
        Command::Agent(child) => child.run("agent", offpath_agent::run),
        Command::Engine(child) => child.run("engine", offpath_engine::run),
        Command::Gateway(child) => child.run("gateway", offpath_gateway::run),
        Command::Confine { child, words } => match sandbox::exec_confined(&words, child.parent)? {},
    }
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("offpath: {error:#}");
            ExitCode::from(if error.is::<Diagnostic>() { 2 } else { 1 })
        }
    }
}
