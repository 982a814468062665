//! Load for lambdas, and for the HTTP services that they are compared with. Every reply is checked.

mod http;
mod link;
pub mod native;
mod rpc;
mod script;

use std::net::SocketAddrV4;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use offpath_lambda_rpc::Rates;
use offpath_os::clock::{self, NEVER};

use self::link::Link;
use self::script::{Report, Script};
use crate::run::Run;
use crate::workload::{Seconds, Workload};

#[derive(clap::Args)]
pub struct Options {
    /// Where the runtime or the service listens.
    address: SocketAddrV4,
    /// A JSON list of calls to make in turn. Each has a `lambda` id, an HTTP `path`, and the
    /// `request` and the right `reply` in hexadecimal.
    calls: PathBuf,
    /// udp, http, memif:SOCKET, af_packet:INTERFACE or mlx5:DEVICE.
    #[arg(long, default_value = "udp")]
    port: String,
    /// This end's address on a DPDK port.
    #[arg(long, default_value = "192.0.2.2:49152")]
    from: SocketAddrV4,
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    in_flight: u16,
    /// The UDP ports to call from. A runtime gives each to one of its cores.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    #[arg(conflicts_with_all = ["flood", "loss", "duplicate", "reorder"])]
    flows: u16,
    #[arg(long, default_value = "1")]
    seconds: Seconds,
    /// Seconds before those, which do not count.
    #[arg(long, default_value = "0")]
    warm_up: Seconds,
    /// Make this many calls, however long they take.
    #[arg(long, conflicts_with_all = ["seconds", "warm_up"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Send each request once, as one packet. It is faster, and suits only idempotent lambdas.
    #[arg(long, conflicts_with_all = ["loss", "duplicate", "reorder"])]
    flood: bool,
    /// Expect each request itself back, as from testpmd.
    #[arg(long, requires = "flood")]
    reflected: bool,
    /// The share of packets to lose, each way.
    #[arg(long, default_value = "0", value_parser = share)]
    loss: f64,
    /// The share to deliver twice.
    #[arg(long, default_value = "0", value_parser = share)]
    duplicate: f64,
    /// The share to hold while later ones pass.
    #[arg(long, default_value = "0", value_parser = share)]
    reorder: f64,
    /// Of those faults.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it| (0.0..1.0).contains(it)).ok_or("a share is from 0 to below 1")
}

pub fn client(options: &Options) -> Result<Report> {
    let Options { address, loss, duplicate, reorder, .. } = *options;
    ensure!(options.seconds.0 > 0, "--seconds must be more than 0");
    let (calls, in_flight) = (script::read(&options.calls)?, options.in_flight.into());
    let length = if options.count.is_some() { Seconds(NEVER) } else { options.seconds };
    let workload = Workload {
        size: 0,
        warm_up: options.warm_up,
        steps: vec![(length, in_flight)],
        start: None,
    };
    let begin = || Script::new(&calls, Run::new(&workload, clock::now()), options.count);
    let rates = Some(Rates { loss, duplicate, reorder }).filter(|it| *it != Rates::default());
    if options.port.eq_ignore_ascii_case("http") {
        ensure!(rates.is_none() && !options.flood, "floods and faults are for packets, not HTTP");
        return http::Client::connect(address, &calls, in_flight)?.run(begin());
    }
    let mut link = if options.port.eq_ignore_ascii_case("udp") {
        Link::socket(address, options.flows.into())?
    } else {
        Link::port(offpath_dpdk::connect(&options.port, options.from)?, address, options.reflected)?
    };
    if options.flood {
        rpc::flood(&mut link, begin(), in_flight, options.reflected)
    } else {
        rpc::call(
            &mut link,
            begin(),
            options.flows.into(),
            rates.map(|rates| (options.seed, rates)),
        )
    }
}
