//! What our programs' `main`s share: `tracing`'s events on standard error, and the exit status.

use std::fmt;
use std::process::ExitCode;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Adds targets and their levels, such as `kube=debug`.
const VARIABLE: &str = "OFFPATH_LOG";

/// A mistake of the user's, which gives the exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut line: Writer,
        event: &Event,
    ) -> fmt::Result {
        line.write_str("offpath: ")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

fn start_log() {
    let wanted = std::env::var(VARIABLE).ok().and_then(|it| it.parse::<Targets>().ok());
    let targets =
        Targets::new().with_target("offpath", Level::INFO).with_targets(wanted.unwrap_or_default());
    // If a line cannot be written, the process lives on.
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).event_format(Line);
    tracing_subscriber::registry().with(lines.with_writer(std::io::stderr)).with(targets).init();
}

/// `is_bad_input` picks the errors that count as [`BadInput`] too.
pub fn main_with(
    run: impl FnOnce() -> anyhow::Result<()>,
    is_bad_input: fn(&anyhow::Error) -> bool,
) -> ExitCode {
    start_log();
    let Err(error) = run() else { return ExitCode::SUCCESS };
    tracing::error!("{error:#}");
    ExitCode::from(if error.is::<BadInput>() || is_bad_input(&error) { 2 } else { 1 })
}

pub fn main(run: impl FnOnce() -> anyhow::Result<()>) -> ExitCode {
    main_with(run, |_| false)
}
