//! The socket on which a running app takes requests, and its client.

use std::io::{self, BufRead, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use offpath_control::admin::Failure::{self, Refused};
use offpath_control::control_socket::Weight;
use offpath_manifest::Tenant;
use offpath_os::socket::Listener;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::state::StateDirectory;
use crate::{Supervisor, sandbox, state};

/// Long enough for a reload, in which functions start on machines that may be emulated.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
/// A client speaks as soon as it has connected, and nothing is restarted while we wait for it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Each that changes something is answered with the status after it.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    /// In Prometheus's text format.
    Metrics,
    /// Reads the manifest again. Every worker serves the new routes before the answer.
    Reload,
    /// The same, and these functions start anew even if their code seems the same.
    Restart(Vec<String>),
    /// The points that traced calls have lately passed on this machine.
    Traces,
    /// The latest lines of output, from this number on.
    Logs(u64),
    /// Changes a tenant's weight until the app ends.
    Weigh {
        tenant: String,
        weight: u32,
    },
}

/// Asks the app that runs in `state_directory`.
pub fn ask<T: serde::de::DeserializeOwned>(state_directory: &Path, request: &Request) -> Result<T> {
    let connection = state::connect(state_directory)?;
    Ok(offpath_control::admin::ask("the supervisor", &connection, request, ANSWER_TIMEOUT)?)
}

fn answer(listener: &Listener, handle: impl FnOnce(Request) -> Result<Value, Failure>) {
    let Ok(client) = listener.accept() else { return };
    let is_operator = |pid| pid == std::process::id() || sandbox::is_unconfined(pid);
    let admit = || match client.peer_process() {
        Ok(pid) if is_operator(pid as u32) => Ok(()),
        _ => Err(Refused("a function may not inspect or change its app".into())),
    };
    offpath_control::admin::answer(&client, REQUEST_TIMEOUT, admit, handle);
}

/// Holds the state directory for the parent process, which runs an app on other machines.
///
/// It prints an empty line once it has the lock, listens once it has read one, and prints
/// another. Then it prints each request and reads its outcome, as lines of JSON, until its input
/// ends.
pub fn proxy(state_directory: &Path) -> Result<()> {
    let (state, input) = (StateDirectory::lock(state_directory)?, io::stdin());
    let exchange = |line: &str| {
        writeln!(io::stdout(), "{line}")?;
        input.lock().lines().next().unwrap_or(Err(io::Error::other("the app is stopping")))
    };
    if exchange("").is_err() {
        return Ok(());
    }
    let listener = state.listen()?;
    writeln!(io::stdout())?;
    loop {
        let mut watched =
            [PollFd::new(&input, PollFlags::IN), PollFd::new(&listener, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, None)).context("cannot wait")?;
        if !watched[0].revents().is_empty() {
            return Ok(());
        }
        answer(&listener, |request| {
            serde_json::from_str(&exchange(&json!(request).to_string())?)
                .map_err(io::Error::from)?
        });
    }
}

impl Supervisor<'_> {
    pub(crate) fn answer(&mut self, listener: &Listener) {
        answer(listener, |request| {
            match request {
                Request::Status => {}
                Request::Metrics => return Ok(self.metrics().into()),
                Request::Reload => self.reload(&[])?,
                Request::Restart(functions) => self.reload(&functions)?,
                Request::Traces => return Ok(self.traces()),
                Request::Logs(first) => return Ok(json!(self.history.since(first))),
                Request::Weigh { tenant, weight } => {
                    self.weigh(&tenant.trim().to_lowercase(), weight)?
                }
            }
            Ok(json!(self.status()))
        });
    }

    pub(crate) fn weigh(&mut self, name: &str, weight: u32) -> Result<(), Failure> {
        let (least, most) = Tenant::WEIGHTS.into_inner();
        if !Tenant::WEIGHTS.contains(&weight) {
            return Err(Refused(format!("a weight is from {least} to {most}, not {weight}")));
        }
        let Some((tenant, plan)) = (0..).zip(&mut self.plan.tenants).find(|it| it.1.name == name)
        else {
            let known: Vec<_> = self.plan.tenants.iter().map(|it| it.name.as_str()).collect();
            return Err(Refused(format!("no tenant {name:?}; the app has {}", known.join(", "))));
        };
        plan.weight = weight;
        if let Some(Err(error)) = self.cpu_shares.map(|it| it.weigh(&self.plan)) {
            tracing::warn!("cannot change the shares of CPU time: {error}");
        }
        self.processes.iter_mut().for_each(|process| process.weigh(Weight { tenant, weight }));
        Ok(())
    }
}
