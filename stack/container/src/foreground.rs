//! Containers that last for as long as the caller waits.
//!
//! Programs get the caller's streams and environment, and start in the caller's directory or at the
//! root of an image. The first SIGINT or SIGTERM reaches one as SIGTERM, and the second kills it.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::{Bundle, Container, Runtime, Task, Tether, View};

const NAME: &str = "container";
/// In the folder of a held container.
const ENTRANCE: &str = "entrance.json";
const FAILED: &str = "the container failed; the runtime's output is above";

#[derive(Serialize, Deserialize)]
struct Entrance {
    bundle: Bundle,
    container: Container,
    has_image: bool,
}

fn catch() -> io::Result<Signals> {
    Signals::new([SIGCHLD, SIGINT, SIGTERM])
}

fn task(words: &[OsString], has_image: bool) -> Result<Task> {
    let (program, arguments) = words.split_first().context("no program to run")?;
    let mut outside = Command::new(program);
    Ok(Task::like(outside.args(arguments).current_dir(if has_image { "/" } else { "." }))?)
}

/// Runs `command` to its end, and calls `on_start` once its keeper is up.
fn attend(
    mut command: Command,
    task: Option<&Task>,
    mut signals: Signals,
    on_start: impl FnOnce() -> io::Result<()>,
) -> Result<Tether> {
    let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
    let streams = [input.as_fd(), output.as_fd(), errors.as_fd()];
    let mut tether = Tether::tie(&mut command, task.map(|task| (task, streams)))?;
    let mut child = command.spawn().context("cannot run /bin/sh")?;
    drop(command);
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&tether, PollFlags::IN)], None))?;
    tether.listen();
    if tether.pidfd().is_some() {
        on_start()?;
    }
    let mut was_asked = false;
    while child.try_wait()?.is_none() {
        for _ in signals.wait().filter(|signal| *signal != SIGCHLD) {
            if std::mem::replace(&mut was_asked, true) { tether.cut() } else { tether.terminate() }
        }
    }
    tether.listen();
    Ok(tether)
}

/// A cold start: runs `words` in a container of its own.
pub fn run(words: &[OsString], view: &View) -> Result<ExitStatus> {
    let (task, signals) = (task(words, view.image.is_some())?, catch()?);
    let folder = format!("offpath-container-{}", hex::encode(offpath_os::random::<8>()));
    let runtime = Runtime::open(&env::temp_dir().join(folder))?;
    let (command, _) = Bundle::write(&runtime, NAME, view)?.run();
    attend(command, Some(&task), signals, || Ok(()))?.status().context(FAILED)
}

/// Keeps a container for [`enter`] until SIGINT or SIGTERM. `folder` exists for as long.
pub fn hold(folder: &Path, view: &View, on_ready: impl FnOnce()) -> Result<()> {
    let is_new = folder.symlink_metadata().is_err();
    ensure!(is_new, "{} exists already; name a new folder for the container", folder.display());
    let (signals, runtime) = (catch()?, Runtime::open(folder)?);
    let bundle = Bundle::write(&runtime, NAME, view)?;
    let (command, container) = bundle.run();
    let entrance = Entrance { bundle, container, has_image: view.image.is_some() };
    let entrance = serde_json::to_vec(&entrance)?;
    let announce = || fs::write(folder.join(ENTRANCE), entrance).map(|()| on_ready());
    attend(command, None, signals, announce)?.pidfd().map(drop).context(FAILED)
}

/// A warm start: runs `words` in the container that [`hold`] keeps in `folder`.
pub fn enter(folder: &Path, words: &[OsString]) -> Result<ExitStatus> {
    let entrance = fs::read(folder.join(ENTRANCE)).with_context(|| {
        format!("no container is held in {}; start one with --hold", folder.display())
    })?;
    let Entrance { bundle, container, has_image } = serde_json::from_slice(&entrance)?;
    let task = task(words, has_image)?;
    attend(bundle.exec(&container), Some(&task), catch()?, || Ok(()))?.status().context(FAILED)
}
