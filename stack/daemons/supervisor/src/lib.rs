//! Runs an app, or this machine's part of one, confines its functions and restarts what dies.
//!
//! It binds every listener itself and lends it to the daemon that serves it, so that clients queue
//! while a daemon restarts and no other process can take over the address. Its children die with
//! it, and all that it leaves on disk is a lock that the kernel releases.
#![forbid(unsafe_code)]

pub mod admin_socket;
mod child;
mod code;
mod cpu_shares;
mod drain;
pub mod exporter;
mod front;
mod lambdas;
mod master;
mod metrics;
mod orchestrator;
mod output;
mod preflight;
mod process;
mod process_table;
mod procfs;
mod program;
mod rdma;
mod reload;
mod rollout;
pub mod sandbox;
mod scaling;
mod scraper;
mod site;
mod state;
pub mod status;
pub mod sweeper;
mod traces;
mod watchdog;

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use cpu_shares::CpuShares;
use exporter::Exporter;
use master::Master;
use offpath_control::control_socket::Directive;
use offpath_manifest::{Manifest, Plan};
use offpath_os::poll::{Events, Interest, Poller, Token};
use offpath_os::socket::Listener;
use orchestrator::Orchestrator;
use output::Output;
pub use preflight::probe;
use process::{Process, Role};
use process_table::ProcessTable;
use program::Bounds;
pub use reload::Reader;
use reload::Reloads;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
pub use site::Site;
use state::StateDirectory;
pub use state::default_state_directory;
use sweeper::Sweeper;
use watchdog::Watchdog;

/// Classes of poller tokens.
const SIGNAL: u32 = 0;
const STATUS: u32 = 1;
const PROCESS: u32 = 2;
const HANG_UP: u32 = 3;

/// The least time that functions get to attach.
const START_LIMIT: Duration = Duration::from_secs(30);
/// The same in a part of an app, whose machine may be emulated and a hundred times slower.
const PART_START_LIMIT: Duration = Duration::from_secs(120);
/// How often a process may die before the app has first come up.
const START_ATTEMPTS: u32 = 3;
const START_POLL: Duration = Duration::from_millis(5);
/// The same for a part of an app, which may wait for other machines for as long as it takes.
const PART_POLL: Duration = Duration::from_millis(50);
const ATTACH_HINT: &str = "a function must call the library's `attach` when it starts";
/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

struct Supervisor<'a> {
    plan: Plan,
    processes: Vec<Process>,
    orchestrator: Orchestrator,
    watchdog: Watchdog,
    pins: sandbox::Pins,
    cpu_shares: Option<&'a CpuShares>,
    /// `None` if this machine runs no gateway.
    master: Option<Master>,
    reloads: Reloads<'a>,
    rollouts: rollout::Rollouts,
    history: output::History,
    url: Option<String>,
    metrics_url: String,
    /// `host` or `dpu`.
    side: &'static str,
    poller: Poller,
    /// Whether other machines run the rest of the app.
    is_part: bool,
    /// When the functions were started.
    released: Option<Instant>,
    /// Whether the app has come up.
    started: bool,
    serial: u64,
}

#[derive(Clone, Copy)]
pub struct Places<'a> {
    /// Where the manifest was read, and will be again.
    pub manifest_file: &'a Path,
    pub state_directory: &'a Path,
}

