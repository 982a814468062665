//! The lambda's end: whole requests out of packets, each at most once unless it may repeat.

use std::borrow::Cow;
use std::collections::HashMap;

use offpath_os::clock::{Nanos, SECOND};

use crate::assembly::{Assembly, Spares, Window};
use crate::reply_cache::{Key, ReplyCache};
use crate::{FRAGMENT, Failure, Header, Kind, MAX_MESSAGE};

/// A request that has had no packet for this long is given up. Its sender may still start again.
const TIME_LIMIT: Nanos = 2 * SECOND;

/// All the memory that senders can make a receiver hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many of the latest calls are remembered.
    pub calls: usize,
    /// The room for their replies.
    pub reply_bytes: usize,
    /// Requests that are still arriving, for each account.
    pub partials: usize,
    /// The sum of their lengths.
    pub partial_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { calls: 1 << 18, reply_bytes: 64 << 20, partials: 256, partial_bytes: 64 << 20 }
    }
}

/// What the receiver must know of a request's lambda.
#[derive(Clone, Copy, Debug)]
pub struct CallRules {
    pub is_idempotent: bool,
    pub max_request: usize,
    /// A small number for whoever pays for reassembly, so that one tenant cannot crowd out others.
    pub account: usize,
}

/// The right to answer one request.
#[derive(Debug)]
#[must_use = "a request needs its answer"]
pub struct Ticket {
    lambda: u32,
    call: u64,
    /// Its number in the reply cache, or zero.
    entry: u64,
    round: u8,
    flags: u8,
}

impl Ticket {
    #[inline]
    fn new(header: &Header, entry: u64) -> Self {
        let Header { lambda, call, round, flags, .. } = *header;
        Self { lambda, call, entry, round, flags: flags & Header::HTTP }
    }

    #[inline]
    fn header(&self, kind: Kind, stamp: u64, length: u32) -> Header {
        let Self { lambda, call, round, flags, .. } = *self;
        Header { kind, lambda, call, stamp, length, index: 0, round, flags }
    }

    pub fn call(&self) -> u64 {
        self.call
    }
}

#[derive(Debug)]
pub enum Received<'a> {
    /// Run it, and [`answer`](Receiver::answer).
    Request(Ticket, Cow<'a, [u8]>),
    /// A step towards a request, or in handing out its reply.
    Progress,
    /// A copy of a request that has come before.
    Duplicate,
    /// It will not run, and its sender has been told.
    Refused(Failure),
    /// Not for any lambda here. Nothing has been sent.
    Unknown,
}

#[derive(Debug)]
struct Partial {
    assembly: Assembly,
    account: usize,
    touched: Nanos,
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    partials: usize,
    bytes: usize,
}

impl Account {
    fn release(&mut self, partial: &Partial) {
        self.partials -= 1;
        self.bytes -= partial.assembly.len();
    }
}

#[derive(Debug)]
pub struct Receiver {
    limits: Limits,
    reply_cache: ReplyCache,
    partials: HashMap<Key, Partial>,
    accounts: Vec<Account>,
    spares: Spares,
}

impl Default for Receiver {
    fn default() -> Self {
        Self::new(Limits::default())
    }
}

impl Receiver {
    pub fn new(limits: Limits) -> Self {
        let reply_cache = ReplyCache::new(limits.calls, limits.reply_bytes);
        let (partials, accounts, spares) = Default::default();
        Self { limits, reply_cache, partials, accounts, spares }
    }

