//! An endpoint's own calls: starting them, holding back those that the pool has no room for, and
//! ending them.

use std::task::Waker;

use offpath_os::clock::{self, NEVER, Nanos};
use offpath_pool::Buffer;
use offpath_wire::{
    CallId, Descriptor, Error, FunctionId, Kind, MAX_TTL, Mark, PIECE_TTL, Pin, Ttl,
};

use super::{Endpoint, hand_over};
use crate::links::LinkId;
use crate::{DEFAULT_TIMEOUT, Result};

pub(super) enum Progress {
    Awaited(Option<Waker>),
    Detached(u64),
    Abandoned,
    Finished(Result<Buffer>),
}

pub(super) struct Pending {
    /// `None` for a timer, and for a call that is held back or has finished.
    pub link: Option<LinkId>,
    /// Once it has failed, the function that is to blame.
    callee: FunctionId,
    began: Nanos,
    progress: Progress,
}

impl Pending {
    #[inline]
    fn new(link: Option<LinkId>, callee: FunctionId) -> Self {
        Self { link, callee, began: 0, progress: Progress::Awaited(None) }
    }
}

/// A call that waits for room, with its payload outside the pool.
pub(super) struct Held {
    id: CallId,
    kind: Kind,
    payload: Buffer,
    deadline: Nanos,
    mark: Option<Mark>,
}

impl Endpoint {
    #[inline]
    pub fn start(
        &mut self,
        kind: Kind,
        peer: FunctionId,
        payload: Buffer,
        timeout: Option<Nanos>,
    ) -> Result<CallId> {
        self.check_attached()?;
        let inherited = self.inherited.map(|deadline| (deadline, clock::now()));
        let left = inherited.map(|(deadline, now)| deadline.saturating_sub(now));
        let timeout = timeout.zip(left).map(|(own, left)| own.min(left)).or(timeout).or(left);
        let timeout = timeout.unwrap_or(clock::nanos(DEFAULT_TIMEOUT)).min(clock::nanos(MAX_TTL));
        if timeout == 0 {
            return Err(Error::Deadline);
        }
        if self.under_way >= self.few && (!self.held.is_empty() || self.is_crowded()) {
            return self.hold(kind, peer, payload, timeout);
        }
        let payload = self.adopt(payload)?;
        let link = self.links.toward(peer, self.now).ok_or(Error::Unavailable)?;
        if !link.liveness.has_room(self.holder.pool().layout().buffers, self.now) {
            return Err(Error::Overloaded);
        }
        let pending = Pending::new(Some(link.id), peer);
        let id = self.calls.open(pending, NEVER).ok_or(Error::Overloaded)?;
        let ttl = Ttl::from_nanos(timeout);
        link.liveness.called(self.now);
        self.under_way += 1;
        if let Some(parent) = self.traces.current {
            link.channel.send(self.traces.begin_call(parent, id, peer).announce(id));
        }
        hand_over(link, Descriptor { id, peer, ttl, ..Descriptor::new(kind) }, payload);
        if !self.batching {
            link.channel.flush();
        }
        // The clock is read last, while the descriptor is already on its way.
        let began = inherited.map_or_else(clock::now, |(_, now)| now);
        if let Some(pending) = self.calls.set_deadline(id, began + timeout) {
            pending.began = began;
        }
        Ok(id)
    }

    /// One instance's fan-outs take half of the pool at most, and less while others are using it.
    /// Each open request has one call besides, or calls that lead back here would wait for ever.
    pub(super) fn is_crowded(&self) -> bool {
        let (pool, fanned) =
            (self.holder.pool(), self.under_way.saturating_sub(self.handling.count()));
        fanned >= self.few && (fanned >= pool.layout().buffers / 2 || pool.is_nearly_full())
    }

    #[cold]
    fn hold(
        &mut self,
        kind: Kind,
        peer: FunctionId,
        payload: Buffer,
        timeout: Nanos,
    ) -> Result<CallId> {
        let (began, payload) = (clock::now(), payload.spill());
        let (pending, deadline) = (Pending { began, ..Pending::new(None, peer) }, began + timeout);
        let id = self.calls.open(pending, deadline).ok_or(Error::Overloaded)?;
        let mark = self.traces.current.map(|parent| self.traces.begin_call(parent, id, peer));
        self.held.push_back(Held { id, kind, payload, deadline, mark });
        Ok(id)
    }