/// Serves `manifest`, or with a checked `site` a part of it, until SIGINT or SIGTERM. SIGHUP
/// reloads what `read_again` gives.
pub fn up(
    manifest: &Manifest,
    read_again: Reader,
    site: Option<&Site>,
    metrics: &exporter::Options,
    places: Places,
) -> Result<()> {
    let state_directory = places.state_directory;
    offpath_os::hide_memory()?;
    for resource in [Resource::Nofile, Resource::Memlock] {
        let limit = getrlimit(resource);
        let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
    }

    let poller = Poller::new()?;
    let signals = catch(&[SIGINT, SIGTERM], &poller, SIGNAL)?;
    let hang_ups = catch(&[SIGHUP], &poller, HANG_UP)?;

    let state = StateDirectory::lock(state_directory)?;
    let plan = manifest.plan()?;
    preflight::check(&plan, site)?;
    // Dropped in the other order, so that nobody is left to print.
    let mut output = Output::capture()?;
    let cpu_shares = plan.keeps_tenants_apart.then(|| CpuShares::open(&plan)).flatten();
    let sweeper = Sweeper::start(cpu_shares.as_ref().map(|it| &*it.folder))?;
    let bounds = Bounds { places, mark: sweeper.mark, cpu_shares: cpu_shares.as_ref() };
    let ProcessTable { mut processes, elastic, url } =
        process_table::draw_up(manifest, &plan, site, bounds, &mut output)?;
    let orchestrator = Orchestrator::new(&plan, elastic, state_directory)?;
    let master = Master::start(&plan, &mut processes)?;
    let status = state.listen()?;
    poller.add(&status, Token::new(STATUS, 0), Interest::Input)?;
    let exporter = Exporter::start(metrics, state_directory, &plan)?;
    let mut supervisor = Supervisor {
        metrics_url: exporter.url.clone(),
        side: if site.is_some_and(Site::is_dpu) { "dpu" } else { "host" },
        rollouts: rollout::Rollouts::new(&plan),
        history: output.history.clone(),
        plan,
        processes,
        orchestrator,
        watchdog: Watchdog::default(),
        pins: sandbox::Pins::new(places.manifest_file)?,
        cpu_shares: cpu_shares.as_ref(),
        master,
        reloads: Reloads::new(manifest, read_again),
        url,
        poller,
        is_part: site.is_some(),
        released: None,
        started: false,
        serial: 0,
    };
    let outcome = supervisor.run(&status, &hang_ups).map(|()| supervisor.drain(&signals));
    supervisor.stop();
    outcome
}

/// A stream that gets a byte for each of these signals.
fn catch(signals: &[i32], poller: &Poller, class: u32) -> Result<UnixStream> {
    let (caught, raise) = UnixStream::pair()?;
    for signal in signals {
        signal_hook::low_level::pipe::register(*signal, raise.try_clone()?)?;
    }
    poller.add(&caught, Token::new(class, 0), Interest::Input)?;
    Ok(caught)
}

fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

