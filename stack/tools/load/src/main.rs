//! An echo client and server for each path that the experiments compare.
//!
//! Every client follows a [`Workload`] and gives a [`run::Report`], both in JSON. They share the
//! code that paces, checks and times requests, so only the path differs. There are also an
//! open-loop HTTP client and a slow function to overload, and for lambdas a client and a native
//! baseline.
#![forbid(unsafe_code)]

mod functions;
mod lambda;
mod native;
mod open_loop;
mod run;
mod slow;
mod tcp;
mod workload;

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use offpath_os::program;

use crate::workload::Workload;

/// Closed-loop echo load, open-loop HTTP load, and load for lambdas.
///
/// A WORKLOAD is JSON, such as {"size": 64, "warm_up": 0.1, "steps": [[1.0, 8], [0.5, 64]]}: the
/// payload's bytes, then seconds and requests in flight for each step.
#[derive(Parser)]
enum Command {
    /// As an Offpath function, answers each request with its payload.
    Server,
    /// As an Offpath function, calls SERVER. POST a workload to its route, then GET the report.
    Client { server: String },
    /// Echoes on a fabric, with no engine.
    NativeServer(native::Options),
    /// Loads a native server and prints the report.
    NativeClient {
        #[command(flatten)]
        options: native::Options,
        workload: Workload,
    },
    /// Echoes over TCP, on one thread.
    TcpServer { address: SocketAddr },
    /// Loads a TCP server, on a connection for each request in flight, and prints the report.
    TcpClient { address: SocketAddr, workload: Workload },
    /// As an Offpath function, answers HTTP requests at a limited rate.
    SlowServer(slow::Options),
    /// Sends HTTP requests on a schedule, however they are answered, and prints a report.
    OpenLoop(open_loop::Options),
    /// Calls lambdas, or an HTTP service, checks every reply, and prints a report.
    LambdaClient(lambda::Options),
    /// Serves λ-NIC's three workloads natively, over HTTP on one thread.
    LambdaBaseline(lambda::native::Options),
}

fn print(report: &impl serde::Serialize) -> Result<()> {
    println!("report: {}", serde_json::to_string(report)?);
    Ok(())
}

fn execute(command: Command) -> Result<()> {
    let report = match command {
        Command::Server => return functions::server(),
        Command::Client { server } => return functions::client(&server),
        Command::NativeServer(options) => return native::server(&options),
        Command::TcpServer { address } => return tcp::server(address),
        Command::SlowServer(options) => return slow::server(&options),
        Command::OpenLoop(options) => return print(&open_loop::client(&options)?),
        Command::LambdaClient(options) => return print(&lambda::client(&options)?),
        Command::LambdaBaseline(options) => return lambda::native::server(&options),
        Command::NativeClient { options, workload } => native::client(&options, workload)?,
        Command::TcpClient { address, workload } => tcp::client(address, workload)?,
    };
    print(&report)
}

fn main() -> ExitCode {
    program::main(|| execute(Command::parse()))
}
