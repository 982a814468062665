//! λ-NIC's machine model, one for each core: parse, match, and run a lambda to completion.
//!
//! ```
//! use offpath_lambda_abi::{Lambda, Outcome, Reply, Request, Verdict};
//! use offpath_lambda_runtime::{Member, Runtime, Set};
//! use offpath_os::clock::{self, NEVER};
//!
//! struct Hello;
//!
//! impl Lambda for Hello {
//!     fn run(&mut self, _: &Request) -> Outcome<'_> {
//!         let reply = Reply { status: 200, content_type: "", body: b"hello" };
//!         Outcome { verdict: Ok(Verdict::Reply(reply)), cycles: 0 }
//!     }
//! }
//!
//! let set = Set { members: vec![Member::new("hello", 7, Box::new(Hello))], ..Set::default() };
//! let mut runtime = Runtime::new(None, None, set)?;
//! runtime.submit(7, b"", false, NEVER, 1)?;
//! assert!(runtime.step(clock::now()));
//! runtime.completions(|token, reply| assert_eq!((token, reply), (1, Ok(&b"hello"[..]))));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The crate knows lambdas only by the traits of `offpath-lambda-abi`, and ports only as [`Port`].
//! Once its buffers have grown, a request and a reply of one packet each allocate nothing.
#![forbid(unsafe_code)]

mod cooldowns;
mod egress;
mod ingress;
mod job;
mod queues;
mod report;
mod services;
mod set;
mod shares;
mod table;
mod udp;

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};

use offpath_lambda_abi::{Fault, MAX_MESSAGE, Verdict};
pub use offpath_lambda_rpc::{Failure, Port};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos, SECOND};
use offpath_os::poll::{Interest, Poller, Token};
pub use queues::{MAX_OPEN, MAX_OPEN_BYTES};
pub use report::Counts;
pub use set::{Member, Set, Versions};
pub use shares::Shares;
pub use udp::{UdpHost, UdpPort};

use crate::egress::Egress;
use crate::ingress::Ingress;
use crate::job::{Job, Origin};
use crate::queues::Queues;
use crate::services::{MAX_ASK, Services};
use crate::table::Table;

/// Lambdas run for this long before the port is read again, if there are enough requests.
const SLICE: Nanos = 20_000;
/// Or this many times as long as reading took, so that a flood cannot keep them from running.
const RUN_PER_READ: Nanos = 4;
/// A port that cannot wake the loop is polled without pause for this long after a frame,
const ALERT: Nanos = 20 * MILLISECOND;
/// and from then on at this interval.
const NAP: Nanos = MILLISECOND;
/// So many small lambdas stay in a core's own cache, and prefetching would only cost them time.
const FIT_THE_CACHE: usize = 64;
/// How often one request may ask a service.
const MAX_ASKS: u8 = 16;

pub struct Runtime {
    ingress: Ingress,
    egress: Egress,
    table: Table,
    queues: Queues,
    services: Services,
    poller: Poller,
    is_polled: bool,
    now: Nanos,
    last_frame: Nanos,
    last_sweep: Nanos,
    swaps: u64,
}

impl Runtime {
    /// Requests come through `port`. What is for no lambda goes to `host`, and what that sends
    /// leaves by `port`.
    pub fn new(
        port: Option<Box<dyn Port>>,
        host: Option<Box<dyn Port>>,
        set: Set,
    ) -> io::Result<Self> {
        let (poller, services) = (Poller::new()?, Services::new()?);
        let fds = Vec::from_iter(port.iter().chain(&host).map(|port| port.fd()));
        for fd in fds.iter().flatten().chain([&services.as_fd()]) {
            poller.add(fd, Token::new(0, 0), Interest::Input)?;
        }
        let is_polled = fds.iter().any(Option::is_none);
        let mut runtime = Self {
            ingress: Ingress::default(),
            egress: Egress::new(port, host),
            table: Table::default(),
            queues: Queues::default(),
            services,
            poller,
            is_polled,
            now: 0,
            last_frame: 0,
            last_sweep: 0,
            swaps: 0,
        };
        runtime.swap(set)?;
        runtime.swaps = 0;
        Ok(runtime)
    }

