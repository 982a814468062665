//! The state directory, through which `offpath status` finds a deployment.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use offpath_os::socket::{Connection, Listener};
use rustix::process::geteuid;

/// Holds the status socket's address. It is stale once nobody listens there.
const ADDRESS_FILE: &str = "address";
const LOCK_FILE: &str = "lock";

pub fn default_state_directory() -> PathBuf {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let is_ours = |path: &PathBuf| path.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw());
    set("OFFPATH_STATE_DIR")
        .or_else(|| Some(set("XDG_RUNTIME_DIR").filter(is_ours)?.join("offpath")))
        .unwrap_or_else(|| env::temp_dir().join(format!("offpath-{}", geteuid().as_raw())))
}

pub(crate) struct StateDirectory {
    path: PathBuf,
    _lock: File,
}

impl StateDirectory {
    pub fn lock(path: &Path) -> Result<Self> {
        let cure = "set OFFPATH_STATE_DIR to another directory";
        let unusable = || format!("cannot use the state directory {} ({cure})", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unusable)?;
        // Its owner could plant links in it for us to write through.
        if ![0, geteuid().as_raw()].contains(&path.metadata()?.uid()) {
            bail!("the state directory {} belongs to another user; {cure}", path.display());
        }
        let lock = File::create(path.join(LOCK_FILE)).with_context(unusable)?;
        // A predecessor that has just been killed takes a moment to let go.
        for _ in 0..25 {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path: path.into(), _lock: lock }),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(20)),
                Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
            }
        }
        bail!("an app is already running in {}; stop it, or {cure}", path.display())
    }

    pub fn listen(&self) -> Result<Listener> {
        let (address, listener) = crate::process_table::listen_privately()?;
        fs::write(self.path.join(ADDRESS_FILE), address)?;
        Ok(listener)
    }
}

impl Drop for StateDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.join(ADDRESS_FILE));
    }
}

pub(crate) fn connect(path: &Path) -> Result<Connection> {
    let connection =
        fs::read_to_string(path.join(ADDRESS_FILE)).and_then(|it| Connection::connect(&it));
    connection.ok().with_context(|| {
        format!("no app is running in {}; start one with `offpath up`", path.display())
    })
}
