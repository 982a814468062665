//! One of the app's real outputs, behind a queue and a thread that alone may block on it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// What may wait for an output that is slow or blocked.
const ROOM: usize = 16 << 20;
/// An output that has taken nothing for this long is blocked.
const BLOCKED: Duration = Duration::from_secs(1);
/// Written at once, so that even a slow terminal is seen to move.
const PIECE: usize = 4096;

struct Queue {
    bytes: VecDeque<u8>,
    /// When the output last took something, or had nothing to take.
    moved: Instant,
    lost_lines: usize,
    /// Why they were.
    cause: String,
}

pub(super) struct Sink {
    queue: Mutex<Queue>,
    changed: Condvar,
}

fn count_lines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| **byte == b'\n').count()
}

fn write_all(fd: &OwnedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // Whoever shares it may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(fd, PollFlags::OUT)], None)
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

impl Sink {
    pub fn start(fd: OwnedFd) -> io::Result<Arc<Self>> {
        let (bytes, lost_lines, cause) = Default::default();
        let queue = Mutex::new(Queue { bytes, moved: Instant::now(), lost_lines, cause });
        let sink = Arc::new(Self { queue, changed: Condvar::new() });
        let own = sink.clone();
        thread::Builder::new().spawn(move || own.write_for_ever(&fd)).map(|_| sink)
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("nothing panics with the lock")
    }

    /// Waits until no more than `most` is queued, or the output is blocked.
    fn await_room(&self, most: usize) -> MutexGuard<'_, Queue> {
        let mut queue = self.lock();
        while queue.bytes.len() > most
            && let Some(time_limit) = BLOCKED.checked_sub(queue.moved.elapsed())
        {
            queue = self.changed.wait_timeout(queue, time_limit).expect("as in `lock`").0;
        }
        queue
    }

    /// With `may_wait`, an output that is only slow loses nothing, and slows the caller down.
    /// Without, the lines have room of their own beyond that of the others.
    pub fn push(&self, lines: &[u8], may_wait: bool) {
        let (mut queue, room) =
            if may_wait { (self.await_room(ROOM), ROOM) } else { (self.lock(), 2 * ROOM) };
        if queue.bytes.len() > room {
            queue.lost_lines += count_lines(lines);
            queue.cause = "it was blocked".into();
            return;
        }
        if queue.bytes.is_empty() {
            queue.moved = Instant::now();
        }
        queue.bytes.extend(lines);
        self.changed.notify_all();
    }

    pub fn flush(&self) {
        drop(self.await_room(0));
    }

    fn write_for_ever(&self, fd: &OwnedFd) {
        let (mut piece, mut is_within_line) = (Vec::new(), false);
        loop {
            let queue = self.changed.wait_while(self.lock(), |it| it.bytes.is_empty());
            let queue = queue.expect("as in `lock`");
            piece.clear();
            piece.extend(queue.bytes.iter().take(PIECE));
            // A pipe then keeps the piece's lines whole among those of other writers.
            piece.truncate(piece.iter().rposition(|it| *it == b'\n').map_or(PIECE, |at| at + 1));
            let lost = if is_within_line { 0 } else { queue.lost_lines };
            let notice = (lost > 0)
                .then(|| format!("offpath: {lost} lines of output were lost: {}\n", queue.cause));
            drop(queue);

            let notice = notice.unwrap_or_default();
            let outcome = write_all(fd, notice.as_bytes()).and_then(|()| write_all(fd, &piece));
            is_within_line = !piece.ends_with(b"\n");
            let mut queue = self.lock();
            match outcome {
                Ok(()) => queue.lost_lines -= lost,
                Err(error) => {
                    queue.lost_lines += count_lines(&piece);
                    queue.cause = error.to_string();
                }
            }
            queue.bytes.drain(..piece.len());
            queue.moved = Instant::now();
            if queue.bytes.is_empty() {
                queue.bytes.shrink_to(16 * PIECE);
            }
            self.changed.notify_all();
        }
    }
}
