//! Packets to a lambda runtime, and to one who calls it.
//!
//! An input is a list of records: a byte that says what the record is, a little-endian 16-bit
//! length, and that many bytes. Most kinds get right checksums, stamps or call numbers, which a
//! fuzzer could not guess.

use std::net::Ipv4Addr;

use offpath_lambda_abi::{Lambda, Outcome, Reply, Request, Verdict};
use offpath_lambda_rpc::frame::{self, Frame};
use offpath_lambda_rpc::{Cable, FRAGMENT, Header, Kind, Port, Sender, Station};
use offpath_lambda_runtime::{Member, Runtime, Set};
use offpath_os::clock::{self, MILLISECOND, NEVER};

const NIC: Station = Station { mac: [2; 6], ip: Ipv4Addr::new(192, 0, 2, 1), port: 4780 };
const PEER: Station = Station { mac: [4; 6], ip: Ipv4Addr::new(192, 0, 2, 2), port: 50000 };
const BARE_PORT: u16 = 53;
const MAX_FRAME: usize = frame::HEADERS + Header::SIZE + FRAGMENT;

struct Echo(Vec<u8>);

impl Lambda for Echo {
    fn run(&mut self, request: &Request) -> Outcome<'_> {
        request.payload.clone_into(&mut self.0);
        let reply = Reply { status: 200, content_type: "", body: &self.0 };
        Outcome { verdict: Ok(Verdict::Reply(reply)), cycles: 0 }
    }
}

struct Server {
    runtime: Runtime,
    network: Cable,
    stamp: u64,
    /// The packets of replies that it has sent.
    replies: usize,
}

impl Server {
    /// Lambda 1 is idempotent, and lambda 2 is not.
    fn new() -> Self {
        let echo = |name, id| Member::new(name, id, Box::new(Echo(Vec::new())));
        let first = Member { is_idempotent: true, udp_ports: vec![BARE_PORT], ..echo("a", 1) };
        let set = Set { members: vec![first, echo("b", 2)], ..Set::default() };
        let (port, network) = Cable::between(NIC, PEER);
        let runtime = Runtime::new(Some(Box::new(port)), None, set).expect("a runtime");
        Self { runtime, network, stamp: 0, replies: 0 }
    }

    /// Whatever comes in, all that goes out must be sound.
    fn take(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.network.send(&[frame]);
        while self.runtime.step(clock::now()) {}
        let answers = self.network.drain();
        for answer in &answers {
            assert!(answer.len() <= MAX_FRAME);
            let udp = match frame::parse(answer).expect("a sound frame") {
                Frame::Udp(udp) => udp,
                Frame::Arp(arp) if !arp.is_request => continue,
                other => panic!("{other:?} answers nothing"),
            };
            assert!(udp.is_intact() && (udp.from.mac, udp.from.ip) == (NIC.mac, NIC.ip));
            let header = (udp.from.port != BARE_PORT).then(|| Header::decode(udp.payload));
            let header = header.transpose().expect("a sound header").map(|(header, _)| header);
            // Or two runtimes could keep each other busy.
            assert!(!header.is_some_and(|it| matches!(it.kind, Kind::Request | Kind::Pull)));
            self.stamp = header.map_or(self.stamp, |it| it.stamp);
            self.replies += usize::from(header.is_none_or(|it| it.kind == Kind::Reply));
        }
        answers
    }

    fn take_datagram(&mut self, port: u16, payload: &[u8]) -> Vec<Vec<u8>> {
        let payload = &payload[..payload.len().min(frame::MAX_PAYLOAD)];
        let headers = frame::checked_headers(&PEER, &Station { port, ..NIC }, [&[], payload]);
        self.take(&[&headers, payload].concat())
    }
}

fn with_word(bytes: &[u8], at: usize, word: u64) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes.iter_mut().skip(at).zip(word.to_le_bytes()).for_each(|(place, byte)| *place = byte);
    bytes
}

fn with_ip_checksum(frame: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    let size = frame.get(14).map_or(0, |byte| usize::from(byte & 0xf) * 4);
    if let Some(ip) = frame.get_mut(14..14 + size.max(20)) {
        ip[10..12].fill(0);
        let sum: u32 = ip.as_chunks().0.iter().map(|it| u32::from(u16::from_be_bytes(*it))).sum();
        ip[10..12].copy_from_slice(&(0xffff - (sum % 0xffff) as u16).to_be_bytes());
    }
    frame
}

/// Returns how many packets of replies the runtime sent, and how many calls ended at the caller.
pub fn check(mut input: &[u8]) -> usize {
    let (mut server, mut sender, mut ended, mut now) = (Server::new(), Sender::new(), 0, 0);
    let call = sender.call(1, &[0; 2 * FRAGMENT], false, NEVER).expect("within the limit");
    while let Some((&[kind, low, high], rest)) = input.split_first_chunk() {
        let record;
        (record, input) = rest.split_at(rest.len().min(u16::from_le_bytes([low, high]).into()));
        match kind % 6 {
            0 => _ = server.take(record),
            1 => _ = server.take(&with_ip_checksum(record)),
            2 => _ = server.take_datagram(NIC.port, record),
            3 => _ = server.take_datagram(NIC.port, &with_word(record, 16, server.stamp)),
            4 => _ = server.take_datagram(BARE_PORT, record),
            _ => {
                now += 20 * MILLISECOND;
                sender.transmit(now, |header, body| {
                    Header::decode(&[header, body].concat()).expect("a sound packet");
                });
                ended += usize::from(sender.receive(&with_word(record, 8, call), now).is_some());
            }
        }
    }
    assert!(ended <= 1);

    let replies = server.replies;
    let request = [&Header::request(1, 0, 5).encode()[..], b"alive"].concat();
    let answers = server.take_datagram(NIC.port, &request);
    assert!(matches!(&answers[..], [reply] if reply.ends_with(b"alive")));
    replies + ended
}

#[cfg(test)]
mod tests {
    fn seeds() -> Vec<Vec<u8>> {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/frame")).unwrap();
        let mut seeds = Vec::from_iter(files.map(|it| std::fs::read(it.unwrap().path()).unwrap()));
        seeds.sort();
        seeds
    }

    #[test]
    fn every_seed_passes_and_gets_a_reply() {
        assert_eq!(seeds().iter().map(|seed| super::check(seed)).min(), Some(1));
    }

    #[test]
    fn damaged_seeds_pass() {
        let (mut random, seeds) = (fastrand::Rng::with_seed(8), seeds());
        for _ in 0..2000 {
            let mut input = [(); 2].map(|()| &seeds[random.usize(..seeds.len())][..]).concat();
            // The bodies are zeros, and damage there would show nothing.
            let marked = Vec::from_iter((0..input.len()).filter(|at| input[*at] != 0));
            for _ in 0..random.usize(1..6) {
                let at = marked[random.usize(..marked.len())] + random.usize(..4);
                let byte = [0, 1, 2, 0xff, random.u8(..)][random.usize(..5)];
                input.get_mut(at).into_iter().for_each(|place| *place = byte);
            }
            super::check(&input);
        }
    }
}
