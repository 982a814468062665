//! The state behind a `Function`: open calls, waiting requests and the loop that feeds both.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use offpath_control::elastic::ReplicaId;
use offpath_os::clock::{self, NEVER, Nanos, SECOND};
use offpath_os::pace::{Pace, Pacer, Wait};
use offpath_pool::{Buffer, Holder};
use offpath_wire::{CallId, Calls, Descriptor, Error, FunctionId, InstanceId, Kind, MAX_TTL, Ttl};

use crate::handling::Handling;
use crate::links::{Link, LinkId, Links};
use crate::usage::Tally;
use crate::{DEFAULT_TIMEOUT, Result};

/// The most descriptors taken from one link in a pass.
const BATCH: usize = 256;

enum Progress {
    Awaited(Option<Waker>),
    Detached(u64),
    Finished(Result<Buffer>),
}

struct Pending {
    /// `None` for a timer.
    link: Option<LinkId>,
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

/// Where a reply goes, and by when.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReplyPath {
    link: LinkId,
    id: CallId,
    pub deadline: Nanos,
}

pub(crate) struct Incoming {
    pub payload: Buffer,
    pub caller: FunctionId,
    pub wants_reply: bool,
    pub path: ReplyPath,
}

pub(crate) enum Outcome {
    Request(Incoming),
    Finished(u64, Result<Buffer>),
}

pub(crate) struct Endpoint {
    links: Links,
    holder: Holder,
    calls: Calls<Pending>,
    inbox: VecDeque<Incoming>,
    finished: VecDeque<(u64, Result<Buffer>)>,
    tally: Tally,
    pacer: Pacer,
    armed: bool,
    /// As of the last pass.
    pub now: Nanos,
    /// Whether sends leave the doorbell to a later flush.
    pub batching: bool,
    /// The deadline of the request whose handler is running.
    pub inherited: Option<Nanos>,
    pub handling: Handling,
    /// What to tell the engine once this instance is idle.
    retirement: Option<(LinkId, Descriptor)>,
}

/// Puts `payload` behind `descriptor` and queues it.
#[inline]
fn hand_over(link: &mut Link, descriptor: Descriptor, payload: Buffer) {
    let len = payload.len() as u32;
    link.channel.send(Descriptor { len, buffer: payload.hand_to(link.owner), ..descriptor });
}

impl Endpoint {
    pub fn new(
        links: Links,
        holder: Holder,
        replica: ReplicaId,
        wait: Wait,
        on_sockets: bool,
    ) -> Self {
        Self {
            tally: Tally::new(links.functions()),
            handling: Handling::new(holder.clone(), replica),
            links,
            holder,
            calls: Calls::default(),
            inbox: VecDeque::new(),
            finished: VecDeque::new(),
            pacer: Pacer::new(wait, on_sockets),
            armed: false,
            now: clock::now(),
            batching: false,
            inherited: None,
            retirement: None,
        }
    }

    #[inline]
    pub fn check_attached(&self) -> Result<()> {
        if self.links.detached || self.holder.is_inherited() {
            Err(Error::Detached)
        } else {
            Ok(())
        }
    }

