//! A function of known capacity, to overload.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use offpath_function::{Function, Request, http};
use offpath_os::clock::{self, MILLISECOND, Nanos, SECOND};

/// A sleep that ends late is made up for, but idle time beyond this is not saved up.
const SLACK: Nanos = 20 * MILLISECOND;

#[derive(Args)]
pub struct Options {
    /// The requests that it can serve in a second, one at a time.
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    rate: u32,
    /// Spend each request's time computing, so that it takes a whole core to reach the rate.
    /// Otherwise it waits, as for a database.
    #[arg(long)]
    compute: bool,
}

pub fn server(options: &Options) -> Result<()> {
    let (function, cost) = (Function::attach()?, SECOND / Nanos::from(options.rate));
    let mut free_at = 0;
    loop {
        let began = clock::thread_cpu();
        let (Request { mut payload, .. }, responder) = function.recv()?;
        if options.compute {
            while clock::thread_cpu() - began < cost {}
        } else {
            let now = clock::now();
            free_at = now.saturating_sub(SLACK).max(free_at) + cost;
            thread::sleep(Duration::from_nanos(free_at.saturating_sub(now)));
        }
        payload.clear();
        responder.reply(payload.append(b"ok").and_then(|()| http::respond(payload, 200, &[])));
    }
}
