//! hetero-socket's broker, and the commands around it. `docs/socket.md` describes them.
//!
//! The broker does what HeteroPod's kernel patch does: it pairs the two ends of a connection, gives
//! them their memory, takes it back when they are gone, and carries wake-ups between host and DPU.
//! It also returns to the kernel a connection whose reader has stalled.
#![forbid(unsafe_code)]

mod admission;
mod broker;
mod exec;
mod local_ends;
mod mirror;
mod options;
mod partner;
mod rdma;
mod slot_table;
mod socket_watch;
mod stalls;
mod status;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use offpath_os::program::{self, BadInput};
use offpath_socket_memory::protocol::BROKER_VARIABLE;

/// Moves the TCP streams of unmodified programs into shared memory.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run a program with hetero-socket.
    Exec {
        /// By default, one for this user and network namespace is started when needed.
        #[arg(long, env = BROKER_VARIABLE, value_name = "ADDRESS", value_parser = options::address)]
        broker: Option<String>,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Serve one pod until SIGINT or SIGTERM.
    Broker(options::Options),
    /// Print a broker's counts as JSON.
    Status {
        #[arg(long, env = BROKER_VARIABLE, value_name = "ADDRESS", value_parser = options::address)]
        broker: Option<String>,
    },
    /// Start a transient broker and exit, so that it is no child of the program's.
    #[command(hide = true)]
    Launch { address: String },
}

fn main() -> ExitCode {
    program::main(|| match Command::parse() {
        Command::Exec { broker, command } => exec::run(broker, &command),
        Command::Broker(options) => broker::serve(&options),
        Command::Status { broker } => status::print(&broker.unwrap_or_else(exec::default_address)),
        Command::Launch { address } => exec::launch(&address),
    })
}
