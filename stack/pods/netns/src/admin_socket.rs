//! The daemon's socket, through which the commands and the CNI plugin reach it.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use offpath_control::admin::{self, Failure};
use offpath_os::socket::{Connection, Listener};
use serde::{Deserialize, Serialize};

use crate::accept_loop;
use crate::daemon::Event;
use crate::status::Status;
use crate::values::{Intercept, Pair, Side};

pub const DEFAULT_FOLDER: &str = "/run/offpath-netns";
/// A daemon that is joining many pairs on a slow DPU takes a while to get to a request.
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub pair: Pair,
    pub netns: PathBuf,
    pub address: Option<Ipv4Addr>,
    pub intercept: Option<Intercept>,
    /// The side that the half was meant for, if its maker said.
    pub side: Option<Side>,
    /// The pod's Kubernetes namespace. Halves of different ones are never joined.
    pub realm: Option<String>,
    /// The id of the pod's sandbox.
    pub container: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Join(Join),
    Leave(Pair),
    /// Has this sandbox's half leave, if it is one.
    Delete(String),
    Status,
}

/// Every request that succeeds is answered with the status after it.
pub type Answer = Result<Status, String>;

/// No daemon listens.
#[derive(Debug)]
pub struct Absent(PathBuf, io::Error);

impl fmt::Display for Absent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cure = match self.1.kind() {
            io::ErrorKind::PermissionDenied => "run this as root",
            _ => "start `offpath-netns daemon` with that state directory",
        };
        write!(f, "no daemon answers in {}: {}; {cure}", self.0.display(), self.1)
    }
}

impl std::error::Error for Absent {}

/// A socket's address is short, and the folder's path may not be.
fn address(folder: &File) -> String {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd())
}

/// Makes the folder this daemon's alone, for as long as the result lives.
pub fn claim(folder: &Path) -> Result<File> {
    let make = || {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        File::open(folder)
    };
    let name = folder.display();
    let lock = make().with_context(|| format!("cannot make {name}; choose another --state-dir"))?;
    ensure!(lock.try_lock().is_ok(), "a daemon already runs in {name}; choose another --state-dir");
    Ok(lock)
}

/// Passes a request to the daemon's loop.
pub fn consult(events: &Sender<Event>, request: Request) -> Answer {
    let (reply, answer) = channel();
    let _ = events.send(Event::Asked(request, reply));
    answer.recv().unwrap_or_else(|_| Err("the daemon is stopping".into()))
}

pub fn open(folder: &File, events: Sender<Event>) -> Result<()> {
    let address = address(folder);
    let _ = fs::remove_file(&address);
    let listener = Listener::bind(&address).context("cannot make the daemon's socket")?;
    fs::set_permissions(&address, fs::Permissions::from_mode(0o600))?;
    accept_loop::start(listener, move |client| {
        let handle = |request| consult(&events, request).map_err(Failure::Failed);
        admin::answer(&client, TIME_LIMIT, || Ok(()), handle);
    });
    Ok(())
}

pub fn ask(folder: &Path, request: &Request) -> Result<Status> {
    let daemon = File::open(folder).and_then(|folder| Connection::connect(&address(&folder)));
    let daemon = daemon.map_err(|error| Absent(folder.into(), error))?;
    Ok(admin::ask("the daemon", &daemon, request, TIME_LIMIT)?)
}
