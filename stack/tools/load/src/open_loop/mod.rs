//! HTTP requests on a schedule, whatever becomes of the earlier ones.
//!
//! A request that finds no idle connection opens another, so a slow server cannot slow its own
//! load. Latency counts from when a request was due, and not from when it left.

mod client;
mod request;
mod response;
mod schedule;
mod tally;
mod trace;

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use offpath_os::clock;

use self::client::Client;
use self::schedule::Schedule;
use self::tally::{Report, Tally};
use crate::workload::Seconds;

/// Requests sent between two looks at the responses. A client that has fallen behind would
/// otherwise see no connection become idle, open one for each request, and fall further behind.
const BATCH: usize = 64;
/// Of a trace or a body. Both are held in memory, so that no read of a disk delays a request.
const LARGEST_FILE_MIB: u64 = 64;

#[derive(clap::Args)]
pub struct Options {
    /// The server's IP:PORT.
    address: SocketAddr,
    #[command(flatten)]
    schedule: schedule::Options,
    #[command(flatten)]
    request: request::Options,
    /// After the last request was due, give up once nothing has been answered for this many
    /// seconds.
    #[arg(long, default_value = "10")]
    patience: Seconds,
}

fn read_file(file: &Path) -> Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), LARGEST_FILE_MIB << 20);
    File::open(file)?.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is larger than the limit of {LARGEST_FILE_MIB} MiB");
    Ok(bytes)
}

pub fn client(options: &Options) -> Result<Report> {
    let Options { address, patience: Seconds(patience), .. } = *options;
    let Schedule { window, arrivals } = options.schedule.plan()?;
    let mut client = Client::connect(address, options.request.encode(address)?)
        .with_context(|| format!("cannot connect to {address}"))?;

    let began = clock::now();
    let end = began + window.end;
    let mut tally = Tally::new(began + window.start..end);
    let mut arrivals = arrivals.map(|offset| began + offset).peekable();
    let mut give_up = end + patience;
    loop {
        for _ in 0..BATCH {
            let now = clock::now();
            let can_send = client.has_room() && now <= end + patience;
            let Some(due) = arrivals.next_if(|due| can_send && *due <= now) else { break };
            tally.sent(due, now);
            if let Err(error) = client.send(due) {
                tally.lost(due, error);
            }
        }
        let now = clock::now();
        let next = arrivals.peek().copied().filter(|_| now <= end + patience);
        if client.is_idle() && next.is_none() || now > give_up {
            break;
        }
        let wake_at = next.filter(|_| client.has_room()).unwrap_or(give_up);
        client.wait(wake_at, |due, outcome| match outcome {
            Ok(status) => {
                let now = clock::now();
                tally.answered(due, now, status);
                give_up = give_up.max(now + patience);
            }
            Err(error) => tally.lost(due, error),
        })?;
    }

    let now = clock::now();
    client.open().for_each(|due| tally.lost(due, "no response came in time; see --patience"));
    for due in arrivals {
        tally.sent(due, now);
        tally.lost(due, "the generator fell too far behind to send a request; lower the rate");
    }
    Ok(tally.report(give_up, client.connections_made))
}
