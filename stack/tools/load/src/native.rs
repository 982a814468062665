//! The echo straight on a fabric: each side owns its pool and its link, and there is no engine, no
//! scheduler and no credit. The closed loop alone keeps the receive queues from running dry.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use offpath_control::ClusterKey;
use offpath_fabric::{Completion, Fabric, Memory, Region, Setup, Span};
use offpath_manifest::{FabricKind, Network};
use offpath_os::clock::{self, Nanos};
use offpath_os::pace::{Pace, Pacer, Wait};
use offpath_os::poll::{Events, Poller};
use offpath_os::socket::Listener;
use offpath_pool::{Dma, ENGINE, Holder, Pool};
use offpath_wire::{Address, Header, Kind, Layout, MAX_BUFFER_SIZE, NodeId};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::de::DeserializeOwned;

use crate::run::{Report, Run, TIME_LIMIT};
use crate::workload::Workload;

const SERVER: NodeId = 0;
const CLIENT: NodeId = 1;
const MOST_IN_FLIGHT: usize = 128;
/// A send may complete well after its answer has come, so each side needs buffers to spare.
const BUFFERS: usize = 4 * MOST_IN_FLIGHT;

#[derive(clap::Args)]
pub struct Options {
    /// As in a manifest.
    #[arg(long, value_parser = from_text::<FabricKind>)]
    fabric: FabricKind,
    /// The server's HOST:PORT. On `soft` it is only a name.
    #[arg(long)]
    address: String,
    /// Holds the 64 hex digits that both sides prove to each other.
    #[arg(long)]
    key_file: PathBuf,
    /// The largest payload; the same on both sides.
    #[arg(long, value_parser = clap::value_parser!(u32).range(64..=i64::from(MAX_BUFFER_SIZE)))]
    buffer_size: u32,
}

fn from_text<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_value(text.trim().into())
}

impl Options {
    fn key(&self) -> Result<ClusterKey> {
        let key = fs::read_to_string(&self.key_file).map(|text| from_text(&text));
        let cure = || format!("{} must hold a key of 64 hex digits", self.key_file.display());
        key.with_context(cure)?.with_context(cure)
    }

    fn fabric_address(&self) -> String {
        let prefix = if self.fabric == FabricKind::Soft { "@offpath-load/" } else { "" };
        format!("{prefix}{}", self.address)
    }

    fn listen(&self) -> Result<OwnedFd> {
        let listener = match self.fabric {
            FabricKind::Soft => Listener::bind(&self.fabric_address()).map(Into::into),
            _ => TcpListener::bind(&self.address).map(Into::into),
        };
        listener.with_context(|| format!("cannot listen on {}", self.address))
    }
}

/// Pins this thread, unless there is only one core. Two sides that spin must never share one.
fn take_own_core(node: NodeId) -> io::Result<bool> {
    let allowed = sched_getaffinity(None)?;
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)));
    let Some(pair) = cores.first_chunk::<2>() else { return Ok(false) };
    let mut only = CpuSet::new();
    only.set(pair[usize::from(node)]);
    sched_setaffinity(None, &only)?;
    Ok(true)
}

struct Endpoint {
    fabric: Box<dyn Fabric>,
    memory: Dma,
    poller: Poller,
    events: Events,
    pacer: Pacer,
}

impl Endpoint {
    /// Also gives all of its buffers.
    fn open(options: &Options, node: NodeId) -> Result<(Self, Vec<Span>)> {
        let layout = Layout { buffers: BUFFERS as u32, buffer_size: options.buffer_size };
        let (pool, poller) = (Pool::create("native", layout, true)?, Poller::new()?);
        let holder = Holder::new(pool.clone(), pool.admit());
        // A fabric moves only buffers that are marked as an engine's, which this process stands
        // for.
        let buffers = std::iter::from_fn(|| holder.alloc().ok()).map(|it| it.hand_to(ENGINE));
        let len = layout.buffer_size;
        let spans = buffers
            .map(|buffer| Span {
                offset: layout.offset(buffer.index),
                len,
                buffer,
                ..Span::default()
            })
            .collect();
        let memory = Memory::Shared(pool.as_fd().try_clone_to_owned()?);
        let setup = Setup {
            node,
            nodes: 2,
            addresses: vec![options.fabric_address()],
            listener: (node == SERVER).then(|| options.listen()).transpose()?,
            key: options.key()?,
            regions: vec![Region { tenant: 0, layout, memory }],
            largest_payload: layout.buffer_size,
            poller: poller.clone(),
            class: 0,
            share: Default::default(),
        };
        let mut network = Network::default();
        (network.fabric, network.queue_pairs) = (options.fabric, 1);
        let fabric = offpath_fabric::open(&network, setup)?;
        let wait = if take_own_core(node)? { Wait::Spin } else { Wait::Yield };
        let pacer = Pacer::new(wait, fabric.is_on_sockets());
        let memory = Dma::new(pool);
        Ok((Self { fabric, memory, poller, events: Events::default(), pacer }, spans))
    }

