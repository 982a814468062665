//! `serve`: the lambdas of a manifest on their port, with no gateway and no fabric.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use offpath_lambda_runtime::{Set, Versions};
use offpath_lambda_sandbox::Sandbox;
use offpath_manifest::{Diagnostic, Lambdas, Plan, WaitPolicy};
use offpath_metrics::Page;
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::serving::{Remote, Serving};
use crate::{address, announce, cores, load, ports};

const DEFAULT_LISTEN: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 4780);

#[derive(clap::Args)]
pub struct Options {
    /// An app's manifest, of which only the lambdas are served
    manifest: PathBuf,
    /// Where to take packets; by default as the manifest says, or else 127.0.0.1:4780
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    listen: Option<SocketAddrV4>,
    /// udp, memif:SOCKET, af_packet:INTERFACE or mlx5:DEVICE
    #[arg(long)]
    port: Option<String>,
    /// Where unmatched packets go: the address of a UDP server, or a second DPDK device
    #[arg(long)]
    host: Option<String>,
    /// How many cores serve, each with its own copy of every lambda's globals
    #[arg(long, value_name = "COUNT")]
    cores: Option<u16>,
    /// Where to serve /metrics
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    metrics: Option<SocketAddrV4>,
    /// What to do when there is no request; by default the manifest's `network.wait`
    #[arg(long, ignore_case = true, value_parser = wait_policy())]
    wait: Option<WaitPolicy>,
}

fn wait_policy() -> impl TypedValueParser<Value = WaitPolicy> {
    PossibleValuesParser::new(["auto", "sleep", "yield", "spin", "poll"])
        .try_map(|word| serde_json::from_value::<WaitPolicy>(word.to_lowercase().into()))
}

impl Options {
    fn plan(&self) -> Result<Plan> {
        // The app's other functions need not be on this machine.
        let mut manifest = offpath_manifest::load_part(&self.manifest, None)?;
        let table = &mut manifest.lambdas;
        table.port = self.port.clone().or(table.port.take());
        table.host = self.host.clone().or(table.host.take());
        table.cores = self.cores.or(table.cores);
        let default = table.device().is_none().then_some(DEFAULT_LISTEN);
        table.listen = self.listen.or(table.listen).or(default);
        let plan = manifest.plan()?;
        let none = "no function is a lambda; give one a key such as `lambda = \"web.c\"`";
        ensure!(!plan.lambdas.is_empty(), Diagnostic::of_file(&self.manifest, none));
        Ok(plan)
    }
}

fn load(plan: &Plan, sandbox: &Sandbox, running: &Versions) -> Result<Vec<Set>> {
    load::sets(plan, sandbox, running, |file| Ok(offpath_lambda_compiler::load(file, &[])?))
}

/// What stays the same for as long as the process lives.
struct Server {
    options: Options,
    sandbox: Sandbox,
    table: Lambdas,
    listen: Option<SocketAddrV4>,
    metrics: Option<SocketAddr>,
    /// Of each core.
    remotes: Vec<Remote>,
}

impl Server {
    fn event(&self, name: &str, plan: &Plan) -> Value {
        let ids = BTreeMap::from_iter(plan.lambdas.iter().map(|it| (&it.name, it.id)));
        json!({ "event": name, "listen": self.listen, "metrics": self.metrics, "lambdas": ids })
    }

    fn swap(&self) -> Result<Value> {
        let file = &self.options.manifest;
        // Opening a pipe again would wait for good.
        ensure!(!file.exists() || file.is_file(), "{} is not a regular file", file.display());
        let plan = self.options.plan()?;
        ensure!(
            plan.runtime.has_ports_of(&self.table),
            "`listen`, `port`, `host` and `cores` of [lambdas] change only with a restart"
        );
        let running = self.remotes[0].with(|runtime| runtime.versions())?;
        cores::swap(&self.remotes, load(&plan, &self.sandbox, &running)?.into_iter())?;
        Ok(self.event("swapped", &plan))
    }

    fn swap_at(&self, mut hang_ups: Signals) {
        for _ in hang_ups.forever() {
            announce(&self.swap().unwrap_or_else(|error| {
                tracing::warn!("the lambdas stay as they were: {error:#}");
                json!({ "event": "refused", "error": format!("{error:#}") })
            }));
        }
    }
}

fn export(listener: &TcpListener, page: Page, remotes: Vec<Remote>) {
    offpath_metrics::serve(listener, move || {
        let first =
            remotes[0].with(|runtime| runtime.counts()).map_err(|error| error.to_string())?;
        let counts = cores::add_counts(&remotes[1..], first);
        let mut page = page.clone();
        counts.report(&mut page);
        Ok(page.to_string())
    });
}

pub fn run(options: Options) -> Result<()> {
    // One that comes while the lambdas load is kept for later.
    let hang_ups = Signals::new([SIGHUP])?;
    let plan = options.plan()?;
    ports::check(&plan.runtime)?;
    let bind = |at| TcpListener::bind(at).with_context(|| format!("cannot serve metrics on {at}"));
    let listener = options.metrics.map(bind).transpose()?;
    let sandbox = Sandbox::new()?;
    let sets = load(&plan, &sandbox, &Versions::new())?;

    // From here on, there are ports to close.
    let mut stops = Signals::new([SIGINT, SIGTERM])?;
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let wait = options.wait.unwrap_or(plan.network.wait).resolve(plan.runtime.cores() < cpus);
    let (runtime, others) = cores::start(&plan.runtime, sets, wait)?;
    let ((serving, remote), listen) = (Serving::new()?, runtime.address());
    let remotes = [std::slice::from_ref(&remote), &others.remotes].concat();

    let metrics = listener.as_ref().map(TcpListener::local_addr).transpose()?;
    if let Some(listener) = listener {
        let page = Page::on(plan.node_name(plan.lambda_home.expect("there are lambdas")));
        let remotes = remotes.clone();
        thread::Builder::new().spawn(move || export(&listener, page, remotes))?;
    }
    let table = plan.runtime.clone();
    let server = Server { options, sandbox, table, listen, metrics, remotes };
    announce(&server.event("ready", &plan));
    thread::Builder::new().spawn(move || server.swap_at(hang_ups))?;
    thread::Builder::new().spawn(move || stops.forever().for_each(|_| remote.stop()))?;
    Ok(serving.run(runtime, wait, |_, _| ())?)
}
