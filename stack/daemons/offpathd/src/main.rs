//! Every Offpath daemon, in one executable. Users reach it through the `offpath` command.
#![forbid(unsafe_code)]

mod contain;
mod part;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser};
use offpath_control::admin::Failure;
use offpath_control::control_socket::{Boot, ControlSocket};
use offpath_manifest::inventory::Inventory;
use offpath_manifest::{Diagnostic, Gateway, Manifest};
use offpath_os::program;
use offpath_supervisor::admin_socket::{self, Request};
use offpath_supervisor::{Places, default_state_directory, exporter, sandbox, sweeper};
use serde_json::Value;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve an app until SIGINT or SIGTERM
    Up {
        manifest: PathBuf,
        #[arg(long, value_name = "HOST:PORT", value_parser = listen_address)]
        listen: Option<String>,
        #[command(flatten)]
        part: part::Options,
        /// Where to serve /metrics; by default a free port on loopback, or as the inventory says
        #[arg(long, value_name = "HOST:PORT", value_parser = listen_address)]
        #[arg(env = "OFFPATH_METRICS")]
        metrics: Option<String>,
        /// Keep that address in this file, for Prometheus's file-based discovery
        #[arg(long, value_name = "FILE")]
        announce: Option<PathBuf>,
    },
    /// Validate a manifest or an inventory, and print it as JSON with the defaults filled in
    Check { file: PathBuf },
    /// Print as JSON which machine of a cluster would run which part of an app
    Place {
        manifest: PathBuf,
        #[arg(long, value_name = "FILE")]
        inventory: PathBuf,
    },
    /// Print the running app's processes and pools as JSON
    Status,
    /// Print its metrics, in Prometheus's text format
    Metrics,
    /// Have the running app take up new routes and code, and print its status
    Reload {
        /// Functions to start anew even if their code seems the same
        functions: Vec<String>,
    },
    /// Print as JSON the points that traced calls have lately passed
    Traces,
    /// Print as JSON the latest lines of its output, from this number on
    Logs {
        #[arg(default_value_t = 0)]
        first: u64,
    },
    /// Change a tenant's weight in the running app, and print its status
    Weight { tenant: String, weight: u32 },
    /// Print as JSON why each optional back end cannot be used here, or null if it can
    Probe,
    /// Print as JSON what this kernel can enforce against a function
    Isolation,
    /// Run a program in an OCI container, a new one or one that is kept
    Contain(contain::Options),
    #[command(hide = true)]
    AdminProxy,
    #[command(hide = true)]
    Entrypoint,
    #[command(hide = true)]
    Proxy {
        #[arg(last = true, required = true)]
        words: Vec<std::ffi::OsString>,
    },
    #[command(hide = true)]
    Agent(Child),
    #[command(hide = true)]
    Engine(Child),
    #[command(hide = true)]
    Gateway(Child),
    #[command(hide = true)]
    Confine(sandbox::Confinement),
    #[command(hide = true)]
    Pin(sandbox::Pinning),
    #[command(hide = true)]
    Sweep { mark: u64, group: Option<PathBuf> },
}

#[derive(Args)]
struct Child {
    #[arg(long)]
    parent: i32,
}

impl Child {
    fn run(
        self,
        name: &str,
        daemon: fn(ControlSocket, Boot<Manifest>) -> io::Result<()>,
    ) -> Result<()> {
        // Started as /proc/self/exe, it would show as "exe" in top and perf. Once its memory is
        // hidden, only root may write this file.
        let _ = std::fs::write("/proc/self/comm", format!("offpath-{name}"));
        offpath_os::hide_memory()?;
        sandbox::die_with(self.parent)?;
        let (control_socket, boot) =
            ControlSocket::open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
        daemon(control_socket, boot).with_context(|| name.to_owned())
    }
}

fn listen_address(text: &str) -> Result<String, String> {
    Gateway::check_listen(text).map(|()| text.into())
}