    /// Reads the ports and runs lambdas for a short while. Returns whether there was any work.
    pub fn step(&mut self, now: Nanos) -> bool {
        self.now = self.now.max(now);
        let Self { ingress, egress, table, queues, now, .. } = self;
        let has_frames = ingress.read(egress, table, queues, *now) | egress.pass_from_host();
        if has_frames {
            self.last_frame = self.now;
        }
        // An answer that nobody awaits must still be read, or it would keep the loop from sleeping.
        let is_idle = !has_frames && self.queues.is_empty();
        let has_answers = (is_idle || self.services.is_waiting()) && self.hear_services();
        let has_jobs = !self.queues.is_empty();
        if has_jobs {
            self.run_slice();
        }
        if self.now >= self.last_sweep + SECOND {
            self.last_sweep = self.now;
            self.egress.receiver.sweep(self.now);
        }
        let worked = has_frames || has_answers || has_jobs;
        if worked {
            self.egress.flush();
            self.table.bury();
        }
        worked
    }

    fn hear_services(&mut self) -> bool {
        let Self { services, egress, table, queues, now, .. } = self;
        services.poll(*now, |mut job, answered| match answered {
            Ok(()) => queues.push(job, *now),
            Err(failure) => {
                let outcome = egress.answer(&mut job, Err(failure));
                table.close(job.slot, outcome);
                queues.close(job);
            }
        })
    }

    fn run_slice(&mut self) {
        let began = std::mem::replace(&mut self.now, clock::now());
        self.now = self.now.max(began);
        let end = self.now + SLICE.max(RUN_PER_READ * (self.now - began)).min(MILLISECOND);
        while self.now < end
            && let Some(job) = self.queues.pick(self.now)
        {
            let (tenant, slot, started) = (job.tenant, job.slot, self.now);
            if self.table.slots.len() > FIT_THE_CACHE {
                self.prefetch(tenant, slot);
            }
            self.run(job);
            // One reading ends a turn and begins the next, so a tenant pays for its replies too.
            self.now = clock::now().max(started);
            self.queues.charge(tenant, self.now - started, self.now);
            self.table.slots[slot].usage.nanos += self.now - started;
        }
    }

    /// For the lambdas that are likely to follow the one in `slot`.
    fn prefetch(&self, tenant: usize, slot: usize) {
        for ahead in [2, 0] {
            if let Some(other) = self.queues.peek(tenant, ahead).filter(|it| *it != slot) {
                self.table.slots[other].lambda.prefetch(ahead == 0);
            }
        }
    }

    #[inline]
    fn run(&mut self, mut job: Job) {
        let slot = &mut self.table.slots[job.slot];
        let verdict = job.request(self.now).and_then(|request| {
            let outcome = slot.lambda.run(&request);
            slot.usage.cycles += outcome.cycles;
            outcome.verdict.map_err(explain)
        });
        let reply = match verdict {
            Ok(Verdict::Reply(reply)) => Ok(reply),
            Ok(Verdict::Ask(_)) if job.asks == MAX_ASKS => Err(Failure::Failed),
            Ok(Verdict::Ask(ask)) if ask.message.len() > MAX_ASK => Err(Failure::AskTooLarge),
            Ok(Verdict::Ask(ask)) => match slot.services.get(ask.service) {
                Some(service) => {
                    let may_repeat = slot.call_rules.is_idempotent;
                    return self.services.ask(job, *service, &ask, may_repeat, self.now);
                }
                None => Err(Failure::UnknownService),
            },
            Ok(Verdict::ToHost) if self.egress.pass_to_host(job.frame()) => {
                self.table.close(job.slot, Ok(()));
                self.queues.close(job);
                return;
            }
            Ok(Verdict::ToHost) => Err(Failure::ToHost),
            Ok(Verdict::Drop) => Err(Failure::Dropped),
            Err(failure) => Err(failure),
        };
        let outcome = self.egress.answer(&mut job, reply);
        self.table.close(job.slot, outcome);
        if let Some(buffer) = self.queues.close(job) {
            self.egress.receiver.recycle(buffer);
        }
    }

