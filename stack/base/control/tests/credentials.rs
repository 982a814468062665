//! Who gets through an acceptor, and what somebody on the link between host and DPU can see and
//! repeat.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::thread;

use offpath_control::attach::{Answer, Credential, dial, unless_refused};
use offpath_control::{Acceptor, ClusterKey};
use offpath_os::poll::{Events, Poller};
use offpath_os::socket::Listener;

const NODE: u16 = 1;
/// It goes into a message as this text.
const EXPORT: ([u8; 3], &[u8]) = ([201, 202, 203], b"201,202,203");

/// Gives an export to each caller that its acceptor admits.
fn serve(key: &ClusterKey, listener: Listener) {
    let poller = Poller::new().unwrap();
    let mut acceptor = Acceptor::new(listener, key, NODE, &poller, 0).unwrap();
    thread::spawn(move || {
        let mut events = Events::default();
        while poller.wait(&mut events, None).is_ok() {
            while let Some(event) = events.pop() {
                if let Some((connection, _)) = acceptor.notify(&poller, event.token) {
                    connection.send(&Answer::Export(0, EXPORT.0.into()), &[]).unwrap();
                }
            }
        }
    });
}

fn on_tcp(key: &ClusterKey) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    serve(key, OwnedFd::from(listener).into());
    address
}

fn is_admitted(address: &str, credential: Credential) -> bool {
    match dial(address, credential).and_then(|it| unless_refused(it.recv()?)) {
        Ok((answer, _)) => matches!(answer, Answer::Export(0, it) if it == EXPORT.0),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => false,
        Err(error) => panic!("{error}"),
    }
}

fn copy(mut from: TcpStream, mut to: TcpStream) -> Vec<u8> {
    let (mut seen, mut piece) = (Vec::new(), [0; 4096]);
    while let Ok(count @ 1..) = from.read(&mut piece) {
        seen.extend(&piece[..count]);
        to.write_all(&piece[..count]).unwrap();
    }
    seen
}

fn has(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|it| it == part)
}

#[test]
fn a_credential_holds_only_for_what_it_names() {
    let key = ClusterKey::generate();
    let local = format!("@offpath-test/{:?}", offpath_os::random::<8>());
    serve(&key, Listener::bind(&local).unwrap());
    let token = key.token(NODE, 2, 3).to_string().parse().unwrap();
    let ticket = key.ticket(NODE, &token, 0);
    let engine = |node| Credential::Engine { proof: key.engine_proof(node), fresh: true };
    let (mut tenant, mut function, mut instance) = (token, token, ticket);
    (tenant.tenant, function.function, instance.instance) = (0, 0, 1);
    let strangers =
        [tenant, function, key.token(0, 2, 3), ClusterKey::generate().token(NODE, 2, 3)];
    for address in [local, on_tcp(&key)] {
        let admits = |credential| is_admitted(&address, credential);
        assert!(
            [Credential::Token(token), Credential::Ticket(ticket), engine(NODE)].map(admits)
                == [true; 3]
        );
        assert!(!strangers.map(Credential::Token).into_iter().any(admits));
        assert!(!admits(Credential::Ticket(instance)) && !admits(engine(0)));
    }
}

#[test]
fn the_link_shows_no_secret_and_what_it_shows_cannot_be_repeated() {
    let key = ClusterKey::generate();
    let (address, tap) = (on_tcp(&key), TcpListener::bind("127.0.0.1:0").unwrap());
    let (tapped, proof) = (tap.local_addr().unwrap().to_string(), key.engine_proof(NODE));
    let caller =
        thread::spawn(move || is_admitted(&tapped, Credential::Engine { proof, fresh: true }));
    let ends = [tap.accept().unwrap().0, TcpStream::connect(&address).unwrap()];
    let [near, far] = ends.each_ref().map(|it| it.try_clone().unwrap());
    let answered = thread::spawn(|| copy(far, near));
    let [near, far] = ends;
    let (said, answered) = (copy(near, far), answered.join().unwrap());
    assert!(caller.join().unwrap());
    assert!(!has(&said, &serde_json::to_vec(&proof).unwrap()) && !has(&answered, EXPORT.1));

    let (mut again, mut answer) = (TcpStream::connect(&address).unwrap(), Vec::new());
    again.write_all(&said).unwrap();
    again.read_to_end(&mut answer).unwrap();
    assert!(has(&answer, b"Refused") && !has(&answer, b"Accepted"));
}
