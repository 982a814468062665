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

use crate::{Bundle, Container, Runtime, Task, TaskSocket, View};

const NAME: &str = "container";
/// In the folder of a held container.
const KEPT_CONTAINER: &str = "kept_container.json";
const FAILED: &str = "the container failed; the runtime's output is above";

#[derive(Serialize, Deserialize)]
struct KeptContainer {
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

/// Runs `command` to its end, and calls `on_start` once its entrypoint is up.
fn attend(
    mut command: Command,
    task: Option<&Task>,
    mut signals: Signals,
    on_start: impl FnOnce() -> io::Result<()>,
) -> Result<TaskSocket> {
    let (input, output, errors) = (io::stdin(), io::stdout(), io::stderr());
    let streams = [input.as_fd(), output.as_fd(), errors.as_fd()];
    let mut task_socket = TaskSocket::tie(&mut command, task.map(|task| (task, streams)))?;
    let mut child = command.spawn().context("cannot run /bin/sh")?;
    drop(command);
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&task_socket, PollFlags::IN)], None))?;
    task_socket.listen();
    if task_socket.pidfd().is_some() {
        on_start()?;
    }
    let mut was_asked = false;
    while child.try_wait()?.is_none() {
        for _ in signals.wait().filter(|signal| *signal != SIGCHLD) {
            if std::mem::replace(&mut was_asked, true) {
                task_socket.cut()
            } else {
                task_socket.terminate()
            }
        }
    }
    task_socket.listen();
    Ok(task_socket)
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
    let kept_container = KeptContainer { bundle, container, has_image: view.image.is_some() };
    let kept_container = serde_json::to_vec(&kept_container)?;
    let announce = || fs::write(folder.join(KEPT_CONTAINER), kept_container).map(|()| on_ready());
    attend(command, None, signals, announce)?.pidfd().map(drop).context(FAILED)
}

/// A warm start: runs `words` in the container that [`hold`] keeps in `folder`.
pub fn enter(folder: &Path, words: &[OsString]) -> Result<ExitStatus> {
    let kept_container = fs::read(folder.join(KEPT_CONTAINER)).with_context(|| {
        format!("no container is held in {}; start one with --hold", folder.display())
    })?;
    let KeptContainer { bundle, container, has_image } = serde_json::from_slice(&kept_container)?;
    let task = task(words, has_image)?;
    attend(bundle.exec(&container), Some(&task), catch()?, || Ok(()))?.status().context(FAILED)
}