    fn post(&mut self, span: Span) {
        self.fabric.post_receive(Span { len: self.memory.pool().layout().buffer_size, ..span });
    }

    fn send(&mut self, peer: NodeId, kind: Kind, span: Span) {
        let header = Header::new(kind, Address::default(), Address::default(), 0);
        let header = Header { len: span.len, buffer: span.buffer, ..header };
        self.fabric.send(peer, &header, Some(span));
    }

    /// Ends a pass, sleeps for at most `limit` if it has been idle for long, and polls.
    fn turn(
        &mut self,
        now: Nanos,
        worked: bool,
        limit: Duration,
        completions: &mut Vec<Completion>,
    ) -> io::Result<()> {
        self.fabric.flush();
        match self.pacer.next(now, worked) {
            Pace::Continue => {}
            Pace::Peek => self.poller.wait(&mut self.events, Some(Duration::ZERO))?,
            Pace::Sleep => {
                let limit = if self.fabric.arm(false) { limit } else { Duration::ZERO };
                self.poller.wait(&mut self.events, Some(limit))?;
                self.fabric.disarm();
            }
        }
        while let Some(event) = self.events.pop() {
            self.fabric.notify(event);
        }
        self.fabric.poll(completions);
        Ok(())
    }
}

/// Serves one client after another. Each reply leaves from the buffer that its request came in.
pub fn server(options: &Options) -> Result<()> {
    let (mut endpoint, spans) = Endpoint::open(options, SERVER)?;
    spans.into_iter().for_each(|span| endpoint.post(span));
    println!("listening on {}", options.address);
    let (mut completions, mut replies) = (Vec::new(), VecDeque::new());
    loop {
        let worked = !completions.is_empty();
        for completion in completions.drain(..) {
            match completion {
                Completion::Received { header, into: Some(span), .. } => {
                    replies.push_back(Span { len: header.len, ..span });
                }
                Completion::Sent(span) => endpoint.post(span),
                Completion::Disconnected(_) => replies.drain(..).for_each(|it| endpoint.post(it)),
                _ => {}
            }
        }
        while let Some(span) = replies.pop_front_if(|_| endpoint.fabric.has_room(CLIENT)) {
            endpoint.send(CLIENT, Kind::Reply, span);
        }
        endpoint.turn(clock::now(), worked, Duration::MAX, &mut completions)?;
    }
}

pub fn client(options: &Options, workload: Workload) -> Result<Report> {
    let Options { address, buffer_size, .. } = options;
    ensure!(workload.size <= *buffer_size as usize, "lower `size` or raise --buffer-size");
    ensure!(
        workload.most_in_flight() <= MOST_IN_FLIGHT,
        "at most {MOST_IN_FLIGHT} can be in flight"
    );
    let (mut endpoint, mut free) = Endpoint::open(options, CLIENT)?;
    free.drain(..MOST_IN_FLIGHT).for_each(|span| endpoint.post(span));

    let (mut completions, give_up) = (Vec::new(), clock::now() + clock::nanos(TIME_LIMIT));
    while !endpoint.fabric.has_room(SERVER) {
        ensure!(clock::now() < give_up, "no native server answers at {address}; start one first");
        endpoint.turn(clock::now(), false, TIME_LIMIT, &mut completions)?;
    }

    let (mut run, mut tickets) = (Run::new(&workload, clock::now()), VecDeque::new());
    loop {
        let (now, mut worked) = (clock::now(), !completions.is_empty());
        run.advance(now);
        for completion in completions.drain(..) {
            match completion {
                Completion::Received { header, into: Some(span), .. } => {
                    let ticket = tickets.pop_front().context("a reply came unasked")?;
                    run.settle(ticket, endpoint.memory.bytes(span.offset, header.len as usize))?;
                    endpoint.post(span);
                }
                Completion::Sent(span) => free.push(span),
                Completion::Connected(_) => {}
                _ => bail!("the link to {address} broke, or lost a reply"),
            }
        }
        if run.is_over() {
            return Ok(run.report());
        }
        while endpoint.fabric.has_room(SERVER)
            && let Some(&span) = free.last()
            && let Some(ticket) = run.issue()
        {
            free.pop();
            ticket.stamp(endpoint.memory.bytes_mut(span.offset, run.size));
            endpoint.send(SERVER, Kind::Request, Span { len: run.size as u32, ..span });
            tickets.push_back(ticket);
            worked = true;
        }
        tickets.front().into_iter().try_for_each(|ticket| run.check_time_limit(ticket))?;
        endpoint.turn(now, worked, run.time_to_next_change(), &mut completions)?;
    }
}
