//! The caller's end, which does all the retrying.

use std::collections::{HashMap, VecDeque};

use offpath_os::clock::{MILLISECOND, NEVER, Nanos};

use crate::assembly::{Assembly, Spares, Window};
use crate::{Failure, Header, Kind, MAX_MESSAGE};

const FIRST_TIMEOUT: Nanos = 50 * MILLISECOND;
/// Above the time for which a busy kernel keeps a process off its core.
const SHORTEST_TIMEOUT: Nanos = 10 * MILLISECOND;
const LONGEST_TIMEOUT: Nanos = 500 * MILLISECOND;
/// An older stamp might leave the receiver's reply cache during the call. Going without costs a
/// round trip, and only if the lambda is not idempotent.
const STAMP_LIFE: Nanos = 50 * MILLISECOND;
/// Requests of several packets that are under way at once. Their windows fit a socket's buffer.
const MAX_UPLOADS: usize = 16;

/// The estimator of RFC 6298.
#[derive(Debug, Default)]
struct RoundTrip(Option<(Nanos, Nanos)>);

impl RoundTrip {
    fn record(&mut self, sample: Nanos) {
        let (mean, deviation) = self.0.unwrap_or((sample, sample / 2));
        self.0 = Some(((7 * mean + sample) / 8, (3 * deviation + mean.abs_diff(sample)) / 4));
    }

    fn timeout(&self, retries: u8) -> Nanos {
        let timeout = self.0.map_or(FIRST_TIMEOUT, |(mean, deviation)| mean + 4 * deviation);
        (timeout.max(SHORTEST_TIMEOUT) << retries.min(8)).min(LONGEST_TIMEOUT)
    }
}

#[derive(Debug)]
enum Phase {
    /// What the receiver is thought to lack of the request.
    Sending(Window),
    /// The reply whose packets carry this stamp.
    Pulling(u64, Assembly),
}

/// One step of a call, which is repeated until it is answered.
#[derive(Clone, Copy, Debug)]
struct Step {
    /// The round of its first transmission.
    round: u8,
    began: Nanos,
    retries: u8,
}

#[derive(Debug)]
struct Call {
    /// Its stamp never changes once it is set. Its round is that of the next transmission.
    header: Header,
    request: Vec<u8>,
    phase: Phase,
    /// `None` while the next step has not been sent.
    step: Option<Step>,
    due: Nanos,
    deadline: Nanos,
    is_upload: bool,
}

impl Call {
    /// Whether `header` answers the current step. Acting on any other would multiply the traffic.
    fn awaits(&self, header: &Header) -> bool {
        let since = |step: Step, round: u8| round.wrapping_sub(step.round);
        self.step.is_some_and(|step| since(step, header.round) < since(step, self.header.round))
    }

    fn transmit(
        &mut self,
        round_trip: &RoundTrip,
        now: Nanos,
        mut send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) {
        let step = match self.step {
            Some(step) => Step { retries: step.retries.saturating_add(1), ..step },
            None => Step { round: self.header.round, began: now, retries: 0 },
        };
        match &self.phase {
            Phase::Sending(window) => {
                // One packet is enough to learn what has been lost.
                let window =
                    if step.retries > 0 { window.last(self.request.len()) } else { *window };
                window.cut(self.header, &self.request, send);
            }
            Phase::Pulling(stamp, reply) => {
                let pull = Header { stamp: *stamp, ..self.header };
                send(&reply.missing().ask(Kind::Pull, pull).encode(), &[]);
            }
        }
        self.step = Some(step);
        self.header.round = self.header.round.wrapping_add(1);
        self.due = self.deadline.min(now + round_trip.timeout(step.retries));
    }
}

/// Calls to one runtime. Each ends once: in [`receive`](Self::receive) or
/// [`expired`](Self::expired).
#[derive(Debug)]
pub struct Sender {
    next_call: u64,
    calls: HashMap<u64, Call>,
    /// Calls with a step to send.
    ready: Vec<u64>,
    /// Calls that wait to become one of the `uploads`.
    held: VecDeque<u64>,
    uploads: usize,
    expired: VecDeque<u64>,
    /// No call is due before this.
    due: Nanos,
    round_trip: RoundTrip,
    /// The latest from the receiver, and until when to use it.
    stamp: (u64, Nanos),
    reply: Vec<u8>,
    /// For requests of one packet, longer ones, and their replies.
    spare: Vec<Vec<u8>>,
    spare_requests: Spares,
    spare_replies: Spares,
    retries: u64,
}

impl Default for Sender {
    fn default() -> Self {
        Self::new()
    }
}

impl Sender {
    pub fn new() -> Self {
        Self {
            next_call: u64::from_le_bytes(offpath_os::random()),
            calls: HashMap::new(),
            ready: Vec::new(),
            held: VecDeque::new(),
            uploads: 0,
            expired: VecDeque::new(),
            due: NEVER,
            round_trip: RoundTrip::default(),
            stamp: (0, 0),
            reply: Vec::new(),
            spare: Vec::new(),
            spare_requests: Spares::default(),
            spare_replies: Spares::default(),
            retries: 0,
        }
    }

