//! An instance's members, and which of them are hot.

use std::collections::{BTreeMap, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use libc::{EPOLL_CTL_ADD, epoll_event};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::member::Member;
use super::{NONE, Nap, Registration, TAG, key};
use crate::hidden::Hidden;
use crate::{Result, borrow};

/// In a loop too busy to sleep, a member that has been idle this long cools all the same.
const COOLING: Nanos = MILLISECOND;

#[derive(Default)]
pub struct State {
    pub hidden: Option<Hidden>,
    /// By socket and descriptor, as a socket's duplicates are members of their own.
    pub members: BTreeMap<u64, Member>,
    pub hot: VecDeque<u64>,
    pub tidy_at: usize,
    /// Threads asleep on this instance or on one around it.
    pub sleepers: usize,
    /// The kernel's events filled the last caller's array.
    pub is_starved: bool,
    /// Grows with the news of its members, for an edge-triggered instance around it.
    pub activity: u64,
}

impl State {
    /// The hidden instance, which lasts as long as the state.
    pub fn hide_within(&mut self, epoll: RawFd) -> Result<BorrowedFd<'static>> {
        let hidden = match self.hidden.take() {
            Some(hidden) => hidden,
            None => {
                let hidden = Hidden::new(epoll::create(CreateFlags::CLOEXEC)?)?;
                let data = EventData::new_u64(key(TAG, NONE));
                epoll::add(borrow(epoll), &hidden, data, EventFlags::IN).map(|()| hidden)?
            }
        };
        Ok(borrow(self.hidden.insert(hidden).as_fd().as_raw_fd()))
    }

    pub fn hear_bells(&mut self) {
        let Some(hidden) = &self.hidden else { return };
        let mut events = [MaybeUninit::uninit(); 128];
        while let Ok((heard, spare)) = epoll::wait(hidden, &mut events, Some(&Timespec::default()))
        {
            for last in heard.iter().map(|event| event.data.u64()) {
                let is_bell = last as u32 == NONE;
                let first = if is_bell { last >> 32 << 32 } else { last };
                for (&key, member) in self.members.range_mut(first..=last) {
                    if !is_bell {
                        member.hear_kernel();
                    }
                    if !std::mem::replace(&mut member.is_hot, true) {
                        self.hot.push_back(key);
                    }
                }
            }
            if !spare.is_empty() {
                break;
            }
        }
    }

    /// Hands the kernel those members whose peers have turned out to lack the library.
    pub fn release_plain(&mut self, epoll: RawFd) {
        let Some(hidden) = &self.hidden else { return };
        self.hot.retain(|&key| {
            let fd = key as RawFd;
            let plain = self.members.get(&key).and_then(|member| member.if_plain_at(fd));
            let add = |event| Registration { epoll, fd, event }.with_kernel(EPOLL_CTL_ADD).is_ok();
            let is_released = plain.is_some_and(add);
            if is_released {
                let _ = epoll::delete(hidden, borrow(fd));
                self.members.remove(&key);
            }
            !is_released
        });
    }

    /// Members take turns, as there may not be room for all.
    pub fn report(&mut self, room: &mut [epoll_event]) -> usize {
        let (now, mut count) = (clock::now(), 0);
        for _ in 0..self.hot.len() {
            let Some(event) = room.get_mut(count) else { break };
            let Some(key) = self.hot.pop_front() else { break };
            let Some(member) = self.members.get_mut(&key) else { continue };
            if let Some(due) = member.take_event(&mut self.activity) {
                (*event, count, member.last_event) = (due, count + 1, now);
            } else if now.saturating_sub(member.last_event) > COOLING {
                member.cool(&mut self.activity, &mut Vec::new());
            }
            if member.is_hot {
                self.hot.push_back(key);
            }
        }
        count
    }

    /// Gives the earliest alarm with its member, and the naps of nested instances.
    pub fn cool(&mut self) -> ((Nanos, u64), Vec<Nap>) {
        let (mut earliest, mut nested) = ((NEVER, 0), Vec::new());
        self.hot.retain(|key| {
            self.members.get_mut(key).is_some_and(|member| {
                earliest = earliest.min((member.cool(&mut self.activity, &mut nested), *key));
                member.is_hot
            })
        });
        (earliest, nested)
    }

    /// A thread that leaves hot members behind must not leave other threads asleep.
    pub fn hand_over(&mut self) {
        if self.sleepers > 0
            && let ((alarm, ready), _) = self.cool()
            && alarm != NEVER
            && let (Some(hidden), Some(member)) = (&self.hidden, self.members.get(&ready))
        {
            let _ = member.ring_within(hidden);
        }
    }
}
