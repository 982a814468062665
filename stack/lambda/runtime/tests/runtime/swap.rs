//! Replacing the lambdas of a runtime that is serving.

use offpath_lambda_rpc::Header;
use offpath_lambda_runtime::{Failure, Member};

use crate::rig::{NIC, Rig, datagram, echo, journal, member, payload, reply, set};

#[test]
fn admitted_requests_end_on_the_old_code() {
    let mut rig = Rig::new([member(1, |_, _| reply(b"old")), member(2, |_, _| reply(b"gone"))]);
    [1, 2].into_iter().for_each(|id| rig.submit(id, b""));
    rig.runtime.swap(set([member(1, |_, _| reply(b"new"))])).unwrap();
    rig.submit(1, b"");
    assert_eq!(rig.endings(), [Ok(b"old".into()), Ok(b"gone".into()), Ok(b"new".into())]);
    assert_eq!(rig.call(2, b""), Err(Failure::UnknownLambda));
    assert_eq!(rig.metric("requests_total", "f1"), 2.0);
    assert_eq!(rig.metric("swaps_total", ""), 1.0);
}

#[test]
fn a_lambda_that_is_kept_keeps_its_globals() {
    let mut rig = Rig::new([member(1, journal), member(2, journal)]);
    [1, 2].into_iter().for_each(|id| drop(rig.call(id, b"a")));
    let kept = Member { lambda: None, id: 3, ..member(1, journal) };
    rig.runtime.swap(set([kept, member(2, journal)])).unwrap();
    assert_eq!([rig.call(3, b"b"), rig.call(2, b"b")], [Ok(b"ab".into()), Ok(b"b".into())]);
}

#[test]
fn a_retry_after_a_swap_gets_the_first_reply() {
    let once = |code| Member { is_idempotent: false, ..member(1, code) };
    let mut rig = Rig::new([once(|_, _| reply(b"first"))]);
    let packet = |stamp| datagram(NIC.port, &Header { stamp, ..Header::request(1, 1, 0) }.encode());
    let stamp = Header::decode(payload(&rig.exchange(&packet(0))[0])).unwrap().0.stamp;
    for members in [vec![once(|_, _| panic!("it ran twice"))], vec![], vec![]] {
        assert!(rig.exchange(&packet(stamp))[0].ends_with(b"first"));
        rig.runtime.swap(set(members)).unwrap();
    }
    assert_eq!(rig.metric("packets_total", "duplicate"), 2.0);
}

#[test]
fn a_set_that_contradicts_itself_changes_nothing() {
    let mut rig = Rig::new([member(1, journal)]);
    let on = |id, port| Member { udp_ports: vec![port], ..member(id, echo) };
    let cases = [
        (set([member(2, echo), member(2, echo)]), "two lambdas are named f2"),
        (set([member(2, echo), Member { id: 2, ..member(3, echo) }]), "both have ID 2"),
        (set([on(2, 53), on(3, 53)]), "both match UDP port 53"),
        (set([on(2, NIC.port)]), "calls come in by it"),
        (set([Member { lambda: None, version: [1; 32], ..member(1, echo) }]), "to be kept"),
    ];
    for (before, (set, why)) in cases.into_iter().enumerate() {
        let error = rig.runtime.swap(set).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
        assert_eq!(rig.call(1, b"a"), Ok(vec![b'a'; before + 1]));
    }
}
