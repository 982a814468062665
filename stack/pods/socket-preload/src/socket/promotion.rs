//! When a socket moves to shared memory, and what follows its return.
//!
//! Moving costs as much as some dozens of calls on the kernel. So a socket must first have made
//! about that many, and the process learns from its earlier streams whether to ask for more or
//! fewer.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use offpath_os::tcp;
use offpath_socket_memory::bell;
use rustix::fs::{OFlags, fcntl_getfl};

use super::{Phase, Socket, State};
use crate::broker::{self, Answer, Slot};
use crate::stream::{Escape, Stream};
use crate::table::{self, Entry};
use crate::{borrow, process, real};

const FEWEST: u64 = 16;
const MOST: u64 = 1024;
static THRESHOLD: AtomicU64 = AtomicU64::new(64);

/// A stream that has made this many calls has paid for its set-up,
const PAYS: u64 = 200;
/// and after this many its return is no setback.
const LONG_LIFE: u64 = 20_000;
const LONGEST_PAUSE: u64 = 64;
/// Copying this much takes the kernel about as long as a call does.
const BYTES_PER_CALL: u64 = 16 << 10;

pub(super) fn threshold() -> u64 {
    THRESHOLD.load(Relaxed)
}

/// What a call that has moved `bytes` counts for.
#[inline]
pub fn weight(bytes: usize) -> u64 {
    1 + bytes as u64 / BYTES_PER_CALL
}

/// Learns from the calls that an application has brought to shared memory.
pub fn judge(calls: u64) {
    let next = if calls >= PAYS { threshold() / 2 } else { threshold() * 2 };
    THRESHOLD.store(next.clamp(FEWEST, MOST), Relaxed);
}

impl Socket {
    /// Call it after the kernel has served a read or a write.
    #[inline]
    pub fn count(self: &Arc<Self>, fd: RawFd, returned: isize) {
        if returned > 0
            && self.calls.fetch_add(weight(returned as usize), Relaxed) >= self.due.load(Relaxed)
        {
            self.count_is_due(fd);
        }
    }

    #[cold]
    fn count_is_due(self: &Arc<Self>, fd: RawFd) {
        if let Ok(mut state) = self.state.try_lock() {
            real::keeping_errno(|| self.advance(&mut state, fd, None));
        }
    }

    /// Takes the next step, if it can. The registration with `rearmed` is about to be modified.
    pub(super) fn advance(self: &Arc<Self>, state: &mut State, fd: RawFd, rearmed: Option<RawFd>) {
        let mut pause = state.pause;
        state.pause = LONGEST_PAUSE.min(2 * pause);
        if self.is_barred() || self.holders.is_shared() || !process::owns_memory() {
            return self.pause(pause);
        }
        if let Phase::Plain(last) = &state.phase {
            let Some(application) = broker::describe(fd, self.role).filter(|_| suits(fd)) else {
                return self.bar();
            };
            let is_ready = last.strong_count() == 0 && self.has_shown_its_waits(state, fd);
            match is_ready.then(|| broker::apply(application)).flatten() {
                Some(pending) => {
                    (state.phase, state.pause, pause) = (Phase::Applied(pending), 1, 1)
                }
                None => return self.set_back(state),
            }
        } else if let Phase::Applied(pending) = &state.phase {
            match pending.answer() {
                Answer::NotYet => {}
                Answer::Declined => return self.withdraw(state),
                Answer::Granted(slot) => {
                    slot.endpoint.signs().present.raise();
                    if slot.endpoint.is_mirrored() {
                        bell::ring(&slot.bell, self.role.other());
                    }
                    (state.phase, state.pause, pause) = (Phase::Offered(slot), 1, 1);
                }
            }
        }
        if let Phase::Offered(Slot { endpoint, identity, .. }) = &state.phase {
            let is_where_it_was = |(fd, entry): (_, Entry)| {
                identity.is_known_as(fd) && entry.socket().is_some_and(|it| Arc::ptr_eq(it, self))
            };
            let is_known = identity.is_known_as(fd) || table::all().any(is_where_it_was);
            if !endpoint.is_current() || endpoint.is_returning() || !is_known {
                return self.withdraw(state);
            }
            if endpoint.peer_signs().present.is_raised() && state.can_move_records(rearmed) {
                self.attach(state, fd);
            }
        }
        self.pause(pause);
    }