    /// Sends the held calls that there is room for. One whose caller has let go of it runs too.
    #[cold]
    pub(super) fn release(&mut self) {
        while !self.is_crowded()
            && let Ok(mut buffer) = self.holder.alloc()
            && let Some(Held { id, kind, payload, deadline, mark }) = self.held.pop_front()
        {
            let (Some(pending), true) = (self.calls.get(id), deadline > self.now) else { continue };
            let (peer, ttl) = (pending.callee, Ttl::from_nanos(deadline - self.now));
            let link = self.links.toward(peer, self.now).ok_or(Error::Unavailable);
            match buffer.append(&payload).and(link) {
                Ok(link) => {
                    link.liveness.called(self.now);
                    (pending.link, self.under_way) = (Some(link.id), self.under_way + 1);
                    mark.into_iter().for_each(|it| link.channel.send(it.announce(id)));
                    hand_over(link, Descriptor { id, peer, ttl, ..Descriptor::new(kind) }, buffer);
                }
                Err(error) => self.finish(id, Err(error), None),
            }
        }
    }

    /// A call to one certain instance, which is not counted in the metrics.
    pub fn start_piece(&mut self, peer: FunctionId, pin: Pin, payload: Buffer) -> Result<CallId> {
        let link = self.links.toward_pin(peer, pin).ok_or(Error::Lost)?;
        let (pending, time) =
            (Pending::new(Some(link.id), FunctionId::MAX), clock::nanos(PIECE_TTL));
        let id = self.calls.open(pending, clock::now() + time).ok_or(Error::Overloaded)?;
        let direct =
            Descriptor { id, peer, ttl: Ttl::from_nanos(time), ..Descriptor::new(Kind::Request) };
        link.liveness.called(self.now);
        self.under_way += 1;
        let descriptor = link.function.map_or(Descriptor::piece(id, peer, pin), |_| direct);
        hand_over(link, descriptor, payload);
        Ok(id)
    }

    pub fn start_timer(&mut self, duration: Nanos) -> Result<CallId> {
        // No function has this id, so it is not counted as a call.
        let pending = Pending::new(None, FunctionId::MAX);
        self.calls.open(pending, clock::now().saturating_add(duration)).ok_or(Error::Overloaded)
    }

    /// A call's result, if it has one. If not, `waker` is woken when it does.
    #[inline]
    pub fn take_result(&mut self, id: CallId, waker: Option<&Waker>) -> Option<Result<Buffer>> {
        if let Progress::Awaited(slot) = &mut self.calls.get(id)?.progress {
            *slot = waker.cloned();
            return None;
        }
        let Pending { progress: Progress::Finished(result), callee, .. } = self.calls.close(id)?
        else {
            return None;
        };
        Some(result.inspect_err(|error| self.failure = Some((*error, callee))))
    }

    pub fn detach(&mut self, call: Result<CallId>, tag: u64) {
        match call.map(|id| (id, self.take_result(id, None))) {
            Ok((id, None)) => self.calls.get(id).expect("open").progress = Progress::Detached(tag),
            Ok((_, Some(result))) => {
                let culprit = self.failure.map_or(FunctionId::MAX, |it| it.1);
                self.finished.push_back((tag, result, culprit));
            }
            Err(error) => self.finished.push_back((tag, Err(error), FunctionId::MAX)),
        }
    }

    /// A call that is under way or held back goes on, and its result is dropped when it comes.
    pub fn abandon(&mut self, id: CallId) {
        let Some(pending) = self.calls.get(id) else { return };
        let is_open = pending.link.is_none() && matches!(pending.progress, Progress::Awaited(_));
        if is_open && self.held.iter().rev().any(|it| it.id == id) {
            return pending.progress = Progress::Abandoned;
        }
        self.under_way -= u32::from(pending.link.is_some());
        self.traces.end_call(id);
        self.calls.close(id);
    }

    #[inline]
    pub(super) fn finish(
        &mut self,
        id: CallId,
        mut result: Result<Buffer>,
        culprit: Option<FunctionId>,
    ) {
        let Some(Pending { progress, callee, began, link }) = self.calls.get(id) else { return };
        if matches!(progress, Progress::Finished(_)) {
            return;
        }
        self.tally.record(*callee, *began, self.now, result.is_err());
        self.under_way -= u32::from(link.take().is_some());
        *callee = culprit.unwrap_or(*callee);
        if self.traces.end_call(id) {
            self.tally.hasten(self.now);
        }
        // Its caller may keep it until the held ones have ended too.
        if !self.held.is_empty() {
            result = result.map(Buffer::spill);
        }
        match progress {
            Progress::Awaited(waker) => {
                let waker = waker.take();
                *progress = Progress::Finished(result);
                return waker.into_iter().for_each(Waker::wake);
            }
            Progress::Detached(tag) => self.finished.push_back((*tag, result, *callee)),
            Progress::Abandoned | Progress::Finished(_) => {}
        }
        self.calls.close(id);
    }
}
