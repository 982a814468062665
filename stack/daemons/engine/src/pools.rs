//! How an engine that has just started learns of its node's pools.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::{Duration, Instant};

use offpath_channel::End;
use offpath_channel::handshake::expect_channel;
use offpath_control::attach::{Answer, Credential, dial, only_fd};
use offpath_control::control_socket::Boot;
use offpath_fabric::{Memory, Region};
use offpath_manifest::{Manifest, Plan};

const RETRY: Duration = Duration::from_millis(50);
/// An agent that is restarting is no news, so speak only once it has taken this long.
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// Waits for the agent, whose host may yet be booting. Returns the pools and the agent's channel.
pub(crate) fn await_agent(plan: &Plan, boot: &Boot<Manifest>) -> io::Result<(Vec<Region>, End)> {
    let address = &boot.addresses[usize::from(boot.node)].agent;
    let mut complain_at = Some(Instant::now() + TIME_LIMIT);
    loop {
        match ask_agent(address, plan, boot) {
            Ok(answer) => return Ok(answer),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(io::Error::other(format!("the agent at {address} refused: {error}")));
            }
            Err(error) if complain_at.take_if(|when| Instant::now() > *when).is_some() => {
                tracing::warn!("still trying to reach the agent at {address}: {error}");
            }
            Err(_) => thread::sleep(RETRY),
        }
    }
}

fn ask_agent(address: &str, plan: &Plan, boot: &Boot<Manifest>) -> io::Result<(Vec<Region>, End)> {
    let proof = boot.key.engine_proof(boot.node);
    let connection = dial(address, Credential::Engine { proof, fresh: true })?;
    let mut regions = Vec::new();
    loop {
        match connection.recv()? {
            (Answer::Pool(tenant), fds) => {
                let memory = Memory::Shared(match boot.windows.get(&tenant) {
                    Some(window) => offpath_os::shm::open_window(window)?,
                    None => only_fd(fds)?,
                });
                regions.push(Region { tenant, layout: plan.tenant(tenant).layout, memory });
            }
            (Answer::Export(tenant, export), _) => {
                let memory = Memory::Exported(export);
                regions.push(Region { tenant, layout: plan.tenant(tenant).layout, memory });
            }
            answer => return Ok((regions, expect_channel(&connection, answer)?)),
        }
    }
}