    /// Takes what [`Header::decode`] gave. `call_rules` are those of its lambda, if there is one,
    /// and `send` reaches the packet's source.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        header: &Header,
        body: &'a [u8],
        call_rules: Option<CallRules>,
        now: Nanos,
        send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) -> Received<'a> {
        // Running a small request again is cheaper than remembering every one. A retry is looked
        // up all the same, in case its reply was large and has been kept.
        let is_plain = |call_rules: CallRules| {
            call_rules.is_idempotent && body.len() <= call_rules.max_request
        };
        match header.kind {
            Kind::Request
                if header.is_whole() && header.round == 0 && call_rules.is_some_and(is_plain) =>
            {
                Received::Request(Ticket::new(header, 0), Cow::Borrowed(body))
            }
            Kind::Request => self.admit(header, body, call_rules, now, send),
            Kind::Pull if call_rules.is_some() || self.reply_cache.reaches(header.stamp) => {
                self.repeat(header, header.stamp, Window::asked_by(header), send);
                Received::Progress
            }
            _ => Received::Unknown,
        }
    }

    fn admit<'a>(
        &mut self,
        header: &Header,
        body: &'a [u8],
        call_rules: Option<CallRules>,
        now: Nanos,
        mut send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) -> Received<'a> {
        let key = (header.lambda, header.call);
        // This comes first, so that a call outlives the removal of its lambda.
        if let Some(entry) = self.reply_cache.find(key) {
            if header.ends_burst() {
                self.repeat(header, entry, Window::FIRST_PACKET, send);
            }
            return Received::Duplicate;
        }
        let Some(call_rules) = call_rules else { return Received::Unknown };
        if header.length as usize > call_rules.max_request {
            return self.refuse(header, Failure::TooLarge, send);
        }
        if !call_rules.is_idempotent && header.stamp == 0 {
            if header.ends_burst() {
                let stamp = Ticket::new(header, 0).header(Kind::Stamp, self.reply_cache.stamp(), 0);
                send(&stamp.encode(), &[]);
            }
            return Received::Progress;
        }
        if !call_rules.is_idempotent && !self.reply_cache.reaches(header.stamp) {
            return self.refuse(header, Failure::Forgotten, send);
        }
        if header.is_whole() {
            return Received::Request(Ticket::new(header, self.reply_cache.open(key)), body.into());
        }
        self.assemble(header, body, call_rules.account, now, send)
    }

    fn assemble(
        &mut self,
        header: &Header,
        body: &[u8],
        account: usize,
        now: Nanos,
        mut send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) -> Received<'static> {
        let (key, length) = ((header.lambda, header.call), header.length as usize);
        let partial = if let Some(partial) = self.partials.get_mut(&key) {
            partial
        } else if self.reserve(account, length) {
            let assembly = Assembly::new(length, &mut self.spares);
            self.partials.entry(key).or_insert(Partial { assembly, account, touched: now })
        } else {
            // On record, so that no other copy runs after its sender has been told that none did.
            let ticket = Ticket::new(header, self.reply_cache.open(key));
            self.answer(ticket, Err(Failure::Overloaded), send);
            return Received::Refused(Failure::Overloaded);
        };
        partial.touched = now;
        partial.assembly.add(header, body);
        if !partial.assembly.is_complete() {
            if header.ends_burst() {
                let ack = Header { stamp: self.reply_cache.stamp(), ..*header };
                send(&partial.assembly.missing().ask(Kind::Ack, ack).encode(), &[]);
            }
            return Received::Progress;
        }
        let partial = self.partials.remove(&key).expect("it has just been added to");
        self.accounts[partial.account].release(&partial);
        let ticket = Ticket::new(header, self.reply_cache.open(key));
        Received::Request(ticket, partial.assembly.into_bytes().into())
    }

    fn reserve(&mut self, account: usize, length: usize) -> bool {
        self.accounts.resize(self.accounts.len().max(account + 1), Account::default());
        let Account { partials, bytes } = &mut self.accounts[account];
        let fits = *partials < self.limits.partials && *bytes + length <= self.limits.partial_bytes;
        if fits {
            *partials += 1;
            *bytes += length;
        }
        fits
    }

    /// Sends more of an outcome that is on record.
    fn repeat(
        &self,
        header: &Header,
        entry: u64,
        window: Window,
        send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) {
        if let Some(outcome) = self.reply_cache.outcome(entry, (header.lambda, header.call)) {
            self.send(&Ticket::new(header, entry), outcome, window, send);
        }
    }

    #[inline]
    fn send(
        &self,
        ticket: &Ticket,
        outcome: Result<&[u8], Failure>,
        window: Window,
        mut send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) {
        match outcome {
            Ok(reply) => {
                // The entry's number keeps apart the packets of two runs of an idempotent lambda.
                let stamp =
                    if reply.len() > FRAGMENT { ticket.entry } else { self.reply_cache.stamp() };
                window.cut(ticket.header(Kind::Reply, stamp, 0), reply, send);
            }
            Err(failure) => {
                let error = ticket.header(Kind::Error, self.reply_cache.stamp(), failure.code());
                send(&error.encode(), &[]);
            }
        }
    }

    /// Tells the source of a request that it will not run, once for each burst.
    pub fn refuse(
        &self,
        header: &Header,
        failure: Failure,
        send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) -> Received<'static> {
        if !header.ends_burst() {
            return Received::Progress;
        }
        self.send(&Ticket::new(header, 0), Err(failure), Window::OPENING, send);
        Received::Refused(failure)
    }

    /// Sends the outcome, or as much of it as fits a window, and keeps it if it may be asked for.
    #[inline]
    pub fn answer(
        &mut self,
        mut ticket: Ticket,
        outcome: Result<&[u8], Failure>,
        send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) {
        let length = outcome.map_or(0, <[u8]>::len);
        let outcome = if length > MAX_MESSAGE { Err(Failure::Failed) } else { outcome };
        if ticket.entry == 0 && length > FRAGMENT {
            ticket.entry = self.reply_cache.open((ticket.lambda, ticket.call));
        }
        if ticket.entry != 0 {
            self.reply_cache.close(ticket.entry, outcome);
        }
        self.send(&ticket, outcome, Window::OPENING, send);
    }

    /// Takes back the buffer of a request that has ended, for a later one.
    pub fn recycle(&mut self, request: Vec<u8>) {
        self.spares.give(request);
    }

    /// Frees the requests whose senders have fallen silent. Call it about once a second while
    /// [`partial_bytes`](Self::partial_bytes) is not zero.
    pub fn sweep(&mut self, now: Nanos) {
        let is_stale = |_: &Key, partial: &mut Partial| now >= partial.touched + TIME_LIMIT;
        for (_, partial) in self.partials.extract_if(is_stale) {
            self.accounts[partial.account].release(&partial);
        }
    }

    /// The memory held by requests that are still arriving.
    pub fn partial_bytes(&self) -> usize {
        self.accounts.iter().map(|account| account.bytes).sum()
    }
}
