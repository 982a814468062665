//! What a program sees of this machine's files, in a container or in a mount namespace.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A writable folder of the program's own, beside `/tmp` and `/dev/shm`.
pub const PRIVATE_FOLDER: &str = "/run/function";
/// Empty when the program starts, and gone when it ends.
pub(crate) const SCRATCH: [&str; 3] = ["/dev/shm", PRIVATE_FOLDER, "/tmp"];
const SYSTEM: [&str; 13] = [
    "/bin",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/opt/mellanox",
    "/run/current-system",
    "/run/opengl-driver",
    "/sbin",
    "/sys",
    "/usr",
];

/// What is visible besides the system. The paths need not exist.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// An unpacked image, in place of this machine's system.
    pub image: Option<PathBuf>,
    /// Read-only.
    pub needed: Vec<PathBuf>,
    /// Folders that seem empty even if they lie in what is needed.
    pub hidden: Vec<PathBuf>,
    /// Writable, and the same inside as outside.
    pub volumes: Vec<PathBuf>,
    /// Character devices.
    pub devices: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Mount {
    /// Only at the top, as `/bin` is on most systems.
    Link(PathBuf),
    ReadOnly(PathBuf),
    Writable(PathBuf),
    /// And read-only.
    Empty,
}

/// A view, by each mount's place in it. A folder comes before what is in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mounts(pub(crate) BTreeMap<PathBuf, Mount>);

/// With what the links in `/etc` and `/usr` lead to, as `resolv.conf` often does to `/run`.
fn system() -> Vec<PathBuf> {
    let entries = ["/etc", "/usr"].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let links = entries.map(|it| it.path()).filter(|it| it.is_symlink());
    SYSTEM.into_iter().map(PathBuf::from).chain(links).collect()
}

/// Where `path` is to appear, as it is spelt and as it really is, each with the latter.
fn places(path: &Path) -> Vec<(PathBuf, PathBuf)> {
    let Ok(real) = path.canonicalize() else { return Vec::new() };
    let is_plain = path.is_absolute() && path.components().all(|it| it != Component::ParentDir);
    let spellings = is_plain.then(|| path.components().collect()).into_iter().chain([real.clone()]);
    spellings
        .filter(|it: &PathBuf| it.to_str().and(real.to_str()).is_some())
        .map(|it| (it, real.clone()))
        .collect()
}

impl View {
    pub fn may_write(&self, file: &Path) -> bool {
        let mut volumes = self.volumes.iter().flat_map(|it| it.canonicalize());
        file.canonicalize().is_ok_and(|file| volumes.any(|volume| file.starts_with(volume)))
    }

    pub fn mounts(&self) -> Mounts {
        let mut wanted = BTreeMap::new();
        let system = if self.image.is_none() { system() } else { Vec::new() };
        for path in system.iter().chain(&self.needed) {
            wanted.extend(places(path).into_iter().map(|(at, real)| (at, Mount::ReadOnly(real))));
        }
        for path in self.volumes.iter().chain(&self.devices) {
            wanted.extend(places(path).into_iter().map(|(at, real)| (at, Mount::Writable(real))));
        }
        // A view has its own of these, even if one is the program's working directory.
        wanted.retain(|at, _| !(at.starts_with("/proc") || Path::new("/dev").starts_with(at)));
        for at in SYSTEM.map(Path::new).into_iter().filter(|it| it.parent() == Some("/".as_ref())) {
            if let Some((mount, target)) = wanted.get_mut(at).zip(fs::read_link(at).ok()) {
                *mount = Mount::Link(target);
            }
        }
        let wanted = Mounts(wanted);
        let is_wanted = |real: &PathBuf| wanted.0.contains_key(real);
        let hidden =
            self.hidden.iter().flat_map(|it| it.canonicalize()).filter(|it| !is_wanted(it));
        let masks = Vec::from_iter(hidden.flat_map(|real| wanted.places_of(&real)));

        let mut mounts = Mounts::default();
        let all =
            BTreeMap::from_iter(masks.into_iter().map(|at| (at, Mount::Empty)).chain(wanted.0));
        for (at, mount) in all {
            let outer = at.ancestors().skip(1).find_map(|it| mounts.0.get(it));
            let is_there = matches!(
                (outer, &mount),
                (Some(Mount::Link(_)), _)
                    | (Some(Mount::ReadOnly(_) | Mount::Writable(_)), Mount::ReadOnly(_))
                    | (Some(Mount::Empty), Mount::Empty)
            );
            if !is_there {
                mounts.0.insert(at, mount);
            }
        }
        mounts.0.extend(mounts.approaches().into_iter().map(|at| (at, Mount::Empty)));
        mounts
    }
}

impl Mounts {
    /// The folders in `/tmp` and its like that are there only to lead to a mount. They must not
    /// take files, or a write to one of the machine's would seem to succeed.
    fn approaches(&self) -> Vec<PathBuf> {
        let approach = |at: &PathBuf| {
            let is_scratch = |folder: &Path| SCRATCH.iter().any(|it| folder == Path::new(it));
            let first = at.ancestors().find(|it| it.parent().is_some_and(is_scratch))?;
            first.ancestors().all(|it| !self.0.contains_key(it)).then(|| first.to_owned())
        };
        self.0.keys().filter_map(approach).collect()
    }

    /// Everywhere that the file or folder with this real path appears.
    pub fn places_of(&self, real: &Path) -> Vec<PathBuf> {
        let place = |(at, mount): (&PathBuf, &Mount)| match mount {
            Mount::ReadOnly(source) | Mount::Writable(source) => {
                Some(at.join(real.strip_prefix(source).ok()?).components().collect())
            }
            _ => None,
        };
        self.0.iter().filter_map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_folder_is_empty_under_every_spelling_but_for_what_is_needed_in_it() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(at("app/other/library")).unwrap();
        fs::create_dir(at("elsewhere")).unwrap();
        std::os::unix::fs::symlink(at("app"), at("alias")).unwrap();
        let view = View {
            needed: vec![at("alias"), at("app/other/library"), at("missing")],
            hidden: vec![at("app/other"), at("elsewhere")],
            ..View::default()
        };
        let is_ours = |place: &Path| place.parent().is_some_and(|it| it.starts_with(at("")));
        let ours = view.mounts().0.into_iter().filter(|(place, _)| is_ours(place));
        let expected = [
            (at("alias"), Mount::ReadOnly(at("app"))),
            (at("alias/other"), Mount::Empty),
            (at("app"), Mount::ReadOnly(at("app"))),
            (at("app/other"), Mount::Empty),
            (at("app/other/library"), Mount::ReadOnly(at("app/other/library"))),
        ];
        assert_eq!(Vec::from_iter(ours), expected);
    }
}
