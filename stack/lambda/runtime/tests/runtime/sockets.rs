//! The UDP port and the UDP host, on loopback.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::AsFd;
use std::time::Duration;

use offpath_lambda_runtime::{Member, Port, Runtime, UdpHost, UdpPort};
use offpath_os::clock;
use offpath_os::poll::{Events, Interest, Poller, Token};

use crate::rig::{echo, member, set};

const ANY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0);
const TIME_LIMIT: Option<Duration> = Some(Duration::from_secs(10));

fn socket() -> (UdpSocket, SocketAddrV4) {
    let socket = UdpSocket::bind(ANY).unwrap();
    socket.set_read_timeout(TIME_LIMIT).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))
}

fn hear(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut datagram = [0; 64];
    let (length, from) = socket.recv_from(&mut datagram).unwrap();
    (datagram[..length].into(), from)
}

/// Steps only once its descriptor says so, as a loop that sleeps would.
fn wake(runtime: &mut Runtime) {
    let (poller, mut events) = (Poller::new().unwrap(), Events::default());
    poller.add(runtime.as_fd(), Token::new(0, 0), Interest::Input).unwrap();
    poller.wait(&mut events, TIME_LIMIT).unwrap();
    assert!(events.pop().is_some());
    while runtime.step(clock::now()) {}
    assert_eq!(runtime.next_due(), clock::NEVER);
}

#[test]
fn the_host_answers_each_client_through_the_port() {
    let ((host, host_address), port) = (socket(), UdpPort::bind(ANY).unwrap());
    let (address, inner) = (port.station().address(), UdpHost::new(host_address).unwrap());
    let mut runtime = Runtime::new(Some(Box::new(port)), Some(Box::new(inner)), set([])).unwrap();
    let clients = [b"one", b"two"].map(|text| {
        let (client, _) = socket();
        client.send_to(text, address).unwrap();
        wake(&mut runtime);
        (client, hear(&host))
    });
    for (client, (text, flow)) in clients {
        host.send_to(&text.to_ascii_uppercase(), flow).unwrap();
        wake(&mut runtime);
        assert_eq!(hear(&client), (text.to_ascii_uppercase(), address.into()));
    }
}

#[test]
fn a_swap_opens_and_closes_the_sockets_of_udp_ports() {
    let port = Box::new(UdpPort::bind(ANY).unwrap());
    let mut runtime = Runtime::new(Some(port), None, set([])).unwrap();
    let ((client, _), (occupant, address)) = (socket(), socket());
    let matching = || set([Member { udp_ports: vec![address.port()], ..member(1, echo) }]);
    let error = runtime.swap(matching()).unwrap_err().to_string();
    assert!(error.contains(&format!("cannot listen on UDP {address}")), "{error}");

    drop(occupant);
    runtime.swap(matching()).unwrap();
    client.send_to(b"bare", address).unwrap();
    runtime.swap(matching()).unwrap();
    wake(&mut runtime);
    assert_eq!(hear(&client), (b"bare".into(), address.into()));
    runtime.swap(set([])).unwrap();
    UdpSocket::bind(address).unwrap();
}
