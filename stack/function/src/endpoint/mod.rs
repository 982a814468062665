//! The state behind a `Function`: open calls, waiting requests and the loop that feeds both.

mod calls;

use std::collections::VecDeque;
use std::time::Duration;

use calls::{Held, Pending};
use offpath_control::attach::Welcome;
use offpath_control::elastic::ReplicaId;
use offpath_control::trace::{self, Step};
use offpath_http::stream;
use offpath_os::clock::{self, MILLISECOND, Nanos, SECOND};
use offpath_os::pace::{Pace, Pacer};
use offpath_pool::{Buffer, Holder};
use offpath_wire::{
    CallId, Calls, Descriptor, Error, FunctionId, GATEWAY, InstanceId, Kind, Mark, NodeId,
};

use crate::Result;
use crate::batch::Batch;
use crate::handling::Handling;
use crate::links::{Link, LinkId, Links, Standing};
use crate::traces::Traces;
use crate::usage::Tally;

/// The most descriptors taken from one link in a pass.
const BATCH: usize = 256;

/// Where a reply goes, and by when.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReplyPath {
    link: LinkId,
    id: CallId,
    pub deadline: Nanos,
    pub mark: Option<Mark>,
    /// When its handler began, if that is timed.
    began: Nanos,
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
    /// Each with its tag, and whom to blame if it has failed.
    finished: VecDeque<(u64, Result<Buffer>, FunctionId)>,
    /// Calls that have been sent and not ended, and how many of those need no look at the pool.
    under_way: u32,
    few: u32,
    held: VecDeque<Held>,
    /// The last failure that the program has been given, and whom to blame for it.
    pub failure: Option<(Error, FunctionId)>,
    pub traces: Traces,
    /// Whether the program knows of [long bodies](offpath_http::stream).
    pub takes_pieces: bool,
    tally: Tally,
    pacer: Pacer,
    batch: Option<Batch>,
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
        welcome: &Welcome,
        on_sockets: bool,
    ) -> Self {
        Self {
            tally: Tally::new(links.functions()),
            handling: Handling::new(holder.clone(), replica),
            few: holder.pool().layout().buffers.div_ceil(8),
            links,
            holder,
            under_way: 0,
            held: VecDeque::new(),
            failure: None,
            traces: Traces::default(),
            takes_pieces: false,
            calls: Calls::default(),
            inbox: VecDeque::new(),
            finished: VecDeque::new(),
            pacer: Pacer::new(welcome.wait, on_sockets),
            batch: welcome.is_in_crowd.then(Batch::default),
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

    pub fn node(&self) -> NodeId {
        self.links.node
    }

    /// For the gateway, which has its own ways to bound its calls.
    pub fn never_hold(&mut self) {
        self.few = u32::MAX;
    }

    /// For whenever the program asks for a request.
    #[inline]
    pub fn serve(&mut self) {
        if self.links.standing == Standing::Starting {
            self.links.begin_serving();
        }
    }

    #[cold]
    pub fn record(&mut self, mark: Mark, step: Step) {
        self.traces.current = (step == Step::Began).then_some(mark);
        trace::record(mark, step);
        self.tally.hasten(self.now);
    }

    #[inline]
    pub fn reply(&mut self, path: ReplyPath, result: Result<Buffer>, culprit: Option<FunctionId>) {
        if let Some(mark) = path.mark {
            self.record(mark, Step::Replied);
        }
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
        if path.began != 0
            && let Some(batch) =
                self.batch.as_mut().and_then(|it| it.record(clock::now() - path.began))
        {
            self.links.name_batch(batch);
        }
        let Some(link) = self.links.get(path.link) else { return };
        match result {
            Ok(Some(payload)) => {
                hand_over(
                    link,
                    Descriptor { id: path.id, ..Descriptor::new(Kind::Reply) },
                    payload,
                );
            }
            result => {
                link.channel.send(Descriptor::done(path.id, result.map(drop)).blaming(culprit))
            }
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
            let mut incoming = self.inbox.pop_front()?;
            let in_time = self.now <= incoming.path.deadline;
            if !(in_time && incoming.wants_reply) {
                self.reply(ReplyPath { mark: None, ..incoming.path }, Ok(Buffer::empty()), None);
            }
            if incoming.caller == GATEWAY && !self.takes_pieces && stream::opens(&incoming.payload)
            {
                self.refuse_pieces(incoming);
            } else if in_time {
                if self.batch.is_some() {
                    incoming.path.began = clock::now();
                }
                return Some(incoming);
            }
        }
    }

    #[cold]
    fn refuse_pieces(&mut self, Incoming { path, .. }: Incoming) {
        self.reply(path, Err(Error::TooLarge), None);
    }

    pub fn next_outcome(&mut self) -> Option<Outcome> {
        match self.finished.pop_front() {
            Some((tag, result, culprit)) => {
                let result = result.inspect_err(|error| self.failure = Some((*error, culprit)));
                Some(Outcome::Finished(tag, result))
            }
            None => self.next_request().map(Outcome::Request),
        }
    }

    /// Reads every link that is awake. Returns whether anything happened.
    #[inline]
    pub fn pump(&mut self) -> bool {
        self.now = clock::now();
        if std::mem::take(&mut self.armed) {
            self.links.all_awake(|it| {
                it.disarm();
                true
            });
        }
        self.handling.review();
        let (mut worked, mut turn) = (false, 0);
        while let Some(&place) = self.links.ready.awake().get(turn) {
            turn += 1;
            for _ in 0..BATCH {
                let Some(link) = &mut self.links.all[place] else { break };
                let Some(next) = link.channel.recv().transpose() else { break };
                let Link { id, owner, function, .. } = *link;
                match next {
                    Ok(descriptor) => {
                        link.note(&descriptor, self.now);
                        self.links.ready.touch(place);
                        self.receive(id, owner, function, descriptor);
                    }
                    Err(_) => self.lose(id),
                }
                worked = true;
            }
        }
        if !self.holder.is_inherited() {
            self.links.park_idle(self.now);
        }
        self.pacer.heed_doorbells(self.links.ready.has_parked());
        for id in self.calls.expired(self.now) {
            if let Some(Pending { link: Some(link), .. }) = self.calls.get(id) {
                self.links.probe(*link, self.now);
            }
            self.finish(id, Err(Error::Deadline), None);
            worked = true;
        }
        if !self.held.is_empty() {
            self.release();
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
            Kind::Probe | Kind::Alive | Kind::Serving | Kind::Left => return,
            Kind::Leaving => return self.links.let_go(link),
            Kind::Trace => return self.traces.announce(link, id, Mark::announced_by(descriptor)),
            Kind::Retire => return self.retirement = Some((link, descriptor)),
            _ => self.holder.claim(owner, buffer, len).ok_or(Error::Lost),
        };
        if let Kind::Request | Kind::Message = kind {
            let mark = self.traces.of_request(link, id);
            let path = ReplyPath { link, id, deadline: self.now + ttl.as_nanos(), mark, began: 0 };
            let (caller, wants_reply) = (sibling.unwrap_or(peer), kind == Kind::Request);
            match payload {
                Ok(payload) => {
                    self.inbox.push_back(Incoming { payload, caller, wants_reply, path })
                }
                Err(error) => self.reply(path, Err(error), None),
            }
        } else if self.calls.get(id).is_some_and(|pending| pending.link == Some(link)) {
            self.finish(id, payload, (kind == Kind::Done).then(|| descriptor.culprit()).flatten());
        }
    }

    fn lose(&mut self, link: LinkId) {
        self.links.close(link);
        for id in self.calls.select(|pending| pending.link == Some(link)) {
            self.finish(id, Err(Error::Lost), None);
        }
    }

    #[inline]
    pub fn flush(&mut self) {
        if !self.holder.is_inherited() {
            self.links.all_awake(|it| {
                it.flush();
                true
            });
        }
    }

    /// Only for when the program has asked to wait, and so is not in the middle of anything.
    #[cold]
    fn retire_if_idle(&mut self) {
        let has_work = !self.inbox.is_empty() || !self.finished.is_empty() || !self.held.is_empty();
        if has_work || !self.handling.is_idle() || self.under_way > 0 {
            return;
        }
        self.tally.report(&self.links.agent, self.now);
        match self.retirement.take() {
            Some((link, word)) => {
                self.links.get(link).into_iter().for_each(|it| it.channel.send(word))
            }
            None => self.links.report_if_drained(),
        }
    }

    /// Flushes before a wait.
    #[inline]
    fn settle(&mut self) {
        if self.retirement.is_some() || self.links.standing == Standing::Leaving {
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
        let may_sleep = !is_queued && self.links.all_awake(|it| it.arm());
        let chore = self.links.retry_at.min(self.links.report_at).min(self.tally.report_at);
        // Nothing tells of a buffer that another process frees.
        let chore = if self.held.is_empty() { chore } else { chore.min(self.now + MILLISECOND) };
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

    pub fn linger(&mut self, limit: Nanos) -> Result<Outcome> {
        loop {
            let worked = self.pump();
            // It is told of work too, by which it learns for how long to linger.
            let outcome = self.next_outcome();
            if outcome.is_none() {
                self.settle();
            }
            match (self.pacer.next(self.now, worked), outcome) {
                (_, Some(outcome)) => return Ok(outcome),
                (Pace::Sleep, _) => return Err(Error::Deadline),
                _ if self.now >= limit => return Err(Error::Deadline),
                (Pace::Peek, _) => self.poll_sockets(Some(Duration::ZERO)),
                (Pace::Continue, _) => {}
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
            let is_taken = endpoint.links.iter_mut().all(|link| link.channel.backlog() == 0);
            (is_taken && endpoint.held.is_empty()).then_some(())
        };
        if self.block_until(limit, is_sent).is_ok() {
            self.tally.report(&self.links.agent, self.now);
        }
    }
}
