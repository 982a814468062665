//! All the clients of one loop: accepting them, giving them turns, and limiting what they can hold.

mod front;
mod transfer;

use std::io;
use std::time::SystemTime;

use front::Front;
use offpath_control::control_socket::{Secrets, Snapshot};
use offpath_credentials::Credentials;
use offpath_http::stream::Piece;
use offpath_http::{Phase, Refusal, Workspace};
use offpath_manifest::Plan;
use offpath_metrics::{Metric, Page};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use offpath_os::poll::{Event, Poller, Token};
use offpath_os::shm::Mapping;
use offpath_pool::Buffer;
use offpath_wire::NodeId;
use rustix::io::Errno;
use slab::Slab;

pub(crate) use crate::client::Handover;
use crate::client::{Client, Context, Turn};
use crate::routes::Routes;
use crate::socket::{Listener, Socket};
use crate::traces::Traces;
use crate::traffic::Traffic;
use crate::upstream::{Failure, LANES, Upstream};

const READ_SIZE: usize = 64 << 10;
/// The most memory that unfinished requests and unsent responses may take together.
const MAX_BUFFERED: usize = 256 << 20;
/// Clients that hold less than this are never the ones turned out when that runs out.
const MODEST: usize = 16 << 10;
/// Timeouts are found by looking at every client, but no more often than this.
const SWEEP_INTERVAL: Nanos = 50 * MILLISECOND;
const ACCEPT_BATCH: usize = 64;
/// Linux's default for `net.core.somaxconn`.
const LONGEST_BACKLOG: usize = 4096;

struct Entry {
    client: Client,
    /// Tells it from earlier clients in the same place, whose answers may still come.
    serial: u32,
    /// Its part of `Clients::buffered`.
    charged: usize,
    is_queued: bool,
    transfer: Option<Box<transfer::Transfer>>,
}

pub(crate) struct Clients<U> {
    table: Slab<Entry>,
    front: Front<U>,
    context: Context,
    poller: Poller,
    listener: Option<Listener>,
    /// The socket layer's own, if it does not use the poller.
    events: Vec<Event>,
    /// When to accept again without being told to.
    accept_at: Nanos,
    /// Clients whose turn ended before their work did.
    queue: Vec<usize>,
    serial: u32,
    buffered: usize,
    transfers: usize,
    /// No later than the earliest deadline.
    sweep_at: Nanos,
    is_retiring: bool,
    is_draining: bool,
    /// How many more clients are to leave when they have been answered.
    to_shed: usize,
    departures: Vec<Handover>,
}

impl<U: Upstream> Clients<U> {
    /// All the gateway's workers must have the same `shared` memory.
    pub fn new(
        plan: &Plan,
        secrets: &Secrets,
        shared: Mapping,
        upstream: U,
        poller: Poller,
    ) -> io::Result<Self> {
        let (routes, traffic) = (Routes::new(shared), Traffic::new(plan.routes.len()));
        let mut clients = Self {
            table: Slab::new(),
            front: Front {
                routes,
                upstream,
                traffic,
                traces: Traces::default(),
                plan: plan.clone(),
                tag: 0,
                now: 0,
            },
            context: Context {
                space: Workspace::new(0),
                scratch: vec![0; READ_SIZE].into(),
                now: 0,
                client_timeout: 0,
                idle_timeout: 0,
                tls: None,
                proxies: Vec::new(),
                opened: Vec::new(),
                sealed: Vec::new(),
                tls_failures: 0,
            },
            poller,
            listener: None,
            events: Vec::new(),
            accept_at: NEVER,
            queue: Vec::new(),
            serial: 0,
            buffered: 0,
            transfers: 0,
            sweep_at: NEVER,
            is_retiring: false,
            is_draining: false,
            to_shed: 0,
            departures: Vec::new(),
        };
        clients.reload(plan, secrets).map(|()| clients)
    }

    /// Takes up new routes, limits and credentials, or fails and changes nothing. Open
    /// connections go on with the certificate that they began with.
    pub fn reload(&mut self, plan: &Plan, secrets: &Secrets) -> io::Result<()> {
        let credentials = Credentials::new(plan, secrets).map_err(io::Error::other)?;
        self.front.routes.assign(plan, &credentials);
        self.front.traces.sample(plan.gateway.trace);
        self.front.plan = plan.clone();
        self.context.tls = credentials.tls;
        self.context.proxies.clone_from(&plan.gateway.proxies);
        self.context.space.limit_heads(plan.gateway.max_head.0 as u16);
        self.context.client_timeout = clock::nanos(plan.gateway.client_timeout.0);
        self.context.idle_timeout = clock::nanos(plan.gateway.idle_timeout.0);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.table.len()
    }

