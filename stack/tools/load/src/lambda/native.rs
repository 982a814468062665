//! λ-NIC's three workloads as a tuned service on the host: native code, one thread, edge-triggered
//! epoll, and one pipelined connection to memcached that gets one write for each batch of events.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use offpath_lambda_rpc::MAX_MESSAGE;
use offpath_os::poll::{Event, Events, Interest, Poller};

use super::http::{MAX_HEADERS, content_length};
use crate::tcp::{LISTENER, READ_SIZE, Stream};

/// The index of its stream, which no client's reaches.
const MEMCACHED: usize = u32::MAX as usize;
const LONGEST_HEAD: usize = 8 << 10;
const LONGEST_KEY: usize = 250;

#[derive(clap::Args)]
pub struct Options {
    address: SocketAddr,
    #[arg(long)]
    memcached: SocketAddr,
}

struct Client {
    stream: Stream,
    input: Vec<u8>,
    /// For memcached.
    is_waiting: bool,
}

#[derive(Default)]
struct Service {
    clients: Vec<Option<Client>>,
    /// Commands for memcached, and who waits for each answer. `None` has hung up.
    commands: Vec<u8>,
    waiting: VecDeque<Option<usize>>,
    output: Vec<u8>,
}

fn head(output: &mut Vec<u8>, status: &str, length: usize) -> io::Result<()> {
    output.clear();
    write!(output, "HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n")
}

fn respond(output: &mut Vec<u8>, status: &str, parts: &[&[u8]]) -> io::Result<()> {
    head(output, status, parts.iter().map(|part| part.len()).sum())?;
    parts.iter().try_for_each(|part| output.write_all(part))
}

/// Reading a pixel as one word lets the compiler use vector instructions.
fn shade(pixel: &[u8; 4]) -> u8 {
    let pixel = u32::from_le_bytes(*pixel);
    ((77 * (pixel & 0xff) + 150 * (pixel >> 8 & 0xff) + 29 * (pixel >> 16 & 0xff) + 128) >> 8) as u8
}

fn is_key(key: &[u8]) -> bool {
    (1..=LONGEST_KEY).contains(&key.len()) && key.iter().all(u8::is_ascii_graphic)
}

/// Writes a response to `output`, or else a command for memcached to `commands`.
fn handle(path: &str, body: &[u8], output: &mut Vec<u8>, commands: &mut Vec<u8>) -> io::Result<()> {
    output.clear();
    let pair =
        || body.iter().position(|byte| *byte == b' ').map(|at| (&body[..at], &body[at + 1..]));
    match (path, body) {
        (_, b"" | b"0" | b"1" | b"2") if let Some(tag) = path.strip_prefix("/web/") => {
            let page = if body.is_empty() { b"0" } else { body };
            let parts = [b"Hello from page ", page, b" of lambda ", tag.as_bytes(), b".\n"];
            respond(output, "200 OK", &parts)
        }
        ("/grey", _) if let (pixels, []) = body.as_chunks() => {
            head(output, "200 OK", pixels.len()).map(|()| output.extend(pixels.iter().map(shade)))
        }
        ("/kv_get", key) if is_key(key) => {
            [b"get ", key, b"\r\n"].iter().try_for_each(|part| commands.write_all(part))
        }
        ("/kv_set", _) if let Some((key, value)) = pair().filter(|(key, _)| is_key(key)) => {
            [b"set ", key].iter().try_for_each(|part| commands.write_all(part))?;
            write!(commands, " 0 0 {}\r\n", value.len())?;
            [value, b"\r\n"].iter().try_for_each(|part| commands.write_all(part))
        }
        _ => respond(output, "400 Bad Request", &[b"no workload takes this\n"]),
    }
}

/// memcached's first whole answer: its length, and the status and body that it stands for.
fn answer(input: &[u8]) -> Option<(usize, &'static str, &[u8])> {
    let line = &input[..=input.iter().position(|byte| *byte == b'\n')?];
    Some(match line {
        b"STORED\r\n" => (line.len(), "200 OK", b"stored\n"),
        b"END\r\n" => (line.len(), "404 Not Found", b"no such key\n"),
        _ if line.starts_with(b"VALUE ") => {
            let length: usize =
                str::from_utf8(line).ok()?.split_whitespace().nth(3)?.parse().ok()?;
            let whole = input.get(..line.len() + length + b"\r\nEND\r\n".len())?;
            (whole.len(), "200 OK", &whole[line.len()..][..length])
        }
        _ => (line.len(), "502 Bad Gateway", line),
    })
}