    fn pause(&self, calls: u64) {
        self.due.store(self.calls.load(Relaxed) + calls, Relaxed);
    }

    fn set_back(&self, state: &mut State) {
        state.setbacks += 1;
        self.pause(threshold() << (2 * state.setbacks).min(16));
    }

    fn withdraw(&self, state: &mut State) {
        if let Phase::Offered(Slot { endpoint, .. }) = &state.phase
            && endpoint.is_current()
        {
            endpoint.signs().has_left.raise();
        }
        state.phase = Phase::Plain(Default::default());
        self.set_back(state);
    }

    /// A program that never blocks in a call, and never waits through libc, waits some other way.
    fn has_shown_its_waits(&self, state: &State, fd: RawFd) -> bool {
        let is_blocking = fcntl_getfl(borrow(fd)).is_ok_and(|it| !it.contains(OFlags::NONBLOCK));
        (is_blocking || self.is_awaited.load(Relaxed)) && state.are_records_in_sight()
    }

    fn attach(self: &Arc<Self>, state: &mut State, fd: RawFd) {
        let Phase::Offered(slot) =
            std::mem::replace(&mut state.phase, Phase::Plain(Default::default()))
        else {
            return;
        };
        let Some(stream) = Stream::new(self.clone(), slot, fd) else { return self.bar() };
        state.phase = Phase::Attached(Arc::downgrade(&stream));
        let is_plain = |entry: &Entry| matches!(entry, Entry::Socket(it) if Arc::ptr_eq(it, self));
        self.replace_entries(fd, is_plain, &Entry::Stream(stream.clone()));
        let has_moved = state.move_records(&stream);
        if !has_moved || self.holders.is_shared() {
            stream.give_back(fd);
        }
        // Only now may either direction leave the kernel.
        self.is_attached.store(true, SeqCst);
        if self.is_barred() {
            stream.escape(fd, Escape::Sure);
        }
    }

    fn replace_entries(&self, fd: RawFd, is_old: impl Fn(&Entry) -> bool, new: &Entry) {
        if !table::replace(fd, &is_old, new) || self.descriptors.load(Relaxed) > 1 {
            table::all().for_each(|(fd, _)| _ = table::replace(fd, &is_old, new));
        }
    }

    /// Makes it plain again, once its stream is over. No lock of an epoll instance may be held.
    #[cold]
    pub fn detach(self: &Arc<Self>, stream: &Arc<Stream>, fd: RawFd) {
        let Some(mut state) = self.state.try_lock().ok().filter(|_| process::owns_memory()) else {
            return;
        };
        if !matches!(&state.phase, Phase::Attached(it) if it.as_ptr() == Arc::as_ptr(stream)) {
            return;
        }
        self.is_attached.store(false, SeqCst);
        state.release_records(stream);
        let is_stream =
            |entry: &Entry| matches!(entry, Entry::Stream(it) if Arc::ptr_eq(it, stream));
        self.replace_entries(fd, is_stream, &Entry::Socket(self.clone()));
        stream.leave(fd);
        state.phase = Phase::Plain(Arc::downgrade(stream));
        if stream.calls() >= LONG_LIFE {
            state.setbacks = 0;
        }
        self.set_back(&mut state);
    }
}

/// Whether it has nothing set that only the kernel can honour. The hooks catch most of that, but
/// not what a socket has from a listener that this process has inherited.
fn suits(fd: RawFd) -> bool {
    let socket = borrow(fd);
    tcp::Counters::of(socket).is_some_and(|it| it.is_established())
        && tcp::has_fixed_buffers(socket) != Some(true)
        && fcntl_getfl(socket).is_ok_and(|flags| !flags.contains(OFlags::ASYNC))
}
