//! Times verbs, and appends them to the trace.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use offpath_verbs_cache::trace::{Record, VARIABLE};

/// Linux's clocks for this thread's ticks in both modes, and in user mode. `getrusage` would scale
/// them by the thread's whole history.
const ALL_TICKS: libc::clockid_t = -4;
const USER_TICKS: libc::clockid_t = -3;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn has_begun() -> bool {
    HAS_BEGUN.load(Relaxed)
}

fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only writes to `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn now() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

#[derive(Clone, Copy)]
pub struct Stopwatch {
    all: u64,
    user: u64,
    start: u64,
}

impl Stopwatch {
    /// `None` unless a trace is wanted.
    pub fn start() -> Option<Self> {
        std::env::var_os(VARIABLE).filter(|file| !file.is_empty())?;
        HAS_BEGUN.store(true, Relaxed);
        Some(Self { user: read(USER_TICKS), all: read(ALL_TICKS), start: now() })
    }

    /// Adds the times to `record`, and appends that.
    pub fn report(self, verb: &str, record: Record) {
        let wall_ns = now() - self.start;
        let (all, user_ns) = (read(ALL_TICKS) - self.all, read(USER_TICKS) - self.user);
        // SAFETY: neither takes an argument or can fail.
        let (pid, tid) = unsafe { (libc::getpid(), libc::gettid()) };
        let (verb, start_ns, kernel_ns) = (verb.into(), self.start, all.saturating_sub(user_ns));
        append(&Record { verb, pid, tid, start_ns, wall_ns, user_ns, kernel_ns, ..record });
    }
}

/// The file is opened for each line, as a program may close any descriptor that it does not know.
/// A line is one write, so those of many processes do not mix.
fn append(record: &Record) {
    static HAS_COMPLAINED: AtomicBool = AtomicBool::new(false);
    let path = std::env::var_os(VARIABLE).unwrap_or_default();
    let mut line = serde_json::to_vec(record).unwrap_or_default();
    line.push(b'\n');
    let file = File::options().append(true).create(true).open(&path);
    if let Err(error) = file.and_then(|mut file| file.write_all(&line))
        && !HAS_COMPLAINED.swap(true, Relaxed)
    {
        let cure = format!("set {VARIABLE} to a file that can be written");
        let line = format!("offpath: cannot trace verbs to {}: {error}; {cure}\n", path.display());
        // SAFETY: the line is that long. Rust's own stderr has a lock, which a fork may leave held.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    }
}