    /// `Buffer::empty`, or a buffer of another attachment, has to move into our pool to be sent.
    #[inline]
    fn adopt(&self, payload: Buffer) -> Result<Buffer> {
        if payload.belongs_to(&self.holder) {
            return Ok(payload);
        }
        let mut ours = self.holder.alloc()?;
        ours.append(&payload).map(|()| ours)
    }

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
        let payload = self.adopt(payload)?;
        let link = self.links.toward(peer).ok_or(Error::Unavailable)?;
        if !link.liveness.has_room(self.holder.pool().layout().buffers, self.now) {
            return Err(Error::Overloaded);
        }
        let pending = Pending::new(Some(link.id), peer);
        let id = self.calls.open(pending, NEVER).ok_or(Error::Overloaded)?;
        let ttl = Ttl::from_nanos(timeout);
        link.liveness.called();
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
        match self.calls.close(id)?.progress {
            Progress::Finished(result) => Some(result),
            _ => None,
        }
    }

    pub fn detach(&mut self, call: Result<CallId>, tag: u64) {
        match call.map(|id| (id, self.take_result(id, None))) {
            Ok((id, None)) => self.calls.get(id).expect("open").progress = Progress::Detached(tag),
            Ok((_, Some(result))) => self.finished.push_back((tag, result)),
            Err(error) => self.finished.push_back((tag, Err(error))),
        }
    }

    pub fn abandon(&mut self, id: CallId) {
        self.calls.close(id);
    }

    #[inline]
    fn finish(&mut self, id: CallId, result: Result<Buffer>) {
        let Some(Pending { progress, callee, began, .. }) = self.calls.get(id) else { return };
        if !matches!(progress, Progress::Finished(_)) {
            self.tally.record(*callee, *began, self.now, result.is_err());
        }
        match progress {
            Progress::Awaited(waker) => {
                let waker = waker.take();
                *progress = Progress::Finished(result);
                waker.into_iter().for_each(Waker::wake);
            }
            Progress::Detached(tag) => {
                self.finished.push_back((*tag, result));
                self.calls.close(id);
            }
            Progress::Finished(_) => {}
        }
    }

    #[inline]
    pub fn reply(&mut self, path: ReplyPath, result: Result<Buffer>) {
        let result = match result {
            _ if self.holder.is_inherited() => return,
            _ if self.now > path.deadline => Err(Error::Deadline),
            Ok(payload) if payload.is_empty() => Ok(None),
            Ok(payload) => self.adopt(payload).map(Some),
            // These promise that nothing ran, which was true only of the handler's own call.
            Err(Error::Unavailable | Error::Overloaded) => Err(Error::Downstream),
            Err(Error::Detached) => Err(Error::Lost),
            Err(error) => Err(error),
        };
        let Some(link) = self.links.get(path.link) else { return };
        match result {
            Ok(Some(payload)) => {
                hand_over(
                    link,
                    Descriptor { id: path.id, ..Descriptor::new(Kind::Reply) },
                    payload,
                );
            }
            result => link.channel.send(Descriptor::done(path.id, result.map(drop))),
        }
        if !self.batching {
            link.channel.flush();
        }
    }

    pub fn queued(&self) -> usize {
        self.inbox.len()
    }

    /// The oldest request that somebody is still waiting for.
    #[inline]
    pub fn next_request(&mut self) -> Option<Incoming> {
        loop {
            let incoming = self.inbox.pop_front()?;
            let in_time = self.now <= incoming.path.deadline;
            if !(in_time && incoming.wants_reply) {
                self.reply(incoming.path, Ok(Buffer::empty()));
            }
            if in_time {
                return Some(incoming);
            }
        }
    }

    pub fn next_outcome(&mut self) -> Option<Outcome> {
        match self.finished.pop_front() {
            Some((tag, result)) => Some(Outcome::Finished(tag, result)),
            None => self.next_request().map(Outcome::Request),
        }
    }

    /// Reads every link once. Returns whether anything happened.
    #[inline]
    pub fn pump(&mut self) -> bool {
        self.now = clock::now();
        if std::mem::take(&mut self.armed) {
            self.links.iter_mut().for_each(|link| link.channel.disarm());
        }
        self.handling.review();
        let mut worked = false;
        for place in 0..self.links.all.len() {
            for _ in 0..BATCH {
                let Some(link) = &mut self.links.all[place] else { break };
                let Some(next) = link.channel.recv().transpose() else { break };
                let Link { id, owner, function, .. } = *link;
                match next {
                    Ok(descriptor) => {
                        link.note(descriptor.kind);
                        self.receive(id, owner, function, descriptor);
                    }
                    Err(_) => self.lose(id),
                }
                worked = true;
            }
        }
        for id in self.calls.expired(self.now) {
            if let Some(Pending { link: Some(link), progress, .. }) = self.calls.get(id)
                && !matches!(progress, Progress::Finished(_))
            {
                self.links.probe(*link, self.now);
            }
            self.finish(id, Err(Error::Deadline));
            worked = true;
        }
        if self.now >= self.links.report_at {
            self.links.report_silences(self.now);
        }
        if self.now >= self.links.retry_at {
            self.links.dial(self.now);
        }
        if self.now >= self.tally.report_at {
            self.tally.report(&self.links.agent, self.now);
        }
        worked
    }

    #[inline]
    fn receive(
        &mut self,
        link: LinkId,
        owner: InstanceId,
        sibling: Option<FunctionId>,
        descriptor: Descriptor,
    ) {
        let Descriptor { kind, len, buffer, id, peer, ttl, status } = descriptor;
        let payload = match kind {
            Kind::Done => status.map(|()| Buffer::empty()),
            Kind::Probe | Kind::Alive => return,
            Kind::Retire => return self.retirement = Some((link, descriptor)),
            _ => self.holder.claim(owner, buffer, len).ok_or(Error::Lost),
        };
        if let Kind::Request | Kind::Message = kind {
            let path = ReplyPath { link, id, deadline: self.now + ttl.as_nanos() };
            let (caller, wants_reply) = (sibling.unwrap_or(peer), kind == Kind::Request);
            match payload {
                Ok(payload) => {
                    self.inbox.push_back(Incoming { payload, caller, wants_reply, path })
                }
                Err(error) => self.reply(path, Err(error)),
            }
        } else if self.calls.get(id).is_some_and(|pending| pending.link == Some(link)) {
            self.finish(id, payload);
        }
    }

    fn lose(&mut self, link: LinkId) {
        self.links.close(link);
        for id in self.calls.select(|pending| pending.link == Some(link)) {
            self.finish(id, Err(Error::Lost));
        }
    }

    #[inline]
    pub fn flush(&mut self) {
        if !self.holder.is_inherited() {
            self.links.iter_mut().for_each(|link| link.channel.flush());
        }
    }

    /// Only for when the program has asked to wait, and so is not in the middle of anything.
    #[cold]
    fn retire_if_idle(&mut self) {
        if self.inbox.is_empty()
            && self.finished.is_empty()
            && self.handling.is_idle()
            && self.calls.select(|pending| pending.link.is_some()).is_empty()
            && let Some((link, word)) = self.retirement.take()
        {
            self.tally.report(&self.links.agent, self.now);
            self.links.get(link).into_iter().for_each(|link| link.channel.send(word));
        }
    }

    /// Flushes before a wait.
    #[inline]
    fn settle(&mut self) {
        if self.retirement.is_some() {
            self.retire_if_idle();
        }
        self.flush();
    }

    /// Prepares to sleep. Returns when to wake at the latest, or `None` if there is work to do,
    /// which with `on_queued` includes events that have been read but not yet taken.
    pub fn arm(&mut self, on_queued: bool) -> Option<Nanos> {
        self.check_attached().ok()?;
        self.settle();
        self.armed = true;
        let is_queued = on_queued && !(self.inbox.is_empty() && self.finished.is_empty());
        let may_sleep = !is_queued && self.links.iter_mut().all(|link| link.channel.arm());
        let chore = self.links.retry_at.min(self.links.report_at).min(self.tally.report_at);
        may_sleep.then(|| self.calls.next_expiry().min(chore))
    }

    pub fn poll_sockets(&mut self, timeout: Option<Duration>) {
        // A forked child shares its parent's poller, and would steal its wake-ups.
        if !self.holder.is_inherited() {
            self.links.poll(timeout);
        }
    }

    /// Ends a pass: spins, or sleeps until something happens or `limit` comes.
    #[inline]
    pub fn rest(&mut self, worked: bool, limit: Nanos) {
        self.settle();
        match self.pacer.next(self.now, worked) {
            Pace::Continue => {}
            Pace::Peek => self.poll_sockets(Some(Duration::ZERO)),
            Pace::Sleep => {
                let wake_at = self.arm(false).map_or(0, |wake_at| wake_at.min(limit));
                self.poll_sockets(clock::until(wake_at, self.now));
            }
        }
    }

    /// Runs the loop until `take` has something.
    #[inline]
    pub fn block_until<T>(
        &mut self,
        limit: Nanos,
        mut take: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        self.check_attached()?;
        // A caller that always finds work never rests, yet must hear of new siblings and deaths.
        if self.pacer.is_peek_due(self.now) {
            self.poll_sockets(Some(Duration::ZERO));
        }
        let mut is_first = true;
        loop {
            let worked = self.pump();
            // The wait starts here, however long ago the last message was.
            if std::mem::take(&mut is_first) {
                self.pacer.restart(self.now);
            }
            if let Some(found) = take(self) {
                return Ok(found);
            }
            if self.now >= limit {
                self.flush();
                return Err(Error::Deadline);
            }
            self.rest(worked, limit);
            self.check_attached()?;
        }
    }
}

impl Drop for Endpoint {
    /// Descriptors in a ring outlive us, but those in a backlog would not.
    fn drop(&mut self) {
        let limit = clock::now() + SECOND;
        let is_sent = |endpoint: &mut Self| {
            endpoint.flush();
            endpoint.links.iter_mut().all(|link| link.channel.backlog() == 0).then_some(())
        };
        if self.block_until(limit, is_sent).is_ok() {
            self.tally.report(&self.links.agent, self.now);
        }
    }
}
