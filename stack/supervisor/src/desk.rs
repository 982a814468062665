//! The socket on which a running supervisor takes requests, and its clients.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use offpath_control::lifeline::Weight;
use offpath_control::parcel;
use offpath_manifest::Tenant;
use offpath_os::socket::{Connection, Listener};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::status::Status;
use crate::{Supervisor, sandbox, state};

const CLIENT_PATIENCE: Duration = Duration::from_secs(10);
/// A client speaks as soon as it has connected, and nothing is restarted while we wait for it.
const DESK_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum Request {
    Status,
    Metrics,
    Reload,
    Weigh { tenant: String, weight: u32 },
}

/// The request was wrong, and nothing has changed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Asks the deployment that runs in `state_directory`.
pub fn status(state_directory: &Path) -> Result<Status> {
    ask(state_directory, &Request::Status)
}

/// In Prometheus's text format.
pub fn metrics(state_directory: &Path) -> Result<String> {
    ask(state_directory, &Request::Metrics)
}

/// Changes a tenant's weight until the app ends.
pub fn weigh(state_directory: &Path, tenant: &str, weight: u32) -> Result<Status> {
    ask(state_directory, &Request::Weigh { tenant: tenant.trim().to_lowercase(), weight })
}

/// Has the app read its manifest again. Every worker serves the new routes once this returns.
pub fn reload(state_directory: &Path) -> Result<Status> {
    ask(state_directory, &Request::Reload)
}

fn ask<T: DeserializeOwned>(state_directory: &Path, request: &Request) -> Result<T> {
    let connection = state::connect(state_directory)?;
    connection.set_timeout(CLIENT_PATIENCE)?;
    // If we are refused unheard, the connection is reset ahead of the answer.
    let _ = connection.send(request, &[]);
    let answer = match connection.recv::<Result<(), Refusal>>() {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => connection.recv(),
        answer => answer,
    };
    let (outcome, fds) = answer.context("the supervisor does not answer")?;
    outcome?;
    Ok(parcel::open(fds)?)
}

impl Supervisor<'_> {
    pub(crate) fn answer(&mut self, listener: &Listener) {
        let Ok(connection) = listener.accept() else { return };
        let _ = match self.handle(&connection) {
            Ok(parcel) => connection.try_send(&Ok::<_, Refusal>(()), &[parcel.as_fd()]),
            Err(refusal) => connection.try_send(&Err::<(), _>(refusal), &[]),
        };
    }

    fn handle(&mut self, connection: &Connection) -> Result<OwnedFd, Refusal> {
        let allowed = [0, rustix::process::geteuid().as_raw()];
        if !connection.peer_user().is_ok_and(|user| allowed.contains(&user)) {
            return Err(Refusal("the app belongs to another user".into()));
        }
        let is_operator = |pid| pid == std::process::id() || sandbox::is_unconfined(pid);
        if !connection.peer_process().is_ok_and(|pid| is_operator(pid as u32)) {
            return Err(Refusal("a function may not inspect or change its app".into()));
        }
        let request = connection.set_timeout(DESK_PATIENCE).and_then(|()| connection.recv());
        let parcel = match request.map_err(|error| Refusal(error.to_string()))?.0 {
            Request::Status => parcel::pack(&self.status()),
            Request::Metrics => parcel::pack(&self.metrics()),
            Request::Reload => {
                self.reload()?;
                parcel::pack(&self.status())
            }
            Request::Weigh { tenant, weight } => {
                self.weigh(&tenant, weight)?;
                parcel::pack(&self.status())
            }
        };
        parcel.map_err(|error| Refusal(error.to_string()))
    }

    pub(crate) fn weigh(&mut self, name: &str, weight: u32) -> Result<(), Refusal> {
        let (least, most) = Tenant::WEIGHTS.into_inner();
        if !Tenant::WEIGHTS.contains(&weight) {
            return Err(Refusal(format!("a weight is from {least} to {most}, not {weight}")));
        }
        let Some((tenant, plan)) = (0..).zip(&mut self.plan.tenants).find(|it| it.1.name == name)
        else {
            let known: Vec<_> = self.plan.tenants.iter().map(|it| it.name.as_str()).collect();
            return Err(Refusal(format!("no tenant {name:?}; the app has {}", known.join(", "))));
        };
        plan.weight = weight;
        if let Some(Err(error)) = self.cpu_shares.map(|it| it.weigh(&self.plan)) {
            offpath_os::say!("cannot change the shares of CPU time: {error}");
        }
        self.processes.iter_mut().for_each(|process| process.weigh(Weight { tenant, weight }));
        Ok(())
    }
}
