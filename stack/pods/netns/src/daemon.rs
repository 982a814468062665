//! One side's daemon. Other threads only wait for things; one loop makes every change.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use crate::binds::BindWatch;
use anyhow::{Context, Result};
use clap::Args;
use offpath_control::ClusterKey;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::admin_socket::{self, Answer, Request};
use crate::link::{self, Link, Message};
use crate::pairs::Pairs;
use crate::values::Side;
use crate::{BadInput, namespace};

/// How often it looks for namespaces that have ended unannounced.
const TICK: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// `host` or `dpu`
    #[arg(long)]
    side: Side,
    /// The DPU's address, where its daemon listens and the host's dials, or `@FILE` that holds it
    #[arg(long, value_name = "IP:PORT", value_parser = link_address)]
    link: SocketAddr,
    /// Holds the cluster key, as 64 hexadecimal digits
    #[arg(long, value_name = "FILE")]
    key_file: PathBuf,
    /// How long pairs stay joined without the other daemon
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = crate::seconds)]
    grace: Duration,
    /// Where to serve /metrics
    #[arg(long, value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
    /// The metrics' label `node`; by default the host name
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Binds are seen in this cgroup and below; by default the first cgroup2 mount
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
}

pub enum Event {
    Asked(Request, Sender<Answer>),
    /// Sockets have been bound or closed. The next such event comes once this one is dropped.
    Binds(Sender<()>),
    LinkUp(Arc<Link>),
    Heard(Arc<Link>, Message),
    LinkDown(Arc<Link>),
}

fn link_address(text: &str) -> Result<SocketAddr, String> {
    let text = match text.strip_prefix('@') {
        Some(file) => {
            offpath_os::text::read_file(file.as_ref(), 4096).map_err(|it| it.to_string())?
        }
        None => text.into(),
    };
    let address = text.trim().parse().ok().filter(|it: &SocketAddr| it.port() != 0);
    address.ok_or("give the DPU's IP address and a port, such as 198.51.100.21:7479".into())
}

fn first_cgroup2_mount() -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let mut mounts = mounts.lines().map(|line| Vec::from_iter(line.split(' ')));
    let mount = mounts.find(|it| it.get(2) == Some(&"cgroup2"));
    Ok(mount.context("cgroup2 is not mounted; mount it, or give --cgroup")?[1].into())
}

fn watch_binds(cgroup: Option<PathBuf>, events: Sender<Event>) -> Result<Arc<BindWatch>> {
    let cgroup = cgroup.map_or_else(first_cgroup2_mount, Ok)?;
    let attached = File::open(&cgroup).map_err(Into::into).and_then(BindWatch::attach);
    let (watch, mut changes) = attached.with_context(|| {
        format!(
            "cannot watch the binds in {}; that takes root, Linux 6.1 and a folder of cgroup2",
            cgroup.display()
        )
    })?;
    thread::spawn(move || {
        while changes.wait().is_ok() {
            // However fast a pod binds, the loop has one event to deal with.
            let (done, dealt_with) = channel();
            let _ = events.send(Event::Binds(done));
            let _ = dealt_with.recv();
        }
    });
    Ok(Arc::new(watch))
}

fn serve_metrics(address: SocketAddr, node: Option<String>, events: Sender<Event>) -> Result<()> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen at {address}; choose another with --metrics"))?;
    let host_name = || rustix::system::uname().nodename().to_string_lossy().into();
    let node = node.unwrap_or_else(host_name);
    let page = move || {
        admin_socket::consult(&events, Request::Status).map(|it| it.metrics(&node).to_string())
    };
    thread::spawn(move || offpath_metrics::serve(&listener, page));
    Ok(())
}

fn grant(pairs: &mut Pairs, request: Request) -> Result<()> {
    match request {
        Request::Join(join) => pairs.add(join),
        Request::Leave(pair) => pairs.remove(&pair),
        Request::Delete(container) => pairs.remove_container(&container),
        Request::Status => Ok(()),
    }
}

fn serve(mut pairs: Pairs, events: &Receiver<Event>, grace: Duration) -> Result<()> {
    let (mut give_up, mut tick) = (Some(Instant::now() + grace), Instant::now() + TICK);
    loop {
        let wake = give_up.map_or(tick, |it| it.min(tick));
        match events.recv_timeout(wake.saturating_duration_since(Instant::now())) {
            Ok(Event::Asked(request, reply)) => {
                let outcome = grant(&mut pairs, request).map_err(|error| format!("{error:#}"));
                let _ = reply.send(outcome.map(|()| pairs.status()));
            }
            Ok(Event::Binds(_done)) => pairs.refresh_ports()?,
            Ok(Event::LinkUp(link)) => {
                tracing::info!("linked to the daemon at {}", link.underlay.remote);
                give_up = None;
                pairs.set_link(Some(link));
            }
            Ok(Event::Heard(link, message)) if pairs.uses(&link) => pairs.hear(message),
            Ok(Event::LinkDown(link)) if pairs.uses(&link) => {
                tracing::warn!("lost the daemon at {}", link.underlay.remote);
                give_up = Some(Instant::now() + grace);
                pairs.set_link(None);
            }
            Ok(Event::Heard(..) | Event::LinkDown(_)) | Err(_) => {}
        }
        let now = Instant::now();
        if give_up.take_if(|it| *it <= now).is_some() {
            pairs.separate_unmatched();
        }
        if tick <= now {
            pairs.tidy();
            tick = Instant::now() + TICK;
        }
    }
}

/// Runs until a signal ends the process. There is nothing to do then: traffic is to go on, the
/// records are always current, and the kernel detaches the programs.
pub fn run(options: Options, folder: &Path) -> Result<()> {
    offpath_os::hide_memory()?;
    let key = ClusterKey::read(&options.key_file).map_err(BadInput)?;
    namespace::run(&["ip", "-Version"], Stdio::null(), "")?;
    namespace::run(&["nft", "--version"], Stdio::null(), "")?;
    // Each half takes two descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let (sender, events) = channel();
    let watch = watch_binds(options.cgroup, sender.clone())?;
    let lock = admin_socket::claim(folder)?;
    if let Some(address) = options.metrics {
        serve_metrics(address, options.node, sender.clone())?;
    }
    let pairs = Pairs::adopt(options.side, folder, watch)?;
    link::start(options.side, options.link, key, sender.clone())?;
    admin_socket::open(&lock, sender)?;
    serve(pairs, &events, options.grace)
}
