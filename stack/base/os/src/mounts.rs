//! A mount namespace of one's own, with or without root.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::{fs, io};

use rustix::mount::{MountAttrFlags, MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Gives this process, which must have one thread, its own mounts and those `others`. Without
/// the privilege for that it gets a user namespace too, in which it keeps its ids.
pub fn unshare(others: UnshareFlags) -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    let enter = |more| unsafe { unshare_unsafe(UnshareFlags::NEWNS | others | more) };
    if enter(UnshareFlags::empty()).is_err() {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        enter(UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// `mount` is the root of one. With `is_recursive`, also all that are beneath it.
pub fn make_read_only(mount: impl AsFd, is_recursive: bool) -> io::Result<()> {
    // `struct mount_attr`: to set, to clear, propagation, and a user namespace.
    let attributes: [u64; 4] = [MountAttrFlags::MOUNT_ATTR_RDONLY.bits().into(), 0, 0, 0];
    let flags = libc::AT_EMPTY_PATH | if is_recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&attributes));
    // SAFETY: it only reads the empty path and `size` bytes of `attributes`.
    let outcome = unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, attributes.as_ptr(), size)
    };
    if outcome == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
