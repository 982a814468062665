//! The parse and match stages: from a frame to a tenant's queue, or to the host.

use std::borrow::Cow;

use offpath_lambda_rpc::frame::{self, Frame, Udp};
use offpath_lambda_rpc::{BURST, Failure, Header, Kind, Malformed, Received, Receiver, Station};
use offpath_os::clock::Nanos;

use crate::egress::Egress;
use crate::job::{Job, Origin, Route};
use crate::queues::Queues;
use crate::table::Table;

/// Reading well ahead of running makes a backlog form in the tenants' queues, where the scheduler
/// can tell them apart, and not in the port's.
const BURSTS: usize = 8;

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Matched,
    Duplicate,
    Arp,
    Host,
    /// For no lambda, and no host took it.
    Unmatched,
    Malformed,
}

impl Fate {
    pub const NAMES: [&str; 6] = ["matched", "duplicate", "arp", "host", "unmatched", "malformed"];
}

/// Frames to send once the port has stopped lending out those that it received.
#[derive(Default)]
struct Outbox {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Outbox {
    fn push(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.ends.push(self.bytes.len());
    }

    fn drain(&mut self, mut each: impl FnMut(&[u8])) {
        let mut start = 0;
        for end in self.ends.drain(..) {
            each(&self.bytes[start..end]);
            start = end;
        }
        self.bytes.clear();
    }
}

#[derive(Default)]
pub(crate) struct Ingress {
    outbox: Outbox,
    pub fates: [u64; Fate::NAMES.len()],
}

impl Ingress {
    /// Returns whether any frame came.
    #[inline]
    pub fn read(
        &mut self,
        egress: &mut Egress,
        table: &mut Table,
        queues: &mut Queues,
        now: Nanos,
    ) -> bool {
        let Egress { port: Some(port), host, receiver, unsent, is_trusted, .. } = egress else {
            return false;
        };
        let (station, is_trusted, has_host) = (port.station(), *is_trusted, host.is_some());
        let outbox = &mut self.outbox;
        let mut stage =
            Stage { station, is_trusted, has_host, receiver, table, queues, outbox, now };
        for burst in 0..BURSTS {
            let count = port.receive(&mut |frame| {
                let mut fate = stage.take(frame).unwrap_or(Fate::Malformed);
                if fate == Fate::Host && !host.as_mut().is_some_and(|host| host.send(&[frame])) {
                    fate = Fate::Unmatched;
                }
                self.fates[fate as usize] += 1;
            });
            stage.outbox.drain(|frame| *unsent += u64::from(!port.send(&[frame])));
            if count < BURST {
                return burst + count > 0;
            }
        }
        true
    }
}

struct Stage<'a> {
    station: Station,
    is_trusted: bool,
    has_host: bool,
    receiver: &'a mut Receiver,
    table: &'a mut Table,
    queues: &'a mut Queues,
    outbox: &'a mut Outbox,
    now: Nanos,
}

impl Stage<'_> {
    #[inline]
    fn take(&mut self, frame: &[u8]) -> Result<Fate, Malformed> {
        let Station { mac, ip, port } = self.station;
        let udp = match frame::parse(frame)? {
            Frame::Udp(udp) if udp.to.ip == ip || ip.is_unspecified() => udp,
            Frame::Arp(arp) if arp.is_request && arp.to.ip == ip => {
                self.outbox.push(&[&arp.reply(mac).encode()]);
                return Ok(Fate::Arp);
            }
            _ => return Ok(Fate::Host),
        };
        let route = Route { peer: udp.from, local: Station { mac, ..udp.to } };
        if udp.to.port == port {
            return match Header::decode(udp.payload) {
                Err(Malformed::Foreign) => Ok(Fate::Host),
                decoded => {
                    let (header, body) = decoded?;
                    self.verify(&udp).map(|()| self.take_call(frame, route, &header, body))
                }
            };
        }
        let Some(slot) = self.table.by_udp_port(udp.to.port) else { return Ok(Fate::Host) };
        self.verify(&udp)?;
        let tenant = self.table.open(slot).account;
        if self.queues.has_room(tenant, frame.len()) {
            let job = self.job(slot, Origin::Datagram(route), frame, udp.payload);
            self.queues.open(job, self.now);
        } else {
            self.table.close(slot, Err(Failure::Overloaded));
        }
        Ok(Fate::Matched)
    }

    #[inline]
    fn verify(&self, udp: &Udp) -> Result<(), Malformed> {
        if self.is_trusted || udp.is_intact() { Ok(()) } else { Err(Malformed::Checksum) }
    }

    /// `payload` is part of `frame`.
    #[inline]
    fn job(&mut self, slot: usize, origin: Origin, frame: &[u8], payload: &[u8]) -> Job {
        let tenant = self.table.slots[slot].call_rules.account;
        let start = payload.as_ptr().addr() - frame.as_ptr().addr();
        let job = Job::new(slot, tenant, origin, false, self.queues.copy(frame));
        Job { payload: start..start + payload.len(), ..job }
    }

    #[inline]
    fn take_call(&mut self, frame: &[u8], route: Route, header: &Header, body: &[u8]) -> Fate {
        let slot = self.table.by_id(header.lambda).filter(|it| self.table.slots[*it].is_on_port);
        let call_rules = slot.map(|slot| self.table.slots[slot].call_rules);
        // The receiver keeps no record of a small idempotent call. If a retry queued it again, a
        // backlog that outlasts the callers' timeout would double the load.
        if header.round > 0
            && header.kind == Kind::Request
            && header.is_whole()
            && let Some((slot, call_rules)) = slot.zip(call_rules)
            && call_rules.is_idempotent
            && self.queues.holds(call_rules.account, slot, header.call)
        {
            return Fate::Duplicate;
        }
        let mut send = |header: &[u8; Header::SIZE], body: &[u8]| {
            self.outbox.push(&[&route.headers([header, body], self.is_trusted), header, body]);
        };
        let received = self.receiver.receive(header, body, call_rules, self.now, &mut send);
        let (slot, ticket, payload) = match (received, slot) {
            (Received::Request(ticket, payload), Some(slot)) => (slot, ticket, payload),
            (Received::Refused(failure), Some(slot)) => {
                self.table.open(slot);
                self.table.close(slot, Err(failure));
                return Fate::Matched;
            }
            (Received::Duplicate, _) => return Fate::Duplicate,
            (Received::Unknown, _) => {
                if !self.has_host && header.kind == Kind::Request {
                    self.receiver.refuse(header, Failure::UnknownLambda, send);
                }
                return Fate::Host;
            }
            _ => return Fate::Matched,
        };
        let tenant = self.table.open(slot).account;
        if !self.queues.has_room(tenant, payload.len()) {
            self.receiver.answer(ticket, Err(Failure::Overloaded), send);
            self.table.close(slot, Err(Failure::Overloaded));
            return Fate::Matched;
        }
        let origin = Origin::Call(route, ticket);
        let mut job = match payload {
            Cow::Borrowed(payload) => self.job(slot, origin, frame, payload),
            Cow::Owned(payload) => {
                let headers = frame::headers(&route.peer, &route.local, Header::SIZE + body.len());
                Job {
                    headers: Some(headers.into()),
                    ..Job::new(slot, tenant, origin, false, payload)
                }
            }
        };
        job.is_http = header.flags & Header::HTTP != 0;
        self.queues.open(job, self.now);
        Fate::Matched
    }
}
