//! A fabric on a thread of its own, so that its copies, system calls and doorbells take another core.
//!
//! A link is no deeper for it: a payload counts from its `send` until its `Sent`. So the order in
//! which payloads leave is still the scheduler's, on the engine's first core.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use offpath_os::clock;
use offpath_os::pace::{Pace, Pacer, Wait};
use offpath_os::poll::{Alarm, Event, Events, Poller, Token};
use offpath_wire::{Header, NodeId};

use crate::{Completion, Fabric, Gauges, SEND_BYTES, SEND_DEPTH, Setup, Span};

/// Passes batches from one loop to another, and rings only if that sleeps.
#[repr(align(128))]
struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    has_items: AtomicBool,
    is_asleep: AtomicBool,
    alarm: Alarm,
}

impl<T> Mailbox<T> {
    fn new(poller: &Poller, token: Token) -> io::Result<Self> {
        let (items, has_items, is_asleep) = Default::default();
        Ok(Self { items, has_items, is_asleep, alarm: Alarm::new(poller, token)? })
    }

    fn put(&self, batch: &mut Vec<T>) {
        if !batch.is_empty() {
            self.items.lock().expect("no holder panics").append(batch);
            self.has_items.store(true, SeqCst);
            if self.is_asleep.swap(false, SeqCst) {
                self.alarm.ring();
            }
        }
    }

    fn take(&self, into: &mut Vec<T>) {
        if self.has_items.load(Relaxed) && self.has_items.swap(false, SeqCst) {
            into.append(&mut self.items.lock().expect("no holder panics"));
        }
    }

    fn arm(&self) -> bool {
        self.is_asleep.store(true, SeqCst);
        !self.has_items.load(SeqCst)
    }

    fn disarm(&self) {
        self.is_asleep.store(false, Relaxed);
    }
}

enum Command {
    Post(Span),
    /// With the number of that link's ends that the sender knew of.
    Send(NodeId, u32, Header, Option<Span>),
    InjectFault,
    Probe(Arc<dyn Send + Sync>),
    Stop,
}

struct Shared {
    commands: Mailbox<Command>,
    completions: Mailbox<Completion>,
    connected_pairs: AtomicUsize,
    active_pairs: AtomicUsize,
    busy: AtomicU64,
}

/// A link as the thread's user knows it.
#[derive(Clone, Default)]
struct Link {
    is_up: bool,
    ends: u32,
    unfinished: VecDeque<Span>,
    bytes: usize,
}

pub(crate) struct Threaded {
    shared: Arc<Shared>,
    links: Vec<Link>,
    commands: Vec<Command>,
    arrived: Vec<Completion>,
    shares_a_port: bool,
    thread: Option<JoinHandle<()>>,
}

impl Threaded {
    /// `open` runs on the thread, and its error is returned here.
    pub fn start(
        mut setup: Setup,
        wait: Wait,
        open: impl FnOnce(Setup) -> io::Result<Box<dyn Fabric>> + Send + 'static,
    ) -> io::Result<Self> {
        let (poller, class, nodes) = (Poller::new()?, setup.class, setup.nodes);
        let shared = Arc::new(Shared {
            commands: Mailbox::new(&poller, Token::new(!class, 0))?,
            completions: Mailbox::new(&setup.poller, Token::new(class, 0))?,
            connected_pairs: 0.into(),
            active_pairs: 0.into(),
            busy: 0.into(),
        });
        setup.poller = poller.clone();
        let (theirs, (tell, opened)) = (shared.clone(), mpsc::channel());
        let thread = thread::Builder::new().name("links".into()).spawn(move || {
            let _guard = ExitOnPanic;
            match open(setup) {
                Ok(fabric) => {
                    let _ = tell.send(Ok(fabric.shares_a_port()));
                    let links = vec![Default::default(); nodes];
                    Driver { fabric, shared: theirs, links }.run(&poller, class, wait);
                }
                Err(error) => drop(tell.send(Err(error))),
            }
        })?;
        Ok(Self {
            shares_a_port: opened.recv().map_err(io::Error::other)??,
            shared,
            links: vec![Link::default(); nodes],
            commands: Vec::new(),
            arrived: Vec::new(),
            thread: Some(thread),
        })
    }
}

