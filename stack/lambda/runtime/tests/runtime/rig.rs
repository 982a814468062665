//! A runtime between two cables, and lambdas to put in it.

use std::net::Ipv4Addr;

use offpath_lambda_abi::{Lambda, Outcome, Reply, Request, Verdict};
use offpath_lambda_rpc::frame::{self, Frame};
use offpath_lambda_rpc::{Cable, Header, Sender, Station};
use offpath_lambda_runtime::{Failure, Member, Port, Runtime, Set};
use offpath_metrics::Page;
use offpath_os::clock::{self, NEVER};

pub const NIC: Station = Station { mac: [2; 6], ip: Ipv4Addr::new(192, 0, 2, 1), port: 7000 };
pub const PEER: Station = Station { mac: [4; 6], ip: Ipv4Addr::new(192, 0, 2, 2), port: 50000 };

pub type Ending = Result<Vec<u8>, Failure>;
pub type Ruling<'a> = Result<Verdict<'a>, offpath_lambda_abi::Fault>;
/// The vector persists between runs, as a lambda's memory does.
pub type Code = for<'a> fn(&Request, &'a mut Vec<u8>) -> Ruling<'a>;

struct Native(Code, Vec<u8>);

impl Lambda for Native {
    fn run(&mut self, request: &Request) -> Outcome<'_> {
        Outcome { verdict: self.0(request, &mut self.1), cycles: 10 }
    }
}

pub fn reply(body: &[u8]) -> Ruling<'_> {
    Ok(Verdict::Reply(Reply { status: 200, content_type: "text/plain", body }))
}

pub fn echo<'a>(request: &Request, memory: &'a mut Vec<u8>) -> Ruling<'a> {
    request.payload.clone_into(memory);
    reply(memory)
}

/// Replies with every request so far.
pub fn journal<'a>(request: &Request, memory: &'a mut Vec<u8>) -> Ruling<'a> {
    memory.extend(request.payload);
    reply(memory)
}

pub fn member(id: u32, code: Code) -> Member {
    let lambda = Box::new(Native(code, Vec::new()));
    Member { is_idempotent: true, ..Member::new(&format!("f{id}"), id, lambda) }
}

pub fn set(members: impl IntoIterator<Item = Member>) -> Set {
    Set { members: members.into_iter().collect(), ..Set::default() }
}

pub fn datagram(port: u16, payload: &[u8]) -> Vec<u8> {
    [&frame::checked_headers(&PEER, &Station { port, ..NIC }, [&[], payload]), payload].concat()
}

pub fn request(id: u32, payload: &[u8]) -> Vec<u8> {
    datagram(NIC.port, &[&Header::request(id, 1, payload.len()).encode(), payload].concat())
}

/// Of a frame that must be sound and addressed to the peer.
pub fn payload(frame: &[u8]) -> &[u8] {
    let Ok(Frame::Udp(udp)) = frame::parse(frame) else { panic!("not a datagram: {frame:?}") };
    assert!(udp.checksum != 0 && udp.is_intact());
    assert_eq!((udp.to, udp.from.mac, udp.from.ip), (PEER, NIC.mac, NIC.ip));
    udp.payload
}

pub struct Rig {
    pub runtime: Runtime,
    pub network: Cable,
    pub host: Cable,
}

impl Rig {
    pub fn new(members: impl IntoIterator<Item = Member>) -> Self {
        Self::build(set(members), false)
    }

    pub fn build(set: Set, has_host: bool) -> Self {
        let ((port, network), (inner, host)) =
            (Cable::between(NIC, PEER), Cable::between(NIC, NIC));
        let inner = has_host.then(|| Box::new(inner) as _);
        Self { runtime: Runtime::new(Some(Box::new(port)), inner, set).unwrap(), network, host }
    }

    pub fn settle(&mut self) {
        while self.runtime.step(clock::now()) {}
    }

    /// Returns the frames that come back.
    pub fn exchange(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.network.send(&[frame]);
        self.settle();
        self.network.drain()
    }

    pub fn call(&mut self, id: u32, request: &[u8]) -> Ending {
        let mut sender = Sender::new();
        sender.call(id, request, false, NEVER).unwrap();
        while sender.next_due() == 0 {
            let mut packets = Vec::new();
            sender.transmit(0, |header, body| packets.push([header, body].concat()));
            for packet in packets {
                for frame in self.exchange(&datagram(NIC.port, &packet)) {
                    if let Some((_, outcome)) = sender.receive(payload(&frame), 0) {
                        return outcome.map(Vec::from);
                    }
                }
            }
        }
        panic!("the call got no answer")
    }

    pub fn submit(&mut self, id: u32, payload: &[u8]) {
        self.runtime.submit(id, payload, false, NEVER, id.into()).unwrap();
    }

    /// Of what has been submitted, in the order in which it ended.
    pub fn endings(&mut self) -> Vec<Ending> {
        self.settle();
        let mut endings = Vec::new();
        self.runtime.completions(|_, outcome| endings.push(outcome.map(Vec::from)));
        endings
    }

    /// The sum of the samples of `offpath_lambda_NAME` whose line has `label` in it.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let (mut page, name) = (Page::default(), format!("offpath_lambda_{name}{{"));
        self.runtime.counts().report(&mut page);
        let page = page.to_string();
        let lines = page.lines().filter(|line| line.starts_with(&name) && line.contains(label));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
