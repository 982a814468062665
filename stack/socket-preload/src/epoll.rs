//! An epoll instance of the program's, some of whose members are ready by what is in shared memory.
//!
//! The kernel's instance keeps the ordinary descriptors. Ours go into a hidden instance within it,
//! each with its bell, so that a wait in the kernel ends for either kind. As in NAPI, a member
//! that has been rung is *hot*, and is polled with its bell silent. It cools, and asks to be rung
//! again, before a thread sleeps. So a wait costs nothing for idle members.

mod member;
mod state;

use std::ffi::{c_int, c_short};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event, sigset_t};
use offpath_os::clock::Nanos;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use self::member::Member;
use self::state::State;
use crate::patience::{Patience, Step};
use crate::poll::{self, Source};
use crate::socket::INPUT;
use crate::{Result, borrow, real};

/// The upper half of the data of our events in the kernel's instance, which is no pointer and no
/// likely index. The lower is the descriptor of a nested instance, or `NONE` for the hidden one.
const TAG: u32 = 0xA5F7_0FF9;
/// The id in the keys of nested instances, and the descriptor in those of bells.
const NONE: u32 = u32::MAX;

/// The registrations of a socket that is not connected yet, which must follow it if it joins.
pub type Early = Mutex<Vec<Registration>>;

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

#[derive(Default)]
pub struct Epoll {
    is_in_use: AtomicBool,
    state: Mutex<State>,
}

/// While it lives, a thread may sleep on the instance's descriptor without missing an event.
pub struct Nap {
    epoll: Arc<Epoll>,
    /// When it must be over.
    pub alarm: Nanos,
    _nested: Vec<Nap>,
}

impl Drop for Nap {
    fn drop(&mut self) {
        self.epoll.state().sleepers -= 1;
    }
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
        if events[index].u64 >> 32 != u64::from(TAG) {
            events.swap(ordinary, index);
            ordinary += 1;
        }
    }
    ordinary
}

impl Epoll {
    /// Whether it has ever had a member of ours.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `epoll_ctl`. The kernel judges the operation.
    pub fn control(&self, operation: c_int, asked: Registration, source: &Source) -> Result<usize> {
        let state = &mut *self.state();
        let (fd, low) = (borrow(asked.fd), asked.fd as u32);
        let (keeper, key, data) = match source {
            Source::Socket(it)
                if it.is_plain() && !state.members.contains_key(&key(it.id, low)) =>
            {
                return asked.with_kernel(operation);
            }
            Source::Socket(socket) => {
                let hidden = state.hide_within(asked.epoll)?;
                (hidden, key(socket.id, low), key(socket.id, low))
            }
            // In the hidden instance it would count double toward the kernel's limit on nesting.
            Source::Epoll(_) => (borrow(asked.epoll), key(NONE, low), key(TAG, low)),
        };
        self.is_in_use.store(true, Relaxed);
        let every_edge = EventFlags::IN | EventFlags::OUT | EventFlags::PRI | EventFlags::RDHUP;
        let (data, every_edge) = (EventData::new_u64(data), every_edge | EventFlags::ET);
        match operation {
            EPOLL_CTL_ADD => epoll::add(keeper, fd, data, every_edge)?,
            EPOLL_CTL_MOD => epoll::modify(keeper, fd, data, every_edge)?,
            EPOLL_CTL_DEL => {
                state.members.remove(&key);
                state.hot.retain(|&hot| hot != key);
                return epoll::delete(keeper, fd).map(|()| 0);
            }
            _ => return Err(Errno::INVAL),
        }
        let member = Member::new(asked, source);
        if !state.members.contains_key(&key)
            && let Err(error) = member.ring_within(keeper)
        {
            let _ = epoll::delete(keeper, fd);
            return Err(error);
        }
        if !state.members.insert(key, member).is_some_and(|old| old.is_hot) {
            state.hot.push_back(key);
        }
        if state.members.len() >= state.tidy_at {
            state.members.retain(|_, member| member.is_open());
            state.tidy_at = 2 * state.members.len() + 16;
        }
        state.hand_over();
        Ok(0)
    }

    /// `epoll_pwait`, with `room` for at least one event.
    pub fn wait(
        self: &Arc<Self>,
        fd: RawFd,
        room: &mut [epoll_event],
        deadline: Nanos,
        mask: Option<&sigset_t>,
    ) -> Result<usize> {
        let mut patience = Patience::new(deadline, mask);
        let mut step = Step::Look;
        while step != Step::GiveUp {
            let is_starved = {
                let mut state = self.state();
                state.release_plain(fd);
                std::mem::take(&mut state.is_starved)
            };
            let share = if is_starved { room.len() / 2 } else { room.len() };
            let nap = if step == Step::Sleep && !is_starved { self.nap() } else { None };
            let timeout = patience.left(nap.as_ref().map_or(0, |nap| nap.alarm));
            let heard = ask_kernel(fd, &mut room[..share], timeout, &patience)?;
            drop(nap);
            let ordinary = sort_out(&mut room[..heard]);

            let mut state = self.state();
            for event in &room[ordinary..heard] {
                if let Some(nested) = state.members.get_mut(&key(NONE, event.u64 as u32)) {
                    nested.hear_kernel();
                }
            }
            if ordinary < heard || heard == share {
                state.hear_bells();
            }
            state.is_starved = ordinary == room.len();
            let count = ordinary + state.report(&mut room[ordinary..]);
            state.hand_over();
            drop(state);
            if count > 0 {
                return Ok(count);
            }
            // A full share says nothing of what else the kernel has.
            step = if heard == share { Step::Look } else { patience.step() };
        }
        Ok(0)
    }

    /// The instance's own poll events.
    pub fn events(&self, fd: RawFd) -> c_short {
        let state = &mut *self.state();
        state.hear_bells();
        let mut is_ready = false;
        for key in &state.hot {
            let member = state.members.get_mut(key);
            is_ready |= member.is_some_and(|member| member.due(&mut state.activity) != 0);
        }
        state.hand_over();
        if is_ready { INPUT } else { poll::now(fd, INPUT) }
    }

    fn activity(&self) -> u64 {
        self.state().activity
    }

    /// Cools every member. `None` if one is ready.
    pub fn nap(self: &Arc<Self>) -> Option<Nap> {
        let mut state = self.state();
        let ((alarm, _), nested) = state.cool();
        if alarm == 0 {
            return None;
        }
        state.sleepers += 1;
        Some(Nap { epoll: self.clone(), alarm, _nested: nested })
    }
}

fn ask_kernel(
    fd: RawFd,
    room: &mut [epoll_event],
    timeout: Option<Duration>,
    patience: &Patience,
) -> Result<usize> {
    if room.is_empty() {
        return Ok(0);
    }
    let milliseconds = |it: Duration| it.as_micros().div_ceil(1000).min(c_int::MAX as _) as c_int;
    let (timeout, len) = (timeout.map_or(-1, milliseconds), room.len() as c_int);
    // SAFETY: `room` has that length, and the mask outlives the call or is null.
    let count = unsafe { real::epoll_pwait(fd, room.as_mut_ptr(), len, timeout, patience.mask()) };
    real::from_c(count as isize)
}
