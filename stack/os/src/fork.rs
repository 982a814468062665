//! Tells a forked child from its parent without a system call.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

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
pub fn withhold_descriptors() -> std::io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let fd = entry?.file_name().to_str().and_then(|name| name.parse::<libc::c_int>().ok());
        if let Some(fd @ 3..) = fd {
            // SAFETY: it takes no pointer, and leaves the descriptor open.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}