    /// Starts a call, which the next [`transmit`](Self::transmit) sends.
    pub fn call(
        &mut self,
        lambda: u32,
        payload: &[u8],
        is_http: bool,
        deadline: Nanos,
    ) -> Result<u64, Failure> {
        if payload.len() > MAX_MESSAGE {
            return Err(Failure::TooLarge);
        }
        let id = self.next_call;
        self.next_call = id.wrapping_add(1);
        let flags = if is_http { Header::HTTP } else { 0 };
        let header = Header { flags, ..Header::request(lambda, id, payload.len()) };
        let mut request = match header.is_whole() {
            true => self.spare.pop().unwrap_or_default(),
            false => self.spare_requests.take(payload.len()),
        };
        payload.clone_into(&mut request);
        let (phase, due) = (Phase::Sending(Window::OPENING), deadline);
        let call = Call { header, request, phase, step: None, due, deadline, is_upload: false };
        self.calls.insert(id, call);
        self.due = self.due.min(due);
        if header.is_whole() {
            self.ready.push(id);
        } else {
            self.held.push_back(id);
        }
        Ok(id)
    }

    /// Sends what is new and what is overdue, as a header and a body for each datagram.
    pub fn transmit(&mut self, now: Nanos, mut send: impl FnMut(&[u8; Header::SIZE], &[u8])) {
        if now >= self.due {
            self.review(now);
        }
        while self.uploads < MAX_UPLOADS
            && let Some(id) = self.held.pop_front()
        {
            if let Some(call) = self.calls.get_mut(&id) {
                call.is_upload = true;
                self.uploads += 1;
                self.ready.push(id);
            }
        }
        for id in self.ready.drain(..) {
            let Some(call) = self.calls.get_mut(&id) else { continue };
            if call.header.stamp == 0 && now < self.stamp.1 {
                call.header.stamp = self.stamp.0;
            }
            self.retries += u64::from(call.step.is_some());
            call.transmit(&self.round_trip, now, &mut send);
            self.due = self.due.min(call.due);
        }
    }

    /// Finds the calls to retry and those to give up.
    fn review(&mut self, now: Nanos) {
        self.due = NEVER;
        let already = self.ready.len();
        self.calls.retain(|id, call| {
            if now >= call.deadline {
                self.uploads -= usize::from(call.is_upload);
                self.expired.push_back(*id);
                return false;
            }
            if now < call.due {
                self.due = self.due.min(call.due);
            } else if call.step.is_some() {
                self.ready.push(*id);
            }
            true
        });
        // Oldest first, and the same from run to run.
        self.ready[already..].sort_unstable();
    }

    /// Takes any datagram, and returns the call that it ends.
    pub fn receive<'a>(
        &'a mut self,
        datagram: &'a [u8],
        now: Nanos,
    ) -> Option<(u64, Result<&'a [u8], Failure>)> {
        let (header, body) = Header::decode(datagram).ok()?;
        let id = header.call;
        let call = self.calls.get_mut(&id).filter(|call| call.header.lambda == header.lambda)?;
        if matches!(header.kind, Kind::Request | Kind::Pull) {
            return None;
        }
        if let Some(step) = call.step.filter(|step| step.round == header.round) {
            self.round_trip.record(now.saturating_sub(step.began));
        }
        self.stamp = (header.stamp, now + STAMP_LIFE);
        let is_sending = matches!(call.phase, Phase::Sending(_));
        match header.kind {
            // The refusal of a second copy does not undo the reply to the first.
            Kind::Error if !is_sending && !call.awaits(&header) => return None,
            Kind::Error => {
                self.forget(id);
                return Some((id, Err(Failure::from_code(header.length))));
            }
            Kind::Reply if header.is_whole() => {
                self.forget(id);
                return Some((id, Ok(body)));
            }
            Kind::Reply => {
                if is_sending {
                    let reply = Assembly::new(header.length as usize, &mut self.spare_replies);
                    call.phase = Phase::Pulling(header.stamp, reply);
                }
                let Phase::Pulling(stamp, reply) = &mut call.phase else { return None };
                if *stamp != header.stamp {
                    return None;
                }
                reply.add(&header, body);
                if reply.is_complete() {
                    self.forget(id);
                    return Some((id, Ok(&self.reply)));
                }
                if !header.ends_burst() || !call.awaits(&header) {
                    return None;
                }
            }
            Kind::Ack if is_sending && call.awaits(&header) => {
                call.phase = Phase::Sending(Window::asked_by(&header));
            }
            Kind::Stamp if is_sending && call.header.stamp == 0 => {
                call.header.stamp = header.stamp;
                call.phase = Phase::Sending(Window::OPENING);
            }
            _ => return None,
        }
        if call.step.take().is_some() {
            self.ready.push(id);
        }
        None
    }

    /// Leaves the call's assembled reply, if it has one, in `self.reply`.
    fn forget(&mut self, id: u64) {
        let Some(call) = self.calls.remove(&id) else { return };
        self.uploads -= usize::from(call.is_upload);
        if let Phase::Pulling(_, reply) = call.phase {
            self.spare_replies.give(std::mem::replace(&mut self.reply, reply.into_bytes()));
        }
        if call.header.is_whole() {
            self.spare.push(call.request);
        } else {
            self.spare_requests.give(call.request);
        }
    }

    /// A call that [`transmit`](Self::transmit) found to be past its deadline.
    pub fn expired(&mut self) -> Option<u64> {
        self.expired.pop_front()
    }

    /// When to call [`transmit`](Self::transmit) if nothing arrives.
    pub fn next_due(&self) -> Nanos {
        let can_upload = !self.held.is_empty() && self.uploads < MAX_UPLOADS;
        if can_upload || !self.ready.is_empty() { 0 } else { self.due }
    }

    pub fn in_flight(&self) -> usize {
        self.calls.len() + self.expired.len()
    }

    /// How often a step has been sent again for want of an answer.
    pub fn retries(&self) -> u64 {
        self.retries
    }
}
