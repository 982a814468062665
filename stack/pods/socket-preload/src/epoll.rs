//! An epoll instance of the program's, some of whose members are ready by what is in shared memory.
//!
//! The kernel's instance keeps the ordinary descriptors. Streams go into a hidden instance within
//! it, each with its bell, so that a wait in the kernel ends for either kind. As in NAPI, a member
//! that has been rung is *hot*, and is polled with its bell silent. It cools, and asks to be rung
//! again, before a thread sleeps. So a wait costs nothing for idle members.
//!
//! An instance that is itself waited for, or that two processes wait on, has no streams.

mod member;
mod state;

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event, sigset_t};
use offpath_os::clock::Nanos;
use offpath_os::fork::Origin;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use self::state::State;
use crate::holders::Holders;
use crate::stream::Stream;
use crate::table::{self, Entry};
use crate::time_limit::{Step, TimeLimit};
use crate::{Result, real};

/// The data of the hidden instance's event in the kernel's, which is no pointer and no likely
/// index.
const TAG: u64 = 0xA5F7_0FF9_FFFF_FFFF;
/// The descriptor in the keys of bells.
const BELL: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Registration {
    pub epoll: RawFd,
    pub fd: RawFd,
    pub event: epoll_event,
}

impl Registration {
    pub fn with_kernel(mut self, operation: c_int) -> Result<usize> {
        // SAFETY: the event outlives the call.
        let result = unsafe { real::epoll_ctl(self.epoll, operation, self.fd, &mut self.event) };
        real::from_c(result as isize)
    }
}

pub struct Epoll {
    has_members: AtomicBool,
    /// The program has waited on it through libc.
    has_been_awaited: AtomicBool,
    is_barred: AtomicBool,
    pub holders: Holders,
    origin: Origin,
    state: Mutex<State>,
}

fn key(id: u32, fd: u32) -> u64 {
    u64::from(id) << 32 | u64::from(fd)
}

/// Adds a bell, or if it is there makes it ring for this instance alone.
pub fn register(to: impl AsFd, bell: (BorrowedFd, EventFlags), data: EventData) -> Result<()> {
    match epoll::add(&to, bell.0, data, bell.1) {
        Err(Errno::EXIST) => epoll::modify(&to, bell.0, data, bell.1),
        other => other,
    }
}

/// Moves our events behind the program's, and gives how many the program has.
pub fn sort_out(events: &mut [epoll_event]) -> usize {
    let mut ordinary = 0;
    for index in 0..events.len() {
        if { events[index].u64 } != TAG {
            events.swap(ordinary, index);
            ordinary += 1;
        }
    }
    ordinary
}

