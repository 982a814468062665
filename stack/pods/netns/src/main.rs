//! hetero-netns: makes a network namespace on a host and one on its DPU act as one.
//!
//! ```text
//! join, CNI ─▶ admin socket ─▶ daemon ─▶ pairs ◀── link ──▶ the other daemon
//!                                          └▶ half: its ports, routes and rules
//! ```
#![forbid(unsafe_code)]

mod accept_loop;
mod admin_socket;
mod binds;
mod cni;
mod daemon;
mod half;
mod link;
mod namespace;
mod netlink;
mod pairs;
mod ports;
mod record;
mod routes;
mod rules;
mod status;
mod values;
mod wiring;

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use offpath_os::program::{self, BadInput};

use crate::admin_socket::{Join, Request};
use crate::status::{State, Status};
use crate::values::{Intercept, Pair};

const POLL: Duration = Duration::from_millis(10);

/// Makes a network namespace on a host and one on its DPU act as one. With CNI_COMMAND set and no
/// arguments, it is a chained CNI plugin.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Where the daemon keeps its socket and its records
    #[arg(long, global = true, value_name = "DIR", env = "OFFPATH_NETNS_DIR")]
    #[arg(default_value = admin_socket::DEFAULT_FOLDER)]
    state_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run this side's daemon
    Daemon(daemon::Options),
    /// Make a namespace this side's half of a pair
    Join {
        pair: Pair,
        /// Such as /run/netns/NAME or /proc/PID/ns/net
        netns: PathBuf,
        /// The pod's address; by default the host half's first
        #[arg(long, value_name = "IP")]
        address: Option<Ipv4Addr>,
        /// Send TCP through a proxy on the DPU
        #[arg(long, value_name = "inbound=PORT,outbound=PORT,uid=UID")]
        intercept: Option<Intercept>,
    },
    /// Give this side's half of a pair back, as it was
    Leave { pair: Pair },
    /// List the pairs; given one, succeed only if it is joined
    Status {
        pair: Option<Pair>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Keep asking for this long
        #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
        wait: Duration,
    },
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|it| (0.0..=86400.0).contains(it));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0 to 86400")
}

fn check_joined(status: &Status, pair: Option<&Pair>) -> Result<()> {
    match (pair, status.pairs.first()) {
        (Some(pair), None) => bail!("no half of {pair} is here; add one with `join`"),
        (Some(pair), Some(it)) if it.state != State::Joined => {
            let link = if status.linked { "" } else { ", and the daemons are not linked" };
            bail!("{pair} is {}{link}", it.state.name())
        }
        _ => Ok(()),
    }
}

fn status(folder: &Path, pair: Option<&Pair>, is_json: bool, wait: Duration) -> Result<()> {
    let give_up = Instant::now() + wait;
    let status = loop {
        let mut status = admin_socket::ask(folder, &Request::Status);
        if let (Ok(status), Some(pair)) = (&mut status, pair) {
            status.pairs.retain(|it| it.pair == *pair);
        }
        let is_good = status.as_ref().is_ok_and(|it| check_joined(it, pair).is_ok());
        if is_good || Instant::now() >= give_up {
            break status?;
        }
        thread::sleep(POLL);
    };
    let text =
        if is_json { serde_json::to_string_pretty(&status)? + "\n" } else { status.to_string() };
    io::stdout().write_all(text.as_bytes())?;
    check_joined(&status, pair)
}

fn run(Arguments { state_dir, command }: Arguments) -> Result<()> {
    match command {
        Command::Daemon(options) => daemon::run(options, &state_dir),
        Command::Join { pair, netns, address, intercept } => {
            let netns = std::path::absolute(netns)?;
            let (side, realm, container) = (None, None, None);
            let join = Join { pair, netns, address, intercept, side, realm, container };
            admin_socket::ask(&state_dir, &Request::Join(join)).map(drop)
        }
        Command::Leave { pair } => admin_socket::ask(&state_dir, &Request::Leave(pair)).map(drop),
        Command::Status { pair, json, wait } => status(&state_dir, pair.as_ref(), json, wait),
    }
}

fn main() -> ExitCode {
    if let (Ok(command), 1) = (env::var("CNI_COMMAND"), env::args_os().len()) {
        return cni::run(&command);
    }
    program::main(|| run(Arguments::parse()))
}
