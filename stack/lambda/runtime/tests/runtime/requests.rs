//! How a request ends, and what it costs.

use offpath_http::envelope::Response;
use offpath_lambda_abi::{Fault, Reply, Verdict};
use offpath_lambda_rpc::Header;
use offpath_lambda_runtime::{Failure, MAX_OPEN, Member, Port};
use offpath_os::clock::NEVER;

use crate::rig::{Code, NIC, Rig, datagram, echo, member, reply, request};

#[test]
fn a_failure_ends_only_its_own_request() {
    let cases: [(Code, _); 6] = [
        (|_, _| Err(Fault::Trap), Failure::Trapped),
        (|_, _| Err(Fault::CycleLimit), Failure::OutOfCycles),
        (|_, _| Err(Fault::OutOfBounds), Failure::OutOfBounds),
        (|_, _| Ok(Verdict::Drop), Failure::Dropped),
        (|_, _| Ok(Verdict::ToHost), Failure::ToHost),
        (
            |_, _| Ok(Verdict::Reply(Reply { status: 404, content_type: "", body: b"" })),
            Failure::Status(404),
        ),
    ];
    for (code, failure) in cases {
        let mut rig = Rig::new([member(1, echo), member(2, code)]);
        [1, 2, 1].into_iter().for_each(|id| rig.submit(id, b"a"));
        assert_eq!(rig.endings(), [Ok(b"a".into()), Err(failure), Ok(b"a".into())]);
        assert_eq!(rig.call(2, b""), Err(failure));
        assert_eq!(rig.metric("requests_total", failure.name()), 2.0);
        assert_eq!(rig.metric("cycles_total", "f1"), 20.0);
        assert_eq!(rig.metric("open_requests", ""), 0.0);
    }
}

#[test]
fn http_comes_and_goes_in_envelopes() {
    let mut rig = Rig::new([member(1, |request, memory| {
        let http = request.http.unwrap();
        *memory = [http.method.as_bytes(), http.target.as_bytes(), request.payload].join(&b' ');
        reply(memory)
    })]);
    for envelope in [&b"hiPUT/a?b\x02\0\0\0\x04\0\x03Q"[..], b"no envelope"] {
        rig.runtime.submit(1, envelope, true, NEVER, 0).unwrap();
    }
    let endings = rig.endings();
    let response = Response::parse(endings[0].as_ref().unwrap()).unwrap();
    assert_eq!((response.status, response.body), (200, &b"PUT /a?b hi"[..]));
    assert_eq!(response.headers.get("content-type"), Some("text/plain"));
    assert_eq!(endings[1], Err(Failure::Failed));
}

#[test]
fn what_cannot_be_served_is_not_run() {
    let mut rig = Rig::new([member(1, |_, _| panic!("it ran"))]);
    let mut submit = |id, payload: &[u8]| rig.runtime.submit(id, payload, false, 1, 0);
    assert_eq!(submit(2, b""), Err(Failure::UnknownLambda));
    assert_eq!(submit(1, &vec![0; 5 << 20]), Err(Failure::TooLarge));
    assert_eq!(submit(1, b""), Ok(()));
    assert_eq!(rig.endings(), [Err(Failure::Deadline)]);
}

#[test]
fn a_full_queue_refuses_only_its_tenant() {
    let mut rig = Rig::new([member(1, echo), Member { tenant: "quiet".into(), ..member(2, echo) }]);
    (0..MAX_OPEN).for_each(|_| rig.submit(1, b"flood"));
    assert_eq!(rig.runtime.submit(1, b"", false, NEVER, 0), Err(Failure::Overloaded));
    rig.submit(2, b"quiet");
    assert_eq!(rig.call(1, b""), Err(Failure::Overloaded));
    let endings = rig.endings();
    assert_eq!(endings.len(), MAX_OPEN + 1);
    let place = endings.iter().position(|ending| *ending == Ok(b"quiet".into()));
    assert!(place.unwrap() < MAX_OPEN / 8, "it waited behind the flood");
    assert_eq!(rig.call(1, b"again"), Ok(b"again".into()));
}

#[test]
fn a_retry_of_a_request_that_is_still_queued_adds_no_work() {
    let mut rig = Rig::new([member(1, echo)]);
    for (call, round) in [(1, 0), (1, 1), (2, 1), (1, 2)] {
        let header = Header { round, ..Header::request(1, call, 0) };
        rig.network.send(&[&datagram(NIC.port, &header.encode())]);
    }
    rig.settle();
    assert_eq!(rig.network.drain().len(), 2);
    assert_eq!(rig.metric("packets_total", "duplicate"), 2.0);
}

#[test]
fn requests_of_one_packet_allocate_nothing() {
    let mut rig = Rig::new([member(1, echo), Member { tenant: "other".into(), ..member(2, echo) }]);
    let frames = [1, 2].map(|id| request(id, &[7; 100]));
    let mut burst = || {
        frames.iter().cycle().take(200).for_each(|frame| _ = rig.network.send(&[frame]));
        rig.settle();
        let mut replies = 0;
        while rig.network.receive(&mut |frame| replies += frame.len()) > 0 {}
        assert_eq!(replies, 200 * frames[0].len());
    };
    assert!(allocation_counter::measure(&mut burst).count_total > 0, "the buffers grow once");
    assert_eq!(allocation_counter::measure(|| (0..20).for_each(|_| burst())).count_total, 0);
}
