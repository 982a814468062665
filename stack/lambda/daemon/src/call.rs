//! `call`: one request from the command line.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use offpath_lambda_abi::MAX_MESSAGE;
use offpath_lambda_rpc::{Client, Failure};
use offpath_manifest::Match;

use crate::{BadInput, address};

#[derive(clap::Args)]
pub struct Options {
    /// Where the runtime listens
    #[arg(value_name = "HOST:PORT", value_parser = address)]
    address: SocketAddrV4,
    /// Its ID, or its name if the manifest gives it no `match.id`
    lambda: String,
    /// The request
    payload: Option<OsString>,
    /// Read the request from this file, or with - from standard input
    #[arg(long, conflicts_with = "payload")]
    file: Option<PathBuf>,
    /// How long to go on trying
    #[arg(long, default_value = "5s", value_parser = timeout)]
    timeout: Duration,
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = humantime::parse_duration(&text.to_lowercase()).ok().filter(|it| !it.is_zero());
    timeout.ok_or("give a time above zero, such as 500ms or 5s")
}

/// Stops one byte past the limit.
fn read(file: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if file == "-" { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(MAX_MESSAGE as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn run(Options { address, lambda, payload, file, timeout }: Options) -> Result<()> {
    let request = match file {
        Some(file) => read(&file).map_err(|it| BadInput(format!("{}: {it}", file.display())))?,
        None => payload.unwrap_or_default().into_vec(),
    };
    let too_large = || BadInput(format!("a request has at most {} MiB", MAX_MESSAGE >> 20));
    ensure!(request.len() <= MAX_MESSAGE, too_large());
    let id = lambda.parse().unwrap_or_else(|_| Match::id_of(&lambda));

    let mut client =
        Client::connect(address.into()).with_context(|| format!("cannot reach {address}"))?;
    let reply = client.call(id, &request, timeout).map_err(|failure| {
        let hint = match (failure, client.trouble()) {
            (Failure::Deadline, Some(trouble)) => format!("; is a runtime there? ({trouble})"),
            (Failure::UnknownLambda, _) => "; `serve` prints each lambda's as it starts".into(),
            _ => String::new(),
        };
        anyhow!("lambda {lambda} at {address}: {failure}{hint}")
    })?;
    match io::stdout().write_all(&reply).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the reply"),
    }
}
