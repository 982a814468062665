//! A sender and a receiver on a bad network, with a made-up clock.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use offpath_lambda_rpc::{
    CallRules, FRAGMENT, Failure, Faults, Header, Limits, MAX_MESSAGE, Rates, Received, Receiver,
    Sender,
};
use offpath_os::clock::{MILLISECOND, NEVER, Nanos, SECOND};

const REPEATABLE: u32 = 1;
const ONCE: u32 = 2;
const BAD: Rates = Rates { loss: 0.2, duplicate: 0.2, reorder: 0.3 };
const SMALL: Limits =
    Limits { calls: 8, reply_bytes: 1 << 16, partials: 2, partial_bytes: 1 << 20 };

type Outcome = Result<Vec<u8>, Failure>;

/// Two lambdas that turn their request round.
#[derive(Default)]
struct Server {
    receiver: Receiver,
    runs: HashMap<u64, u32>,
    account: usize,
}

impl Server {
    fn small() -> Self {
        Self { receiver: Receiver::new(SMALL), ..Self::default() }
    }

    fn take(&mut self, packet: &[u8], now: Nanos) -> Vec<Vec<u8>> {
        let (header, body) = Header::decode(packet).unwrap();
        let is_idempotent = header.lambda == REPEATABLE;
        let call_rules = CallRules { is_idempotent, max_request: 1 << 20, account: self.account };
        let mut answers = Vec::new();
        let mut send = |header: &[u8; Header::SIZE], body: &[u8]| {
            answers.push([header, body].concat());
        };
        let received = self.receiver.receive(&header, body, Some(call_rules), now, &mut send);
        if let Received::Request(ticket, request) = received {
            *self.runs.entry(ticket.call()).or_default() += 1;
            self.receiver.answer(ticket, Ok(&reversed(&request)), send);
        }
        answers
    }
}

fn reversed(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().rev().copied().collect()
}

fn transmit(sender: &mut Sender, now: Nanos) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    sender.transmit(now, |header, body| packets.push([header, body].concat()));
    packets
}

/// Until every call has ended. Also returns every packet that the sender sent.
fn converse(
    sender: &mut Sender,
    server: &mut Server,
    seed: u64,
    rates: Rates,
) -> (BTreeMap<u64, Outcome>, Vec<Vec<u8>>) {
    let (mut there, mut back) = (Faults::new(seed, rates), Faults::new(!seed, rates));
    let (mut now, mut outcomes, mut sent) = (0, BTreeMap::new(), Vec::new());
    loop {
        let mut answers = Vec::new();
        for packet in transmit(sender, now) {
            there.pass(&packet, now, |it| answers.extend(server.take(it, now)));
            sent.push(packet);
        }
        there.release(now, |it| answers.extend(server.take(it, now)));
        let mut hear = |packet: &[u8]| {
            if let Some((call, outcome)) = sender.receive(packet, now) {
                assert!(outcomes.insert(call, outcome.map(Vec::from)).is_none(), "it ended twice");
            }
        };
        answers.iter().for_each(|answer| back.pass(answer, now, &mut hear));
        back.release(now, hear);
        while let Some(call) = sender.expired() {
            assert!(outcomes.insert(call, Err(Failure::Deadline)).is_none(), "it ended twice");
        }
        if sender.in_flight() == 0 {
            return (outcomes, sent);
        }
        now = sender.next_due().min(there.next_due()).min(back.next_due()).max(now + 1000);
        assert!(now < 600 * SECOND, "seed {seed}: the calls never end");
    }
}

/// One call on a sound network.
fn call(server: &mut Server, lambda: u32, request: &[u8]) -> (Outcome, Vec<Vec<u8>>) {
    let mut sender = Sender::new();
    sender.call(lambda, request, false, NEVER).unwrap();
    let (mut outcomes, sent) = converse(&mut sender, server, 0, Rates::default());
    assert_eq!(sender.retries(), 0);
    (outcomes.pop_first().unwrap().1, sent)
}

fn failure(answers: &[Vec<u8>]) -> Failure {
    assert_eq!(answers.len(), 1);
    let (header, _) = Header::decode(&answers[0]).unwrap();
    assert_eq!(header.kind, offpath_lambda_rpc::Kind::Error);
    Failure::from_code(header.length)
}

#[test]
fn every_call_gets_its_reply_and_only_idempotent_ones_run_twice() {
    let lengths = [0, 1, FRAGMENT, FRAGMENT + 1, 32 * FRAGMENT, 32 * FRAGMENT + 1, 100_000];
    let mut repeats = 0;
    for seed in 0..8 {
        let (mut sender, mut server) = (Sender::new(), Server::default());
        let (mut random, mut calls) = (Rng::with_seed(seed), Vec::new());
        for length in lengths.repeat(3) {
            for lambda in [REPEATABLE, ONCE] {
                let mut request = vec![0; length];
                random.fill(&mut request);
                calls.push((sender.call(lambda, &request, false, NEVER).unwrap(), lambda, request));
            }
        }
        let (outcomes, sent) = converse(&mut sender, &mut server, seed, BAD);
        assert!(sender.retries() > 0);
        // The network may deliver any packet again, however late.
        sent.iter().for_each(|packet| drop(server.take(packet, 0)));
        for (call, lambda, request) in calls {
            assert!(outcomes[&call] == Ok(reversed(&request)), "seed {seed}");
            assert!(lambda == REPEATABLE || server.runs[&call] == 1, "seed {seed}");
            repeats += server.runs[&call] - 1;
        }
        assert_eq!(server.receiver.partial_bytes(), 0);
    }
    assert!(repeats > 0);
}

