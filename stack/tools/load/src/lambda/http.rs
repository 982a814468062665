//! The same calls as POSTs, on a kept connection for each request in flight.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddrV4, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use offpath_os::clock;
use offpath_os::poll::{Events, Poller};

use super::script::{Call, Open, Report, Script};
use crate::run::TIME_LIMIT;
use crate::tcp::{READ_SIZE, Stream};

pub const MAX_HEADERS: usize = 32;
const RETRY: Duration = Duration::from_micros(500);

pub struct Client {
    poller: Poller,
    streams: Vec<Stream>,
    /// For each call, all of its message.
    requests: Vec<Vec<u8>>,
}

pub fn content_length(headers: &[httparse::Header]) -> Option<usize> {
    let header = headers.iter().find(|it| it.name.eq_ignore_ascii_case("content-length"))?;
    str::from_utf8(header.value).ok()?.parse().ok()
}

/// The status and the body, once all has come.
fn response(bytes: &[u8]) -> Result<Option<(u16, &[u8])>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(start) = head.parse(bytes)? else { return Ok(None) };
    let length = content_length(head.headers).context("a response has no Content-Length")?;
    Ok(head.code.zip(bytes[start..].get(..length)))
}

/// The server may still be starting.
fn dial(address: SocketAddrV4) -> std::io::Result<TcpStream> {
    let began = Instant::now();
    loop {
        match TcpStream::connect(address) {
            Err(error)
                if error.kind() == ErrorKind::ConnectionRefused && began.elapsed() < TIME_LIMIT =>
            {
                std::thread::sleep(RETRY);
            }
            outcome => return outcome,
        }
    }
}

impl Client {
    pub fn connect(address: SocketAddrV4, calls: &[Call], in_flight: usize) -> Result<Self> {
        let encode = |Call { path, request, .. }: &Call| {
            let is_sound = path.starts_with('/') && path.bytes().all(|it| it.is_ascii_graphic());
            ensure!(is_sound, "over HTTP each call needs a `path` such as /web, not {path:?}");
            let length = request.len();
            let head = format!(
                "POST {path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {length}\r\n\r\n"
            );
            Ok([head.as_bytes(), request].concat())
        };
        let (requests, poller) = (calls.iter().map(encode).collect::<Result<_>>()?, Poller::new()?);
        let streams = (0..in_flight)
            .map(|index| Stream::new(dial(address)?, &poller, index))
            .collect::<Result<_, _>>()
            .with_context(|| format!("cannot connect to {address}"))?;
        Ok(Self { poller, streams, requests })
    }

    pub fn run(mut self, mut script: Script) -> Result<Report> {
        let mut calls: Vec<(Option<Open>, Vec<u8>)> = vec![(None, Vec::new()); self.streams.len()];
        let mut idle = Vec::from_iter(0..calls.len());
        let (mut events, mut scratch) = (Events::default(), vec![0; READ_SIZE]);
        while !script.is_over() {
            while let Some(open) = script.issue() {
                let index = idle.pop().expect("one for each request in flight");
                calls[index].0 = Some(open);
                self.streams[index].send(&self.requests[open.index])?;
            }
            let Some(event) = events.pop() else {
                let mut open = calls.iter().filter_map(|(open, _)| open.as_ref());
                open.try_for_each(|it| script.run.check_time_limit(&it.ticket))?;
                self.poller.wait(&mut events, Some(script.run.time_to_next_change()))?;
                script.run.advance(clock::now());
                continue;
            };
            let index = event.token.index as usize;
            let (open, input) = &mut calls[index];
            self.streams[index]
                .serve(event, &mut scratch, |_, bytes| input.write_all(bytes))
                .context("a connection broke")?;
            let Some((status, body)) = response(input)? else { continue };
            let open = open.take().context("a response came to no request")?;
            script.run.advance(clock::now());
            match status {
                200 => script.settle(open, body, &open.call.reply)?,
                _ => script.run.fail(open.ticket, format_args!("the status is {status}")),
            }
            input.clear();
            idle.push(index);
        }
        Ok(script.report(0))
    }
}
