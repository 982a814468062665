//! The broker's loop: it answers programs, and sweeps up after them.

mod pairing;
mod pod;

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use offpath_os::clock::{self, NEVER, Nanos, SECOND};
use offpath_os::poll::{Events, Interest, Poller, Token, Watched};
use offpath_os::socket::{Connection, Listener};
use offpath_socket_memory::protocol::{Question, Reply, Request};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use slab::Slab;

use self::pod::Pod;
use crate::options::Options;
use crate::socket_watch::SocketWatch;

const STOP: u32 = 0;
const LISTENER: u32 = 1;
const CALLER: u32 = 2;
const PROGRAM: u32 = 3;
const HANG_UP: u32 = 4;
const RELAY: u32 = 5;
const PARTNER: u32 = 6;
const IDLE_BELL: u32 = 7;
const RDMA: u32 = 8;

/// No event tells of a socket's end. So a sweep follows any activity, and then comes ever more
/// rarely. Only the rarest, and that after a program's exit, look at connections that seem well.
const FIRST_SWEEP: Nanos = SECOND;
const LAST_SWEEP: Nanos = 64 * SECOND;
/// How long it leaves the listener alone when it has no descriptor for a caller.
const BACK_OFF: Duration = Duration::from_millis(10);

struct Broker<'a> {
    poller: Poller,
    pod: Pod<'a>,
    /// Those that have connected and not yet asked.
    callers: Slab<Connection>,
    /// The pidfds of what `exec` has started.
    programs: Slab<Watched<OwnedFd>>,
    sweep_at: Nanos,
    sweep_interval: Nanos,
    thorough_at: Nanos,
}

pub fn serve(options: &Options) -> Result<()> {
    // A connection takes four descriptors.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let poller = Poller::new()?;
    let (stop, raise) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, raise.try_clone()?)?;
    }
    poller.add(&stop, Token::new(STOP, 0), Interest::Input)?;
    // First, so that a second broker does not wipe the window of one that is running.
    let address = &options.listen;
    let listener = listen(address).with_context(|| format!("cannot listen at {address}"))?;
    poller.add(&listener, Token::new(LISTENER, 0), Interest::Input)?;

    let outcome = Pod::new(options, &poller).and_then(|pod| {
        if let Some(metrics) = options.metrics {
            crate::status::publish(address.clone(), metrics)?;
        }
        let (callers, programs) = Default::default();
        let mut broker = Broker {
            poller,
            pod,
            callers,
            programs,
            sweep_at: NEVER,
            sweep_interval: 0,
            thorough_at: clock::now() + LAST_SWEEP,
        };
        let _ = writeln!(std::io::stdout(), "ready at {address}");
        broker.run(&listener, options.transient)
    });
    if !address.starts_with('@') {
        let _ = fs::remove_file(address);
    }
    outcome
}

fn listen(address: &str) -> std::io::Result<Listener> {
    if address.starts_with('@') {
        return Listener::bind(address);
    }
    let is_socket = fs::symlink_metadata(address).is_ok_and(|it| it.file_type().is_socket());
    let is_refused = |error: std::io::Error| error.kind() == ErrorKind::ConnectionRefused;
    if is_socket && Connection::connect(address).is_err_and(is_refused) {
        // A broker that was killed has left it.
        fs::remove_file(address)?;
    }
    let listener = Listener::bind(address)?;
    // Servers change their user. The broker does its own admitting.
    fs::set_permissions(address, Permissions::from_mode(0o666))?;
    Ok(listener)
}

impl Broker<'_> {
    fn run(&mut self, listener: &Listener, is_transient: bool) -> Result<()> {
        let mut events = Events::default();
        self.sweep_soon();
        loop {
            let may_sleep = self.pod.run_mirror();
            let due = self.sweep_at.min(self.pod.local_ends.stalls.next_round);
            let due = if may_sleep { due } else { 0 };
            self.poller.wait(&mut events, clock::until(due, clock::now()))?;
            while let Some(event) = events.pop() {
                let index = event.token.index as usize;
                match event.token.class {
                    STOP => return Ok(()),
                    LISTENER => self.accept(listener),
                    CALLER => self.hear(index),
                    RELAY => self.pod.relay(event.token.index),
                    PARTNER => self.pod.hear_partner(&self.poller)?,
                    RDMA => self.pod.acknowledge(),
                    HANG_UP => self.pod.local_ends.note_hang_up(event.token.index),
                    IDLE_BELL => self.pod.local_ends.hear_bells(),
                    PROGRAM => {
                        self.programs.try_remove(index);
                        self.thorough_at = 0;
                    }
                    _ => {}
                }
                if ![RELAY, PARTNER, RDMA].contains(&event.token.class) {
                    self.sweep_soon();
                }
            }
            if clock::now() >= self.pod.local_ends.stalls.next_round {
                self.pod.local_ends.look_for_stalls();
            }
            if clock::now() >= self.sweep_at {
                self.sweep();
                if is_transient && self.pod.is_empty() && self.programs.is_empty() {
                    return Ok(());
                }
            }
        }
    }

    fn sweep(&mut self) {
        let now = clock::now();
        self.pod.sweep_all(now >= self.thorough_at);
        if now >= self.thorough_at {
            self.thorough_at = now + LAST_SWEEP;
        }
        self.sweep_interval = LAST_SWEEP.min(2 * self.sweep_interval);
        self.sweep_at = self.thorough_at.min(now + self.sweep_interval);
    }

    fn sweep_soon(&mut self) {
        self.sweep_interval = FIRST_SWEEP;
        self.sweep_at = self.sweep_at.min(clock::now() + FIRST_SWEEP);
    }

    fn accept(&mut self, listener: &Listener) {
        match listener.accept() {
            Ok(caller) => {
                let token = Token::new(CALLER, self.callers.vacant_key());
                if self.poller.add(&caller, token, Interest::Input).is_ok() {
                    let index = self.callers.insert(caller);
                    self.hear(index);
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => std::thread::sleep(BACK_OFF),
        }
    }

    fn hear(&mut self, index: usize) {
        let heard = self.callers.get(index).and_then(|it| it.try_recv::<Request>().transpose());
        let Some(heard) = heard else { return };
        let caller = self.callers.remove(index);
        self.poller.remove(&caller);
        let Ok((request, mut fds)) = heard else { return };
        let admitted = self.pod.admission.check(&caller, &request);
        let reply = match (admitted, request.question, fds.pop()) {
            (Err(why), ..) => Reply::Refused(why.into()),
            (_, Question::Hello, program) => {
                let token = Token::new(PROGRAM, self.programs.vacant_key());
                if let Some(Ok(it)) =
                    program.map(|it| self.poller.watch(it, token, Interest::Input))
                {
                    self.programs.insert(it);
                }
                let token = self.pod.admission.token.clone();
                Reply::Welcome { token, is_paired: self.pod.is_paired() }
            }
            (_, Question::Status, _) => Reply::Status(self.pod.status()),
            (_, Question::Listening, Some(socket_watch)) => {
                return self.pod.listeners.push(SocketWatch(socket_watch));
            }
            (_, Question::Apply(end), Some(socket_watch)) => {
                return self.pod.enter(caller, end, SocketWatch(socket_watch));
            }
            (_, _, None) => Reply::Declined,
        };
        let _ = caller.try_send(&reply, &[]);
    }
}
