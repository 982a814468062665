//! What a cache depends on: the kernel, the devices and rdma-core.

use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::digest;

/// A file's size and time of modification, which a copy in a container's image may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp(u64, i64);

impl Stamp {
    fn of(file: &Path) -> Option<Self> {
        fs::metadata(file).ok().map(|it| Self(it.len(), it.mtime()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub kernel: String,
    boot: String,
    pub devices: Vec<String>,
    /// sysfs gives a device a new inode whenever it is added, as when its driver is reloaded. Those
    /// in `infiniband_verbs` are the same in every network namespace.
    inodes: Vec<u64>,
    /// The path of libibverbs.
    pub library: PathBuf,
    stamp: Option<Stamp>,
}

fn sorted<T: Ord>(folder: &Path, key: impl Fn(fs::DirEntry) -> T) -> Vec<T> {
    let mut keys: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(key).collect();
    keys.sort();
    keys
}

impl Host {
    pub fn now(library: &Path) -> Self {
        Self::under("/".as_ref(), library)
    }

    /// Where procfs and sysfs are mounted under `root`.
    pub(crate) fn under(root: &Path, library: &Path) -> Self {
        let class = root.join("sys/class");
        let boot = fs::read_to_string(root.join("proc/sys/kernel/random/boot_id"));
        Self {
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            boot: boot.unwrap_or_default(),
            devices: sorted(&class.join("infiniband"), |it| it.file_name().display().to_string()),
            inodes: sorted(&class.join("infiniband_verbs"), |it| it.ino()),
            library: library.into(),
            stamp: Stamp::of(library),
        }
    }

    /// Fails with what has changed.
    pub(crate) fn compare(&self, now: &Self) -> Result<(), &'static str> {
        if (&self.kernel, &self.boot) != (&now.kernel, &now.boot) {
            Err("the running kernel")
        } else if (&self.devices, &self.inodes) != (&now.devices, &now.inodes) {
            Err("a device or its driver")
        } else if self.stamp != now.stamp {
            Err("libibverbs")
        } else {
            Ok(())
        }
    }
}

/// A user-space driver. It is known only by its name, and is always loaded from the folder of the
/// process's own libibverbs, so a cache cannot bring in code of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provider {
    /// Such as `librxe-rdmav34.so`.
    pub file: String,
    stamp: Stamp,
    /// The file that tells libibverbs to load it, and a digest of that.
    setting: (PathBuf, u64),
}

/// `rxe` for `librxe-rdmav34.so`.
fn short_name(file: &str) -> Option<&str> {
    let (name, _) = file.strip_prefix("lib")?.strip_suffix(".so")?.rsplit_once("-rdmav")?;
    (!file.contains('/')).then_some(name)
}

fn path(library: &Path, file: &str) -> PathBuf {
    library.with_file_name("libibverbs").join(file)
}

impl Provider {
    /// For one that libibverbs has loaded from `loaded`, having read the files in `settings`.
    pub(crate) fn find(library: &Path, loaded: &Path, settings: &[PathBuf]) -> Option<Self> {
        let file = loaded.file_name()?.to_str()?;
        let name = short_name(file)?;
        let setting = settings.iter().find(|it| it.file_stem().is_some_and(|stem| stem == name))?;
        let stamp = Stamp::of(&path(library, file)).filter(|it| Some(*it) == Stamp::of(loaded))?;
        let setting = (setting.clone(), digest(&fs::read(setting).ok()?));
        Some(Self { file: file.into(), stamp, setting })
    }

    pub(crate) fn path(&self, library: &Path) -> PathBuf {
        path(library, &self.file)
    }

    pub(crate) fn is_current(&self, library: &Path) -> bool {
        short_name(&self.file).is_some()
            && Stamp::of(&self.path(library)) == Some(self.stamp)
            && fs::read(&self.setting.0).is_ok_and(|text| digest(&text) == self.setting.1)
    }
}