    pub fn traffic(&mut self) -> &mut Traffic {
        &mut self.front.traffic
    }

    pub fn upstream(&mut self) -> &mut U {
        &mut self.front.upstream
    }

    pub fn snapshot(&self) -> Snapshot {
        let unanswered = self.table.iter().filter(|(_, entry)| entry.client.is_unanswered());
        Snapshot { unanswered: unanswered.count() as u32, ..self.front.upstream.snapshot() }
    }

    pub fn measure(&self, plan: &Plan, node: NodeId, page: &mut Page) {
        let Front { routes, upstream, traffic, .. } = &self.front;
        page.add(Metric::HttpConnections, &[], self.table.len());
        if self.context.tls.is_some() {
            page.add(Metric::TlsFailures, &[], self.context.tls_failures);
        }
        traffic.measure(plan, routes, node >= plan.workers, page);
        upstream.measure(plan, node, page);
    }

    pub fn set_time(&mut self, now: Nanos, date: SystemTime) {
        (self.context.now, self.front.now) = (now, now);
        self.context.space.date.set(date);
    }

    pub fn listen(&mut self, listener: Listener) -> io::Result<()> {
        listener.watch(&self.poller)?;
        self.listener = Some(listener);
        Ok(())
    }

    pub fn accept(&mut self) {
        self.accept_at = NEVER;
        for _ in 0..ACCEPT_BATCH {
            let Some(listener) =
                self.listener.as_ref().filter(|_| !self.is_retiring && !self.is_draining)
            else {
                return;
            };
            match listener.accept(&self.poller, self.next_token()) {
                Ok(socket) => drop(self.insert(Client::new(socket, &self.context))),
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED) => {}
                // Out of descriptors or memory: the rest wait in the listener's queue.
                Err(_) => return self.accept_at = self.context.now + SWEEP_INTERVAL,
            }
        }
        self.accept_at = self.context.now;
    }

    fn next_token(&self) -> Token {
        Token::new(crate::CLIENT, self.table.vacant_key())
    }

    fn insert(&mut self, mut client: Client) -> usize {
        if self.is_draining {
            client.wind_up();
        }
        self.serial = self.serial.wrapping_add(1);
        self.sweep_at = self.sweep_at.min(client.deadline);
        self.table.insert(Entry {
            client,
            serial: self.serial,
            charged: 0,
            is_queued: false,
            transfer: None,
        })
    }

    /// Lets go of the next `count` clients to be answered. One that cannot move is asked to close.
    pub fn shed(&mut self, count: usize) {
        self.to_shed = count;
    }

    /// Stops accepting and lets go of every client as soon as it is between requests, or goes back
    /// to work.
    pub fn retire(&mut self, is_retiring: bool) {
        self.is_retiring = is_retiring;
        self.accept_at = self.context.now;
        if is_retiring {
            for key in Vec::from_iter(self.table.iter().map(|(key, _)| key)) {
                let client = &mut self.table[key].client;
                if client.can_leave_now() {
                    self.depart(key);
                } else if !client.is_movable() {
                    client.session.wind_up();
                }
            }
        }
    }

    /// Takes in the connections that the kernel has accepted, refuses any more, and closes each
    /// after its next response.
    pub fn drain(&mut self) {
        (self.is_retiring, self.to_shed) = (false, 0);
        for _ in 0..LONGEST_BACKLOG / ACCEPT_BATCH {
            self.accept();
        }
        self.listener.iter().for_each(Listener::refuse_more);
        self.is_draining = true;
        for key in Vec::from_iter(self.table.iter().map(|(key, _)| key)) {
            self.table[key].client.wind_up();
            self.turn(key);
        }
    }

    /// The clients that it has let go of, for other workers.
    pub fn departures(&mut self) -> &mut Vec<Handover> {
        &mut self.departures
    }

    pub fn adopt(&mut self, Handover { socket, input }: Handover) {
        if let Ok(socket) = Socket::watch(socket, &self.poller, self.next_token()) {
            let key = self.insert(Client::resume(socket, input, &self.context));
            self.turn(key);
        }
    }

    fn depart(&mut self, key: usize) {
        let entry = self.table.remove(key);
        self.buffered -= entry.charged;
        if let Some(handover) = entry.client.leave() {
            // The next worker's copy of the socket would keep it in this poller.
            self.poller.remove(&handover.socket);
            self.departures.push(handover);
        }
    }

    pub fn notify(&mut self, event: Event) {
        if let Some(entry) = self.table.get_mut(event.token.index as usize) {
            entry.client.notify(event);
            self.turn(event.token.index as usize);
        }
    }

    pub fn answer(&mut self, tag: u64, result: Result<Buffer, Failure>) {
        let (key, serial) = ((tag & !LANES) as u32 as usize, (tag >> 32) as u32);
        let Some(Entry { client, .. }) = self.table.get_mut(key).filter(|it| it.serial == serial)
        else {
            return;
        };
        if tag & LANES != 0 {
            return self.hear_piece(key, tag, result);
        }
        debug_assert_eq!(client.session.phase(), Phase::Waiting);
        let route = self.front.traffic.answered(key, self.context.now, result.is_err());
        if self.to_shed > 0 && !client.is_movable() {
            self.to_shed -= 1;
            client.session.wind_up();
        }
        match result {
            Ok(reply) => match Piece::parse(&reply) {
                Some(first) => self.begin_transfer(key, route, first),
                None => {
                    let body = client.session.respond(&reply, &mut self.context.space);
                    client.send(body, &mut self.context);
                }
            },
            Err(failure) => {
                let refusal = self.front.refusal(route, failure, client.session.has_long_body());
                client.session.refuse(&refusal, &mut self.context.space);
                client.send(&[], &mut self.context);
            }
        }
        self.front.traces.end(tag, || self.context.space.answered.last().map_or(100, |it| it.1));
        if self.to_shed > 0 && self.table[key].client.can_leave_now() {
            self.to_shed -= 1;
            return self.settle(key, Turn::Leave);
        }
        self.turn(key);
    }

    fn turn(&mut self, key: usize) {
        const FULL: Refusal = Refusal::new(503, "too many large requests are arriving at once");
        let entry = &mut self.table[key];
        if self.is_retiring && entry.client.can_leave_now() {
            return self.settle(key, Turn::Leave);
        }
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

    fn settle(&mut self, key: usize, mut turn: Turn) {
        if self.transfers > 0 {
            if turn == Turn::Close {
                self.end_transfer(key, true);
            } else if self.pump(key) {
                turn = Turn::Again;
            }
        }
        while let Some((route, status)) = self.context.space.answered.pop() {
            self.front.traffic.responded(route, status);
        }
        while let Some((route, status, cause)) = self.context.space.refused.pop() {
            let path = route.map(|route| &*self.front.routes.get(route as usize).path);
            self.front.traffic.refused(route.zip(path), status, cause, self.context.now);
        }
        let entry = &mut self.table[key];
        if turn == Turn::Close {
            self.buffered -= entry.charged;
            return self.table.remove(key).client.close(&mut self.context);
        } else if turn == Turn::Leave || (self.is_retiring && entry.client.can_leave_now()) {
            return self.depart(key);
        }
        self.buffered -= entry.charged;
        entry.charged = entry.client.buffered();
        self.buffered += entry.charged;
        self.sweep_at = self.sweep_at.min(entry.client.deadline);
        if turn == Turn::Again && !std::mem::replace(&mut entry.is_queued, true) {
            self.queue.push(key);
        }
    }

    /// When [`maintain`](Self::maintain) next has something to do.
    pub fn next_chore(&self) -> Nanos {
        if self.queue.is_empty() { self.sweep_at.min(self.accept_at) } else { 0 }
    }

    /// Does what no event of the poller announces. Returns whether any client had a turn.
    pub fn maintain(&mut self) -> bool {
        let had_events = self.serve_own_events();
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
        had_events || waiting > 0
    }

    fn serve_own_events(&mut self) -> bool {
        let Some(listener) = &mut self.listener else { return false };
        listener.poll(&mut self.events);
        let count = self.events.len();
        for index in 0..count {
            match self.events[index] {
                event if event.token == Listener::TOKEN => self.accept(),
                event => self.notify(event),
            }
        }
        self.events.clear();
        count > 0
    }

    fn sweep(&mut self) {
        const STALLED: Refusal = Refusal::new(408, "the request stalled for `client_timeout`");
        let now = self.context.now;
        let late = self.table.iter().filter(|(_, entry)| entry.client.deadline <= now);
        for key in Vec::from_iter(late.map(|(key, _)| key)) {
            let is_answered = self.table[key].client.abort(&STALLED, &mut self.context);
            self.settle(key, if is_answered { Turn::Again } else { Turn::Close });
        }
        let due = |entry: &Entry| entry.transfer.as_ref().map_or(NEVER, |it| it.due());
        for key in Vec::from_iter(self.table.iter().filter(|it| due(it.1) <= now).map(|it| it.0)) {
            self.settle(key, Turn::Wait);
        }
        let earliest = self.table.iter().map(|(_, it)| it.client.deadline.min(due(it))).min();
        self.sweep_at = earliest.unwrap_or(NEVER).max(now + SWEEP_INTERVAL);
    }
}