#[test]
fn a_sound_network_carries_each_packet_once() {
    let mut server = Server::default();
    assert_eq!(call(&mut server, REPEATABLE, b"ab").1.len(), 1);
    // The first learns a stamp.
    assert_eq!(call(&mut server, ONCE, b"ab").1.len(), 2);
    // Three pulls fetch what follows the reply's first window.
    assert_eq!(call(&mut server, REPEATABLE, &[0; 100 * FRAGMENT]).1.len(), 103);
}

#[test]
fn a_request_is_put_together_from_any_order() {
    let mut random = Rng::with_seed(1);
    let request = Vec::from_iter((0..20 * FRAGMENT - 7).map(|_| random.u8(..)));
    for _ in 0..20 {
        let (mut sender, mut server) = (Sender::new(), Server::default());
        sender.call(REPEATABLE, &request, false, NEVER).unwrap();
        let mut packets = transmit(&mut sender, 0);
        random.shuffle(&mut packets);
        let mut answers = Vec::from_iter(packets.iter().flat_map(|it| server.take(it, 0)));
        random.shuffle(&mut answers);
        let hear = |answer: &Vec<u8>| Some(sender.receive(answer, 0)?.1.map(Vec::from));
        assert!(answers.iter().find_map(hear) == Some(Ok(reversed(&request))));
    }
}

#[test]
fn a_call_that_has_left_the_reply_cache_is_refused() {
    let mut server = Server::small();
    let (_, sent) = call(&mut server, ONCE, b"pay");
    for _ in 0..SMALL.calls {
        assert!(server.take(&sent[1], 0)[0].ends_with(b"yap"));
        assert_eq!(call(&mut server, ONCE, b"ab").0, Ok(b"ba".into()));
    }
    assert_eq!(failure(&server.take(&sent[1], 0)), Failure::Forgotten);
    assert!(server.runs.values().all(|runs| *runs == 1));
}

#[test]
fn a_reply_that_has_been_overwritten_is_not_sent() {
    let mut server = Server::small();
    let (_, sent) = call(&mut server, ONCE, b"pay");
    call(&mut server, ONCE, &[1; SMALL.reply_bytes]).0.unwrap();
    assert_eq!(failure(&server.take(&sent[1], 0)), Failure::Forgotten);
}

#[test]
fn a_new_receiver_runs_no_call_of_an_old_one() {
    let (_, sent) = call(&mut Server::default(), ONCE, b"pay");
    let mut restarted = Server::default();
    assert_eq!(failure(&restarted.take(&sent[1], 0)), Failure::Forgotten);
    assert!(restarted.runs.is_empty());
}

#[test]
fn retries_back_off_until_the_deadline() {
    let mut sender = Sender::new();
    let call = sender.call(ONCE, b"", false, 2 * SECOND).unwrap();
    let mut times = Vec::new();
    while sender.next_due() != NEVER {
        let now = sender.next_due();
        times.extend(transmit(&mut sender, now).iter().map(|_| now / MILLISECOND));
    }
    assert_eq!(times, [0, 50, 150, 350, 750, 1250, 1750]);
    assert_eq!((sender.expired(), sender.in_flight()), (Some(call), 0));
}

#[test]
fn a_request_past_the_limit_is_refused_after_one_window() {
    let (outcome, sent) = call(&mut Server::default(), REPEATABLE, &vec![0; (1 << 20) + 1]);
    assert_eq!((outcome, sent.len()), (Err(Failure::TooLarge), 32));
    let huge = vec![0; MAX_MESSAGE + 1];
    assert_eq!(Sender::new().call(ONCE, &huge, false, NEVER), Err(Failure::TooLarge));
}

#[test]
fn abandoned_requests_hold_up_only_their_account_and_not_for_long() {
    let (mut server, request) = (Server::small(), [0; 2 * FRAGMENT]);
    for call in 0..SMALL.partials as u64 {
        let header = Header::request(REPEATABLE, call, request.len());
        server.take(&[&header.encode(), &request[..FRAGMENT]].concat(), 0);
    }
    assert_eq!(call(&mut server, REPEATABLE, &request).0, Err(Failure::Overloaded));
    server.account = 1;
    assert!(call(&mut server, REPEATABLE, &request).0.is_ok());
    server.account = 0;
    server.receiver.sweep(2 * SECOND);
    assert_eq!(server.receiver.partial_bytes(), 0);
    assert!(call(&mut server, REPEATABLE, &request).0.is_ok());
}
