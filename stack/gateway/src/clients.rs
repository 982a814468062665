//! All the clients of one loop: accepting them, giving them turns, and limiting what they can hold.

use std::io;
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use offpath_control::lifeline::Census;
use offpath_http::{Application, Phase, Refusal, Request, Workspace};
use offpath_manifest::{Gateway, Plan};
use offpath_metrics::{Metric, Page};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use offpath_os::poll::{Event, Interest, Poller, Token};
use offpath_pool::Buffer;
use offpath_wire::{Error, NodeId};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};
use slab::Slab;

use crate::client::{Client, Context, Turn};
use crate::routes::Routes;
use crate::traffic::Traffic;
use crate::upstream::{Upstream, refusal_for};

const READ_SIZE: usize = 64 << 10;
/// The most memory that unfinished requests and unsent responses may take together.
const MAX_BUFFERED: usize = 256 << 20;
/// Clients that hold less than this are never the ones turned out when that runs out.
const MODEST: usize = 16 << 10;
/// Timeouts are found by looking at every client, but no more often than this.
const SWEEP_INTERVAL: Nanos = 50 * MILLISECOND;
const ACCEPT_BATCH: usize = 64;

struct Entry {
    client: Client,
    /// Tells it from earlier clients in the same place, whose answers may still come.
    serial: u32,
    /// Its part of `Clients::buffered`.
    charged: usize,
    is_queued: bool,
}

/// The application, as one client's session sees it.
struct Front<U> {
    routes: Routes,
    upstream: U,
    traffic: Traffic,
    tag: u64,
    now: Nanos,
}

impl<U: Upstream> Application for Front<U> {
    fn route(&self, method: &str, path: &str) -> Result<(usize, usize), Refusal> {
        self.routes.find(method, path)
    }

    fn submit(&mut self, route: usize, request: Request) -> Result<(), Refusal> {
        self.traffic.submitted(self.tag as u32 as usize, route, self.now);
        let route = self.routes.get(route);
        let mut buffer = self.upstream.alloc(route.tenant).map_err(refusal_for)?;
        request.iter().try_for_each(|part| buffer.append(part)).map_err(refusal_for)?;
        self.upstream.submit(route, buffer, self.tag, self.now).map_err(refusal_for)
    }
}

pub(crate) struct Clients<U> {
    table: Slab<Entry>,
    front: Front<U>,
    context: Context,
    poller: Poller,
    listener: Option<OwnedFd>,
    /// When to accept again without being told to.
    accept_at: Nanos,
    /// Clients whose turn ended before their work did.
    queue: Vec<usize>,
    serial: u32,
    buffered: usize,
    /// No later than the earliest deadline.
    sweep_at: Nanos,
}

impl<U: Upstream> Clients<U> {
    pub fn new(settings: &Gateway, routes: Routes, upstream: U, poller: Poller) -> Self {
        Self {
            table: Slab::new(),
            front: Front {
                traffic: Traffic::new(routes.count()),
                routes,
                upstream,
                tag: 0,
                now: 0,
            },
            context: Context {
                space: Workspace::new(settings.max_head.0 as u16),
                scratch: vec![0; READ_SIZE].into(),
                now: 0,
                client_timeout: clock::nanos(settings.client_timeout.0),
                idle_timeout: clock::nanos(settings.idle_timeout.0),
            },
            poller,
            listener: None,
            accept_at: NEVER,
            queue: Vec::new(),
            serial: 0,
            buffered: 0,
            sweep_at: NEVER,
        }
    }

    pub fn upstream(&mut self) -> &mut U {
        &mut self.front.upstream
    }

    pub fn census(&self) -> Census {
        self.front.upstream.census()
    }

    pub fn measure(&self, plan: &Plan, node: NodeId, page: &mut Page) {
        let Front { routes, upstream, traffic, .. } = &self.front;
        page.add(Metric::HttpConnections, &[], self.table.len());
        traffic.measure(plan, routes, node >= plan.workers, page);
        upstream.measure(plan, node, page);
    }

    pub fn set_time(&mut self, now: Nanos, date: SystemTime) {
        (self.context.now, self.front.now) = (now, now);
        self.context.space.date.set(date);
    }

    pub fn listen(&mut self, listener: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        self.poller.add(&listener, Token::new(crate::LISTENER, 0), Interest::InputEdge)?;
        self.listener = Some(listener);
        Ok(())
    }