impl Supervisor<'_> {
    fn longest_deadline(&self) -> Duration {
        self.plan.routes.iter().map(|route| route.deadline).max().unwrap_or_default()
    }

    /// A start may take as long as a request will wait for it. Calls inherit their deadlines, so
    /// any route may be waiting for any function.
    fn start_limit(&self) -> Duration {
        self.longest_deadline().max(if self.is_part { PART_START_LIMIT } else { START_LIMIT })
    }

    /// Notices what has died or hangs, and starts what is due.
    fn supervise(&mut self) {
        let mut hung = Vec::new();
        for (index, process) in self.processes.iter_mut().enumerate() {
            process.supervise(&self.poller, Token::new(PROCESS, index));
            for (function, notice) in process.notices.drain(..) {
                self.orchestrator.hear(function, notice);
                self.rollouts.hear(function, notice);
            }
            hung.append(&mut process.hung);
        }
        hung.sort_by_key(|(function, replica, _)| (*function, *replica));
        hung.dedup();
        hung.into_iter()
            .for_each(|(function, replica, hang)| self.replace_hung(function, replica, hang));
        self.watch();
        self.rollouts.supervise();
        let time_limit = self.start_limit();
        self.orchestrator.supervise(&self.poller, time_limit);
    }

    fn run(&mut self, status: &Listener, mut hang_ups: &UnixStream) -> Result<()> {
        let (mut events, began) = (Events::default(), Instant::now());
        let had_terminal = has_terminal();
        loop {
            self.supervise();
            let timeout = if self.started {
                self.master.iter_mut().for_each(|it| it.supervise(&self.plan, &mut self.processes));
                let round = self.master.as_ref().and_then(Master::next_round);
                let round = round
                    .into_iter()
                    .chain(self.orchestrator.next_due())
                    .chain([self.watchdog.next_round]);
                let next = self.processes.iter().filter_map(Process::starts_at).chain(round).min();
                next.map(|next| next.saturating_duration_since(Instant::now()))
            } else {
                self.advance_start(began)?;
                Some(if self.is_part { PART_POLL } else { START_POLL })
            };
            self.poller.wait(&mut events, timeout)?;
            while let Some(event) = events.pop() {
                match event.token.class {
                    SIGNAL => return Ok(()),
                    // A true hang-up ends the app, as it does any program.
                    HANG_UP if had_terminal && !has_terminal() => return Ok(()),
                    HANG_UP => {
                        let _ = hang_ups.read(&mut [0; 64]);
                        match self.reload(&[]) {
                            Ok(()) => tracing::warn!("reloaded"),
                            Err(refusal) => tracing::warn!("{refusal}"),
                        }
                    }
                    STATUS => self.answer(status),
                    _ => {}
                }
            }
        }
    }

    /// Functions start once their agents have an engine, and the gateway last, so that its first
    /// client finds every function there.
    fn advance_start(&mut self, began: Instant) -> Result<()> {
        // A function may give up on a slow DPU and try again, so only its short lives count.
        let deaths = |it: &Process| {
            if it.role == Role::Function { it.restarts.failures } else { it.restarts.count }
        };
        if let Some(failing) = self.processes.iter().find(|it| deaths(it) >= START_ATTEMPTS) {
            bail!("{failing} failed {START_ATTEMPTS} times while starting; its output is above");
        }
        if let Some(name) = self.orchestrator.failing(START_ATTEMPTS) {
            bail!(
                "function {name} failed {START_ATTEMPTS} times while starting; its output is above"
            );
        }
        let censuses = self.take_snapshot(Directive::Count);
        let missing = self.missing(&censuses);
        // Engines are not ready before the gateway has connected, so they are not waited for.
        for (first, then) in [(Role::Agent, Role::Function), (Role::Function, Role::Gateway)] {
            if missing.iter().any(|index| self.processes[*index].role == first)
                || first == Role::Function && self.orchestrator.missing().is_some()
            {
                break;
            }
            self.orchestrator.release();
            self.released.get_or_insert_with(|| {
                self.rollouts.begin();
                Instant::now()
            });
            self.processes.iter_mut().filter(|it| it.role == then).for_each(Process::release);
        }
        let limit = self.start_limit();
        if let Some((name, released)) = self.orchestrator.missing().zip(self.released) {
            let seconds = limit.as_secs();
            ensure!(
                released.elapsed() <= limit,
                "function {name} was not ready after {seconds} s; {ATTACH_HINT}"
            );
            return Ok(());
        }
        let is_late = |process: &Process| match process.role {
            Role::Function => self.released.is_some_and(|it| it.elapsed() > limit),
            _ => !self.is_part && began.elapsed() > limit,
        };
        match missing.last().map(|index| &self.processes[*index]) {
            None => {
                self.started = true;
                match &self.url {
                    Some(url) => println!("offpath: serving {url}"),
                    None if self.is_part => println!("offpath: running this machine's part"),
                    None => println!("offpath: running; the app has no routes"),
                }
            }
            Some(late) if is_late(late) => {
                let hint = match late.role {
                    Role::Function => ATTACH_HINT,
                    _ => "what it waits for is in the output above",
                };
                bail!("{late} was not ready after {} s; {hint}", limit.as_secs());
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn stop(&mut self) {
        let give_up = Instant::now() + GRACE;
        // In this order nobody sees a peer die, and so nobody complains of it.
        for role in [Role::Gateway, Role::Function, Role::Lambdas, Role::Engine, Role::Agent] {
            let mut group: Vec<_> =
                self.processes.iter_mut().filter(|it| it.role == role).collect();
            group.iter().for_each(|process| process.signal(Signal::TERM));
            if role == Role::Function {
                self.rollouts.stop();
                self.orchestrator.finish_by(give_up);
            }
            group.iter_mut().for_each(|process| process.finish_by(give_up));
        }
    }
}