impl Drop for Threaded {
    fn drop(&mut self) {
        self.commands.push(Command::Stop);
        self.flush();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Fabric for Threaded {
    fn post_receive(&mut self, span: Span) {
        self.commands.push(Command::Post(span));
    }

    fn has_room(&self, peer: NodeId) -> bool {
        let link = &self.links[usize::from(peer)];
        link.is_up && link.unfinished.len() < SEND_DEPTH && link.bytes < SEND_BYTES
    }

    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>) {
        let link = &mut self.links[usize::from(peer)];
        link.unfinished.extend(payload);
        link.bytes += payload.map_or(0, |span| span.len as usize);
        self.commands.push(Command::Send(peer, link.ends, *header, payload));
    }

    fn flush(&mut self) {
        self.shared.commands.put(&mut self.commands);
    }

    fn poll(&mut self, out: &mut Vec<Completion>) {
        self.shared.completions.take(&mut self.arrived);
        for completion in self.arrived.drain(..) {
            match completion {
                Completion::Sent(span) => {
                    let link = &mut self.links[usize::from(span.peer)];
                    let place = link.unfinished.iter().position(|it| *it == span);
                    link.unfinished.remove(place.expect("only what was sent is finished"));
                    link.bytes -= span.len as usize;
                }
                Completion::Connected(peer) => self.links[usize::from(peer)].is_up = true,
                Completion::Disconnected(peer) => {
                    // The thread drops these unread.
                    let link = &mut self.links[usize::from(peer)];
                    out.extend(link.unfinished.drain(..).map(Completion::Sent));
                    (link.is_up, link.ends, link.bytes) = (false, link.ends.wrapping_add(1), 0);
                }
                Completion::Received { .. } => {}
            }
            out.push(completion);
        }
    }

    fn has_quiet_sends(&self) -> bool {
        false
    }

    fn arm(&mut self, _on_sent: bool) -> bool {
        self.flush();
        self.shared.completions.arm()
    }

    fn disarm(&mut self) {
        self.shared.completions.disarm();
    }

    fn notify(&mut self, _event: Event) {}

    fn is_on_sockets(&self) -> bool {
        false
    }

    fn shares_a_port(&self) -> bool {
        self.shares_a_port
    }

    fn gauges(&self) -> Gauges {
        Gauges {
            connected_pairs: self.shared.connected_pairs.load(Relaxed),
            active_pairs: self.shared.active_pairs.load(Relaxed),
            busy: self.shared.busy.load(Relaxed),
        }
    }

    fn inject_fault(&mut self) {
        self.commands.push(Command::InjectFault);
    }

    fn show(&self, probe: Arc<dyn Send + Sync>) {
        self.shared.commands.put(&mut vec![Command::Probe(probe)]);
    }
}

/// An engine that has lost some of its links for good must make way for a successor.
struct ExitOnPanic;

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::exit(101);
        }
    }
}

/// A link as the thread knows it.
#[derive(Clone, Default)]
struct Queue {
    ends: u32,
    unsent: VecDeque<(Header, Option<Span>)>,
}

struct Driver {
    fabric: Box<dyn Fabric>,
    shared: Arc<Shared>,
    links: Vec<Queue>,
}

impl Driver {
    fn run(mut self, poller: &Poller, class: u32, wait: Wait) {
        let mut pacer = Pacer::new(wait, self.fabric.is_on_sockets());
        let (mut commands, mut completions, mut events) = (vec![], vec![], Events::default());
        loop {
            let now = clock::now();
            self.shared.commands.take(&mut commands);
            self.fabric.poll(&mut completions);
            let worked = !commands.is_empty() || !completions.is_empty();
            self.forget_lost_links(&completions);
            if !commands.drain(..).all(|command| self.obey(command)) {
                return;
            }
            self.shared.completions.put(&mut completions);
            self.feed();
            if worked {
                self.publish(&pacer);
            }
            let timeout = match pacer.next(now, worked) {
                Pace::Continue => continue,
                Pace::Sleep if self.fabric.arm(true) && self.shared.commands.arm() => None,
                Pace::Sleep | Pace::Peek => Some(Duration::ZERO),
            };
            poller.wait(&mut events, timeout).expect("its poller is valid");
            self.fabric.disarm();
            self.shared.commands.disarm();
            while let Some(event) = events.pop() {
                if event.token.class == class {
                    self.fabric.notify(event);
                }
            }
        }
    }

    /// What was sent with the credits of a link must not go on its successor.
    fn forget_lost_links(&mut self, completions: &[Completion]) {
        for completion in completions {
            if let Completion::Disconnected(peer) = *completion {
                let link = &mut self.links[usize::from(peer)];
                link.ends = link.ends.wrapping_add(1);
                link.unsent.clear();
            }
        }
    }

    /// Returns whether to go on.
    fn obey(&mut self, command: Command) -> bool {
        match command {
            Command::Post(span) => self.fabric.post_receive(span),
            Command::Send(peer, ends, header, payload) => {
                let link = &mut self.links[usize::from(peer)];
                link.unsent.extend((ends == link.ends).then_some((header, payload)));
            }
            Command::InjectFault => self.fabric.inject_fault(),
            Command::Probe(probe) => drop(probe),
            Command::Stop => return false,
        }
        true
    }

    fn feed(&mut self) {
        let mut may_go_on = true;
        // On `tcp` it is the flush that makes room.
        while may_go_on {
            for (peer, link) in (0..).zip(&mut self.links) {
                while let Some(it) = link.unsent.pop_front_if(|_| self.fabric.has_room(peer)) {
                    self.fabric.send(peer, &it.0, it.1);
                }
            }
            self.fabric.flush();
            let mut waiting = (0..).zip(&self.links).filter(|it| !it.1.unsent.is_empty());
            may_go_on = waiting.any(|(peer, _)| self.fabric.has_room(peer));
        }
    }

    fn publish(&self, pacer: &Pacer) {
        let gauges = self.fabric.gauges();
        self.shared.connected_pairs.store(gauges.connected_pairs, Relaxed);
        self.shared.active_pairs.store(gauges.active_pairs, Relaxed);
        self.shared.busy.store(pacer.busy(), Relaxed);
    }
}
