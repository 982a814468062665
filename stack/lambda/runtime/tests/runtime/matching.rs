//! Which frames reach a lambda, which the host, and which nobody.

use offpath_lambda_abi::Verdict;
use offpath_lambda_rpc::frame::{self, Arp, Frame};
use offpath_lambda_rpc::{FRAGMENT, Station};
use offpath_lambda_runtime::{Failure, Member, Port};

use crate::rig::{NIC, PEER, Rig, datagram, echo, member, payload, reply, request, set};

#[test]
fn a_call_reaches_the_lambda_of_its_id() {
    let mut rig = Rig::new([member(9, |_, _| reply(b"nine")), member(1, echo)]);
    assert_eq!(rig.call(9, b""), Ok(b"nine".into()));
    let long = Vec::from_iter((0..200_000).map(|at| (at % 251) as u8));
    assert!(rig.call(1, &long) == Ok(long));
    assert_eq!(rig.call(5, b""), Err(Failure::UnknownLambda));
}

#[test]
fn a_udp_port_takes_bare_datagrams() {
    let mut rig = Rig::new([Member { udp_ports: vec![53], ..member(1, echo) }]);
    let answers = rig.exchange(&datagram(53, b"bare"));
    assert!(matches!(frame::parse(&answers[0]), Ok(Frame::Udp(udp)) if udp.from.port == 53));
    assert_eq!(payload(&answers[0]), b"bare");
    assert!(rig.exchange(&datagram(53, &[0; 2 * FRAGMENT])).is_empty());
    assert_eq!(rig.metric("requests_total", "too-large"), 1.0);
}

#[test]
fn a_lambda_sees_the_headers_of_a_request_of_any_length() {
    let mut rig = Rig::new([member(1, |request, memory| {
        request.packet[26..30].clone_into(memory);
        reply(memory)
    })]);
    for length in [0, 3 * FRAGMENT] {
        assert_eq!(rig.call(1, &vec![0; length]), Ok(PEER.ip.octets().into()));
    }
}

#[test]
fn arp_is_answered() {
    let question = Arp { is_request: true, from: PEER, to: Station { mac: [0; 6], ..NIC } };
    let answers = Rig::new([]).exchange(&question.encode());
    let (from, to) = (Station { port: 0, ..NIC }, Station { port: 0, ..PEER });
    assert_eq!(frame::parse(&answers[0]), Ok(Frame::Arp(Arp { is_request: false, from, to })));
}

#[test]
fn what_is_for_no_lambda_passes_to_the_host_and_back_unchanged() {
    let mut rig = Rig::build(set([member(1, echo), member(2, |_, _| Ok(Verdict::ToHost))]), true);
    let other = Station { ip: [192, 0, 2, 9].into(), ..NIC };
    let frames = [
        request(5, b"an unknown ID"),
        datagram(NIC.port, b"another protocol"),
        datagram(53, b"another port"),
        frame::headers(&PEER, &other, 0).into(),
        Arp { is_request: true, from: PEER, to: other }.encode().into(),
        [&[0; 12][..], &[0x86, 0xdd], &[6; 40]].concat(),
        request(2, b"the lambda's own choice"),
    ];
    for frame in &frames {
        assert!(rig.exchange(frame).is_empty());
        rig.host.send(&[frame]);
        rig.settle();
        assert_eq!([rig.host.drain().concat(), rig.network.drain().concat()], [&frame[..]; 2]);
    }
    assert_eq!(rig.metric("packets_total", "\"host\""), 6.0);
    assert_eq!(rig.call(1, b"ours"), Ok(b"ours".into()));
    assert_eq!(rig.call(2, &[0; 2 * FRAGMENT]), Err(Failure::ToHost));
    assert!(rig.host.drain().is_empty());
}

#[test]
fn a_damaged_frame_is_counted_and_goes_nowhere() {
    let mut rig = Rig::build(set([member(1, echo)]), true);
    let sound = request(1, b"hello");
    let mut flipped = sound.clone();
    *flipped.last_mut().unwrap() ^= 1;
    for frame in [&flipped[..], &sound[..50], &datagram(NIC.port, &sound[42..60]), &[]] {
        assert!(rig.exchange(frame).is_empty() && rig.host.drain().is_empty());
    }
    assert_eq!(rig.metric("packets_total", "malformed"), 4.0);
    assert_eq!(rig.metric("requests_total", ""), 0.0);
}
