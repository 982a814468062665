//! HeteroK8s: splits pods across a host and its DPU, and schedules by image and template.
//! `docs/kubernetes.md` is the manual.
#![forbid(unsafe_code)]

mod api;
mod controller;
mod credential;
mod downward;
mod extender;
mod image;
mod istio;
mod json;
mod names;
mod node;
mod order;
mod pod;
mod reconcile;
mod registry;
mod resources;
mod server;
mod split;
mod webhook;

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use clap::Parser;
use offpath_os::program;
use signal_hook::consts::{SIGINT, SIGTERM};

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Take the containers that a pod names for the DPU out of it, as it is created
    Webhook(webhook::Options),
    /// Run those containers in a second pod, and keep the two together
    Controller,
    /// Score nodes for kube-scheduler by their images and templates
    Extender {
        #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
        address: IpAddr,
        #[arg(long, default_value_t = 7410)]
        port: u16,
    },
    /// As an init container: end once FILE lists CONTAINER
    Await { file: PathBuf, container: String },
    /// Do nothing, as the one ordinary container beside sidecars
    Idle,
    /// In place of a function: leave its agent's address and its token in FOLDER
    LendCredential { folder: PathBuf },
    /// In a function's pod: become COMMAND, with what `lend-credential` has left in FOLDER
    TakeCredential {
        folder: PathBuf,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

/// The same as the gateway's.
fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated)]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn serve(service: impl AsyncFnOnce(kube::Client) -> Result<()>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async { service(api::connect()?).await })
}

fn run(command: Command) -> Result<()> {
    // A container's first process ignores a signal that it does not catch. Nothing needs saving.
    let status = matches!(command, Command::Await { .. }).into();
    for signal in [SIGINT, SIGTERM] {
        let always = Arc::new(AtomicBool::new(true));
        signal_hook::flag::register_conditional_shutdown(signal, status, always)?;
    }
    match command {
        Command::Webhook(options) => serve(async |api| webhook::run(api, options).await),
        Command::Controller => serve(controller::run),
        Command::Extender { address, port } => {
            serve(async |api| extender::run(api, SocketAddr::new(address, port)).await)
        }
        Command::Await { file, container } => order::await_passing(&file, &container),
        Command::Idle => loop {
            std::thread::park();
        },
        Command::LendCredential { folder } => credential::lend(&folder),
        Command::TakeCredential { folder, command } => credential::take(&folder, &command),
    }
}

fn main() -> ExitCode {
    program::main(|| run(Command::parse()))
}