impl Epoll {
    pub fn new() -> Arc<Self> {
        let (has_members, has_been_awaited, is_barred, holders, state) = Default::default();
        Arc::new(Self {
            has_members,
            has_been_awaited,
            is_barred,
            holders,
            origin: Origin::here(),
            state,
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the members.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state();
        let outcome = change(state);
        self.has_members.store(!state.members.is_empty(), Relaxed);
        state.hand_over();
        outcome
    }

    pub fn is_barred(&self) -> bool {
        self.is_barred.load(SeqCst)
    }

    /// Whether the library sees every wait on it, as far as it can tell.
    pub fn is_in_sight(&self) -> bool {
        self.has_been_awaited.load(Relaxed) && !self.is_barred() && !self.holders.is_shared()
    }

    /// Call it before each use. Returns whether it has members that the kernel cannot answer for.
    #[inline]
    pub fn prepare(self: &Arc<Self>, is_wait: bool) -> bool {
        if is_wait {
            self.has_been_awaited.store(true, Relaxed);
        }
        if self.has_members.load(Relaxed) && self.origin.is_inherited() && self.holders.is_shared()
        {
            self.abandon();
        }
        self.has_members.load(Relaxed)
    }

    /// One of its descriptors, which is likely to be `guess`.
    pub fn descriptor(self: &Arc<Self>, guess: RawFd) -> Option<RawFd> {
        let is_it = |entry: &Entry| matches!(entry, Entry::Epoll(it) if Arc::ptr_eq(it, self));
        let guessed = table::get(guess).map(|entry| (guess, entry));
        guessed.into_iter().chain(table::all()).find(|(_, entry)| is_it(entry)).map(|(fd, _)| fd)
    }

    /// Leaves it to the kernel for good.
    pub fn abandon(self: &Arc<Self>) {
        if !self.is_barred.swap(true, SeqCst) {
            let members =
                Vec::from_iter(self.state().members.values().filter_map(|it| it.stream()));
            for (stream, fd) in members {
                stream.give_back(fd);
                stream.socket.leave_instance(&stream, self);
            }
            // The bells of streams that are closed would make the instance seem ready.
            self.change(|state| {
                state.members.clear();
                state.hidden = None;
            });
        }
    }

    /// `epoll_ctl` for a stream. Only the first addition takes a system call.
    pub fn control(
        &self,
        stream: &Arc<Stream>,
        operation: c_int,
        asked: Registration,
    ) -> Result<()> {
        self.change(|state| {
            let member = state.members.get_mut(&key(stream.id, asked.fd as u32));
            match (operation, member.as_ref().is_some_and(|it| !it.is_deleted), member) {
                (EPOLL_CTL_ADD, true, _) => Err(Errno::EXIST),
                (EPOLL_CTL_ADD, _, None) => state.add(stream, asked, false),
                (EPOLL_CTL_ADD, false, Some(member)) | (EPOLL_CTL_MOD, true, Some(member)) => {
                    member.ask_for(asked.event);
                    state.heat(key(stream.id, asked.fd as u32));
                    Ok(())
                }
                (EPOLL_CTL_DEL, true, Some(member)) => {
                    member.is_deleted = true;
                    Ok(())
                }
                // The kernel has no such member either, unless it was added behind our back.
                _ => asked.with_kernel(operation).map(drop),
            }
        })
    }

    /// Takes over a registration that the kernel has had.
    pub fn adopt(&self, stream: &Arc<Stream>, asked: Registration, is_spent: bool) -> Result<()> {
        self.change(|state| state.add(stream, asked, is_spent))
    }

    /// Hands one back. Returns whether that has to wait until it is rearmed.
    pub fn release(&self, stream: &Stream, asked: Registration) -> bool {
        self.change(|state| state.release(stream, asked))
    }

    pub fn forget(&self, stream: &Stream) {
        self.change(|state| state.forget(stream));
    }

    /// `epoll_pwait`, with `room` for at least one event.
    pub fn wait(
        &self,
        fd: RawFd,
        room: &mut [epoll_event],
        deadline: Nanos,
        mask: Option<&sigset_t>,
    ) -> Result<usize> {
        let mut time_limit = TimeLimit::new(deadline, mask);
        let mut step = if self.state().has_event() { Step::Look } else { time_limit.first_step() };
        while step != Step::GiveUp {
            let mut state = self.state();
            let is_starved = std::mem::take(&mut state.is_starved);
            let share = if is_starved { room.len() / 2 } else { room.len() };
            // With nothing hot there is nothing to poll for.
            let may_sleep = !is_starved && (step == Step::Sleep || state.hot.is_empty());
            let alarm = if may_sleep { state.cool().0 } else { 0 };
            state.sleepers += usize::from(alarm != 0);
            drop(state);
            let heard = ask_kernel(fd, &mut room[..share], time_limit.left(alarm), &time_limit);

            let mut state = self.state();
            state.sleepers -= usize::from(alarm != 0);
            let heard = heard?;
            let ordinary = sort_out(&mut room[..heard]);
            if ordinary < heard || heard == share {
                state.hear_bells();
            }
            state.is_starved = ordinary == room.len();
            let count = ordinary + state.report(&mut room[ordinary..]);
            state.hand_over();
            let over = std::mem::take(&mut state.over);
            drop(state);
            over.iter().for_each(|(stream, fd)| stream.socket.detach(stream, *fd));
            if count > 0 {
                return Ok(count);
            }
            // A full share says nothing of what else the kernel has.
            step = if heard == share || !over.is_empty() { Step::Look } else { time_limit.step() };
        }
        Ok(0)
    }
}

fn ask_kernel(
    fd: RawFd,
    room: &mut [epoll_event],
    timeout: Option<Duration>,
    time_limit: &TimeLimit,
) -> Result<usize> {
    if room.is_empty() {
        return Ok(0);
    }
    let milliseconds = |it: Duration| it.as_micros().div_ceil(1000).min(c_int::MAX as _) as c_int;
    let (timeout, len) = (timeout.map_or(-1, milliseconds), room.len() as c_int);
    // SAFETY: `room` has that length, and the mask outlives the call or is null.
    let count =
        unsafe { real::epoll_pwait(fd, room.as_mut_ptr(), len, timeout, time_limit.mask()) };
    real::from_c(count as isize)
}
