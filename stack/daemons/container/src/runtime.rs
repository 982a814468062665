//! The OCI runtime, and the folder that holds its bundles and its state.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result};
use rustix::fs::{Access, access};

/// Names another runtime that has runc's command line.
pub const RUNTIME_VARIABLE: &str = "OFFPATH_OCI_RUNTIME";

const STRAGGLING: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(10);

pub struct Runtime {
    pub(crate) program: PathBuf,
    pub(crate) folder: PathBuf,
}

pub(crate) fn delete(program: &Path, state: &Path, id: &OsStr) -> io::Result<()> {
    let mut command = Command::new(program);
    command.arg("--root").arg(state).args(["delete", "--force"]).arg(id);
    command.stdin(Stdio::null()).stderr(Stdio::null()).status().map(drop)
}

/// What a runtime must keep open, so that nobody clears `state` under it.
pub(crate) fn share(state: &Path) -> io::Result<File> {
    let folder = File::open(state)?;
    folder.lock_shared().map(|()| folder)
}

impl Runtime {
    /// The runtime's executable.
    pub fn find() -> Result<PathBuf> {
        let name = env::var_os(RUNTIME_VARIABLE).filter(|name| !name.is_empty());
        let name = PathBuf::from(name.unwrap_or_else(|| "runc".into()));
        let mut folders = vec![PathBuf::new()];
        if name.components().count() == 1 {
            folders = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        }
        let mut candidates = folders.iter().map(|folder| folder.join(&name));
        let found = candidates.find(|it| it.is_file() && access(it, Access::EXEC_OK).is_ok());
        let found = found.with_context(|| {
            format!(
                "the container runtime `{}` is not installed; run `offpath setup containers`, install \
                 runc, or name another in {RUNTIME_VARIABLE}",
                name.display()
            )
        })?;
        Ok(std::path::absolute(found)?)
    }

    /// Takes `folder` over until it is dropped, and clears what a predecessor has left there.
    pub fn open(folder: &Path) -> Result<Self> {
        let runtime = Self { program: Self::find()?, folder: std::path::absolute(folder)? };
        let made = runtime
            .clear()
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(runtime.state()));
        made.with_context(|| format!("cannot keep containers in {}", folder.display()))?;
        Ok(runtime)
    }

    pub(crate) fn state(&self) -> PathBuf {
        self.folder.join("state")
    }

    /// The runtimes of a predecessor that was killed end by themselves, once they find their task
    /// socket cut. One whose state is taken away before that would wait for ever.
    fn await_runtimes(&self) {
        let Ok(state) = File::open(self.state()) else { return };
        let give_up = Instant::now() + STRAGGLING;
        while matches!(state.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < give_up
        {
            thread::sleep(RETRY);
        }
    }

    /// A container is left only if its runtime was killed, and is then no more than empty cgroups.
    fn clear(&self) -> io::Result<()> {
        self.await_runtimes();
        for container in self.state().read_dir().into_iter().flatten().flatten() {
            delete(&self.program, &self.state(), &container.file_name())?;
        }
        match fs::remove_dir_all(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let _ = self.clear();
    }
}