    /// When to [`step`](Self::step) again if the descriptor stays quiet. Zero means at once.
    pub fn next_due(&self) -> Nanos {
        if !self.queues.is_empty() || (self.is_polled && self.now < self.last_frame + ALERT) {
            return 0;
        }
        let poll = if self.is_polled { self.now + NAP } else { NEVER };
        let has_partials = self.egress.receiver.partial_bytes() > 0;
        let sweep = if has_partials { self.last_sweep + SECOND } else { NEVER };
        poll.min(sweep).min(self.services.next_due())
    }

    /// Queues a request that came another way than by the port. It takes its turn like any other,
    /// and unless it is refused here, ends in one of the [`completions`](Self::completions).
    ///
    /// With `is_http`, the payload and the reply are the envelopes of `offpath-http`.
    pub fn submit(
        &mut self,
        id: u32,
        payload: &[u8],
        is_http: bool,
        deadline: Nanos,
        token: u64,
    ) -> Result<(), Failure> {
        let index = self.table.by_id(id).ok_or(Failure::UnknownLambda)?;
        let call_rules = self.table.open(index);
        let refusal = if payload.len() > call_rules.max_request {
            Failure::TooLarge
        } else if !self.queues.has_room(call_rules.account, payload.len()) {
            Failure::Overloaded
        } else {
            let (origin, bytes) = (Origin::Outside { token, deadline }, self.queues.copy(payload));
            self.queues.open(Job::new(index, call_rules.account, origin, is_http, bytes), self.now);
            return Ok(());
        };
        self.table.close(index, Err(refusal));
        Err(refusal)
    }

    /// Hands over the submitted requests that have ended, by their tokens.
    pub fn completions(&mut self, each: impl FnMut(u64, Result<&[u8], Failure>)) {
        self.egress.completions(each);
    }

    /// What is running, so that the next [`Set`] can leave out the lambdas that have not changed.
    pub fn versions(&self) -> Versions {
        self.table.versions()
    }

    /// Matches new requests against `set`. Those already admitted end on the code that they were
    /// admitted to, and calls stay on record. After an error, nothing has changed.
    pub fn swap(&mut self, set: Set) -> io::Result<()> {
        let udp_ports = self.table.check(&set).map_err(io::Error::other)?;
        self.egress.listen(&udp_ports)?;
        self.queues.arrange(&set, self.now);
        self.table.replace(set.members, |tenant| self.queues.find(tenant).expect("just arranged"));
        self.table.bury();
        self.services.retire();
        self.swaps += 1;
        Ok(())
    }

    /// Where its port takes calls.
    pub fn address(&self) -> Option<SocketAddrV4> {
        self.egress.port.as_ref().map(|it| it.station().address())
    }

    /// Makes it one of several cores among which tenants share by weight.
    pub fn share_with(&mut self, shares: Shares) {
        self.queues.share_with(shares);
    }

    /// Holds until the next swap. A tenant with no lambda is ignored.
    pub fn set_weight(&mut self, tenant: &str, weight: u32) {
        self.queues.set_weight(tenant, weight);
    }
}

/// Readable when there is something for [`Runtime::step`]. Watch it with `Interest::Input`.
impl AsFd for Runtime {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// The most that a request may have, with room for the head of an HTTP envelope.
const MAX_REQUEST: usize = MAX_MESSAGE + (64 << 10);

fn explain(fault: Fault) -> Failure {
    match fault {
        Fault::CycleLimit => Failure::OutOfCycles,
        Fault::OutOfBounds => Failure::OutOfBounds,
        Fault::Trap => Failure::Trapped,
        Fault::TooLarge => Failure::TooLarge,
        Fault::BadVerdict => Failure::Failed,
    }
}
