//! Runs a program with the library, and finds or starts its broker.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fmt, fs, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use offpath_os::socket::Connection;
use offpath_socket_memory::protocol::{self, Question, Reply};
use rustix::process::{PidfdFlags, geteuid, getpid, pidfd_open};
use sha2::{Digest, Sha256};

use crate::BadInput;

const LIBRARY: &str = "liboffpath_socket.so";
const START_TIME: Duration = Duration::from_secs(10);
const TIME_LIMIT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(2);
/// A new broker can lose the address to one that is just exiting.
const LAUNCH_INTERVAL: Duration = Duration::from_millis(500);

/// Abstract addresses belong to a network namespace, so each pod has its own.
pub fn default_address() -> String {
    let instance = Sha256::digest(env::var_os("OFFPATH_STATE_DIR").unwrap_or_default().as_bytes());
    protocol::default_address(geteuid().as_raw(), &hex::encode(&instance[..8]))
}

/// A broker that is there, but stopped or stuck.
#[derive(Debug)]
struct Silent(String);

impl fmt::Display for Silent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the broker at {} does not answer", self.0)
    }
}

impl std::error::Error for Silent {}

fn is_stopped(broker: &Connection) -> bool {
    let stat =
        broker.peer_process().and_then(|pid| fs::read_to_string(format!("/proc/{pid}/stat")));
    stat.is_ok_and(|it| {
        it.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with(['T', 't']))
    })
}

pub fn ask(address: &str, question: Question) -> Result<Reply> {
    let explain = |error: io::Error| match error.kind() {
        ErrorKind::WouldBlock => anyhow!(Silent(address.into())),
        ErrorKind::PermissionDenied => anyhow!("{error}"),
        _ => anyhow!(error).context(format!(
            "no broker answers at {address}; start one with `offpath-socket broker`"
        )),
    };
    let broker = protocol::connect(address).map_err(explain)?;
    let me = matches!(question, Question::Hello).then(|| pidfd_open(getpid(), PidfdFlags::empty()));
    let (me, token) = (me.and_then(Result::ok), env::var(protocol::TOKEN_VARIABLE).ok());
    protocol::tell(&broker, token.as_deref(), question, me.as_ref().map(AsFd::as_fd))
        .map_err(explain)?;
    ensure!(!is_stopped(&broker), Silent(address.into()));
    broker.set_timeout(TIME_LIMIT)?;
    match broker.recv().map_err(explain)?.0 {
        Reply::Refused(why) => bail!("the broker at {address} refuses: {why}"),
        reply => Ok(reply),
    }
}

/// Returns only if it fails.
pub fn run(broker: Option<String>, command: &[OsString]) -> Result<()> {
    let address = broker.unwrap_or_else(default_address);
    let (library, is_default) = (library()?, address == default_address());
    let reply = if is_default { greet_or_start(&address) } else { ask(&address, Question::Hello) };
    let (token, is_paired) = match reply {
        Ok(Reply::Welcome { token, is_paired }) => (token, is_paired),
        Ok(_) => bail!("{address} is no broker"),
        Err(error) if error.is::<Silent>() => {
            tracing::warn!("{error}; connections stay on the kernel until it does");
            Default::default()
        }
        Err(error) => return Err(error),
    };

    // Ours comes last, so that other libraries see the program's calls as they do without it.
    let earlier = env::var_os("LD_PRELOAD").unwrap_or_default();
    let is_other = |path: &&[u8]| !path.is_empty() && !path.ends_with(LIBRARY.as_bytes());
    let others = earlier.as_bytes().split(|byte| b": ".contains(byte)).filter(is_other);
    let preloads = Vec::from_iter(others.chain([library.as_os_str().as_bytes()])).join(&b':');
    let preloads = OsStr::from_bytes(&preloads);
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]).env("LD_PRELOAD", preloads).env_remove(protocol::PAIRED_VARIABLE);
    program.env(protocol::BROKER_VARIABLE, address).env(protocol::TOKEN_VARIABLE, token);
    let error = program.envs(is_paired.then_some((protocol::PAIRED_VARIABLE, "1"))).exec();
    Err(BadInput(format!("cannot run {}: {error}", command[0].display())).into())
}

fn library() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let folder = program.parent().context("this program is in no folder")?;
    let places = [folder.join(LIBRARY), folder.with_file_name("lib").join(LIBRARY)];
    let found = places.into_iter().find(|path| path.is_file());
    let path = found.with_context(|| format!("{LIBRARY} is not beside {}", program.display()))?;
    ensure!(
        !path.as_os_str().as_bytes().iter().any(|byte| b": ".contains(byte)),
        "LD_PRELOAD cannot name {}; move it to a path with no space or colon",
        path.display()
    );
    Ok(path)
}

fn greet_or_start(address: &str) -> Result<Reply> {
    let start = Instant::now();
    let mut next_launch = start;
    loop {
        match ask(address, Question::Hello) {
            Err(error) if error.is::<io::Error>() && start.elapsed() < START_TIME => {}
            reply => return reply,
        }
        if Instant::now() >= next_launch {
            let launched = Command::new(env::current_exe()?).args(["launch", address]).status();
            // With SIGCHLD ignored there is no status to be had.
            ensure!(launched.map_or(true, |status| status.success()), "cannot start a broker");
            next_launch = Instant::now() + LAUNCH_INTERVAL;
        }
        thread::sleep(RETRY);
    }
}

/// The broker may outlive the program, so it holds none of its pipes, terminal or folders.
pub fn launch(address: &str) -> Result<()> {
    offpath_os::fork::withhold_descriptors()?;
    rustix::process::setsid()?;
    let mut broker = Command::new(env::current_exe()?);
    broker.args(["broker", "--transient", "--listen", address]).env_clear().current_dir("/");
    broker.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok(())
}
