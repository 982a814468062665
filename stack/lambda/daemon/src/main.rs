//! The lambda runtime as a program. It alone links wasmtime, so it is not part of `offpathd`.
#![forbid(unsafe_code)]

mod call;
mod cores;
mod load;
mod ports;
mod relay;
mod serve;
mod serving;
mod supervised;

use std::io::{self, Write};
use std::net::{SocketAddr, SocketAddrV4, ToSocketAddrs};
use std::process::ExitCode;

use clap::Parser;
use offpath_lambda_abi::LoadError;
use offpath_manifest::{Diagnostic, Problem};
use offpath_os::program::{self, BadInput};

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve the lambdas of a manifest until SIGINT or SIGTERM; SIGHUP swaps in what has changed
    Serve(serve::Options),
    /// Call a lambda over UDP, and print its reply
    Call(call::Options),
    /// Pass datagrams to a server and back, losing, repeating and reordering some
    Relay(relay::Options),
    #[command(hide = true)]
    Supervised,
}

fn is_bad_input(error: &anyhow::Error) -> bool {
    error.is::<Diagnostic>()
        || error.is::<Problem>()
        || error.downcast_ref().is_some_and(offpath_lambda_compiler::Error::is_input)
        || error.downcast_ref().is_some_and(|it| !matches!(it, LoadError::Start(_)))
}

fn address(text: &str) -> Result<SocketAddrV4, String> {
    let found = text.to_socket_addrs().into_iter().flatten().find_map(|address| match address {
        SocketAddr::V4(address) => Some(address),
        SocketAddr::V6(_) => None,
    });
    found.ok_or_else(|| "give an IPv4 host and a port, such as 127.0.0.1:4780".into())
}

/// One line for whoever started this process. It serves on if nobody reads any more.
fn announce(event: &serde_json::Value) {
    let _ = writeln!(io::stdout(), "{event}");
}

fn main() -> ExitCode {
    let run = || match Command::parse() {
        Command::Serve(options) => serve::run(options),
        Command::Call(options) => call::run(options),
        Command::Relay(options) => relay::run(&options),
        Command::Supervised => supervised::run(),
    };
    program::main_with(run, is_bad_input)
}
