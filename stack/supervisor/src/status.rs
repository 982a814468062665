//! What `offpath status` shows.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use offpath_control::lifeline::Census;
use offpath_os::socket::Listener;
use offpath_wire::{NodeId, TenantId};
use serde::{Deserialize, Serialize};

pub use crate::process::Role;
use crate::process::{Job, Process};
use crate::{Supervisor, state};

/// How long to wait for daemons, which may be stopped or starting.
const CENSUS_PATIENCE: Duration = Duration::from_millis(250);
const QUERY_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// The supervisor's.
    pub pid: u32,
    pub url: Option<String>,
    /// Whether every process is up and attached.
    pub ready: bool,
    pub processes: Vec<ProcessStatus>,
    pub pools: Vec<PoolStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub name: String,
    pub role: Role,
    pub node: String,
    /// `None` between lives.
    pub pid: Option<u32>,
    pub restarts: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub tenant: String,
    pub node: String,
    pub total: u32,
    /// Neither free nor posted for receive. `None` if a daemon of the node did not answer.
    pub in_use: Option<u32>,
}

/// Asks the deployment that runs in `state_directory`.
pub fn query(state_directory: &Path) -> Result<Status> {
    let connection = state::connect(state_directory)?;
    connection.set_timeout(QUERY_PATIENCE)?;
    let (_, fds) = connection.recv::<()>().context("the supervisor does not answer")?;
    Ok(offpath_control::parcel::open(fds)?)
}

impl Supervisor {
    /// Each process's answer, in the order of `self.processes`.
    pub(crate) fn take_census(&mut self) -> Vec<Option<Census>> {
        self.serial += 1;
        let (serial, limit) = (self.serial, Instant::now() + CENSUS_PATIENCE);
        self.processes.iter().for_each(|process| process.ask_census(serial));
        self.processes.iter_mut().map(|process| process.await_census(serial, limit)).collect()
    }

    /// The processes that are not ready.
    pub(crate) fn missing(&self, censuses: &[Option<Census>]) -> Vec<usize> {
        let mut attached: Vec<_> = censuses.iter().flatten().flat_map(|it| &it.instances).collect();
        let mut is_ready = |process: &Process, census: &Option<Census>| match process.job {
            Job::Daemon { .. } => census.as_ref().is_some_and(|census| census.ready),
            Job::Function(_) if process.pid().is_none() => process.is_finished(),
            Job::Function(id) => attached
                .iter()
                .position(|it| **it == id)
                .map(|at| attached.swap_remove(at))
                .is_some(),
        };
        (0..censuses.len()).filter(|at| !is_ready(&self.processes[*at], &censuses[*at])).collect()
    }

    fn in_use(&self, censuses: &[Option<Census>], tenant: TenantId, node: NodeId) -> Option<u32> {
        let on_node = self.processes.iter().zip(censuses).filter(|(it, _)| it.node == node);
        let answers = on_node.filter_map(|(_, census)| census.as_ref());
        let find = |counts: &[(TenantId, u32)]| Some(counts.iter().find(|it| it.0 == tenant)?.1);
        let taken = answers.clone().find_map(|census| find(&census.taken))?;
        // Two processes count at slightly different moments, so under load this is approximate.
        Some(taken.saturating_sub(answers.clone().find_map(|census| find(&census.posted))?))
    }

    fn status(&mut self) -> Status {
        let censuses = self.take_census();
        let process = |process: &Process| ProcessStatus {
            name: process.name.clone(),
            role: process.role,
            node: self.plan.node_name(process.node).into(),
            pid: process.pid(),
            restarts: process.restarts,
        };
        let mut pools = Vec::new();
        for (node, name) in (0..).zip(&self.plan.nodes) {
            pools.extend(self.plan.pools_on(node).map(|(id, tenant)| PoolStatus {
                tenant: tenant.name.clone(),
                node: name.clone(),
                total: tenant.layout.buffers,
                in_use: self.in_use(&censuses, id, node),
            }));
        }
        Status {
            pid: std::process::id(),
            url: self.url.clone(),
            ready: self.started && self.missing(&censuses).is_empty(),
            processes: self.processes.iter().map(process).collect(),
            pools,
        }
    }

    pub(crate) fn answer_status(&mut self, listener: &Listener) {
        let allowed = [0, rustix::process::geteuid().as_raw()];
        if let Ok(connection) = listener.accept()
            && connection.peer_user().is_ok_and(|user| allowed.contains(&user))
            && let Ok(parcel) = offpath_control::parcel::pack(&self.status())
        {
            let _ = connection.try_send(&(), &[rustix::fd::AsFd::as_fd(&parcel)]);
        }
    }
}
