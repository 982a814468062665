//! Keeps a file from a function by a mount over it, in the function's own mount namespace.
//!
//! Unlike Landlock, this leaves the function free to write beside the file, and can be done to a
//! function that is already running. But the mount ends when the file is replaced from outside, so
//! the supervisor looks out for that.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, chroot};
use std::path::{Path, PathBuf};
use std::{env, io, thread};

use anyhow::Result;
use offpath_os::mounts::{make_read_only, unshare};
use rustix::fs::{Access, CWD, access};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount, move_mount, open_tree};
use rustix::process::fchdir;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

/// A folder in the state directory, for mounts that are to be out of sight.
const COVERED: &str = "pins";

/// Neither follows a link.
fn bind(source: &Path, at: &Path, is_read_only: bool) -> io::Result<()> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let tree = open_tree(CWD, source, flags)?;
    if is_read_only {
        make_read_only(&tree, false)?;
    }
    Ok(move_mount(tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// The folders and links that lead to `file` and that this user could rename, the deepest first.
fn way_to(file: &Path) -> io::Result<Vec<PathBuf>> {
    let real = file.canonicalize()?;
    let entry = |it: &Path| Some(it.parent()?.canonicalize().ok()?.join(it.file_name()?));
    let mut way = Vec::from_iter(file.ancestors().chain(real.ancestors()).filter_map(entry));
    way.retain(|it| {
        *it != real && it.parent().is_some_and(|it| access(it, Access::WRITE_OK).is_ok())
    });
    way.sort_by(|one, other| other.cmp(one));
    way.dedup();
    Ok(way)
}

/// Nothing can be renamed that has a mount on it anywhere in the namespace. These mounts are made
/// in a copy of the tree, since a file cannot be moved across one.
fn hold_in_place(way: &[PathBuf], state_directory: &Path) -> io::Result<()> {
    let copy = state_directory.join(COVERED);
    fs::create_dir_all(&copy)?;
    bind(Path::new("/"), &copy, false)?;
    let mut within = way.iter().flat_map(|it| it.strip_prefix("/")).map(|it| copy.join(it));
    let held = within.try_for_each(|it| bind(&it, &it, false));
    mount("tmpfs", &copy, "tmpfs", MountFlags::RDONLY, None)?;
    held
}

/// For this process and its descendants, which must then give up their capabilities.
pub(super) fn pin_own(manifest: &Path, state_directory: &Path) -> io::Result<()> {
    unshare(UnshareFlags::empty())?;
    let real = manifest.canonicalize()?;
    bind(&real, &real, true)?;
    hold_in_place(&way_to(manifest)?, state_directory)
}

/// The command line of `offpathd pin`, which does it to a function that is running.
#[derive(clap::Args)]
pub struct Pinning {
    pid: u32,
    /// A file that it can no longer change
    #[arg(long)]
    seal: Vec<PathBuf>,
    /// A file that is empty to it from now on
    #[arg(long)]
    bar: Vec<PathBuf>,
}

impl Pinning {
    pub fn run(self) -> Result<()> {
        let open = |name| File::open(format!("/proc/{}/{name}", self.pid));
        // The function has ended meanwhile.
        let Ok((root, (users, mounts))) =
            open("root").and_then(|root| Ok((root, (open("ns/user")?, open("ns/mnt")?))))
        else {
            return Ok(());
        };
        // This fails where it is ours already.
        let _ = move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User));
        move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
        fchdir(root)?;
        chroot(".")?;
        env::set_current_dir("/")?;
        // What its view does not have needs no mount.
        for file in self.seal.iter().flat_map(|it| it.canonicalize()) {
            bind(&file, &file, true)?;
        }
        for file in self.bar.iter().flat_map(|it| it.canonicalize()) {
            bind(Path::new("/dev/null"), &file, true)?;
        }
        Ok(())
    }
}

/// The supervisor's side.
pub(crate) struct Pins {
    manifest: PathBuf,
    /// Those that a reload has named, of which no function's Landlock domain knows.
    pub late_secrets: Vec<PathBuf>,
    /// What the manifest was at the last look.
    inode: Option<u64>,
    /// By process, what each late secret was when it was covered.
    covered: HashMap<u32, Vec<Option<u64>>>,
}

fn inode(file: &Path) -> Option<u64> {
    file.metadata().ok().map(|it| it.ino())
}

impl Pins {
    pub fn new(manifest: &Path) -> io::Result<Self> {
        let (manifest, inode) = (std::path::absolute(manifest)?, inode(manifest));
        Ok(Self { manifest, inode, late_secrets: Vec::new(), covered: HashMap::new() })
    }

    /// Pins again what has been replaced or is new, for these functions. The result ends with that.
    pub fn renew(
        &mut self,
        functions: impl Iterator<Item = u32>,
    ) -> Option<thread::JoinHandle<()>> {
        let now = inode(&self.manifest);
        let is_replaced = std::mem::replace(&mut self.inode, now) != now;
        let secrets = Vec::from_iter(self.late_secrets.iter().map(|it| inode(it)));
        if !is_replaced && secrets.is_empty() {
            return None;
        }
        let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
        let (ours, before) = (namespace(std::process::id()), std::mem::take(&mut self.covered));
        let mut commands = Vec::new();
        for pid in functions.filter(|pid| namespace(*pid).is_some_and(|it| Some(it) != ours)) {
            if is_replaced || before.get(&pid) != Some(&secrets) {
                let mut command = crate::process_table::own_executable("").ok()?;
                command.args(["pin", &pid.to_string(), "--seal"]).arg(&self.manifest);
                command.args(
                    self.late_secrets.iter().flat_map(|it| ["--bar".as_ref(), it.as_os_str()]),
                );
                commands.push(command);
            }
            self.covered.insert(pid, secrets.clone());
        }
        let has_work = !commands.is_empty();
        has_work
            .then(|| thread::spawn(|| commands.into_iter().for_each(|mut it| drop(it.status()))))
    }
}
