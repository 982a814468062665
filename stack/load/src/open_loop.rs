//! HTTP requests at a fixed rate, whatever becomes of the earlier ones.
//!
//! A request that finds no idle connection opens another, so a slow server cannot slow its own
//! load. Latency counts from when a request was due, and not from when it left.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use hdrhistogram::Histogram;
use offpath_os::clock::{self, Nanos, SECOND};
use offpath_os::poll::{Event, Events, Poller};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;

use crate::order::Seconds;
use crate::tcp::{READ_SIZE, Stream};

/// How long to wait for the last responses.
const PATIENCE: Nanos = 10 * SECOND;
/// Well within the ports that one address has.
const MAX_CONNECTIONS: usize = 16_000;
/// Requests sent between two looks at the responses. A client that has fallen behind would otherwise
/// see no connection become idle, open one for each request, and fall further behind.
const BATCH: u64 = 64;

#[derive(Args)]
pub struct Options {
    address: SocketAddr,
    #[arg(long, default_value = "/", value_parser = path)]
    path: String,
    /// Requests a second.
    #[arg(long, value_parser = value_parser!(u32).range(1..=10_000_000))]
    rate: u32,
    #[arg(long)]
    seconds: Seconds,
    /// How long to run before anything counts.
    #[arg(long, default_value = "0")]
    warm_up: Seconds,
}

fn path(text: &str) -> Result<String, &'static str> {
    let is_path = text.starts_with('/') && text.chars().all(|it| it.is_ascii_graphic());
    is_path.then(|| text.into()).ok_or("a path starts with `/` and is percent-encoded")
}

/// Of the time after the warm-up.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    seconds: f64,
    /// Requests that left in that time.
    offered: u64,
    /// Responses that came in that time, by status.
    statuses: BTreeMap<u16, u64>,
    /// Of those with status 200.
    p99_ms: f64,
    /// Requests of the whole run that got no response, or no connection.
    lost: u64,
    connections: usize,
}

struct Connection {
    stream: Stream,
    /// When its open request was due.
    due: Option<Nanos>,
    response: Vec<u8>,
}

/// The status of a response, once it is whole.
fn status_of(response: &[u8]) -> io::Result<Option<u16>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(len) = head.parse(response).map_err(io::Error::other)? else {
        return Ok(None);
    };
    let length = head.headers.iter().find(|it| it.name.eq_ignore_ascii_case("content-length"));
    let length = length.and_then(|it| str::from_utf8(it.value).ok()?.parse::<usize>().ok());
    let length = length.ok_or_else(|| io::Error::other("a response has no Content-Length"))?;
    Ok(head.code.filter(|_| response.len() - len >= length))
}

struct Client {
    address: SocketAddr,
    request: Vec<u8>,
    poller: Poller,
    /// `None` once broken.
    connections: Vec<Option<Connection>>,
    idle: Vec<usize>,
    open: u64,
    scratch: Vec<u8>,
}

impl Client {
    fn connect(&mut self) -> io::Result<usize> {
        let index = self.connections.len();
        if index >= MAX_CONNECTIONS {
            return Err(io::Error::other("too many connections"));
        }
        let stream = Stream::new(TcpStream::connect(self.address)?, &self.poller, index)?;
        self.connections.push(Some(Connection { stream, due: None, response: Vec::new() }));
        Ok(index)
    }

    fn send(&mut self, due: Nanos) -> io::Result<()> {
        let mut idle = std::iter::from_fn(|| self.idle.pop());
        let index = idle.find(|index| self.connections[*index].is_some());
        let index = index.map_or_else(|| self.connect(), Ok)?;
        let connection = self.connections[index].as_mut().expect("it is not broken");
        connection.stream.send(&self.request)?;
        connection.due = Some(due);
        self.open += 1;
        Ok(())
    }

    /// Returns when a request that has now ended was due, and its status if it has one.
    fn receive(&mut self, event: Event) -> Option<(Nanos, Option<u16>)> {
        let index = event.token.index as usize;
        let Connection { stream, due, response } = self.connections[index].as_mut()?;
        let served =
            stream.serve(event, &mut self.scratch, |_, it| io::Write::write_all(response, it));
        let status = status_of(response);
        let is_broken = served.is_err() || status.is_err();
        let status = status.unwrap_or(None);
        let due = due.take_if(|_| is_broken || status.is_some());
        self.open -= u64::from(due.is_some());
        if is_broken {
            self.connections[index] = None;
        } else if due.is_some() {
            response.clear();
            self.idle.push(index);
        }
        Some((due?, status))
    }
}

pub fn client(options: &Options) -> Result<Report> {
    let Options { address, ref path, rate, seconds, warm_up } = *options;
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let mut client = Client {
        address,
        request: format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").into(),
        poller: Poller::new()?,
        connections: Vec::new(),
        idle: Vec::new(),
        open: 0,
        scratch: vec![0; READ_SIZE],
    };
    let first = client.connect().with_context(|| format!("cannot connect to {address}"))?;
    client.idle.push(first);

    let (began, mut events) = (clock::now(), Events::default());
    let counted = began + warm_up.0..began + warm_up.0 + seconds.0;
    let due = |nth: u64| began + (u128::from(nth) * u128::from(SECOND) / u128::from(rate)) as u64;
    let mut report = Report { seconds: seconds.0 as f64 / SECOND as f64, ..Report::default() };
    let (mut next, mut latencies) = (0, Histogram::<u64>::new(3)?);
    let mut now = began;
    while now < counted.end || (client.open > 0 && now < counted.end + PATIENCE) {
        let batch_end = next + BATCH;
        while next < batch_end && due(next) <= now && now < counted.end {
            match client.send(due(next)) {
                Ok(()) => report.offered += u64::from(counted.contains(&now)),
                Err(_) => report.lost += 1,
            }
            next += 1;
        }
        let wake_at = if now < counted.end { due(next) } else { counted.end + PATIENCE };
        client.poller.wait(&mut events, clock::until(wake_at, clock::now()))?;
        now = clock::now();
        while let Some(event) = events.pop() {
            match client.receive(event) {
                Some((_, None)) => report.lost += 1,
                Some((due, Some(status))) if counted.contains(&now) => {
                    *report.statuses.entry(status).or_default() += 1;
                    if status == 200 {
                        latencies.record(now - due)?;
                    }
                }
                _ => {}
            }
        }
    }
    report.lost += client.open;
    report.connections = client.connections.len();
    report.p99_ms = latencies.value_at_quantile(0.99) as f64 / 1e6;
    Ok(report)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_response_ends_with_its_body() {
        let response = b"HTTP/1.1 503 Busy\r\ncontent-length: 2\r\n\r\nno";
        assert_eq!(status_of(response).unwrap(), Some(503));
        assert!((0..response.len()).all(|len| status_of(&response[..len]).unwrap().is_none()));
        assert!(status_of(b"HTTP/1.1 200 OK\r\n\r\n").is_err());
    }

    #[test]
    fn a_server_that_does_not_answer_is_still_sent_requests() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        // It hangs up only once ten requests wait at the same time.
        std::thread::spawn(move || drop(Vec::from_iter(listener.incoming().take(10))));
        let (seconds, warm_up) = (Seconds(SECOND), Seconds(0));
        let report =
            client(&Options { address, path: "/".into(), rate: 100, seconds, warm_up }).unwrap();
        assert!(report.offered >= 10 && report.lost >= report.offered, "{report:?}");
        assert!(report.statuses.is_empty());
    }
}
