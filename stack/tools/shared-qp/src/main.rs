//! The KRCore-style baseline: shared queue pairs behind a system call.
//!
//! KRCore is a module for one kernel, which keeps connected queue pairs for all processes. Here a
//! `broker` process keeps them. As in KRCore, a client calls no verb, its payloads are not copied,
//! and each post and each poll is a system call. Unlike there, a request also passes to another
//! thread. `load` drives it and direct queue pairs alike.
#![forbid(unsafe_code)]

mod broker;
mod client;
mod link;
mod load;
mod protocol;
mod worker;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use offpath_os::program;
use offpath_qp_pool::{Store, store_key};

const PEER_BYTES: usize = 4 << 20;

/// The KRCore-style baseline: shared queue pairs behind a system call.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Keep queue pairs to a peer for the processes that connect to a socket.
    Serve(broker::Options),
    /// Measure direct and shared queue pairs, and print a line of JSON for each point.
    Load(load::Options),
    /// Be a peer: memory to read and write, and an echo for sends.
    Peer {
        /// By default, any that is free.
        #[arg(long, default_value_t = 0)]
        port: u16,
    },
}

fn be_peer(port: u16) -> Result<()> {
    let store = Store::open(None, port, PEER_BYTES, store_key()?)?;
    println!("listening on {}", store.address());
    loop {
        std::thread::park();
    }
}

fn main() -> ExitCode {
    program::main(|| match Command::parse() {
        Command::Serve(options) => broker::serve(&options),
        Command::Load(options) => load::run(&options),
        Command::Peer { port } => be_peer(port),
    })
}
