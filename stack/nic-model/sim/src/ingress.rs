//! The senders, the ingress link that they share, and the matching engine.

use fastrand::Rng;

use crate::Cycle;
use crate::error::Error;
use crate::packet::{Body, HEADERS, Packet, REQUEST, Tuple};
use crate::packet_list::Listed;
use crate::pcap::{Capture, Replay};
use crate::scenario::{MAX_CYCLE, Rule, Scenario, Sizes, Tenant, Timing, Traffic};

/// A link. It counts in bits, since a small packet takes a fraction of a cycle.
pub struct Wire {
    bits_per_cycle: u64,
    busy_until_bit: u64,
}

impl Wire {
    pub fn new(gbps: u64) -> Self {
        Self { bits_per_cycle: gbps, busy_until_bit: 0 }
    }

    /// The cycle by whose start the last bit has passed.
    pub fn carry(&mut self, bytes: u32, now: Cycle) -> Cycle {
        let start = self.busy_until_bit.max(now * self.bits_per_cycle);
        self.busy_until_bit = start + 8 * u64::from(bytes);
        self.busy_until_bit.div_ceil(self.bits_per_cycle)
    }

    /// The cycle within which the next bit can go.
    pub fn free_at(&self) -> Cycle {
        self.busy_until_bit / self.bits_per_cycle
    }
}

struct Offer {
    due: Cycle,
    size: u32,
    /// With the tenant that it matches.
    packet: Option<(usize, Packet)>,
}

struct Generator<'a> {
    tenant: &'a Tenant,
    traffic: &'a Traffic,
    tuple: Tuple,
    headers: [u8; HEADERS as usize],
    random: Rng,
    packets: u64,
    bits: u64,
}

impl Generator<'_> {
    fn next(&mut self) -> Option<(Cycle, Packet)> {
        let Self { traffic, random, .. } = self;
        let paced = traffic.gbps.map_or(0, |gbps| (self.bits as f64 / gbps) as Cycle);
        if traffic.packets == Some(self.packets) || paced > MAX_CYCLE {
            return None;
        }
        let size = traffic.size.draw(random);
        let packet = generate(self.tenant, self.headers, size, traffic.read_size, random);
        self.packets += 1;
        self.bits += 8 * u64::from(size);
        Some((traffic.start + paced, packet))
    }
}

fn generate(
    tenant: &Tenant,
    headers: [u8; HEADERS as usize],
    size: u32,
    read_size: Option<Sizes>,
    random: &mut Rng,
) -> Packet {
    let carried = size.saturating_sub(HEADERS + REQUEST);
    let asked = read_size.map_or(carried, |sizes| sizes.draw(random));
    let (base, room) = tenant.host_range();
    let address = base + (random.u64(..=room.saturating_sub(asked.max(carried).into())) & !63);
    let body = Body::Generated { headers, request: [address as u32, asked], seed: random.u64(..) };
    Packet { size, payload_offset: HEADERS, body }
}

enum Sender<'a> {
    Generator(Generator<'a>),
    Capture(Capture),
    List(std::vec::IntoIter<Listed>, Rng),
}

impl Sender<'_> {
    fn next(&mut self, scenario: &Scenario) -> Result<Option<Offer>, Error> {
        let matched = |(tuple, packet): (Tuple, Packet)| {
            Some((scenario.tenants.iter().position(|it| it.rule.matches(&tuple))?, packet))
        };
        match self {
            Self::Generator(generator) => Ok(generator.next().map(|(due, packet)| Offer {
                due,
                size: packet.size,
                packet: matched((generator.tuple, packet)),
            })),
            Self::List(list, random) => {
                Ok(list.next().map(|Listed { source, destination, size }| {
                    let (source, destination) = (source.map(Into::into), Some(destination.into()));
                    let tuple =
                        Tuple::generated_for(&Rule { source, destination, ..Rule::default() });
                    let packet =
                        scenario.tenants.iter().enumerate().find(|it| it.1.rule.matches(&tuple));
                    let packet = packet
                        .map(|(at, it)| (at, generate(it, tuple.headers(), size, None, random)));
                    Offer { due: 0, size, packet }
                }))
            }
            Self::Capture(capture) => {
                let Some(frame) = capture.next()? else { return Ok(None) };
                let due = match scenario.pcap_timing {
                    Timing::Captured => capture.check_time(&frame).map(|()| frame.time)?,
                    Timing::LineRate => 0,
                };
                Ok(Some(Offer { due, size: frame.size, packet: frame.ip.and_then(matched) }))
            }
        }
    }
}

