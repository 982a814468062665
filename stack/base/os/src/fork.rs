//! Forks, and tells a forked child from its parent without a system call.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use rustix::process::Pid;

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// Remembers the process that made it.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the handler only adds to an atomic, which is async-signal-safe.
            let failed = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            assert_eq!(failed, 0, "no memory for a fork handler");
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller is a forked child of that process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// Keeps every descriptor but the standard three from the programs that this process starts.
pub fn withhold_descriptors() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let fd = entry?.file_name().to_str().and_then(|name| name.parse::<libc::c_int>().ok());
        if let Some(fd @ 3..) = fd {
            // SAFETY: it takes no pointer, and leaves the descriptor open.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

pub fn has_other_threads() -> io::Result<bool> {
    Ok(std::fs::read_dir("/proc/self/task")?.count() > 1)
}

/// Forks, if no second thread could hold a lock that the child would then wait for. Returns the
/// child's id in the parent.
pub fn fork_alone() -> io::Result<Option<Pid>> {
    if has_other_threads()? {
        return Err(io::Error::other("a second thread is running; attach before starting any"));
    }
    // SAFETY: the only thread goes on in both processes. A null stream means every stream.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        fork()
    }
}

/// Returns the child's id in the parent.
///
/// # Safety
/// The child must use nothing that another thread may have been changing.
pub unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: left to the caller.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Takes standard input for a private use, and leaves `/dev/null` in its place.
pub fn take_standard_input() -> io::Result<OwnedFd> {
    let (taken, nothing) = (io::stdin().as_fd().try_clone_to_owned()?, File::open("/dev/null")?);
    // SAFETY: it takes no pointer, and descriptor 0 stays open.
    match unsafe { libc::dup2(nothing.as_raw_fd(), libc::STDIN_FILENO) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(taken),
    }
}