    pub fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        self.accept_at = self.context.now;
        for _ in 0..ACCEPT_BATCH {
            let socket = match accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => return self.accept_at = NEVER,
                Err(Errno::CONNABORTED) => continue,
                // Out of descriptors or memory: the rest wait in the kernel's queue.
                Err(_) => return self.accept_at += SWEEP_INTERVAL,
            };
            let token = Token::new(crate::CLIENT, self.table.vacant_key());
            let _ = sockopt::set_tcp_nodelay(&socket, true);
            if self.poller.add(&socket, token, Interest::BothEdges).is_ok() {
                let client = Client::new(socket, &self.context);
                self.serial = self.serial.wrapping_add(1);
                self.sweep_at = self.sweep_at.min(client.deadline);
                self.table.insert(Entry {
                    client,
                    serial: self.serial,
                    charged: 0,
                    is_queued: false,
                });
            }
        }
    }

    pub fn notify(&mut self, event: Event) {
        if let Some(entry) = self.table.get_mut(event.token.index as usize) {
            entry.client.notify(event);
            self.turn(event.token.index as usize);
        }
    }

    pub fn answer(&mut self, tag: u64, result: Result<Buffer, Error>) {
        let (key, serial) = (tag as u32 as usize, (tag >> 32) as u32);
        let Some(Entry { client, .. }) = self.table.get_mut(key).filter(|it| it.serial == serial)
        else {
            return;
        };
        debug_assert_eq!(client.session.phase(), Phase::Waiting);
        self.front.traffic.answered(key, self.context.now, result.is_err());
        match result {
            Ok(reply) => {
                let body = client.session.respond(&reply, &mut self.context.space);
                client.send(body, &mut self.context);
            }
            Err(error) => {
                client.session.refuse(&refusal_for(error), &mut self.context.space);
                client.send(&[], &mut self.context);
            }
        }
        self.turn(key);
    }

    fn turn(&mut self, key: usize) {
        const FULL: Refusal = Refusal::new(503, "too many large requests are arriving at once");
        let entry = &mut self.table[key];
        self.front.tag = u64::from(entry.serial) << 32 | key as u64;
        let mut turn = entry.client.turn(&mut self.context, &mut self.front);
        let holds = entry.client.buffered();
        if holds > entry.charged.max(MODEST) && self.buffered - entry.charged + holds > MAX_BUFFERED
        {
            turn = if entry.client.abort(&FULL, &mut self.context) {
                Turn::Again
            } else {
                Turn::Close
            };
        }
        self.settle(key, turn);
    }

    fn settle(&mut self, key: usize, turn: Turn) {
        while let Some((route, status)) = self.context.space.answered.pop() {
            self.front.traffic.responded(route, status);
        }
        let entry = &mut self.table[key];
        self.buffered -= entry.charged;
        if turn == Turn::Close {
            self.table.remove(key);
            return;
        }
        entry.charged = entry.client.buffered();
        self.buffered += entry.charged;
        self.sweep_at = self.sweep_at.min(entry.client.deadline);
        if turn == Turn::Again && !std::mem::replace(&mut entry.is_queued, true) {
            self.queue.push(key);
        }
    }

    /// When [`tend`](Self::tend) next has something to do.
    pub fn next_chore(&self) -> Nanos {
        if self.queue.is_empty() { self.sweep_at.min(self.accept_at) } else { 0 }
    }

    /// Does what no event announces. Returns whether any client had a turn.
    pub fn tend(&mut self) -> bool {
        if self.context.now >= self.accept_at {
            self.accept();
        }
        if self.context.now >= self.sweep_at {
            self.sweep();
        }
        let waiting = self.queue.len();
        for index in 0..waiting {
            let key = self.queue[index];
            if self.table.get_mut(key).is_some_and(|entry| std::mem::take(&mut entry.is_queued)) {
                self.turn(key);
            }
        }
        self.queue.drain(..waiting);
        waiting > 0
    }

    fn sweep(&mut self) {
        const STALLED: Refusal = Refusal::new(408, "the request stalled for `client_timeout`");
        let now = self.context.now;
        let late = self.table.iter().filter(|(_, entry)| entry.client.deadline <= now);
        for key in Vec::from_iter(late.map(|(key, _)| key)) {
            let is_answered = self.table[key].client.abort(&STALLED, &mut self.context);
            self.settle(key, if is_answered { Turn::Again } else { Turn::Close });
        }
        let earliest = self.table.iter().map(|(_, entry)| entry.client.deadline).min();
        self.sweep_at = earliest.unwrap_or(NEVER).max(now + SWEEP_INTERVAL);
    }
}
