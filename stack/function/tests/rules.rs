//! What an instance sends, and what it makes of the answers. The test plays agent and engine, in
//! the instance's own thread, so that nothing depends on timing.

use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use offpath_channel::{Channel, ChannelKind};
use offpath_control::ClusterKey;
use offpath_control::attach::{Answer, Hello, Welcome};
use offpath_function::{Buffer, Call, Error, Event, Function, Responder, Target, http};
use offpath_os::pace::Wait;
use offpath_os::poll::{Poller, Token};
use offpath_os::socket::{Connection, Listener};
use offpath_pool::{AGENT, ENGINE, Holder, Pool};
use offpath_wire::{CallId, Descriptor, Kind, Layout, MAX_CALLS, MAX_TTL, Ttl};

const LAYOUT: Layout = Layout { buffers: 2 * MAX_CALLS as u32, buffer_size: 128 };
const OTHER: Target = Target(1);
const LONG: Duration = Duration::from_secs(20);

struct Node {
    function: Function,
    engine: Box<dyn Channel>,
    /// Stocks the engine, as the agent does.
    holder: Holder,
    agent: Connection,
}

fn greet(listener: &Listener) -> Connection {
    loop {
        if let Ok(connection) = listener.accept() {
            connection.recv::<Hello>().unwrap();
            return connection;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

impl Node {
    fn start() -> Self {
        let address = format!("@offpath-test/{:?}", offpath_os::random::<8>());
        let listener = Listener::bind(&address).unwrap();
        let (key, pool) = (ClusterKey::generate(), Pool::create("test", LAYOUT, false).unwrap());
        let token = key.token(0, 0, 0);
        let welcome = Answer::Welcome(Welcome {
            ticket: key.ticket(0, &token, pool.admit()),
            layout: LAYOUT,
            engine: address.clone(),
            wait: Wait::Sleep,
            functions: vec!["own".into(), "other".into()],
            direct: Vec::new(),
            node: 0,
            is_in_crowd: false,
        });
        let [ours, theirs] = offpath_channel::pair(ChannelKind::Ring).unwrap();
        let engine = ours.open(&Poller::new().unwrap(), Token::new(0, 0)).unwrap();
        let memory = pool.as_fd().try_clone_to_owned().unwrap();
        let daemons = thread::spawn(move || {
            let agent = greet(&listener);
            agent.send(&welcome, &[memory.as_fd()]).unwrap();
            greet(&listener).send(&Answer::Channel(theirs.handle), &theirs.borrow_fds()).unwrap();
            agent
        });
        let function = Function::attach_to(&address, &token.to_string()).unwrap();
        Self { function, engine, holder: Holder::new(pool, AGENT), agent: daemons.join().unwrap() }
    }

    fn call(&self) -> Call {
        self.function.call_within(OTHER, Buffer::empty(), LONG)
    }

    /// The next descriptor that the instance has sent.
    fn sent(&mut self) -> Option<Descriptor> {
        std::iter::from_fn(|| self.engine.recv().unwrap()).find(|it| it.kind != Kind::Serving)
    }

    fn deliver(&mut self, kind: Kind, id: CallId, payload: &[u8], time_left: Duration) {
        let mut buffer = self.holder.alloc().unwrap();
        buffer.append(payload).unwrap();
        let (len, buffer) = (payload.len() as u32, buffer.hand_to(ENGINE));
        let ttl = Ttl::from_nanos(time_left.as_nanos() as u64);
        let peer = OTHER.0;
        self.engine.send(Descriptor { id, len, buffer, peer, ttl, ..Descriptor::new(kind) });
        self.engine.flush();
    }

    fn receive(&mut self, kind: Kind, id: CallId) -> Responder {
        self.deliver(kind, id, b"", LONG);
        self.function.recv().unwrap().1
    }

    /// Lets the instance read all that has come.
    fn poll(&self) -> Result<Event, Error> {
        self.function.next_event(Some(Duration::ZERO))
    }
}

#[test]
fn names_resolve_in_any_case() {
    let Node { function, .. } = &Node::start();
    assert_eq!(function.resolve("OTHER"), Ok(OTHER));
    assert_eq!(function.resolve("absent"), Err(Error::UnknownFunction));
    assert_eq!([function.name(), function.name_of(Target::GATEWAY)], ["own", "gateway"]);
}

#[test]
fn a_call_hands_its_buffer_over_with_the_default_time() {
    let mut node = Node::start();
    let _call = node.function.call(OTHER, node.function.buffer_with(b"hello").unwrap());
    let Descriptor { kind, peer, ttl, buffer, len, .. } = node.sent().unwrap();
    assert_eq!((kind, peer, ttl.as_nanos()), (Kind::Request, OTHER.0, 5_000_000_000));
    assert_eq!(&*node.holder.claim(ENGINE, buffer, len).unwrap(), b"hello");
}

#[test]
fn a_call_with_no_time_is_not_sent_and_an_endless_one_is_bounded() {
    let mut node = Node::start();
    let call = node.function.call_within(OTHER, Buffer::empty(), Duration::ZERO);
    assert_eq!((call.wait().err(), node.sent()), (Some(Error::Deadline), None));
    let _call = node.function.call_within(OTHER, Buffer::empty(), Duration::MAX);
    assert_eq!(node.sent().unwrap().ttl.as_nanos(), MAX_TTL.as_nanos() as u64);
}

#[test]
fn replies_find_their_calls_in_any_order() {
    let mut node = Node::start();
    let calls = [node.call(), node.call()];
    let [first, second] = [(); 2].map(|()| node.sent().unwrap().id);
    node.deliver(Kind::Reply, second, b"second", LONG);
    node.deliver(Kind::Reply, first, b"first", LONG);
    assert_eq!(calls.map(|call| call.wait().unwrap().to_vec()), [&b"first"[..], b"second"]);
}

#[test]
fn a_reply_after_the_deadline_is_freed_and_reaches_no_later_call() {
    let mut node = Node::start();
    let call = node.function.call_within(OTHER, Buffer::empty(), Duration::from_millis(1));
    assert_eq!(call.wait().err(), Some(Error::Deadline));
    node.call().detach(7);
    let (late, taken) = (node.sent().unwrap().id, node.holder.pool().taken());
    node.deliver(Kind::Reply, late, b"late", LONG);
    assert_eq!(node.poll().err(), Some(Error::Deadline));
    assert_eq!(node.holder.pool().taken(), taken);

    let open = node.sent().unwrap().id;
    node.engine.send(Descriptor::done(open, Err(Error::Denied)));
    assert!(matches!(node.poll(), Ok(Event::Finished { tag: 7, result: Err(Error::Denied) })));
}

#[test]
fn open_calls_are_limited_and_dropping_one_makes_room() {
    let node = Node::start();
    let mut calls = Vec::from_iter((0..MAX_CALLS).map(|_| node.call()));
    assert_eq!(node.call().wait().err(), Some(Error::Overloaded));
    calls.pop();
    let call = node.function.call_within(OTHER, Buffer::empty(), Duration::from_millis(1));
    assert_eq!(call.wait().err(), Some(Error::Deadline));
    drop(node.engine);
}

#[test]
fn a_dropped_responder_fails_its_request() {
    let mut node = Node::start();
    drop(node.receive(Kind::Request, 5));
    assert_eq!(node.sent(), Some(Descriptor::done(5, Err(Error::Failed))));
}

#[test]
fn errors_that_promise_that_nothing_ran_are_not_passed_on() {
    let mut node = Node::start();
    for (own, passed_on) in [
        (Error::Unavailable, Error::Downstream),
        (Error::Overloaded, Error::Downstream),
        (Error::Detached, Error::Lost),
        (Error::TooLarge, Error::TooLarge),
    ] {
        node.receive(Kind::Request, 5).reply(Err(own));
        assert_eq!(node.sent(), Some(Descriptor::done(5, Err(passed_on))));
    }
}

#[test]
fn a_message_is_acknowledged_when_taken_and_never_answered() {
    let mut node = Node::start();
    let responder = node.receive(Kind::Message, 5);
    assert!(!responder.wants_reply());
    assert_eq!(node.sent(), Some(Descriptor::done(5, Ok(()))));
    responder.reply(node.function.buffer_with(b"unheard"));
    assert_eq!((node.sent(), node.holder.pool().taken()), (None, 0));
}

#[test]
fn a_request_that_expires_in_the_queue_is_never_handled() {
    let mut node = Node::start();
    node.deliver(Kind::Request, 1, b"slow", LONG);
    node.deliver(Kind::Request, 2, b"expires", Duration::from_millis(1));
    node.deliver(Kind::Request, 3, b"waits", LONG);
    let _slow = node.function.recv().unwrap();
    thread::sleep(Duration::from_millis(2));
    let (request, _responder) = node.function.recv().unwrap();
    assert_eq!((&*request.payload, request.caller), (&b"waits"[..], OTHER));
    assert_eq!(node.sent(), Some(Descriptor::done(2, Err(Error::Deadline))));
}

#[test]
fn a_replica_retires_only_once_its_messages_are_handled() {
    let mut node = Node::start();
    let message = node.receive(Kind::Message, 5);
    node.sent().unwrap();
    node.engine.send(Descriptor::new(Kind::Retire));
    assert!(node.poll().is_err());
    node.function.arm();
    assert_eq!(node.sent(), None);
    drop(message);
    node.function.arm();
    assert_eq!(node.sent(), Some(Descriptor::new(Kind::Retire)));
}

#[test]
fn a_dead_engine_loses_open_calls_and_a_dead_agent_ends_the_instance() {
    let node = Node::start();
    let call = node.call();
    let Node { function, engine, agent, .. } = node;
    drop(engine);
    assert_eq!(call.wait().err(), Some(Error::Lost));
    assert_eq!(function.call(OTHER, Buffer::empty()).wait().err(), Some(Error::Unavailable));
    drop(agent);
    assert_eq!(function.next_event(Some(LONG)).err(), Some(Error::Detached));
}

#[test]
fn a_response_that_cannot_be_made_leaves_the_body() {
    let node = Node::start();
    let mut body = node.function.buffer_with(b"body").unwrap();
    for (value, error) in [("a\r\nb".into(), Error::Failed), ("a".repeat(200), Error::TooLarge)] {
        assert_eq!(http::respond_in_place(&mut body, 200, &[("Name", &value)]), Err(error));
        assert_eq!(&*body, b"body");
    }
}