pub enum Step {
    /// A packet is on its way to this tenant's queue, and is all there at this cycle.
    Sent(Cycle, usize, Packet),
    /// One that no rule matches has gone by, to the host's ordinary receive path.
    Passed,
    /// Nothing can go before this cycle, or ever, unless a queue gets room.
    Wait(Option<Cycle>),
}

pub struct Ingress<'a> {
    scenario: &'a Scenario,
    wire: Wire,
    senders: Vec<(Sender<'a>, Offer)>,
    random: Rng,
    /// The bytes in each tenant's queue or on their way there, and the most that there may be.
    buffered: Vec<u64>,
    capacities: Vec<u64>,
    is_paused: Vec<bool>,
    ready: Vec<usize>,
    /// How often each tenant's senders have been paused.
    pub pauses: Vec<u64>,
}

impl<'a> Ingress<'a> {
    pub fn new(scenario: &'a Scenario) -> Result<Self, Error> {
        let mut random = Rng::with_seed(scenario.seed);
        let replay = scenario.pcap.as_deref().map(Capture::open).transpose()?.map(|it| match it {
            Replay::Capture(capture) => Sender::Capture(capture),
            Replay::List(list) => Sender::List(list.into_iter(), random.fork()),
        });
        let generators = scenario.tenants.iter().filter_map(|tenant| {
            let (traffic, tuple) = (tenant.traffic.as_ref()?, Tuple::generated_for(&tenant.rule));
            let (headers, random) = (tuple.headers(), random.fork());
            Some(Generator { tenant, traffic, tuple, headers, random, packets: 0, bits: 0 })
        });
        let mut senders = Vec::new();
        for mut sender in generators.map(Sender::Generator).chain(replay) {
            senders.extend(sender.next(scenario)?.map(|offer| (sender, offer)));
        }
        let tenants = scenario.tenants.len();
        Ok(Self {
            scenario,
            wire: Wire::new(scenario.nic.link_gbps),
            senders,
            random,
            buffered: vec![0; tenants],
            capacities: scenario.queue_capacities(),
            is_paused: vec![false; tenants],
            ready: Vec::new(),
            pauses: vec![0; tenants],
        })
    }

    /// Gives the link to a random one of the senders that have a packet due and are not paused.
    pub fn step(&mut self, now: Cycle) -> Result<Step, Error> {
        if self.wire.free_at() > now {
            return Ok(Step::Wait(Some(self.wire.free_at())));
        }
        self.ready.clear();
        for (index, (_, offer)) in self.senders.iter().enumerate() {
            if offer.due > now {
                continue;
            }
            // An empty queue takes any packet, so that a small queue cannot wedge its sender.
            if let Some((tenant, _)) = offer.packet
                && self.buffered[tenant] > 0
                && self.buffered[tenant] + u64::from(offer.size) > self.capacities[tenant]
            {
                let was_paused = std::mem::replace(&mut self.is_paused[tenant], true);
                self.pauses[tenant] += u64::from(!was_paused);
            } else {
                self.ready.push(index);
            }
        }
        if self.ready.is_empty() {
            let dues = self.senders.iter().map(|(_, offer)| offer.due);
            return Ok(Step::Wait(dues.filter(|due| *due > now).min()));
        }
        let index = self.ready[self.random.u32(..self.ready.len() as u32) as usize];
        let (sender, offer) = &mut self.senders[index];
        let offer = match sender.next(self.scenario)? {
            Some(next) => std::mem::replace(offer, next),
            None => self.senders.remove(index).1,
        };
        let arrival = self.wire.carry(offer.size, now);
        let Some((tenant, packet)) = offer.packet else { return Ok(Step::Passed) };
        self.buffered[tenant] += u64::from(packet.size);
        self.is_paused[tenant] = false;
        Ok(Step::Sent(arrival, tenant, packet))
    }

    /// A packet has left a queue. Returns whether a sender was waiting for that.
    pub fn release(&mut self, tenant: usize, bytes: u32) -> bool {
        self.buffered[tenant] -= u64::from(bytes);
        self.is_paused[tenant]
    }
}
