//! A cycle-level model of an on-path SmartNIC, after PsPIN and OSMOSIS. See `docs/osmosis.md`.
#![forbid(unsafe_code)]

mod context;
mod error;
mod ingress;
mod kernel;
mod memory;
mod meter;
mod nic;
mod output;
mod packet;
mod packet_list;
mod pcap;
mod scenario;
mod summary;
mod trace;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser};

use crate::error::Error;
use crate::kernel::Kernel;
use crate::nic::Nic;
use crate::output::Output;
use crate::scenario::Source;
use crate::trace::Trace;

/// One cycle is a nanosecond.
type Cycle = u64;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Simulate a scenario, or one kernel alone, and print a summary
    Run(Run),
    /// Compile a kernel to an image that scenarios can name
    Compile { kernel: String, image: PathBuf },
}

#[derive(Args)]
struct Run {
    scenario: Option<PathBuf>,
    /// A C file or a built-in kernel's name, to run as the only tenant
    #[arg(long)]
    kernel: Option<String>,
    /// Packets to replay, in place of the scenario's capture
    #[arg(long)]
    pcap: Option<PathBuf>,
    #[arg(long)]
    seed: Option<u64>,
    /// Write a trace that Perfetto opens
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Write each packet's times as CSV
    #[arg(long)]
    packets: Option<PathBuf>,
    /// Write each tenant's memory, and what it sent, into this folder
    #[arg(long)]
    dump: Option<PathBuf>,
    #[arg(long)]
    json: bool,
}

fn simulate(run: Run) -> Result<(), Error> {
    let source = match (&run.scenario, &run.kernel) {
        (Some(file), None) => Source::read(file)?,
        (None, Some(kernel)) => Source::of_kernel(kernel, run.pcap.is_some()),
        _ => return Err(Error::Input("give either a scenario file or --kernel".into())),
    };
    let mut scenario = source.parse(run.pcap)?;
    scenario.seed = run.seed.unwrap_or(scenario.seed);
    let mut contexts = context::admit(&scenario, &source)?;
    let ingress = ingress::Ingress::new(&scenario)?;

    if let Some(folder) = &run.dump {
        output::make_folder(folder)?;
        for (index, context) in contexts.iter_mut().enumerate() {
            context.sent = Some(Output::create(&folder.join(format!("{index}.egress")))?);
        }
    }
    let kernels = scenario.tenants.iter().map(|tenant| source.folder().join(&tenant.kernel));
    let inputs = run.scenario.into_iter().chain(scenario.pcap.clone()).chain(kernels);
    let create = |file: PathBuf| Output::create_apart_from(&file, inputs.clone());
    let trace =
        Trace::new(run.trace.map(create).transpose()?, run.packets.map(create).transpose()?);

    let (summary, contexts) = Nic::new(&scenario, contexts, ingress, trace).run()?;
    if let Some(folder) = &run.dump {
        contexts.into_iter().enumerate().try_for_each(|(index, it)| it.dump(folder, index))?;
    }
    let text = if run.json { summary.to_json() } else { summary.to_string() };
    writeln!(std::io::stdout(), "{text}").map_err(|it| Error::Failed(format!("cannot print: {it}")))
}

fn compile(kernel: &str, image: PathBuf) -> Result<(), Error> {
    let compiled = Kernel::load(kernel, "".as_ref())?;
    let mut output = Output::create_apart_from(&image, [kernel.into()])?;
    output.write(&compiled.image);
    output.close()
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(run) => simulate(run),
        Command::Compile { kernel, image } => compile(&kernel, image),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("offpath: {error}");
    ExitCode::from(if matches!(error, Error::Input(_)) { 2 } else { 1 })
}
