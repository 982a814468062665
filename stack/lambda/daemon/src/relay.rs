//! `relay`: a bad network between callers and a runtime, or a runtime and a service.

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use offpath_lambda_rpc::{Rates, Relay, socket};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::{BadInput, address, announce};

#[derive(clap::Args)]
pub struct Options {
    /// The server
    #[arg(value_name = "HOST:PORT", value_parser = address)]
    to: SocketAddrV4,
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0", value_parser = address)]
    listen: SocketAddrV4,
    /// The share of datagrams to lose, each way
    #[arg(long, default_value = "0", value_parser = share)]
    loss: f64,
    /// The share to deliver twice
    #[arg(long, default_value = "0", value_parser = share)]
    duplicate: f64,
    /// The share to hold for up to 2 ms, while later ones pass
    #[arg(long, default_value = "0", value_parser = share)]
    reorder: f64,
    /// Of those faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it| (0.0..=1.0).contains(it)).ok_or("a share is from 0 to 1")
}

pub fn run(&Options { to, listen, loss, duplicate, reorder, seed }: &Options) -> Result<()> {
    let circle = || BadInput(format!("{to} is the relay itself; give another --listen"));
    ensure!(!socket::reaches(to, listen), circle());
    let is_stopped = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_stopped.clone())?;
    }
    let mut relay = Relay::new(listen, to.into(), seed, Rates { loss, duplicate, reorder })
        .with_context(|| format!("cannot listen on UDP {listen}"))?;
    announce(&json!({ "event": "ready", "listen": relay.address()? }));
    while !is_stopped.load(Ordering::Relaxed) {
        relay.turn(Duration::from_secs(1))?;
    }
    Ok(())
}