fn print(json: serde_json::Result<String>) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", json?)?)
}

/// The manifest's own name, or for an `app.toml` that of its folder.
fn app_name(manifest: &Path) -> String {
    let file = std::path::absolute(manifest).unwrap_or_default();
    let stem = file.file_stem().filter(|stem| !stem.eq_ignore_ascii_case("app"));
    stem.or_else(|| file.parent()?.file_name())
        .map_or("app".into(), |it| it.to_string_lossy().into())
}

fn run(command: Command) -> Result<()> {
    use serde_json::to_string_pretty as json;
    let ask =
        |request| print(json(&admin_socket::ask::<Value>(&default_state_directory(), &request)?));
    match command {
        Command::Up { manifest, listen, part, metrics, announce } => {
            let part = part.read()?;
            let metrics = metrics.unwrap_or_else(|| part.metrics_address());
            let announce = announce.map(|file| (file, app_name(&manifest)));
            let metrics = exporter::Options { listen: metrics, announce };
            let read = || {
                let (mut app, site) = part.load(&manifest)?;
                app.gateway.listen = listen.clone().unwrap_or(app.gateway.listen);
                anyhow::Ok((app, site))
            };
            let read_again = || {
                // Opening a pipe again would hold the supervisor up for good.
                let is_pipe = manifest.exists() && !manifest.is_file();
                anyhow::ensure!(!is_pipe, "{} is not a regular file", manifest.display());
                Ok(read()?.0)
            };
            let ((app, site), state) = (read()?, default_state_directory());
            let places = Places { manifest_file: &manifest, state_directory: &state };
            offpath_supervisor::up(&app, &read_again, site.as_ref(), &metrics, places)
        }
        Command::Check { file } if Inventory::is_one(&file) => {
            print(json(&Inventory::load(&file)?))
        }
        Command::Check { file } => {
            let manifest = offpath_manifest::load(&file)?;
            offpath_credentials::read(&manifest.plan()?)?;
            print(json(&manifest))
        }
        Command::Place { manifest, inventory } => {
            let inventory = Inventory::load(&inventory)?;
            print(json(&offpath_manifest::load_placed(&manifest, &inventory, None)?.1))
        }
        Command::Status => ask(Request::Status),
        Command::Reload { functions } if functions.is_empty() => ask(Request::Reload),
        Command::Reload { functions } => ask(Request::Restart(functions)),
        Command::Traces => ask(Request::Traces),
        Command::Logs { first } => ask(Request::Logs(first)),
        Command::Proxy { words } => std::process::exit(offpath_proxy::run(&words)?),
        Command::Weight { tenant, weight } => ask(Request::Weigh { tenant, weight }),
        Command::Metrics => {
            let page: String = admin_socket::ask(&default_state_directory(), &Request::Metrics)?;
            Ok(io::stdout().write_all(page.as_bytes())?)
        }
        Command::AdminProxy => admin_socket::proxy(&default_state_directory()),
        Command::Probe => print(json(&offpath_supervisor::probe())),
        Command::Isolation => print(json(&sandbox::try_isolation()?)),
        Command::Contain(options) => std::process::exit(options.run()?),
        Command::Entrypoint => match offpath_container::keep()? {},
        Command::Agent(child) => child.run("agent", offpath_agent::run),
        Command::Engine(child) => child.run("engine", offpath_engine::run),
        Command::Gateway(child) => child.run("gateway", offpath_gateway::run),
        Command::Confine(confinement) => match confinement.exec()? {},
        Command::Pin(pinning) => pinning.run(),
        Command::Sweep { mark, group } => sweeper::run(mark, group.as_deref()),
    }
}

fn main() -> ExitCode {
    program::main_with(
        || run(Command::parse()),
        |error| {
            error.is::<Diagnostic>() || matches!(error.downcast_ref(), Some(Failure::Refused(_)))
        },
    )
}