impl Service {
    /// Takes the client's whole requests, up to one that has to wait.
    fn advance(&mut self, index: usize) -> io::Result<()> {
        let Some(client) = &mut self.clients[index] else { return Ok(()) };
        while !client.is_waiting && !client.input.is_empty() {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut request = httparse::Request::new(&mut headers);
            let start = match request.parse(&client.input) {
                Ok(httparse::Status::Complete(start)) => start,
                Ok(_) if client.input.len() < LONGEST_HEAD => break,
                _ => return Err(ErrorKind::InvalidData.into()),
            };
            let length = content_length(request.headers).unwrap_or(0);
            if length > MAX_MESSAGE {
                return Err(ErrorKind::InvalidData.into());
            }
            let Some(body) = client.input[start..].get(..length) else { break };
            handle(request.path.unwrap_or(""), body, &mut self.output, &mut self.commands)?;
            client.input.drain(..start + length);
            if self.output.is_empty() {
                client.is_waiting = true;
                self.waiting.push_back(Some(index));
            } else {
                client.stream.send(&self.output)?;
            }
        }
        Ok(())
    }

    fn serve(&mut self, event: Event, scratch: &mut [u8]) {
        let index = event.token.index as usize;
        let Some(Client { stream, input, .. }) = &mut self.clients[index] else { return };
        let read = stream.serve(event, scratch, |_, bytes| input.write_all(bytes));
        if read.and_then(|()| self.advance(index)).is_err() {
            self.dismiss(index);
        }
    }

    fn dismiss(&mut self, index: usize) {
        self.clients[index] = None;
        self.waiting.iter_mut().for_each(|waiter| _ = waiter.take_if(|it| *it == index));
    }

    /// Passes memcached's answers on, and returns how many bytes they took.
    fn relay(&mut self, input: &[u8]) -> usize {
        let mut used = 0;
        while let Some((length, status, body)) = answer(&input[used..]) {
            used += length;
            let Some(index) = self.waiting.pop_front().flatten() else { continue };
            let client = self.clients[index].as_mut().expect("one that has left waits no more");
            client.is_waiting = false;
            let sent = respond(&mut self.output, status, &[body])
                .and_then(|()| client.stream.send(&self.output));
            if sent.and_then(|()| self.advance(index)).is_err() {
                self.dismiss(index);
            }
        }
        used
    }

    fn admit(&mut self, socket: TcpStream, poller: &Poller) {
        let vacant = self.clients.iter().position(Option::is_none).unwrap_or_else(|| {
            self.clients.push(None);
            self.clients.len() - 1
        });
        let client = |stream| Client { stream, input: Vec::new(), is_waiting: false };
        self.clients[vacant] = Stream::new(socket, poller, vacant).map(client).ok();
    }
}

pub fn server(Options { address, memcached }: &Options) -> Result<()> {
    let (poller, mut events) = (Poller::new()?, Events::default());
    let mut cache = TcpStream::connect(memcached)
        .and_then(|socket| Stream::new(socket, &poller, MEMCACHED))
        .with_context(|| format!("cannot reach memcached at {memcached}"))?;
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    poller.add(&listener, LISTENER, Interest::Input)?;
    listener.set_nonblocking(true)?;
    let (mut service, mut scratch, mut answers) = (Service::default(), vec![0; READ_SIZE], vec![]);
    loop {
        poller.wait(&mut events, None)?;
        while let Some(event) = events.pop() {
            if event.token == LISTENER {
                listener.accept().into_iter().for_each(|it| service.admit(it.0, &poller));
            } else if event.token.index as usize == MEMCACHED {
                let read = cache.serve(event, &mut scratch, |_, bytes| answers.write_all(bytes));
                read.context("the connection to memcached broke")?;
                let used = service.relay(&answers);
                answers.drain(..used);
            } else {
                service.serve(event, &mut scratch);
            }
        }
        if !service.commands.is_empty() {
            cache.send(&service.commands)?;
            service.commands.clear();
        }
    }
}
