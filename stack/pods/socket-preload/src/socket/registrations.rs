//! A socket's registrations with epoll, which are the kernel's or the library's as its bytes are.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLEXCLUSIVE, EPOLLONESHOT};
use rustix::io::Errno;

use super::{Phase, Socket, State};
use crate::Result;
use crate::epoll::{Epoll, Registration};
use crate::stream::Stream;

pub(super) struct Record {
    instance: Weak<Epoll>,
    asked: Registration,
    /// It is one-shot and has had its event, and the kernel cannot take one in that state.
    is_withheld: bool,
    is_deleted: bool,
}

impl Record {
    fn is_one_shot(&self) -> bool {
        self.asked.event.events & EPOLLONESHOT as u32 != 0
    }

    /// With a descriptor that the instance has now. `None` if it has been closed.
    fn find(&self) -> Option<(Arc<Epoll>, Registration)> {
        let instance = self.instance.upgrade()?;
        let epoll = instance.descriptor(self.asked.epoll)?;
        Some((instance, Registration { epoll, ..self.asked }))
    }
}

impl State {
    pub(super) fn are_records_in_sight(&self) -> bool {
        self.records.iter().filter_map(|it| it.instance.upgrade()).all(|it| it.is_in_sight())
    }

    /// Only the kernel knows whether a one-shot has had its event, except as it is being rearmed.
    pub(super) fn can_move_records(&self, rearmed: Option<RawFd>) -> bool {
        let is_known = |it: &Record| !it.is_one_shot() || Some(it.asked.epoll) == rearmed;
        self.are_records_in_sight() && self.records.iter().all(is_known)
    }

    pub(super) fn move_records(&mut self, stream: &Arc<Stream>) -> bool {
        self.records.iter_mut().all(|record| {
            let Some((instance, asked)) = record.find() else { return true };
            let is_moved = instance.adopt(stream, asked, record.is_one_shot()).is_ok();
            is_moved
                && (std::mem::take(&mut record.is_withheld)
                    || asked.with_kernel(EPOLL_CTL_DEL).is_ok()
                    || {
                        instance.forget(stream);
                        false
                    })
        })
    }

    pub(super) fn release_records(&mut self, stream: &Arc<Stream>) {
        for record in &mut self.records {
            if let Some((instance, asked)) = record.find() {
                record.is_withheld |= instance.release(stream, asked);
            }
        }
        self.records.retain(|record| !record.is_deleted);
    }
}

impl Socket {
    /// `epoll_ctl`.
    pub fn control(
        self: &Arc<Self>,
        instance: &Arc<Epoll>,
        operation: c_int,
        asked: Registration,
    ) -> Result<usize> {
        let state = &mut *self.state();
        if operation == EPOLL_CTL_MOD
            && matches!(state.phase, Phase::Offered(_))
            && state.records.iter().any(Record::is_one_shot)
        {
            self.advance(state, asked.fd, Some(asked.epoll));
        }
        let is_it =
            |it: &Record| it.instance.as_ptr() == Arc::as_ptr(instance) && it.asked.fd == asked.fd;
        let place = state.records.iter().position(is_it);
        let is_withheld = place.is_some_and(|place| state.records[place].is_withheld);
        let stream =
            if let Phase::Attached(stream) = &state.phase { stream.upgrade() } else { None };
        let is_kernels = instance.is_barred() || asked.event.events & EPOLLEXCLUSIVE as u32 != 0;
        if is_kernels {
            self.bar();
            stream.iter().for_each(|stream| stream.give_back(asked.fd));
        }
        match (stream.filter(|_| !is_kernels), operation) {
            (_, EPOLL_CTL_ADD) if is_withheld => return Err(Errno::EXIST),
            (_, EPOLL_CTL_DEL) if is_withheld => {}
            (_, EPOLL_CTL_MOD) if is_withheld => _ = asked.with_kernel(EPOLL_CTL_ADD)?,
            (Some(stream), _) => instance.control(&stream, operation, asked)?,
            (None, _) => _ = asked.with_kernel(operation)?,
        }
        self.is_awaited.store(true, Relaxed);
        match (place, operation) {
            // A deleted one is kept while it is the library's, which has yet to tell the kernel.
            (Some(place), EPOLL_CTL_DEL)
                if !matches!(state.phase, Phase::Attached(_)) || is_withheld =>
            {
                state.records.swap_remove(place);
            }
            (Some(place), _) => {
                let record = &mut state.records[place];
                (record.asked, record.is_withheld, record.is_deleted) =
                    (asked, false, operation == EPOLL_CTL_DEL);
            }
            (None, EPOLL_CTL_DEL) => {}
            (None, _) => {
                state.records.retain(|it| it.instance.strong_count() > 0);
                let instance = Arc::downgrade(instance);
                state.records.push(Record {
                    instance,
                    asked,
                    is_withheld: false,
                    is_deleted: false,
                });
            }
        }
        Ok(0)
    }

    /// Gives the kernel what it has in `instance`, whether or not its stream is over.
    pub fn leave_instance(&self, stream: &Arc<Stream>, instance: &Arc<Epoll>) {
        for record in &mut self.state().records {
            if let Some((_, asked)) = record.find().filter(|(it, _)| Arc::ptr_eq(it, instance)) {
                record.is_withheld |= instance.release(stream, asked);
            }
        }
    }

    /// For a stream whose last descriptor is being closed.
    pub fn forget_records(&self, stream: &Arc<Stream>) {
        if let Ok(state) = self.state.try_lock() {
            state
                .records
                .iter()
                .filter_map(|it| it.instance.upgrade())
                .for_each(|it| it.forget(stream));
        }
    }
}
