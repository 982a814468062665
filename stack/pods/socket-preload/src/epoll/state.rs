//! An instance's members, and which of them are hot.

use std::collections::{BTreeMap, VecDeque};
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::member::Member;
use super::{BELL, Registration, TAG, key};
use crate::hidden::Hidden;
use crate::stream::Stream;
use crate::{Result, borrow};

/// In a loop too busy to sleep, a member that has been idle this long cools all the same.
const COOLING: Nanos = MILLISECOND;

#[derive(Default)]
pub struct State {
    pub hidden: Option<Hidden>,
    /// By stream and descriptor, as a socket's duplicates are members of their own.
    pub members: BTreeMap<u64, Member>,
    pub hot: VecDeque<u64>,
    /// Streams that have returned to the kernel, for the waiter to detach once it has no lock.
    pub over: Vec<(Arc<Stream>, RawFd)>,
    /// Threads asleep on this instance.
    pub sleepers: usize,
    /// The kernel's events filled the last caller's array.
    pub is_starved: bool,
    tidy_at: usize,
}

fn keys_of(stream: &Stream) -> RangeInclusive<u64> {
    key(stream.id, 0)..=key(stream.id, BELL)
}

impl State {
    /// The hidden instance, which lasts as long as the state.
    fn hide_within(&mut self, epoll: RawFd) -> Result<BorrowedFd<'static>> {
        let hidden = match self.hidden.take() {
            Some(hidden) => hidden,
            None => {
                let hidden = Hidden::new(epoll::create(CreateFlags::CLOEXEC)?)?;
                epoll::add(borrow(epoll), &hidden, EventData::new_u64(TAG), EventFlags::IN)?;
                hidden
            }
        };
        Ok(borrow(self.hidden.insert(hidden).as_raw_fd()))
    }

    pub fn add(&mut self, stream: &Arc<Stream>, asked: Registration, is_spent: bool) -> Result<()> {
        let (hidden, key) = (self.hide_within(asked.epoll)?, key(stream.id, asked.fd as u32));
        let every_edge = EventFlags::IN | EventFlags::OUT | EventFlags::PRI | EventFlags::RDHUP;
        super::register(
            hidden,
            (borrow(asked.fd), every_edge | EventFlags::ET),
            EventData::new_u64(key),
        )?;
        let member = Member::new(stream, asked, is_spent);
        member.ring_within(hidden).inspect_err(|_| _ = epoll::delete(hidden, borrow(asked.fd)))?;
        if self.members.len() >= self.tidy_at {
            self.members.retain(|_, member| member.stream().is_some());
            self.tidy_at = 2 * self.members.len() + 16;
        }
        self.members.insert(key, member);
        self.heat(key);
        Ok(())
    }

    pub fn heat(&mut self, key: u64) {
        if self.members.get_mut(&key).is_some_and(|it| !std::mem::replace(&mut it.is_hot, true)) {
            self.hot.push_back(key);
        }
    }

    /// Returns whether the member is one-shot and spent, so that the kernel has not been given it.
    pub fn release(&mut self, stream: &Stream, asked: Registration) -> bool {
        let key = key(stream.id, asked.fd as u32);
        let (Some(member), Some(hidden)) = (self.members.remove(&key), &self.hidden) else {
            return false;
        };
        self.hot.retain(|&hot| hot != key);
        let _ = epoll::delete(hidden, borrow(member.fd));
        if self.members.range(keys_of(stream)).next().is_none() {
            let _ = epoll::delete(hidden, stream.bell().0);
        }
        let asked = Registration { fd: member.fd, ..asked };
        // A process that shares the instance may have been first.
        if !member.is_deleted
            && !member.is_spent
            && stream.is_at(member.fd)
            && asked.with_kernel(EPOLL_CTL_ADD) == Err(Errno::EXIST)
        {
            let _ = asked.with_kernel(EPOLL_CTL_MOD);
        }
        member.is_spent && !member.is_deleted
    }

    /// The kernel drops a socket from the hidden instance as it is closed.
    pub fn forget(&mut self, stream: &Stream) {
        let keys = keys_of(stream);
        self.members.extract_if(keys.clone(), |_, _| true).for_each(drop);
        self.hot.retain(|hot| !keys.contains(hot));
    }

    pub fn hear_bells(&mut self) {
        let Some(hidden) = &self.hidden else { return };
        let mut events = [MaybeUninit::uninit(); 128];
        while let Ok((heard, spare)) = epoll::wait(hidden, &mut events, Some(&Timespec::default()))
        {
            for last in heard.iter().map(|event| event.data.u64()) {
                let is_bell = last as u32 == BELL;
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

    pub fn has_event(&mut self) -> bool {
        self.hot.iter().any(|key| self.members.get_mut(key).is_some_and(Member::has_event))
    }

    /// Members take turns, as there may not be room for all.
    pub fn report(&mut self, room: &mut [libc::epoll_event]) -> usize {
        let (now, mut count) = (clock::now(), 0);
        for _ in 0..self.hot.len() {
            let Some(event) = room.get_mut(count) else { break };
            let Some(key) = self.hot.pop_front() else { break };
            let Some(member) = self.members.get_mut(&key) else { continue };
            let Some((stream, _)) = member.stream() else {
                self.members.remove(&key);
                continue;
            };
            if let Some(due) = member.take_event(&stream) {
                (*event, count, member.last_event) = (due, count + 1, now);
            } else if stream.is_over() && member.locate(&stream) {
                self.over.push((stream, member.fd));
            } else if member.last_event == 0 {
                member.last_event = now;
            } else if now.saturating_sub(member.last_event) > COOLING {
                member.cool();
            }
            if member.is_hot {
                self.hot.push_back(key);
            }
        }
        count
    }

    /// Gives the earliest alarm, with its member.
    pub fn cool(&mut self) -> (Nanos, u64) {
        let mut earliest = (NEVER, 0);
        self.hot.retain(|key| {
            self.members.get_mut(key).is_some_and(|member| {
                earliest = earliest.min((member.cool(), *key));
                member.is_hot
            })
        });
        earliest
    }

    /// A thread that leaves hot members behind must not leave other threads asleep.
    #[inline]
    pub fn hand_over(&mut self) {
        if self.sleepers > 0
            && let (0, ready) = self.cool()
            && let (Some(hidden), Some(member)) = (&self.hidden, self.members.get(&ready))
        {
            let _ = member.ring_within(hidden);
        }
    }
}
