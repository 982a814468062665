//! A view without a container: this process's root becomes one, and its ids stay as they are.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chroot, symlink};
use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result};
use offpath_os::mounts::{make_read_only, unshare};
use rustix::fs::{CWD, FileType, fstat};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount, move_mount, open_tree};
use rustix::thread::UnshareFlags;

use crate::view::{Mount, Mounts, SCRATCH};

const DEVICES: [&str; 5] = ["/dev/full", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"];
const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

fn mount_empty(at: impl AsRef<Path>) -> io::Result<File> {
    fs::create_dir_all(&at)?;
    mount("tmpfs", at.as_ref(), "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, None)?;
    File::open(at)
}

/// A copy of the mounts at `source`, which is nowhere yet.
fn detach(mount: &Mount) -> io::Result<Option<OwnedFd>> {
    let (Mount::ReadOnly(source) | Mount::Writable(source)) = mount else { return Ok(None) };
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(CWD, source, flags)?;
    if let Mount::ReadOnly(_) = mount {
        make_read_only(&tree, true)?;
    }
    Ok(Some(tree))
}

fn attach(tree: OwnedFd, at: &Path) -> io::Result<()> {
    if FileType::from_raw_mode(fstat(&tree)?.st_mode).is_dir() {
        fs::create_dir_all(at)?;
    } else if !at.exists() {
        at.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(at)?;
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(move_mount(tree, "", CWD, at, flags)?)
}

impl Mounts {
    /// The process must have one thread, and must give up its capabilities afterwards. It can then
    /// neither leave the root nor make a user namespace, which the kernel refuses after `chroot`.
    pub fn enter(mut self) -> Result<()> {
        let directory = env::current_dir()?;
        unshare(UnshareFlags::NEWIPC).context("cannot make a mount namespace")?;
        let own = DEVICES.into_iter().chain(["/proc"]);
        self.0.extend(own.map(|at| (at.into(), Mount::ReadOnly(at.into()))));
        let mut steps = Vec::new();
        for (at, mount) in &self.0 {
            match detach(mount) {
                // It has been removed since the app started.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                tree => steps.push((
                    at,
                    mount,
                    tree.with_context(|| format!("cannot mount {}", at.display()))?,
                )),
            }
        }

        // Any folder would do, as all that is needed of the old root has been copied.
        let mut skeleton = vec![mount_empty("/proc")?];
        chroot("/proc")?;
        env::set_current_dir("/")?;
        SCRATCH.into_iter().try_for_each(|at| mount_empty(at).map(drop))?;
        LINKS.into_iter().try_for_each(|(at, target)| symlink(target, at))?;
        for (at, mount, tree) in steps {
            let made = match (mount, tree) {
                (_, Some(tree)) => attach(tree, at),
                (Mount::Link(target), _) => symlink(target, at),
                // Nor need a folder be hidden that has gone.
                _ => mount_empty(at)
                    .map(|it| skeleton.push(it))
                    .or_else(|error| if at.exists() { Err(error) } else { Ok(()) }),
            };
            made.with_context(|| format!("cannot mount {}", at.display()))?;
        }
        skeleton.iter().try_for_each(|it| make_read_only(it, false))?;
        env::set_current_dir(&directory)
            .with_context(|| format!("cannot enter {}", directory.display()))
    }
}
