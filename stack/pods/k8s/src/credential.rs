//! Lets a function run in a pod of its own.
//!
//! The supervisor starts [`lend`] in the function's place, and so gives it the function's token.
//! That leaves the token in a folder which only the function's pod mounts, where [`take`] finds it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use offpath_control::attach::{AGENT_VARIABLE, TOKEN_VARIABLE};
use offpath_os::socket::Connection;

const FILE: &str = "credential";
const POLL: Duration = Duration::from_millis(100);

pub fn lend(folder: &Path) -> Result<()> {
    let variable = |name| {
        env::var(name).ok().with_context(|| format!("{name} is not set; `offpathd up` runs this"))
    };
    let credential = format!("{}\n{}", variable(AGENT_VARIABLE)?, variable(TOKEN_VARIABLE)?);
    // Each replica writes the same, and a reader never sees half of it.
    let draft = folder.join(format!("{FILE}.{}", std::process::id()));
    fs::write(&draft, credential)
        .and_then(|()| fs::rename(&draft, folder.join(FILE)))
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    // While this lives, the supervisor is ready only if the real function is attached.
    loop {
        thread::park();
    }
}

/// A credential outlasts its agent, so it counts only while that listens.
fn live_credential(folder: &Path) -> Option<(String, String)> {
    let credential = fs::read_to_string(folder.join(FILE)).ok()?;
    let (agent, token) = credential.split_once('\n')?;
    Connection::connect(agent).is_ok().then(|| (agent.into(), token.into()))
}

pub fn take(folder: &Path, command: &[OsString]) -> Result<()> {
    if live_credential(folder).is_none() {
        tracing::info!(
            "waiting for this node's agent to leave a credential in {}",
            folder.display()
        );
    }
    let (agent, token) = loop {
        match live_credential(folder) {
            Some(credential) => break credential,
            None => thread::sleep(POLL),
        }
    };
    let (program, arguments) = command.split_first().context("no program to run")?;
    let mut function = Command::new(program);
    function.args(arguments).env(AGENT_VARIABLE, agent).env(TOKEN_VARIABLE, token);
    Err(function.exec()).with_context(|| format!("cannot run {}", program.display()))
}
