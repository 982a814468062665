//! Lambdas that ask a service, which is a socket of the test's.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use offpath_lambda_abi::{Ask, Request, Verdict};
use offpath_lambda_runtime::{Failure, Member};
use offpath_os::clock::{self, SECOND};

use crate::rig::{Code, Ending, Rig, Ruling, echo, member, reply, set};

/// Replies with the state that it left, and the answer.
fn client<'a>(request: &Request, memory: &'a mut Vec<u8>) -> Ruling<'a> {
    let Some(answer) = request.answer else {
        request.payload.clone_into(memory);
        return Ok(Verdict::Ask(Ask {
            service: "store",
            state: memory[0].into(),
            message: memory,
        }));
    };
    *memory = [&[answer.state as u8], answer.message].concat();
    reply(memory)
}

struct Service(UdpSocket);

/// Who asked, and under which ID.
type Asker = (SocketAddr, [u8; 2]);

impl Service {
    fn new() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        Self(socket)
    }

    fn member(&self, code: Code, is_idempotent: bool) -> Member {
        let services = [("store".into(), self.0.local_addr().unwrap())].into();
        Member { services, is_idempotent, ..member(1, code) }
    }

    fn expect(&self, message: &[u8]) -> Asker {
        let mut datagram = [0; 64];
        let (length, from) = self.0.recv_from(&mut datagram).unwrap();
        assert_eq!(datagram[2..length], [&[0, 0, 0, 1, 0, 0], message].concat());
        (from, [datagram[0], datagram[1]])
    }

    fn answer(&self, (to, id): Asker, place: u8, count: u8, part: &[u8]) {
        self.0.send_to(&[&id[..], &[0, place, 0, count, 0, 0], part].concat(), to).unwrap();
    }
}

fn await_ending(rig: &mut Rig) -> Ending {
    let deadline = clock::now() + 10 * SECOND;
    loop {
        if let Some(ending) = rig.endings().pop() {
            return ending;
        }
        assert!(clock::now() < deadline, "the request never ended");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn others_run_while_a_request_waits_even_across_a_swap() {
    let service = Service::new();
    let mut rig = Rig::new([service.member(client, false)]);
    [b"a", b"b"].into_iter().for_each(|key| rig.submit(1, key));
    assert_eq!(rig.endings(), []);
    let (a, b) = (service.expect(b"a"), service.expect(b"b"));
    rig.runtime.swap(set([member(1, echo)])).unwrap();
    assert_eq!(rig.call(1, b"meanwhile"), Ok(b"meanwhile".into()));

    for (place, part) in [(2, b"z"), (0, b"x"), (0, b"x"), (7, b"?"), (1, b"y")] {
        service.answer(b, place, 3, part);
    }
    assert_eq!(await_ending(&mut rig), Ok(b"bxyz".into()));
    service.answer(a, 0, 1, b"1");
    assert_eq!(await_ending(&mut rig), Ok(b"a1".into()));
}

#[test]
fn an_idempotent_lambda_asks_again() {
    let service = Service::new();
    let mut rig = Rig::new([service.member(client, true)]);
    rig.submit(1, b"a");
    rig.settle();
    let first = service.expect(b"a");
    rig.runtime.step(clock::now() + SECOND / 10);
    let second = service.expect(b"a");
    service.answer(first, 0, 1, b"late");
    service.answer(second, 0, 1, b"1");
    assert_eq!(await_ending(&mut rig), Ok(b"a1".into()));
}

#[test]
fn any_other_asks_once_and_then_fails() {
    let service = Service::new();
    let mut rig = Rig::new([service.member(client, false)]);
    rig.submit(1, b"a");
    rig.settle();
    service.expect(b"a");
    (1..20).for_each(|tenths| _ = rig.runtime.step(clock::now() + tenths * SECOND / 10));
    assert_eq!(rig.endings(), [Err(Failure::Service)]);
    service.0.set_nonblocking(true).unwrap();
    assert!(service.0.recv(&mut [0]).is_err());
}

#[test]
fn an_ask_must_be_allowed_and_fit_a_datagram() {
    let mut rig = Rig::new([Service::new().member(client, true), member(2, client)]);
    assert_eq!(rig.call(2, b"a"), Err(Failure::UnknownService));
    assert_eq!(rig.call(1, &[0; 1 << 16]), Err(Failure::AskTooLarge));
}

#[test]
fn a_lambda_cannot_ask_for_ever() {
    let service = Service::new();
    let again: Code = |_, _| Ok(Verdict::Ask(Ask { service: "store", message: b"", state: 0 }));
    let mut rig = Rig::new([service.member(again, false)]);
    rig.submit(1, b"");
    std::thread::scope(|scope| {
        scope.spawn(|| (0..16).for_each(|_| service.answer(service.expect(b""), 0, 1, b"")));
        assert_eq!(await_ending(&mut rig), Err(Failure::Failed));
    });
}
